"""What would be lost with a node's last cells. The least goes first."""

from __future__ import annotations

import math

from scheduler.core.cost_model import CostModel
from scheduler.core.kvcache.prefix_tree import SHARED, Node
from scheduler.core.kvcache.reuse_prediction import PRIOR_REUSE_FORECAST
from scheduler.core.request import ReplicaRequest

IDLE = 0
WANTED = 1
PROMISED = 2
CacheValue = tuple[int, float]

_PASSED_OVER_CHANCE = 0.02
_SHARED_S = 10.0  # a prefix of several conversations is taken to be wanted this soon, at first


class EvictionPolicy:
    def __init__(self, cost: CostModel, stateful: bool) -> None:
        self.cost = cost
        self.reuse = PRIOR_REUSE_FORECAST
        self.now = 0.0
        self.lru = False  # the least recently used goes first, whoever waits for it
        self.host_reservations: dict[
            ReplicaRequest, int
        ] = {}  # the paused that host memory has room for
        self._stateful = stateful

    def value(self, node: Node, start: int) -> CacheValue:
        """Of its cells from `start` on."""
        if node.claims and (wanting := [r for r, reach in node.claims.items() if reach > start]):
            if any(request in self.host_reservations for request in wanting):
                return PROMISED, 0.0
            if not self.lru:
                return WANTED, -min(request.rank[1] for request in wanting)
        if node.ref_count:
            return WANTED, math.inf
        if self._useless(node, start):
            return IDLE, -math.inf
        if self.lru:
            return IDLE, node.used_s
        idle_s = self.now - node.used_s
        density = self.reuse.density(node.kind, idle_s)
        if node.conversation == SHARED:
            density = max(density, 1 / (_SHARED_S + idle_s))
        elif node.passed_over:
            density *= _PASSED_OVER_CHANCE
        return IDLE, density * (self.cost.prompt_s(1, node.end) or 1.0)

    def should_offload(self, node: Node, start: int, worth: CacheValue, size: int) -> bool:
        """Whether to save its cells from `start` on, which take `size` of host memory."""
        if self._useless(node, start):
            return False
        chance = 1.0
        if worth[0] == IDLE and not (self.lru or node.conversation == SHARED):
            chance = _PASSED_OVER_CHANCE if node.passed_over else self.reuse.chances[node.kind]
        copy_s = self.cost.copy_s * size
        return copy_s <= chance * (self.cost.prompt_s(node.resident - start, start) - copy_s)

    def _useless(self, node: Node, start: int) -> bool:
        """Cells that lead to no checkpoint."""
        return self._stateful and not node.children and max(node.checkpoints, default=0) <= start
