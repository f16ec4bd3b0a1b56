"""All that passes between the service and a replica. Each can be serialized."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple, Protocol

from msgspec import Struct

from scheduler.core import events as ev
from scheduler.core.cost import CostModel
from scheduler.core.orders import Order, Tally
from scheduler.core.plan import Logprob, Parcel
from scheduler.core.seats import Fittings
from scheduler.core.settings import Settings
from scheduler.task import Task


class Errand(Struct, frozen=True):
    """The one message that a replica takes."""

    t: float  # on the run's clock, which the replica follows
    orders: list[Order] = []
    tasks: dict[int, Task] = {}  # of the offers
    last: bool = False  # report, free the models, and end
    model: str = ""  # whose orders they are


class Landed(Struct, frozen=True, tag=True):
    """A cluster has found it a place, where it is loading."""

    box: str


class Ready(Struct, frozen=True, tag=True):
    """A model has been loaded. A replica's first says that it is up."""

    source: ev.Source
    info: ev.ModelInfo
    settings: Settings  # with what only the loaded model can say
    cost: CostModel
    took_s: float
    stamp: str = ""
    edition: int = 0

    @property
    def fittings(self) -> Fittings:
        return Fittings(self.settings.kv_tokens, self.settings.pause, self.stamp)


class NotLoaded(Struct, frozen=True, tag=True):
    model: str
    cause: str
    stuck: bool = False  # The load is still running, so another cannot begin.


class LoadReturned(Struct, frozen=True, tag=True):
    """A load that was stuck has returned, so its model may be tried again."""

    model: str


class Output(NamedTuple):
    id: int
    tokens: list[int]
    logprobs: list[Logprob]
    vectors: list[bytes]
    drafted: list[int]  # the places among `tokens` of accepted drafts


class Gained(Struct, frozen=True, tag=True):
    """Between bulletins, for the streams' sake. The dispatcher need not hear of it."""

    outputs: list[Output]


class Bulletin(Struct, frozen=True, tag=True):
    """One comes every few seconds, even from a replica that is idle."""

    outputs: list[Output]
    tally: Tally
    events: list[ev.Sample | ev.Log] = []
    model: str = ""
    parcels: dict[int, Parcel] = {}  # of the tally's luggage


class Gone(Struct, frozen=True, tag=True):
    """Its last message."""

    cause: str = ""  # none, if it was told to go


News = Landed | Ready | NotLoaded | LoadReturned | Gained | Bulletin | Gone


class Replica(Protocol):
    """The models on one set of devices."""

    def send(self, errand: Errand) -> None:
        """Never waits."""


# From its name, and where its news goes.
StartReplica = Callable[[str, Callable[[News], None]], Replica]
