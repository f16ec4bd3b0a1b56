"""Adds the models that a workload names to a simulation's settings, so that swaps are simulated."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from statistics import median_high

from msgspec.structs import replace

from scheduler.core.cost_model import CostModel, embedding_cost
from scheduler.core.schedule.embedding_scheduler import MAX_INPUTS_PER_STEP
from scheduler.core.settings import MAX_MODELS, NO_KV_CACHE, ModelSettings, Settings
from scheduler.errors import InferQueueError
from workloads.workload_row import WorkloadRow

# Loading a model takes this long if neither `--swap` nor a recording gives a time.
_ASSUMED_LOAD_S = 8.0


def add_workload_models(
    settings: Settings,
    rows: Sequence[WorkloadRow],
    cost: CostModel,
    recorded: Settings | None,
    max_loaded: int | None,
    swap_s: float | None,
) -> Settings:
    """Returns `settings` with each model that the workload names, so that swaps are simulated.

    A workload that is not a server's recording is simulated as one model, unless `max_loaded` or
    `swap_s` is given. If step times come from a recording (`--cost`), `recorded` holds that
    server's settings, and its models' settings are reused.
    """
    first_rows: dict[str, WorkloadRow] = {}
    for row in rows:
        if row.model:
            first_rows.setdefault(row.model, row)
    swaps_asked = max_loaded is not None or swap_s is not None
    if swaps_asked and len(first_rows) < 2:
        raise InferQueueError("Swaps need rows of two models or more. Give each row a `model`.")
    is_recording = any(row.model_load_s is not None for row in first_rows.values())
    is_one_chat_model = len(first_rows) <= 1 and not rows[0].inputs
    if not swaps_asked and (not is_recording or is_one_chat_model):
        return settings
    if len(first_rows) > MAX_MODELS:
        raise InferQueueError(
            f"The rows name {len(first_rows)} models. At most {MAX_MODELS} can be simulated."
        )

    recorded_models = {model.name: model for model in recorded.models} if recorded else {}
    models = tuple(
        _model_settings(recorded_models.get(name) or ModelSettings(name=name), row, cost, swap_s)
        for name, row in first_rows.items()
    )
    if recorded and recorded_models.keys() >= first_rows.keys():
        # The recording knows every model, so its limits on what fits together hold too.
        settings = replace(settings, room_bytes=recorded.room_bytes)
        max_loaded = max_loaded or recorded.max_loaded
    if swaps_asked:
        max_loaded = max_loaded or 1
    return with_uniform_model_sizes(replace(settings, models=models, max_loaded=max_loaded))


def _model_settings(
    model: ModelSettings, first_row: WorkloadRow, cost: CostModel, swap_s: float | None
) -> ModelSettings:
    """Sets how long a simulated model takes to load, and whether it is an embedding model.

    It is one if the workload's first request for it is an embedding or rerank request.
    """
    load_s = next(s for s in (swap_s, first_row.model_load_s, _ASSUMED_LOAD_S) if s is not None)
    if not first_row.inputs:
        return replace(model, load_s=load_s)
    return replace(
        model,
        load_s=load_s,
        kind="embeds",
        cost=model.cost or embedding_cost(cost),
        slots=MAX_INPUTS_PER_STEP,
        auto_slots=False,
        kv_tokens=NO_KV_CACHE,
    )


def with_uniform_model_sizes(settings: Settings) -> Settings:
    """Gives every simulated chat model the server-wide batch size limit and KV cache size."""
    sizes = {
        "slots": settings.slots,
        "auto_slots": settings.auto_slots,
        "kv_tokens": settings.kv_tokens,
    }
    models = (replace(m, **sizes) if m.kind == "generates" else m for m in settings.models)
    return replace(settings, models=tuple(models))


def with_upstreams(
    settings: Settings, rows: Sequence[WorkloadRow], as_upstream: bool | None, slots_given: bool
) -> Settings:
    """Puts every model on an upstream, or none, or with None those that a recording had on one.

    Unless `slots_given`, such a model has the limit that its upstream had for most requests.
    """
    recorded = defaultdict[str, list[int]](list)
    for row in rows:
        if row.upstream_slots is not None:
            recorded[row.model].append(row.upstream_slots)
    if not settings.models and (as_upstream or (recorded and as_upstream is None)):
        only_model = replace(settings.single_model, name=rows[0].model or "model")
        settings = replace(settings, models=(only_model,))
    models = []
    for model in settings.models:
        is_upstream = model.name in recorded if as_upstream is None else as_upstream
        limits = [slots for slots in recorded.get(model.name, ()) if slots]
        slots = median_high(limits) if is_upstream and limits and not slots_given else model.slots
        models.append(replace(model, slots=slots, upstreams=("upstream",) if is_upstream else ()))
    if models and all(model.upstreams for model in models):
        first = max(models, key=lambda model: model.kind == "generates")
        settings = replace(settings, slots=first.slots)
    return replace(settings, models=tuple(models))


def describe_models(settings: Settings) -> str:
    """Says how many models are simulated and how long a swap takes, or "" for a single model."""
    models = settings.models
    if len(models) < 2:
        return ""
    if on_upstreams := sum(bool(model.upstreams) for model in models):
        return f"{len(models)} models, {on_upstreams} of them on an upstream"
    shortest = f"{min(model.load_s for model in models):.2g}"
    longest = f"{max(model.load_s for model in models):.2g}"
    swap = shortest if shortest == longest else f"{shortest} to {longest}"
    loaded = settings.max_loaded or len(models)
    return f"{len(models)} models, at most {loaded} loaded, swaps of {swap} s"
