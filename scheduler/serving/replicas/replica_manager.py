"""Carries the dispatcher's orders to the replicas, and their news back to all who need it."""

from __future__ import annotations

import psutil
from msgspec.structs import replace

from scheduler.core import events as ev
from scheduler.core.dispatch.dispatcher import Dispatcher
from scheduler.core.messages import AddRequest
from scheduler.core.replicas.model_instance import instance_name
from scheduler.core.request import State
from scheduler.errors import InferQueueError
from scheduler.serving.registry.model_manager import ModelManager
from scheduler.serving.replica_messages import (
    CommandBatch,
    ModelLoaded,
    ModelLoadFailed,
    ReplicaReport,
    ReplicaStopped,
    StreamedTokens,
    StuckLoadReturned,
)
from scheduler.serving.replicas.supervisor import FromReplica, ReplicaSupervisor
from scheduler.serving.requests.output_processor import OutputProcessor
from scheduler.serving.usage_totals import Totals
from scheduler.task import Task
from scheduler.telemetry.event_bus import EventBus

_CLOCKS_S = 30.0  # an idle replica's would drift


class ReplicaManager:
    """Only the service's thread calls it."""

    def __init__(
        self,
        fleet: ReplicaSupervisor,
        dispatcher: Dispatcher,
        flights: OutputProcessor,
        steward: ModelManager,
        bus: EventBus,
    ) -> None:
        self._fleet = fleet
        self._dispatcher = dispatcher
        self._flights = flights
        self._steward = steward
        self._hub = bus
        self._totals = Totals()
        self._clocks_set_s = 0.0

    def send_orders(self) -> None:
        now = self._hub.now()
        for name, orders in self._dispatcher.decide(now).items():
            tasks = {o.spec.id: self._task(o) for o in orders if isinstance(o, AddRequest)}
            replica, _, model = name.partition("/")
            self._fleet.send(replica, CommandBatch(now, orders, tasks, model=model))

    def _task(self, offer: AddRequest) -> Task:
        flight = self._flights.live[offer.spec.id]
        resumption = offer.resume
        return flight.resumed(resumption.kv_layout is not None) if resumption else flight.task

    def hear(self, heard: FromReplica) -> None:
        dispatcher = self._dispatcher
        name = heard.name
        first = heard.news if name not in dispatcher.roster.replicas else None
        if isinstance(first, ModelLoaded) and not self._steward.is_current(first):
            heard = heard._replace(news=ReplicaStopped("its model was changed while it loaded"))
        match news := self._fleet.believe(heard):
            case StreamedTokens(outputs):
                for output in outputs:
                    self._flights.add(output)
                return
            case ReplicaReport(outputs, tally, events, model, parcels):
                for output in outputs:
                    self._flights.add(output)
                for id in parcels.keys() & self._flights.live.keys():
                    self._flights.live[id].parcel = parcels[id]
                dispatcher.apply_stats(instance_name(name, model), tally)
                self._hub.publish([self._noted(event) for event in events])
                return
            case ModelLoaded() | ModelLoadFailed() | StuckLoadReturned() if (
                name in dispatcher.roster.replicas
            ):
                self._steward.hear(name, news)
            case ModelLoaded():
                self._welcome(heard, news)
            case ReplicaStopped(cause):
                self._lose(name, cause)
        self._tell_changes()

    def _welcome(self, heard: FromReplica, ready: ModelLoaded) -> None:
        name = heard.name
        info = ready.info
        self._steward.note_loaded(info.name)
        self._dispatcher.add_replica(name, ready.fittings, info.name)
        self._dispatcher.set_cost(name, info.name, ready.cost)
        if not self._fleet.clustered:
            if heard.life:
                self._hub.set_status("worker", True, f"replica {name} was restarted")
        elif info.warning and info.warning != self._hub.header.model.warning:
            self._hub.log("warning", f"replica {name}: {info.warning}")

    def _lose(self, name: str, cause: str) -> None:
        dispatcher = self._dispatcher
        fleet = self._fleet
        for instance in dispatcher.roster.at(name):
            for request in (*instance.running.values(), *instance.waiting.values()):
                if request.state is not State.WAITING:  # tokens come more often than tallies
                    request.generated = len(self._flights.live[request.id].tokens)
        now = self._hub.now()
        silent_s = fleet.members[name].silent_s
        dispatcher.lose_replica(name, "worker", now, fleet.clustered, silent_s)
        self._totals.forget(name)
        if cause and not (fleet.clustered or fleet.hopeless):
            self._hub.set_status("worker", False, f"replica {name} stopped ({cause}); restarting")

    def drain(self, name: str | None, draining: bool) -> None:
        """With no name, another is added."""
        try:
            self._fleet.add() if name is None else self._fleet.drain(name, draining)
        except InferQueueError as error:
            self._hub.log("error", str(error))

    def follow(self, places: int | None, trouble: str) -> None:
        if places is not None:
            self._fleet.follow(places)
        self._tell_trouble("cluster", trouble, "Ray is in order")

    def watch(self) -> None:
        """Call after each decision."""
        fleet = self._fleet
        roster = self._dispatcher.roster
        fleet.watch()
        if not fleet.clustered:
            return
        if (now := self._hub.now()) > self._clocks_set_s + _CLOCKS_S:
            self._clocks_set_s = now
            for name in roster.replicas:
                fleet.send(name, CommandBatch(now))
        for name, member in fleet.members.items():
            instances = roster.at(name)
            draining = member.state == "draining"
            if any(instance.draining != draining for instance in instances):
                roster.drain(name, draining)
            elif draining and not any(
                s.running or s.waiting or s.state == "loading" for s in instances
            ):
                fleet.dismiss(name, now)
        self._tell_changes()

    def _tell_changes(self) -> None:
        bus = self._hub
        members = self._fleet.members if self._fleet.clustered else {}
        changes = [
            ev.ReplicaChanged(
                t=bus.now(), replica=name, state=m.state, box=m.box, device=m.device, why=m.why
            )
            for name, m in members.items()
            if name not in bus.request_log.replicas
            or bus.request_log.replicas[name].state != m.state
        ]
        if not changes:
            return
        self._flights.publish()
        bus.publish(changes)
        troubled: dict[str, list[str]] = {}
        for name, member in members.items():
            if member.why and member.state != "drained":
                troubled.setdefault(member.why.rstrip("."), []).append(name)
        text = "; ".join(
            f"replica{'s' * (len(names) > 1)} {', '.join(names)} stopped ({why})"
            for why, names in troubled.items()
        )
        if not self._fleet.hopeless:
            self._tell_trouble("worker", text, "the replicas are in order")

    def _tell_trouble(self, part: str, trouble: str, otherwise: str) -> None:
        """Only of a change. A part that has never had any is not spoken of."""
        was = self._hub.request_log.statuses.get(part)
        if (was.text if was else otherwise) != (trouble or otherwise):
            self._hub.set_status(part, not trouble, trouble or otherwise)

    def _noted(self, event: ev.Sample | ev.Log) -> ev.Sample | ev.Log:
        if isinstance(event, ev.Log):
            return event
        if event.cost is not None:
            self._dispatcher.set_cost(event.replica, event.model, event.cost)
        if self._fleet.clustered:
            event = self._totals.add(event, len(self._dispatcher.roster.replicas))
        waiting = self._dispatcher.view.queue
        memory = psutil.virtual_memory()
        host = ev.HostUsage(psutil.cpu_percent(), memory.total - memory.available, memory.total)
        return replace(event, waiting=len(waiting) + len(waiting.held), host=host)
