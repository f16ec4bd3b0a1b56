"""Computes the means and percentiles of any number of values in bounded memory."""

from __future__ import annotations

import math
from array import array
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from scheduler.core.length_distribution import Floats

# The histogram's bins are evenly spaced in the logarithm, each 0.5% above the one before. For
# seconds they reach from a microsecond to over two weeks. The first bin takes all smaller values.
_LOG_BIN_WIDTH = 0.005
_MIN_VALUE = 1e-6
_BIN_COUNT = 5600
_BIN_CENTERS = np.append(
    0.0, _MIN_VALUE * np.exp(_LOG_BIN_WIDTH * (np.arange(_BIN_COUNT - 1) + 0.5))
)


class Percentiles(Struct, frozen=True):
    """The mean, percentiles and maximum of some values. All are None if there are no values."""

    mean: float | None = None
    p50: float | None = None
    p95: float | None = None
    p99: float | None = None
    max: float | None = None

    @classmethod
    def from_values(cls, values: Sequence[float]) -> Percentiles:
        if not values:
            return cls()
        return cls(float(np.mean(values)), *np.percentile(values, [50, 95, 99, 100]).tolist())


def weighted_percentiles(values: Floats, counts: Floats, percents: Sequence[float]) -> list[float]:
    """Returns percentiles of sorted values, where `values[i]` occurs `counts[i]` times."""
    if not counts.any():
        return []
    cumulative = counts.cumsum()
    ranks = np.array(percents) / 100 * (cumulative[-1] - 1)
    below = values[cumulative.searchsorted(np.floor(ranks), "right")]
    above = values[cumulative.searchsorted(np.ceil(ranks), "right")]
    return list((below + (above - below) * (ranks % 1)).tolist())


class _Moments(NamedTuple):
    """The maximum of some values, and the running sums that give their mean and variance."""

    size: int = 0
    total: float = 0.0
    total_of_squares: float = 0.0
    maximum: float = 0.0


class PercentileTable:
    """Collects rows of numbers, and gives statistics for each column. NaN is a missing value.

    Up to `most_rows` rows are kept exactly. Beyond that the values are counted in a histogram, so
    percentiles are accurate to 0.3%, while the mean, the variance and the maximum stay exact.
    """

    def __init__(self, columns: int, most_rows: float = math.inf) -> None:
        self._columns = columns
        self._max_values = columns * most_rows
        self._values = array("d")  # The rows that are not in the histograms yet, end to end.
        self._histograms: NDArray[np.int32] | None = None
        self._binned_moments = [_Moments() for _ in range(columns)]

    def add(self, row: Sequence[float]) -> None:
        self._values.extend(row)
        if len(self._values) >= self._max_values:
            self._move_to_histograms()

    def percentiles(self, column: int, percents: Sequence[float]) -> list[float]:
        """Returns the given percentiles of a column, or an empty list if it has no values."""
        return weighted_percentiles(*self._values_and_counts(column), percents)

    def summarize(self, column: int) -> Percentiles:
        moments = self._moments(column)
        if not moments.size:
            return Percentiles()
        p50, p95, p99 = self.percentiles(column, (50, 95, 99))
        return Percentiles(moments.total / moments.size, p50, p95, p99, moments.maximum)

    def squared_coefficient_of_variation(self, column: int) -> float | None:
        """Returns a column's variance over its squared mean: 0 if constant, 1 if exponential."""
        size, total, total_of_squares, _ = self._moments(column)
        return max(0.0, size * total_of_squares / total**2 - 1) if total**2 else None

    def count_above(self, column: int, limit: float) -> int:
        values, counts = self._values_and_counts(column)
        return int(counts[values > limit].sum())

    def _exact_values(self, column: int) -> Floats:
        values = np.array(self._values[column :: self._columns])
        return np.extract(~np.isnan(values), values)

    def _moments(self, column: int) -> _Moments:
        values = self._exact_values(column)
        binned = self._binned_moments[column]
        return _Moments(
            binned.size + len(values),
            binned.total + float(values.sum()),
            binned.total_of_squares + float(values @ values),
            float(values.max(initial=binned.maximum)),
        )

    def _move_to_histograms(self) -> None:
        if self._histograms is None:
            self._histograms = np.zeros((self._columns, _BIN_COUNT), np.int32)
        self._binned_moments = [self._moments(column) for column in range(self._columns)]
        for column in range(self._columns):
            values = np.maximum(self._exact_values(column), _MIN_VALUE / 2)
            bins = np.log(values / _MIN_VALUE) / _LOG_BIN_WIDTH + 1
            np.add.at(self._histograms[column], np.clip(bins, 0, _BIN_COUNT - 1).astype(int), 1)
        del self._values[:]

    def _values_and_counts(self, column: int) -> tuple[Floats, Floats]:
        """Returns a column's values in ascending order, and how often each of them occurs."""
        if self._histograms is None:
            values = np.sort(self._exact_values(column))
            return values, np.ones(len(values))
        self._move_to_histograms()
        centers = np.minimum(_BIN_CENTERS, self._moments(column).maximum)
        return centers, self._histograms[column].astype(float)
