"""The shape of the predictor's errors, from answers that ended and answers that were cut off."""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray

from scheduler.core.lengths import LOG_GRID, Floats, Lengths

# Errors in log length, in units of each prediction's own spread.
ERRORS: Floats = np.linspace(-10, 10, 201)
_SMOOTHING = np.exp(-0.5 * (np.arange(-4, 5) / 1.2) ** 2)
_WIDE = 1 / (1 + np.exp(ERRORS / 1.5))
_WIDE_SHARE = 0.02
_MIN_SPREAD, _MAX_SPREAD = 0.15, 1.5
LOGISTIC: Floats = 1 / (1 + np.exp(ERRORS / 0.55))


def error_survival(
    errors: Floats, censored: NDArray[np.bool_], prior: Floats, prior_weight: float
) -> Floats:
    """Kaplan-Meier over `ERRORS`, with `prior` counted as that many more answers.

    An answer that was cut off counts as running up to its cut, and as nothing after.
    """
    bins = np.clip(np.searchsorted(ERRORS, errors), 1, len(ERRORS) - 1)
    ended = np.bincount(bins[~censored], minlength=len(ERRORS)).astype(np.float64)
    ended[1:] -= prior_weight * np.diff(prior)
    running = np.cumsum(np.bincount(bins, minlength=len(ERRORS))[::-1])[::-1].astype(np.float64)
    running += prior_weight * np.append(1.0, prior[:-1])
    survival = np.cumprod(1 - ended / np.maximum(running, 1e-12))
    smooth = np.convolve(np.pad(survival, 4, "edge"), _SMOOTHING / _SMOOTHING.sum(), "valid")
    return np.asarray(smooth, dtype=np.float64)


def lengths_of(log_tokens: float, spread: float, survival: Floats) -> Lengths:
    heavy = (1 - _WIDE_SHARE) * survival + _WIDE_SHARE * _WIDE
    return Lengths.from_survival(np.interp((LOG_GRID - log_tokens) / spread, ERRORS, heavy, 1, 0))


def spread_of(log_spread: Floats) -> Floats:
    return np.clip(np.exp(log_spread), _MIN_SPREAD, _MAX_SPREAD)
