"""The process that is Ray's driver. It ends when the server does, and its actors with it.

Ray takes over its driver's signals and output, and ends it when the cluster's head is lost. So
the server, which holds a terminal and clients, is not that process.
"""

from __future__ import annotations

import asyncio
import os
import select
import shutil
import signal
import sys
import threading
from pathlib import Path

from scheduler.cluster.driver_messages import (
    JoinFailed,
    JoinRequest,
    Packet,
    ReplicaResources,
    StartActor,
    StopActor,
    ToDriver,
)
from scheduler.cluster.node_monitor import watch
from scheduler.cluster.ray_init import join, prepare
from scheduler.errors import InferQueueError
from scheduler.helper_process import Channel, parent_channel

_LEAVING_S = 10.0


async def _carry(parent: Channel, joining: JoinRequest, reservation: ReplicaResources) -> None:
    from scheduler.cluster.actor_client import ActorClient

    loop = asyncio.get_running_loop()
    ended = asyncio.Event()
    tethers: dict[int, ActorClient] = {}

    def obey(message: ToDriver) -> None:
        match message:
            case StartActor(key):
                tethers[key] = ActorClient(key, reservation, parent.send)
                tethers[key].task.add_done_callback(lambda _: tethers.pop(key))
            case Packet(key, data) if key in tethers:
                tethers[key].send(data)
            case StopActor(key, after_s) if key in tethers:
                loop.call_later(after_s, tethers[key].task.cancel)

    def read() -> None:
        if (messages := parent.receive(256, timeout_s=0)) is None:
            loop.remove_reader(parent.fileno())
            ended.set()
        for message in messages or ():
            obey(message)

    loop.add_reader(parent.fileno(), read)
    watching = asyncio.create_task(watch(joining, reservation, parent.send))
    await ended.wait()
    watching.cancel()


def _end_with(parent: Channel, folder: Path) -> None:
    """Even while Ray waits for a head that never answers."""
    poller = select.poll()
    poller.register(parent.fileno(), select.POLLRDHUP)
    poller.poll()
    threading.Event().wait(_LEAVING_S)
    shutil.rmtree(folder, ignore_errors=True)
    os.killpg(0, signal.SIGKILL)  # a sidecar leads a group of its own


def _serve(parent: Channel, joining: JoinRequest, folder: Path) -> None:
    try:
        prepare(joining.options, folder)
        joined = join(joining, folder)
    except Exception as error:  # Ray raises many kinds
        cause = " ".join(str(error).split())
        known = isinstance(error, InferQueueError)
        parent.send(JoinFailed(cause if known else f"Ray did not start: {cause[:400]}"))
        return
    parent.send(joined)
    asyncio.run(_carry(parent, joining, joined.resources))


def main() -> None:
    with parent_channel() as parent:
        for joining, folder in parent.receive(1) or ():
            threading.Thread(target=_end_with, args=[parent, folder], daemon=True).start()
            try:
                _serve(parent, joining, folder)
            finally:
                if "ray" in sys.modules:
                    sys.modules["ray"].shutdown()
                shutil.rmtree(folder, ignore_errors=True)


if __name__ == "__main__":
    main()
