"""Memory-constrained shortest first (Jaillet et al., arXiv 2502.07115)."""

import math

from scheduler.core.estimate.request_work import Estimates
from scheduler.core.queueing.policy import FOREVER, Policy, ReplicaView
from scheduler.core.request import ReplicaRequest, Request

# The paper takes its predictions as upper bounds. A pause catches the answers that pass this one.
_UPPER = 0.7


def _steps_left(request: Request) -> int:
    return (
        math.ceil(request.predicted_length.quantile(_UPPER, request.generated)) - request.generated
    )


class MemoryConstrained(Policy):
    name = "mc-sf"
    promise = "Shortest first, started only if memory will last; a long job's wait has no bound."

    def key(self, request: Request, estimates: Estimates) -> float:
        return _steps_left(request)

    def admits(self, request: ReplicaRequest, floor: ReplicaView) -> bool:
        """Whether the cells of those still running fit at every predicted completion step."""
        if len(floor.running) >= floor.slots:
            return False
        batch = [(_steps_left(r), r.tokens) for r in (request, *floor.running.values())]
        pool = floor.kv_cache
        twice = sum(r.tokens for r in floor.running.values()) - pool.running_cells
        cells_now = -twice - pool.shared_with_running(request)  # what is shared counts once
        for still_running, (steps, cells) in enumerate(sorted(batch, reverse=True), start=1):
            cells_now += cells
            if still_running > 1 and cells_now + still_running * (steps - 1) > pool.capacity:
                return False
        return True

    def steady_steps(self, floor: ReplicaView) -> int:
        # A start that is too early now may fit a little later.
        blocked_by_memory = len(floor.running) < floor.slots
        return max(1, floor.kv_cache.capacity // 256) if blocked_by_memory else FOREVER
