"""Helpers for simulating a workload at several loads, and finding the latency curve's knee."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from scheduler.telemetry.stats.request_summary import Summary
from workloads.traffic.arrival_processes import ArrivalPattern, arrival_span_s
from workloads.workload_row import WorkloadRow

# Requests that all arrive within this time are a single burst.
_SINGLE_BURST_S = 5.0


def scalable_pattern(rows: Sequence[WorkloadRow]) -> ArrivalPattern:
    """Chooses the arrival times for a sweep over request rates: the workload file's, or Poisson.

    The file's times are preferred, since scaling them to each rate keeps their bursts. If all its
    requests arrive in one short burst, their times are only noise, so Poisson arrivals are used.
    """
    return "file" if arrival_span_s(rows) > _SINGLE_BURST_S else "poisson"


def find_knee(loads: Sequence[float], summaries: Sequence[Summary]) -> float | None:
    """Returns the load at which latency takes off: the knee of the curve of latency against load.

    That is where Kleinrock's "power", the load served divided by the mean latency, is greatest. The
    result is None if that is the highest load tried, since the curve has then not turned yet.
    """
    powers = list(map(_power, loads, summaries))
    best = loads[int(np.argmax(powers))]
    if best == max(loads) or not any(powers):
        return None
    return best


def _power(load: float, summary: Summary) -> float:
    if not summary.latency.mean:
        return 0.0
    served_load = min(1.0, load * summary.completed / summary.offered)
    return served_load / summary.latency.mean
