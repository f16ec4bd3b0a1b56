"""What passes between the server and its relay. A replica's own messages go inside, unread."""

from __future__ import annotations

from typing import Any, NamedTuple

from scheduler.cluster.options import ClusterOptions
from scheduler.core.settings import MAX_REPLICAS
from scheduler.models.hardware.host_memory_limits import HostMemoryBudget
from scheduler.serving.registry.model_opener import MemorySurvey


class JoinRequest(NamedTuple):
    """The server's first, beside a folder for Ray's files."""

    options: ClusterOptions
    wants_gpus: bool = True
    threads: int | None = None
    weightless: bool = False  # as the mock is: it takes no GPU and no cores
    host_memory: HostMemoryBudget | None = None  # with none, a replica's room is not surveyed
    earlier: Joined | None = None  # its terms hold, though the boxes with GPUs may not be back yet


class Node(NamedTuple):
    name: str
    gpus: int
    cores: int


class ReplicaResources(NamedTuple):
    """What Ray sets aside for each replica."""

    gpus: int
    cores: float

    @property
    def options(self) -> dict[str, Any]:
        return {"num_gpus": self.gpus, "num_cpus": self.cores, "scheduling_strategy": "SPREAD"}

    def max_replicas(self, found: tuple[Node, ...]) -> int:
        if not (self.gpus or self.cores):
            return MAX_REPLICAS
        return sum(box.gpus if self.gpus else int(box.cores / self.cores) for box in found)

    def default_replicas(self, found: tuple[Node, ...]) -> int:
        """Without `--replicas`: one for each GPU, or else for each box."""
        each = (box.gpus if self.gpus else box.cores >= self.cores for box in found)
        return min(MAX_REPLICAS, sum(each))


class Joined(NamedTuple):
    nodes: tuple[Node, ...]
    replicas: int
    resources: ReplicaResources
    sharing: int  # replicas on a box, among which its cores are divided
    survey: MemorySurvey | None


class JoinFailed(NamedTuple):
    """Or no longer."""

    cause: str


class ClusterStatus(NamedTuple):
    """How the cluster stands, every few seconds."""

    replicas: int | None  # that there should be, if that follows its boxes
    trouble: str


class StartActor(NamedTuple):
    key: int


class ActorPlaced(NamedTuple):
    key: int
    box: str


class Packet(NamedTuple):
    """A pickled list, going either way."""

    key: int
    data: bytes


class StopActor(NamedTuple):
    key: int
    after_s: float


class ActorStopped(NamedTuple):
    """The last of a replica."""

    key: int
    cause: str


ToDriver = StartActor | Packet | StopActor
FromDriver = Joined | JoinFailed | ClusterStatus | ActorPlaced | Packet | ActorStopped
