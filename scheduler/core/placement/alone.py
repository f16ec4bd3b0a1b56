"""Chooses the candidates of a replica that is the only one with its model."""

from __future__ import annotations

import heapq
import math
from collections.abc import Iterable
from itertools import chain, islice
from operator import attrgetter

from scheduler.core.queue import Queue
from scheduler.core.request import Request, State
from scheduler.core.seats import Seat

_SPARE = 2  # candidates beyond those that would fill every slot at once
_KEPT = 8  # more may stay, since giving one back and offering it again costs messages
# A replica keeps the prefix of a request that it holds, so it holds these past their turn.
KEPT_WARM, WARM_TOKENS = 256, 256


def candidates(
    queue: Queue, seat: Seat, newcomers: Iterable[Request]
) -> tuple[list[Request], list[Request]]:
    """The requests to offer, and those to recall. It changes nothing.

    A newcomer is offered whatever its rank, since only the replica knows what is cached.
    """
    wanted = list(islice(filter(seat.holds, queue.in_order()), seat.slots + _SPARE))
    if seat.open_until_s < math.inf:  # the first may be among the barred
        oldest = (lane.unpromoted.islice(stop=seat.slots) for lane in queue.lanes.values())
        wanted += chain.from_iterable(oldest)
    if len(queue.lanes) > 1:  # a replica must see whom the others are ahead of
        wanted.append(queue.lanes[queue.shares.neediest(queue.lanes)].by_rank[0])
    offers = [r for r in dict.fromkeys((*wanted, *newcomers)) if not r.replica and seat.takes(r)]
    if len(seat.waiting) - len(seat.recalled) <= len(wanted) + _KEPT:
        return offers, []
    warm = (r for r in seat.waiting.values() if r.reusable >= WARM_TOKENS)
    keep = {*wanted, *heapq.nsmallest(KEPT_WARM, warm, attrgetter("rank"))}
    return offers, [r for r in seat.waiting.values() if r not in keep and r.state is State.WAITING]
