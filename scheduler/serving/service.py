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
from scheduler.core.dispatch.dispatcher import Dispatcher
from scheduler.core.length_distribution import LengthDistribution
from scheduler.core.replicas.model_instance import ModelInstance
from scheduler.core.request import matches_tenant
from scheduler.core.settings import Settings
from scheduler.errors import ContextLengthError, InferQueueError, ModelError, RequestError
from scheduler.policies import find_policy
from scheduler.predictors.messages import Health, Notice, PredictorReply, PredictorSetup
from scheduler.predictors.process_client import PredictorProcessClient
from scheduler.serving.registry.catalog import ModelCatalog, ModelSpec
from scheduler.serving.registry.model_manager import ModelManager
from scheduler.serving.registry.model_registry import ModelRegistry
from scheduler.serving.registry.model_warnings import is_overdue
from scheduler.serving.replica_messages import (
    ModelLoaded,
    ReplicaStopped,
    StartReplica,
    StreamedTokens,
)
from scheduler.serving.replicas.replica_manager import ReplicaManager
from scheduler.serving.replicas.supervisor import FromReplica, ReplicaSupervisor
from scheduler.serving.requests.length_predictions import LengthPredictions
from scheduler.serving.requests.output_processor import OutputProcessor
from scheduler.serving.requests.queue_order_publisher import SOONEST_S, QueueOrderPublisher
from scheduler.serving.requests.request_state import Listener, RequestResult, RequestUpdate
from scheduler.serving.start_events import arrival_of, header_of
from scheduler.task import Task
from scheduler.telemetry.event_bus import EventBus

_CHORES_A_TURN = 256
_IDLE_S = 1.0
_STRAGGLERS_S = 30.0  # that it is not ready for, after the first replica is
_UNPLACED_S = 10.0  # that it waits for others to find a place, when all that had one have failed
_LIVE_SETTINGS = (
    *("classes", "max_queue", "max_queued_work_s", "queue_timeout_s"),
    *("max_stall_s", "token_gap_s"),
)
_Chore = FromReplica | Callable[[], object]
ServiceHealth = Literal["ok", "degraded", "loading", "draining", "failed"]


class Service:
    def __init__(
        self,
        listings: ModelRegistry,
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
        self._fleet = ReplicaSupervisor(replicas, start_replica, self._inbox.put, clustered)
        ready, earlier = self._first_ready()
        listings.note_first(ready)
        self._listings = listings
        settings = listings.settings(ready.settings)
        self.bus = EventBus(header_of(ready, settings, address))
        self.controls = self.bus.request_log.controls
        self._dispatcher = Dispatcher(settings, find_policy(self.controls.policy), ready.cost)
        self._flights = OutputProcessor(self._dispatcher, listings, self.bus)
        self._steward = ModelManager(listings, self._dispatcher, self.bus, self._inbox.put)
        parts = (self._dispatcher, self._flights, self._steward, self.bus)
        self._liaison = ReplicaManager(self._fleet, *parts)
        self._ranking = QueueOrderPublisher(self._dispatcher)
        self._ids = itertools.count(1)
        self._lock = threading.RLock()  # ids rise with arrival times, and none slips past the end
        self._unseen: set[int] = set()  # submitted, and not yet taken by the thread
        self._closing = self._closed = False
        for heard in earlier:
            self._hear(heard)
        self._thread = threading.Thread(target=self._run, name="service", daemon=True)
        self._thread.start()

    def _first_ready(self) -> tuple[ModelLoaded, list[FromReplica]]:
        """And all that was heard up to it."""
        earlier = list[FromReplica]()
        causes = dict[str, str]()
        with suppress(queue.Empty):
            while len(causes) < len(self._fleet.members):
                all_failed = causes and causes.keys() == {heard.name for heard in earlier}
                heard = self._inbox.get(timeout=_UNPLACED_S if all_failed else None)
                assert isinstance(heard, FromReplica)
                earlier.append(heard)
                if isinstance(heard.news, ModelLoaded):
                    return heard.news, earlier
                if isinstance(heard.news, ReplicaStopped):
                    causes.setdefault(heard.name, heard.news.cause)
        self._fleet.close(0.0)
        raise InferQueueError(next(iter(causes.values())))

    def start_predictor(self, brief: PredictorSetup) -> None:
        self.bus.set_status("predictor", True, "loading; the prior stands in")
        link = PredictorProcessClient(
            brief, lambda found: self._inbox.put(partial(self._learn, found))
        )
        self._flights.guessing = LengthPredictions(link)

    @property
    def catalog(self) -> ModelCatalog:
        return self._listings.catalog

    @property
    def predictor(self) -> PredictorProcessClient | None:
        return self._flights.guessing.link if self._flights.guessing else None

    @property
    def ready(self) -> bool:
        loading = (m.state == "loading" and not m.life for m in list(self._fleet.members.values()))
        if self.bus.now() < _STRAGGLERS_S and any(loading):
            return False
        return self.predictor is None or self.predictor.start_attempted.is_set()

    @property
    def has_replica(self) -> bool:
        return bool(self._dispatcher.roster.replicas)

    @property
    def health(self) -> ServiceHealth:
        """Whether requests are answered now. It is `degraded` if only some models' are."""
        instances = self.model_instances()
        now = self.bus.now()
        catalog = self.catalog
        down = set(catalog.open_errors)
        down |= {s.model for s in instances} - {s.model for s in instances if s.state != "failed"}
        if self.failure or not self.has_replica or down >= set(catalog.names):
            return "failed"
        if self.controls.draining:
            return "draining"
        overdue = {instance.model for instance in instances if is_overdue(instance, now)}
        if not self.ready or (
            overdue and all(instance.state != "loaded" for instance in instances)
        ):
            return "loading"
        return "degraded" if down or overdue else "ok"

    def model_instances(self) -> list[ModelInstance]:
        """To read, and only their state and counts."""
        return list(self._dispatcher.seats.values())

    @property
    def in_flight(self) -> int:
        return len(self._unseen) + len(self._flights.live)

    def max_output_tokens(self, task: Task) -> int:
        """The most tokens that its answer can have."""
        room = (
            1 if task.input_ends else self.catalog.model_for(task).context_tokens - len(task.tokens)
        )
        return max(1, min(task.max_tokens or room, room, self.ceiling or room))

    def validate_prompt(self, task: Task, param: str = "prompt") -> None:
        """A prompt over the context is counted as rejected, and raises RequestError."""
        context = self.catalog.model_for(task).context_tokens
        if not task.tokens:
            raise RequestError("The prompt is empty.", param)
        if len(task.tokens) > context and not task.input_ends:
            self.record_rejection(task, "context")
            raise ContextLengthError(len(task.tokens), context, param)

    def check_model_files(self, task: Task) -> None:
        """Raises ModelError, with 503, while the files that its model would load are in doubt."""
        served_model = self.catalog.model_for(task)
        is_loaded = any(
            s.model == served_model.name and s.state == "loaded" for s in self.model_instances()
        )
        if not is_loaded and served_model.files.may_have_changed:
            raise ModelError.not_ready(served_model.name, failed=False)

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
            self.validate_prompt(task)
        with self._lock:
            arrivals = [self._arrival(t, before_s, prepared_s / len(tasks)) for t in tasks]
            if self._closed:
                for index, task in enumerate(tasks):
                    listener(
                        index,
                        RequestUpdate(
                            result=RequestResult("rejected", "shutdown", len(task.tokens))
                        ),
                    )
            else:
                self._unseen.update(arrival.id for arrival in arrivals)
                self._inbox.put(partial(self._accept, arrivals, tasks, listener))
        return [arrival.id for arrival in arrivals]

    def record_rejection(self, task: Task, reason: str) -> None:
        """Count one that was turned away before the queue."""
        with self._lock:
            self._inbox.put(
                partial(self._dispatcher.record_rejection, self._arrival(task, 0, 0), reason)
            )

    def cancel(self, id: int, reason: str) -> None:
        self._inbox.put(
            lambda: self._dispatcher.end_request(id, "cancelled", reason, self.bus.now())
        )

    def move_to_front(self, id: int) -> None:
        self._inbox.put(partial(self._dispatcher.move_to_front, id))
        self._inbox.put(self._ranking.hurry)

    def set_controls(self, **changes: Any) -> None:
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
                if matches_tenant(request.account.tenant, [tenant]):
                    self._dispatcher.end_request(id, "cancelled", reason, self.bus.now())

        self._inbox.put(cancel)

    def cancel_key(self, key_id: str) -> Future[int]:
        """End all that a revoked API key has in flight. The future gets their number."""
        count = Future[int]()

        def cancel() -> None:
            live = self._flights.live
            requests = self._dispatcher.requests
            ids = [id for id in requests if live[id].task.caller.key_id == key_id]
            for id in ids:
                self._dispatcher.end_request(id, "cancelled", "operator", self.bus.now())
            count.set_result(len(ids))

        self._inbox.put(cancel)
        return count

    def update_settings(self, wanted: Settings, grants: Sequence[ev.KeyLimits]) -> None:
        """Of the settings, it takes those that can change while serving."""
        changes = {name: getattr(wanted, name) for name in _LIVE_SETTINGS}
        settings = replace(self.bus.header.settings, **changes)
        self._inbox.put(partial(self._steward.configure, settings, grants))

    def set_models(self, wishes: Sequence[ModelSpec], max_loaded: int | None) -> None:
        self._inbox.put(partial(self._steward.relist, wishes, max_loaded))

    def load(self, model: str, loaded: bool = True) -> None:
        """Or unload it, once it has no work."""
        self._inbox.put(partial(self._steward.wish, model, loaded))

    def request_unload(self, model: str, tenant: str) -> Future[str]:
        """A client's wish to unload a model. The future gets the reason if it is refused."""
        refusal = Future[str]()
        unloads = self._flights.unloads
        self._inbox.put(lambda: refusal.set_result(unloads.request(model, tenant, self.bus.now())))
        return refusal

    def set_pinned(self, model: str, pinned: bool) -> None:
        self._inbox.put(partial(self._steward.pin, model, pinned))

    def drain(self, replica: str, draining: bool) -> None:
        """Or put it back to work."""
        self._inbox.put(partial(self._liaison.drain, replica, draining))

    def add_replica(self) -> None:
        self._inbox.put(partial(self._liaison.drain, None, False))

    def update_cluster_status(self, places: int | None, trouble: str) -> None:
        self._inbox.put(partial(self._liaison.follow, places, trouble))

    def publish_mark(self, kind: str, text: str) -> None:
        self.bus.publish([ev.Mark(t=self.bus.now(), kind=kind, text=text)])

    def queue_order(self) -> Future[tuple[ev.QueuePosition, ...]]:
        """The whole queue in order, soon. Asking changes nothing: it does not even wake it."""
        if not self.in_flight:
            (nobody := Future[tuple[ev.QueuePosition, ...]]()).set_result(())
            return nobody
        return self._ranking.ask()

    def close(self) -> None:
        """Cancel what is left, and end the run."""
        self.set_controls(draining=True)
        self._inbox.put(self._shut_down)
        self._thread.join()
        self.on_close.close()
        self._listings.close()
        if self.predictor is not None:
            self.predictor.close()
        self.bus.publish([ev.RunEnded(t=self.bus.now())])

    def _arrival(self, task: Task, before_s: float, prepared_s: float) -> ev.Arrived:
        model = task.model
        cap = 1
        with suppress(RequestError):  # one that is refused may have no model
            model = self.catalog.model_for(task).name
            cap = self.max_output_tokens(task)
        times = {"before_s": round(before_s, 6), "prepared_s": round(prepared_s, 6)}
        return replace(arrival_of(task, self.bus.now(), next(self._ids), model, cap), **times)

    # The rest runs on the service's thread.

    def _run(self) -> None:
        try:
            while not (self._closing and self._fleet.gone):
                self._turn()
        except Exception as error:  # whatever it was, no client may be left waiting
            self._fail(f"The dispatcher stopped ({type(error).__name__}: {error}).")
            self._fleet.close(self.bus.now())
        with self._lock:
            self._closed = True
        self._flights.abandon(self.failure or "shutdown")
        while not self._inbox.empty():
            chore = self._inbox.get()
            if isinstance(chore, partial) and chore.func == self._accept:
                chore()
        self._flights.tell_listeners()

    def _turn(self) -> None:
        dispatcher = self._dispatcher
        flights = self._flights
        wait_s = SOONEST_S if dispatcher.requests or self._ranking.wanted else _IDLE_S
        wait_s = max(0.001, min(wait_s, dispatcher.next_decision_s - self.bus.now()))
        with suppress(queue.Empty):
            chore = self._stream_until_a_chore(self.bus.now() + wait_s)
            for _ in range(_CHORES_A_TURN):
                self._hear(chore) if isinstance(chore, FromReplica) else chore()
                chore = self._inbox.get_nowait()
            self._hear(chore) if isinstance(chore, FromReplica) else chore()
        flights.unloads.watch(self.bus.now())
        self._liaison.send_orders()
        self._steward.watch()
        if flights.publish():
            self._ranking.note_change()
        flights.tell_listeners()
        if flights.guessing:
            instances = (
                instance for instance in dispatcher.seats.values() if not instance.obstacle
            )
            idle_slots = sum(
                instance.free_slots for instance in instances if instance.generates_now
            )
            flights.guessing.ask(anyone_waits=len(dispatcher.view.queue) > idle_slots)
        if ranked := self._ranking.due(self.bus.now()):
            self.bus.publish([ranked])
        self._liaison.watch()

    def _stream_until_a_chore(self, until_s: float) -> _Chore:
        """Tokens come at every step, and on a CPU whatever is done for them holds up the model."""
        while True:
            chore = self._inbox.get(timeout=max(0.0, until_s - self.bus.now()))
            gained = isinstance(chore, FromReplica) and isinstance(chore.news, StreamedTokens)
            if not (gained and isinstance(chore, FromReplica) and self.bus.now() < until_s):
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

    def _hear(self, heard: FromReplica) -> None:
        self._liaison.hear(heard)
        if (
            isinstance(heard.news, ReplicaStopped | ModelLoaded)
            and self._fleet.hopeless
            and not self._closing
        ):
            cause = next((m.why for m in self._fleet.members.values() if m.given_up), "")
            self._fail(f"The worker keeps stopping ({cause.rstrip('.')}).")
            self._shut_down()

    def _steer(self, controls: ev.Controls) -> None:
        self._flights.publish()
        policy = find_policy(controls.policy)
        self._dispatcher.set_controls(policy, controls.dial, controls.held, controls.draining)
        self._dispatcher.hold_tenants(controls.held_tenants)
        self.bus.publish([replace(controls, t=self.bus.now())])
        for id in list(self._dispatcher.view.queue.held) if controls.draining else ():
            self._dispatcher.end_request(id, "cancelled", "shutdown", self.bus.now())
        self._ranking.hurry()

    def _learn(self, finding: PredictorReply) -> None:
        guessing = self._flights.guessing
        if isinstance(finding, Health):
            was = self.bus.request_log.statuses.get("predictor")
            if guessing and was and finding.ok and not was.ok:
                guessing.start_over()
            self.bus.set_status("predictor", finding.ok, finding.text)
        elif isinstance(finding, Notice):
            self.bus.log("warning", finding.text)
        elif guessing:
            for id, survival, by in finding:
                guessing.heard(id)
                if (flight := self._flights.live.get(id)) is not None and not flight.looping:
                    self._dispatcher.set_prediction(
                        id, LengthDistribution(survival), by, self.bus.now()
                    )

    def _fail(self, failure: str) -> None:
        self.failure = failure
        self.bus.set_status("worker", False, failure)

    def _shut_down(self) -> None:
        self._closing = True
        for id in list(self._dispatcher.requests):
            if self.failure:
                self._dispatcher.end_request(id, "failed", "worker", self.bus.now())
            else:
                self._dispatcher.end_request(id, "cancelled", "shutdown", self.bus.now())
        self._liaison.send_orders()
        self._fleet.close(self.bus.now())
