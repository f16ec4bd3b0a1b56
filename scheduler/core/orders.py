"""What the dispatcher tells a replica's scheduler, and what it hears back. All is plain data."""

from __future__ import annotations

from typing import NamedTuple

from msgspec import Struct

from scheduler.core.cache.returns import Outlook
from scheduler.core.estimates import Estimates
from scheduler.core.events import Ended, Outcome, Paused, Prefilled, Started
from scheduler.core.request import Request, Ticket
from scheduler.core.shares import Standing


class Amend(Struct, frozen=True, tag=True):
    """All that can change a request's rank from outside."""

    id: int
    survival: tuple[float, ...]
    cap: int
    promoted: bool = False
    front: bool = False
    weight: float = 1.0

    @classmethod
    def of(cls, request: Request) -> Amend:
        lengths, marks = request.lengths, (request.promoted, request.front, request.weight)
        return cls(request.id, lengths.survival, lengths.cap, *marks)


class Offer(Struct, frozen=True, tag=True):
    """A candidate, to start when its turn comes."""

    ticket: Ticket
    terms: Amend


class Recall(Struct, frozen=True, tag=True):
    """Give a candidate back, unless it has started."""

    id: int


class End(Struct, frozen=True, tag=True):
    id: int
    outcome: Outcome
    reason: str


class Steer(Struct, frozen=True, tag=True):
    policy: str
    estimates: Estimates
    held: bool
    draining: bool
    held_tenants: frozenset[str]
    max_stall_s: float | None
    token_gap_s: float


class Standings(Struct, frozen=True, tag=True):
    rows: list[Standing]


class Expect(Struct, frozen=True, tag=True):
    """How soon conversations come back."""

    outlook: Outlook


class Load(Struct, frozen=True, tag=True):
    """Bring this model into memory, once those have left."""

    in_place_of: tuple[str, ...] = ()


class Unload(Struct, frozen=True, tag=True):
    for_good: bool = False  # what it has cached goes too


Order = Offer | Amend | Recall | End | Steer | Standings | Expect | Load | Unload


class Gain(NamedTuple):
    """Where a request has got to, and the work done for it since the last tally."""

    id: int
    computed: int
    generated: int
    work_s: float
    saved: float = 0.0


class Tally(Struct):
    """What a scheduler has done since its last one."""

    free_cells: int
    steps: int = 0
    gains: list[Gain] = []
    events: list[Started | Prefilled | Paused | Ended] = []
    # For a waiting request: the tokens that it would find cached, and those of them in host memory.
    prices: dict[int, tuple[int, int]] = {}
    returned: list[int] = []
    obstacle: str = ""  # to its next request, where a slot is free: memory, or prefix
