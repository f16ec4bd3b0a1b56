"""Gives arrival times: a workload file's own, or seeded Poisson, bursty or on-off arrivals."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import pairwise
from typing import Literal

import numpy as np

from scheduler.core.length_distribution import Floats
from workloads.workload_row import WorkloadRow

ArrivalPattern = Literal["file", "poisson", "bursty", "on-off"]
# The gaps between bursty arrivals have this standard deviation over their mean. Poisson has 1.
_BURSTY_VARIATION = 3.0
# On-off traffic is on for this share of the time.
_ON_SHARE = 0.25
# On-off traffic goes off after this many arrivals on average.
_ARRIVALS_PER_ON_PERIOD = 20


def draw_arrival_times(pattern: ArrivalPattern, count: int, rate_per_s: float, seed: int) -> Floats:
    """Draws arrival times with a mean rate of `rate_per_s`.

    The gaps are exponential for "poisson", and gamma-distributed for "bursty". "on-off" has
    periods of quicker Poisson arrivals, with silences of exponential length between them.
    """
    generator = np.random.default_rng([seed, 1])
    if pattern == "bursty":
        shape = 1 / _BURSTY_VARIATION**2
        return np.cumsum(generator.gamma(shape, 1 / (shape * rate_per_s), count))
    gaps_s = generator.exponential(1 / rate_per_s, count)
    if pattern == "on-off":
        mean_silence_s = _ARRIVALS_PER_ON_PERIOD * (1 - _ON_SHARE) / rate_per_s
        silences_s = generator.exponential(mean_silence_s, count)
        follows_silence = generator.random(count) < 1 / _ARRIVALS_PER_ON_PERIOD
        gaps_s = gaps_s * _ON_SHARE + np.where(follows_silence, silences_s, 0.0)
    return np.cumsum(gaps_s)


def file_arrival_times(rows: Sequence[WorkloadRow]) -> Floats:
    """Returns each request's arrival time, as its workload file gives it.

    A request without a time arrives with the one before it, so a file without times is one burst.
    """
    times = np.zeros(len(rows))
    latest_s = 0.0
    for i, row in enumerate(rows):
        if row.arrival_s is not None:
            latest_s = row.arrival_s
        times[i] = latest_s
    return times


def conversation_ranges(rows: Sequence[WorkloadRow]) -> list[range]:
    """Returns the range of indexes that each multi-turn conversation takes in a workload.

    A lone request is a conversation of one turn.
    """
    starts = [i for i, row in enumerate(rows) if i == 0 or not row.is_follow_up]
    return [range(start, end) for start, end in pairwise([*starts, len(rows)])]


def arrival_span_s(rows: Sequence[WorkloadRow]) -> float:
    """Returns the time from the start of the first conversation to the start of the last."""
    first_turns = [turns[0] for turns in conversation_ranges(rows)]
    return float(np.ptp(file_arrival_times(rows)[first_turns]))
