"""Turns a predicted answer length into a probability distribution, shaped like past errors.

A prediction is a log length and a spread, which is the expected size of its error. An error is the
true log length less the predicted one, divided by the spread. A distribution of errors is stored as
its survival function at the points of `ERROR_GRID`.
"""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray

from scheduler.core.estimate.length_calibration import kaplan_meier
from scheduler.core.length_distribution import LOG_GRID, Floats, LengthDistribution

ERROR_GRID: Floats = np.linspace(-10, 10, 201)
# Errors are assumed to be logistic until some have been seen.
PRIOR_ERRORS: Floats = 1 / (1 + np.exp(ERROR_GRID / 0.55))

# A little of this wider distribution is mixed into each prediction, to allow for surprises.
_HEAVY_TAIL = 1 / (1 + np.exp(ERROR_GRID / 1.5))
_HEAVY_TAIL_SHARE = 0.02
_MIN_SPREAD = 0.15
_MAX_SPREAD = 1.5


def fit_errors(
    errors: Floats, censored: NDArray[np.bool_], prior: Floats, prior_weight: float
) -> Floats:
    """Returns the Kaplan-Meier survival function of past prediction errors, blended with a prior.

    The prior counts as `prior_weight` observations. A `censored` error is that of an answer which
    was cut off, so the true error is at least that.
    """
    return kaplan_meier(ERROR_GRID, errors, censored, prior, prior_weight)


def length_distribution(log_tokens: float, spread: float, errors: Floats) -> LengthDistribution:
    """Returns the distribution of an answer's length, from a prediction and past errors.

    `log_tokens` is the predicted log length, and `spread` is the expected size of its error.
    `errors` is the survival function of past errors, measured in spreads. It is stretched by
    `spread` and centered on `log_tokens`, with a small heavy tail mixed in.
    """
    mixed = (1 - _HEAVY_TAIL_SHARE) * errors + _HEAVY_TAIL_SHARE * _HEAVY_TAIL
    survival = np.interp((LOG_GRID - log_tokens) / spread, ERROR_GRID, mixed, left=1, right=0)
    return LengthDistribution.from_survival(survival)


def spread_from_log(log_spread: Floats) -> Floats:
    """Returns `exp(log_spread)`, clipped to plausible bounds.

    A spread is the length predictor's estimate of how far off its own predicted log length is.
    """
    return np.clip(np.exp(log_spread), _MIN_SPREAD, _MAX_SPREAD)
