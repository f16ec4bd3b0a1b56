"""Applies the queue limits to a new request, and picks whose request is rejected when one is hit.

A full queue does not simply reject the newcomer. If another tenant has more than its fair share of
the queue, that tenant's newest request is rejected instead, so a flood shuts nobody else out.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Sequence
from itertools import islice

from scheduler.core.queueing.policy import QueueView
from scheduler.core.replicas.model_instance import ModelInstance, group_by_model
from scheduler.core.request import Account, Request, State
from scheduler.core.schedule.start_conditions import headroom


def excess_work_s(view: QueueView) -> float:
    """Returns by how many seconds the queued work per replica is over its limit, or else 0."""
    limit_s = view.settings.max_queued_work_s or math.inf
    return max(0.0, view.queue.work_s / view.replicas - limit_s)


def is_at_a_limit(view: QueueView) -> bool:
    """Returns whether the queue has reached its limit on length or on seconds of work.

    This is a quick check that may overestimate. It includes queued requests that could start at
    once, which `exceeded_limit` leaves out.
    """
    max_queue = view.settings.max_queue
    return (max_queue is not None and len(view.queue) >= max_queue) or excess_work_s(view) > 0


def exceeded_limit(
    newcomer: Request, view: QueueView, instances: Sequence[ModelInstance]
) -> str | None:
    """Returns which queue limit a new request would exceed, as a rejection reason, or None."""
    queue = view.queue
    max_queue = math.inf if view.settings.max_queue is None else view.settings.max_queue
    # Held requests have a limit of their own, so that holding one tenant shuts no other out.
    if queue.is_held(newcomer):
        return "held" if len(queue.held) >= max_queue else None
    if not is_at_a_limit(view):
        return None
    serving = group_by_model(instance for instance in instances if not instance.draining)
    starting = sum(_count_startable(newcomer, view, group) for group in serving.values())
    waiting = len(queue) + 1 - starting
    if waiting > max_queue:
        return "queue_full"
    return "work_limit" if waiting and excess_work_s(view) > 0 else None


def _count_startable(newcomer: Request, view: QueueView, instances: Sequence[ModelInstance]) -> int:
    """Counts one model's queued requests that could start now, and so use no place in the queue.

    The new request counts as the last in the queue.
    """
    if view.held:
        return 0
    model = instances[0].model
    free_slots = sum(instance.free_slots for instance in instances)
    candidates = list(islice(view.queue.for_model(model).in_order(), free_slots))
    if newcomer.model == model and len(candidates) < free_slots:
        candidates.append(newcomer)
    running = {instance: instance.running_count for instance in instances}
    free_cells = {instance: instance.free_cells for instance in instances}

    def fits(request: Request, instance: ModelInstance) -> bool:
        needed = request.tokens + headroom(running[instance], instance.kv_tokens)
        return running[instance] < instance.slots and needed <= free_cells[instance]

    for started, request in enumerate(candidates):
        chosen = next((instance for instance in instances if fits(request, instance)), None)
        if chosen is None:
            return started
        running[chosen] += 1
        free_cells[chosen] -= request.tokens
    return len(candidates)


def request_to_reject_instead(newcomer: Request, view: QueueView, limit: str) -> Request | None:
    """Picks a queued request to reject in place of a new one, when the queue is at a limit.

    It is the newest request of whoever is furthest over their fair share of that limit. API keys
    are compared first, and then the end users behind the newcomer's own key. None means that nobody
    has a larger share than the newcomer would, so the newcomer itself is rejected.
    """
    if limit == "held":
        return None
    own = newcomer.account
    queued = view.queue.by_account
    other_keys = [account for account in queued if account.key_account != own.key_account]
    same_key = [each for each in queued if each.key_account == own.key_account and each != own]
    by_work = limit == "work_limit"
    of_other_key = _newest_over_share(newcomer, other_keys, view, by_work, by_key=True)
    return of_other_key or _newest_over_share(newcomer, same_key, view, by_work, by_key=False)


def _newest_over_share(
    newcomer: Request, rivals: list[Account], view: QueueView, by_work: bool, by_key: bool
) -> Request | None:
    """Returns a queued request to reject so that `newcomer` can be admitted, or None.

    It is the newest unstarted request of the tenant in `rivals` with the largest share of the
    queue. The result is None if losing it would leave that tenant a smaller share than the
    newcomer's tenant. A share is seconds of queued work if `by_work`, or else requests in flight,
    divided by the tenant's weight. With `by_key`, all the end users of an API key count as one.
    """
    queue = view.queue
    usage: dict[Account, float]
    if by_work:
        usage = {account: queued.work_s for account, queued in queue.by_account.items()}
        newcomer_usage = view.estimates_of(newcomer.model).size_s(newcomer)
    else:
        usage = dict(queue.shares.in_flight)
        newcomer_usage = 1.0

    def party(account: Account) -> Account:
        return account.key_account if by_key else account

    party_usage = defaultdict[Account, float](float)
    party_requests = defaultdict[Account, int](int)
    for account, count in queue.shares.in_flight.items():
        party_usage[party(account)] += usage.get(account, 0.0)
        party_requests[party(account)] += count

    def share(account: Account, change: float = 0.0) -> float:
        queued = queue.by_account.get(account)
        weight: float = newcomer.weight if queued is None else queued.by_rank[0].weight
        if by_key:
            weight *= queue.shares.people_counted(account)
        return (party_usage[party(account)] + change) / weight

    for rival in sorted(rivals, key=lambda each: (share(each), usage[each]), reverse=True):
        unstarted = (
            each for each in queue.by_account[rival].by_rank if each.state is State.WAITING
        )
        newest: Request | None = max(unstarted, key=lambda request: request.id, default=None)
        if newest is None:
            continue
        # However small the newcomer's share is, it is at least one request.
        if not party_requests[party(newcomer.account)] and party_requests[party(rival)] > 1:
            return newest
        freed = queue.size_s(newest) if by_work else 1.0
        return newest if share(rival, -freed) >= share(newcomer.account, newcomer_usage) else None
    return None
