"""Means and percentiles of many values, in bounded memory."""

from __future__ import annotations

import math
from array import array
from collections.abc import Sequence

import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from scheduler.core.length_distribution import Floats

_STEP, _LEAST, _BINS = 0.005, 1e-6, 5600  # up to two weeks of seconds
_MIDDLES = np.append(0.0, _LEAST * np.exp(_STEP * (np.arange(_BINS - 1) + 0.5)))


class Percentiles(Struct, frozen=True):
    """All None where there is nothing to measure."""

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
    """The percentiles of sorted values, each of which occurs as often as its count says."""
    if not counts.any():
        return []
    ends = counts.cumsum()
    places = np.array(percents) / 100 * (ends[-1] - 1)
    low, high = (values[ends.searchsorted(f(places), "right")] for f in (np.floor, np.ceil))
    return list((low + (high - low) * (places % 1)).tolist())


class PercentileTable:
    """Rows of numbers, with NaN for none.

    Past `most_rows` it keeps only counts in narrow bins. Percentiles are then within 0.3%, and
    sums, means and the largest are still exact.
    """

    def __init__(self, width: int, most_rows: float = math.inf) -> None:
        self._width = width
        self._most = width * most_rows
        self._rows = array("d")
        self._bins: NDArray[np.int32] | None = None
        self._sums: Floats | None = None  # of the binned: count, sum, sum of squares, largest

    def add(self, row: Sequence[float]) -> None:
        self._rows.extend(row)
        if len(self._rows) >= self._most:
            self._bin()

    def _kept(self, column: int) -> Floats:
        values = np.array(self._rows[column :: self._width])
        return np.extract(~np.isnan(values), values)

    def _bin(self) -> None:
        if self._bins is None:
            self._bins = np.zeros((self._width, _BINS), np.int32)
        self._sums = np.array([self._moments(column) for column in range(self._width)])
        for column in range(self._width):
            steps = np.log(np.maximum(self._kept(column), _LEAST / 2) / _LEAST) / _STEP
            np.add.at(self._bins[column], np.clip(steps + 1, 0, _BINS - 1).astype(int), 1)
        del self._rows[:]

    def _moments(self, column: int) -> tuple[float, float, float, float]:
        values = self._kept(column)
        count, total, squares, most = (
            [0.0] * 4 if self._sums is None else self._sums[column].tolist()
        )
        sums = (total + float(values.sum()), squares + float(values @ values))
        return count + len(values), *sums, float(values.max(initial=most))

    def _counted(self, column: int) -> tuple[Floats, Floats]:
        """The values in order, and how many there are of each."""
        if self._bins is None:
            values = np.sort(self._kept(column))
            return values, np.ones(len(values))
        self._bin()
        return np.minimum(_MIDDLES, self._moments(column)[3]), self._bins[column].astype(float)

    def percentiles(self, column: int, percents: Sequence[float]) -> list[float]:
        return weighted_percentiles(*self._counted(column), percents)

    def summarize(self, column: int) -> Percentiles:
        count, total, _, most = self._moments(column)
        if not count:
            return Percentiles()
        p50, p95, p99 = self.percentiles(column, (50, 95, 99))
        return Percentiles(total / count, p50, p95, p99, most)

    def squared_variation(self, column: int) -> float | None:
        """Variance over squared mean: 0 for equal jobs, 1 for exponential ones."""
        count, total, squares, _ = self._moments(column)
        return max(0.0, count * squares / total**2 - 1) if total**2 else None

    def count_above(self, column: int, limit: float) -> int:
        values, counts = self._counted(column)
        return int(counts[values > limit].sum())
