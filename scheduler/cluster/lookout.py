"""Watches the cluster from the relay: its boxes, its head, and Ray on this box."""

from __future__ import annotations

import asyncio
from collections.abc import Callable

from scheduler.cluster.joining import nodes, own_node, reserve
from scheduler.cluster.wire import Box, FromRelay, Joining, NotJoined, Reservation, Sighting

_LOOK_S, _HEAD_SILENT_S = 2.0, 6.0
_OUTGROWN = "A box with GPUs has joined a cluster that had none. Restart the server to use them."
_HEADLESS = "Ray's head does not answer, and replicas outlast it by only a minute."


def sighting(joining: Joining, reservation: Reservation, found: tuple[Box, ...]) -> Sighting:
    fixed = joining.options.replicas is not None or joining.options.is_local
    outgrown = reserve(joining, found)[0].gpus > reservation.gpus
    return Sighting(None if fixed else reservation.places(found), _OUTGROWN * outgrown)


async def watch(
    joining: Joining, reservation: Reservation, tell: Callable[[FromRelay], None]
) -> None:
    """A driver outlives its box's Ray, but would then wait for ever for each new actor."""
    own = own_node()
    advice = " Start Ray on each box again." * (not joining.options.is_local)
    while True:
        await asyncio.sleep(_LOOK_S)
        looking = asyncio.create_task(asyncio.to_thread(nodes))
        await asyncio.wait([looking], timeout=_HEAD_SILENT_S)
        if not looking.done() or looking.exception():
            tell(Sighting(None, _HEADLESS + advice))
            await asyncio.wait([looking])
        elif own in (found := looking.result()):
            tell(sighting(joining, reservation, tuple(found.values())))
        else:
            tell(NotJoined("Ray ended on the server's box"))
            return
