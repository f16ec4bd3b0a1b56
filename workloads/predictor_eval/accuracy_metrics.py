"""Measures how well predicted answer lengths matched the true ones.

An answer that was cut off is censored: its true length is at least the length that was seen. Each
measure uses such an answer only if that lower bound settles the matter.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from msgspec import Struct

# An answer counts as underestimated if it is over this many times its predicted median.
_UNDERESTIMATE_FACTOR = 2.0
# Up to this many values, Kendall's tau compares all pairs in numpy. The console needs it at a key
# press, and scipy takes most of a second to import.
_MAX_PAIRWISE = 400


class ScoredPrediction(NamedTuple):
    """A predicted output length in tokens with its 80% interval, beside the actual length."""

    low: float
    median: float
    high: float
    actual: int
    censored: bool


class AccuracyMetrics(Struct, frozen=True, kw_only=True):
    """How well output lengths were predicted. The fields are keys of `evaluate --json`."""

    kendall_tau: float | None  # 1 ranks the answers perfectly, and 0 no better than chance.
    mae: float | None  # The mean absolute error of the median, in tokens.
    coverage_80: float | None  # The share of answers within their 80% interval.
    underestimated: float | None  # The share of answers over twice their predicted median.
    underestimate_tokens: float | None  # The mean error of those answers.
    answers: int
    censored: int


def measure_accuracy(points: Sequence[ScoredPrediction]) -> AccuracyMetrics:
    known = with_known_coverage(points)
    covered = [p for p in known if p.low <= p.actual <= p.high]
    excesses = [p.actual - p.median for p in known if p.actual > _UNDERESTIMATE_FACTOR * p.median]
    rankable = [p for p in points if not p.censored or p.actual >= p.median]
    errors = [abs(p.actual - p.median) for p in points if not p.censored]
    return AccuracyMetrics(
        kendall_tau=kendall_tau([p.median for p in rankable], [p.actual for p in rankable]),
        mae=float(np.mean(errors)) if errors else None,
        coverage_80=len(covered) / len(known) if known else None,
        underestimated=len(excesses) / len(known) if known else None,
        underestimate_tokens=float(np.mean(excesses)) if excesses else None,
        answers=len(points),
        censored=sum(p.censored for p in points),
    )


def with_known_coverage(points: Sequence[ScoredPrediction]) -> list[ScoredPrediction]:
    """Keeps the answers that are known to be inside or outside their predicted interval.

    An answer that was cut off above its interval is outside. One cut off lower could be either.
    """
    return [point for point in points if not point.censored or point.actual > point.high]


def kendall_tau(a: Sequence[float], b: Sequence[float]) -> float | None:
    """Returns the rank correlation tau-b of two sequences, or None if either is constant."""
    if len(set(a)) < 2 or len(set(b)) < 2:
        return None
    if len(a) > _MAX_PAIRWISE:
        from scipy.stats import kendalltau

        return float(kendalltau(a, b).statistic)
    a_order = np.sign(np.subtract.outer(a, a))
    b_order = np.sign(np.subtract.outer(b, b))
    return float((a_order * b_order).sum() / np.sqrt(np.abs(a_order).sum() * np.abs(b_order).sum()))
