"""Folds a server's event stream into the figures that the console's panes show."""

from __future__ import annotations

from collections import Counter, deque
from collections.abc import Callable, Hashable, Iterator, Mapping
from functools import lru_cache, reduce
from itertools import takewhile
from operator import add
from typing import Any, TypeVar

from msgspec.structs import astuple, replace

from iq_console.screen.state.model_status import ModelStatus, model_statuses
from iq_console.screen.state.tenant_usage import RequestTotals, TenantUsage, UsageTracker
from iq_console.screen.state.upstream_readings import UpstreamReadings
from scheduler.core import events as ev
from scheduler.core.cost_model import CostModel
from scheduler.core.length_distribution import PRIOR_LENGTHS, LengthDistribution
from scheduler.core.request import matches_tenant
from scheduler.telemetry.request_log import RequestLog, is_waiting, waited_s

Value = TypeVar("Value")

# The wait reasons which say that a request's model is not available.
MODEL_WAIT_REASONS = ("unloaded", "loading", "failed", "swapping", "changing", "down")
# The wait reasons that have nothing to do with a shortage of slots or memory.
UNCONTENDED_WAIT_REASONS = frozenset({"held", "prefix", "disk", "upstream", *MODEL_WAIT_REASONS})
# The Log view leaves these events out, because they are frequent or repeat another event.
_UNLOGGED_EVENTS = (ev.Ranked, ev.Snapshot, ev.Prefilled, ev.Controls, ev.Configured, ev.ModelFreed)

_NOTABLE_WAIT_S = 1.0  # No other tenant is blamed for a shorter wait.
_QUEUE_MOVE_SHOWN_S = 4.0  # An arrow marks a request's move in the queue for this long.
_PEAK_WINDOW_S = 5.0
_RECENT_SAMPLES_S = 4.0
_RECENT_SAMPLES_PER_MODEL = 3
_KEPT_SAMPLES_PER_REPLICA = 600  # Samples come once a second, so this is ten minutes.
_MAX_KEPT_SAMPLES = 9600


@lru_cache(maxsize=4096)
def _length_distribution(survival: tuple[float, ...], cap: int) -> LengthDistribution:
    return LengthDistribution(survival, cap)


def predicted_lengths(record: ev.RequestRecord) -> LengthDistribution:
    """Returns the predicted distribution of a request's output length, or else a default one."""
    prediction = record.prediction
    if prediction is None:
        return PRIOR_LENGTHS
    return _length_distribution(prediction.survival, prediction.cap)


def sender_name(record: ev.RequestRecord) -> str:
    """Returns the name to show as a request's sender, which is normally its tenant.

    The operator's own requests show as "injected" if they are test traffic, and as "typed" if the
    prompt was typed into the console.
    """
    arrival = record.arrival
    if arrival.tenant == "local" and arrival.origin in ("injected", "typed"):
        return arrival.origin
    return arrival.tenant


class DashboardState:
    """The recent history of one server's run, built up by calling `apply` with each event.

    The queue may hold thousands of requests, and the screen is redrawn at every key press. So what
    is derived from the events is computed on first use, and kept until an event changes it.
    """

    def __init__(self) -> None:
        self.request_log = RequestLog(keep=2000)
        self.now = 0.0  # Seconds since the run started. The source moves it between events.
        self.events_applied = 0  # The number of events applied.

        self.samples: deque[ev.Sample] = deque(maxlen=_KEPT_SAMPLES_PER_REPLICA)
        self.marks: deque[ev.Mark] = deque(maxlen=500)  # Operator actions and demos' captions.
        self.controls_history: deque[ev.Controls] = deque(maxlen=200)
        self.model_events: deque[ev.ModelStateChanged] = deque(maxlen=200)
        self.replica_events: deque[ev.ReplicaChanged] = deque(maxlen=200)
        # The Log view's events, each with its request's tenant where it has one.
        self.logged_events: deque[tuple[ev.AnyEvent, str]] = deque(maxlen=3000)
        self.last_error: ev.Log | None = None

        self.queue_positions: dict[int, ev.QueuePosition] = {}  # By request id, in queue order.
        self.cost_models: dict[str, CostModel] = {}  # By model.
        self.replica_gauges: dict[str, ev.ReplicaGauges] = {}  # A sole local replica has none.
        self.upstream_readings = UpstreamReadings()
        self.disk_usage: ev.DiskUsage | None = None
        self._cache_usage_by_model: dict[str, ev.CacheUsage] = {}
        # By request id: how many places the request last moved up the queue, and when.
        self._queue_moves: dict[int, tuple[int, float]] = {}
        self._usage_tracker = UsageTracker()

        # The fields below are derived from those above. None means out of date.
        self._models: list[ModelStatus] | None = None
        self._queue: list[ev.RequestRecord] | None = None
        self._running: list[ev.RequestRecord] = []  # This is computed together with `_queue`.
        self._wait_reasons: dict[int, str] | None = None
        self._waiting_counts: Counter[tuple[str, str, str]] | None = None
        self._tenant_usage: list[TenantUsage] | None = None
        self._tenant_usage_second = 0
        self._memo: dict[Hashable, Any] = {}
        self._memo_valid_for = (self.events_applied, self.now)

    def apply(self, event: ev.AnyEvent) -> None:
        """Updates the requests, gauges and history with the server's next event."""
        request_log = self.request_log
        record = None
        if isinstance(event, ev.Started | ev.Paused | ev.Ended | ev.HandedOver):
            record = request_log.live.get(event.id)  # Applying `Ended` removes it from there.
        request_log.apply(event)
        self.events_applied += 1
        self.now = max(self.now, event.t)
        if not self.controls_history or self.controls_history[-1] is not request_log.controls:
            self.controls_history.append(request_log.controls)

        match event:
            # The first two cases are the frequent events. They leave the queue's order as it is.
            case ev.Progress() | ev.Predicted():
                return
            case ev.Sample():
                self._apply_sample(event)
                return
            case ev.Ranked():
                self._apply_ranking(event)
            case ev.RunStarted() | ev.Configured() | ev.Snapshot():
                self._models = None
            case ev.ModelStateChanged():
                self._apply_model_event(event)
            case ev.ReplicaChanged():
                self._apply_replica_event(event)
            case ev.Mark():
                self.marks.append(event)
            case ev.Log(level="error"):
                self.last_error = event
            case ev.Arrived():
                self._usage_tracker.note_arrival(event)
            case ev.HttpRequestRefused(tenant=tenant) if tenant:
                rejection = RequestTotals(requests=1, rejected=1)
                self._usage_tracker.add_finished(tenant, rejection, event.t)
            case ev.Started() | ev.HandedOver():
                self.queue_positions.pop(event.id, None)
            case ev.Ended() if record is not None:
                totals = RequestTotals.from_request(record, event.t)
                self._usage_tracker.add_finished(record.arrival.tenant, totals, event.t)

        self._queue = self._tenant_usage = self._wait_reasons = self._waiting_counts = None
        if not isinstance(event, _UNLOGGED_EVENTS):
            self.logged_events.append((event, record.arrival.tenant if record else ""))

    def _apply_sample(self, sample: ev.Sample) -> None:
        self.samples.append(sample)
        if sample.upstream is None:
            self.disk_usage = sample.disk
        elif (replica := self.request_log.replicas.get(sample.replica)) and replica.is_working:
            self.upstream_readings.add(sample)
        if sample.own:
            self.replica_gauges[sample.replica] = sample.own
        if sample.cost:
            self.cost_models[sample.model or self.main_model] = sample.cost
        if sample.cache:
            self._cache_usage_by_model[sample.model] = sample.cache

    def _apply_ranking(self, ranking: ev.Ranked) -> None:
        """Stores the server's new order of the queue, and notes which requests moved up or down.

        Places are compared among the requests still waiting, so nothing counts as a move when the
        whole queue advances.
        """
        old = self.queue_positions
        new = {position.id: position for position in ranking.places}
        if ranking.head_only:
            for id, position in old.items():
                if id not in new and id in self.request_log.live:
                    new[id] = position
        self.queue_positions = new

        old_order = [id for id in old if id in new] + sorted(id for id in new if id not in old)
        old_index = {id: index for index, id in enumerate(old_order)}
        self._queue_moves = {
            id: (places, at_s)
            for id, (places, at_s) in self._queue_moves.items()
            if ranking.t - at_s < _QUEUE_MOVE_SHOWN_S
        }
        for index, id in enumerate(new):
            if index != old_index[id]:
                self._queue_moves[id] = (old_index[id] - index, ranking.t)

    def _apply_model_event(self, event: ev.ModelStateChanged) -> None:
        self._models = None
        self.model_events.append(event)
        if event.state == "unloaded":
            self._cache_usage_by_model.pop(event.model, None)
        elif event.state == "loaded":
            # A long queue's order is seldom published, so this wait reason would go stale.
            for id, position in list(self.queue_positions.items()):
                if position.reason == "model":
                    self.queue_positions[id] = replace(position, reason="")

    def _apply_replica_event(self, event: ev.ReplicaChanged) -> None:
        self._models = None
        self.replica_events.append(event)
        self.replica_gauges.pop(event.replica, None)
        if not event.is_working:
            self.upstream_readings.forget(event.replica)
        wanted = _KEPT_SAMPLES_PER_REPLICA * len(self.request_log.replicas)
        self.samples = deque(self.samples, maxlen=min(wanted, _MAX_KEPT_SAMPLES))

    def memoized(self, key: Hashable, compute: Callable[[], Value]) -> Value:
        """Returns `compute()`, reusing the result for `key` until an event comes or time moves."""
        if self._memo_valid_for != (self.events_applied, self.now):
            self._memo = {}
            self._memo_valid_for = (self.events_applied, self.now)
        if key not in self._memo:
            self._memo[key] = compute()
        value: Value = self._memo[key]
        return value

    # The server and its models

    @property
    def source_label(self) -> str:
        """What produced the figures: REAL (a model), MOCK (a fake engine) or SIMULATED."""
        header = self.request_log.header
        return header.source.upper() if header else ""

    def unix_time(self, run_s: float) -> float:
        """Converts seconds since the start of the run to Unix time."""
        header = self.request_log.header
        return run_s + (header.started_at if header else 0.0)

    def models(self) -> list[ModelStatus]:
        if self._models is None:
            self._models = model_statuses(self.request_log)
        return self._models

    def local_models(self) -> list[ModelStatus]:
        return [model for model in self.models() if not model.settings.upstreams]

    @property
    def main_model(self) -> str:
        """The name of the first served model that generates text, or else of the first model."""
        models = self.models()
        for model in models:
            if model.settings.kind == "generates":
                return model.name
        return models[0].name if models else ""

    @property
    def cost_model(self) -> CostModel | None:
        """The latest fit of how long a step takes, for the first model that generates text."""
        header = self.request_log.header
        return self.cost_models.get(self.main_model) or (header.cost if header else None)

    @property
    def cache_usage(self) -> ev.CacheUsage | None:
        """The use of the prefix cache, summed over all models."""
        usages = list(self._cache_usage_by_model.values())
        if len(usages) < 2:
            return usages[0] if usages else None
        values_by_field = zip(*map(astuple, usages), strict=True)
        return ev.CacheUsage(*(reduce(add, values) for values in values_by_field))

    # Requests

    def queue(self) -> list[ev.RequestRecord]:
        """Returns the waiting and preempted requests, in the order that they will be served.

        The server may not have published a request's queue position yet. Such a request is put at
        the front if it has been preempted, and at the back if it is new.
        """
        if self._queue is None:
            live = self.request_log.live
            unranked = {id: record for id, record in live.items() if is_waiting(record)}
            ranked = [unranked.pop(id) for id in self.queue_positions if id in unranked]
            paused = [record for record in unranked.values() if record.pauses]
            new = [record for record in unranked.values() if not record.pauses]
            self._queue = [*paused, *ranked, *new]
            self._running = [record for record in live.values() if not is_waiting(record)]
        return self._queue

    def running(self) -> list[ev.RequestRecord]:
        self.queue()
        return self._running

    def all_requests(self) -> list[ev.RequestRecord]:
        """Returns the finished requests that are still kept, and then those in flight."""
        return [*self.request_log.ended, *self.request_log.live.values()]

    def find_request(self, id: int | None) -> ev.RequestRecord | None:
        if id is None:
            return None
        ended = (record for record in reversed(self.request_log.ended) if record.arrival.id == id)
        return self.request_log.live.get(id) or next(ended, None)

    def places_moved(self, id: int) -> int:
        """Returns how many places a request has just moved up the queue, or a negative for down."""
        places, at_s = self._queue_moves.get(id, (0, 0.0))
        return places if self.now - at_s < _QUEUE_MOVE_SHOWN_S else 0

    def wait_reasons(self) -> dict[int, str]:
        """Returns why each queued request waits, by id, or "" if the server has not said yet."""
        if self._wait_reasons is None:
            unavailable = {
                model.name: "down" if model.is_down else model.state
                for model in self.models()
                if model.state != "loaded"
            }
            self._wait_reasons = {
                record.arrival.id: self._wait_reason(record, unavailable) for record in self.queue()
            }
        return self._wait_reasons

    def _wait_reason(self, record: ev.RequestRecord, unavailable: Mapping[str, str]) -> str:
        """Returns the code for why a request waits, normally as the server last published it.

        For a long queue that can be out of date. So three reasons are worked out here instead: the
        operator has paused the queue or the tenant, the model is not loaded, or the request has
        been preempted.
        """
        controls = self.request_log.controls
        arrival = record.arrival
        position = self.queue_positions.get(arrival.id)
        ranked_reason = position.reason if position else ""
        paused = record.phases[-1][1] == "paused"
        if controls.held:
            return "held"
        # A tenant's hold spares its started requests, and those that were moved to the front.
        spared = paused or ranked_reason == "front"
        held_tenants = controls.held_tenants
        if held_tenants and not spared and matches_tenant(arrival.tenant, held_tenants):
            return "held"
        if arrival.model in unavailable:
            return unavailable[arrival.model]
        if paused and not ranked_reason:
            return "memory" if record.paused_for == "memory" else "paused"
        return "swapping" if ranked_reason == "model" else ranked_reason

    def _queue_with_reasons(self) -> Iterator[tuple[ev.RequestRecord, str]]:
        return zip(self.queue(), self.wait_reasons().values(), strict=True)

    def waiting_counts(self) -> Counter[tuple[str, str, str]]:
        """Counts the queued requests by tenant, model and the reason why they wait."""
        if self._waiting_counts is None:
            self._waiting_counts = Counter(
                (sender_name(record), record.arrival.model, reason)
                for record, reason in self._queue_with_reasons()
            )
        return self._waiting_counts

    # Recent history

    @property
    def last_sample(self) -> ev.Sample:
        return self.samples[-1] if self.samples else ev.Sample(t=0.0)

    def _samples_newest_first(self, span_s: float) -> Iterator[ev.Sample]:
        return takewhile(lambda sample: sample.t > self.now - span_s, reversed(self.samples))

    def recent_samples(self) -> dict[str, list[ev.Sample]]:
        """Returns each replica's periodic statistics from the last few seconds, newest first."""
        limit = _RECENT_SAMPLES_PER_MODEL * len(self.models())
        by_replica: dict[str, list[ev.Sample]] = {}
        for sample in self._samples_newest_first(_RECENT_SAMPLES_S):
            samples = by_replica.setdefault(sample.replica, [])
            if len(samples) < limit:
                samples.append(sample)
        return by_replica

    def peak_waiting(self) -> int:
        """Returns the greatest queue length in the last few seconds.

        Panes are sized by this, so that their heights do not jump with every request.
        """
        sampled = (sample.waiting for sample in self._samples_newest_first(_PEAK_WINDOW_S))
        return max([len(self.queue()), *sampled])

    def peak_running(self) -> int:
        """Returns the greatest number of running requests in the last few seconds.

        Panes are sized by this, so that their heights do not jump with every request.
        """
        sampled = (sample.running for sample in self._samples_newest_first(_PEAK_WINDOW_S))
        return max([len(self.running()), *sampled])

    def recent_activity(self, span_s: float) -> tuple[list[ev.RequestRecord], list[ev.Sample]]:
        """Returns the requests that were in flight in the last `span_s` seconds.

        The second value is the server's periodic metrics reports from the same period.
        """
        start_s = self.now - span_s
        ended = [r for r in self.request_log.ended if r.end is not None and r.end.t >= start_s]
        samples = [sample for sample in self.samples if sample.t >= start_s]
        return [*ended, *self.request_log.live.values()], samples

    def tenant_usage(self) -> list[TenantUsage]:
        """Returns each API key's recent usage and fair share, at most a second out of date."""
        if self._tenant_usage is None or self._tenant_usage_second != int(self.now):
            delayed = [
                (record, reason)
                for record, reason in self._queue_with_reasons()
                if reason not in UNCONTENDED_WAIT_REASONS
                and waited_s(record, self.now) > _NOTABLE_WAIT_S
            ]
            tracker = self._usage_tracker
            self._tenant_usage = tracker.usage_by_key(self.request_log, delayed, self.now)
            self._tenant_usage_second = int(self.now)
        return self._tenant_usage
