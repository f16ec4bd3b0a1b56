"""One way of predicting log length that learns from each answer: a Kalman filter on its errors."""

from __future__ import annotations

import math
from collections import deque
from dataclasses import dataclass

import numpy as np

from scheduler.core.length_distribution import Floats, LengthDistribution
from scheduler.predictors.error_distribution import error_survival, lengths_of
from scheduler.predictors.npz_files import Arrays

_GROUPS = 4096
_WINDOW = 500
_PRIOR_ANSWERS = 30.0
_LEVEL_DRIFT = 2e-5
_GROUP_DRIFT = 2e-4
_SHIFT_MEMORY = 0.08
_SHIFT_ALARM = 0.6
_OUTLIER = 2.5
_FURTHEST_TAIL = 35.0  # Beyond so many standard deviations, `erfc` underflows.


@dataclass(frozen=True)
class ExpertInputs:
    """The first feature is the constant 1. A group is a tenant or a template."""

    base: float
    spread: float
    features: Floats
    groups: tuple[tuple[int, float], ...]  # each one's key, and how much such groups vary


class KalmanExpert:
    def __init__(self, prior_variances: Floats, prior_errors: Floats) -> None:
        self._weights = np.zeros(len(prior_variances))
        self._covariance = np.diag(prior_variances)
        self._groups: dict[int, tuple[float, float]] = {}  # effect and its variance
        self._errors: deque[tuple[float, bool]] = deque(maxlen=_WINDOW)
        self._prior_errors = prior_errors
        self._survival: Floats | None = prior_errors
        self._shift = 0.0

    def center(self, inputs: ExpertInputs) -> tuple[float, float]:
        """The log length and its spread."""
        log_tokens = inputs.base + float(self._weights @ inputs.features)
        log_tokens += sum(self._groups[key][0] for key, _ in inputs.groups if key in self._groups)
        return min(12.0, max(0.0, log_tokens)), inputs.spread

    def predict(self, inputs: ExpertInputs, doubt: float = 0.0) -> LengthDistribution:
        """`doubt` widens it by a further spread, in log length."""
        if self._survival is None:
            errors, censored = np.array(self._errors).reshape(-1, 2).T
            self._survival = error_survival(
                errors, censored > 0, self._prior_errors, _PRIOR_ANSWERS
            )
        log_tokens, spread = self.center(inputs)
        return lengths_of(log_tokens, math.hypot(spread, doubt), self._survival)

    def learn(self, inputs: ExpertInputs, tokens: int, censored: bool) -> float | None:
        """Returns the error made, in log length, unless the cut hides it."""
        center, spread = self.center(inputs)
        error = math.log(max(1, tokens)) - center
        self._covariance[0, 0] += _LEVEL_DRIFT
        gain = self._covariance @ inputs.features
        groups = [(key, *self._groups.pop(key, (0.0, prior))) for key, prior in inputs.groups]
        total = float(gain @ inputs.features) + sum(g[2] for g in groups) + spread**2
        surprise = error / math.sqrt(total)
        if groups and abs(surprise) > _OUTLIER and not censored:
            # So large an error is more likely this group's own than everybody's.
            key, effect, variance = groups[0]
            groups[0] = (key, effect, variance + error**2)
            total += error**2
        z = error / math.sqrt(total)
        certainty = 1.0
        if censored:
            # All that is known is that it was longer: take the mean and variance of that tail.
            z = min(z, _FURTHEST_TAIL)
            mean = math.sqrt(2 / math.pi) * math.exp(-z * z / 2) / math.erfc(z / math.sqrt(2))
            z, certainty = mean, min(1.0, max(0.0, mean * (mean - z)))
        step = min(3.0, max(-3.0, z)) / math.sqrt(total)
        self._weights += gain * step
        self._covariance -= np.outer(gain, gain) * (certainty / total)
        for key, effect, variance in groups:
            left = variance * (1 - variance * certainty / total) + _GROUP_DRIFT
            self._groups[key] = (effect + variance * step, left)
        while len(self._groups) > _GROUPS:
            del self._groups[next(iter(self._groups))]
        self._errors.append((error / spread, censored))
        self._survival = None
        self._watch_for_shift(z if censored else surprise)
        return error if error > 0 or not censored else None

    def _watch_for_shift(self, z: float) -> None:
        """A run of errors on one side means that the traffic changed: be quick to follow."""
        self._shift += _SHIFT_MEMORY * (min(1.0, max(-1.0, z)) - self._shift)
        if abs(self._shift) > _SHIFT_ALARM:
            self._shift = 0.0
            self._covariance[0, 0] += 0.2
            self._errors.clear()

    def state(self) -> Arrays:
        return {
            "weights": self._weights,
            "covariance": self._covariance,
            "groups": np.array([(key, *g) for key, g in self._groups.items()]).reshape(-1, 3),
            "errors": np.array(self._errors, dtype=np.float64).reshape(-1, 2),
        }

    def restore(self, state: Arrays) -> None:
        if (state["weights"].shape, state["covariance"].shape) != (
            self._weights.shape,
            self._covariance.shape,
        ):
            raise ValueError("its arrays have the wrong shapes")
        self._weights = state["weights"]
        self._covariance = state["covariance"]
        self._groups = {int(key): (a, b) for key, a, b in state["groups"].tolist()}
        self._errors.extend((error, bool(cut)) for error, cut in state["errors"].tolist())
        self._survival = None
