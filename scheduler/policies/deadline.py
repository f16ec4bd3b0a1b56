"""Boost order, but a first token that would be late moves up (after QLM, arXiv 2407.00047)."""

from collections.abc import Iterator
from itertools import islice, takewhile

from scheduler.core.estimate.request_work import Estimates
from scheduler.core.queueing.policy import QueueView, ReplicaView
from scheduler.core.request import Request, Tier
from scheduler.policies.boost import Boost

# Bounds on one review. A request further back than the first is taken to be late.
_ESTIMATED = 32
_REVIEWED = 16
_REVIEW_STEPS = 8


def _latest_start_s(request: Request, view: QueueView) -> float:
    step_s = view.estimates.step_s
    return (
        request.spec.ttft_deadline_s - view.estimates_of(request.model).prefill_s(request) - step_s
    )


class Deadline(Boost):
    name = "deadline"
    promise = "As boost, but rescues first tokens that would be late; not the rest of the answer."

    def key(self, request: Request, estimates: Estimates) -> float:
        urgent = request.promoted and not request.generated
        return request.spec.ttft_deadline_s if urgent else super().key(request, estimates)

    def tier(self, request: Request) -> Tier:
        if request.promoted and request.generated:
            # One token and then silence would meet the objective and help nobody.
            in_time = request.generated < request.predicted_length.quantile(0.5)
            return Tier.SHELTERED if in_time else Tier.NORMAL
        return super().tier(request)

    def review(self, view: QueueView) -> Iterator[Request]:
        estimates = view.estimates
        queue = view.queue
        sizes = [view.estimates_of(r.model).size_s(r) for r in view.running.values()]
        start_s = view.now + min(sizes, default=0.0) * len(sizes) / view.replicas
        starts = {}
        for request in islice(queue.in_order(), _ESTIMATED):
            starts[request.id] = start_s
            start_s += queue.size_s(request) / view.replicas
        # The estimate can be wrong, so the last moments before the deadline also count as late.
        margin_s = 2 * _REVIEW_STEPS * estimates.step_s
        for (_, service_class), lane in queue.by_account.items():
            objective_s = view.settings.service_class(service_class).first_token_s
            for request in islice(lane.unpromoted_since(view.now - objective_s), _REVIEWED):
                latest_s = _latest_start_s(request, view)
                late = starts.get(request.id, latest_s) > latest_s - margin_s
                if late and latest_s >= view.now and not request.generated:
                    yield request
            overdue = takewhile(lambda r: r.rank[:2] < (Tier.PROMOTED, view.now), lane.by_rank)
            yield from (r for r in overdue if r.rank[0] is Tier.PROMOTED)

    def steady_steps(self, floor: ReplicaView) -> int:
        return _REVIEW_STEPS

    def wait_reason(self, request: Request, view: QueueView) -> str:
        return "due" if request.rank[0] is Tier.PROMOTED else super().wait_reason(request, view)
