"""Decides which waiting requests each replica holds as its candidates."""

from __future__ import annotations

import heapq
import math
from collections.abc import Iterable, Sequence
from itertools import chain, islice
from operator import attrgetter

from scheduler.core.queue import Queue
from scheduler.core.request import Request, State
from scheduler.core.seats import Seat

_SPARE = 2  # candidates beyond those that would fill every slot at once
_KEPT = 8  # more may stay, since giving one back and offering it again costs messages
# A replica keeps the prefix of a request that it holds, so it holds these past their turn.
_KEPT_WARM, _WARM_TOKENS = 256, 256


def place(
    queue: Queue, seats: Sequence[Seat], unpriced: Iterable[Request]
) -> tuple[list[tuple[Request, Seat]], list[Request]]:
    """The requests to offer, each with its replica, and those to recall. It changes nothing.

    The queue and the seats are one model's. An `unpriced` request is offered whatever its rank,
    since only a replica knows what is cached.
    """
    if not queue or not (seats := [seat for seat in seats if seat.state == "loaded"]):
        return [], []
    wanted = list(islice(queue.in_order(), sum(seat.slots + _SPARE for seat in seats)))
    if any(seat.open_until_s < math.inf for seat in seats):  # the first may be among the barred
        oldest = (lane.unpromoted.islice(stop=seats[0].slots) for lane in queue.lanes.values())
        wanted += chain.from_iterable(oldest)
    if len(queue.lanes) > 1:  # a replica must see whom the others are ahead of
        wanted.append(queue.lanes[queue.shares.neediest(queue.lanes)].by_rank[0])
    idle = {seat: seat.idle_slots for seat in seats}
    offers = []
    for request in dict.fromkeys((*wanted, *unpriced)):
        if not request.replica and (roomy := [seat for seat in seats if seat.takes(request)]):
            seat = max(roomy, key=lambda seat: idle[seat] / seat.slots)
            idle[seat] -= 1
            offers.append((request, seat))
    recalls = _for_idle_slots(wanted, idle) if len(seats) > 1 else []
    for seat in seats:
        if seat.open_until_s < math.inf:
            recalls += [r for r in seat.waiting.values() if not seat.takes(r) and _movable(r, seat)]
        if len(seat.waiting) - len(seat.recalled) > len(wanted) + _KEPT:
            warm = (r for r in seat.waiting.values() if r.reusable >= _WARM_TOKENS)
            keep = {*wanted, *heapq.nsmallest(_KEPT_WARM, warm, attrgetter("rank"))}
            recalls += [r for r in seat.waiting.values() if r not in keep and _movable(r, seat)]
    return offers, list(dict.fromkeys(recalls))


def _movable(request: Request, seat: Seat) -> bool:
    return request.state is State.WAITING and request.id not in seat.recalled


def _for_idle_slots(wanted: Sequence[Request], idle: dict[Seat, int]) -> list[Request]:
    """Candidates that would wait where they are, while another replica has a slot for them."""
    named = {seat.name: seat for seat in idle}
    recalls = []
    on_their_way = sum(len(seat.recalled) for seat in idle)
    for request in dict.fromkeys(wanted):
        home, roomiest = named.get(request.replica), max(idle, key=idle.__getitem__)
        stuck = home is not None and idle[home] < 0 and _movable(request, home)
        if home and stuck and idle[roomiest] > on_their_way and roomiest.takes(request):
            idle[home] += 1
            idle[roomiest] -= 1
            recalls.append(request)
    return recalls
