"""Watches the cluster from the relay: its boxes, its head, and Ray on this box."""

from __future__ import annotations

import asyncio
from collections.abc import Callable

from scheduler.cluster.driver_messages import (
    ClusterStatus,
    FromDriver,
    JoinFailed,
    JoinRequest,
    Node,
    ReplicaResources,
)
from scheduler.cluster.ray_init import choose_resources, nodes, own_node

_LOOK_S = 2.0
_HEAD_SILENT_S = 6.0
_OUTGROWN = "A box with GPUs has joined a cluster that had none. Restart the server to use them."
_HEADLESS = "Ray's head does not answer, and replicas outlast it by only a minute."


def cluster_status(
    joining: JoinRequest, reservation: ReplicaResources, found: tuple[Node, ...]
) -> ClusterStatus:
    fixed = joining.options.replicas is not None or joining.options.is_local
    outgrown = choose_resources(joining, found)[0].gpus > reservation.gpus
    return ClusterStatus(
        None if fixed else reservation.default_replicas(found), _OUTGROWN * outgrown
    )


async def watch(
    joining: JoinRequest, reservation: ReplicaResources, tell: Callable[[FromDriver], None]
) -> None:
    """A driver outlives its box's Ray, but would then wait for ever for each new actor."""
    own = own_node()
    advice = " Start Ray on each box again." * (not joining.options.is_local)
    while True:
        await asyncio.sleep(_LOOK_S)
        looking = asyncio.create_task(asyncio.to_thread(nodes))
        await asyncio.wait([looking], timeout=_HEAD_SILENT_S)
        if not looking.done() or looking.exception():
            tell(ClusterStatus(None, _HEADLESS + advice))
            await asyncio.wait([looking])
        elif own in (found := looking.result()):
            tell(cluster_status(joining, reservation, tuple(found.values())))
        else:
            tell(JoinFailed("Ray ended on the server's box"))
            return
