"""Decides whether the queue has room for a newcomer, and who gives up a place so that it does."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from itertools import islice

from scheduler.core.queueing.policy import QueueView
from scheduler.core.replicas.model_instance import ModelInstance, group_by_model
from scheduler.core.request import Account, Request, State
from scheduler.core.schedule.preemption import headroom


def excess_s(view: QueueView) -> float:
    """How far the waiting work, shared among the replicas, is over its limit."""
    limit_s = view.settings.max_queued_work_s or math.inf
    return max(0.0, view.queue.work_s / view.replicas - limit_s)


def is_at_a_limit(view: QueueView) -> bool:
    """Whether a newcomer is refused, unless enough of the queue can start at once."""
    most = view.settings.max_queue
    return (most is not None and len(view.queue) >= most) or excess_s(view) > 0


def limit_met(newcomer: Request, view: QueueView, instances: Sequence[ModelInstance]) -> str | None:
    """The limit that it would break by waiting, if any."""
    settings = view.settings
    queue = view.queue
    most = math.inf if settings.max_queue is None else settings.max_queue
    if queue.is_held(newcomer):  # they have places of their own, so holding one shuts nobody out
        return "held" if len(queue.held) >= most else None
    overworked = excess_s(view) > 0
    if not is_at_a_limit(view):
        return None
    serving = group_by_model(instance for instance in instances if not instance.draining)
    starting = (_starting(newcomer, view, own) for own in serving.values())
    waiting = len(queue) + 1 - sum(starting)
    if waiting > most:
        return "queue_full"
    return "work_limit" if waiting and overworked else None


def _starting(newcomer: Request, view: QueueView, instances: Sequence[ModelInstance]) -> int:
    """How many of the queue, and the newcomer, have both a slot and cells to start on."""
    running = {instance: instance.running_count for instance in instances}
    cells = {instance: instance.free_cells for instance in instances}
    free = 0 if view.held else sum(instance.free_slots for instance in instances)
    started = 0
    model = instances[0].model
    waiting = islice(view.queue.for_model(model).in_order(), free)
    for request in [*waiting, *[newcomer] * (newcomer.model == model)][:free]:
        for instance in instances:
            needed = request.tokens + headroom(running[instance], instance.kv_tokens)
            if running[instance] < instance.slots and needed <= cells[instance]:
                running[instance] += 1
                cells[instance] -= request.tokens
                started += 1
                break
        else:
            break
    return started


def gives_up_its_place(newcomer: Request, view: QueueView, limit: str) -> Request | None:
    """The newest request of whoever is furthest over their share of what has run out.

    Keys are compared first, and then the people behind the newcomer's own key.
    """
    if limit == "held":
        return None
    queue = view.queue
    shares = view.queue.shares
    own = newcomer.account
    holdings: dict[Account, float] = dict(shares.in_flight)
    asked = 1.0
    if limit == "work_limit":
        holdings = {account: lane.work_s for account, lane in queue.by_account.items()}
        asked = view.estimates_of(newcomer.model).size_s(newcomer)
    weights = {account: lane.by_rank[0].weight for account, lane in queue.by_account.items()}

    def over(
        accounts: list[Account], party: Callable[[Account], Account], heads: bool
    ) -> Request | None:
        held = defaultdict[Account, float](float)
        flying = defaultdict[Account, int](int)
        for account, count in shares.in_flight.items():
            held[party(account)] += holdings.get(account, 0.0)
            flying[party(account)] += count

        def share(account: Account, change: float = 0.0) -> float:
            weight: float = weights.get(account, newcomer.weight) * (
                shares.people_counted(account) if heads else 1
            )
            return (held[party(account)] + change) / weight

        for account in sorted(accounts, key=lambda a: (share(a), holdings[a]), reverse=True):
            unstarted = (r for r in queue.by_account[account].by_rank if r.state is State.WAITING)
            if (newest := max(unstarted, key=lambda r: r.id, default=None)) is not None:
                size = queue.size_s(newest) if limit == "work_limit" else 1.0
                # However small a share, it is at least one request.
                first = not flying[party(own)] and flying[party(account)] > 1
                return newest if first or share(account, -size) >= share(own, asked) else None
        return None

    strangers = [account for account in queue.by_account if account.key_account != own.key_account]
    fellows = [
        account
        for account in queue.by_account
        if account.key_account == own.key_account and account != own
    ]
    return over(strangers, lambda a: a.key_account, True) or over(fellows, lambda a: a, False)
