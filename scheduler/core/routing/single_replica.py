"""Chooses the candidates of a replica that is the only one with its model."""

from __future__ import annotations

import heapq
import math
from collections.abc import Iterable
from itertools import islice
from operator import attrgetter

from scheduler.core.queueing.waiting_queue import WaitingQueue
from scheduler.core.replicas.model_instance import ModelInstance
from scheduler.core.request import Request, State

_SPARE = 2  # candidates beyond those that would fill every slot at once
_KEPT = 8  # more may stay, since giving one back and offering it again costs messages
# A replica keeps the prefix of a request that it holds, so it holds these past their turn.
KEPT_WARM = 256
WARM_TOKENS = 256


def owed(queue: WaitingQueue, instance: ModelInstance) -> list[Request]:
    """What a model must serve before it makes way. All that rank before them may be barred."""
    if instance.arrival_cutoff_s == math.inf:
        return []
    orders = (own for lane in queue.by_account.values() for own in (lane.unpromoted, lane.by_rank))
    return [
        r
        for own in orders
        for r in own.islice(stop=max(2, instance.slots))
        if instance.is_eligible(r)
    ]


def candidates(
    queue: WaitingQueue, instance: ModelInstance, newcomers: Iterable[Request]
) -> tuple[list[Request], list[Request]]:
    """The requests to offer, and those to recall. It changes nothing.

    A newcomer is offered whatever its rank, since only the replica knows what is cached.
    """
    wanted = list(islice(filter(instance.can_fit, queue.in_order()), instance.slots + _SPARE))
    wanted += owed(queue, instance)
    if len(queue.by_account) > 1:  # a replica must see whom the others are ahead of
        wanted.append(queue.by_account[queue.shares.least_served(queue.by_account)].by_rank[0])
    offers = [
        r for r in dict.fromkeys((*wanted, *newcomers)) if not r.replica and instance.is_eligible(r)
    ]
    if len(instance.waiting) - len(instance.recalled) <= len(wanted) + _KEPT:
        return offers, []
    warm = (r for r in instance.waiting.values() if r.cached_tokens >= WARM_TOKENS)
    keep = {*wanted, *heapq.nsmallest(KEPT_WARM, warm, attrgetter("rank"))}
    return offers, [
        r for r in instance.waiting.values() if r not in keep and r.state is State.WAITING
    ]
