"""How good a set of predictions turned out."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from msgspec import Struct

_FAR_UNDER = 2.0
_PAIRWISE = 400


class ScoredPrediction(NamedTuple):
    low: float
    median: float
    high: float
    actual: int
    censored: bool


class AccuracyMetrics(Struct, frozen=True, kw_only=True):
    kendall_tau: float | None
    mae: float | None
    coverage_80: float | None
    underestimated: float | None  # the share of answers over twice their prediction
    underestimate_tokens: float | None  # by how much, on average
    answers: int
    censored: int


def kendall_tau(a: Sequence[float], b: Sequence[float]) -> float | None:
    """Kendall's tau-b."""
    if len(set(a)) < 2 or len(set(b)) < 2:
        return None
    if len(a) > _PAIRWISE:
        from scipy.stats import kendalltau

        return float(kendalltau(a, b).statistic)
    # scipy takes most of a second to import, which a key press cannot wait for.
    x, y = (np.sign(np.subtract.outer(values, values)) for values in (a, b))
    return float((x * y).sum() / np.sqrt(np.abs(x).sum() * np.abs(y).sum()))


def with_known_coverage(points: Sequence[ScoredPrediction]) -> list[ScoredPrediction]:
    """An answer cut off above its interval is outside it. Cut lower, it could be either."""
    return [point for point in points if not point.censored or point.actual > point.high]


def measure_accuracy(points: Sequence[ScoredPrediction]) -> AccuracyMetrics:
    """An answer that was cut off counts only where the cut still tells something."""
    known = with_known_coverage(points)
    ranked = [p for p in points if not p.censored or p.actual >= p.median]
    errors = [abs(p.actual - p.median) for p in points if not p.censored]
    under = [p.actual - p.median for p in known if p.actual > _FAR_UNDER * p.median]
    return AccuracyMetrics(
        kendall_tau=kendall_tau([p.median for p in ranked], [p.actual for p in ranked]),
        mae=float(np.mean(errors)) if errors else None,
        coverage_80=sum(p.low <= p.actual <= p.high for p in known) / len(known) if known else None,
        underestimated=len(under) / len(known) if known else None,
        underestimate_tokens=float(np.mean(under)) if under else None,
        answers=len(points),
        censored=sum(p.censored for p in points),
    )
