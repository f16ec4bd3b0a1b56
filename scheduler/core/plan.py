"""What the core asks of a backend, and what the backend answers."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import NamedTuple

from scheduler.core.cost import Work


class Save(NamedTuple):
    """Move a request to host memory, where it takes this many cells' worth."""

    id: int
    cells: int


class Restore(NamedTuple):
    id: int
    cells: int


class Share(NamedTuple):
    """Start a request from the first `cells` of another's."""

    id: int
    source: int
    cells: int


class Drop(NamedTuple):
    """Free a request's cells, wherever they are."""

    id: int


Op = Save | Restore | Share | Drop


class Feed(NamedTuple):
    id: int
    start: int
    tokens: int
    samples: bool


@dataclass(slots=True)
class Plan:
    """The operations in order, then one step. A plan of decodes alone holds for `steps` steps."""

    ops: list[Op]
    feeds: list[Feed]
    work: Work
    steps: int = 1


class Logprob(NamedTuple):
    token: int
    logprob: float
    top: list[tuple[int, float]]


@dataclass(slots=True)
class Stepped:
    """What came of one request in a plan."""

    cells: int = 0  # that are filled now
    generated: int = 0  # none, one or several
    tokens: list[int] = field(default_factory=list)  # a simulation has only their number
    logprobs: list[Logprob] = field(default_factory=list)
    stopped: bool = False  # the answer is complete
    lost: bool = False  # its cells must be computed again
    failure: str = ""


@dataclass(slots=True)
class StepResult:
    requests: dict[int, Stepped] = field(default_factory=dict)
    steps: int = 1  # for timing alone
    # A sliding window forgets: of these requests' cells, no shorter prefix can be reused.
    shortest_prefixes: dict[int, int] = field(default_factory=dict)
    copy_s: float = 0.0
    engine_s: float = 0.0  # inside the engine, copies apart

    def extend(self, later: StepResult) -> None:
        """Take in a further step of the same requests."""
        for id, new in later.requests.items():
            old = self.requests[id]
            old.cells, old.generated = new.cells or old.cells, old.generated + new.generated
            old.tokens += new.tokens
            old.stopped, old.lost, old.failure = new.stopped, new.lost, new.failure
        self.steps += later.steps
        self.engine_s += later.engine_s
        self.shortest_prefixes = later.shortest_prefixes
