"""Corrects how sure the predictions are, by the answers that have ended.

A prediction that is too sure gives a long answer a head start that it keeps too long, and the
tail pays. So only its median is believed, and the spread around that is the one seen here. What
is kept is pairs of lengths, and nothing of a prompt.
"""

from __future__ import annotations

import math
from collections import defaultdict, deque

import numpy as np
from numpy.typing import NDArray

from scheduler.core.events import Ended
from scheduler.core.length_distribution import GRID, LOG_GRID, Floats, LengthDistribution

# These say what is known, stand in until a prediction comes, or are made of this traffic already.
_TAKEN_AS_GIVEN = ("prior", "declared", "looping", "oracle", "simulated", "template")
_WINDOW = 1000
_PRIOR_ANSWERS = 8.0
_LOGS: Floats = np.linspace(-8, 8, 161)
_LOGISTIC: Floats = 1 / (1 + np.exp(_LOGS / 0.55))
_UNIFORM = 0.02  # the chance that the answer has any length, up to the longest seen
_SMOOTHING = np.exp(-0.5 * (np.arange(-4, 5) / 1.2) ** 2)


class _Errors:
    """Of one way of predicting."""

    def __init__(self) -> None:
        self._answers: deque[tuple[float, float, bool]] = deque(maxlen=_WINDOW)
        self._seen = self._fitted_at = 0
        self._shift = 0.0
        self._around = _LOGISTIC
        self._uniform = np.zeros(len(GRID))

    def add(self, log_median: float, tokens: int, censored: bool) -> None:
        self._answers.append((log_median, math.log(tokens), censored))
        self._seen += 1

    def correct(self, lengths: LengthDistribution, log_median: float) -> LengthDistribution:
        if self._seen - self._fitted_at > min(64, self._fitted_at // 8):
            self._fit()
        if not self._fitted_at:
            return lengths
        around = np.interp(LOG_GRID - log_median - self._shift, _LOGS, self._around, 1, 0)
        seen = (1 - _UNIFORM) * around + _UNIFORM * self._uniform
        trust = self._fitted_at / (self._fitted_at + _PRIOR_ANSWERS)
        return LengthDistribution.from_survival(
            trust * seen + (1 - trust) * np.array(lengths.survival)
        )

    def _fit(self) -> None:
        medians, logs, cut = np.array(self._answers).T
        self._shift = float((logs - medians).mean())
        errors = logs - medians - self._shift
        self._around = kaplan_meier(_LOGS, errors, cut > 0, _LOGISTIC, _PRIOR_ANSWERS)
        self._uniform = np.clip(1 - GRID / np.exp(logs.max()), 0, 1)
        self._fitted_at = self._seen


class LengthCalibration:
    def __init__(self) -> None:
        self._errors: defaultdict[tuple[str, str], _Errors] = defaultdict(_Errors)
        self._predicted: dict[int, tuple[_Errors, float]] = {}  # of those in flight

    def correct(
        self, id: int, lengths: LengthDistribution, by: str, model: str = ""
    ) -> LengthDistribution:
        if by in _TAKEN_AS_GIVEN or len(lengths.survival) < len(GRID):
            return lengths
        errors, log_median = self._predicted[id] = (
            self._errors[model, by],
            math.log(lengths.quantile(0.5)),
        )
        return errors.correct(lengths, log_median)

    def record_answer(self, id: int, ended: Ended) -> None:
        if (predicted := self._predicted.pop(id, None)) and ended.output_tokens:
            predicted[0].add(predicted[1], ended.output_tokens, ended.reason != "stop")


def kaplan_meier(
    grid: Floats, values: Floats, censored: NDArray[np.bool_], prior: Floats, prior_weight: float
) -> Floats:
    """Their survival over `grid`, smoothed, with `prior` counted as that many more answers.

    An answer that was cut off counts as running up to its cut, and as nothing after.
    """
    bins = np.clip(np.searchsorted(grid, values), 1, len(grid) - 1)
    ended = np.bincount(bins[~censored], minlength=len(grid)).astype(np.float64)
    ended[1:] -= prior_weight * np.diff(prior)
    running = np.cumsum(np.bincount(bins, minlength=len(grid))[::-1])[::-1].astype(np.float64)
    running += prior_weight * np.append(1.0, prior[:-1])
    survival = np.cumprod(1 - ended / np.maximum(running, 1e-12))
    smooth = np.convolve(np.pad(survival, 4, "edge"), _SMOOTHING / _SMOOTHING.sum(), "valid")
    return np.asarray(smooth, dtype=np.float64)
