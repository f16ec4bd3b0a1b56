"""Estimates each request's remaining work in seconds, from the cost model and recent traffic.

A request's *size* is the GPU time that it needs, where the requests in a full batch share each
step's time among them. `TrafficHistory` learns from completed requests, and produces the
`Estimates` that policies rank by.
"""

from __future__ import annotations

import math
from array import array
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from scheduler.core.batch_size import max_throughput_batch_size
from scheduler.core.cost_model import CostModel
from scheduler.core.length_distribution import LONG_ANSWER_TOKENS, PRIOR_LENGTHS, Floats
from scheduler.core.request import MIN_TOKEN_COST, DispatcherRequest, Request
from scheduler.core.settings import ModelSettings
from scheduler.core.spec_decode.speedup_estimates import DraftSavings

# Boost's gamma is computed for a queue at this load.
_ASSUMED_LOAD = 0.9
# A Gittins index is at least this many tokens' work, so that there is a largest boost.
_MIN_INDEX_TOKENS = 8
# However short its context, a request's token costs at least this share of a typical token.
_MIN_CONTEXT_FACTOR = 0.1
# A tenant may get this many mean sizes ahead of another before fair shares hold it back.
_SLACK_SIZES = 2.0
# The prefix cache counts as fully crowded when this share of prefill recomputes evicted tokens.
_CROWDED_RECOMPUTE_SHARE = 0.3
# In a fully crowded cache, a prompt with no cache hit ranks as this many mean sizes larger. More
# gains little on Claude Code's traces, and lengthens the tail.
_CACHE_MISS_PENALTY_SIZES = 20.0

# Each model's statistics are over this many of its latest requests.
_HISTORY_REQUESTS = 2000
# The share of recomputed tokens is over only this many, so that it follows the load.
_RECOMPUTE_WINDOW_REQUESTS = 256
# Until this many requests have completed, answers with the prior's lengths are counted too.
_PRIOR_UNTIL_REQUESTS = 32
_PRIOR_ANSWER_TOKENS = PRIOR_LENGTHS.quantiles((np.arange(8) + 0.5) / 8)
_PRIOR_PROMPT_TOKENS = 50
# A long answer counts as at most this many times the 90th percentile of answers.
_RUNAWAY_FACTOR = 8.0


@dataclass(frozen=True, slots=True)
class Estimates:
    """The statistics of one model's speed and recent traffic, by which policies rank requests."""

    cost: CostModel
    token_s: float  # The machine's time for one output token in a full batch.
    mean_size_s: float
    mean_service_s: float  # The mean time that a request spends running.
    gamma: float  # Boost's decay rate. The higher it is, the smaller the boosts.
    recompute_share: float = 0.0  # The share of recent prefill that recomputed evicted tokens.
    replicas: int = 1  # Together they are so many times as fast, so boosts shrink by this factor.
    batch_size: int = 1  # The number of requests in a full batch.
    # Under `--slots auto`, a token costs `cell_s` more for each cell that its request holds beyond
    # `mean_cells`. That pays for attention, and for the memory that it takes from other requests.
    mean_cells: float = 0.0
    cell_s: float = 0.0

    @property
    def step_s(self) -> float:
        """The time of one decode step of a full batch."""
        return self.token_s * self.batch_size

    @property
    def window_s(self) -> float:
        """The largest head start in the queue that the `boost` policy can give a short request.

        So `boost` never ranks a request ahead of one that arrived more than this much earlier.
        """
        return self.boost_s(self.token_s * _MIN_INDEX_TOKENS)

    @property
    def slack_s(self) -> float:
        """How many more seconds of GPU time a tenant may get than the least served waiting tenant.

        Beyond that lead, fair sharing puts the other tenants' requests first.
        """
        return _SLACK_SIZES * self.mean_size_s

    def prefill_s(self, request: Request) -> float:
        """Returns the time to restore a request's offloaded tokens and prefill the rest."""
        if not request.prefilling:
            return 0.0
        cost = self.cost
        done = request.computed or request.cached_tokens
        left = request.tokens - done
        images_s = cost.image_s * min(left, request.spec.image_tokens)
        return cost.prompt_s(left, done) + cost.copy_s * request.offloaded_tokens + images_s

    def size_s(self, request: Request) -> float:
        """Returns a request's expected remaining work: its prefill and the rest of its answer."""
        tokens = request.predicted_length.expected_remaining(request.generated)
        return self.prefill_s(request) + self.token_s * request.token_cost * tokens

    def gittins_index_s(self, request: Request) -> float:
        """Returns a request's Gittins index in seconds, by which policies rank it, lowest first.

        The index stands in for the remaining work when the answer's length is uncertain. It is the
        expected work of running the request a while longer, divided by the chance that it finishes
        in that while. When the prefix cache is thrashing, an uncached prompt is charged extra,
        because prefilling it evicts other conversations.
        """
        token_s = self.token_s
        token_cost = request.token_cost
        if self.cell_s:
            cells = request.prompt_tokens + request.generated
            factor = 1 + self.cell_s * (cells - self.mean_cells) / token_s
            token_cost *= factor if factor > _MIN_CONTEXT_FACTOR else _MIN_CONTEXT_FACTOR
        upfront = self._upfront_s(request) / (token_cost * token_s) if request.prefilling else 0.0
        index = token_cost * request.predicted_length.gittins_index(request.generated, upfront)
        return token_s * (index if index > _MIN_INDEX_TOKENS else _MIN_INDEX_TOKENS)

    def whole_answer_s(self, request: Request) -> float:
        """Returns the Gittins index in seconds that a request's answer had before it started."""
        return self.token_s * max(_MIN_INDEX_TOKENS, request.predicted_length.gittins_index())

    def _upfront_s(self, request: Request) -> float:
        """Returns a prefilling request's work before its next token, and its charge for a miss."""
        upfront_s = self.prefill_s(request)
        if self.recompute_share:
            uncached_share = 1 - (request.computed or request.cached_tokens) / request.tokens
            crowding = min(1.0, self.recompute_share / _CROWDED_RECOMPUTE_SHARE)
            upfront_s += _CACHE_MISS_PENALTY_SIZES * crowding * uncached_share**2 * self.mean_size_s
        return upfront_s

    def boost_s(self, index_s: float) -> float:
        """Returns a request's head start in seconds under the `boost` scheduling policy.

        The policy is FIFO, with this much subtracted from each arrival time. `index_s` is the
        request's Gittins index, roughly its remaining work: less work gets a larger head start.
        """
        return -math.log(-math.expm1(-self.gamma * index_s)) / (self.gamma * self.replicas)

    def is_close_to(self, other: Estimates) -> bool:
        """Returns whether two estimates differ too little to be worth sorting the queue again."""
        if self.replicas != other.replicas:
            return False
        if abs(self.recompute_share - other.recompute_share) >= 0.05:
            return False
        pairs = (
            (self.token_s, other.token_s),
            (self.gamma, other.gamma),
            (self.mean_service_s, other.mean_service_s),
            (self.cost.prompt_s(256), other.cost.prompt_s(256)),
        )
        return all(math.isclose(a, b, rel_tol=0.1) for a, b in pairs)


def decay_rate(sizes: Floats) -> float:
    """Returns gamma, the rate at which a request's head start falls as its work grows.

    The `boost` policy gives that head start in the queue. Gamma is the positive root of gamma =
    rate * (E[exp(gamma * size)] - 1), where `size` ranges over a sample of requests' seconds of
    work, and `rate` is the arrival rate at an assumed load (Yu and Scully, arXiv 2404.08826).
    """
    load = _ASSUMED_LOAD
    mean = float(sizes.mean())
    scaled = sizes / mean
    # The root of the second-order expansion lies above the true one, so Newton's method descends.
    x = 2 * (1 - load) / (load * float((scaled**2).mean()))
    for _ in range(12):
        grown = np.exp(x * scaled)
        x -= (load * (grown.mean() - 1) - x) / (load * (scaled * grown).mean() - 1)
    return float(x) / mean


class _Completed(NamedTuple):
    """The token counts and running time of one completed request, for the traffic statistics."""

    uncached_tokens: float
    output_tokens: float
    service_s: float
    recomputed_tokens: float
    draft_savings: float


class _ModelTraffic(NamedTuple):
    """The statistics of one model's completed requests."""

    token_s: float
    recompute_share: float
    batch_size: int
    mean_cells: float
    # These two have a value for each completed request, and then any for the prior's answers.
    sizes_s: Floats
    services_s: Floats


class TrafficHistory:
    """Remembers each model's latest completed requests, and derives `Estimates` from them."""

    def __init__(self) -> None:
        self.completed = 0
        self.draft_savings = DraftSavings()
        # Each model's `_Completed` rows are laid end to end, which numpy copies quickly.
        self._by_model: defaultdict[str, array[float]] = defaultdict(lambda: array("d"))

    def add(self, request: DispatcherRequest) -> None:
        """Adds a completed request's token counts and running time to the traffic statistics."""
        self.completed += 1
        self.draft_savings.add(request)
        row = _Completed(
            request.prompt_tokens - request.cache_hit_tokens,
            request.generated,
            request.service_s,
            request.recomputed_tokens,
            request.draft_savings,
        )
        rows = self._by_model[request.model]
        rows.extend(row)
        del rows[: -_HISTORY_REQUESTS * len(row)]

    def estimates(
        self, models: Sequence[tuple[ModelSettings, CostModel]], dial: float, replicas: int = 1
    ) -> dict[str, Estimates]:
        """Returns each model's current statistics of speed and traffic, by the model's name.

        Two values are common to all models, so that their requests can be ranked together: the mean
        work per request, and gamma, the rate at which the `boost` policy's head start falls with
        work. `dial` multiplies gamma. Embedding and reranking models are left out of both values if
        any model generates text, since their many tiny requests would erase every head start.
        """
        traffic = {model.name: self._traffic(model, cost) for model, cost in models}
        generating = [model.name for model, _ in models if model.kind == "generates"]
        counted = generating or list(traffic)
        counts = {name: len(self._completed_rows(name)) for name in counted}
        needs_prior = sum(counts.values()) < _PRIOR_UNTIL_REQUESTS
        all_sizes_s = []
        all_services_s = []
        for name in counted:
            count = None if needs_prior else counts[name]
            all_sizes_s.append(traffic[name].sizes_s[:count])
            all_services_s.append(traffic[name].services_s[:count])
        sizes_s = np.maximum(np.concatenate(all_sizes_s), 1e-9)
        mean_size_s = float(sizes_s.mean())
        mean_service_s = float(np.concatenate(all_services_s).mean())
        gamma = dial * decay_rate(sizes_s)
        return {
            model.name: Estimates(
                cost=cost,
                token_s=traffic[model.name].token_s,
                mean_size_s=mean_size_s,
                mean_service_s=mean_service_s,
                gamma=gamma,
                recompute_share=traffic[model.name].recompute_share,
                replicas=replicas,
                batch_size=traffic[model.name].batch_size,
                mean_cells=traffic[model.name].mean_cells,
                cell_s=_cell_s(cost, model) if model.auto_slots else 0.0,
            )
            for model, cost in models
        }

    def _completed_rows(self, model: str) -> Floats:
        return np.array(self._by_model[model]).reshape(-1, len(_Completed._fields))

    def _traffic(self, model: ModelSettings, cost: CostModel) -> _ModelTraffic:
        """Summarizes one model's completed requests, mixed with a prior while there are few."""
        rows = self._completed_rows(model.name)
        if len(rows) < _PRIOR_UNTIL_REQUESTS:
            step_s = cost.batch_s(1 if model.auto_slots else model.slots)
            prior_rows = [
                _Completed(_PRIOR_PROMPT_TOKENS, tokens, tokens * step_s, 0, 0)
                for tokens in _PRIOR_ANSWER_TOKENS
            ]
            rows = np.vstack([rows, prior_rows])
        prompts, outputs, services_s, recomputed, savings = rows.T
        outputs, services_s, savings = _outlier_scale_factors(outputs) * [
            outputs,
            services_s,
            savings,
        ]

        mean_cells = float(np.average(prompts + outputs / 2, weights=np.maximum(outputs, 1)))
        batch_size = model.slots
        if model.auto_slots:
            batch_size = max_throughput_batch_size(cost, model.slots, model.kv_tokens, mean_cells)
        token_s = max(cost.decode_step_s(batch_size, batch_size * mean_cells) / batch_size, 1e-9)
        recent = slice(-_RECOMPUTE_WINDOW_REQUESTS, None)
        recompute_share = float(recomputed[recent].sum() / max(1, prompts[recent].sum()))
        prefills_s = prompts * (cost.prefill_s + cost.pair_s * prompts / 2)
        decodes_s = np.clip(outputs - savings, MIN_TOKEN_COST * outputs, outputs) * token_s
        return _ModelTraffic(
            token_s, recompute_share, batch_size, mean_cells, prefills_s + decodes_s, services_s
        )


def _cell_s(cost: CostModel, model: ModelSettings) -> float:
    """Returns the seconds that one more token of context adds to the cost of each output token.

    One part is the attention over that token. The other is a share of the step's fixed time, in
    proportion to the KV cache taken, because a longer context leaves room for fewer requests.
    """
    return cost.context_s + cost.batch_s(1) / model.kv_tokens


def _outlier_scale_factors(outputs: Floats) -> Floats:
    """Returns a multiplier for each answer's length: below 1 to cap an outlier, and otherwise 1.

    Without the cap, one answer that looped until its context was full would skew the traffic
    statistics, and so the queue's order, for the next few thousand requests.
    """
    longest = max(LONG_ANSWER_TOKENS, _RUNAWAY_FACTOR * np.quantile(outputs, 0.9, method="lower"))
    return np.asarray(longest / np.maximum(outputs, longest), dtype=np.float64)
