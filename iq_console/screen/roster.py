"""Where each model stands, as the events tell it."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from os.path import commonprefix
from typing import NamedTuple

from msgspec.structs import replace

from scheduler.core.events import ModelMoved, Residence
from scheduler.core.settings import ModelTerms
from scheduler.telemetry.ledger import Ledger

# From the nearest to serving.
LIGHTS: dict[Residence, tuple[str, str]] = {
    "loaded": ("●", "green"),
    "loading": ("▶", "yellow"),
    "unloaded": ("○", "dim"),
    "failed": ("!", "bold red"),
}


class Listed(NamedTuple):
    terms: ModelTerms
    state: Residence
    moved: ModelMoved  # its last, on the replica where it is nearest to serving
    copies: int  # that are loaded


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


def listed_in(ledger: Ledger) -> list[Listed]:
    """An older recording lists none, and has one."""
    if (header := ledger.header) is None:
        return []
    settings, info = header.settings, header.model
    if not settings.models:
        size = sum(place.total_bytes for place in info.memory)
        only = replace(settings.only_model, name=info.name, size_bytes=size)
        loaded = ModelMoved(t=0.0, model=info.name, state="loaded", loads=1)
        return [Listed(only, "loaded", loaded, 1)]
    terms = {one.name: one for one in settings.models}
    moves = {name: ModelMoved(t=0.0, model=name, state="unloaded") for name in terms}
    nearness = list(LIGHTS).index
    for move in sorted(ledger.models.values(), key=lambda move: -nearness(move.state)):
        moves[move.model] = move
    copies = Counter(move.model for move in ledger.models.values() if move.state == "loaded")
    return [
        Listed(terms.get(name) or ModelTerms(name=name), m.state, m, copies[name])
        for name, m in moves.items()
    ]
