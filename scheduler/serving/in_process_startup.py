"""Starts a service whose one replica is on this machine, as a thread or as a child process."""

from __future__ import annotations

import asyncio
from collections.abc import Sequence
from contextlib import closing
from functools import partial
from pathlib import Path

from scheduler.backends.interface import EngineOptions
from scheduler.core.settings import Settings
from scheduler.models.hardware.host_memory_limits import HostMemoryBudget
from scheduler.serving.disk_cache.options import DiskCacheOptions
from scheduler.serving.engine_processes import EngineProcesses
from scheduler.serving.registry.catalog import ModelSpec
from scheduler.serving.registry.catalog_builder import CatalogBuilder
from scheduler.serving.registry.model_registry import ModelRegistry
from scheduler.serving.replica_messages import EngineHost
from scheduler.serving.service import Service
from scheduler.serving.transport.process_replica import ProcessReplica
from scheduler.serving.transport.thread_replica import ThreadReplica
from scheduler.serving.upstream.upstream_manager import UpstreamSetup
from scheduler.serving.upstream.upstream_replica import UpstreamReplica
from scheduler.serving.worker.worker import WorkerConfig


def serve_locally(
    models: EngineOptions | Sequence[ModelSpec],
    settings: Settings,
    *,
    engine: EngineHost = "thread",
    host_memory: HostMemoryBudget | None = None,
    disk_cache: DiskCacheOptions | None = None,
    inherited_cache: Path | None = None,
    max_output_tokens: int | None = None,
    address: str = "",
    tls: bool = False,
    loop: asyncio.AbstractEventLoop | None = None,
) -> Service:
    """Returns a running service with at most one local replica, once that has loaded a model.

    Any upstreams are called from the event loop `loop`, if one is given.
    """
    model_specs = [ModelSpec(models)] if isinstance(models, EngineOptions) else models
    make_config = partial(
        WorkerConfig,
        settings=settings,
        host_memory=host_memory,
        disk_cache=disk_cache,
        inherited_cache=inherited_cache,
    )
    serve = partial(
        Service,
        upstreams=UpstreamSetup(UpstreamReplica, settings, loop),
        max_output_tokens=max_output_tokens,
        address=address,
        tls=tls,
    )
    if engine == "thread" or all(spec.upstreams for spec in model_specs):
        registry = ModelRegistry(CatalogBuilder(host_memory), model_specs, settings.max_loaded)
        start_thread = partial(ThreadReplica, make_config(registry.find))
        return registry.try_each_default(partial(serve, registry, start_thread))
    with closing(EngineProcesses()) as processes:
        builder = CatalogBuilder(host_memory, run_sizing=processes.call)
        registry = ModelRegistry(builder, model_specs, settings.max_loaded)
        start_process = partial(ProcessReplica, processes, make_config, registry.find)
        return registry.try_each_default(partial(serve, registry, start_process))
