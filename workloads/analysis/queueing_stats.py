"""How requests flowed through a server, to set against Little's law and M/G/1."""

from __future__ import annotations

import math

from msgspec import Struct

from scheduler.core.events import RequestRecord, Sample
from scheduler.telemetry.request_log import served_s, waited_s
from scheduler.telemetry.stats.bottleneck_diagnosis import busy_s
from workloads.analysis.queueing_theory import mg1_wait_s


class QueueingFigures(Struct, frozen=True):
    span_s: float
    arrivals_per_s: float
    utilisation: float  # the share of the time in which a step ran
    slot_utilisation: float
    in_system_sampled: float | None  # Little's L, from the gauges
    in_system_by_little: float  # the arrival rate times the mean time in the system
    mg1_wait_s: float | None


class QueueingStats:
    """A run counts from its first arrival to its last end."""

    def __init__(self) -> None:
        self._admitted = self._completed = 0
        self._earlier_s = self._busy_s = self._sampled = self._in_system_s = self._slot_s = 0.0
        self._sizes_s = self._squares = 0.0
        self._first_s = math.inf
        self._last_s = -math.inf
        self._sample: Sample | None = None
        self._shared_busy_s = 0.0  # over the replicas that there were

    @property
    def _span_s(self) -> float:
        return self._earlier_s + max(0.0, self._last_s - self._first_s)

    def next_run(self) -> None:
        self._earlier_s = self._span_s
        self._sample = None
        self._first_s = math.inf
        self._last_s = -math.inf

    def add_record(self, record: RequestRecord, now: float, slots: int) -> None:
        if (end := record.end) is not None and end.outcome == "rejected":
            return
        self._admitted += 1
        self._first_s = min(self._first_s, record.arrival.t)
        self._last_s = max(self._last_s, end.t if end else now)
        size_s = (served := served_s(record, now)) / slots
        self._in_system_s += served + waited_s(record, now)
        self._slot_s += size_s
        if end is not None and end.outcome == "completed":
            self._completed += 1
            self._sizes_s += size_s
            self._squares += size_s * size_s

    def add_sample(self, sample: Sample) -> None:
        """An idle run is sampled less often, so each sample counts for the time until the next."""
        if (last := self._sample) is not None:
            self._sampled += (last.waiting + last.running) * max(0.0, sample.t - last.t)
        self._sample = sample
        if sample.steps:
            self._busy_s += (seconds := busy_s([sample]))
            self._shared_busy_s += seconds / sample.replicas

    def figures(self) -> QueueingFigures:
        if (span_s := self._span_s) <= 0:
            return QueueingFigures(0.0, 0.0, 0.0, 0.0, None, 0.0, None)
        rate = self._admitted / span_s
        wait_s = None
        replicas = self._busy_s / self._shared_busy_s if self._shared_busy_s else 1.0
        if square := self._sizes_s * self._sizes_s:
            variation = self._completed * self._squares / square - 1
            wait_s = mg1_wait_s(rate, self._sizes_s / self._completed / replicas, variation)
        return QueueingFigures(
            span_s,
            rate,
            min(1.0, self._shared_busy_s / span_s),
            # A lost replica takes its last sample along, so this could pass 1.
            min(1.0, self._slot_s / span_s / replicas),
            self._sampled / span_s if self._sampled or self._sample else None,
            self._in_system_s / span_s,
            wait_s,
        )
