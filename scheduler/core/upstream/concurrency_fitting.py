"""Infers an upstream's slots from when its answers come, for answers that hide their start.

Any number of slots implies when each request started, and so how long it ran. The right number
is the one under which those times are best explained by the requests' sizes.
"""

from __future__ import annotations

import math
from bisect import bisect_right, insort
from collections import deque
from dataclasses import dataclass
from operator import attrgetter
from typing import NamedTuple

import numpy as np
from scipy.optimize import nnls

_FEWEST_SAMPLES = 5
_SHORTEST_HISTORY = 48
# Requests that are sent within this time may reach the upstream's queue in any order.
_TIE_S = 0.05
# These are relative errors in a request's time: what counts as exact, as an outlier, and at most.
_LEAST_ERROR = 0.05
_OUTLIER_ERROR = 0.2
_MOST_ERROR = 1.0
# Too many slots count a wait as running time, and the relative noise of a time falls with about
# this power of its length. That matters only among few requests, where a wait is most of the time.
_AVERAGING = 0.45
# A number of slots is ruled out if its log-likelihood is this far below the best.
_RULED_OUT = 3.5
# Each further request in a batch lengthens a step by at most this share of a step of one.
_MOST_ROW_COST = 0.5
# If this share of the requests are proven to have run at once, all are taken to have.
_NEARLY_ALL = 0.85
_CANDIDATES = (*range(1, 16), *range(16, 64, 4), *range(64, 1024, 16))
_sample_fields = attrgetter(
    "sent_at", "output_at", "prompt_tokens", "steps", "in_flight", "is_cold"
)


@dataclass(slots=True, eq=False)
class TimedRequest:
    """A request that was sent to an upstream. A time that has not come is infinite."""

    sent_at: float
    prompt_tokens: int
    answers: int
    is_cold: bool  # The model may have had to be loaded for it.
    output_at: float = math.inf  # The time of its first token, or of its whole answer.
    ended_at: float = math.inf
    steps: float = 0.0  # The decode steps that its output took.
    in_flight: float = 1.0  # The mean number of requests at the upstream, until its output.


class SlotsFit(NamedTuple):
    """The number of slots that explains the times best, and the range that is not ruled out."""

    best: int
    fewest: int
    most: int | None  # This is None if it may be that no request has waited.


class SlotsFitter:
    """Keeps the latest requests of one model, and fits the number of slots to their times."""

    def __init__(self) -> None:
        self._requests: deque[TimedRequest] = deque()
        self._earlier: list[TimedRequest] = []  # Those that may still have held a slot.

    def add(self, request: TimedRequest, in_flight: int) -> None:
        """Adds a request as it is sent. The caller fills in its times as they come."""
        self._requests.append(request)
        if len(self._requests) > max(_SHORTEST_HISTORY, 4 * in_flight):
            self._earlier.append(self._requests.popleft())
            oldest_at = self._requests[0].sent_at
            self._earlier = [earlier for earlier in self._earlier if earlier.ended_at > oldest_at]

    def fit(self, likely: int) -> SlotsFit | None:
        """Returns None if too few requests have had output. `likely` is among the numbers tried."""
        samples = [request for request in self._requests if request.output_at < math.inf]
        if len(samples) < _FEWEST_SAMPLES:
            return None
        ties = self._ties()
        # A request with no output yet may have been ahead of any sample that it was sent with.
        unplaced = max(
            sum(request.ended_at == request.output_at == math.inf for request in tied)
            for tied in ties
            if any(request.output_at < math.inf for request in tied)
        )
        scores = _score_slots(samples, self._ends_ahead(ties), likely)
        most_sent = max(scores)
        best = min(scores, key=scores.__getitem__)
        plausible = [slots for slots, score in scores.items() if score < scores[best] + _RULED_OUT]
        if plausible[-1] + unplaced < most_sent:
            most = plausible[-1] + unplaced
            # A large limit is less exact, and one that is too high costs no throughput.
            return SlotsFit(best + unplaced if best < 8 else most, plausible[0], most)
        # Among many requests, the waits of a few are too short to show.
        is_near = plausible[0] >= _NEARLY_ALL * most_sent and most_sent in plausible
        return SlotsFit(best, most_sent if is_near else plausible[0], None)

    def _ties(self) -> list[list[TimedRequest]]:
        """Returns the requests in order, in groups that may have reached the queue in any order."""
        ties: list[list[TimedRequest]] = []
        for request in self._requests:
            if not ties or request.sent_at > ties[-1][0].sent_at + _TIE_S:
                ties.append([])
            ties[-1].append(request)
        return ties

    def _ends_ahead(self, ties: list[list[TimedRequest]]) -> dict[TimedRequest, list[float]]:
        """Returns the ends of the requests that each one found ahead of it, the latest first.

        Tied requests are taken to have reached the queue in the order of their outputs.
        """
        ends = sorted(r.ended_at for r in self._earlier for _ in range(r.answers))
        ends_ahead = {}
        for tied in ties:
            for request in sorted(tied, key=attrgetter("output_at")):
                ends_ahead[request] = ends[bisect_right(ends, request.sent_at) :][::-1]
                for _ in range(request.answers):
                    insort(ends, request.ended_at)
        return ends_ahead


def _score_slots(
    samples: list[TimedRequest], ends_ahead: dict[TimedRequest, list[float]], likely: int
) -> dict[int, float]:
    """Returns the misfit of each number of slots, up to that with which no sample has waited."""
    most_sent = 1 + max(len(ends_ahead[sample]) for sample in samples)
    freed_at = np.full((len(samples), most_sent), -math.inf)
    for row, sample in zip(freed_at, samples, strict=True):
        row[: len(ends_ahead[sample])] = ends_ahead[sample]
    columns = np.array([_sample_fields(sample) for sample in samples]).T
    sent_at, output_at, prompt, steps, in_flight, is_cold = columns
    ones = np.ones(len(samples))
    averaging = _AVERAGING if most_sent < 10 else 0.0
    scores = {}
    for slots in sorted({*_CANDIDATES, likely, most_sent}):
        if 0 < slots <= most_sent:
            # A request starts once fewer than `slots` of those ahead of it are left.
            started_at = np.maximum(sent_at, freed_at[:, slots - 1])
            slowed = steps * (1 + _MOST_ROW_COST * (np.minimum(in_flight, slots) - 1))
            # The time to reach the queue, or to load the model, is hidden by a wait.
            arrives = started_at == sent_at
            work = np.column_stack([ones, prompt, steps, slowed, arrives, arrives * is_cold])
            seconds = output_at - started_at
            # A time that is implausibly short earns nothing for its shortness.
            lengths = np.log(np.maximum(seconds, (output_at - sent_at) / most_sent + 1e-6))
            scores[slots] = _misfit(work, seconds) + averaging * float(lengths.sum())
    return scores


def _misfit(work: np.ndarray, seconds: np.ndarray) -> float:
    """Returns the negative log-likelihood of times, if they are linear in these amounts of work."""
    is_possible = seconds > 0
    errors = np.full(len(seconds), _MOST_ERROR)
    if is_possible.any():
        relative = work[is_possible] / seconds[is_possible, None]
        weights = np.ones(len(relative))
        # The second pass gives little weight to the outliers of the first.
        for _ in range(2):
            prices, _ = nnls(relative * weights[:, None], weights, maxiter=1000)
            log_errors = np.log(np.maximum(relative @ prices, 1e-9))
            weights = 1 / (1 + (log_errors / _OUTLIER_ERROR) ** 2)
        errors[is_possible] = np.minimum(np.abs(log_errors), _MOST_ERROR)
    return len(seconds) * math.log(errors.mean() + _LEAST_ERROR)
