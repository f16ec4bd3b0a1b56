"""Seeded arrival processes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Literal

import numpy as np

from scheduler.core.length_distribution import Floats
from workloads.workload_row import WorkloadRow

ArrivalPattern = Literal["file", "poisson", "bursty", "on-off"]
_BURSTY_VARIATION = 3.0  # the gaps' standard deviation over their mean
_ON_SHARE = 0.25
_ARRIVALS_A_SPELL = 20


def draw_arrival_times(pattern: ArrivalPattern, count: int, rate_per_s: float, seed: int) -> Floats:
    generator = np.random.default_rng([seed, 1])
    if pattern == "bursty":
        shape = 1 / _BURSTY_VARIATION**2
        return np.cumsum(generator.gamma(shape, 1 / (shape * rate_per_s), count))
    gaps = generator.exponential(1 / rate_per_s, count)
    if pattern == "on-off":
        pauses = generator.exponential(_ARRIVALS_A_SPELL * (1 - _ON_SHARE) / rate_per_s, count)
        gaps = gaps * _ON_SHARE + pauses * (generator.random(count) < 1 / _ARRIVALS_A_SPELL)
    return np.cumsum(gaps)


def file_arrival_times(rows: Sequence[WorkloadRow]) -> Floats:
    """A row without a time arrives with the one before it, so a file without times is a burst."""
    times = np.zeros(len(rows))
    for i, row in enumerate(rows):
        times[i] = times[i - 1] if row.arrival_s is None else row.arrival_s
    return times


def arrival_span_s(rows: Sequence[WorkloadRow]) -> float:
    """From the first conversation's start to the last one's. Later turns wait for answers."""
    return float(np.ptp(file_arrival_times(rows)[[chat[0] for chat in conversation_ranges(rows)]]))


def draw_think_times(count: int, mean_s: float, seed: int) -> Floats:
    return np.random.default_rng([seed, 2]).exponential(mean_s, count)


def conversation_ranges(rows: Sequence[WorkloadRow]) -> list[range]:
    """The positions of each chat's turns. A lone request is a chat of one."""
    firsts = [i for i, row in enumerate(rows) if not i or not row.is_follow_up]
    return [range(a, b) for a, b in zip(firsts, [*firsts[1:], len(rows)], strict=True)]
