"""Starts a service whose one replica is a thread of this process, which is the default."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

from scheduler.backends.interface import EngineOptions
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
    max_output_tokens: int | None = None,
    address: str = "",
) -> Service:
    """Returns a running single-replica service, once the first listed model has loaded."""
    model_specs = [ModelSpec(models)] if isinstance(models, EngineOptions) else models
    registry = ModelRegistry(CatalogBuilder(host_memory), model_specs, settings.max_loaded)
    config = WorkerConfig(registry.find, settings, host_memory)
    return Service(
        registry,
        partial(ThreadReplica, config),
        max_output_tokens=max_output_tokens,
        address=address,
    )
