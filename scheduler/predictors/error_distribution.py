"""The shape of the predictor's errors, from answers that ended and answers that were cut off."""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray

from scheduler.core.estimate.length_calibration import kaplan_meier
from scheduler.core.length_distribution import LOG_GRID, Floats, LengthDistribution

# Errors in log length, in units of each prediction's own spread.
ERRORS: Floats = np.linspace(-10, 10, 201)
_WIDE = 1 / (1 + np.exp(ERRORS / 1.5))
_WIDE_SHARE = 0.02
_MIN_SPREAD = 0.15
_MAX_SPREAD = 1.5
LOGISTIC: Floats = 1 / (1 + np.exp(ERRORS / 0.55))


def error_survival(
    errors: Floats, censored: NDArray[np.bool_], prior: Floats, prior_weight: float
) -> Floats:
    return kaplan_meier(ERRORS, errors, censored, prior, prior_weight)


def lengths_of(log_tokens: float, spread: float, survival: Floats) -> LengthDistribution:
    heavy = (1 - _WIDE_SHARE) * survival + _WIDE_SHARE * _WIDE
    return LengthDistribution.from_survival(
        np.interp((LOG_GRID - log_tokens) / spread, ERRORS, heavy, 1, 0)
    )


def spread_of(log_spread: Floats) -> Floats:
    return np.clip(np.exp(log_spread), _MIN_SPREAD, _MAX_SPREAD)
