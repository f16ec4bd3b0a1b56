"""Decides when to recompute the statistics of recent traffic by which requests are ranked.

New statistics mean sorting the whole queue again, so a long queue gets them less often.
"""

from __future__ import annotations

from scheduler.core.estimate.remaining_work import Estimates, TrafficHistory
from scheduler.core.events import Arrived
from scheduler.core.queueing.policy import QueueView
from scheduler.core.replicas.replica_table import ReplicaTable
from scheduler.core.request import DispatcherRequest

# The estimates go stale after an eighth more answers than were seen before, or after this many.
_MAX_ANSWERS_BETWEEN_REFRESHES = 64
# Between two sorts, the replicas take at least one step for each this many queued requests.
_REQUESTS_SORTED_PER_STEP = 16
# For each queued request beyond this many, they take two steps.
_LONG_QUEUE = 256


class EstimateRefresher:
    """Keeps a history of completed requests, and recomputes `Estimates` from it when due.

    `Estimates` are the statistics of a model's speed and recent traffic by which the scheduling
    policy ranks waiting requests.
    """

    def __init__(self, replicas: ReplicaTable) -> None:
        self._replicas = replicas
        self._history = TrafficHistory()
        self._latest: dict[str, Estimates] = {}
        self.is_stale = False
        self._steps_since_sort = 0

    def compute(self, dial: float) -> dict[str, Estimates]:
        """Computes each model's statistics of speed and recent traffic, by the model's name.

        While every model has been removed, the last statistics stand, since the queue needs some.
        """
        replicas = self._replicas
        models = [(replicas.sized_model(name), replicas.cost_of(name)) for name in replicas.models]
        if models:
            self._latest = self._history.estimates(models, dial, max(1, replicas.serving_count))
        return self._latest

    def refresh_if_due(self, view: QueueView, dial: float) -> dict[str, Estimates] | None:
        """Returns each model's recomputed statistics for ranking requests, if they are due.

        It returns None if they are not due, or are so close to those in use that sorting the queue
        again is not worthwhile.
        """
        if not self.is_stale:
            return None
        queued = len(view.queue)
        rest_steps = max(queued // _REQUESTS_SORTED_PER_STEP, 2 * (queued - _LONG_QUEUE))
        if self._steps_since_sort < rest_steps:
            return None
        self.is_stale = False
        estimates = self.compute(dial)
        if all(new.is_close_to(view.estimates_of(model)) for model, new in estimates.items()):
            return None
        return estimates

    def usual_token_cost(self, arrival: Arrived, model: str) -> float:
        """Returns a new request's expected time per token, where 1 is the time without speculation.

        The estimate comes from how much speculative decoding sped up the tenant's recent answers.
        """
        return self._history.draft_savings.expected_token_cost(arrival, model)

    def note_completed(self, request: DispatcherRequest) -> None:
        self._history.add(request)
        completed = self._history.completed
        if completed % min(_MAX_ANSWERS_BETWEEN_REFRESHES, 1 + completed // 8) == 0:
            self.is_stale = True

    def note_capacity_changed(self) -> None:
        """Marks the statistics that rank requests as due to be recomputed.

        It is called when the number of replicas or their speed has changed.
        """
        self.is_stale = True

    def note_steps(self, steps: int) -> None:
        self._steps_since_sort += steps

    def note_sorted(self) -> None:
        self._steps_since_sort = 0
