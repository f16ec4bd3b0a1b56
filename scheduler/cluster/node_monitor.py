"""Polls Ray, and tells the server when nodes join or the head node stops answering."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Sequence

from scheduler.cluster.driver_messages import (
    ClusterNode,
    ClusterStatus,
    FromDriver,
    JoinFailed,
    JoinRequest,
    ReplicaResources,
)
from scheduler.cluster.ray_init import choose_resources, live_nodes, own_node_id

# Ray is asked for its nodes this often.
_POLL_INTERVAL_S = 2.0
# The head is reported as lost when it has not answered for this long.
_HEAD_TIMEOUT_S = 6.0


def cluster_status(
    request: JoinRequest, resources: ReplicaResources, nodes: Sequence[ClusterNode]
) -> ClusterStatus:
    """Returns how many replicas the current nodes should run, and any warning.

    It warns if GPUs have joined a cluster whose replicas were set up for CPUs.
    """
    is_fixed = request.options.replicas is not None or request.options.is_local
    replicas = None if is_fixed else resources.default_replicas(nodes)
    best_resources, _ = choose_resources(request, nodes)
    problem = ""
    if best_resources.gpus > resources.gpus:
        problem = (
            "A node with GPUs has joined a cluster that had none. Restart the server to use them."
        )
    return ClusterStatus(replicas, problem)


async def monitor_nodes(
    request: JoinRequest, resources: ReplicaResources, send: Callable[[FromDriver], None]
) -> None:
    """Sends the server the cluster's status every few seconds, until Ray stops on this node.

    It then sends `JoinFailed` and returns, since this process can start no more Ray actors.
    """
    own_id = own_node_id()
    head_lost = "Ray's head does not answer, and replicas outlast it by only a minute."
    if not request.options.is_local:
        head_lost += " Start Ray on each node again."
    while True:
        await asyncio.sleep(_POLL_INTERVAL_S)
        poll = asyncio.create_task(asyncio.to_thread(live_nodes))
        await asyncio.wait([poll], timeout=_HEAD_TIMEOUT_S)
        if not poll.done() or poll.exception():
            send(ClusterStatus(None, head_lost))
            await asyncio.wait([poll])
        elif own_id in poll.result():
            send(cluster_status(request, resources, list(poll.result().values())))
        else:
            send(JoinFailed("Ray ended on the server's node"))
            return
