"""A distribution of answer lengths, and what it says once part of the answer is out."""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from functools import cached_property, lru_cache

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]

# Five edges to each doubling. Recordings store distributions on these edges, so they are fixed.
EDGES: tuple[int, ...] = (0, *sorted({round(2 ** (k / 5)) for k in range(101)}))
MAX_TOKENS = EDGES[-1]
GRID: Floats = np.array(EDGES, dtype=np.float64)
LOG_GRID: Floats = np.log(np.maximum(GRID, 0.25))
# No length is impossible, so conditioning on any number of tokens is defined.
_FLOOR = 1e-4 / (1 + GRID)
# What is learned from answers that were cut off says little of the far tail, which would decide the
# mean under a cap as large as the context. So past this many tokens, and the 95th percentile, the
# survival falls at least as fast as the prior's.
LONG_ANSWER_TOKENS = 4096
_TAIL_SHARE = 0.05
_TAIL_POWER = 1.8


class LengthDistribution:
    """`survival[i]` is P(length > EDGES[i]), linear in between and cut off at `cap`."""

    def __init__(self, survival: Sequence[float], cap: int = MAX_TOKENS) -> None:
        self.cap = min(cap, EDGES[len(survival) - 1])
        self.survival = tuple(survival[: bisect_left(EDGES, self.cap) + 1])
        self._indexes: dict[int, float] = {}

    @classmethod
    def from_survival(cls, survival: Floats) -> LengthDistribution:
        """From P(length > edge) at every edge, rounded as a recording will store it."""
        falling = np.minimum.accumulate(np.clip(survival, _FLOOR, 1.0))
        tail = (GRID >= LONG_ANSWER_TOKENS) & (falling <= _TAIL_SHARE)
        steepness = GRID[tail] ** _TAIL_POWER
        bounded = np.minimum.accumulate(falling[tail] * steepness) / steepness
        falling[tail] = np.maximum(bounded, _FLOOR[tail])
        return cls([1.0, *(float(f"{p:.4g}") for p in falling[1:])])

    @classmethod
    @lru_cache(1024)
    def with_median(cls, median: float, scale: float = 0.55) -> LengthDistribution:
        """A log-logistic distribution: the heavy-tailed shape used where little is known."""
        return cls.from_survival(1 / (1 + np.exp((LOG_GRID - np.log(median)) / scale)))

    @classmethod
    def exactly(cls, tokens: int) -> LengthDistribution:
        return cls((1.0,) * len(EDGES), max(1, tokens))

    def capped(self, cap: int) -> LengthDistribution:
        return self if cap >= self.cap else interned_distribution(self.survival, cap)

    @cached_property
    def _curve(self) -> tuple[Floats, Floats, Floats]:
        """The edges up to the cap, the survival there, and the area under it so far."""
        edges = GRID[: len(self.survival)].copy()
        alive = np.array(self.survival)
        alive[-1] = np.interp(self.cap, edges, alive)
        edges[-1] = self.cap
        area = np.zeros(len(edges))
        np.cumsum(np.diff(edges) * (alive[1:] + alive[:-1]) / 2, out=area[1:])
        return edges, alive, area

    def _edge(self, generated: int) -> int:
        return min(bisect_right(EDGES, generated), len(self.survival) - 1) - 1

    def _alive(self, generated: int) -> float:
        i = self._edge(generated)
        share = (min(generated, self.cap) - EDGES[i]) / (EDGES[i + 1] - EDGES[i])
        return self.survival[i] + share * (self.survival[i + 1] - self.survival[i])

    def expected_remaining(self, generated: int = 0) -> float:
        """The expected number of tokens still to come."""
        if generated >= self.cap:
            return 1.0
        i = self._edge(generated)
        area = self._curve[2]
        alive = self._alive(generated)
        used = (generated - EDGES[i]) * (self.survival[i] + alive) / 2
        return max(1.0, (area.item(-1) - area.item(i) - used) / alive)

    def quantiles(self, shares: Floats, generated: int = 0) -> Floats:
        """Quantiles of the whole length, given that it is over `generated`."""
        edges, alive, _ = self._curve
        level = (1 - shares) * self._alive(generated)
        tokens = np.where(level <= alive[-1], self.cap, np.interp(-level, -alive, edges))
        return np.maximum(tokens, generated + 1.0)

    def quantile(self, share: float, generated: int = 0) -> float:
        return float(self.quantiles(np.array([share]), generated)[0])

    def interval(self, generated: int = 0) -> tuple[int, int, int]:
        """The 10th, 50th and 90th percentiles."""
        low, median, high = self.quantiles(np.array([0.1, 0.5, 0.9]), generated)
        return round(low), round(median), round(high)

    def gittins_index(self, generated: int = 0, upfront: float = 0.0) -> float:
        """The least expected work per chance of finishing, in tokens, over every stopping point.

        `upfront` is work, such as a prefill, that comes before any chance of finishing.
        """
        i = self._edge(generated)
        index = None if upfront else self._indexes.get(i)
        if index is None:
            _, alive, area = self._curve
            finishing = np.maximum(alive[i] - alive[i + 1 :], 1e-300)
            finishing[-1] = alive[i]
            index = float(((upfront * alive[i] + area[i + 1 :] - area[i]) / finishing).min())
            if not upfront:
                self._indexes[i] = index
        return min(index, upfront + max(1, self.cap - generated))


@lru_cache(4096)
def interned_distribution(survival: tuple[float, ...], cap: int) -> LengthDistribution:
    """Equal distributions are one object, so what is worked out from them is worked out once."""
    return LengthDistribution(survival, cap)


def tokens_to_next_edge(generated: int) -> int:
    """How long a Gittins index holds."""
    return EDGES[min(bisect_right(EDGES, generated), len(EDGES) - 1)] - generated


PRIOR_LENGTHS = LengthDistribution.with_median(250)
