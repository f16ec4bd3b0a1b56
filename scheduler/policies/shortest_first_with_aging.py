"""The `adaptive` policy: shortest expected job first, with aging against starvation."""

from collections.abc import Iterator
from itertools import takewhile

from scheduler.core.estimate.remaining_work import Estimates
from scheduler.core.queueing.policy import Policy, QueueView
from scheduler.core.request import Request


class ShortestFirstWithAging(Policy):
    """Serves the request with the least expected work first, unless another has waited too long.

    The limit on waiting is `Settings.patience` times the mean service time of recent requests,
    whatever a request's own length. Requests that have waited longer are promoted ahead of the
    rest, in order of arrival.
    """

    name = "adaptive"
    promise = "As sejf, but a long wait promotes a request; under heavy load it decays into fifo."

    def key(self, request: Request, estimates: Estimates) -> float:
        return request.arrival_s if request.promoted else estimates.size_s(request)

    def review(self, view: QueueView) -> Iterator[Request]:
        cutoff_s = view.now - view.settings.patience * view.estimates.mean_service_s
        for queue in view.queue.by_account.values():
            yield from takewhile(lambda request: request.arrival_s < cutoff_s, queue.unpromoted)

    def wait_reason(self, request: Request, view: QueueView) -> str:
        return "aged" if request.promoted else ""
