"""The dispatcher, live: tasks and controls go in from any thread, and events come out.

One thread does the work. It takes what has come, lets the dispatcher decide, sends each replica
its orders, and tells the listeners.
"""

from __future__ import annotations

import itertools
import queue
import sys
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any, Literal

from msgspec.structs import replace

from scheduler.core import events as ev
from scheduler.core.dispatcher import Dispatcher
from scheduler.core.lengths import Lengths
from scheduler.core.request import is_among
from scheduler.core.seats import Seat
from scheduler.core.settings import Settings
from scheduler.errors import ContextError, InferQueueError, ModelError, RequestError
from scheduler.policies import find_policy
from scheduler.predictors.link import PredictorLink
from scheduler.predictors.messages import Brief, Finding, Health, Notice
from scheduler.serving.announcing import arrival_of, header_of
from scheduler.serving.catalog import Catalog, Wish
from scheduler.serving.fleet import Fleet, Heard
from scheduler.serving.flight import Listener, Result, Update
from scheduler.serving.flights import Flights
from scheduler.serving.guessing import Guessing
from scheduler.serving.liaison import Liaison
from scheduler.serving.listings import Listings
from scheduler.serving.messages import Gained, Gone, Ready, StartReplica
from scheduler.serving.model_notices import is_overdue
from scheduler.serving.ranking import SOONEST_S, Ranking
from scheduler.serving.steward import Steward
from scheduler.task import Task
from scheduler.telemetry.hub import Hub

_CHORES_A_TURN = 256
_IDLE_S = 1.0
_STRAGGLERS_S = 30.0  # that it is not ready for, after the first replica is
_UNPLACED_S = 10.0  # that it waits for others to find a place, when all that had one have failed
_LIVE_SETTINGS = (
    *("classes", "max_queue", "max_queued_work_s", "queue_timeout_s"),
    *("max_stall_s", "token_gap_s"),
)
_Chore = Heard | Callable[[], object]
ServiceHealth = Literal["ok", "degraded", "loading", "draining", "failed"]


class Service:
    def __init__(
        self,
        listings: Listings,
        start_replica: StartReplica,
        *,
        replicas: int = 1,
        clustered: bool = False,
        ceiling: int | None = None,
        address: str = "",
    ) -> None:
        """Returns once a replica is ready, and raises if none could load."""
        # A worker wins the GIL back this soon after each call into llama.cpp.
        sys.setswitchinterval(0.0002)
        self.failure = ""  # why it can serve no more
        self.ceiling = ceiling  # With none, an answer may run to the end of the context.
        self.on_close = ExitStack()  # once its replicas have gone
        self._inbox: queue.SimpleQueue[_Chore] = queue.SimpleQueue()
        self._fleet = Fleet(replicas, start_replica, self._inbox.put, clustered)
        ready, earlier = self._first_ready()
        listings.note_first(ready)
        self._listings, settings = listings, listings.settings(ready.settings)
        self.hub = Hub(header_of(ready, settings, address))
        self.controls = self.hub.ledger.controls
        self._dispatcher = Dispatcher(settings, find_policy(self.controls.policy), ready.cost)
        self._flights = Flights(self._dispatcher, listings, self.hub)
        self._steward = Steward(listings, self._dispatcher, self.hub, self._inbox.put)
        parts = (self._dispatcher, self._flights, self._steward, self.hub)
        self._liaison = Liaison(self._fleet, *parts)
        self._ranking = Ranking(self._dispatcher)
        self._ids = itertools.count(1)
        self._lock = threading.RLock()  # ids rise with arrival times, and none slips past the end
        self._unseen: set[int] = set()  # submitted, and not yet taken by the thread
        self._closing = self._closed = False
        for heard in earlier:
            self._hear(heard)
        self._thread = threading.Thread(target=self._run, name="service", daemon=True)
        self._thread.start()

    def _first_ready(self) -> tuple[Ready, list[Heard]]:
        """And all that was heard up to it."""
        earlier, causes = list[Heard](), dict[str, str]()
        with suppress(queue.Empty):
            while len(causes) < len(self._fleet.members):
                all_failed = causes and causes.keys() == {heard.name for heard in earlier}
                heard = self._inbox.get(timeout=_UNPLACED_S if all_failed else None)
                assert isinstance(heard, Heard)
                earlier.append(heard)
                if isinstance(heard.news, Ready):
                    return heard.news, earlier
                if isinstance(heard.news, Gone):
                    causes.setdefault(heard.name, heard.news.cause)
        self._fleet.close(0.0)
        raise InferQueueError(next(iter(causes.values())))

    def start_predictor(self, brief: Brief) -> None:
        self.hub.status("predictor", True, "loading; the prior stands in")
        link = PredictorLink(brief, lambda found: self._inbox.put(partial(self._learn, found)))
        self._flights.guessing = Guessing(link)

    @property
    def catalog(self) -> Catalog:
        return self._listings.catalog

    @property
    def predictor(self) -> PredictorLink | None:
        return self._flights.guessing.link if self._flights.guessing else None

    @property
    def ready(self) -> bool:
        loading = (m.state == "loading" and not m.life for m in list(self._fleet.members.values()))
        if self.hub.now() < _STRAGGLERS_S and any(loading):
            return False
        return self.predictor is None or self.predictor.settled.is_set()

    @property
    def has_replica(self) -> bool:
        return bool(self._dispatcher.roster.replicas)

    @property
    def health(self) -> ServiceHealth:
        """Whether requests are answered now. It is `degraded` if only some models' are."""
        seats, now, catalog = self.seats(), self.hub.now(), self.catalog
        down = set(catalog.troubles)
        down |= {s.model for s in seats} - {s.model for s in seats if s.state != "failed"}
        if self.failure or not self.has_replica or down >= set(catalog.order):
            return "failed"
        if self.controls.draining:
            return "draining"
        overdue = {seat.model for seat in seats if is_overdue(seat, now)}
        if not self.ready or (overdue and all(seat.state != "loaded" for seat in seats)):
            return "loading"
        return "degraded" if down or overdue else "ok"

    def seats(self) -> list[Seat]:
        """To read, and only their state and counts."""
        return list(self._dispatcher.seats.values())

    @property
    def in_flight(self) -> int:
        return len(self._unseen) + len(self._flights.live)

    def cap(self, task: Task) -> int:
        """The most tokens that its answer can have."""
        room = 1 if task.ends else self.catalog.of(task).context_tokens - len(task.tokens)
        return max(1, min(task.max_tokens or room, room, self.ceiling or room))

    def check(self, task: Task, param: str = "prompt") -> None:
        """A prompt over the context is counted as rejected, and raises RequestError."""
        context = self.catalog.of(task).context_tokens
        if not task.tokens:
            raise RequestError("The prompt is empty.", param)
        if len(task.tokens) > context and not task.ends:
            self.refuse(task, "context")
            raise ContextError(len(task.tokens), context, param)

    def check_files(self, task: Task) -> None:
        """Raises ModelError, with 503, while the files that its model would load are in doubt."""
        listing = self.catalog.of(task)
        is_loaded = any(s.model == listing.name and s.state == "loaded" for s in self.seats())
        if not is_loaded and listing.files.in_doubt:
            raise ModelError.unready(listing.name, failed=False)

    def submit(
        self,
        tasks: Sequence[Task],
        listener: Listener = lambda *_: None,
        before_s: float = 0.0,
        prepared_s: float = 0.0,
    ) -> list[int]:
        """They arrive together. The service's thread calls `listener`, so it must not wait.

        `before_s` has passed since their first byte, and `prepared_s` of that was work.
        """
        for task in tasks:
            self.check(task)
        with self._lock:
            arrivals = [self._arrival(t, before_s, prepared_s / len(tasks)) for t in tasks]
            if self._closed:
                for index, task in enumerate(tasks):
                    listener(index, Update(result=Result("rejected", "shutdown", len(task.tokens))))
            else:
                self._unseen.update(arrival.id for arrival in arrivals)
                self._inbox.put(partial(self._accept, arrivals, tasks, listener))
        return [arrival.id for arrival in arrivals]

    def refuse(self, task: Task, reason: str) -> None:
        """Count one that was turned away before the queue."""
        with self._lock:
            self._inbox.put(partial(self._dispatcher.refuse, self._arrival(task, 0, 0), reason))

    def cancel(self, id: int, reason: str) -> None:
        self._inbox.put(lambda: self._dispatcher.end(id, "cancelled", reason, self.hub.now()))

    def move_to_front(self, id: int) -> None:
        self._inbox.put(partial(self._dispatcher.move_to_front, id))
        self._inbox.put(self._ranking.hurry)

    def steer(self, **changes: Any) -> None:
        """Move any of the fields of `Controls`."""
        with self._lock:
            controls = replace(self.controls, **changes)
            find_policy(controls.policy)
            self.controls = controls
            self._inbox.put(partial(self._steer, controls))

    def cancel_tenant(self, tenant: str, reason: str) -> None:
        """All that it has in flight, and all that its people have."""

        def cancel() -> None:
            for id, request in list(self._dispatcher.requests.items()):
                if is_among(request.account.tenant, [tenant]):
                    self._dispatcher.end(id, "cancelled", reason, self.hub.now())

        self._inbox.put(cancel)

    def cancel_key(self, key_id: str) -> Future[int]:
        """End all that a revoked API key has in flight. The future gets their number."""
        count = Future[int]()

        def cancel() -> None:
            live, requests = self._flights.live, self._dispatcher.requests
            ids = [id for id in requests if live[id].task.caller.key_id == key_id]
            for id in ids:
                self._dispatcher.end(id, "cancelled", "operator", self.hub.now())
            count.set_result(len(ids))

        self._inbox.put(cancel)
        return count

    def configure(self, wanted: Settings, grants: Sequence[ev.Grant]) -> None:
        """Of the settings, it takes those that can change while serving."""
        changes = {name: getattr(wanted, name) for name in _LIVE_SETTINGS}
        settings = replace(self.hub.header.settings, **changes)
        self._inbox.put(partial(self._steward.configure, settings, grants))

    def relist(self, wishes: Sequence[Wish], max_loaded: int | None) -> None:
        self._inbox.put(partial(self._steward.relist, wishes, max_loaded))

    def load(self, model: str, loaded: bool = True) -> None:
        """Or unload it, once it has no work."""
        self._inbox.put(partial(self._steward.wish, model, loaded))

    def request_unload(self, model: str, tenant: str) -> Future[str]:
        """A client's wish to unload a model. The future gets the reason if it is refused."""
        refusal, unloads = Future[str](), self._flights.unloads
        self._inbox.put(lambda: refusal.set_result(unloads.request(model, tenant, self.hub.now())))
        return refusal

    def pin(self, model: str, pinned: bool) -> None:
        self._inbox.put(partial(self._steward.pin, model, pinned))

    def drain(self, replica: str, draining: bool) -> None:
        """Or put it back to work."""
        self._inbox.put(partial(self._liaison.drain, replica, draining))

    def add_replica(self) -> None:
        self._inbox.put(partial(self._liaison.drain, None, False))

    def follow_cluster(self, places: int | None, trouble: str) -> None:
        self._inbox.put(partial(self._liaison.follow, places, trouble))

    def mark(self, kind: str, text: str) -> None:
        self.hub.publish([ev.Mark(t=self.hub.now(), kind=kind, text=text)])

    def places(self) -> Future[tuple[ev.Place, ...]]:
        """The whole queue in order, soon. Asking changes nothing: it does not even wake it."""
        if not self.in_flight:
            (nobody := Future[tuple[ev.Place, ...]]()).set_result(())
            return nobody
        return self._ranking.ask()

    def close(self) -> None:
        """Cancel what is left, and end the run."""
        self.steer(draining=True)
        self._inbox.put(self._shut_down)
        self._thread.join()
        self.on_close.close()
        self._listings.close()
        if self.predictor is not None:
            self.predictor.close()
        self.hub.publish([ev.RunEnded(t=self.hub.now())])

    def _arrival(self, task: Task, before_s: float, prepared_s: float) -> ev.Arrived:
        model, cap = task.model, 1
        with suppress(RequestError):  # one that is refused may have no model
            model, cap = self.catalog.of(task).name, self.cap(task)
        times = {"before_s": round(before_s, 6), "prepared_s": round(prepared_s, 6)}
        return replace(arrival_of(task, self.hub.now(), next(self._ids), model, cap), **times)

    # The rest runs on the service's thread.

    def _run(self) -> None:
        try:
            while not (self._closing and self._fleet.gone):
                self._turn()
        except Exception as error:  # whatever it was, no client may be left waiting
            self._fail(f"The dispatcher stopped ({type(error).__name__}: {error}).")
            self._fleet.close(self.hub.now())
        with self._lock:
            self._closed = True
        self._flights.abandon(self.failure or "shutdown")
        while not self._inbox.empty():
            chore = self._inbox.get()
            if isinstance(chore, partial) and chore.func == self._accept:
                chore()
        self._flights.tell_listeners()

    def _turn(self) -> None:
        dispatcher, flights = self._dispatcher, self._flights
        wait_s = SOONEST_S if dispatcher.requests or self._ranking.wanted else _IDLE_S
        wait_s = max(0.001, min(wait_s, dispatcher.next_due_s - self.hub.now()))
        with suppress(queue.Empty):
            chore = self._stream_until_a_chore(self.hub.now() + wait_s)
            for _ in range(_CHORES_A_TURN):
                self._hear(chore) if isinstance(chore, Heard) else chore()
                chore = self._inbox.get_nowait()
            self._hear(chore) if isinstance(chore, Heard) else chore()
        flights.unloads.watch(self.hub.now())
        self._liaison.send_orders()
        self._steward.watch()
        if flights.publish():
            self._ranking.note_change()
        flights.tell_listeners()
        if flights.guessing:
            seats = (seat for seat in dispatcher.seats.values() if not seat.obstacle)
            idle_slots = sum(seat.free_slots for seat in seats if seat.generates_now)
            flights.guessing.ask(anyone_waits=len(dispatcher.view.queue) > idle_slots)
        if ranked := self._ranking.due(self.hub.now()):
            self.hub.publish([ranked])
        self._liaison.watch()

    def _stream_until_a_chore(self, until_s: float) -> _Chore:
        """Tokens come at every step, and on a CPU whatever is done for them holds up the model."""
        while True:
            chore = self._inbox.get(timeout=max(0.0, until_s - self.hub.now()))
            gained = isinstance(chore, Heard) and isinstance(chore.news, Gained)
            if not (gained and isinstance(chore, Heard) and self.hub.now() < until_s):
                return chore
            self._hear(chore)
            if self._inbox.empty():
                self._flights.tell_listeners()

    def _accept(self, arrivals: list[ev.Arrived], tasks: Sequence[Task], hear: Listener) -> None:
        for index, (arrival, task) in enumerate(zip(arrivals, tasks, strict=True)):
            if self._closed:
                self._flights.turn_away(arrival, partial(hear, index))
            else:
                self._flights.submit(arrival, task, partial(hear, index))
            self._unseen.discard(arrival.id)

    def _hear(self, heard: Heard) -> None:
        self._liaison.hear(heard)
        if isinstance(heard.news, Gone | Ready) and self._fleet.hopeless and not self._closing:
            cause = next((m.why for m in self._fleet.members.values() if m.given_up), "")
            self._fail(f"The worker keeps stopping ({cause.rstrip('.')}).")
            self._shut_down()

    def _steer(self, controls: ev.Controls) -> None:
        self._flights.publish()
        policy = find_policy(controls.policy)
        self._dispatcher.steer(policy, controls.dial, controls.held, controls.draining)
        self._dispatcher.hold(controls.held_tenants)
        self.hub.publish([replace(controls, t=self.hub.now())])
        for id in list(self._dispatcher.view.queue.parked) if controls.draining else ():
            self._dispatcher.end(id, "cancelled", "shutdown", self.hub.now())
        self._ranking.hurry()

    def _learn(self, finding: Finding) -> None:
        guessing = self._flights.guessing
        if isinstance(finding, Health):
            was = self.hub.ledger.statuses.get("predictor")
            if guessing and was and finding.ok and not was.ok:
                guessing.start_over()
            self.hub.status("predictor", finding.ok, finding.text)
        elif isinstance(finding, Notice):
            self.hub.log("warning", finding.text)
        elif guessing:
            for id, survival, by in finding:
                guessing.heard(id)
                if (flight := self._flights.live.get(id)) is not None and not flight.looping:
                    self._dispatcher.predict(id, Lengths(survival), by, self.hub.now())

    def _fail(self, failure: str) -> None:
        self.failure = failure
        self.hub.status("worker", False, failure)

    def _shut_down(self) -> None:
        self._closing = True
        for id in list(self._dispatcher.requests):
            if self.failure:
                self._dispatcher.end(id, "failed", "worker", self.hub.now())
            else:
                self._dispatcher.end(id, "cancelled", "shutdown", self.hub.now())
        self._liaison.send_orders()
        self._fleet.close(self.hub.now())
