"""A request as the scheduler sees it. It holds no true length."""

from __future__ import annotations

from array import array
from dataclasses import dataclass
from enum import Enum, IntEnum

from scheduler.core.events import Arrived
from scheduler.core.lengths import Lengths


class State(Enum):
    WAITING = "waiting"
    RUNNING = "running"
    PAUSED = "paused"
    ENDED = "ended"


_LEGAL = {
    State.WAITING: (State.RUNNING, State.ENDED),
    State.RUNNING: (State.PAUSED, State.ENDED),
    State.PAUSED: (State.RUNNING, State.ENDED),
    State.ENDED: (),
}


class Tier(IntEnum):
    """Sorts before a policy's key."""

    FRONT = 0  # the operator put it there
    PROMOTED = 1
    SHELTERED = 2
    NORMAL = 3


Rank = tuple[Tier, float, int]
Account = tuple[str, str]


@dataclass(slots=True, eq=False)
class Request:
    """Ids rise with arrival."""

    id: int
    arrival_s: float
    prompt_tokens: int
    max_tokens: int
    account: Account
    lengths: Lengths
    weight: float = 1.0
    due_s: float = 0.0  # for its first token
    token_ids: array[int] | None = None  # None where prefixes are not reused
    cache_scope: str = ""
    state: State = State.WAITING
    generated: int = 0
    computed: int = 0  # tokens whose cells are filled, in the pool or in host memory
    reusable: int = 0  # prompt tokens that it expects to find cached
    promoted: bool = False
    front: bool = False
    rank: Rank = (Tier.NORMAL, 0.0, 0)
    since_s: float = 0.0
    service_s: float = 0.0
    prefilling: bool = True

    @classmethod
    def of(cls, arrival: Arrived, lengths: Lengths) -> Request:
        return cls(
            arrival.id,
            arrival.t,
            arrival.prompt_tokens,
            arrival.max_tokens,
            (arrival.tenant, arrival.service_class),
            lengths.capped(arrival.max_tokens),
        )

    @property
    def tokens(self) -> int:
        """The cells that its next token needs."""
        return self.prompt_tokens + self.generated

    def move(self, state: State, now: float) -> None:
        if state not in _LEGAL[self.state]:
            raise AssertionError(f"request {self.id} cannot go from {self.state} to {state}")
        if self.state is State.RUNNING:
            self.service_s += now - self.since_s
        self.state, self.since_s = state, now
