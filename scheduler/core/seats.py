"""The dispatcher's picture of one model on one replica."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from scheduler.core.cost import CostModel
from scheduler.core.events import Residence
from scheduler.core.request import Request, State
from scheduler.core.settings import ModelTerms, PauseSize
from scheduler.core.width import Width

_ASSUMED = PauseSize(unit_bytes=128 << 10, cell_bytes=128 << 10)  # an 8B model's


class Fittings(NamedTuple):
    """What only a replica that has loaded the model can say of it."""

    kv_tokens: int = 0  # with none, its terms say
    pause: PauseSize | None = None
    stamp: str = ""  # state moves only between seats with the same


def seat_name(replica: str, model: str) -> str:
    return f"{replica}/{model}" if model else replica


@dataclass(eq=False)
class Seat:
    replica: str
    terms: ModelTerms
    cost: CostModel
    free_cells: int
    state: Residence = "loaded"
    fittings: Fittings = Fittings()  # noqa: RUF009
    draining: bool = False
    obstacle: str = ""
    width: Width | None = None  # under `--slots auto`, once it has been chosen
    begun: dict[int, Request] = field(default_factory=dict)  # that run now
    waiting: dict[int, Request] = field(default_factory=dict)  # its candidates, and those paused
    recalled: set[int] = field(default_factory=set)
    standby: set[int] = field(default_factory=set)

    load_s: float = 0.0
    loads: int = 0
    failures: int = 0  # in a row
    since_s: float = 0.0  # in this state
    used_s: float = 0.0
    has_served: bool = True  # Since its last load, it has taken some request further than before.
    restore_s: float = 0.0  # This is the cost of the pauses at its last unloading.
    max_stall_s: float | None = None  # It lowers the usual limit, in preparation for a swap.
    arrivals: deque[float] = field(default_factory=lambda: deque(maxlen=64))
    open_until_s: float = math.inf  # later arrivals must wait for another model's turn
    wish: bool | None = None  # the operator's: that it be loaded, or unloaded
    blocked: str = ""  # This says why its model cannot be loaded now, if it cannot.
    retired: bool = False  # it is no longer listed, and goes once its requests have ended

    @property
    def model(self) -> str:
        return self.terms.name

    @property
    def name(self) -> str:
        return seat_name(self.replica, self.model)

    @property
    def slots(self) -> int:
        """How many may run at once now."""
        return self.width.rows if self.width else self.terms.slots

    @property
    def kv_tokens(self) -> int:
        return self.fittings.kv_tokens or self.terms.kv_tokens

    @property
    def stamp(self) -> str:
        return self.fittings.stamp

    @property
    def running(self) -> int:
        return len(self.begun)

    @property
    def free_slots(self) -> int:
        """More may be running than a batch that has just been narrowed has slots."""
        return max(0, self.slots - self.running)

    @property
    def is_open(self) -> bool:
        return self.state == "loaded" and not self.draining

    @property
    def generates_now(self) -> bool:
        return self.state == "loaded" and self.terms.kind == "generates"

    def state_bytes(self, cells: int) -> int:
        size = self.fittings.pause or _ASSUMED
        return size.unit_bytes * (size.page_worth(cells) + size.checkpoint_worth(cells))

    def holds(self, request: Request) -> bool:
        """A pool that is smaller than the others must hold its expected answer too."""
        if self.kv_tokens >= self.terms.kv_tokens:
            return True
        return request.tokens + request.lengths.remaining(request.generated) <= self.kv_tokens

    def takes(self, request: Request) -> bool:
        urged = request.front or request.state is State.PAUSED
        return (urged or request.arrival_s <= self.open_until_s) and self.holds(request)

    def is_open_to(self, request: Request) -> bool:
        return self.is_open and self.takes(request)


def by_model(seats: Iterable[Seat]) -> dict[str, list[Seat]]:
    found: dict[str, list[Seat]] = {}
    for seat in seats:
        found.setdefault(seat.model, []).append(seat)
    return found
