"""The messages between the service and a replica, which are the only link between the two.

The service sends `CommandBatch`, and a replica answers with the kinds of `ReplicaMessage`. Every
message is plain data that can be pickled, so a replica may be a thread, a process or a Ray actor.

A replica's first `ModelLoaded` says that it is up, and `ReplicaStopped` is its last message. In
between it must send a `ReplicaReport` every few seconds, or it is taken to be stuck.
"""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from typing import ClassVar, Literal, NamedTuple, Protocol

from msgspec import Struct

from scheduler.core import events as ev
from scheduler.core.cost_model import CostModel
from scheduler.core.replicas.model_instance import LoadedModelInfo
from scheduler.core.scheduler_commands import Command, SchedulerStats
from scheduler.core.settings import Settings
from scheduler.core.step_plan import KVPayload, Logprob
from scheduler.task import Task
from scheduler.upstream.server_info import UpstreamInfo

# A process that holds a worker switches threads this often. So while other threads handle the
# worker's messages, it still wins the GIL back soon after each call into llama.cpp.
GIL_SWITCH_INTERVAL_S = 0.0002

# Without a cluster, the replica runs on a thread of the server's process, or in a child process.
EngineHost = Literal["thread", "process"]


class CommandBatch(Struct, frozen=True):
    """The dispatcher's commands, such as to add or abort a request, for one model on a replica.

    A replica takes no other message.
    """

    t: float  # The time on the run's clock, by which the replica sets its own.
    commands: list[Command] = []
    tasks: dict[int, Task] = {}  # The task of each `AddRequest` among the commands, by request id.
    shut_down: bool = False  # Tells the replica to report once more, free its models and stop.
    model: str = ""
    # With `shut_down`: the file in which to leave the prefix cache for the next replica.
    save_cache_to: Path | None = None


class ReplicaPlaced(Struct, frozen=True, tag=True):
    """Says that the cluster has found a node for the replica, which is now loading its model."""

    node: str


class ModelLoaded(Struct, frozen=True, tag=True):
    """Says that a replica has loaded a model, and gives what is only known after loading."""

    source: ev.Source
    info: ev.ModelInfo
    settings: Settings  # These hold the sizes that the load chose, such as the KV cache's.
    cost: CostModel  # This was fitted to the steps of the warm-up.
    load_s: float
    kv_format: str = ""  # KV cache contents can only move between replicas with the same format.
    model_version: int = 0  # This is the `ServedModel.version` that was loaded.

    @property
    def loaded_info(self) -> LoadedModelInfo:
        """The facts about the loaded model that routing needs.

        They are the KV cache's size in tokens, how much host memory an offloaded prefix takes, and
        the KV cache's format, which must match for a request to migrate with its cache.
        """
        return LoadedModelInfo(self.settings.kv_tokens, self.settings.pause, self.kv_format)


class ModelLoadFailed(Struct, frozen=True, tag=True):
    """Says that a replica could not load a model. The replica's other models keep serving."""

    model: str
    cause: str
    stuck: bool = False  # The load timed out and is still running, so another cannot begin.
    tries: int = 1  # How many failures this counts as, when the pause before the next is chosen.


class StuckLoadReturned(Struct, frozen=True, tag=True):
    """Says that a model load that had timed out has ended after all, so it may be tried again."""

    model: str


class ModelUnloaded(Struct, frozen=True, tag=True):
    """Says that a replica has carried out a command to unload a model, or did not have it."""

    model: str


class NewTokens(NamedTuple):
    """What one request has produced since the replica's last message about it."""

    id: int
    tokens: list[int]
    logprobs: list[Logprob]
    embeddings: list[bytes]  # One float32 vector for each input that has been finished.
    drafted: list[int]  # The indexes in `tokens` of the accepted draft tokens.


class StreamedTokens(Struct, frozen=True, tag=True):
    """New tokens for streaming clients, sent after a step when no full `ReplicaReport` is due."""

    outputs: list[NewTokens]


class ReplicaReport(Struct, frozen=True, tag=True):
    """One model's new tokens, scheduler events and metrics since its last report on a replica.

    It is also the replica's heartbeat.
    """

    outputs: list[NewTokens]
    stats: SchedulerStats
    events: list[ev.Sample | ev.Log] = []
    model: str = ""
    # The KV cache contents of the requests that are migrating to another replica, by request id.
    kv_payloads: dict[int, KVPayload] = {}
    texts: dict[int, str] = {}  # An upstream has no `outputs`, but each request's new text.


class ReplicaStopped(Struct, frozen=True, tag=True):
    """Says that a replica has stopped or is lost. Nothing that it sends afterwards counts."""

    cause: str = ""  # This is empty if the replica was told to shut down.
    was_killed: bool = False  # A signal ended it, and it gave no reason of its own.


ReplicaMessage = (
    ReplicaPlaced
    | ModelLoaded
    | ModelLoadFailed
    | StuckLoadReturned
    | ModelUnloaded
    | StreamedTokens
    | ReplicaReport
    | ReplicaStopped
)


class FromReplica(NamedTuple):
    """A replica's message as it lies in the service's inbox, marked with its sender."""

    name: str
    incarnation: int  # This rises at each restart, so that a dead replica's messages are ignored.
    message: ReplicaMessage


class UpstreamChanged(Struct, frozen=True):
    """Says whether an upstream is up, and what it has last told about itself."""

    info: UpstreamInfo | None = None  # This is None until it has first answered.
    problem: str = ""  # Why it is down, in words that follow its name.
    is_loading: bool = False

    @property
    def is_up(self) -> bool:
        return self.info is not None and not self.problem


UpstreamMessage = UpstreamChanged | ReplicaReport | ReplicaStopped


class FromUpstream(NamedTuple):
    """The message of an upstream's replica as it lies in the service's inbox."""

    name: str
    message: UpstreamMessage


class Replica(Protocol):
    """The service's handle on a replica, which serves the models on one set of devices."""

    can_be_killed: ClassVar[bool]  # Whether `kill` ends even a replica that hangs.

    def send(self, batch: CommandBatch) -> None:
        """Queues a batch of commands for the replica, without blocking."""

    def kill(self) -> None:
        """Ends the replica as soon as it can be ended, without blocking."""

    @property
    def has_exited(self) -> bool:
        """Whether the replica is gone, so that its models take no more memory."""


# A replica calls this, from any thread, to send a message to the service.
SendToService = Callable[[ReplicaMessage], None]
# Starts the replica of a given name without waiting for it. Each kind of replica provides one.
StartReplica = Callable[[str, SendToService], Replica]
