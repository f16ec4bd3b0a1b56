"""Puts the forecasts for each model together, as one queue."""

from __future__ import annotations

import heapq
from collections import defaultdict
from dataclasses import replace
from itertools import islice

from scheduler.core.eta.start_time import Forecaster
from scheduler.core.events import QueuePosition
from scheduler.core.queueing.policy import QueueView
from scheduler.core.replicas.replica_table import ReplicaTable
from scheduler.core.request import Request


class Forecasts:
    def __init__(self) -> None:
        self._forecasters = defaultdict[str, Forecaster](Forecaster)

    def of(self, request: Request) -> Forecaster:
        return self._forecasters[request.model]

    def places(
        self, view: QueueView, roster: ReplicaTable, most: int | None, quoted: bool
    ) -> tuple[QueuePosition, ...]:
        """Those with no time come last, and those of held tenants last of all."""
        running_s = sum(view.estimates_of(r.model).size_s(r) for r in view.running.values())
        each = []
        for model, terms in roster.terms.items():
            own = view.for_model(model, terms.slots)
            others_s = running_s + view.queue.work_s - own.queue.work_s
            instances = roster.of(model)
            is_away = bool(own.queue) and all(instance.state != "loaded" for instance in instances)
            room_in_s = self._room_in_s(view, roster) if is_away else (0.0, 0.0)
            each.append(
                self._forecasters[model].places(own, instances, most, quoted, others_s, room_in_s)
            )
        held = (QueuePosition(id, "held", view.now, view.now) for id in sorted(view.queue.held))
        merged = heapq.merge(
            *each, key=lambda place: (place.starts_in_s(view.now) is None, place.earliest_s)
        )
        return tuple(islice((*merged, *held), most))

    def _room_in_s(self, view: QueueView, roster: ReplicaTable) -> tuple[float, float]:
        """Under a policy that never pauses, a model leaves only once its answers have ended."""
        instances = roster.seats.values()
        if view.policy.pauses or any(instance.state == "loading" for instance in instances):
            return 0.0, 0.0
        drains_s = (
            self._forecasters[instance.model].drained_in_s(
                replace(
                    view.for_model(instance.model, instance.slots),
                    running=instance.running,
                    replicas=1,
                )
            )
            for instance in instances
            if instance.state == "loaded" and not instance.settings.pinned
        )
        return min(drains_s, default=(0.0, 0.0))
