"""Predictions that are too sure are widened, from the answers that have ended."""

import numpy as np
import pytest

from scheduler.core.estimate.length_calibration import LengthCalibration
from scheduler.core.events import Ended
from scheduler.core.length_distribution import LengthDistribution


def held(by, cap=1 << 20):
    """How often the 80% interval held, early and late, for a predictor that is biased and smug."""
    draw = np.random.default_rng(0)
    calibration = LengthCalibration()
    hits = []
    for id in range(900):
        median = float(np.exp(draw.normal(4.5, 0.5)))
        tokens = 1 + int(2 * median * np.exp(draw.normal(0, 0.8)))
        low, _, high = calibration.correct(
            id, LengthDistribution.with_median(median, 0.1), by
        ).interval()
        hits.append(low <= tokens <= high)
        reason = "stop" if tokens < cap else "length"
        ended = Ended(
            t=0, id=id, outcome="completed", reason=reason, output_tokens=min(tokens, cap)
        )
        calibration.record_answer(id, ended)
    return np.mean(hits[20:100]), np.mean(hits[100:])


def test_the_interval_comes_to_hold_within_dozens_of_answers():
    assert held("distilbert") == pytest.approx((0.8, 0.8), abs=0.1)


def test_an_answer_that_was_cut_off_is_not_taken_for_a_short_one():
    assert held("distilbert", cap=300)[1] > 0.72


def test_what_is_known_is_left_alone():
    assert max(held("declared")) < 0.3
