"""Tells the dispatcher and the operator when a replica comes up, is drained or is lost."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Literal

import psutil
from msgspec.structs import replace

from scheduler.core import events as ev
from scheduler.core.dispatch.dispatcher import Dispatcher
from scheduler.errors import InferQueueError
from scheduler.serving.gauge_totals import ClusterTotals
from scheduler.serving.registry.apply_model_changes import ModelManager
from scheduler.serving.replica_messages import (
    CommandBatch,
    FromReplica,
    ModelLoaded,
    ModelLoadFailed,
    ModelUnloaded,
    ReplicaMessage,
    ReplicaStopped,
    StuckLoadReturned,
)
from scheduler.serving.replicas.restart_backoff import CrashedLoads
from scheduler.serving.replicas.supervisor import ReplicaSupervisor
from scheduler.serving.requests.output_processor import OutputProcessor
from scheduler.telemetry.event_bus import EventBus

# A remote replica is sent the time at least this often, or its clock would drift while it is idle.
_CLOCK_SYNC_INTERVAL_S = 30.0
_MODEL_CHANGED = "its model was changed while it loaded"


class ReplicaManager:
    """Passes on each replica's start, drain or failure to the dispatcher and the event stream.

    It also publishes the replicas' metrics. Only the service's thread may call it.
    """

    def __init__(
        self,
        supervisor: ReplicaSupervisor,
        dispatcher: Dispatcher,
        outputs: OutputProcessor,
        models: ModelManager,
        bus: EventBus,
    ) -> None:
        self.has_had_upstreams = False  # The event stream then tells of each replica.
        self._supervisor = supervisor
        self._dispatcher = dispatcher
        self._outputs = outputs
        self._models = models
        self._bus = bus
        self._totals = ClusterTotals()
        self._clocks_synced_s = 0.0
        self._crashed_loads = CrashedLoads()

    def accept(self, received: FromReplica) -> ReplicaMessage | None:
        """Returns a replica's message for handling, or None if that replica was declared dead.

        If a new replica reports loading a model that has since been changed, a `ReplicaStopped` is
        returned instead, so that the replica is restarted.
        """
        message = received.message
        if (
            isinstance(message, ModelLoaded)
            and received.name not in self._dispatcher.replica_names
            and not self._models.is_current(message)
        ):
            stopped = ReplicaStopped(_MODEL_CHANGED)
            received = received._replace(message=stopped)
        return self._supervisor.accept(received)

    def handle_state_change(self, name: str, message: ReplicaMessage | None) -> None:
        """Tells the dispatcher that a replica has come up, stopped, or ended a load or unload."""
        if isinstance(message, ModelLoaded):
            self._crashed_loads.forget(name, message.info.name)
        elif isinstance(message, ModelLoadFailed) and message.stuck:  # It may cost a restart.
            self._crashed_loads.add(name, message.model, message.cause)
        if isinstance(message, ReplicaStopped):
            self._replica_stopped(name, message)
        elif isinstance(message, ModelUnloaded):
            self._bus.publish([ev.ModelFreed(t=self._bus.now(), model=message.model, replica=name)])
        elif name in self._dispatcher.replica_names:
            if isinstance(message, ModelLoaded | ModelLoadFailed | StuckLoadReturned):
                self._models.handle_load_result(name, message)
        elif isinstance(message, ModelLoaded):
            self._replica_came_up(name, message)
        self._publish_states()

    def _replica_came_up(self, name: str, loaded: ModelLoaded) -> None:
        info = loaded.info
        self._models.mark_loaded(info.name)
        self._dispatcher.add_replica(name, loaded.loaded_info, info.name)
        self._dispatcher.set_cost(name, info.name, loaded.cost)
        for failure in self._crashed_loads.failures_on(name):
            self._models.handle_load_result(name, failure)
        if self._supervisor.clustered:
            if info.warning and info.warning != self._bus.header.model.warning:
                self._bus.log("warning", f"replica {name}: {info.warning}")
        else:
            self._publish_lost_models(name, info.name)
            if (status := self._bus.request_log.statuses.get("worker")) and not status.ok:
                self._bus.set_status("worker", True, f"replica {name} was restarted")
        self._dispatcher.pause_timeouts(self._supervisor.is_suspending, self._bus.now())

    def _publish_lost_models(self, replica: str, loaded_model: str) -> None:
        """Publishes that a local replica has started again with only one of the models it had.

        On a cluster, the replica's own change of state says so.
        """
        now = self._bus.now()
        with self._bus.lock:
            self._bus.publish(
                [
                    replace(event, t=now, state="unloaded", why="restart")
                    for event in self._bus.request_log.models.values()
                    if event.replica == replica
                    and event.model != loaded_model
                    and event.state in ("loaded", "loading")
                ]
            )

    def _replica_stopped(self, name: str, stopped: ReplicaStopped) -> None:
        """Removes a stopped replica. Its requests resume on the next one, or on another."""
        supervisor = self._supervisor
        replica = supervisor.replicas[name]
        cause = stopped.cause
        crashed = bool(cause) and not supervisor.is_suspending
        if crashed and cause != _MODEL_CHANGED:
            self._models.replica_crashed(name, stopped)
        for instance in self._dispatcher.instances_on(name):
            if crashed and instance.state == "loading":
                self._crashed_loads.add(name, instance.model, cause, stopped.was_killed)
        is_request_suspected = self._dispatcher.lose_replica(
            name,
            self._bus.now(),
            replica.silent_s,
            self._outputs.generated_tokens,
            crashed,
            stopped.was_killed,
        )
        if is_request_suspected:
            supervisor.excuse_failures(name)
        self.forget_metrics(name)
        if not cause or supervisor.all_retired:
            return
        if replica.told_to_stop and supervisor.is_suspending:
            self._bus.log("warning", f"replica {name} did not stop cleanly ({cause})")
        elif not supervisor.clustered:
            self._bus.set_status("worker", False, f"replica {name} stopped ({cause}); restarting")

    def suspend(self, save_cache_to: Path | None) -> None:
        """Stops every replica, and keeps their requests in the queue until `resume_all`.

        That is no failure, and no request times out meanwhile. A local replica leaves its prefix
        cache in the file `save_cache_to`.
        """
        self._dispatcher.pause_timeouts(True, self._bus.now())
        self._supervisor.suspend(self._bus.now(), save_cache_to)

    def resume_all(self) -> None:
        """Starts the suspended replicas again. Queue timeouts go on once one is up."""
        self._supervisor.resume_all()
        if not self._supervisor.replicas:
            self._dispatcher.pause_timeouts(False, self._bus.now())

    @property
    def is_suspended(self) -> bool:
        """Whether `suspend` has finished: no request is on a replica, and no model is in memory."""
        return self._supervisor.is_suspending and self._supervisor.all_exited

    @property
    def serving_names(self) -> list[str]:
        """The supervised replicas that the dispatcher has. Any thread may ask."""
        names = list(self._supervisor.replicas)
        return [name for name in names if name in self._dispatcher.replica_names]

    def health_while_down(self) -> Literal["ok", "loading", "failed"]:
        """Returns the server's health for a time when no replica is up. Any thread may call this.

        Being suspended is in order, and so is the load that follows. A local replica that has
        crashed will soon be back, which cannot be said of a cluster's.
        """
        supervisor = self._supervisor
        replicas = list(supervisor.replicas.values())
        is_resuming = any(not (one.stop_cause or one.is_retired) for one in replicas)
        if supervisor.is_suspending or is_resuming:
            return "ok"
        return "failed" if supervisor.clustered else "loading"

    def check_replicas(self) -> None:
        """Restarts dead replicas, and stops those that have finished draining.

        Call it after each `Dispatcher.decide`.
        """
        supervisor = self._supervisor
        supervisor.check()
        if not supervisor.clustered:
            self._publish_states()
            return
        dispatcher = self._dispatcher
        now = self._bus.now()
        if now > self._clocks_synced_s + _CLOCK_SYNC_INTERVAL_S:
            self._clocks_synced_s = now
            for name in self.serving_names:
                supervisor.send(name, CommandBatch(now))
        for name in self.serving_names:
            draining = supervisor.replicas[name].state == "draining"
            if dispatcher.is_replica_draining(name) != draining:
                dispatcher.set_replica_draining(name, draining)
            elif draining and dispatcher.is_replica_idle(name):
                supervisor.stop(name, now)
        self._publish_states()

    def add(self) -> None:
        with self._logging_refusal():
            self._supervisor.add()

    def drain(self, name: str) -> None:
        with self._logging_refusal():
            self._supervisor.drain(name)

    def resume(self, name: str) -> None:
        with self._logging_refusal():
            self._supervisor.resume(name)

    @contextmanager
    def _logging_refusal(self) -> Iterator[None]:
        """Logs an `InferQueueError` from an operator's action, since no caller can catch it."""
        try:
            yield
        except InferQueueError as error:
            self._bus.log("error", str(error))

    def update_cluster_status(self, replica_count: int | None, problem: str) -> None:
        """Records how many replicas the Ray cluster now has room for, and publishes its health.

        Replicas are started to fill any new room. A `replica_count` of None leaves the count
        unchanged, and an empty `problem` means that the cluster is healthy.
        """
        if replica_count is not None:
            self._supervisor.set_cluster_capacity(replica_count)
        self._set_status("cluster", problem, "Ray is in order")

    def _publish_states(self) -> None:
        """Where there are several replicas, publishes an event for each whose state has changed."""
        if not (self._supervisor.clustered or self.has_had_upstreams):
            return
        published = self._bus.request_log.replicas
        changes = [
            ev.ReplicaChanged(
                t=self._bus.now(),
                replica=name,
                state=replica.state,
                box=replica.node,
                device=replica.device,
                why=replica.stop_cause,
            )
            for name, replica in self._supervisor.replicas.items()
            if name not in published or published[name].state != replica.state
        ]
        if not changes:
            return
        self._outputs.publish_events()  # The requests' earlier events must come first.
        self._bus.publish(changes)
        if self._supervisor.clustered and not self._supervisor.all_retired:
            self._set_status("worker", self._describe_failures(), "the replicas are in order")

    def _describe_failures(self) -> str:
        """Returns one line that names the failed replicas, grouped by cause."""
        names_by_cause: dict[str, list[str]] = {}
        for name, replica in self._supervisor.replicas.items():
            if replica.stop_cause and replica.state != "drained":
                names_by_cause.setdefault(replica.stop_cause.rstrip("."), []).append(name)
        failures = []
        for cause, names in names_by_cause.items():
            noun = "replicas" if len(names) > 1 else "replica"
            failures.append(f"{noun} {', '.join(names)} stopped ({cause})")
        return "; ".join(failures)

    def _set_status(self, part: str, problem: str, text_if_fine: str) -> None:
        """Publishes the health of one part of the server, such as "cluster", if it has changed.

        An empty `problem` means healthy. That is published only after an earlier problem.
        """
        before = self._bus.request_log.statuses.get(part)
        text = problem or text_if_fine
        if text != (before.text if before else text_if_fine):
            self._bus.set_status(part, not problem, text)

    def publish_metrics(self, events: Iterable[ev.Sample | ev.Log]) -> None:
        """Publishes a replica's metrics and log lines, and updates the dispatcher's cost model."""
        completed = [self._complete(one) if isinstance(one, ev.Sample) else one for one in events]
        self._bus.publish(completed)

    def forget_metrics(self, name: str) -> None:
        self._totals.remove_replica(name)

    def _complete(self, sample: ev.Sample) -> ev.Sample:
        """Adds the queue's length, the host's load and any cluster totals to a replica's metrics.

        It also gives the dispatcher the cost model that came with them.
        """
        if sample.cost is not None:
            self._dispatcher.set_cost(sample.replica, sample.model, sample.cost)
        if self._supervisor.clustered or self.has_had_upstreams:
            sample = self._totals.add(sample, max(1, len(self._dispatcher.replica_names)))
        memory = psutil.virtual_memory()
        host = ev.HostUsage(psutil.cpu_percent(), memory.total - memory.available, memory.total)
        return replace(sample, waiting=self._dispatcher.waiting_count, host=host)
