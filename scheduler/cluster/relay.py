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
import tempfile
import threading
from pathlib import Path

from scheduler.cluster.joining import Reservation, boxes_now, join, prepare, reserve
from scheduler.cluster.wire import Dismissal, Grown, Joining, Launch, NotJoined, Packet, ToRelay
from scheduler.errors import InferQueueError
from scheduler.sidecar import Channel, parent_channel

_LOOK_S = 2.0
_LEAVING_S = 10.0
_LONGEST_TEMP = 30  # Ray's sockets lie 75 bytes below it, and a socket's path may have 107
_OUTGROWN = "A box with GPUs has joined a cluster that had none. Restart the server to use them."


async def _carry(parent: Channel, joining: Joining, reservation: Reservation) -> None:
    from scheduler.cluster.tether import Tether

    loop, ended = asyncio.get_running_loop(), asyncio.Event()
    tethers: dict[int, Tether] = {}

    def obey(message: ToRelay) -> None:
        match message:
            case Launch(key):
                tethers[key] = Tether(key, reservation, parent.send)
                tethers[key].task.add_done_callback(lambda _: tethers.pop(key))
            case Packet(key, data) if key in tethers:
                tethers[key].send(data)
            case Dismissal(key, after_s) if key in tethers:
                loop.call_later(after_s, tethers[key].task.cancel)

    def read() -> None:
        if (messages := parent.receive(256, timeout_s=0)) is None:
            loop.remove_reader(parent.fileno())
            ended.set()
        for message in messages or ():
            obey(message)

    async def follow_growth() -> None:
        while joining.options.replicas is None and not joining.options.is_local:
            await asyncio.sleep(_LOOK_S)
            found = await asyncio.to_thread(boxes_now)
            outgrown = found and reserve(joining, found)[0].gpus > reservation.gpus
            parent.send(Grown(reservation.places(found), _OUTGROWN if outgrown else ""))

    loop.add_reader(parent.fileno(), read)
    following = asyncio.create_task(follow_growth())
    await ended.wait()
    following.cancel()


def _end_with(parent: Channel, folder: str) -> None:
    """Even while Ray waits for a head that never answers."""
    poller = select.poll()
    poller.register(parent.fileno(), select.POLLRDHUP)
    poller.poll()
    threading.Event().wait(_LEAVING_S)
    shutil.rmtree(folder, ignore_errors=True)
    os.killpg(0, signal.SIGKILL)  # a sidecar leads a group of its own


def _serve(parent: Channel, joining: Joining, folder: Path) -> None:
    try:
        prepare(joining.options, folder)
        joined, reservation = join(joining, folder)
    except Exception as error:  # Ray raises many kinds
        cause = " ".join(str(error).split())
        known = isinstance(error, InferQueueError)
        parent.send(NotJoined(cause if known else f"Ray did not start: {cause[:400]}"))
        return
    parent.send(joined)
    asyncio.run(_carry(parent, joining, reservation))


def main() -> None:
    under = "/tmp" if len(tempfile.gettempdirb()) > _LONGEST_TEMP else None
    with parent_channel() as parent, tempfile.TemporaryDirectory(prefix="iq", dir=under) as folder:
        threading.Thread(target=_end_with, args=[parent, folder], daemon=True).start()
        for joining in parent.receive(1) or ():
            try:
                _serve(parent, joining, Path(folder))
            finally:
                if "ray" in sys.modules:
                    sys.modules["ray"].shutdown()


if __name__ == "__main__":
    main()
