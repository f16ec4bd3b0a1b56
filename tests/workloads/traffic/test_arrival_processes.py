"""Random arrivals have the rate and the burstiness that their pattern promises."""

import numpy as np
import pytest

from workloads.traffic.arrival_processes import draw_arrival_times


@pytest.mark.parametrize(
    ("pattern", "least", "most"), [("poisson", 0.9, 1.1), ("bursty", 7, 11), ("on-off", 10, 35)]
)
def test_arrival_processes_keep_their_rate_and_differ_in_burstiness(pattern, least, most):
    times = draw_arrival_times(pattern, 40_000, 2.0, seed=3)
    assert 40_000 / times[-1] == pytest.approx(2, rel=0.06)
    gaps = np.diff(times)
    assert least < gaps.var() / gaps.mean() ** 2 < most
    assert (times == draw_arrival_times(pattern, 40_000, 2.0, seed=3)).all()
