"""Turns the replicas' tokens into text for each request's client, and publishes request events.

The service calls three methods in order. `add_tokens` detokenizes what a replica has sent.
`publish_events` follows the dispatcher's events, by which requests start, are preempted and end.
`notify_listeners` then hands each client its new text, or its result.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping

from msgspec.structs import replace

from scheduler.core import events as ev
from scheduler.core.dispatch.dispatcher import Dispatcher
from scheduler.core.length_distribution import LengthDistribution
from scheduler.core.scheduler_commands import AddRequest
from scheduler.core.step_plan import KVPayload
from scheduler.serving.registry.catalog import ServedModel
from scheduler.serving.replica_messages import NewTokens
from scheduler.serving.requests.forwarded_state import ForwardedState
from scheduler.serving.requests.handed_over_requests import RequestRelay
from scheduler.serving.requests.request_state import (
    RequestListener,
    RequestState,
    RequestUpdate,
    UnfinishedRequest,
)
from scheduler.serving.requests.upstream_call import UpstreamCall
from scheduler.task import Task
from scheduler.telemetry.event_bus import EventBus
from scheduler.telemetry.stats.request_summary import age_s, handover_of

# The running requests' progress goes into the event stream at most this often.
_PROGRESS_INTERVAL_S = 0.2


class OutputProcessor:
    """Owns the output of every request in flight. Only the service's thread may call it."""

    def __init__(
        self,
        dispatcher: Dispatcher,
        bus: EventBus,
        on_ended: Callable[[RequestState, ev.Ended, float], None],
    ) -> None:
        """`on_ended` is called for each request that ends, with its `Ended` event and the time."""
        self._dispatcher = dispatcher
        self._bus = bus
        self._on_ended = on_ended
        self._states: dict[int, RequestState] = {}
        self._with_new_tokens: dict[int, RequestState] = {}
        self._queued_updates: list[tuple[RequestListener, RequestUpdate]] = []
        self._last_progress_s = 0.0

    @property
    def requests(self) -> Mapping[int, RequestState]:
        """The requests that have been admitted, and whose end has not yet been published."""
        return self._states

    def add_request(
        self,
        arrival: ev.Arrived,
        task: Task,
        model: ServedModel,
        listener: RequestListener,
        index: int,
        call: UpstreamCall | None,
    ) -> RequestState:
        """Starts tracking an admitted request's output, and tells its client by an empty update."""
        request = self._dispatcher.requests[arrival.id]
        if call is None:
            state = RequestState(task, arrival, request, model, listener, index)
        else:
            state = ForwardedState(task, arrival, request, model, listener, index)
            state.call = call
        self._states[arrival.id] = state
        self.queue_update(listener, RequestUpdate())
        return state

    def add_tokens(self, outputs: Iterable[NewTokens]) -> None:
        """Detokenizes new tokens. Those of a request that has already ended are dropped."""
        for output in outputs:
            state = self._states.get(output.id)
            if state is None:
                continue
            state.add_tokens(output)  # `RequestState.add_tokens` runs the request's `Detokenizer`.
            self._with_new_tokens[output.id] = state
            if state.detect_looping():
                # An answer that only repeats itself will run to its limit, so it is ranked as such.
                endless = LengthDistribution.exactly(state.request.max_tokens)
                self._dispatcher.set_prediction(output.id, endless, "looping", self._bus.now())

    def add_texts(self, texts: Mapping[int, str]) -> None:
        """Keeps the new text of upstreams' answers, which their clients already have."""
        for id, text in texts.items():
            if isinstance(state := self._states.get(id), ForwardedState):
                state.add_text(text)

    def call_of(self, id: int) -> UpstreamCall:
        """Returns what sends a request for an upstream's model."""
        state = self._states[id]
        assert isinstance(state, ForwardedState)
        return state.call

    def publish_events(self) -> bool:
        """Publishes the dispatcher's new events on the event bus, and returns whether it had any.

        This is also where a stream ends: for an `Ended` event, `_finish` queues the request's
        result for its client.

        Before those events goes a `Progress` event with newly generated text. It always covers the
        requests that were just preempted or ended, and at intervals the running ones too.
        """
        events = self._dispatcher.take_events()
        now = self._bus.now()
        progressed: dict[int, RequestState] = {}
        if self._dispatcher.running and now - self._last_progress_s >= _PROGRESS_INTERVAL_S:
            self._last_progress_s = now
            progressed = {id: self._states[id] for id in self._dispatcher.running}
        endings = []
        for position, event in enumerate(events):
            if not isinstance(event, ev.Started | ev.Prefilled | ev.Paused | ev.Ended):
                continue
            state = self._states.get(event.id)
            if state is None:
                continue
            if isinstance(event, ev.Ended):
                if event.reason == "budget":
                    event = events[position] = replace(event, limit=state.limit)
                endings.append(event)
            else:
                state.apply_event(event)
            if isinstance(event, ev.Started):
                progressed.pop(event.id, None)  # Its progress must not come before its start.
            elif isinstance(event, ev.Paused | ev.Ended) and state.generated:
                progressed[event.id] = state
        for ended in endings:
            self._on_ended(self._finish(ended), ended, now)
        progress = _progress_events(progressed.values(), events[0].t if events else now)
        self._bus.publish([*progress, *events])
        return bool(events)

    def note_limit(self, id: int, limit: ev.LimitReached | None) -> None:
        """Keeps the limit for which a request is being cancelled, for its `Ended` event."""
        if limit and id in self._states:
            self._states[id].limit = limit

    def _finish(self, ended: ev.Ended) -> RequestState:
        state = self._states.pop(ended.id)
        self.queue_update(state.listener, state.finish(ended))
        return state

    def queue_update(self, listener: RequestListener, update: RequestUpdate) -> None:
        """Queues a status update or result for a request's client, for `notify_listeners` to send.

        So the client hears of a change only after the server's event about it has been published.
        """
        self._queued_updates.append((listener, update))

    def notify_listeners(self) -> None:
        """Calls each client's callback with its queued updates, and then with its new text.

        For an HTTP request, the callback is `Generation._on_service_update`, which hands the update
        to the HTTP thread.
        """
        updates = self._queued_updates
        self._queued_updates = []
        now = self._bus.now()
        for id, state in self._with_new_tokens.items():
            update = state.take_update(now) if id in self._states else None
            if update is not None:
                updates.append((state.listener, update))
        self._with_new_tokens.clear()
        for listener, update in updates:
            try:
                listener(update)
            except Exception as error:  # The other listeners must still be called.
                self._bus.log("error", f"A listener failed: {type(error).__name__}")

    def task_for(self, command: AddRequest) -> Task:
        """Returns the task to send to a replica, with its output so far if it is migrating."""
        state = self._states[command.spec.id]
        if command.resume is None:
            return state.task
        return state.task_to_resume(with_kv=command.resume.kv_layout is not None)

    def keep_kv_payloads(self, kv_payloads: Mapping[int, KVPayload]) -> None:
        """Keeps migrating requests' KV cache contents until they are sent to their next replica."""
        for id, payload in kv_payloads.items():
            if id in self._states:
                self._states[id].kv_payload = payload

    def generated_tokens(self, id: int) -> int:
        """Returns a request's count of output tokens, which may be ahead of the dispatcher's."""
        return self._states[id].generated

    def unfinished_ids_of_key(self, key_id: str) -> list[int]:
        """Returns the ids of an API key's requests that the dispatcher has not yet ended."""
        ids = self._dispatcher.requests
        return [id for id in ids if self._states[id].task.caller.key_id == key_id]

    def hand_over_all(self, relay: RequestRelay) -> None:
        """Passes every request to the next server of a restart, once the replicas have stopped."""
        self.publish_events()
        now = self._bus.now()
        for state in self._states.values():
            self.queue_update(state.listener, state.flush(now))
        self.notify_listeners()
        for id, state in self._states.items():
            record = self._bus.request_log.live[id]
            task = replace(state.task_to_resume(with_kv=False), model=state.model.name)
            handover = handover_of(record, now, state.generated)
            before_s = age_s(record, now)
            call = state.call if isinstance(state, ForwardedState) else None
            running_on = call.running_on if call else ""
            request = UnfinishedRequest(
                task, state.model.content_id, state.index, before_s, handover, running_on
            )
            relay.add(id, request, state.model.codec, state.listener, call if running_on else None)
            self._dispatcher.hand_over(id, now)
        self._states.clear()
        self.publish_events()

    def fail_all(self, reason: str) -> None:
        """Fails every request left at shutdown, bypassing the dispatcher, which may be broken."""
        self._bus.publish(self._dispatcher.take_events())
        for id in list(self._states):
            ended = ev.Ended(t=self._bus.now(), id=id, outcome="failed", reason=reason)
            if id in self._bus.request_log.live:
                self._bus.publish([ended])
            self._finish(ended)


def _progress_events(states: Iterable[RequestState], t: float) -> list[ev.Progress]:
    """Returns `[Progress]` with these requests' unreported output, or `[]` given no requests."""
    rows = []
    drafted = {}
    for state in states:
        row, drafted_spans = state.take_progress()
        rows.append(row)
        if drafted_spans:
            drafted[row.id] = drafted_spans
    if not rows:
        return []
    return [ev.Progress(t=t, rows=tuple(rows), drafted=drafted)]
