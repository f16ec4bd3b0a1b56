"""Where each model stands, as the events tell it."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from os.path import commonprefix
from typing import NamedTuple

from msgspec.structs import replace

from scheduler.core.events import ModelMoved, ModelState
from scheduler.core.settings import ModelSettings
from scheduler.telemetry.request_log import RequestLog

# From the nearest to serving.
MODEL_INDICATORS: dict[ModelState, tuple[str, str]] = {
    "loaded": ("●", "green"),
    "loading": ("▶", "yellow"),
    "unloaded": ("○", "dim"),
    "failed": ("!", "bold red"),
}


class ModelStatus(NamedTuple):
    terms: ModelSettings
    state: ModelState
    last_event: ModelMoved  # its last, on the replica where it is nearest to serving
    loaded_copies: int  # that are loaded


def short_names(names: Sequence[str], width: int) -> dict[str, str]:
    """Cuts each name to `width` characters, keeping the part that tells it from the others."""
    found = {}
    for name in names:
        prefixes = (commonprefix([name, other]) for other in names if other != name)  # noqa: RUF071
        shared = max(map(len, prefixes), default=0)
        start = 0 if shared < width - 2 else min(shared, len(name) - width + 1)
        rest = f"…{name[start:]}" if start > 0 and len(name) > width else name
        found[name] = rest if len(rest) <= width else f"{rest[: width - 1]}…"
    return found


def model_statuses(request_log: RequestLog) -> list[ModelStatus]:
    """An older recording lists none, and has one."""
    if (header := request_log.header) is None:
        return []
    settings = header.settings
    info = header.model
    if not settings.models:
        size = sum(place.total_bytes for place in info.memory)
        only = replace(settings.single_model, name=info.name, size_bytes=size)
        loaded = ModelMoved(t=0.0, model=info.name, state="loaded", loads=1)
        return [ModelStatus(only, "loaded", loaded, 1)]
    terms = {one.name: one for one in settings.models}
    moves = {name: ModelMoved(t=0.0, model=name, state="unloaded") for name in terms}
    nearness = list(MODEL_INDICATORS).index
    for move in sorted(request_log.models.values(), key=lambda move: -nearness(move.state)):
        moves[move.model] = move
    copies = Counter(move.model for move in request_log.models.values() if move.state == "loaded")
    return [
        ModelStatus(terms.get(name) or ModelSettings(name=name), m.state, m, copies[name])
        for name, m in moves.items()
    ]
