"""What the dispatcher tells a replica's scheduler, and what it hears back. All is plain data."""

from __future__ import annotations

from typing import NamedTuple

from msgspec import Struct

from scheduler.core.cache.returns import Outlook
from scheduler.core.estimates import Estimates
from scheduler.core.events import Ended, Outcome, Paused, Prefilled, Started
from scheduler.core.lengths import shared_lengths
from scheduler.core.plan import Luggage
from scheduler.core.request import Prompt, Request, State, Ticket
from scheduler.core.shares import Standing
from scheduler.core.width import Width


class Amend(Struct, frozen=True, tag=True):
    """All that can change a request's rank from outside."""

    id: int
    survival: tuple[float, ...]
    cap: int
    promoted: bool = False
    front: bool = False
    weight: float = 1.0
    standby: bool = False  # it keeps its prefix there, and may not start yet

    @classmethod
    def of(cls, request: Request, standby: bool = False) -> Amend:
        lengths, marks = request.lengths, (request.promoted, request.front, request.weight)
        return cls(request.id, lengths.survival, lengths.cap, *marks, standby)

    def apply_to(self, request: Request) -> None:
        request.lengths = shared_lengths(self.survival, self.cap)
        request.promoted, request.front = self.promoted, self.front
        request.weight, request.standby = self.weight, self.standby


class Resumption(NamedTuple):
    """How far a request got on another replica."""

    generated: int
    saved: float
    since_s: float
    luggage: Luggage | None


class Offer(Struct, frozen=True, tag=True):
    """A candidate, to start when its turn comes."""

    ticket: Ticket
    terms: Amend
    resumption: Resumption | None = None

    def request(self, prompt: Prompt | None) -> Request:
        """The replica's own copy."""
        request = Request.of(self.ticket, shared_lengths(self.terms.survival, self.terms.cap))
        self.terms.apply_to(request)
        if prompt is not None:
            request.token_ids, request.cache_scope, request.settled = prompt
        if self.resumption is not None:
            request.generated, request.saved, since_s, _ = self.resumption
            request.state, request.since_s = State.PAUSED, since_s
            request.first_token_s = request.last_token_s = since_s
        return request


class Recall(Struct, frozen=True, tag=True):
    """Give a candidate back, unless it has started."""

    id: int


class Move(Struct, frozen=True, tag=True):
    """Give a paused answer back, unless it is running again."""

    id: int
    with_state: bool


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


class Resize(Struct, frozen=True, tag=True):
    """Run at most this many at once."""

    width: Width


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


Order = Offer | Amend | Recall | Move | End | Steer | Resize | Standings | Expect | Load | Unload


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
    luggage: dict[int, Luggage] = {}  # of some of those
    obstacle: str = ""  # to its next request, where a slot is free: memory, or prefix
