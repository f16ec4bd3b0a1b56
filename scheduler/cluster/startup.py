"""Starts a service whose replicas are on a cluster."""

from __future__ import annotations

import os
from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial

from scheduler.backends.interface import EngineOptions
from scheduler.cluster.driver_messages import JoinRequest
from scheduler.cluster.model_manifest import ModelManifest
from scheduler.cluster.options import ClusterOptions
from scheduler.cluster.remote_replicas import Cluster, RemoteReplicaConfig
from scheduler.core.settings import Settings
from scheduler.models.hardware.host_memory_limits import HostMemoryBudget
from scheduler.models.sources.pull import check_name
from scheduler.serving.registry.catalog import ModelSpec
from scheduler.serving.registry.catalog_builder import CatalogBuilder
from scheduler.serving.registry.model_registry import ModelRegistry
from scheduler.serving.service import Service


def make_join_request(options: ClusterOptions, engine: EngineOptions) -> JoinRequest:
    return JoinRequest(options, engine.gpu_layers != 0, engine.threads, engine.model == "mock")


def serve_on_cluster(
    options: ClusterOptions,
    wishes: Sequence[ModelSpec],
    settings: Settings,
    *,
    host_memory: HostMemoryBudget | None = None,
    ceiling: int | None = None,
    address: str = "",
) -> Service:
    if len(wishes) == 1:  # before Ray takes its time to start
        check_name(wishes[0].engine.model)
    joining = make_join_request(options, wishes[0].engine)
    cluster = Cluster(joining._replace(host_memory=host_memory or HostMemoryBudget()))
    with ExitStack() as unless_served:
        unless_served.callback(cluster.close)
        # The GPUs are the replicas'. Only to look at one takes some of its memory.
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
        library = CatalogBuilder(host_memory, cluster.joined.survey)
        listings = ModelRegistry(library, wishes, settings.max_loaded)

        def find(name: str) -> ModelManifest:
            return ModelManifest.of(listings.find(name), alone=len(listings.catalog.names) == 1)

        service = Service(
            listings,
            partial(cluster.start, RemoteReplicaConfig(find, settings, host_memory)),
            replicas=cluster.joined.replicas,
            clustered=True,
            ceiling=ceiling,
            address=address,
        )
        cluster.on_sighting = service.update_cluster_status
        service.on_close.push(unless_served.pop_all())
    return service
