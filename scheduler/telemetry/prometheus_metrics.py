"""Prometheus metrics, folded from the events."""

from __future__ import annotations

import threading
from typing import get_args

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, generate_latest

from scheduler.core import events as ev
from scheduler.telemetry.event_bus import EventBus
from scheduler.telemetry.request_log import RequestLog, is_waiting
from scheduler.telemetry.stats.bottleneck_diagnosis import busy_s
from scheduler.telemetry.stats.request_summary import latency_s, ttft_s

_BUCKETS = (0.05, 0.1, 0.25, 0.5, 1, 2, 5, 10, 20, 60, 120, 300, 900)
_SOURCES = ("computed", "pool", "host")


class PrometheusMetrics:
    """No label holds anything that a client chose."""

    def __init__(self, bus: EventBus) -> None:
        self._feed = bus.subscribe()
        self._ledger = RequestLog()
        self._counted: dict[int, int] = {}  # output tokens, of those in flight
        self._lock = threading.Lock()
        self._registry = registry = CollectorRegistry()

        def counter(name: str, meaning: str, *labels: str) -> Counter:
            return Counter(f"inferqueue_{name}", meaning, labels, registry=registry)

        def gauge(name: str, meaning: str, *labels: str) -> Gauge:
            return Gauge(f"inferqueue_{name}", meaning, labels, registry=registry)

        self._offered = counter("offered", "Requests that arrived.")
        self._outcomes = counter("requests", "Requests that ended.", "outcome")
        self._prompt = counter("prompt_tokens", "Prompt tokens, as requests start.", "source")
        self._output = counter("output_tokens", "Tokens generated, as they are.")
        self._drafts = counter("draft_tokens", "Drafts that steps have checked.", "outcome")
        self._capacity = gauge("kv_capacity_tokens", "The cells that there are.", "tier")
        self._used = gauge("kv_used_tokens", "The cells in use.", "tier", "state")
        self._host_bytes = gauge("host_cache_bytes", "Host memory that all models' caches take.")
        self._host_limit = gauge("host_cache_limit_bytes", "The most that those may take.")
        self._pauses = counter("pauses", "Pauses.", "kept")
        self._misses = counter("cache_misses", "Prompts that were not all cached.", "reason")
        self._busy = counter("busy_seconds", "Time spent in steps and copies.")
        self._in_flight = gauge("in_flight", "Requests in the system.", "state")
        self._healthy = gauge("healthy", "Whether a part works.", "part")
        self._info = gauge(
            "info", "The first model and the policy.", "source", "model", "device", "policy"
        )
        self._loaded = gauge("model_loaded", "The replicas that have a model loaded.", "model")
        self._replicas = gauge("replicas", "Replicas on a cluster.", "state")
        self._up = gauge("replica_up", "Whether a replica works.", "replica")
        self._running = gauge("replica_running", "Requests in a replica's slots.", "replica")
        self._held = gauge("replica_kv_used_tokens", "The cells that those hold.", "replica")
        self._own_output = counter("replica_output_tokens", "Tokens generated there.", "replica")
        self._own_busy = counter("replica_busy_seconds", "Its time in steps and copies.", "replica")
        self._times = {
            name: Histogram(
                f"inferqueue_{name}_seconds",
                f"The {name} time of completed requests.",
                buckets=_BUCKETS,
                registry=registry,
            )
            for name in ("latency", "wait", "service", "first_token")
        }
        for outcome in ev.OUTCOMES:
            self._outcomes.labels(outcome)
        for source in _SOURCES:
            self._prompt.labels(source)
        # These hold until the first sample, which speaks for all the models and replicas.
        self._capacity.labels("pool").set(bus.header.settings.displayed_kv_tokens)
        self._capacity.labels("host").set(bus.header.settings.host_tokens or 0)

    def update(self) -> None:
        with self._lock:
            for event in self._feed.take():
                self._count_tokens(event)
                self._ledger.apply(event)
                self._count(event)
            while self._ledger.ended:
                self._finish(self._ledger.ended.popleft())

    def render(self) -> bytes:
        self.update()
        with self._lock:
            request_log = self._ledger
            waiting = sum(map(is_waiting, request_log.live.values()))
            self._in_flight.labels("waiting").set(waiting)
            self._in_flight.labels("running").set(len(request_log.live) - waiting)
            for status in request_log.statuses.values():
                self._healthy.labels(status.part).set(status.ok)
            self._count_replicas()
            self._loaded.clear()
            for moved in request_log.models.values():
                self._loaded.labels(moved.model).inc(moved.state == "loaded")
            if header := request_log.header:
                self._info.clear()
                model = header.model
                self._info.labels(
                    header.source, model.name, model.device, request_log.controls.policy
                ).set(1)
            return generate_latest(self._registry)

    def _count_replicas(self) -> None:
        replicas = self._ledger.replicas
        for state in get_args(ev.ReplicaState) if replicas else ():
            self._replicas.labels(state).set(sum(one.state == state for one in replicas.values()))
        for name, one in replicas.items():
            self._up.labels(name).set(one.is_working)
            if not one.is_working:
                self._running.labels(name).set(0)
                self._held.labels(name).set(0)

    def _count_tokens(self, event: ev.AnyEvent) -> None:
        """What the event adds to the ledger, which has yet to see it."""
        live = self._ledger.live
        gains: list[tuple[int, int]] = []
        match event:
            case ev.Started(id=id) if id in live and live[id].started_s is None:
                cached = event.cached_tokens
                restored = event.restored_tokens
                parts = (live[id].arrival.prompt_tokens - cached, cached - restored, restored)
                for source, tokens in zip(_SOURCES, parts, strict=True):
                    self._prompt.labels(source).inc(max(0, tokens))
            case ev.Progress():
                gains = [(row.id, row.generated) for row in event.rows]
            case ev.Paused():
                gains = [(event.id, event.generated)]
            case ev.Ended():
                gains = [(event.id, event.output_tokens)]
        for id, generated in gains:
            if id in live and (more := generated - self._counted.get(id, 0)) > 0:
                self._counted[id] = generated
                self._output.inc(more)

    def _count(self, event: ev.AnyEvent) -> None:
        match event:
            case ev.Arrived():
                self._offered.inc()
            case ev.Paused():
                self._pauses.labels(event.kept).inc()
            case ev.Started(miss=str(reason)):
                self._misses.labels(reason).inc()
            case ev.Sample():
                self._busy.inc(busy_s([event]))
                self._drafts.labels("accepted").inc(event.accepted)
                self._drafts.labels("rejected").inc(max(0, event.drafted - event.accepted))
                self._capacity.labels("pool").set(event.kv_tokens)
                self._capacity.labels("host").set(event.host_limit_tokens)
                self._used.labels("pool", "running").set(event.kv_running)
                self._used.labels("pool", "idle").set(event.kv_idle)
                self._used.labels("host", "idle").set(event.host_tokens)
                self._host_bytes.set(event.host_bytes)
                self._host_limit.set(event.host_limit_bytes)
                if event.own is not None:
                    self._running.labels(event.replica).set(event.own.running)
                    self._held.labels(event.replica).set(event.own.kv_running)
                    self._own_output.labels(event.replica).inc(event.generated)
                    self._own_busy.labels(event.replica).inc(busy_s([event]))

    def _finish(self, record: ev.RequestRecord) -> None:
        assert record.end is not None
        self._counted.pop(record.arrival.id, None)
        self._outcomes.labels(record.end.outcome).inc()
        if record.end.outcome == "completed":
            self._times["latency"].observe(latency_s(record))
            self._times["wait"].observe(record.wait_s)
            self._times["service"].observe(record.service_s)
            self._times["first_token"].observe(ttft_s(record) or 0.0)
