"""Starts a service whose replicas run on a Ray cluster."""

from __future__ import annotations

import asyncio
import os
from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial

from scheduler.backends.interface import EngineOptions
from scheduler.cluster.driver_messages import JoinRequest
from scheduler.cluster.options import ClusterOptions
from scheduler.cluster.ray_tls import tls_status
from scheduler.cluster.remote_replicas import Cluster, RemoteReplicaConfig
from scheduler.core.settings import Settings
from scheduler.models.hardware.host_memory_limits import HostMemoryBudget
from scheduler.models.sources.pull import check_name
from scheduler.serving.registry.catalog import ModelSpec
from scheduler.serving.registry.catalog_builder import CatalogBuilder
from scheduler.serving.registry.model_registry import ModelRegistry
from scheduler.serving.service import Service
from scheduler.serving.transport.model_manifest import ModelManifest
from scheduler.serving.upstream.upstream_manager import UpstreamSetup
from scheduler.serving.upstream.upstream_replica import UpstreamReplica


def make_join_request(options: ClusterOptions, engine: EngineOptions) -> JoinRequest:
    """Returns the message that tells the Ray driver process which cluster to join.

    The message also says what a replica needs, such as GPUs or CPU threads, according to `engine`.
    """
    return JoinRequest(
        options,
        wants_gpus=engine.gpu_layers != 0,
        threads=engine.threads,
        is_mock=engine.model == "mock",
    )


def serve_on_cluster(
    options: ClusterOptions,
    model_specs: Sequence[ModelSpec],
    settings: Settings,
    *,
    host_memory: HostMemoryBudget | None = None,
    max_output_tokens: int | None = None,
    address: str = "",
    tls: bool = False,
    loop: asyncio.AbstractEventLoop | None = None,
) -> Service:
    """Joins the cluster, and returns a running service once one replica has loaded its model."""
    engines = [spec.engine for spec in model_specs if not spec.upstreams]
    if len(engines) == 1:  # A mistyped name should fail before Ray takes its time to start.
        check_name(engines[0].model)
    request = make_join_request(options, engines[0])
    cluster = Cluster(request._replace(host_memory=host_memory or HostMemoryBudget()))
    with ExitStack() as cleanup:
        cleanup.callback(cluster.close)
        # The GPUs belong to the replicas, and merely looking at one takes some of its memory.
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
        builder = CatalogBuilder(host_memory, cluster.joined.available_memory)
        registry = ModelRegistry(builder, model_specs, settings.max_loaded)

        def find_manifest(name: str) -> ModelManifest:
            is_only_model = len(registry.catalog.names) == 1
            return ModelManifest.from_model(registry.find(name), fits_own_kv_cache=is_only_model)

        config = RemoteReplicaConfig(find_manifest, settings, host_memory)
        service = Service(
            registry,
            partial(cluster.start_replica, config),
            replicas=cluster.joined.replicas,
            clustered=True,
            upstreams=UpstreamSetup(UpstreamReplica, settings, loop),
            max_output_tokens=max_output_tokens,
            address=address,
            tls=tls,
        )
        if not options.is_local:
            service.bus.set_status("ray", *tls_status())
        cluster.on_status = service.update_cluster_status
        service.on_close.push(cleanup.pop_all())
    return service
