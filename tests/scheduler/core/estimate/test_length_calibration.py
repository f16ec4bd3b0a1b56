"""Predictions that are too sure are widened, from the answers that have ended."""

import numpy as np
import pytest

from scheduler.core.estimate.length_calibration import LengthCalibration
from scheduler.core.events import Ended
from scheduler.core.length_distribution import LengthDistribution


def interval_coverage(by, cap=1 << 20):
    """Returns how often the 80% interval held, early and late, for an overconfident predictor.

    The predictor's medians are also only half of the true ones.
    """
    rng = np.random.default_rng(0)
    calibration = LengthCalibration()
    in_interval = []
    for id in range(900):
        median = float(np.exp(rng.normal(4.5, 0.5)))
        tokens = 1 + int(2 * median * np.exp(rng.normal(0, 0.8)))
        predicted = LengthDistribution.with_median(median, 0.1)
        low, _, high = calibration.correct(id, predicted, by).interval()
        in_interval.append(low <= tokens <= high)
        reason = "stop" if tokens < cap else "length"
        ended = Ended(
            t=0, id=id, outcome="completed", reason=reason, output_tokens=min(tokens, cap)
        )
        calibration.record_answer(id, ended)
    return np.mean(in_interval[20:100]), np.mean(in_interval[100:])


def test_the_interval_comes_to_hold_within_dozens_of_answers():
    assert interval_coverage("distilbert") == pytest.approx((0.8, 0.8), abs=0.1)


def test_an_answer_that_was_cut_off_is_not_taken_for_a_short_one():
    assert interval_coverage("distilbert", cap=300)[1] > 0.72


def test_a_declared_length_is_left_alone():
    assert max(interval_coverage("declared")) < 0.3
