"""Works out a server's slots and KV cache, over its local models and its upstreams."""

from __future__ import annotations

from collections import Counter
from statistics import fmean

from msgspec.structs import replace

from iq_console.screen.state.dashboard import UNCONTENDED_WAIT_REASONS, DashboardState
from scheduler.core.settings import BatchLimit, Settings


def model_settings(dashboard: DashboardState, name: str) -> Settings:
    """Returns the run's settings, with one model's slots and its number of working replicas."""
    assert dashboard.request_log.header is not None
    settings = dashboard.request_log.header.settings
    model = next((one.settings for one in dashboard.models() if one.name == name), None)
    if model is None:
        return settings
    if not model.upstreams:
        replicas = dashboard.request_log.serving_replicas
        return replace(settings, slots=model.slots, auto_slots=model.auto_slots, replicas=replicas)
    limits = [gauges.slots for gauges in dashboard.upstream_readings.of_model(name).values()] or [1]
    return replace(settings, slots=round(fmean(limits)), auto_slots=False, replicas=len(limits))


def total_kv_tokens(dashboard: DashboardState) -> int:
    """Returns the size of the KV cache in tokens, summed over all models and replicas."""
    header = dashboard.request_log.header
    return dashboard.last_sample.kv_tokens or (header.settings.kv_tokens if header else 1)


def kv_used_fraction(dashboard: DashboardState) -> float | None:
    """Returns the fraction of the KV cache that running requests hold, or None if it is unknown.

    On a server with only upstreams, it is the highest that any of them tells.
    """
    log = dashboard.request_log
    if log.has_only_upstreams:
        return dashboard.upstream_readings.highest_kv_used()
    if log.all_replicas_down:
        return 0.0
    return dashboard.last_sample.kv_running / total_kv_tokens(dashboard)


def _busy_models(dashboard: DashboardState) -> set[str]:
    """Returns the names of the models that have requests in flight."""
    waited_for = {model for _, model, _ in dashboard.waiting_counts()}
    return waited_for | {record.arrival.model for record in dashboard.running()}


def total_slots(dashboard: DashboardState) -> int:
    """Returns the number of requests that the loaded models can run at once.

    If several models are served, an embedding or reranking model counts for the requests that
    it is running now, and not for its limit. With upstreams, only the models that have
    requests count, or all if none has.
    """
    models = dashboard.local_models()
    if len(models) == len(dashboard.models()) == 1:
        return models[0].settings.slots * dashboard.request_log.serving_replicas
    busy = _busy_models(dashboard)
    if busy and dashboard.request_log.upstreams:
        models = [model for model in models if model.name in busy]
    slots = sum(1 for r in dashboard.running() if r.arrival.inputs and not r.arrival.forwarded)
    slots += sum(
        model.settings.slots * model.loaded_copies
        for model in models
        if model.settings.kind == "generates"
    )
    return slots + dashboard.upstream_readings.total_slots(busy)


def batch_limit(dashboard: DashboardState) -> BatchLimit | None:
    """Returns what limits the batch size under `--slots auto` on most replicas, or None without it.

    The value is "compute", "memory", or "cap" for the configured maximum. Replicas report their
    limit only once a second, so it is "memory" whenever a queued request is waiting for memory.
    It is None as well while an upstream's model has requests.
    """
    if not any(model.settings.auto_slots for model in dashboard.local_models()):
        return None
    forwarded = {model.name for model in dashboard.models() if model.settings.upstreams}
    if forwarded and forwarded & _busy_models(dashboard):
        return None
    reasons = {reason for _, _, reason in dashboard.waiting_counts()}
    if "memory" in reasons:
        return "memory"
    latest_sizes = {}
    for samples in dashboard.recent_samples().values():
        for sample in reversed(samples):
            latest_sizes[sample.model, sample.replica] = sample.width
    limits = Counter(size.limited_by for size in latest_sizes.values() if size)
    if reasons <= UNCONTENDED_WAIT_REASONS:
        del limits["memory"]
    return limits.most_common(1)[0][0] if limits else "cap"
