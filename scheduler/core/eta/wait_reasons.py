"""Gives each waiting request a one-word reason why it waits, such as "memory" or "share"."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import cache
from itertools import accumulate

from scheduler.core.queueing.policy import QueueView
from scheduler.core.replicas.model_instance import ModelInstance
from scheduler.core.request import Account, Request, State


def wait_reasons(
    order: Sequence[Request], view: QueueView, instances: Sequence[ModelInstance]
) -> Iterator[str]:
    """Yields a word for why each request in `order`, the head of one model's queue, is waiting.

    The first cause that applies wins: the operator has stopped requests from starting, the model's
    upstreams are down, the model is being changed or is not available, the request was moved to the
    front, something such as a full KV cache blocks a free slot, its tenant is over its fair share,
    or it was preempted. Failing those, the scheduling policy gives the reason, or else the
    request's expected work beside that of the others does.
    """
    # For each slot that is free, one request at the head waits for something other than a slot.
    obstacles = [
        each.obstacle for each in instances if each.obstacle for _ in range(each.free_slots)
    ]
    shares = view.queue.shares
    over_share = view.queue.over_share()
    running_accounts = {request.account for request in view.running.values()}

    @cache
    def is_over_share(account: Account) -> bool:
        leads_s = (shares.lead_s(account, other) for other in running_accounts)
        return account in over_share or max(leads_s, default=0.0) > shares.slack_s

    has_no_upstream = all(instance.draining for instance in instances) and any(
        model.upstreams and model.name == order[0].model for model in view.settings.models
    )
    size_reasons = _size_reasons(order, view)
    worst_rank_ahead = order[0].rank
    for position, (request, size_reason) in enumerate(zip(order, size_reasons, strict=True)):
        # Only the fair shares put a worse rank ahead of a better one.
        was_passed = request.rank < worst_rank_ahead
        worst_rank_ahead = max(worst_rank_ahead, request.rank)
        if view.held:
            yield "held"
        elif has_no_upstream:
            yield "upstream"
        elif any(request.id > instance.last_request_id for instance in instances):
            yield "changing"
        elif instances and not any(instance.accepts(request) for instance in instances):
            yield "model"
        elif request.at_front:
            yield "front"
        elif position < len(obstacles):
            yield obstacles[position]
        elif was_passed or is_over_share(request.account):
            yield "share"
        elif request.state is State.PAUSED:
            yield "paused"
        else:
            yield view.policy.wait_reason(request, view) or size_reason


def _size_reasons(order: Sequence[Request], view: QueueView) -> Iterator[str]:
    """Yields a word for how each waiting request's expected work has moved it in the queue.

    "overtakes" means that it is ahead of an older, longer request. "overtaken" means that a newer,
    shorter one is ahead of it, and "prompt" means the same when most of its own work is prefill.
    "in turn" means neither.
    """
    estimates = view.estimates
    # These are pairs of an id and a size. Ids rise with arrival, so the largest pair is the newest.
    queued = [(request.id, view.queue.size_s(request)) for request in order]
    running = [
        (request.id, estimates.token_s * request.predicted_length.expected_remaining())
        for request in view.running.values()
    ]
    newest_ahead = list(accumulate(queued, max, initial=max(running, default=(0, 0.0))))
    oldest_behind = list(accumulate(reversed(queued), min))[::-1]
    for position, request in enumerate(order):
        _, size_s = queued[position]
        newest_id, newest_size_s = newest_ahead[position]
        oldest_id, oldest_size_s = oldest_behind[position]
        if newest_id > request.id and newest_size_s < size_s:
            yield "prompt" if estimates.prefill_s(request) > size_s / 2 else "overtaken"
        elif oldest_id < request.id and oldest_size_s > size_s:
            yield "overtakes"
        else:
            yield "in turn"
