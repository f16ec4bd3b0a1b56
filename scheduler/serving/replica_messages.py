"""All that passes between the service and a replica. Each can be serialized."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple, Protocol

from msgspec import Struct

from scheduler.core import events as ev
from scheduler.core.cost_model import CostModel
from scheduler.core.messages import Command, SchedulerStats
from scheduler.core.replicas.model_instance import LoadedModelInfo
from scheduler.core.settings import Settings
from scheduler.core.step_plan import KVPayload, Logprob
from scheduler.task import Task


class CommandBatch(Struct, frozen=True):
    """The one message that a replica takes."""

    t: float  # on the run's clock, which the replica follows
    orders: list[Command] = []
    tasks: dict[int, Task] = {}  # of the offers
    shut_down: bool = False  # report, free the models, and end
    model: str = ""  # whose orders they are


class ReplicaPlaced(Struct, frozen=True, tag=True):
    """A cluster has found it a place, where it is loading."""

    node: str


class ModelLoaded(Struct, frozen=True, tag=True):
    """A model has been loaded. A replica's first says that it is up."""

    source: ev.Source
    info: ev.ModelInfo
    settings: Settings  # with what only the loaded model can say
    cost: CostModel
    load_s: float
    stamp: str = ""
    model_version: int = 0

    @property
    def fittings(self) -> LoadedModelInfo:
        return LoadedModelInfo(self.settings.kv_tokens, self.settings.pause, self.stamp)


class ModelLoadFailed(Struct, frozen=True, tag=True):
    model: str
    cause: str
    stuck: bool = False  # The load is still running, so another cannot begin.


class StuckLoadReturned(Struct, frozen=True, tag=True):
    """A load that was stuck has returned, so its model may be tried again."""

    model: str


class NewTokens(NamedTuple):
    id: int
    tokens: list[int]
    logprobs: list[Logprob]
    embeddings: list[bytes]
    drafted: list[int]  # the places among `tokens` of accepted drafts


class StreamedTokens(Struct, frozen=True, tag=True):
    """Between bulletins, for the streams' sake. The dispatcher need not hear of it."""

    outputs: list[NewTokens]


class ReplicaReport(Struct, frozen=True, tag=True):
    """One comes every few seconds, even from a replica that is idle."""

    outputs: list[NewTokens]
    tally: SchedulerStats
    events: list[ev.Sample | ev.Log] = []
    model: str = ""
    kv_payloads: dict[int, KVPayload] = {}  # of the tally's luggage


class ReplicaStopped(Struct, frozen=True, tag=True):
    """Its last message."""

    cause: str = ""  # none, if it was told to go


ReplicaMessage = (
    ReplicaPlaced
    | ModelLoaded
    | ModelLoadFailed
    | StuckLoadReturned
    | StreamedTokens
    | ReplicaReport
    | ReplicaStopped
)


class Replica(Protocol):
    """The models on one set of devices."""

    def send(self, errand: CommandBatch) -> None:
        """Never waits."""


# From its name, and where its news goes.
StartReplica = Callable[[str, Callable[[ReplicaMessage], None]], Replica]
