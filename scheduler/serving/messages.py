"""All that passes between the service and a replica. Each can be serialized."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple, Protocol

from msgspec import Struct

from scheduler.core import events as ev
from scheduler.core.cost import CostModel
from scheduler.core.orders import Order, Tally
from scheduler.core.plan import Logprob
from scheduler.core.settings import Settings
from scheduler.task import Task


class Errand(Struct, frozen=True):
    """The one message that a replica takes."""

    t: float  # on the run's clock, which the replica follows
    orders: list[Order] = []
    tasks: dict[int, Task] = {}  # of the offers
    last: bool = False  # report, free the model, and end


class Ready(Struct, frozen=True, tag=True):
    source: ev.Source
    info: ev.ModelInfo
    settings: Settings  # with what only the loaded model can say
    cost: CostModel
    spare_gpu_bytes: int


class Output(NamedTuple):
    id: int
    tokens: list[int]
    logprobs: list[Logprob]


class Bulletin(Struct, frozen=True, tag=True):
    """One comes every few seconds, even from a replica that is idle."""

    outputs: list[Output]
    tally: Tally
    events: list[ev.Sample | ev.Log] = []


class Gone(Struct, frozen=True, tag=True):
    """Its last message."""

    cause: str = ""  # none, if it was told to go


News = Ready | Bulletin | Gone


class Replica(Protocol):
    """One model on one set of devices."""

    def send(self, errand: Errand) -> None:
        """Never waits."""


# From its name, the pool that it must have (or None, for what fits), and where its news goes.
StartReplica = Callable[[str, int | None, Callable[[News], None]], Replica]
