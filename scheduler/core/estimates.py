"""What the policies know of the traffic: sizes in seconds, and boost's gamma."""

from __future__ import annotations

import math
from collections import deque
from dataclasses import dataclass

import numpy as np

from scheduler.core.cost import CostModel
from scheduler.core.lengths import PRIOR, Floats
from scheduler.core.request import Request

_LOAD = 0.9
_INDEX_FLOOR_TOKENS = 8
_PRIOR_TOKENS = PRIOR.quantiles((np.arange(8) + 0.5) / 8)
_PRIOR_UNTIL = 32
_CROWDING_TURNS = 256
_SLACK_SIZES = 2.0
_CROWDED = 0.3
_COLD_SIZES = 20.0  # more gains little on Claude Code's traces, and lengthens the tail


@dataclass(frozen=True, slots=True)
class Estimates:
    """A size is seconds of the whole machine, so a full batch shares out its step."""

    cost: CostModel
    token_s: float
    mean_size_s: float
    mean_service_s: float
    gamma: float
    crowding: float = 0.0  # of the prompt tokens lately read, the share that had been evicted

    def prefill_s(self, request: Request) -> float:
        """To read what is not cached, and to bring back what is in host memory."""
        if not request.prefilling:
            return 0.0
        done = request.computed or request.reusable
        return self.cost.prompt_s(request.tokens - done, done) + self.cost.copy_s * request.hosted

    def size_s(self, request: Request) -> float:
        """Its expected remaining work."""
        return self.prefill_s(request) + self.token_s * request.lengths.remaining(request.generated)

    def index_s(self, request: Request) -> float:
        """Its Gittins index.

        In a crowded cache, a cold prompt also pushes out others', which will push out more.
        """
        upfront_s = self.prefill_s(request)
        if self.crowding and request.prefilling:
            cold = 1 - (request.computed or request.reusable) / request.tokens
            sizes = _COLD_SIZES * min(1.0, self.crowding / _CROWDED) * cold**2
            upfront_s += sizes * self.mean_size_s
        tokens = request.lengths.gittins(request.generated, upfront_s / self.token_s)
        return self.token_s * max(tokens, _INDEX_FLOOR_TOKENS)

    def boost_s(self, index_s: float) -> float:
        return -math.log(-math.expm1(-self.gamma * index_s)) / self.gamma

    @property
    def window_s(self) -> float:
        """The largest boost: nothing that arrives this much later can overtake a request."""
        return self.boost_s(self.token_s * _INDEX_FLOOR_TOKENS)

    @property
    def slack_s(self) -> float:
        """How far ahead of another that waits an account may get."""
        return _SLACK_SIZES * self.mean_size_s

    def near(self, other: Estimates) -> bool:
        pairs = (
            (self.token_s, other.token_s),
            (self.gamma, other.gamma),
            (self.mean_service_s, other.mean_service_s),
            (self.cost.prompt_s(256), other.cost.prompt_s(256)),
        )
        as_crowded = abs(self.crowding - other.crowding) < 0.05
        return as_crowded and all(math.isclose(a, b, rel_tol=0.1) for a, b in pairs)


def decay_rate(sizes: Floats, load: float = _LOAD) -> float:
    """The positive root of gamma = rate * (E[exp(gamma * S)] - 1), at this load."""
    mean = float(sizes.mean())
    scaled = sizes / mean
    # The second-order root lies above the true one, from where Newton's method descends.
    x = 2 * (1 - load) / (load * float((scaled**2).mean()))
    for _ in range(12):
        grown = np.exp(x * scaled)
        x -= (load * (grown.mean() - 1) - x) / (load * (scaled * grown).mean() - 1)
    return float(x) / mean


class SizeHistory:
    """The last few thousand completed requests. A prior stands in for the first few."""

    def __init__(self) -> None:
        self.seen = 0
        self._rows: deque[tuple[int, int, float, int]] = deque(maxlen=2000)

    def add(self, request: Request) -> None:
        self.seen += 1
        uncached = request.prompt_tokens - request.cached
        self._rows.append((uncached, request.generated, request.service_s, request.reread))

    def estimate(self, cost: CostModel, slots: int, dial: float) -> Estimates:
        rows = np.array(self._rows, dtype=np.float64).reshape(-1, 4)
        if len(rows) < _PRIOR_UNTIL:
            step_s = cost.batch_s(slots)
            rows = np.vstack([rows, [(50, tokens, tokens * step_s, 0) for tokens in _PRIOR_TOKENS]])
        prompt, output, service_s, reread = rows.T
        context = float(np.average(prompt + output / 2, weights=output))
        token_s = max(cost.decode_step_s(slots, slots * context) / slots, 1e-9)
        sizes = prompt * (cost.prefill_s + cost.pair_s * prompt / 2) + output * token_s
        gamma = dial * decay_rate(sizes)
        crowding = float(reread[-_CROWDING_TURNS:].sum() / max(1, prompt[-_CROWDING_TURNS:].sum()))
        return Estimates(
            cost, token_s, float(sizes.mean()), float(service_s.mean()), gamma, crowding
        )
