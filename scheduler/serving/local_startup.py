"""Starts a service on one replica in this process."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

from scheduler.backends.engine_factory import EngineOptions
from scheduler.core.settings import Settings
from scheduler.models.hardware.host_memory_limits import HostMemoryBudget
from scheduler.serving.registry.catalog import ModelSpec
from scheduler.serving.registry.catalog_builder import CatalogBuilder
from scheduler.serving.registry.model_registry import ModelRegistry
from scheduler.serving.service import Service
from scheduler.serving.transport.thread_replica import ThreadReplica
from scheduler.serving.worker.worker import WorkerConfig


def serve_locally(
    models: EngineOptions | Sequence[ModelSpec],
    settings: Settings,
    *,
    host_memory: HostMemoryBudget | None = None,
    ceiling: int | None = None,
    address: str = "",
) -> Service:
    wishes = [ModelSpec(models)] if isinstance(models, EngineOptions) else models
    listings = ModelRegistry(CatalogBuilder(host_memory), wishes, settings.max_loaded)
    start = partial(ThreadReplica, WorkerConfig(listings.find, settings, host_memory))
    return Service(listings, start, ceiling=ceiling, address=address)
