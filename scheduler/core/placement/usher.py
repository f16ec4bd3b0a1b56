"""Keeps the books on who holds each waiting request, and gives the orders that change that.

With several replicas, a request on *standby* only keeps its prefix where it is. It is *cleared*
to start when its turn has come and there is room, so that nothing is bound early.
"""

from __future__ import annotations

import math
from collections import Counter, OrderedDict
from collections.abc import Sequence
from operator import attrgetter

from scheduler.core.cache.lineage import Lineage
from scheduler.core.orders import Amend, Move, Offer, Recall, Resize, Resumption
from scheduler.core.placement.alone import KEPT_WARM, WARM_TOKENS, candidates
from scheduler.core.placement.backlog import Backlog
from scheduler.core.placement.soonest import can_send, soonest
from scheduler.core.placement.widths import Widths
from scheduler.core.plan import Luggage
from scheduler.core.policy import View
from scheduler.core.request import Request, State
from scheduler.core.roster import Roster
from scheduler.core.seats import Seat, by_model

_REPLANNED_S = 0.25  # when nothing but progress has been heard of
_PUT_OFF_S = 1.0
_STUCK_CONVERSATIONS = 65536
_ID = attrgetter("id")


class Usher:
    def __init__(self, roster: Roster, lineage: Lineage) -> None:
        self.due = False  # the queue or a replica's room has changed
        self._roster, self._lineage = roster, lineage
        self._seats, self._orders = roster.seats, roster.orders
        self._newcomers: dict[int, Request] = {}  # to be offered, whatever their rank
        self._homeless: dict[int, Request] = {}  # begun, and held by none
        self._bound: dict[Request, Seat] = {}  # the recalled that a place is kept for
        self._luggage: dict[int, tuple[str, Luggage]] = {}  # with its stamp
        self._cleared_s: dict[int, float] = {}
        self._backlogs: dict[Seat, Backlog] = {}
        self._widths = Widths()
        self._placed_s, self._stale = -math.inf, False
        self._turns = Counter[str]()
        self._stuck = OrderedDict[int, Seat]()

    def welcome(self, request: Request) -> None:
        self._newcomers[request.id] = request

    def heard_from(self, seat: Seat, reorders: bool) -> None:
        """Progress `reorders` a queue of several accounts."""
        self._stale |= self._backlogs.pop(seat, None) is not None or reorders
        self.due |= reorders and len(self._roster.replicas) == 1

    def started(self, request: Request, seat: Seat) -> None:
        seat.begun[request.id] = seat.waiting.pop(request.id)
        self._unbind(request, seat)
        self._lineage.settle(request, seat)

    def paused(self, request: Request, seat: Seat) -> None:
        seat.waiting[request.id] = seat.begun.pop(request.id)

    def amend(self, request: Request) -> None:
        if (seat := self._seats.get(request.replica)) is not None:
            self._orders[seat.name].append(Amend.of(request, request.id in seat.standby))

    def take_back(self, request: Request, luggage: Luggage | None = None) -> None:
        """Its replica no longer has it. It must not be in the queue, since its price may change."""
        bound, source = self._bound.get(request), self._seats[request.replica]
        self.forget(request)
        if luggage is not None:
            self._luggage[request.id] = source.stamp, luggage
        if request.state is State.PAUSED:
            self._homeless[request.id] = request
        request.price(request.ticket.reusable * (request.state is State.WAITING), 0)
        if bound and self._seats.get(bound.name) is bound and bound.is_open_to(request):
            self._offer(request, bound)

    def forget(self, request: Request) -> None:
        if (seat := self._seats.get(request.replica)) is not None:
            seat.waiting.pop(request.id, None)
            seat.begun.pop(request.id, None)
            self._unbind(request, seat)
            self._backlogs.pop(seat, None)
        for books in (self._newcomers, self._homeless, self._luggage):
            books.pop(request.id, None)
        request.replica, self.due = "", True

    def _unbind(self, request: Request, seat: Seat) -> None:
        seat.recalled.discard(request.id)
        seat.standby.discard(request.id)
        self._bound.pop(request, None)
        self._cleared_s.pop(request.id, None)

    def resize(self, view: View) -> None:
        choosing = (s for s in self._seats.values() if s.terms.auto_slots and s.is_open)
        for seats in by_model(choosing).values():
            for seat, width in self._widths.revise(view, seats):
                self.due |= width.rows > seat.slots
                seat.width = width
                self._orders[seat.name].append(Resize(width))

    def place(self, view: View) -> None:
        stale = self._stale and view.now >= self._placed_s + _REPLANNED_S
        if not (self.due or self._roster.changed or stale) or not self._seats:
            return
        if self._roster.changed:
            self._backlogs.clear()
        for model, every in by_model(self._seats.values()).items():
            for seat in every:
                self._recall_the_barred(seat, every)
            if not view.queue.of(model):
                continue
            seats = [seat for seat in every if seat.is_open]
            newcomers = [r for r in self._newcomers.values() if r.model == model]
            homeless = [r for r in self._homeless.values() if r.model == model]
            if len(seats) == 1:
                self._place_alone(view, seats[0], newcomers + homeless)
            elif seats and view.settings.placement == "soonest":
                self._place_soonest(view.of(model, seats[0].slots), seats, newcomers, homeless)
            elif seats:
                self._place_at_once(view.of(model, seats[0].slots), seats)
        self._newcomers.clear()
        self._placed_s, self._stale = view.now, False
        self.due = self._roster.changed = False

    def _recall_the_barred(self, seat: Seat, every: list[Seat]) -> None:
        if not seat.waiting or (seat.is_open and seat.open_until_s == math.inf):
            return
        others = [one for one in every if one.is_open or (seat.draining and not one.draining)]
        for request in seat.waiting.values():
            if request.state is State.WAITING and (seat.draining or not seat.takes(request)):
                self._recall(request)
            elif not seat.is_open and (takers := [one for one in others if one.takes(request)]):
                self._recall(request, any(can_send(request, seat, one) for one in takers))

    def _place_alone(self, view: View, seat: Seat, newcomers: list[Request]) -> None:
        offers, recalls = candidates(view.queue.of(seat.model), seat, newcomers)
        for request in recalls:
            self._recall(request)
        for id in sorted(seat.standby):
            self._set_standby(seat.waiting[id], False)
        for request in offers:
            self._offer(request, seat)

    def _place_soonest(
        self, view: View, seats: Sequence[Seat], newcomers: list[Request], homeless: list[Request]
    ) -> None:
        for seat in seats:
            if seat not in self._backlogs:
                self._backlogs[seat] = Backlog.of(seat, view)
        backlogs = {seat: self._backlogs[seat].copy() for seat in seats}
        for request, seat in self._bound.items():
            if own := backlogs.get(seat):
                own.add(request, own.opening(request.tokens), 0.0)

        def was_put_off(request: Request) -> bool:
            return view.now - self._cleared_s.get(request.id, math.inf) > _PUT_OFF_S

        spots = list(soonest(view, backlogs, self._lineage, homeless, was_put_off))
        cleared = {request.id for request, seat, _ in spots if request.replica in ("", seat.name)}
        for seat in seats:
            for id in sorted(seat.waiting.keys() - seat.standby - seat.recalled - cleared):
                self._set_standby(seat.waiting[id], True)
        for request, seat, with_state in spots:
            self._cleared_s.setdefault(request.id, view.now)
            if not request.replica:
                self._offer(request, seat)
            elif request.replica == seat.name:
                self._set_standby(request, False)
            else:
                self._bound[request] = seat
                self._recall(request, with_state)
        for request in newcomers:
            home = None if request.replica else self._lineage.home_of(request)
            if home is None or home not in backlogs or len(home.standby) >= KEPT_WARM:
                continue
            if home.takes(request) and self._lineage.cached_at(request, home) >= WARM_TOKENS:
                self._offer(request, home, standby=True)

    def _place_at_once(self, view: View, seats: Sequence[Seat]) -> None:
        """The baselines, as a proxy does it: each in turn, or each conversation in turn."""
        if sum(len(seat.waiting) for seat in seats) >= len(view.queue):
            return
        model, queued = seats[0].model, (lane.by_rank for lane in view.queue.lanes.values())
        for request in sorted((r for own in queued for r in own if not r.replica), key=_ID):
            if (seat := self._stuck.pop(request.conversation, None)) not in seats or seat is None:
                seat = seats[self._turns[model] % len(seats)]
                self._turns[model] += 1
            if view.settings.placement == "sticky":
                self._stuck[request.conversation] = seat
                if len(self._stuck) > _STUCK_CONVERSATIONS:
                    self._stuck.popitem(last=False)
            self._offer(request, seat)

    def _set_standby(self, request: Request, standby: bool) -> None:
        seat = self._seats[request.replica]
        if request.state is State.WAITING and standby != (request.id in seat.standby):
            seat.standby ^= {request.id}
            self.amend(request)

    def _recall(self, request: Request, with_state: bool = False) -> None:
        if request.id not in (seat := self._seats[request.replica]).recalled:
            seat.recalled.add(request.id)
            waits = request.state is State.WAITING
            self._orders[seat.name].append(
                Recall(request.id) if waits else Move(request.id, with_state)
            )

    def _offer(self, request: Request, seat: Seat, standby: bool = False) -> None:
        request.replica, seat.waiting[request.id] = seat.name, request
        seat.standby |= {request.id} if standby else set()
        resumption = None
        if self._homeless.pop(request.id, None):
            stamp, luggage = self._luggage.pop(request.id, ("", None))
            so_far = (request.generated, request.saved, request.since_s)
            resumption = Resumption(*so_far, luggage if stamp == seat.stamp else None)
            self._backlogs.pop(seat, None)
        self._orders[seat.name].append(
            Offer(request.ticket, Amend.of(request, standby), resumption)
        )
