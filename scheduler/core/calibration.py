"""Corrects how sure the predictions are, by how the answers that have ended fell among them.

A prediction that is too sure gives a long answer a head start that it keeps too long, and the
tail pays. Only where each length fell in its own prediction is kept, and nothing of a prompt.
"""

from __future__ import annotations

from collections import deque

import numpy as np
from numpy.typing import NDArray

from scheduler.core.events import Ended
from scheduler.core.lengths import GRID, Floats, Lengths

# These say what is known, or stand in until a prediction comes.
_TAKEN_AS_GIVEN = ("prior", "declared", "looping", "oracle", "simulated")
_WINDOW, _PRIOR_ANSWERS = 1000, 8.0
_PLACES: Floats = np.linspace(-12, 12, 121)  # log odds that an answer is shorter than a length
_CALIBRATED: Floats = 1 / (1 + np.exp(_PLACES))
_SMOOTHING = np.exp(-0.5 * (np.arange(-4, 5) / 1.2) ** 2)


def _places(survival: Floats) -> Floats:
    longer = np.clip(survival, 1e-9, 1 - 1e-9)
    return np.asarray(np.log((1 - longer) / longer))


class Calibration:
    def __init__(self) -> None:
        self._predicted: dict[int, Lengths] = {}  # as they came, of those in flight
        self._answers: deque[tuple[float, bool]] = deque(maxlen=_WINDOW)  # a place; if cut off
        self._seen = self._fitted_at = 0
        self._survival = _CALIBRATED
        self._corrected: dict[Lengths, Lengths] = {}

    def correct(self, id: int, lengths: Lengths, by: str) -> Lengths:
        if by in _TAKEN_AS_GIVEN:
            return lengths
        self._predicted[id] = lengths
        if self._seen - self._fitted_at > min(64, self._fitted_at // 8):
            self._fit()
        if not self._fitted_at or len(lengths.survival) < len(GRID):
            return lengths
        survival = np.interp(_places(np.array(lengths.survival)), _PLACES, self._survival)
        return Lengths.from_survival(survival)

    def settle(self, id: int, ended: Ended) -> None:
        lengths = self._predicted.pop(id, None)
        if lengths is not None and ended.output_tokens:
            edges = GRID[: len(lengths.survival)]
            place = np.interp(ended.output_tokens, edges, _places(np.array(lengths.survival)))
            self._answers.append((float(place), ended.reason != "stop"))
            self._seen += 1

    def _fit(self) -> None:
        places, cut = np.array(self._answers).T
        self._survival = kaplan_meier(_PLACES, places, cut > 0, _CALIBRATED, _PRIOR_ANSWERS)
        self._fitted_at = self._seen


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
