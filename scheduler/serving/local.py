"""Starts a service on one replica in this process."""

from __future__ import annotations

from functools import partial

from scheduler.backends.engines import EngineOptions, open_codec
from scheduler.core.settings import Settings
from scheduler.serving.replica import LocalReplica, Recipe
from scheduler.serving.service import DEFAULT_CEILING, Service


def serve_locally(
    engine: EngineOptions,
    settings: Settings,
    *,
    host_memory_bytes: float | None = None,
    ceiling: int = DEFAULT_CEILING,
    address: str = "",
) -> Service:
    codec, engine = open_codec(engine)
    start = partial(LocalReplica, Recipe(engine, codec, settings, host_memory_bytes))
    return Service(codec, start, ceiling=ceiling, address=address)
