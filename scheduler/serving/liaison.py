"""Carries the dispatcher's orders to the replicas, and their news back to all who need it."""

from __future__ import annotations

import psutil
from msgspec.structs import replace

from scheduler.core import events as ev
from scheduler.core.dispatcher import Dispatcher
from scheduler.core.orders import Offer
from scheduler.core.request import State
from scheduler.core.seats import seat_name
from scheduler.errors import InferQueueError
from scheduler.serving.fleet import Fleet, Heard
from scheduler.serving.flights import Flights
from scheduler.serving.messages import (
    Bulletin,
    Errand,
    Gained,
    Gone,
    LoadReturned,
    NotLoaded,
    Ready,
)
from scheduler.serving.steward import Steward
from scheduler.serving.totals import Totals
from scheduler.task import Task
from scheduler.telemetry.hub import Hub

_CLOCKS_S = 30.0  # an idle replica's would drift


class Liaison:
    """Only the service's thread calls it."""

    def __init__(
        self, fleet: Fleet, dispatcher: Dispatcher, flights: Flights, steward: Steward, hub: Hub
    ) -> None:
        self._fleet, self._dispatcher, self._flights = fleet, dispatcher, flights
        self._steward, self._hub, self._totals = steward, hub, Totals()
        self._clocks_set_s = 0.0

    def send_orders(self) -> None:
        now = self._hub.now()
        for name, orders in self._dispatcher.decide(now).items():
            tasks = {o.ticket.id: self._task(o) for o in orders if isinstance(o, Offer)}
            replica, _, model = name.partition("/")
            self._fleet.send(replica, Errand(now, orders, tasks, model=model))

    def _task(self, offer: Offer) -> Task:
        flight, resumption = self._flights.live[offer.ticket.id], offer.resumption
        return flight.resumed(resumption.luggage is not None) if resumption else flight.task

    def hear(self, heard: Heard) -> None:
        dispatcher, name = self._dispatcher, heard.name
        first = heard.news if name not in dispatcher.roster.replicas else None
        if isinstance(first, Ready) and not self._steward.is_current(first):
            heard = heard._replace(news=Gone("its model was changed while it loaded"))
        match news := self._fleet.believe(heard):
            case Gained(outputs):
                for output in outputs:
                    self._flights.add(output)
                return
            case Bulletin(outputs, tally, events, model, parcels):
                for output in outputs:
                    self._flights.add(output)
                for id in parcels.keys() & self._flights.live.keys():
                    self._flights.live[id].parcel = parcels[id]
                dispatcher.hear(seat_name(name, model), tally)
                self._hub.publish([self._noted(event) for event in events])
                return
            case Ready() | NotLoaded() | LoadReturned() if name in dispatcher.roster.replicas:
                self._steward.hear(name, news)
            case Ready():
                self._welcome(heard, news)
            case Gone(cause):
                self._lose(name, cause)
        self._tell_changes()

    def _welcome(self, heard: Heard, ready: Ready) -> None:
        name, info = heard.name, ready.info
        self._steward.note_loaded(info.name)
        self._dispatcher.add_replica(name, ready.fittings, info.name)
        self._dispatcher.set_cost(name, info.name, ready.cost)
        if not self._fleet.clustered:
            if heard.life:
                self._hub.status("worker", True, f"replica {name} was restarted")
        elif info.warning and info.warning != self._hub.header.model.warning:
            self._hub.log("warning", f"replica {name}: {info.warning}")

    def _lose(self, name: str, cause: str) -> None:
        dispatcher, fleet = self._dispatcher, self._fleet
        for seat in dispatcher.roster.at(name):
            for request in (*seat.begun.values(), *seat.waiting.values()):
                if request.state is not State.WAITING:  # tokens come more often than tallies
                    request.generated = len(self._flights.live[request.id].tokens)
        now, silent_s = self._hub.now(), fleet.members[name].silent_s
        dispatcher.lose_replica(name, "worker", now, fleet.clustered, silent_s)
        self._totals.forget(name)
        if cause and not (fleet.clustered or fleet.hopeless):
            self._hub.status("worker", False, f"replica {name} stopped ({cause}); restarting")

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
        fleet, roster = self._fleet, self._dispatcher.roster
        fleet.watch()
        if not fleet.clustered:
            return
        if (now := self._hub.now()) > self._clocks_set_s + _CLOCKS_S:
            self._clocks_set_s = now
            for name in roster.replicas:
                fleet.send(name, Errand(now))
        for name, member in fleet.members.items():
            seats, draining = roster.at(name), member.state == "draining"
            if any(seat.draining != draining for seat in seats):
                roster.drain(name, draining)
            elif draining and not any(s.begun or s.waiting or s.state == "loading" for s in seats):
                fleet.dismiss(name, now)
        self._tell_changes()

    def _tell_changes(self) -> None:
        hub, members = self._hub, self._fleet.members if self._fleet.clustered else {}
        changes = [
            ev.ReplicaChanged(
                t=hub.now(), replica=name, state=m.state, box=m.box, device=m.device, why=m.why
            )
            for name, m in members.items()
            if name not in hub.ledger.replicas or hub.ledger.replicas[name].state != m.state
        ]
        if not changes:
            return
        self._flights.publish()
        hub.publish(changes)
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
        was = self._hub.ledger.statuses.get(part)
        if (was.text if was else otherwise) != (trouble or otherwise):
            self._hub.status(part, not trouble, trouble or otherwise)

    def _noted(self, event: ev.Sample | ev.Log) -> ev.Sample | ev.Log:
        if isinstance(event, ev.Log):
            return event
        if event.cost is not None:
            self._dispatcher.set_cost(event.replica, event.model, event.cost)
        if self._fleet.clustered:
            event = self._totals.add(event, len(self._dispatcher.roster.replicas))
        waiting, memory = self._dispatcher.view.queue, psutil.virtual_memory()
        host = ev.Host(psutil.cpu_percent(), memory.total - memory.available, memory.total)
        return replace(event, waiting=len(waiting) + len(waiting.parked), host=host)
