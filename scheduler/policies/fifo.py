"""First in, first out."""

from scheduler.core.estimates import Estimates
from scheduler.core.policy import Policy, View
from scheduler.core.request import Request


class Fifo(Policy):
    name = "fifo"
    promise = "Nobody is overtaken; a long job makes every short one wait."
    ages = True

    def key(self, request: Request, estimates: Estimates) -> float:
        return request.arrival_s

    def bars_from_s(self, request: Request, estimates: Estimates) -> float:
        return request.arrival_s

    def reason(self, request: Request, view: View) -> str:
        return "in turn"
