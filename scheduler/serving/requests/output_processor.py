"""Carries what happens to each task to its listener, and to the run's events."""

from __future__ import annotations

from collections.abc import Callable

from scheduler.core import events as ev
from scheduler.core.dispatch.dispatcher import Dispatcher
from scheduler.core.length_distribution import PRIOR_LENGTHS, LengthDistribution
from scheduler.core.routing.conversations import PromptFingerprint, block_hashes
from scheduler.errors import ModelError
from scheduler.predictors import repetition_detection
from scheduler.serving.registry.client_unloads import ClientUnloads
from scheduler.serving.registry.model_registry import ModelRegistry
from scheduler.serving.replica_messages import NewTokens
from scheduler.serving.requests.length_predictions import LengthPredictions
from scheduler.serving.requests.request_state import RequestResult, RequestState, RequestUpdate
from scheduler.task import Task
from scheduler.telemetry.event_bus import EventBus

_PROGRESS_S = 0.2


def _progress(moved: dict[int, RequestState], t: float) -> list[ev.Progress]:
    advances = [flight.advance() for flight in moved.values()]
    drafted = {row.id: stretches for row, stretches in advances if stretches}
    rows = tuple(row for row, _ in advances)
    return [ev.Progress(t=t, rows=rows, drafted=drafted)] if rows else []


class OutputProcessor:
    """Only the service's thread calls it."""

    def __init__(self, dispatcher: Dispatcher, listings: ModelRegistry, bus: EventBus) -> None:
        self.live: dict[int, RequestState] = {}
        self.guessing: LengthPredictions | None = None
        self.unloads = ClientUnloads(dispatcher)
        self._dispatcher = dispatcher
        self._listings = listings
        self._hub = bus
        self._listeners: dict[int, Callable[[RequestUpdate], None]] = {}
        self._updates: list[tuple[Callable[[RequestUpdate], None], RequestUpdate]] = []
        self._grown: dict[int, RequestState] = {}
        self._progress_s = 0.0

    def submit(
        self, arrival: ev.Arrived, task: Task, listener: Callable[[RequestUpdate], None]
    ) -> None:
        sampling = task.sampling
        dispatcher = self._dispatcher
        try:
            served_model = self._listings.catalog.model_for(task)
        except ModelError:  # since its tokens were made
            dispatcher.record_rejection(arrival, "unlisted")
            self._updates.append(
                (listener, RequestUpdate(result=RequestResult("rejected", "unlisted", 0)))
            )
            return
        may_stop = sampling.grammar or sampling.stop or sampling.stop_tokens
        known = task.input_ends or (sampling.ignore_eos and not may_stop)
        scope = task.caller.cache_scope
        talk = task.conversation
        cached: PromptFingerprint | int = 0
        if scope is not None and served_model.options.reuse_prefixes and not task.input_ends:
            scope = f"{served_model.version} {scope}"
            cached = PromptFingerprint(
                scope, block_hashes(task.tokens), talk.key, talk.opening, talk.continues
            )
        lengths, by = (
            (LengthDistribution.exactly(arrival.max_tokens), "declared")
            if known
            else (PRIOR_LENGTHS, "prior")
        )
        if refusal := dispatcher.submit(arrival, lengths, by, cached):
            retry_s = refusal.retry_after_s
            result = RequestResult(
                "rejected", refusal.reason, len(task.tokens), retry_after_s=retry_s
            )
            self._updates.append((listener, RequestUpdate(result=result)))
            return
        flight = self.live[arrival.id] = RequestState(
            task, arrival, dispatcher.requests[arrival.id], served_model
        )
        self.unloads.arrived(served_model.name)
        self._listeners[arrival.id] = listener
        self._updates.append((listener, RequestUpdate()))
        if self.guessing and not known:
            self.guessing.want(flight)

    def add(self, output: NewTokens) -> None:
        if (flight := self.live.get(output.id)) is None:
            return
        checks = len(flight.tokens) // repetition_detection.CHECK_EVERY
        flight.add(output)
        self._grown[output.id] = flight
        natural = flight.listing.source == "real" and not flight.task.has_forced_length
        due = len(flight.tokens) // repetition_detection.CHECK_EVERY > checks and not flight.looping
        if natural and due and repetition_detection.is_looping(flight.tokens):
            flight.looping = True
            endless = LengthDistribution.exactly(flight.request.max_tokens)
            self._dispatcher.set_prediction(output.id, endless, "looping", self._hub.now())

    def publish(self) -> bool:
        """Publish the dispatcher's events, with progress. False if it had none."""
        events = self._dispatcher.take_events()
        now = self._hub.now()
        moved: dict[int, RequestState] = {}
        if self._dispatcher.view.running and now - self._progress_s >= _PROGRESS_S:
            self._progress_s = now
            moved = {id: self.live[id] for id in self._dispatcher.view.running}
        ends = []
        for event in events:
            if not isinstance(event, ev.Started | ev.Prefilled | ev.Paused | ev.Ended):
                continue
            if (flight := self.live.get(event.id)) is None:
                continue
            if isinstance(event, ev.Ended):
                ends.append(event)
            else:
                flight.note(event)
            if isinstance(event, ev.Started):
                moved.pop(event.id, None)
            elif flight.tokens and not isinstance(event, ev.Prefilled):
                moved[event.id] = flight
        for ended in ends:
            flight = self.live.pop(ended.id)
            self.unloads.ended(flight.listing.name, flight.task.caller.tenant, now)
            self._updates.append((self._listeners.pop(ended.id), flight.end(ended)))
            if self.guessing:
                self.guessing.settle(flight, ended)
        self._hub.publish([*_progress(moved, events[0].t if events else now), *events])
        return bool(events)

    def turn_away(self, arrival: ev.Arrived, listener: Callable[[RequestUpdate], None]) -> None:
        """One that came as the service ended."""
        ended = ev.Ended(t=arrival.t, id=arrival.id, outcome="rejected", reason="shutdown")
        self._hub.publish([arrival, ended])
        result = RequestResult(ended.outcome, ended.reason, arrival.prompt_tokens)
        self._updates.append((listener, RequestUpdate(result=result)))

    def abandon(self, reason: str) -> None:
        """End whatever is left, without the dispatcher, which may be what broke."""
        self._hub.publish(self._dispatcher.take_events())
        for id in list(self.live):
            ended = ev.Ended(t=self._hub.now(), id=id, outcome="failed", reason=reason)
            if id in self._hub.request_log.live:
                self._hub.publish([ended])
            self._updates.append((self._listeners.pop(id), self.live.pop(id).end(ended)))

    def tell_listeners(self) -> None:
        updates = self._updates
        self._updates = []
        now = self._hub.now()
        for id, flight in self._grown.items():
            if id in self.live and (update := flight.news(now)):
                updates.append((self._listeners[id], update))
        self._grown.clear()
        for listener, update in updates:
            try:
                listener(update)
            except Exception as error:  # the other listeners must still hear
                self._hub.log("error", f"A listener failed: {type(error).__name__}")
