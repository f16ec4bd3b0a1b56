"""Predicts how soon a conversation's cached prefix will be reused, for the sake of eviction.

The gap before a conversation's next turn is learned for each kind of turn: whether it called a
tool, and how quickly it followed the turn before (after Continuum, arXiv 2511.02230). A cached
prefix takes memory until it is reused. So its value is the chance of reuse for each second that it
is kept, over the best time to keep it for. That is the reciprocal of a Gittins index.
"""

from __future__ import annotations

import math
from bisect import bisect_right
from collections import deque
from dataclasses import dataclass

import numpy as np
from msgspec import Struct

from scheduler.core.length_distribution import Floats

# Gaps between turns are tabulated at these times, which reach to over two hours.
_EDGES_S: Floats = np.array([0.0, *(2 ** (k / 2) for k in range(-2, 27))])
_BUCKET_STARTS_S: list[float] = _EDGES_S[:-1].tolist()
# The forecast is fitted to this many of the latest turns.
_WINDOW_TURNS = 4000
# In that fit, the prior of each kind counts as this many turns.
_PRIOR_TURNS = 12.0

# A turn's pace says what the gap before it was like.
FIRST_TURN = 0
QUICK = 1
SLOW = 2
_QUICK_GAP_S = 15.0


def pace_of(gap_s: float) -> int:
    """Classifies a conversation's turn as `QUICK` or `SLOW`, by how soon it followed the last."""
    return QUICK if gap_s < _QUICK_GAP_S else SLOW


def turn_kind(pace: int, called_tool: bool) -> int:
    """Returns a class from 0 to 5 for a chat request, for predicting when the next one follows.

    `pace` says whether the request opened its conversation, or came quickly or slowly after the
    previous answer. Each of those three is split by whether the request's answer called a tool.
    """
    return 2 * pace + 1 if called_tool else 2 * pace


def _prior_survival(median_s: float, return_chance: float) -> Floats:
    """Returns the prior survival curve of the time until a conversation's next request.

    A share `return_chance` of conversations continue, after a median of `median_s` seconds. The
    curve has a value for each time in `_EDGES_S`.
    """
    return 1 - return_chance + return_chance / (1 + (_EDGES_S / median_s) ** 1.2)


# The medians are those of Claude Code's traces in callanjfox/kv-cache-tester.
_AFTER_TOOL_CALL = _prior_survival(median_s=9.0, return_chance=0.97)
_AFTER_FIRST_ANSWER = _prior_survival(median_s=145.0, return_chance=0.4)
_AFTER_LATER_ANSWER = _prior_survival(median_s=145.0, return_chance=0.7)
# This has one survival function for each `turn_kind`.
_PRIOR_SURVIVALS = [
    _AFTER_FIRST_ANSWER,
    _AFTER_TOOL_CALL,
    _AFTER_LATER_ANSWER,
    _AFTER_TOOL_CALL,
    _AFTER_LATER_ANSWER,
    _AFTER_TOOL_CALL,
]


class ReuseForecast(Struct, frozen=True):
    """How likely a cached prefix is to be reused, by the kind of conversation turn that left it."""

    # For each kind and each bucket of idle time, the chance of reuse for each second of keeping.
    densities: tuple[tuple[float, ...], ...]
    chances: tuple[float, ...]  # For each kind, the chance of being reused at all.

    @classmethod
    def from_survivals(cls, survivals: list[Floats]) -> ReuseForecast:
        """Builds a forecast from survival curves of the time until a conversation's next turn."""
        densities = []
        for away in survivals:
            kept_s = np.append(0.0, np.cumsum(np.diff(_EDGES_S) * (away[1:] + away[:-1]) / 2))
            best_rates = []
            for i in range(len(_BUCKET_STARTS_S)):
                rates = (away[i] - away[i + 1 :]) / (kept_s[i + 1 :] - kept_s[i])
                best_rates.append(float(rates.max()))
            densities.append(tuple(best_rates))
        return cls(tuple(densities), tuple(1 - float(away[-1]) for away in survivals))

    def hit_density(self, kind: int, idle_s: float) -> float:
        """Returns a cached prefix's expected hits for each further second that it is kept.

        Eviction ranks prefixes by this. The prefix has been unused for `idle_s` seconds. `kind` is
        the class that `turn_kind` gave to the last request that used the prefix.
        """
        idle_s = max(0.0, idle_s)
        bucket = bisect_right(_BUCKET_STARTS_S, idle_s) - 1
        # The divisor breaks ties within a bucket against the prefix that has been idle longer.
        return self.densities[kind][bucket] / (1 + idle_s * 1e-4)


PRIOR_REUSE_FORECAST = ReuseForecast.from_survivals(_PRIOR_SURVIVALS)


@dataclass(slots=True)
class TurnGap:
    """The time between the end of a conversation's turn and the arrival of its next turn."""

    kind: int
    ended_s: float
    returned_s: float = math.inf  # This stays infinite until the next turn arrives.

    def note_return(self, now: float) -> None:
        """Records when the conversation's next request arrived. Later calls change nothing."""
        self.returned_s = min(self.returned_s, now)


class ReusePredictor:
    """Learns how soon conversations continue, from the gaps between their recent turns."""

    def __init__(self) -> None:
        self.forecast = PRIOR_REUSE_FORECAST
        self._gaps: deque[TurnGap] = deque(maxlen=_WINDOW_TURNS)
        self._seen = 0
        self._seen_at_fit = 0

    def turn_ended(self, kind: int, now: float) -> TurnGap:
        """Starts timing the wait for a conversation's next turn. `note_return` stops the timer."""
        gap = TurnGap(kind, now)
        self._gaps.append(gap)
        self._seen += 1
        return gap

    def refit_if_due(self, now: float) -> ReuseForecast | None:
        """Refits and returns the forecast of prefix reuse, or returns None if too little is new.

        A refit is due after 16 more finished requests at first, and after up to 256 later on.
        """
        if self._seen - self._seen_at_fit < min(256, 16 + self._seen_at_fit // 8):
            return None
        self._seen_at_fit = self._seen
        rows = [(gap.kind, gap.ended_s, gap.returned_s) for gap in self._gaps]
        kinds, ended_s, returned_s = np.array(rows).T
        gaps_s = np.maximum(np.minimum(returned_s, now) - ended_s, 0.0)
        has_returned = returned_s < math.inf
        survivals = []
        for kind, prior in enumerate(_PRIOR_SURVIVALS):
            of_kind = kinds == kind
            closed_s = gaps_s[of_kind & has_returned]
            open_s = gaps_s[of_kind & ~has_returned]
            survivals.append(_fit_survival(closed_s, open_s, prior))
        self.forecast = ReuseForecast.from_survivals(survivals)
        return self.forecast


def _fit_survival(closed_s: Floats, open_s: Floats, prior: Floats) -> Floats:
    """Estimates the survival curve of the time until a conversation's next turn.

    `closed_s` are the gaps that ended in a next turn. `open_s` are still running, and so censored.
    """
    returns, _ = np.histogram(closed_s, _EDGES_S)
    open_at_risk = np.clip((open_s[:, None] - _EDGES_S[:-1]) / np.diff(_EDGES_S), 0, 1).sum(axis=0)
    # A conversation that returned within a bucket counts as at risk for the whole bucket.
    at_risk = open_at_risk + returns[::-1].cumsum()[::-1]
    hazard = (returns - _PRIOR_TURNS * np.diff(prior)) / (at_risk + _PRIOR_TURNS * prior[:-1])
    return np.append(1.0, np.cumprod(1 - hazard))
