"""The default policy, `boost`: arrival order, with a bounded head start for short requests."""

from scheduler.core.estimate.remaining_work import Estimates
from scheduler.core.queueing.policy import Policy, QueueView
from scheduler.core.request import Request


class Boost(Policy):
    """Serves requests by arrival time less a head start (Yu and Scully, arXiv 2404.08826).

    The head start, or boost, is larger the less work a request has left by its Gittins index, so
    short requests overtake long ones. No boost exceeds `Estimates.window_s`, so a long request is
    overtaken for a bounded time. The index rises when an answer outlives its predicted length, and
    the answer may then be preempted.
    """

    name = "boost"
    promise = (
        "Short requests get a head start, but never beyond the window; long ones may be preempted."
    )
    pauses = True
    ages = True

    def key(self, request: Request, estimates: Estimates) -> float:
        return request.arrival_s - estimates.boost_s(estimates.gittins_index_s(request))

    def overtaking_cutoff_s(self, request: Request, estimates: Estimates) -> float:
        window_end_s = request.arrival_s + estimates.window_s
        return min(super().overtaking_cutoff_s(request, estimates), window_end_s)

    def wait_reason(self, request: Request, view: QueueView) -> str:
        _, boosted_arrival_s, _ = request.rank
        if view.now - boosted_arrival_s > view.estimates.window_s:
            return "aged"  # No newcomer can overtake it any more.
        return ""
