"""Says which requests are too long for every replica that is left, and have waited enough."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from scheduler.core.request import Request
from scheduler.core.roster import Roster
from scheduler.core.seats import Seat, by_model

PATIENCE_S = 60.0  # time for a larger replica to come back


class Stranded:
    def __init__(self) -> None:
        self._cramped: dict[str, tuple[Seat, float]] = {}  # a model's largest pool, and since when

    def follow(self, roster: Roster, now: float) -> None:
        was, self._cramped = self._cramped, {}
        for model, seats in by_model(s for s in roster.seats.values() if not s.draining).items():
            largest = max(seats, key=lambda seat: seat.kv_tokens)
            if largest.kv_tokens < largest.terms.kv_tokens:
                self._cramped[model] = largest, was[model][1] if model in was else now

    def due(self, requests: Iterable[Request], now: float) -> Iterator[tuple[Request, str]]:
        """Each with the reason for its failure."""
        for model, (largest, since_s) in self._cramped.items():
            why = f"the replicas that are left hold only {largest.kv_tokens} tokens"
            for request in list(requests) if now >= since_s + PATIENCE_S else ():
                if request.model == model and not (request.replica or largest.holds(request)):
                    yield request, why
