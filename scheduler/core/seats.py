"""The dispatcher's picture of one model on one replica."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass, field

from scheduler.core.events import Residence
from scheduler.core.request import Request, State
from scheduler.core.settings import ModelTerms


def seat_name(replica: str, model: str) -> str:
    return f"{replica}/{model}" if model else replica


@dataclass(eq=False)
class Seat:
    replica: str
    terms: ModelTerms
    free_cells: int
    state: Residence = "loaded"
    running: int = 0
    obstacle: str = ""
    waiting: dict[int, Request] = field(default_factory=dict)  # its candidates, and those paused
    recalled: set[int] = field(default_factory=set)

    load_s: float = 0.0
    loads: int = 0
    failures: int = 0  # in a row
    since_s: float = 0.0  # in this state
    used_s: float = 0.0
    arrivals: deque[float] = field(default_factory=lambda: deque(maxlen=64))
    open_until_s: float = math.inf  # later arrivals must wait for another model's turn
    wish: bool | None = None  # the operator's: that it be loaded, or unloaded
    retired: bool = False  # it is no longer listed, and goes once its requests have ended

    @property
    def model(self) -> str:
        return self.terms.name

    @property
    def name(self) -> str:
        return seat_name(self.replica, self.model)

    @property
    def slots(self) -> int:
        return self.terms.slots

    @property
    def kv_tokens(self) -> int:
        return self.terms.kv_tokens

    @property
    def idle_slots(self) -> int:
        """Below zero, that many of its requests wait for a slot."""
        return self.slots - self.running - len(self.waiting) + len(self.recalled)

    @property
    def generates_now(self) -> bool:
        return self.state == "loaded" and self.terms.kind == "generates"

    def takes(self, request: Request) -> bool:
        in_time = request.arrival_s <= self.open_until_s or request.front
        return in_time and request.tokens <= self.kv_tokens

    def is_open_to(self, request: Request) -> bool:
        return self.state == "loaded" and (request.state is State.PAUSED or self.takes(request))


def by_model(seats: Iterable[Seat]) -> dict[str, list[Seat]]:
    found: dict[str, list[Seat]] = {}
    for seat in seats:
        found.setdefault(seat.model, []).append(seat)
    return found
