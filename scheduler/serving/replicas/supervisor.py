"""Keeps the replicas running: it notices one that has died or is stuck, and starts it again.

A replica's state changes as follows.

    from               to        when
    waiting            loading   the cluster has found it a node (a local replica skips this)
    waiting, loading   serving   it has loaded its first model
    serving            draining  the operator drains it, which `resume` undoes
    draining           drained   it has stopped
    any other          lost      it has died, or has been silent for too long
    lost               waiting   it is restarted after a pause, unless it has failed too often
    lost, drained      waiting   the operator resumes it
"""

from __future__ import annotations

import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from scheduler.core.events import ReplicaState
from scheduler.core.settings import MAX_REPLICAS
from scheduler.errors import InferQueueError
from scheduler.serving.replica_messages import (
    CommandBatch,
    FromReplica,
    ModelLoaded,
    Replica,
    ReplicaMessage,
    ReplicaPlaced,
    ReplicaStopped,
    StartReplica,
)

# A replica reports every few seconds, so one that is silent for this long is stuck in a step.
STUCK_AFTER_S = 60.0
# Once the server is stopping, a replica that is silent for this long is no longer waited for.
_CLOSING_S = 3.0
# A gap this long between two checks means that the whole process or machine was suspended.
_SUSPENDED_AFTER_S = 5.0
# A replica that is restarted in this process has this long to load its model.
_RELOAD_LIMIT_S = 900.0
# A replica that fails this often within the window below is not restarted again.
_MAX_FAILURES = 3
_FAILURE_WINDOW_S = 600.0
# The pause before a restart is this long for each recent failure.
_RESTART_AFTER_S = 0.5
# The pause before another try at finding a node grows by this much each time, up to the maximum.
_PLACEMENT_RETRY_S = 2.0
_MAX_PLACEMENT_RETRY_S = 20.0


@dataclass
class SupervisedReplica:
    """One replica's state and failure history, which last across its restarts."""

    state: ReplicaState = "waiting"
    node: str = ""
    device: str = ""
    stop_cause: str = ""  # Why it was last lost. This is cleared once it serves again.
    handle: Replica | None = None  # This is None while no incarnation is running.
    incarnation: int = 0
    first_load: ModelLoaded | None = None  # A restart must get as much memory as this load had.
    told_to_stop: bool = False
    last_heard_s: float = 0.0
    failure_times_s: list[float] = field(default_factory=list)
    failed_placements: int = 0  # The starts in a row for which the cluster found no node.
    restart_at_s: float = 0.0

    @property
    def silent_s(self) -> float:
        return time.monotonic() - self.last_heard_s

    @property
    def is_up(self) -> bool:
        return self.state in ("serving", "draining")

    @property
    def is_given_up(self) -> bool:
        """Whether the replica has failed too often to be restarted."""
        return self.state == "lost" and len(self.failure_times_s) >= _MAX_FAILURES

    @property
    def is_retired(self) -> bool:
        """Whether the replica will stay down unless the operator resumes it."""
        return self.is_given_up or self.state == "drained"


class ReplicaSupervisor:
    """Starts, stops and restarts the replicas. Only the service's thread may change it.

    Whatever a lost replica still sends is ignored. On a cluster, a restarted replica may come up
    on other hardware, and the other replicas continue its requests meanwhile.
    """

    def __init__(
        self, count: int, start: StartReplica, post: Callable[[FromReplica], None], clustered: bool
    ) -> None:
        """Starts `count` replicas, each by a call of `start`.

        `post` delivers a replica's message to the server's main loop. `clustered` says whether the
        replicas are Ray actors rather than local threads.
        """
        self.clustered = clustered
        self._replicas: dict[str, SupervisedReplica] = {}
        self._start = start
        self._post = post
        self._last_check_s = time.monotonic()
        self._closing = False
        self._cluster_capacity = count
        self._grow_to(count)

    @property
    def replicas(self) -> Mapping[str, SupervisedReplica]:
        """Every replica by name, including the stopped ones, for reading only."""
        return self._replicas

    @property
    def is_starting(self) -> bool:
        """Whether any replica is loading its model for the first time. Any thread may ask."""
        replicas = list(self._replicas.values())
        return any(one.state == "loading" and one.incarnation == 0 for one in replicas)

    @property
    def all_stopped(self) -> bool:
        return all(replica.handle is None for replica in self._replicas.values())

    @property
    def all_retired(self) -> bool:
        """Whether no replica is up or will come back, so that the server cannot go on."""
        return all(replica.is_retired for replica in self._replicas.values())

    @property
    def give_up_cause(self) -> str:
        """The last error of a replica that has failed too often to be restarted, or else ""."""
        causes = (one.stop_cause for one in self._replicas.values() if one.is_given_up)
        return next(causes, "").rstrip(".")

    def send(self, name: str, batch: CommandBatch) -> None:
        """Sends commands to the replica called `name`, or drops them if it is not running.

        They go through a `ThreadReplica`, or on a cluster a `RemoteReplica`, and reach
        `Worker._handle_message` on the replica's thread.
        """
        handle = self._replicas[name].handle
        if handle is not None:
            handle.send(batch)

    def accept(self, received: FromReplica) -> ReplicaMessage | None:
        """Updates a replica's state from its message, and returns the message to act on.

        That is None if the message is from a thread or actor that has since been given up as dead.
        """
        replica = self._replicas[received.name]
        message = received.message
        if received.incarnation != replica.incarnation:
            return None
        if not isinstance(message, ReplicaStopped):
            replica.last_heard_s = time.monotonic()
        if isinstance(message, ReplicaPlaced):
            replica.state = "loading"
            replica.node = message.node
            replica.failed_placements = 0
        if isinstance(message, ModelLoaded) and not replica.is_up:
            message = self._mark_up(replica, message)
        if isinstance(message, ReplicaStopped):
            self._mark_stopped(replica, message.cause)
        return message

    def _mark_up(self, replica: SupervisedReplica, loaded: ModelLoaded) -> ReplicaMessage:
        """Marks a replica as serving once its model has loaded, and returns `loaded` unchanged.

        If a restarted local replica got a smaller KV cache or fewer GPU layers than before, the
        result is a `ReplicaStopped` message instead.
        """
        first = replica.first_load
        if first is None or self.clustered or first.info.name != loaded.info.name:
            first = loaded
        replica.first_load = first
        replica.state = "serving"
        replica.stop_cause = ""
        replica.device = loaded.info.device
        has_smaller_cache = loaded.settings.kv_tokens < first.settings.kv_tokens
        if has_smaller_cache or loaded.info.gpu_layers < first.info.gpu_layers:
            return ReplicaStopped("it came back with less memory than it had")
        return loaded

    def _mark_stopped(self, replica: SupervisedReplica, cause: str) -> None:
        now = time.monotonic()
        self._abandon(replica)
        if replica.state == "draining" or self._closing:
            replica.state = "drained"
            return
        if self.clustered and replica.state == "waiting":
            # Finding no node is the cluster's fault and may pass, so it counts as no failure.
            replica.failed_placements += 1
            pause_s = min(_MAX_PLACEMENT_RETRY_S, _PLACEMENT_RETRY_S * replica.failed_placements)
        else:
            recent = [t for t in replica.failure_times_s if now - t < _FAILURE_WINDOW_S]
            replica.failure_times_s = [*recent, now]
            pause_s = _RESTART_AFTER_S * len(replica.failure_times_s)
        replica.restart_at_s = now + pause_s
        replica.state = "lost"
        replica.stop_cause = cause

    def _abandon(self, replica: SupervisedReplica) -> None:
        """Ignores a replica's current thread or actor from now on, and tells it to shut down."""
        if replica.handle is not None:
            replica.handle.send(CommandBatch(0.0, shut_down=True))
        replica.handle = None
        replica.incarnation += 1

    def check(self) -> None:
        """Reports stuck replicas as stopped, and restarts dead ones whose retry delay has passed.

        Call it every second or so. A long gap between calls is taken for a suspended machine.
        """
        now = time.monotonic()
        was_suspended = now - self._last_check_s > _SUSPENDED_AFTER_S
        self._last_check_s = now
        for name, replica in self._replicas.items():
            if was_suspended:  # The silence was not the replica's fault.
                replica.last_heard_s = now
            cause = self._why_stuck(replica, now - replica.last_heard_s)
            if cause:
                self._post(FromReplica(name, replica.incarnation, ReplicaStopped(cause)))
            may_restart = replica.state == "lost" and not (replica.is_given_up or self._closing)
            if may_restart and now >= replica.restart_at_s:
                self._launch(name)

    def _why_stuck(self, replica: SupervisedReplica, silent_s: float) -> str:
        limit_s = _CLOSING_S if self._closing else STUCK_AFTER_S
        if replica.is_up and silent_s > limit_s:
            return f"one step has taken over {limit_s:g} s"
        if replica.state == "waiting" and not self.clustered and silent_s > _RELOAD_LIMIT_S:
            return f"its load has taken over {_RELOAD_LIMIT_S:g} s"
        return ""

    def _launch(self, name: str) -> None:
        replica = self._replicas[name]
        incarnation = replica.incarnation
        replica.state = "waiting"
        replica.told_to_stop = False
        replica.last_heard_s = time.monotonic()
        # The replica's messages go to the service's inbox, and from there to `Service._receive`.
        replica.handle = self._start(
            name, lambda message: self._post(FromReplica(name, incarnation, message))
        )

    def _grow_to(self, count: int) -> None:
        while len(self._replicas) < min(count, MAX_REPLICAS) and not self._closing:
            name = str(len(self._replicas) + 1)
            self._replicas[name] = SupervisedReplica()
            self._launch(name)

    def set_cluster_capacity(self, capacity: int) -> None:
        """Records how many replicas the cluster has room for, and starts more if that has grown.

        Existing replicas that still wait for a node take up the new room first.
        """
        active = [one for one in self._replicas.values() if not one.is_retired]
        gained = capacity - max(self._cluster_capacity, len(active))
        self._cluster_capacity = capacity
        self._grow_to(len(self._replicas) + gained)

    def add(self) -> None:
        """Starts one more replica, or raises InferQueueError with the reason why not."""
        self._require_cluster()
        if len(self._replicas) >= MAX_REPLICAS:
            raise InferQueueError(f"There can be at most {MAX_REPLICAS} replicas.")
        self._grow_to(len(self._replicas) + 1)

    def drain(self, name: str) -> None:
        """Marks a replica as draining, or raises InferQueueError if no other one is serving."""
        replica = self._find(name)
        others = (other for other in self._replicas.values() if other is not replica)
        if not replica.is_retired and all(other.state != "serving" for other in others):
            raise InferQueueError(f"No replica but {name} serves. Wait for another, or add one.")
        self._require_not_stopping(name)
        if replica.is_up:
            replica.state = "draining"
        else:
            self._abandon(replica)
            replica.state = "drained"

    def resume(self, name: str) -> None:
        """Puts a replica back in service: cancels its drain, or restarts it if it is down."""
        replica = self._find(name)
        self._require_not_stopping(name)
        if replica.is_up:
            replica.state = "serving"
        elif replica.handle is None and not self._closing:
            replica.failure_times_s.clear()
            self._launch(name)

    def _find(self, name: str) -> SupervisedReplica:
        self._require_cluster()
        if name not in self._replicas:
            raise InferQueueError(f"There is no replica {name}.")
        return self._replicas[name]

    def _require_cluster(self) -> None:
        if not self.clustered:
            raise InferQueueError("This server is one process. Start it with --ray for replicas.")

    def _require_not_stopping(self, name: str) -> None:
        replica = self._replicas[name]
        if replica.is_up and replica.told_to_stop:
            raise InferQueueError(f"Replica {name} is still stopping. Try again in a moment.")

    def stop(self, name: str, now: float) -> None:
        """Tells a replica to shut down, only once. `now` is the timestamp for that command."""
        replica = self._replicas[name]
        if not replica.told_to_stop:
            replica.told_to_stop = True
            self.send(name, CommandBatch(now, shut_down=True))

    def close(self, now: float) -> None:
        """Tells every replica to shut down. One that is still loading is not waited for."""
        self._closing = True
        for name, replica in self._replicas.items():
            self.stop(name, now)
            replica.last_heard_s = time.monotonic()
            if not replica.is_up:
                self._abandon(replica)
                has_failed = replica.stop_cause and replica.state != "drained"
                replica.state = "lost" if has_failed else "drained"
