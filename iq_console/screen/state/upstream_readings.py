"""Keeps the concurrency limit and the load that each working upstream has reported last."""

from __future__ import annotations

from collections.abc import Set

from scheduler.core.events import Sample, UpstreamGauges


class UpstreamReadings:
    """The latest gauges of each upstream, for each model that it has reported on."""

    def __init__(self) -> None:
        # The keys are the upstream and then the model. The latest model comes last.
        self._gauges: dict[str, dict[str, UpstreamGauges]] = {}

    def add(self, sample: Sample) -> None:
        assert sample.upstream is not None
        by_model = self._gauges.setdefault(sample.replica, {})
        by_model.pop(sample.model, None)
        by_model[sample.model] = sample.upstream

    def forget(self, upstream: str) -> None:
        self._gauges.pop(upstream, None)

    def latest(self, upstream: str) -> UpstreamGauges | None:
        """Returns an upstream's latest gauges, for whichever of its models."""
        return next(reversed(self._gauges.get(upstream, {}).values()), None)

    def highest_kv_used(self) -> float | None:
        """Returns the fullest KV cache's fraction in use, or None if no upstream tells its own."""
        latest = filter(None, map(self.latest, self._gauges))
        return max((one.kv_used for one in latest if one.kv_used is not None), default=None)

    def of_model(self, model: str) -> dict[str, UpstreamGauges]:
        """Returns a model's gauges on each upstream that has reported on it."""
        return {name: gauges[model] for name, gauges in self._gauges.items() if model in gauges}

    def total_slots(self, models: Set[str]) -> int:
        """Sums some models' limits. For no models, it sums the latest limit of each upstream."""
        total = 0
        for by_model in self._gauges.values():
            counted = by_model.keys() & models if models else list(by_model)[-1:]
            total += sum(by_model[model].slots for model in counted)
        return total
