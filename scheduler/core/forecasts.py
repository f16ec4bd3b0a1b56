"""Puts the forecasts for each model together, as one queue."""

from __future__ import annotations

import heapq
from collections import defaultdict
from dataclasses import replace
from itertools import islice

from scheduler.core.events import Place
from scheduler.core.forecast import Forecaster
from scheduler.core.policy import View
from scheduler.core.request import Request
from scheduler.core.roster import Roster


class Forecasts:
    def __init__(self) -> None:
        self._forecasters = defaultdict[str, Forecaster](Forecaster)

    def of(self, request: Request) -> Forecaster:
        return self._forecasters[request.model]

    def places(
        self, view: View, roster: Roster, most: int | None, quoted: bool
    ) -> tuple[Place, ...]:
        """Those with no time come last, and those of held tenants last of all."""
        running_s = sum(view.estimates_of(r.model).size_s(r) for r in view.running.values())
        each = []
        for model, terms in roster.terms.items():
            own = view.of(model, terms.slots)
            others_s = running_s + view.queue.work_s - own.queue.work_s
            seats = roster.of(model)
            is_away = bool(own.queue) and all(seat.state != "loaded" for seat in seats)
            room_in_s = self._room_in_s(view, roster) if is_away else (0.0, 0.0)
            each.append(
                self._forecasters[model].places(own, seats, most, quoted, others_s, room_in_s)
            )
        held = (Place(id, "held", view.now, view.now) for id in sorted(view.queue.parked))
        merged = heapq.merge(
            *each, key=lambda place: (place.starts_in_s(view.now) is None, place.earliest_s)
        )
        return tuple(islice((*merged, *held), most))

    def _room_in_s(self, view: View, roster: Roster) -> tuple[float, float]:
        """Under a policy that never pauses, a model leaves only once its answers have ended."""
        seats = roster.seats.values()
        if view.policy.pauses or any(seat.state == "loading" for seat in seats):
            return 0.0, 0.0
        drains_s = (
            self._forecasters[seat.model].drained_in_s(
                replace(view.of(seat.model, seat.slots), running=seat.begun, replicas=1)
            )
            for seat in seats
            if seat.state == "loaded" and not seat.terms.pinned
        )
        return min(drains_s, default=(0.0, 0.0))
