"""Measures a run as a queueing system, to compare it with Little's law and the M/G/1 formula."""

from __future__ import annotations

from msgspec import Struct

from scheduler.core.events import RequestRecord, Sample
from scheduler.telemetry.request_log import served_s, waited_s
from scheduler.telemetry.stats.active_time import ActiveTime
from scheduler.telemetry.stats.bottleneck_diagnosis import busy_s
from workloads.analysis.queueing_theory import mg1_wait_s


class QueueingFigures(Struct, frozen=True):
    """A run's arrival rate and utilisation, with what queueing theory predicts from them."""

    span_s: float
    arrivals_per_s: float
    utilisation: float  # The share of the time in which a step was running.
    slot_utilisation: float
    in_system_sampled: float | None  # The mean number of requests waiting or running, as sampled.
    in_system_by_little: float  # The same by Little's law: the arrival rate times the mean latency.
    mg1_wait_s: float | None  # This is None if the load allows no steady state.


class QueueingStats:
    """Measures the arrival rate, utilisation and service times of runs, for queueing formulas.

    Each run counts from its first arrival to its last end, so idle time around it is left out. To
    fit M/G/1, which has one server, a request's size is its service time divided by the batch size.
    """

    def __init__(self) -> None:
        self._active_time = ActiveTime()
        self._last_sample: Sample | None = None
        # These are sums over the admitted requests.
        self._admitted = 0
        self._latency_s = 0.0
        self._size_s = 0.0
        # These are sums over the completed requests, for the mean and variance of their sizes.
        self._completed = 0
        self._completed_size_s = 0.0
        self._completed_size_squares = 0.0
        # These are sums over the samples.
        self._sampled_request_s = 0.0  # The number of requests in the system, times the time.
        self._busy_s = 0.0
        self._busy_s_per_replica = 0.0

    def start_run(self, started_at: float) -> None:
        """Begins the next run, whose clock starts from 0 at the Unix time `started_at`."""
        self._active_time.start_run(started_at)
        self._last_sample = None

    def add_record(self, record: RequestRecord, now: float, batch_size: int) -> None:
        end = record.end
        if end is not None and end.outcome == "rejected":
            return
        self._admitted += 1
        self._active_time.add(record.arrival.first_arrival_s, end.t if end else now)
        service_s = served_s(record, now)
        size_s = service_s / batch_size
        self._latency_s += service_s + waited_s(record, now)
        self._size_s += size_s
        if end is not None and end.outcome == "completed":
            self._completed += 1
            self._completed_size_s += size_s
            self._completed_size_squares += size_s * size_s

    def add_sample(self, sample: Sample) -> None:
        """Adds one periodic reading of the queue length and the engine's busy time.

        Each reading is weighted by the time until the next, since an idle server takes fewer.
        """
        last = self._last_sample
        if last is not None:
            self._sampled_request_s += (last.waiting + last.running) * max(0.0, sample.t - last.t)
        self._last_sample = sample
        if sample.is_busy:
            seconds = busy_s([sample])
            self._busy_s += seconds
            self._busy_s_per_replica += seconds / sample.replicas

    def figures(self) -> QueueingFigures:
        span_s = self._active_time.total_s
        if span_s <= 0:
            return QueueingFigures(0.0, 0.0, 0.0, 0.0, None, 0.0, None)
        arrivals_per_s = self._admitted / span_s
        replicas = self._busy_s / self._busy_s_per_replica if self._busy_s_per_replica else 1.0
        has_samples = self._sampled_request_s or self._last_sample
        return QueueingFigures(
            span_s=span_s,
            arrivals_per_s=arrivals_per_s,
            utilisation=min(1.0, self._busy_s_per_replica / span_s),
            # A lost replica's last sample is missing, which could take this share over 1.
            slot_utilisation=min(1.0, self._size_s / span_s / replicas),
            in_system_sampled=self._sampled_request_s / span_s if has_samples else None,
            in_system_by_little=self._latency_s / span_s,
            mg1_wait_s=self._mg1_wait_s(arrivals_per_s, replicas),
        )

    def _mg1_wait_s(self, arrivals_per_s: float, replicas: float) -> float | None:
        squared_sum = self._completed_size_s * self._completed_size_s
        if not squared_sum:
            return None
        variation = self._completed * self._completed_size_squares / squared_sum - 1
        mean_size_s = self._completed_size_s / self._completed
        return mg1_wait_s(arrivals_per_s, mean_size_s / replicas, variation)
