"""Merges the estimated start times of every model's requests into the queue that users see."""

from __future__ import annotations

import heapq
from collections import defaultdict
from dataclasses import replace
from itertools import chain, islice

from scheduler.core.eta.start_time import (
    StartTimeEstimator,
    SwapDelay,
    drain_range_s,
    next_free_slot_s,
    predictable_instances,
)
from scheduler.core.events import QueuePosition
from scheduler.core.queueing.policy import QueueView
from scheduler.core.replicas.replica_table import ReplicaTable
from scheduler.core.request import Request


class QueueEta:
    """Answers the dispatcher's questions about start times, with an estimator for each model."""

    def __init__(self, replicas: ReplicaTable) -> None:
        self._replicas = replicas
        self._estimators = defaultdict[str, StartTimeEstimator](StartTimeEstimator)

    def note_arrival(self, request: Request) -> None:
        self._estimators[request.model].note_arrival(request)

    def forget_eta(self, request: Request) -> None:
        """Forgets the start time quoted for a request, so that it does not calibrate later quotes.

        Call it when the request ends, or when its predicted length or the scheduling policy
        changes.
        """
        self._estimators[request.model].forget_eta(request)

    def score_eta(self, request: Request, now: float) -> bool | None:
        """Returns whether a request started inside the first time range quoted for its start.

        Both an early and a late start give False, and None means that no range was quoted. The call
        also forgets that range, and recalibrates later ones.
        """
        return self._estimators[request.model].score_eta(request, now)

    def can_estimate(self, request: Request, view: QueueView) -> bool:
        """Returns whether a request's start time can be estimated.

        It cannot while the operator has paused the queue or the request's tenant, or the server is
        draining. Nor can it if every replica is draining or has trouble loading the model.
        """
        instances = predictable_instances(self._replicas.instances_of(request.model), view)
        return bool(instances) and not view.queue.is_held(request)

    def next_free_slot_s(self, model: str, view: QueueView) -> float:
        """Returns the median time until one of a model's slots becomes free."""
        return next_free_slot_s(self._view_of(model, view))

    def _view_of(self, model: str, view: QueueView) -> QueueView:
        settings = self._replicas.sized_model(model)
        if not self._replicas.has_upstreams:
            return view.for_model(model, settings.slots)
        serving = sum(not instance.draining for instance in self._replicas.instances_of(model))
        return view.for_model(model, settings.slots, max(1, serving))

    def positions(
        self, view: QueueView, limit: int | None, quoted: bool
    ) -> tuple[QueuePosition, ...]:
        """Returns the first `limit` waiting requests, in order of their estimated start times.

        Requests with no estimate come after the others, and those of tenants that the operator has
        paused come last. With `quoted`, the estimates are kept, to be compared with the real
        starts.
        """
        running = view.running.values()
        running_s = sum(view.estimates_of(request.model).size_s(request) for request in running)
        by_model = []
        for model in self._replicas.models:
            model_view = self._view_of(model, view)
            instances = self._replicas.instances_of(model)
            needs_load = bool(model_view.queue) and all(
                each.state != "loaded" for each in instances
            )
            delay = SwapDelay(
                other_work_s=running_s + view.queue.work_s - model_view.queue.work_s,
                drain_range_s=self._soonest_unload_range_s(view) if needs_load else (0.0, 0.0),
            )
            estimator = self._estimators[model]
            by_model.append(estimator.positions(model_view, instances, limit, quoted, delay))

        def start_order(position: QueuePosition) -> tuple[bool, float]:
            return position.starts_in_s(view.now) is None, position.earliest_s

        held = (QueuePosition(id, "held", view.now, view.now) for id in sorted(view.queue.held))
        return tuple(islice(chain(heapq.merge(*by_model, key=start_order), held), limit))

    def _soonest_unload_range_s(self, view: QueueView) -> tuple[float, float]:
        """Returns an 80% interval for the seconds until some loaded model can be swapped out.

        A policy that never preempts must let the model's running requests finish first. The result
        is (0, 0) if the policy preempts, or if a model is already loading.
        """
        instances = [each for each in self._replicas.instances() if not each.is_upstream]
        if view.policy.pauses or any(instance.state == "loading" for instance in instances):
            return 0.0, 0.0
        ranges_s = []
        for instance in instances:
            if instance.state == "loaded" and not instance.settings.pinned:
                model_view = view.for_model(instance.model, instance.slots)
                instance_view = replace(model_view, running=instance.running, replicas=1)
                ranges_s.append(drain_range_s(instance_view))
        return min(ranges_s, default=(0.0, 0.0))
