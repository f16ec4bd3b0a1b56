"""Decides the order of eviction from the prefix cache, and what is offloaded to host memory.

Unused prefixes go first, by the time to recompute a token times the chance that it is soon reused
(after Continuum, arXiv 2511.02230). Then go the prefixes that waiting requests would hit, from the
worst-ranked request's on. Preempted requests that were promised host memory lose their cache last.
"""

from __future__ import annotations

import math
from collections.abc import Mapping

from scheduler.core.cost_model import CostModel
from scheduler.core.kvcache.prefix_tree import SHARED, PrefixNode
from scheduler.core.kvcache.reuse_prediction import PRIOR_REUSE_FORECAST
from scheduler.core.request import ReplicaRequest

# The value of some cells is one of these levels, and then a score. The lowest is evicted first.
CacheValue = tuple[int, float]
IDLE = 0
WANTED = 1  # A waiting or running request will use the cells.
RESERVED = 2  # The cells are a preempted request's, which was promised host memory for them.

IN_USE_VALUE: CacheValue = (WANTED, math.inf)
RESERVED_VALUE: CacheValue = (RESERVED, 0.0)

# This is the chance of reuse of a branch that its conversation has abandoned.
_ABANDONED_CHANCE = 0.02
# A prefix that several conversations share is expected to be reused this soon after its last use.
_SHARED_REUSE_S = 10.0


class EvictionPolicy:
    """Scores cached prefixes by what evicting them would lose. The lowest is evicted first.

    `host_reservations` has the preempted requests that were promised host memory for their cache.
    """

    def __init__(
        self,
        cost: CostModel,
        needs_checkpoints: bool,
        host_reservations: Mapping[ReplicaRequest, int],
    ) -> None:
        self.cost = cost
        self.reuse = PRIOR_REUSE_FORECAST
        self.now = 0.0
        self.lru = False  # Evict the least recently used, even if a waiting request wants it.
        self._host_reservations = host_reservations
        self._needs_checkpoints = needs_checkpoints

    def value(self, node: PrefixNode, start: int) -> CacheValue:
        """Returns the eviction sort key of a node's cached tokens from position `start` on.

        The key is a level and a score, and the lowest key is evicted first. Tokens that no request
        needs have the lowest level, and score their chance of reuse times the time to recompute
        one.
        """
        if node.claims:
            claimants = [request for request, end in node.claims.items() if end > start]
            if any(request in self._host_reservations for request in claimants):
                return RESERVED_VALUE
            if claimants and not self.lru:
                return WANTED, -min(request.rank[1] for request in claimants)
        if node.ref_count:
            return IN_USE_VALUE
        if self._is_unusable(node, start):
            return IDLE, -math.inf
        if self.lru:
            return IDLE, node.last_used_s
        idle_s = self.now - node.last_used_s
        density = self.reuse.hit_density(node.turn_kind, idle_s)
        if node.conversation == SHARED:
            density = max(density, 1 / (_SHARED_REUSE_S + idle_s))
        elif node.is_abandoned:
            density *= _ABANDONED_CHANCE
        return IDLE, density * (self.cost.prompt_s(1, node.end) or 1.0)

    def should_offload(self, node: PrefixNode, start: int, value: CacheValue, size: int) -> bool:
        """Returns True to copy evicted KV cache to host memory, or False to drop it.

        It weighs the copy's time against the recomputing that the copy is likely to save. The
        evicted tokens are the node's from position `start` on. `value` is their eviction sort key,
        and `size` is the host memory that they would take, counted in tokens.
        """
        if self._is_unusable(node, start):
            return False
        level, _ = value
        if level != IDLE or self.lru or node.conversation == SHARED:
            reuse_chance = 1.0
        elif node.is_abandoned:
            reuse_chance = _ABANDONED_CHANCE
        else:
            reuse_chance = self.reuse.chances[node.turn_kind]
        copy_s = self.cost.copy_s * size
        recompute_s = self.cost.prompt_s(node.resident - start, start)
        return copy_s <= reuse_chance * (recompute_s - copy_s)

    def _is_unusable(self, node: PrefixNode, start: int) -> bool:
        """Returns whether a recurrent model has no saved state from which to reuse these tokens."""
        if not self._needs_checkpoints or node.children:
            return False
        return max(node.checkpoints, default=0) <= start
