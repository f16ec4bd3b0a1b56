"""The models of a workload, for a simulation."""

from __future__ import annotations

from collections.abc import Sequence

from msgspec.structs import replace

from scheduler.core.cost_model import CostModel, embedding_cost
from scheduler.core.schedule.embedding_scheduler import MAX_INPUTS_PER_STEP
from scheduler.core.settings import MAX_MODELS, NO_KV_CACHE, ModelSettings, Settings
from scheduler.errors import InferQueueError
from workloads.workload_row import WorkloadRow

ASSUMED_SWAP_S = 8.0


def add_workload_models(
    settings: Settings,
    rows: Sequence[WorkloadRow],
    cost: CostModel,
    recorded: Settings | None,
    max_loaded: int | None,
    swap_s: float | None,
) -> Settings:
    """A recording's models are kept apart. Another file's are only if swaps are asked about."""
    firsts = {row.model: row for row in reversed(rows) if row.model}
    names = list(dict.fromkeys(row.model for row in rows if row.model))
    asked = max_loaded is not None or swap_s is not None
    if asked and len(names) < 2:
        raise InferQueueError("Swaps need rows of two models or more. Give each row a `model`.")
    of_recording = any(row.model_load_s is not None for row in firsts.values())
    if not (asked or (of_recording and (len(names) > 1 or rows[0].inputs))):
        return settings
    if len(names) > MAX_MODELS:
        raise InferQueueError(f"The rows name {len(names)} models. At most {MAX_MODELS} can be.")
    known = {terms.name: terms for terms in recorded.models} if recorded else {}
    models = []
    for name in names:
        row = firsts[name]
        terms = known.get(name) or ModelSettings(name=name)
        load_s = next(s for s in (swap_s, row.model_load_s, ASSUMED_SWAP_S) if s is not None)
        terms = replace(terms, load_s=load_s)
        if row.inputs:
            sizes = {"slots": MAX_INPUTS_PER_STEP, "auto_slots": False, "kv_tokens": NO_KV_CACHE}
            terms = replace(terms, kind="embeds", cost=terms.cost or embedding_cost(cost), **sizes)
        models.append(terms)
    if recorded and known.keys() >= {*names}:
        settings = replace(settings, room_bytes=recorded.room_bytes)
        max_loaded = max_loaded or recorded.max_loaded
    most = max_loaded or (1 if asked else None)
    return with_uniform_model_sizes(replace(settings, models=tuple(models), max_loaded=most))


def with_uniform_model_sizes(settings: Settings) -> Settings:
    """Each model that generates gets the settings' own slots and pool."""
    sizes = {
        "slots": settings.slots,
        "auto_slots": settings.auto_slots,
        "kv_tokens": settings.kv_tokens,
    }
    models = (replace(m, **sizes) if m.kind == "generates" else m for m in settings.models)
    return replace(settings, models=tuple(models))


def describe_models(settings: Settings) -> str:
    if len(models := settings.models) < 2:
        return ""
    least, most = (f"{pick(terms.load_s for terms in models):.2g}" for pick in (min, max))
    swap = least if least == most else f"{least} to {most}"
    loaded = settings.max_loaded or len(models)
    return f"{len(models)} models, at most {loaded} loaded, swaps of {swap} s"
