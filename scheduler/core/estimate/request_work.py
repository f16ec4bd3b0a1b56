"""What the policies know of the traffic: sizes in seconds, and boost's gamma."""

from __future__ import annotations

import math
from collections import defaultdict, deque
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from scheduler.core.batch_size import max_throughput_batch_size
from scheduler.core.cost_model import CostModel
from scheduler.core.length_distribution import LONG_ANSWER_TOKENS, PRIOR_LENGTHS, Floats
from scheduler.core.request import MIN_TOKEN_COST, DispatcherRequest, Request
from scheduler.core.settings import ModelSettings
from scheduler.core.spec_decode.tenant_savings import DraftSavings

_LOAD = 0.9
_INDEX_FLOOR_TOKENS = 8
_PRIOR_TOKENS = PRIOR_LENGTHS.quantiles((np.arange(8) + 0.5) / 8)
_PRIOR_UNTIL = 32
_LEAST_SHARE = 0.1
_CROWDING_TURNS = 256
_SLACK_SIZES = 2.0
_CROWDED = 0.3
_RUNAWAY = 8.0  # An answer counts as at most this many times the 90th percentile.
_COLD_SIZES = 20.0  # more gains little on Claude Code's traces, and lengthens the tail


@dataclass(frozen=True, slots=True)
class Estimates:
    """A size is seconds of the whole machine, so a full batch shares out its step."""

    cost: CostModel
    token_s: float
    mean_size_s: float
    mean_service_s: float
    gamma: float
    recompute_share: float = (
        0.0  # of the prompt tokens lately read, the share that had been evicted
    )
    replicas: int = 1  # together they are a machine so many times as fast, and boosts shrink alike
    batch_size: int = 1  # the rows of a full step
    # Under `--slots auto`, a token costs `cell_s` more for each cell that its request holds beyond
    # the usual `cells`: in attention, and in the room that it takes from other rows.
    mean_cells: float = 0.0
    cell_s: float = 0.0

    @property
    def step_s(self) -> float:
        return self.token_s * self.batch_size

    def prefill_s(self, request: Request) -> float:
        """To read what is not cached, and to bring back what is in host memory."""
        if not request.prefilling:
            return 0.0
        done = request.computed or request.cached_tokens
        cost = self.cost
        left = request.tokens - done
        images_s = cost.image_s * min(left, request.spec.image_tokens)
        return cost.prompt_s(left, done) + cost.copy_s * request.offloaded_tokens + images_s

    def size_s(self, request: Request) -> float:
        """Its expected remaining work."""
        tokens = request.predicted_length.expected_remaining(request.generated)
        return self.prefill_s(request) + self.token_s * request.token_cost * tokens

    def gittins_index_s(self, request: Request) -> float:
        """Its Gittins index.

        In a crowded cache, a cold prompt also pushes out others', which will push out more.
        """
        upfront_s = self.prefill_s(request)
        if self.recompute_share and request.prefilling:
            cold = 1 - (request.computed or request.cached_tokens) / request.tokens
            sizes = _COLD_SIZES * min(1.0, self.recompute_share / _CROWDED) * cold**2
            upfront_s += sizes * self.mean_size_s
        share = request.token_cost
        if self.cell_s:
            share *= max(
                _LEAST_SHARE, 1 + self.cell_s * (request.tokens - self.mean_cells) / self.token_s
            )
        tokens = share * request.predicted_length.gittins_index(
            request.generated, upfront_s / (share * self.token_s)
        )
        return self.token_s * max(tokens, _INDEX_FLOOR_TOKENS)

    def boost_s(self, index_s: float) -> float:
        return -math.log(-math.expm1(-self.gamma * index_s)) / (self.gamma * self.replicas)

    @property
    def window_s(self) -> float:
        """The largest boost: nothing that arrives this much later can overtake a request."""
        return self.boost_s(self.token_s * _INDEX_FLOOR_TOKENS)

    @property
    def slack_s(self) -> float:
        """How far ahead of another that waits an account may get."""
        return _SLACK_SIZES * self.mean_size_s

    def is_close_to(self, other: Estimates) -> bool:
        pairs = (
            (self.token_s, other.token_s),
            (self.gamma, other.gamma),
            (self.mean_service_s, other.mean_service_s),
            (self.cost.prompt_s(256), other.cost.prompt_s(256)),
        )
        alike = (
            abs(self.recompute_share - other.recompute_share) < 0.05
            and self.replicas == other.replicas
        )
        return alike and all(math.isclose(a, b, rel_tol=0.1) for a, b in pairs)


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


def _cell_s(cost: CostModel, terms: ModelSettings) -> float:
    """A step's fixed cost is shared out over the pool, since a full pool takes no more rows."""
    return cost.context_s + cost.batch_s(1) / terms.kv_tokens


def _without_runaways(output: Floats) -> Floats:
    """Returns the share of each answer that counts.

    One that looped until its context was full would otherwise set the window, the slack of the
    shares and the usual context, for the next few thousand requests.
    """
    longest = max(LONG_ANSWER_TOKENS, _RUNAWAY * np.quantile(output, 0.9, method="lower"))
    return np.asarray(longest / np.maximum(output, longest), dtype=np.float64)


class SizeHistory:
    """Each model's last few thousand completed requests. A prior stands in for the first few."""

    def __init__(self) -> None:
        self.completed = 0
        self.draft_savings = DraftSavings()
        self._rows = defaultdict[str, deque[tuple[int, int, float, int, float]]](
            lambda: deque(maxlen=2000)
        )

    def add(self, request: DispatcherRequest) -> None:
        self.completed += 1
        uncached = request.prompt_tokens - request.cache_hit_tokens
        row = (
            uncached,
            request.generated,
            request.service_s,
            request.recomputed_tokens,
            request.draft_savings,
        )
        self.draft_savings.add(request)
        self._rows[request.model].append(row)

    def estimates(
        self, models: Sequence[tuple[ModelSettings, CostModel]], dial: float, replicas: int = 1
    ) -> dict[str, Estimates]:
        """All have one mean size and one gamma, so that ranks and shares compare across models.

        Those are of the models that generate, if any do: an index's many small requests would
        leave no window.
        """
        generating = [terms.name for terms, _ in models if terms.kind == "generates"]
        counted = generating or [terms.name for terms, _ in models]
        few = sum(len(self._rows[name]) for name in counted) < _PRIOR_UNTIL
        own = {}
        sizes = []
        services = []
        for terms, cost in models:
            rows = np.array(self._rows[terms.name], dtype=np.float64).reshape(-1, 5)
            slots = terms.slots
            seen = len(rows)
            if seen < _PRIOR_UNTIL:
                step_s = cost.batch_s(1 if terms.auto_slots else slots)
                rows = np.vstack([rows, [(50, n, n * step_s, 0, 0) for n in _PRIOR_TOKENS]])
            prompt, output, service_s, reread, saved = rows.T
            counted_share = _without_runaways(output)
            output, service_s, saved = counted_share * np.array([output, service_s, saved])
            context = float(np.average(prompt + output / 2, weights=np.maximum(output, 1)))
            if terms.auto_slots:
                slots = max_throughput_batch_size(cost, slots, terms.kv_tokens, context)
            token_s = max(cost.decode_step_s(slots, slots * context) / slots, 1e-9)
            lately = slice(-_CROWDING_TURNS, None)
            own[terms.name] = (
                cost,
                token_s,
                float(reread[lately].sum() / max(1, prompt[lately].sum())),
                (slots, context, _cell_s(cost, terms) if terms.auto_slots else 0.0),
            )
            if terms.name in counted:
                size = prompt * (cost.prefill_s + cost.pair_s * prompt / 2)
                size += np.clip(output - saved, MIN_TOKEN_COST * output, output) * token_s
                sizes.append(size[: None if few else seen])
                services.append(service_s[: None if few else seen])
        every = np.maximum(np.concatenate(sizes), 1e-9)
        common = (
            float(every.mean()),
            float(np.concatenate(services).mean()),
            dial * decay_rate(every),
        )
        return {
            name: Estimates(cost, token_s, *common, crowding, replicas, *batch)
            for name, (cost, token_s, crowding, batch) in own.items()
        }
