"""The `fifo` policy: first in, first out."""

from scheduler.core.estimate.remaining_work import Estimates
from scheduler.core.queueing.policy import Policy, QueueView
from scheduler.core.request import Request


class Fifo(Policy):
    """Serves requests in order of arrival, as far as fair shares allow, and ignores predictions."""

    name = "fifo"
    promise = "Nobody is overtaken; a long request makes every short one wait."
    ages = True

    def key(self, request: Request, estimates: Estimates) -> float:
        return request.arrival_s

    def overtaking_cutoff_s(self, request: Request, estimates: Estimates) -> float:
        return request.arrival_s

    def wait_reason(self, request: Request, view: QueueView) -> str:
        return "in turn"
