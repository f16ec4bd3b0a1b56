"""Estimates what an upstream's KV cache holds, and what starting a request would evict from it.

An upstream evicts its least recently used prefixes. With more agents than its cache can hold, that
evicts each conversation just before its next turn. So a turn that misses the cache is held back
while it would evict conversations that are about to continue (after CONCUR, arXiv 2601.22705).
"""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator

from msgspec.structs import replace

from scheduler.core.cost_model import CostModel
from scheduler.core.events import UpstreamUsage
from scheduler.core.kvcache.manager import KVCacheManager
from scheduler.core.kvcache.prefix_tree import PrefixNode
from scheduler.core.kvcache.reuse_prediction import FIRST_TURN
from scheduler.core.queueing.policy import FOREVER
from scheduler.core.request import ReplicaRequest
from scheduler.core.settings import NO_KV_CACHE, Settings

# Space is kept for this quantile of an answer's length. It is low, since an upstream's occasional
# preemption costs less than the idle space that too long a prediction would leave.
_GROWTH_QUANTILE = 0.25
# This one applies where a full cache fails every running request instead.
_SAFE_GROWTH_QUANTILE = 0.99
# A turn misses the cache if it finds less than this share of its prompt there.
_HIT_SHARE = 0.5
# An idle conversation counts by its chance of continuing within this time, if that is not low.
_SOON_S = 10.0
_MIN_CHANCE = 0.2
# A shorter prompt is no agent's. Its count, mostly its chat template's, also tells little.
_SHORT_PROMPT_TOKENS = 256
_MOST_TOKEN_RATIO = 4.0  # A token is estimated at four bytes, and has at least one.
# The estimate of the cache's size moves by this factor when a hit or a miss contradicts it.
_SIZE_STEP = 1.2
# However large the cache is, only this many idle prompts and tokens are remembered.
_MAX_IDLE_PROMPTS = 128
_MAX_TOKENS = 16 << 20


class UpstreamCache(KVCacheManager):
    """A prefix tree of the prompts that were sent, evicted in the order in which an upstream does.

    It has no capacity of its own, since a prompt is never refused on an estimate.
    """

    def __init__(self, settings: Settings, cost: CostModel) -> None:
        unlimited = replace(
            settings, kv_tokens=NO_KV_CACHE, host_tokens=0, cached_prefixes=FOREVER, pause=None
        )
        super().__init__(unlimited, cost)
        self.kv_tokens = settings.kv_tokens  # The size that the upstream tells.
        self.max_prompts = FOREVER  # How many prompts it keeps, if it keeps one in each slot.
        self.overflow_fails = False  # This is so for llama-server, whose slots share no prefix.
        self._token_ratio = 1.0  # The upstream's count of a prompt, over the estimate.
        self._size_ratio = 1.0  # What it keeps, perhaps in host memory too, over `kv_tokens`.

    @property
    def _kept_tokens(self) -> float:
        return self.kv_tokens * self._size_ratio / self._token_ratio

    def set_conditions(self, now: float, cost: CostModel, lru: bool) -> None:
        super().set_conditions(now, cost, lru=True)

    def learn(self, request: ReplicaRequest, usage: UpstreamUsage) -> None:
        """Corrects the estimates of sizes by the upstream's counts of a request's prompt."""
        if not usage.prompt_tokens or request.prompt_tokens < _SHORT_PROMPT_TOKENS:
            return
        ratio = min(_MOST_TOKEN_RATIO, max(0.5, usage.prompt_tokens / request.prompt_tokens))
        self._token_ratio += (ratio - self._token_ratio) / 8
        if usage.cached_tokens is not None and request.spec.pace != FIRST_TURN:
            surprise = usage.cached_tokens / usage.prompt_tokens - _cached_share(request)
            if abs(surprise) > _HIT_SHARE:
                size_ratio = self._size_ratio * _SIZE_STEP ** math.copysign(1, surprise)
                self._size_ratio = min(1000.0, max(0.1, size_ratio))

    def note_overflow(self, kv_tokens: int, running: Collection[ReplicaRequest]) -> None:
        """Corrects the estimate of prompts' sizes, since these requests have filled `kv_tokens`."""
        in_prompts = kv_tokens - sum(request.generated for request in running)
        ratio = in_prompts / max(1, sum(request.prompt_tokens for request in running))
        self._token_ratio = max(self._token_ratio, min(ratio, _MOST_TOKEN_RATIO))

    def evict(self) -> None:
        """Drops the prefixes that the upstream has probably evicted by now."""
        max_prompts = min(self.max_prompts, len(self._allocations) + _MAX_IDLE_PROMPTS)
        for node, start in list(self._victims(min(self._kept_tokens, _MAX_TOKENS), max_prompts)):
            self.store.truncate(node, start)

    def has_space(self, request: ReplicaRequest, running: Collection[ReplicaRequest]) -> bool:
        """Returns whether the KV cache should hold the batch for as long as `request` is in it."""
        if not running or self.kv_tokens >= NO_KV_CACHE:
            return True
        own_steps = self._steps_left(request)
        batch = (request, *running)
        ends = sorted((self._steps_left(each), self._true_tokens(each)) for each in batch)
        unshared = 1.0  # A prefix that requests share is in the cache only once.
        if not self.overflow_fails:
            cells = self.capacity - self.cells_left_after(request)
            unshared = cells / max(1, sum(each.tokens for each in batch))
        used = unshared * sum(tokens for _, tokens in ends)
        # Use peaks just as a request ends.
        for ended, (steps, tokens) in enumerate(ends):
            if steps > own_steps:
                break
            if used + steps * (len(ends) - ended) > self.kv_tokens:
                return False
            used -= unshared * tokens
        return True

    def _true_tokens(self, request: ReplicaRequest) -> float:
        return request.prompt_tokens * self._token_ratio + request.generated

    def _steps_left(self, request: ReplicaRequest) -> float:
        share = _SAFE_GROWTH_QUANTILE if self.overflow_fails else _GROWTH_QUANTILE
        return request.predicted_length.quantile(share, request.generated) - request.generated

    def recompute_s(self, request: ReplicaRequest) -> float:
        """Returns the prefill that a cold turn is expected to cost the conversations it evicts."""
        if _cached_share(request) >= _HIT_SHARE or request.prompt_tokens < _SHORT_PROMPT_TOKENS:
            return 0.0
        recompute_s = 0.0
        new_tokens = request.tokens - request.cached_tokens
        for node, start in self._victims(self._kept_tokens - new_tokens, self.max_prompts - 1):
            start = min(node.end, max(start, node.claims.get(request, 0)))  # Its own hit stays.
            tokens_s = self.eviction.cost.prompt_s(node.end - start, start)
            recompute_s += self._reuse_chance(node, start) * tokens_s
        return recompute_s

    def _reuse_chance(self, node: PrefixNode, start: int) -> float:
        """Returns the chance that a node is soon wanted from `start` on, or 0 if that is low."""
        if any(end > (start + node.end) / 2 for end in node.claims.values()):
            return 1.0
        idle_s = self.eviction.now - node.last_used_s
        chance = _SOON_S * self.eviction.reuse.hit_density(node.turn_kind, idle_s)
        return 0.0 if chance < _MIN_CHANCE or node.is_abandoned else min(1.0, chance)

    def _victims(self, tokens: float, prompts: int) -> Iterator[tuple[PrefixNode, int]]:
        """Yields the nodes that go if only so much is kept, each with where its loss begins."""
        excess_tokens = self.used - tokens
        if excess_tokens <= 0 and self.store.sequence_count <= prompts:
            return
        nodes = self.store.resident_nodes()
        # An abandoned branch was overwritten by its conversation's next turn, in the same slot.
        leaves = {node for node in nodes if node.seq_id and not node.is_abandoned}
        excess_prompts = len(leaves) - prompts
        idle = (node for node in nodes if not node.ref_count)
        overwritten_s = -math.inf  # A prompt's nodes were all last used at the same time.
        for node in sorted(idle, key=lambda node: (node.last_used_s, -node.start)):
            if node in leaves and excess_prompts > 0:
                excess_prompts -= 1
                overwritten_s = node.last_used_s
            if node.last_used_s == overwritten_s or (node.is_abandoned and excess_prompts > 0):
                yield node, node.start
            elif excess_tokens > 0:
                yield node, max(node.start, node.end - math.ceil(excess_tokens))
            excess_tokens -= node.end - node.start


def _cached_share(request: ReplicaRequest) -> float:
    return request.cached_tokens / max(1, request.prompt_tokens)
