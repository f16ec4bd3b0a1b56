"""Defines the metrics of `GET /metrics`, and creates and deletes the series of each model.

Every counter and histogram has its series at zero from the moment that their model is listed.
Prometheus counts only the differences between two scrapes, so it would miss the first increment of
a series that appeared with it.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterable
from itertools import product
from typing import get_args

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, disable_created_metrics

from scheduler.core import events as ev
from scheduler.core.settings import CLASSES
from scheduler.telemetry.request_log import TOKEN_KINDS

# The first seven are the limits of an API key. A reason that is not listed is counted as "other".
REJECTION_REASONS = (
    "requests_per_minute",
    "tokens_per_minute",
    "concurrency",
    "tokens_per_day",
    "tokens_per_month",
    "person_tokens_per_day",
    "person_tokens_per_month",
    "queue_full",
    "work_limit",
    "held",
    "context",
    "other",
)
_DECLINED_REASONS = ("expires", "models", "key", "request", "unavailable")
_BUCKETS_S = (0.05, 0.1, 0.25, 0.5, 1, 2, 5, 10, 20, 60, 120, 300, 900)
_REQUEST_LABELS = ("model", "class")

_Series = tuple[Counter | Histogram, tuple[str, ...]]  # A metric, and the values of its labels.


class MetricFamilies:
    """The server's counters, gauges and histograms, which `PrometheusMetrics` updates.

    In the labels, "pool" is the KV cache and "host" is the prefix cache in host memory.
    """

    def __init__(self) -> None:
        # The library's `_created` series would be a quarter of each scrape.
        disable_created_metrics()  # type: ignore[no-untyped-call]
        self.registry = CollectorRegistry()
        self._series_by_model = defaultdict[str, set[_Series]](set)
        self._register_metrics()
        for reason in _DECLINED_REASONS:
            self.declined.labels(reason)
        self._add_rejection_series("")  # These are for requests whose model is not known.

    def add_model(self, model: str) -> None:
        """Creates each of a model's counters and histograms, at zero."""
        self._add_rejection_series(model)
        histograms = (self.latency, self.wait, self.service, self.ttft)
        for metric in (self.adopted, self.late, self.output_tokens, *histograms):
            self._add_series(metric, model, CLASSES)
        self._add_series(self.outcomes, model, CLASSES, ev.OUTCOMES)
        self._add_series(self.prompt_tokens, model, CLASSES, ("computed", "pool", "host", "disk"))
        self._add_series(self.preemptions, model, CLASSES, ("host", "recompute", "restart"))
        self._add_series(self.cache_misses, model, CLASSES, get_args(ev.MissReason))
        self._add_series(self.draft_tokens, model, ("accepted", "rejected"))
        self._add_series(self.busy, model)

    def add_estimates(self, model: str) -> None:
        """Creates the counters that only an upstream's model has."""
        self._add_series(self.estimated_tokens, model, CLASSES, TOKEN_KINDS)

    def add_replicas(self, model: str, replicas: Collection[str]) -> None:
        """Creates a model's counters for each of its replicas that has none yet."""
        self._add_series(self.replica_output, model, replicas)
        self._add_series(self.replica_busy, model, replicas)

    def remove_model(self, model: str) -> None:
        for metric, labels in self._series_by_model.pop(model):
            metric.remove(*labels)

    def _add_rejection_series(self, model: str) -> None:
        self._add_series(self.offered, model, CLASSES)
        self._add_series(self.outcomes, model, CLASSES, ["rejected"])
        self._add_series(self.rejections, model, CLASSES, REJECTION_REASONS)

    def _add_series(self, metric: Counter | Histogram, model: str, *values: Iterable[str]) -> None:
        """Creates a model's series of one metric, for each combination of its other labels."""
        for labels in product([model], *values):
            metric.labels(*labels)
            self._series_by_model[model].add((metric, labels))

    def _register_metrics(self) -> None:
        def counter(name: str, help: str, *labels: str) -> Counter:
            return Counter(f"inferqueue_{name}", help, labels, registry=self.registry)

        def gauge(name: str, help: str, *labels: str) -> Gauge:
            return Gauge(f"inferqueue_{name}", help, labels, registry=self.registry)

        def request_counter(name: str, help: str, *labels: str) -> Counter:
            return counter(name, help, *_REQUEST_LABELS, *labels)

        def request_gauge(name: str, help: str, *labels: str) -> Gauge:
            return gauge(name, help, *_REQUEST_LABELS, *labels)

        def histogram(name: str) -> Histogram:
            help = f"The {name} time of completed requests."
            full_name = f"inferqueue_{name}_seconds"
            return Histogram(
                full_name, help, _REQUEST_LABELS, buckets=_BUCKETS_S, registry=self.registry
            )

        self.offered = request_counter("offered", "Requests that arrived.")
        self.adopted = request_counter("adopted", "Requests that the previous process handed over.")
        self.outcomes = request_counter("requests", "Requests that ended.", "outcome")
        self.rejections = request_counter("rejections", "Requests that were rejected.", "reason")
        self.declined = counter(
            "declined", "HTTP requests that had no valid key or body.", "reason"
        )
        self.late = request_counter(
            "late_first_tokens", "Ended requests that missed their class's TTFT target."
        )
        self.prompt_tokens = request_counter(
            "prompt_tokens", "Prompt tokens, counted as requests start.", "source"
        )
        self.output_tokens = request_counter("output_tokens", "Output tokens generated.")
        self.estimated_tokens = request_counter(
            "estimated_tokens", "Tokens that are estimates, since no upstream told them.", "kind"
        )
        self.draft_tokens = counter(
            "draft_tokens", "Draft tokens that were verified.", "model", "outcome"
        )
        self.kv_capacity = gauge("kv_capacity_tokens", "The KV cache's size in tokens.", "tier")
        self.kv_used = gauge("kv_used_tokens", "KV cache tokens in use.", "tier", "state")
        self.model_kv_capacity = gauge(
            "model_kv_capacity_tokens", "The size of a loaded model's KV cache.", "model"
        )
        self.model_kv_used = gauge(
            "model_kv_used_tokens", "Tokens in a loaded model's KV cache.", "model", "state"
        )
        self.host_bytes = gauge("host_cache_bytes", "Host memory that all models' caches take.")
        self.host_limit = gauge("host_cache_limit_bytes", "The limit on caches in host memory.")
        self.disk_bytes = gauge("disk_cache_bytes", "Disk space that the prefix cache takes.")
        self.disk_limit = gauge("disk_cache_limit_bytes", "The limit on the prefix cache on disk.")
        self.disk_failing = gauge("disk_cache_failing", "Whether the disk cache has an I/O error.")
        self.disk_read = counter("disk_cache_read_bytes", "Bytes read from the disk cache.")
        self.disk_written = counter("disk_cache_written_bytes", "Bytes written to the disk cache.")
        self.preemptions = request_counter("pauses", "Preemptions.", "kept")
        self.cache_misses = request_counter("cache_misses", "Prefix cache misses.", "reason")
        self.busy = counter("busy_seconds", "Time spent in steps and copies.", "model")
        self.in_flight = request_gauge("in_flight", "Requests in the system.", "state")
        self.waiting = request_gauge("waiting", "Waiting requests, by why they wait.", "reason")
        self.longest_wait = request_gauge(
            "longest_wait_seconds", "The longest that any request still waiting has waited."
        )
        self.healthy = gauge("healthy", "Whether a part works.", "part")
        self.info = gauge(
            "info", "The first model and the policy.", "source", "model", "device", "policy"
        )
        self.model_loaded = gauge("model_loaded", "The replicas that have a model loaded.", "model")
        self.model_failed = gauge(
            "model_failed", "Whether a model could not be opened or loaded.", "model"
        )
        self.replicas = gauge("replicas", "Replicas on a cluster, and upstreams.", "state")
        self.replica_up = gauge("replica_up", "Whether a replica works.", "replica")
        self.replica_running = gauge("replica_running", "Requests in a replica's slots.", "replica")
        self.replica_kv_used = gauge(
            "replica_kv_used_tokens",
            "KV cache tokens that a replica's running requests hold.",
            "replica",
        )
        self.upstream_slots = gauge(
            "upstream_slots", "How many requests an upstream is sent at once.", "model", "replica"
        )
        self.replica_output = counter(
            "replica_output_tokens", "Output tokens that a replica generated.", "model", "replica"
        )
        self.replica_busy = counter(
            "replica_busy_seconds", "A replica's time in steps and copies.", "model", "replica"
        )
        self.latency = histogram("latency")
        self.wait = histogram("wait")
        self.service = histogram("service")
        self.ttft = histogram("first_token")
