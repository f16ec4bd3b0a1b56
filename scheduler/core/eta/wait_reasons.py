"""Says in a word why each waiting request stands where it does."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import cache
from itertools import accumulate

from scheduler.core.queueing.policy import QueueView
from scheduler.core.replicas.model_instance import ModelInstance
from scheduler.core.request import Account, Request, State


def reasons(
    order: Sequence[Request], view: QueueView, instances: Sequence[ModelInstance]
) -> Iterator[str]:
    """`order` is the head of the queue. The policy's word counts only where no other holds."""
    # As many as there are free slots wait for something else than a slot.
    obstacles = [s.obstacle for s in instances if s.obstacle for _ in range(s.free_slots)]
    shares = view.queue.shares
    yielding = view.queue.over_share()
    served = {request.account for request in view.running.values()}

    @cache
    def is_over(account: Account) -> bool:
        leads = (shares.lead_s(account, other) for other in served)
        return account in yielding or max(leads, default=0.0) > shares.slack_s

    worst = order[0].rank  # of those ahead: only the shares put a worse rank before a better
    for position, (request, by_size) in enumerate(zip(order, _by_size(order, view), strict=True)):
        passed = request.rank < worst
        worst = max(worst, request.rank)
        if view.held:
            yield "held"
        elif instances and not any(instance.accepts(request) for instance in instances):
            yield "model"
        elif request.at_front:
            yield "front"
        elif position < len(obstacles):
            yield obstacles[position]
        elif passed or is_over(request.account):
            yield "share"
        elif request.state is State.PAUSED:
            yield "paused"
        else:
            yield view.policy.wait_reason(request, view) or by_size


def _by_size(order: Sequence[Request], view: QueueView) -> Iterator[str]:
    """Says of each request how its expected work has moved it from the order of arrival.

    A reason compares it with other requests, and never calls it short or long by itself: the same
    size overtakes in one part of the queue, and is overtaken in another.
    """
    estimates = view.estimates
    sizes = [(request.id, view.queue.size_s(request)) for request in order]
    running = (
        (r.id, estimates.token_s * r.predicted_length.expected_remaining())
        for r in view.running.values()
    )
    newest_ahead = accumulate(sizes, max, initial=max(running, default=(0, 0.0)))
    oldest_behind = reversed(list(accumulate(reversed(sizes), min)))
    for request, (own_id, own_s), (newest_id, newest_s), (oldest_id, oldest_s) in zip(
        order, sizes, newest_ahead, oldest_behind, strict=False
    ):
        if newest_id > own_id and newest_s < own_s:
            yield "prompt" if estimates.prefill_s(request) > own_s / 2 else "overtaken"
        elif oldest_id < own_id and oldest_s > own_s:
            yield "overtakes"
        else:
            yield "in turn"
