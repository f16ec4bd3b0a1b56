"""Says which requests are too long for every replica that is left, and have waited enough."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from scheduler.core.replicas.model_instance import ModelInstance, group_by_model
from scheduler.core.replicas.replica_table import ReplicaTable
from scheduler.core.request import Request

OVERSIZED_WAIT_S = 60.0  # time for a larger replica to come back


class OversizedRequests:
    def __init__(self) -> None:
        self._cramped: dict[
            str, tuple[ModelInstance, float]
        ] = {}  # a model's largest pool, and since when

    def follow(self, roster: ReplicaTable, now: float) -> None:
        was = self._cramped
        self._cramped = {}
        for model, instances in group_by_model(
            s for s in roster.seats.values() if not s.draining
        ).items():
            largest = max(instances, key=lambda instance: instance.kv_tokens)
            if largest.kv_tokens < largest.settings.kv_tokens:
                self._cramped[model] = largest, was[model][1] if model in was else now

    def due(self, requests: Iterable[Request], now: float) -> Iterator[tuple[Request, str]]:
        """Each with the reason for its failure."""
        for model, (largest, since_s) in self._cramped.items():
            why = f"the replicas that are left hold only {largest.kv_tokens} tokens"
            for request in list(requests) if now >= since_s + OVERSIZED_WAIT_S else ():
                if request.model == model and not (request.replica or largest.can_fit(request)):
                    yield request, why
