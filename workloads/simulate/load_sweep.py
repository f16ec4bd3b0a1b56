"""Latency against load, and where it turns upward."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from scheduler.telemetry.stats.request_summary import Summary
from workloads.traffic.arrival_processes import ArrivalPattern, arrival_span_s
from workloads.workload_row import WorkloadRow

_BURST_S = 5.0


def scalable_pattern(rows: Sequence[WorkloadRow]) -> ArrivalPattern:
    """The file's own times, stretched or squeezed, keep their bursts.

    Within one short burst the times are only jitter, so that gets Poisson arrivals.
    """
    return "file" if arrival_span_s(rows) > _BURST_S else "poisson"


def find_knee(loads: Sequence[float], summaries: Sequence[Summary]) -> float | None:
    """The load with the most power (Kleinrock): the load that is served, over mean latency.

    None if that is the highest load tried, since the curve has then not turned.
    """
    powers = [
        min(1.0, load * s.completed / s.offered) / s.latency.mean if s.latency.mean else 0.0
        for load, s in zip(loads, summaries, strict=True)
    ]
    best = loads[int(np.argmax(powers))]
    return None if best == max(loads) or not any(powers) else best
