"""FIFO that keeps a share of memory free, and restarts what overflows (arXiv 2502.07115)."""

from scheduler.core.queueing.policy import ReplicaView
from scheduler.core.request import ReplicaRequest
from scheduler.policies.fifo import Fifo

_KEPT_FREE = 0.2


class Protect(Fifo):
    name = "protect"
    promise = "Arrival order with a fifth of memory kept free; what overflows loses its work."
    restarts = True

    def admits(self, request: ReplicaRequest, floor: ReplicaView) -> bool:
        left = floor.kv_cache.cells_left_after(request)
        return not floor.running or left >= _KEPT_FREE * floor.kv_cache.capacity
