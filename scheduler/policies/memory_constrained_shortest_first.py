"""The `mc-sf` policy: memory-constrained shortest first (Jaillet et al., arXiv 2502.07115)."""

import math

from scheduler.core.estimate.remaining_work import Estimates
from scheduler.core.queueing.policy import FOREVER, Policy, ReplicaView
from scheduler.core.request import ReplicaRequest, Request

# The paper takes predictions as upper bounds. This quantile stands in for one, and preemption
# catches the answers that run past it.
_UPPER_BOUND_QUANTILE = 0.7


class MemoryConstrained(Policy):
    """Starts the shortest predicted answer, but only if the batch will never outgrow the KV cache.

    Every running request grows by one token in each step, so memory use peaks just as a request
    finishes. It is therefore enough to check the step at which each is predicted to finish.
    """

    name = "mc-sf"
    promise = (
        "Shortest first, started only if memory will last; a long request's wait has no bound."
    )

    def key(self, request: Request, estimates: Estimates) -> float:
        return _max_steps_left(request)

    def admits(self, request: ReplicaRequest, view: ReplicaView) -> bool:
        if len(view.running) >= view.slots:
            return False
        cache = view.kv_cache
        running = view.running.values()
        shared_cells = sum(other.tokens for other in running) - cache.running_cells
        shared_cells += cache.shared_with_running(request)
        longest_first = sorted(
            ((_max_steps_left(member), member.tokens) for member in (request, *running)),
            reverse=True,
        )
        cells_now = -shared_cells  # A shared prefix takes its cells only once.
        # When each request finishes, only it and the longer ones before it are still running.
        for still_running, (steps, cells) in enumerate(longest_first, start=1):
            cells_now += cells
            if still_running > 1 and cells_now + still_running * (steps - 1) > cache.capacity:
                return False
        return True

    def steady_steps(self, view: ReplicaView) -> int:
        if len(view.running) >= view.slots:
            return FOREVER
        # A slot is free, so memory blocks the next request, which may fit a few steps from now.
        return max(1, view.kv_cache.capacity // 256)


def _max_steps_left(request: Request) -> int:
    upper_bound = request.predicted_length.quantile(_UPPER_BOUND_QUANTILE, request.generated)
    return math.ceil(upper_bound) - request.generated
