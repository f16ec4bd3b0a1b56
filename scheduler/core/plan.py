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


@dataclass(slots=True)
class StepResult:
    steps: int = 1
    outputs: dict[int, list[int]] = field(default_factory=dict)  # tokens, for prefix reuse
    finished: dict[int, str] = field(default_factory=dict)  # to the reason
    failed: dict[int, str] = field(default_factory=dict)
    lost: set[int] = field(default_factory=set)  # not fed: their cells must be computed again
    # A sliding window forgets: of these requests' cells, no shorter prefix can be reused.
    shortest_prefixes: dict[int, int] = field(default_factory=dict)
    copy_s: float = 0.0
    engine_s: float = 0.0  # inside the engine, copies apart
