"""Shortest expected job first."""

from scheduler.core.estimate.request_work import Estimates
from scheduler.core.queueing.policy import Policy
from scheduler.core.request import Request


class ShortestExpectedFirst(Policy):
    name = "sejf"
    promise = "Shortest expected job first, for a low mean; a long job's wait has no bound."

    def key(self, request: Request, estimates: Estimates) -> float:
        return estimates.size_s(request)
