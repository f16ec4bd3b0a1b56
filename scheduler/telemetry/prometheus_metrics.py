"""Computes the Prometheus metrics of `GET /metrics` from the event stream."""

from __future__ import annotations

import threading
from itertools import product
from typing import get_args

from prometheus_client import generate_latest
from prometheus_client.registry import Collector

from scheduler.core import events as ev
from scheduler.core.settings import CLASSES
from scheduler.telemetry.event_bus import EventBus
from scheduler.telemetry.prometheus_series import REJECTION_REASONS, MetricFamilies
from scheduler.telemetry.request_log import (
    RequestLog,
    estimated_tokens,
    is_waiting,
    requested_model,
    waited_s,
)
from scheduler.telemetry.stats.bottleneck_diagnosis import busy_s
from scheduler.telemetry.stats.request_summary import latency_s, ttft_s

# A removed model keeps its series for this long, so that their last increments are scraped.
_KEEP_REMOVED_MODEL_S = 600.0


class PrometheusMetrics:
    """Subscribes to the event bus, and keeps the server's counters, gauges and histograms.

    No label holds a tenant, or a value that a client chose, so a client cannot create new time
    series.
    """

    def __init__(self, bus: EventBus) -> None:
        self._bus = bus
        self._subscription = bus.subscribe()
        self._request_log = RequestLog()
        # These two are about the requests in flight, by id.
        self._counted_output_tokens: dict[int, int] = {}
        self._wait_reasons: dict[int, str] = {}
        self._kv_by_model: dict[str, ev.ModelKvUse] = {}
        self._upstream_slots: dict[tuple[str, str], int] = {}  # By model and replica.
        # These are the models that have series, each with the time at which it was last in use.
        self._models: dict[str, float] = {}
        self._lock = threading.Lock()
        self._metrics = MetricFamilies()
        # The first sample replaces these with the totals of all the models and replicas.
        self._metrics.kv_capacity.labels("pool").set(bus.header.settings.displayed_kv_tokens)
        self._metrics.kv_capacity.labels("host").set(bus.header.settings.host_tokens or 0)

    def update(self) -> None:
        """Updates the metrics from the server's events that were published since the last call.

        Call it regularly and not only on a scrape, since the event bus keeps only so many unread
        events.
        """
        with self._lock:
            for event in self._subscription.take():
                self._count_event(event)
                self._request_log.apply(event)
                match event:
                    case ev.RunStarted() | ev.Configured() | ev.Snapshot() | ev.ReplicaChanged():
                        self._add_listed_models()
            while self._request_log.ended:
                self._count_finished(self._request_log.ended.popleft())
            self._forget_removed_models()

    def add_collector(self, collector: Collector) -> None:
        """Adds metrics that do not come from the events. `render` has them collected each time."""
        self._metrics.registry.register(collector)

    def render(self) -> bytes:
        """Returns the current metrics in Prometheus's text format."""
        self.update()
        with self._lock:
            self._set_queue_gauges()
            self._set_model_gauges()
            self._set_server_gauges()
            self._set_replica_gauges()
            return generate_latest(self._metrics.registry)

    # Which series exist.

    @property
    def _header(self) -> ev.RunStarted:
        return self._request_log.header or self._bus.header

    @property
    def _listed_models(self) -> list[str]:
        return [model.name for model in self._header.settings.models] or [self._header.model.name]

    def _add_listed_models(self) -> None:
        log = self._request_log
        upstreams = {model.name: model.upstreams for model in self._header.settings.models}
        local_replicas = [name for name, replica in log.replicas.items() if not replica.upstream]
        for model in self._listed_models:
            if model not in self._models:
                self._models[model] = log.now
                self._metrics.add_model(model)
            self._metrics.add_replicas(model, upstreams.get(model) or local_replicas)
            if upstreams.get(model):
                self._metrics.add_estimates(model)

    def _forget_removed_models(self) -> None:
        """Deletes the series of each model that has long been unlisted and had no request."""
        log = self._request_log
        listed = set(self._listed_models)
        for model, used_s in list(self._models.items()):
            if model in listed or any(one.arrival.model == model for one in log.live.values()):
                self._models[model] = log.now
            elif log.now - used_s > _KEEP_REMOVED_MODEL_S:
                del self._models[model]
                self._metrics.remove_model(model)

    def _labels(self, arrival: ev.Arrived) -> tuple[str, str]:
        """Returns a request's model, or "" unless it is one of the server's, and its class."""
        model = requested_model(arrival, self._header)
        # A workload file may name any class, and the scheduler takes that as the default one.
        service_class = arrival.service_class if arrival.service_class in CLASSES else "default"
        return model if model in self._models else "", service_class

    # Counters and histograms.

    def _count_event(self, event: ev.AnyEvent) -> None:
        """Updates the metrics for one server event.

        Call this before `_request_log` applies the event, since some metrics compare the event with
        the request's previous state.
        """
        live = self._request_log.live
        match event:
            case ev.Arrived(handover=ev.Handover() as earlier):
                # The previous process has counted its arrival and its tokens so far.
                self._metrics.adopted.labels(*self._labels(event)).inc()
                self._counted_output_tokens[event.id] = earlier.output_tokens
            case ev.Arrived():
                self._metrics.offered.labels(*self._labels(event)).inc()
            case ev.HttpRequestRefused():
                self._metrics.declined.labels(_declined_reason(event)).inc()
            case ev.Started() if event.id in live:
                self._wait_reasons.pop(event.id, None)
                self._count_start(event, live[event.id])
            case ev.Progress():
                for row in event.rows:
                    self._count_output(row.id, row.generated)
            case ev.Paused() if event.id in live:
                self._count_output(event.id, event.generated)
                labels = self._labels(live[event.id].arrival)
                self._metrics.preemptions.labels(*labels, event.kept).inc()
            case ev.Ended():
                self._count_output(event.id, event.output_tokens)
            case ev.Ranked():
                if not event.head_only:
                    self._wait_reasons.clear()
                self._wait_reasons |= {place.id: place.reason for place in event.places}
            case ev.Sample():
                self._count_steps(event)
                self._set_cache_gauges(event)

    def _count_start(self, event: ev.Started, record: ev.RequestRecord) -> None:
        labels = self._labels(record.arrival)
        earlier = record.arrival.handover
        started_in_earlier_run = earlier is not None and earlier.started_after_s is not None
        if event.miss is not None and not started_in_earlier_run:
            self._metrics.cache_misses.labels(*labels, event.miss).inc()
        # A prompt is counted only once, and not again when its request resumes.
        if record.started_s is None and not record.arrival.forwarded:
            self._count_prompt(record.arrival, event)

    def _count_prompt(self, arrival: ev.Arrived, hit: ev.Started | ev.RequestRecord) -> None:
        labels = self._labels(arrival)
        tokens_by_source = {
            "computed": arrival.prompt_tokens - hit.cached_tokens,
            "pool": hit.cached_tokens - hit.restored_tokens - hit.disk_tokens,
            "host": hit.restored_tokens,
            "disk": hit.disk_tokens,
        }
        for source, tokens in tokens_by_source.items():
            self._metrics.prompt_tokens.labels(*labels, source).inc(max(0, tokens))

    def _count_output(self, request_id: int, generated: int) -> None:
        """Adds a request's new output tokens to the counter, given its total so far."""
        record = self._request_log.live.get(request_id)
        new_tokens = generated - self._counted_output_tokens.get(request_id, 0)
        if new_tokens > 0 and record is not None and not record.arrival.forwarded:
            self._counted_output_tokens[request_id] = generated
            self._metrics.output_tokens.labels(*self._labels(record.arrival)).inc(new_tokens)

    def _count_upstream_tokens(self, record: ev.RequestRecord) -> None:
        """Counts an upstream's request whole at its end, as a counter cannot undo an estimate."""
        arrival = record.arrival
        labels = self._labels(arrival)
        self._count_prompt(arrival, record)
        self._metrics.output_tokens.labels(*labels).inc(record.generated)
        for kind, tokens in estimated_tokens(record).items():
            self._metrics.estimated_tokens.labels(*labels, kind).inc(tokens)

    def _count_finished(self, record: ev.RequestRecord) -> None:
        assert record.end is not None
        arrival = record.arrival
        labels = self._labels(arrival)
        self._counted_output_tokens.pop(arrival.id, None)
        if arrival.forwarded and record.started_s is not None:
            self._count_upstream_tokens(record)
        self._metrics.outcomes.labels(*labels, record.end.outcome).inc()
        if record.end.outcome == "rejected":
            self._metrics.rejections.labels(*labels, _rejection_reason(record.end)).inc()
            return
        first_token_s = ttft_s(record)
        if record.end.outcome == "completed":
            self._metrics.latency.labels(*labels).observe(latency_s(record))
            self._metrics.wait.labels(*labels).observe(record.wait_s)
            self._metrics.service.labels(*labels).observe(record.service_s)
            self._metrics.ttft.labels(*labels).observe(first_token_s or 0.0)
        # A client that gave up before its first token counts too, since in an overload most do.
        without_token_s = latency_s(record) if first_token_s is None else first_token_s
        target_s = self._header.settings.service_class(arrival.service_class).first_token_s
        if without_token_s > target_s:
            self._metrics.late.labels(*labels).inc()

    def _count_steps(self, sample: ev.Sample) -> None:
        model = sample.model
        if model not in self._models:  # A replica that has no model loaded sends samples too.
            return
        self._metrics.busy.labels(model).inc(busy_s([sample]))
        self._metrics.draft_tokens.labels(model, "accepted").inc(sample.accepted)
        rejected = max(0, sample.drafted - sample.accepted)
        self._metrics.draft_tokens.labels(model, "rejected").inc(rejected)
        if sample.upstream is not None:
            self._upstream_slots[model, sample.replica] = sample.upstream.slots
        if sample.own is not None:
            self._metrics.replica_output.labels(model, sample.replica).inc(sample.generated)
            self._metrics.replica_busy.labels(model, sample.replica).inc(busy_s([sample]))

    # Gauges.

    def _set_cache_gauges(self, sample: ev.Sample) -> None:
        self._kv_by_model = sample.kv_by_model
        self._metrics.kv_capacity.labels("pool").set(sample.kv_tokens)
        self._metrics.kv_capacity.labels("host").set(sample.host_limit_tokens)
        self._metrics.kv_used.labels("pool", "running").set(sample.kv_running)
        self._metrics.kv_used.labels("pool", "idle").set(sample.kv_idle)
        self._metrics.kv_used.labels("host", "idle").set(sample.host_tokens)
        self._metrics.host_bytes.set(sample.host_bytes)
        self._metrics.host_limit.set(sample.host_limit_bytes)
        if sample.disk is not None:
            self._metrics.disk_bytes.set(sample.disk.used_bytes)
            self._metrics.disk_limit.set(sample.disk.limit_bytes)
            self._metrics.disk_failing.set(1 if sample.disk.problem else 0)
            self._metrics.disk_read.inc(sample.disk.read_bytes)
            self._metrics.disk_written.inc(sample.disk.written_bytes)
        if sample.own is not None:  # A sole local replica's samples have none.
            self._metrics.replica_running.labels(sample.replica).set(sample.own.running)
            if sample.upstream is None:
                self._metrics.replica_kv_used.labels(sample.replica).set(sample.own.kv_running)

    def _set_queue_gauges(self) -> None:
        for gauge in (self._metrics.in_flight, self._metrics.waiting, self._metrics.longest_wait):
            gauge.clear()
        longest_wait_s = dict.fromkeys(product(self._models, CLASSES), 0.0)
        for labels in longest_wait_s:
            self._metrics.in_flight.labels(*labels, "waiting")
            self._metrics.in_flight.labels(*labels, "running")
            self._metrics.waiting.labels(*labels, "in turn")
        now = self._bus.now()
        for id, record in self._request_log.live.items():
            labels = self._labels(record.arrival)
            state = "waiting" if is_waiting(record) else "running"
            self._metrics.in_flight.labels(*labels, state).inc()
            if state == "waiting":
                # The queue is ranked twice a second, so the newest requests have no reason yet.
                self._metrics.waiting.labels(*labels, self._wait_reasons.get(id, "in turn")).inc()
                longest_wait_s[labels] = max(longest_wait_s.get(labels, 0.0), waited_s(record, now))
        for labels, seconds in longest_wait_s.items():
            self._metrics.longest_wait.labels(*labels).set(seconds)

    def _set_model_gauges(self) -> None:
        states: dict[str, list[ev.ModelState]] = {model: [] for model in self._listed_models}
        for event in self._request_log.models.values():
            states.setdefault(event.model, []).append(event.state)
        self._metrics.model_loaded.clear()
        self._metrics.model_failed.clear()
        self._metrics.model_kv_capacity.clear()
        self._metrics.model_kv_used.clear()
        for model, on_replicas in states.items():
            self._metrics.model_loaded.labels(model).set(on_replicas.count("loaded"))
            self._metrics.model_failed.labels(model).set(1 if "failed" in on_replicas else 0)
            kv_use = self._kv_by_model.get(model)
            if kv_use is not None and "loaded" in on_replicas:
                self._metrics.model_kv_capacity.labels(model).set(kv_use.kv_tokens)
                self._metrics.model_kv_used.labels(model, "running").set(kv_use.kv_running)
                self._metrics.model_kv_used.labels(model, "idle").set(kv_use.kv_idle)

    def _set_server_gauges(self) -> None:
        log = self._request_log
        for status in log.statuses.values():
            self._metrics.healthy.labels(status.part).set(1 if status.ok else 0)
        header = self._header
        self._metrics.info.clear()
        labels = (header.source, self._listed_models[0], header.model.device, log.controls.policy)
        self._metrics.info.labels(*labels).set(1)

    def _set_replica_gauges(self) -> None:
        replicas = self._request_log.replicas
        # An upstream or its model may have been removed.
        self._metrics.replica_up.clear()
        self._metrics.upstream_slots.clear()
        for labels in self._upstream_slots.keys() & self._request_log.models.keys():
            self._metrics.upstream_slots.labels(*labels).set(self._upstream_slots[labels])
        if not replicas:
            return
        states = [replica.state for replica in replicas.values()]
        for state in get_args(ev.ReplicaState):
            self._metrics.replicas.labels(state).set(states.count(state))
        for name, replica in replicas.items():
            self._metrics.replica_up.labels(name).set(1 if replica.is_working else 0)
            if not replica.is_working:
                self._metrics.replica_running.labels(name).set(0)
                if replica.upstream is None:
                    self._metrics.replica_kv_used.labels(name).set(0)


def _rejection_reason(end: ev.Ended) -> str:
    reason = end.limit.name if end.limit else end.reason
    return reason if reason in REJECTION_REASONS else "other"


def _declined_reason(refusal: ev.HttpRequestRefused) -> str:
    if refusal.limit and refusal.limit.name in ("expires", "models"):
        return refusal.limit.name
    if refusal.status in (401, 403):
        return "key"
    return "request" if refusal.status < 500 else "unavailable"
