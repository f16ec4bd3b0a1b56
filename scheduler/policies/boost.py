"""Boost (Yu and Scully, arXiv 2404.08826), with a Gittins index as the size."""

from scheduler.core.estimate.request_work import Estimates
from scheduler.core.queueing.policy import Policy, QueueView
from scheduler.core.request import Request


class Boost(Policy):
    name = "boost"
    promise = "Short jobs get a head start, but never beyond the window; long ones may be paused."
    pauses = True
    ages = True

    def key(self, request: Request, estimates: Estimates) -> float:
        return request.arrival_s - estimates.boost_s(estimates.gittins_index_s(request))

    def overtaking_cutoff_s(self, request: Request, estimates: Estimates) -> float:
        return min(
            super().overtaking_cutoff_s(request, estimates), request.arrival_s + estimates.window_s
        )

    def wait_reason(self, request: Request, view: QueueView) -> str:
        if view.now - request.rank[1] > view.estimates.window_s:
            return "aged"
        return super().wait_reason(request, view)
