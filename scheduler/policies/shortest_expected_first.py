"""The `sejf` policy: shortest expected job first."""

from scheduler.core.estimate.remaining_work import Estimates
from scheduler.core.queueing.policy import Policy
from scheduler.core.request import Request


class ShortestExpectedFirst(Policy):
    """Starts the request with the least expected work, and never preempts for a smaller one."""

    name = "sejf"
    promise = "Shortest expected job first, for a low mean; a long request's wait has no bound."

    def key(self, request: Request, estimates: Estimates) -> float:
        return estimates.size_s(request)
