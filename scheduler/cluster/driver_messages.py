"""The messages between the server and the process that is Ray's driver.

The server first sends a `JoinRequest`, and gets `Joined` or `JoinFailed`. Each actor is then known
by a key that the server chooses. A replica's own messages travel in `Packet`s, which the driver
never unpickles.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from scheduler.cluster.options import ClusterOptions
from scheduler.core.settings import MAX_REPLICAS
from scheduler.models.hardware.host_memory_limits import HostMemoryBudget
from scheduler.serving.registry.fetch_and_size_model import AvailableMemory


class ClusterNode(NamedTuple):
    """One machine of the cluster, with the resources that Ray may hand out on it."""

    name: str
    gpus: int
    cores: int


class ReplicaResources(NamedTuple):
    """The GPUs and cores that Ray reserves for each replica."""

    gpus: int
    cores: float

    @property
    def ray_options(self) -> dict[str, Any]:
        return {"num_gpus": self.gpus, "num_cpus": self.cores, "scheduling_strategy": "SPREAD"}

    def max_replicas(self, nodes: Sequence[ClusterNode]) -> int:
        """Returns how many replicas with these resources the nodes have room for."""
        if self.gpus:
            return sum(node.gpus for node in nodes)
        if self.cores:
            return sum(int(node.cores / self.cores) for node in nodes)
        return MAX_REPLICAS

    def default_replicas(self, nodes: Sequence[ClusterNode]) -> int:
        """Returns the default number of replicas: one for each GPU, or else for each node."""
        if self.gpus:
            count = sum(node.gpus for node in nodes)
        else:
            count = len([node for node in nodes if node.cores >= self.cores])
        return min(MAX_REPLICAS, count)


class JoinRequest(NamedTuple):
    """Asks the Ray driver process to start or join a cluster, and says what replicas will need."""

    options: ClusterOptions
    wants_gpus: bool = True
    threads: int | None = None
    is_mock: bool = False  # A mock replica reserves no GPU and no cores.
    host_memory: HostMemoryBudget | None = None  # With this, a replica's memory is measured.
    # When the driver is restarted, the first join's choices stand, since the nodes that have GPUs
    # may not be back yet.
    earlier: Joined | None = None


class Joined(NamedTuple):
    """Says that the Ray driver has joined the cluster, and how many replicas of what size fit."""

    nodes: tuple[ClusterNode, ...]
    replicas: int
    resources: ReplicaResources
    replicas_per_node: int  # This many replicas share one node's cores and host memory.
    available_memory: AvailableMemory | None


class JoinFailed(NamedTuple):
    """Says that the driver could not join the cluster, or has since lost it."""

    cause: str


class ClusterStatus(NamedTuple):
    """The Ray driver's periodic report of how many replicas there should be, and any problem."""

    replicas: int | None  # How many there should be, or None if that does not follow the nodes.
    problem: str  # This is empty while all is well.


class StartActor(NamedTuple):
    """Asks the driver for a new actor, which may have to wait for free resources."""

    key: int


class ActorPlaced(NamedTuple):
    """Says that a replica's Ray actor has started on a node, and can take messages."""

    key: int
    node: str


class Packet(NamedTuple):
    """A pickled list of messages to or from one actor."""

    key: int
    data: bytes


class StopActor(NamedTuple):
    """Asks the driver to kill an actor, after giving it this long to send its last messages."""

    key: int
    after_s: float


class ActorStopped(NamedTuple):
    """Says that a replica's Ray actor has been killed or lost. Nothing more comes from it."""

    key: int
    cause: str


ToDriver = StartActor | Packet | StopActor
FromDriver = Joined | JoinFailed | ClusterStatus | ActorPlaced | Packet | ActorStopped
