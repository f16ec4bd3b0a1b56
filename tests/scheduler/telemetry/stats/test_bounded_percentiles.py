"""Percentiles that are kept in bounded memory stay close to the exact ones."""

import random

import numpy as np
import pytest

from scheduler.telemetry.stats.percentiles import PercentileTable


@pytest.mark.parametrize("seed", range(5))
def test_percentiles_in_bounded_memory_are_within_their_stated_error(seed):
    draw = random.Random(seed)
    bounded = PercentileTable(1, most_rows=64)
    exact = PercentileTable(1)
    values = [draw.lognormvariate(0, 2) if draw.random() > 0.2 else 0.0 for _ in range(3000)]
    for value in values:
        bounded.add([value])
        exact.add([value])
    right = np.percentile(values, [10, 50, 95, 99])
    assert exact.percentiles(0, [10, 50, 95, 99]) == pytest.approx(right)
    assert bounded.percentiles(0, [10, 50, 95, 99]) == pytest.approx(right, rel=0.003)
    spread = bounded.summarize(0)
    assert (spread.mean, spread.max) == pytest.approx((np.mean(values), max(values)))
