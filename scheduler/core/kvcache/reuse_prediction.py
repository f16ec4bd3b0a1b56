"""Learns how soon a conversation comes back, by how its turn ended (after Continuum).

A prefix that stays takes room until it is wanted. So its worth is the chance of a return for each
second of room that it takes, over the best time to hold it: a Gittins index, upside down.
"""

from __future__ import annotations

import math
from bisect import bisect_right
from collections import deque
from dataclasses import dataclass

import numpy as np
from msgspec import Struct

from scheduler.core.length_distribution import Floats

_EDGES: Floats = np.array([0.0, *(2 ** (k / 2) for k in range(-2, 27))])  # to over two hours
_AGES: list[float] = _EDGES[:-1].tolist()
_TURNS = 4000
_PRIOR_TURNS = 12.0
_QUICK_S = 15.0
FIRST_TURN, QUICK, SLOW = 0, 1, 2  # a turn's pace: what the gap before it was like
KINDS = 6


def pace_of(gap_s: float) -> int:
    return QUICK if gap_s < _QUICK_S else SLOW


def turn_kind(pace: int, called: bool) -> int:
    return 2 * pace + called


def _prior(median_s: float, returning: float) -> Floats:
    """The share that has not come back by each edge."""
    return 1 - returning + returning / (1 + (_EDGES / median_s) ** 1.2)


# The medians are those of Claude Code's traces in callanjfox/kv-cache-tester.
_PRIORS = [_prior(9.0, 0.97) if k % 2 else _prior(145.0, 0.7 if k else 0.4) for k in range(KINDS)]


class ReuseForecast(Struct, frozen=True):
    """By kind of turn, and by how long it has been idle."""

    densities: tuple[tuple[float, ...], ...]
    chances: tuple[float, ...]  # of coming back at all

    @classmethod
    def from_survivals(cls, survivals: list[Floats]) -> ReuseForecast:
        densities = []
        for away in survivals:
            held_s = np.append(0.0, np.cumsum(np.diff(_EDGES) * (away[1:] + away[:-1]) / 2))
            rates = (
                (away[i] - away[i + 1 :]) / (held_s[i + 1 :] - held_s[i]) for i in range(len(_AGES))
            )
            densities.append(tuple(float(rate.max()) for rate in rates))
        return cls(tuple(densities), tuple(1 - float(away[-1]) for away in survivals))

    def density(self, kind: int, idle_s: float) -> float:
        """Of equals, the one that has been idle longer is worth less."""
        idle_s = max(0.0, idle_s)
        return self.densities[kind][bisect_right(_AGES, idle_s) - 1] / (1 + idle_s * 1e-4)


PRIOR_REUSE_FORECAST = ReuseForecast.from_survivals(_PRIORS)


@dataclass(slots=True)
class TurnGap:
    kind: int
    ended_s: float
    returned_s: float = math.inf

    def note_return(self, now: float) -> None:
        """Records that the conversation's next turn has arrived. Only the first return counts."""
        self.returned_s = min(self.returned_s, now)


class ReusePredictor:
    """A turn that has had no sequel yet counts as away so far, and as nothing after."""

    def __init__(self) -> None:
        self._gaps: deque[TurnGap] = deque(maxlen=_TURNS)
        self._seen = self._fitted_at = 0
        self.forecast = PRIOR_REUSE_FORECAST

    def turn_ended(self, kind: int, now: float) -> TurnGap:
        self._gaps.append(gap := TurnGap(kind, now))
        self._seen += 1
        return gap

    def refit_if_due(self, now: float) -> ReuseForecast | None:
        """A new outlook, if enough turns have ended since the last."""
        if self._seen - self._fitted_at < min(256, 16 + self._fitted_at // 8):
            return None
        self._fitted_at = self._seen
        kinds, ended_s, returned_s = np.array(
            [(gap.kind, gap.ended_s, gap.returned_s) for gap in self._gaps]
        ).T
        ages = np.maximum(np.minimum(returned_s, now) - ended_s, 0.0)
        survivals = []
        for kind, prior in enumerate(_PRIORS):
            own = kinds == kind
            watched = np.clip((ages[own, None] - _EDGES[:-1]) / np.diff(_EDGES), 0, 1)
            back = np.histogram(ages[own & (returned_s < math.inf)], _EDGES)[0]
            # One that came back within a span was at risk for all of it.
            at_risk = watched[returned_s[own] == math.inf].sum(axis=0) + back[::-1].cumsum()[::-1]
            hazard = (back - _PRIOR_TURNS * np.diff(prior)) / (at_risk + _PRIOR_TURNS * prior[:-1])
            survivals.append(np.append(1.0, np.cumprod(1 - hazard)))
        self.forecast = ReuseForecast.from_survivals(survivals)
        return self.forecast
