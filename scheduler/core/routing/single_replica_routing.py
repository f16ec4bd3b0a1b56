"""Picks the queued requests to send to a replica, when no other replica has its model.

The replica gets enough of the first requests to refill all its slots without waiting for the
dispatcher. The rest stay in the central queue, so a long queue does not slow the replica's steps.
"""

from __future__ import annotations

import heapq
import math
from collections.abc import Iterable
from itertools import islice
from operator import attrgetter

from scheduler.core.queueing.waiting_queue import WaitingQueue
from scheduler.core.replicas.model_instance import ModelInstance
from scheduler.core.request import Request, State
from scheduler.core.routing.request_placement import READY, STANDBY, PlacementTable

# A replica is sent this many more requests than would fill all its slots.
_SPARE_REQUESTS = 2
# It may keep this many more still, since revoking a request and sending it again costs messages.
SURPLUS_KEPT = 8
# A replica keeps the cached prefix of each request that it holds. So a request with this many
# cached tokens is held long before its turn, to protect its prefix from eviction.
PROTECTED_PREFIX_TOKENS = 256
# An instance holds at most this many requests for that reason.
MAX_PROTECTED_REQUESTS = 256


def choose_candidates(
    queue: WaitingQueue[Request],
    instance: ModelInstance,
    urgent: Iterable[Request],
    placements: PlacementTable,
) -> tuple[list[Request], list[Request]]:
    """Returns the queued requests to send to a model's only replica, and those to take back.

    The replica should have only the front of the queue, so surplus requests are taken back.
    `urgent` requests are sent wherever they are in the queue. These are new arrivals, since only
    the replica can find their cache hit, and preempted requests, which the replica must resume
    before they go `--max-stall` seconds without a token.
    """
    count = instance.slots + _SPARE_REQUESTS
    # The order makes no difference if the whole queue is wanted, and at most one request is unsent.
    needs_order = queue.held or len(queue) > min(count, len(instance.waiting) + 1)
    queued = queue.in_order() if needs_order else queue.unordered()
    if instance.is_upstream:
        queued = queue.newcomers_first(instance.running.values())
    fitting = (each for each in queued if instance.can_fit(each) and not each.is_suspect)
    wanted = list(islice(fitting, count))
    wanted += requests_to_serve_before_swap(queue, instance)
    if len(queue.by_account) > 1:
        # To judge the fair shares, the replica must see the tenant that the others are ahead of.
        least_served = queue.shares.least_served(queue.by_account)
        wanted.append(queue.by_account[least_served].by_rank[0])
    to_send = [
        request
        for request in dict.fromkeys((*wanted, *urgent))
        if not (placements.is_placed(request) or request.is_suspect)
        and instance.is_eligible(request)
    ]

    if placements.count_in(instance, READY, STANDBY) <= len(wanted) + SURPLUS_KEPT:
        return to_send, []
    sent = instance.waiting.values()
    cached = (request for request in sent if request.cached_tokens >= PROTECTED_PREFIX_TOKENS)
    kept = {*wanted, *heapq.nsmallest(MAX_PROTECTED_REQUESTS, cached, attrgetter("rank"))}
    to_revoke = [
        request for request in sent if request not in kept and request.state is State.WAITING
    ]
    return to_send, to_revoke


def requests_to_serve_before_swap(
    queue: WaitingQueue[Request], instance: ModelInstance
) -> list[Request]:
    """Returns queued requests that a replica should still serve before it unloads their model.

    Once an unload is planned, a new request may start only if it arrived by
    `instance.arrival_cutoff_s`. The front of the overall queue may hold only later arrivals, so the
    front of each tenant's queue is searched. The same holds for a model that a new version will
    replace. Otherwise the list is empty.
    """
    if instance.arrival_cutoff_s == math.inf and not instance.is_outdated:
        return []
    count = max(2, instance.slots)
    candidates: list[Request] = []
    for account_queue in queue.by_account.values():
        candidates += account_queue.unpromoted.islice(stop=count)
        candidates += account_queue.by_rank.islice(stop=count)
    return list(filter(instance.is_eligible, candidates))
