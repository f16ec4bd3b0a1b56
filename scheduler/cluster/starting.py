"""Starts a service whose replicas are on a cluster."""

from __future__ import annotations

import os
from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial

from scheduler.backends.engine import EngineOptions
from scheduler.cluster.link import Cluster, Outfit
from scheduler.cluster.manifest import Manifest
from scheduler.cluster.options import ClusterOptions
from scheduler.cluster.wire import Joining
from scheduler.core.settings import Settings
from scheduler.models.host import HostMemory
from scheduler.models.pull import check_name
from scheduler.serving.catalog import Wish
from scheduler.serving.library import Library
from scheduler.serving.listings import Listings
from scheduler.serving.service import Service


def joining_for(options: ClusterOptions, engine: EngineOptions) -> Joining:
    return Joining(options, engine.gpu_layers != 0, engine.threads, engine.model == "mock")


def serve_on_cluster(
    options: ClusterOptions,
    wishes: Sequence[Wish],
    settings: Settings,
    *,
    host_memory: HostMemory | None = None,
    ceiling: int | None = None,
    address: str = "",
) -> Service:
    if len(wishes) == 1:  # before Ray takes its time to start
        check_name(wishes[0].engine.model)
    joining = joining_for(options, wishes[0].engine)
    cluster = Cluster(joining._replace(host_memory=host_memory or HostMemory()))
    with ExitStack() as unless_served:
        unless_served.callback(cluster.close)
        # The GPUs are the replicas'. Only to look at one takes some of its memory.
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
        library = Library(host_memory, cluster.joined.survey)
        listings = Listings(library, wishes, settings.max_loaded)

        def find(name: str) -> Manifest:
            return Manifest.of(listings.find(name), alone=len(listings.catalog.order) == 1)

        service = Service(
            listings,
            partial(cluster.start, Outfit(find, settings, host_memory)),
            replicas=cluster.joined.replicas,
            clustered=True,
            ceiling=ceiling,
            address=address,
        )
        cluster.on_sighting = service.follow_cluster
        service.on_close.push(unless_served.pop_all())
    return service
