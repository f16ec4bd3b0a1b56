"""Corrects a predicted log answer length with a Kalman filter, which learns from each answer.

The correction is linear in the prompt's features, plus an offset for each group that the prompt
belongs to, such as its tenant. The filter's state is the weights and the offsets. Their variances
grow a little at each answer, so the filter keeps following traffic that drifts.
"""

from __future__ import annotations

import math
from collections import deque
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from scheduler.core.length_distribution import Floats, LengthDistribution
from scheduler.predictors.error_distribution import fit_errors, length_distribution
from scheduler.predictors.npz_files import Arrays

# Beyond this many groups, the least recently used is forgotten.
_MAX_GROUPS = 4096
# The shape of a prediction is fitted to this many of the latest errors.
_ERROR_WINDOW = 500
# In that fit, the prior shape counts as this many answers.
_PRIOR_ANSWERS = 30.0
# Each answer adds this much variance to the intercept, and to the offsets of its groups.
_INTERCEPT_DRIFT = 2e-5
_GROUP_DRIFT = 2e-4
# The bias is a moving mean of the errors, in which each new error has this weight.
_BIAS_RATE = 0.08
# A bias beyond this many standard deviations means that the traffic has changed.
_BIAS_ALARM = 0.6
# An error beyond this many standard deviations is blamed on the prompt's first group.
_OUTLIER_Z = 2.5
# No answer moves the filter by more than an error of this many standard deviations would.
_MAX_STEP_Z = 3.0
# Beyond this many standard deviations, `erfc` underflows.
_MAX_TAIL_Z = 35.0


@dataclass(frozen=True)
class LearnerInputs:
    """The Kalman filter's inputs for one prompt: a first guess of answer length, and features.

    The filter computes a correction to that guess from the prompt's features and from the groups
    that the prompt belongs to, such as its tenant.
    """

    base: float  # The log length that the learner corrects.
    spread: float  # The expected size of the error, in log length.
    features: Floats  # The first is the constant 1, whose weight is the intercept.
    # The key of each group that the prompt is in, and the prior variance of that group's offset.
    groups: tuple[tuple[int, float], ...]


class _GroupOffset(NamedTuple):
    """How much longer than predicted the answers to one tenant or one recurring prompt run.

    The unit is log length.
    """

    mean: float
    variance: float


class KalmanLearner:
    """Predicts answer lengths by correcting a base guess, and improves with each answer it sees."""

    def __init__(self, prior_variances: Floats, prior_errors: Floats) -> None:
        self._weights = np.zeros(len(prior_variances))
        self._covariance = np.diag(prior_variances)
        self._offsets: dict[int, _GroupOffset] = {}  # The least recently used is first.
        # Each error is in units of its prediction's spread, with whether the answer was cut off.
        self._errors: deque[tuple[float, bool]] = deque(maxlen=_ERROR_WINDOW)
        self._prior_errors = prior_errors
        self._fitted_errors: Floats | None = prior_errors  # None when a new fit is needed.
        self._bias = 0.0

    def log_length(self, inputs: LearnerInputs) -> float:
        """Returns the point estimate of an answer's length, as the log of its tokens."""
        log_tokens = inputs.base + float(self._weights @ inputs.features)
        log_tokens += sum(
            self._offsets[key].mean for key, _ in inputs.groups if key in self._offsets
        )
        return min(12.0, max(0.0, log_tokens))

    def predict(self, inputs: LearnerInputs, extra_spread: float = 0.0) -> LengthDistribution:
        """Returns the distribution of an answer's length. `extra_spread` adds uncertainty to it."""
        if self._fitted_errors is None:
            errors, censored = np.array(self._errors).reshape(-1, 2).T
            self._fitted_errors = fit_errors(
                errors, censored > 0, self._prior_errors, _PRIOR_ANSWERS
            )
        spread = math.hypot(inputs.spread, extra_spread)
        return length_distribution(self.log_length(inputs), spread, self._fitted_errors)

    def learn(self, inputs: LearnerInputs, tokens: int, censored: bool) -> float | None:
        """Updates the filter with an answer's length, and returns the error made, in log length.

        `censored` means that the answer was cut off after `tokens` tokens. If that is short of the
        prediction, the true error is unknown and the result is None.
        """
        error = math.log(max(1, tokens)) - self.log_length(inputs)
        self._covariance[0, 0] += _INTERCEPT_DRIFT
        gain = self._covariance @ inputs.features
        offsets = [
            self._offsets.pop(key, _GroupOffset(0.0, prior_variance))
            for key, prior_variance in inputs.groups
        ]
        offset_variance = sum(offset.variance for offset in offsets)
        variance = float(gain @ inputs.features) + offset_variance + inputs.spread**2
        surprise_z = error / math.sqrt(variance)
        if offsets and abs(surprise_z) > _OUTLIER_Z and not censored:
            # So large an error more likely belongs to this group than to all the traffic.
            offsets[0] = _GroupOffset(offsets[0].mean, offsets[0].variance + error**2)
            variance += error**2

        z = error / math.sqrt(variance)
        information = 1.0
        if censored:
            z, information = _beyond_the_cut(z)
        step = min(_MAX_STEP_Z, max(-_MAX_STEP_Z, z)) / math.sqrt(variance)
        self._weights += gain * step
        self._covariance -= np.outer(gain, gain) * (information / variance)
        for (key, _), offset in zip(inputs.groups, offsets, strict=True):
            self._offsets[key] = _GroupOffset(
                offset.mean + offset.variance * step,
                offset.variance * (1 - offset.variance * information / variance) + _GROUP_DRIFT,
            )
        while len(self._offsets) > _MAX_GROUPS:
            del self._offsets[next(iter(self._offsets))]

        self._errors.append((error / inputs.spread, censored))
        self._fitted_errors = None
        self._track_bias(z if censored else surprise_z)
        return error if error > 0 or not censored else None

    def _track_bias(self, z: float) -> None:
        """Tracks the mean of recent errors, and makes the filter adapt faster if it is far from 0.

        `z` is the latest error, in standard deviations. Many errors of one sign suggest that the
        traffic has changed, so the stored errors are discarded too.
        """
        self._bias += _BIAS_RATE * (min(1.0, max(-1.0, z)) - self._bias)
        if abs(self._bias) > _BIAS_ALARM:
            self._bias = 0.0
            self._covariance[0, 0] += 0.2
            self._errors.clear()

    def to_arrays(self) -> Arrays:
        groups = [(key, *offset) for key, offset in self._offsets.items()]
        return {
            "weights": self._weights,
            "covariance": self._covariance,
            "groups": np.array(groups).reshape(-1, 3),
            "errors": np.array(self._errors, dtype=np.float64).reshape(-1, 2),
        }

    def restore(self, arrays: Arrays) -> None:
        """Loads the filter's state, as `to_arrays` saved it.

        Raises ValueError if the saved weights or covariance differ in shape from this filter's.
        """
        weights = arrays["weights"]
        covariance = arrays["covariance"]
        if weights.shape != self._weights.shape or covariance.shape != self._covariance.shape:
            raise ValueError("its arrays have the wrong shapes")
        self._weights = weights
        self._covariance = covariance
        self._offsets = {
            int(key): _GroupOffset(mean, variance)
            for key, mean, variance in arrays["groups"].tolist()
        }
        self._errors.extend((error, bool(cut)) for error, cut in arrays["errors"].tolist())
        self._fitted_errors = None


def _beyond_the_cut(cut_z: float) -> tuple[float, float]:
    """Returns the error to assume for an answer that was cut off, and how informative that is.

    All that is known is that the error is above `cut_z` standard deviations. The results are the
    mean of a standard normal above that, and the share of its variance that the bound removes.
    """
    z = min(cut_z, _MAX_TAIL_Z)
    mean = math.sqrt(2 / math.pi) * math.exp(-z * z / 2) / math.erfc(z / math.sqrt(2))
    return mean, min(1.0, max(0.0, mean * (mean - z)))
