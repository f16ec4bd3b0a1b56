"""Starts a service on one replica in this process."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

from scheduler.backends.engines import EngineOptions
from scheduler.core.settings import Settings
from scheduler.models.host import HostMemory
from scheduler.serving.catalog import Wish
from scheduler.serving.library import Library
from scheduler.serving.listings import Listings
from scheduler.serving.replica import LocalReplica
from scheduler.serving.service import Service
from scheduler.serving.worker import Recipe


def serve_locally(
    models: EngineOptions | Sequence[Wish],
    settings: Settings,
    *,
    host_memory: HostMemory | None = None,
    ceiling: int | None = None,
    address: str = "",
) -> Service:
    wishes = [Wish(models)] if isinstance(models, EngineOptions) else models
    listings = Listings(Library(host_memory), wishes, settings.max_loaded)
    start = partial(LocalReplica, Recipe(listings.find, settings, host_memory))
    return Service(listings, start, ceiling=ceiling, address=address)
