"""The relay's hold on one actor: it carries packets both ways, and notices when it is lost."""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from typing import Any

import ray

from scheduler.cluster import version_check
from scheduler.cluster.driver_messages import (
    ActorPlaced,
    ActorStopped,
    FromDriver,
    Packet,
    ReplicaResources,
)
from scheduler.cluster.ray_init import OTHER_BUILD
from scheduler.cluster.replica_actor import ReplicaActor
from scheduler.errors import InferQueueError, describe_error

CUT_OFF_S = 6
_LOADING_CUT_OFF_S = 60


class InferQueueReplica(ReplicaActor):
    """`ps` and `ray status` show this name."""

    def introduce(self) -> tuple[str, str]:
        return ray.util.get_node_ip_address(), version_check.build()


_ACTORS: Any = ray.remote(InferQueueReplica)


class ActorClient:
    def __init__(
        self, key: int, reservation: ReplicaResources, tell: Callable[[FromDriver], None]
    ) -> None:
        self._key = key
        self._tell = tell
        self._outbox: asyncio.Queue[bytes] = asyncio.Queue()
        self._actor = _ACTORS.options(**reservation.options, max_concurrency=3).remote()
        self.task = asyncio.create_task(self._hold())
        self.task.add_done_callback(self._sever)

    def send(self, data: bytes) -> None:
        self._outbox.put_nowait(data)

    async def _hold(self) -> None:
        box, build = await self._actor.introduce.remote()  # which waits for a place
        if build != version_check.build():
            raise InferQueueError(f"its box {box} {OTHER_BUILD}")
        self._tell(ActorPlaced(self._key, box))
        async with asyncio.TaskGroup() as group:
            for work in (self._write, self._read, self._ping):
                group.create_task(work())

    def _sever(self, task: asyncio.Task[None]) -> None:
        error = None if task.cancelled() else task.exception()
        self._tell(ActorStopped(self._key, _cause(error)))
        # It waits for the cluster's head, which may be what is lost.
        asyncio.get_running_loop().run_in_executor(None, ray.kill, self._actor)

    async def _write(self) -> None:
        """One call at a time, since an actor with threads takes them in any order."""
        while True:
            packets = [await self._outbox.get()]
            packets += [self._outbox.get_nowait() for _ in range(self._outbox.qsize())]
            await self._actor.put.remote(packets)

    async def _read(self) -> None:
        while True:
            self._tell(Packet(self._key, await self._actor.take.remote()))

    async def _ping(self) -> None:
        """Apart from the packets, which may be large. A pause of this whole box counts as 1 s."""
        limit_s = _LOADING_CUT_OFF_S
        while True:
            answer = asyncio.ensure_future(self._actor.ping.remote())
            try:
                for _ in range(limit_s):
                    await asyncio.sleep(1)
                    if answer.done():
                        break
                else:
                    raise InferQueueError(f"it has not answered for {limit_s} s")
            finally:
                answer.cancel()
            limit_s = CUT_OFF_S if answer.result() else limit_s


def _cause(error: BaseException | None) -> str:
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    if isinstance(error, ray.exceptions.ActorUnavailableError):
        return "the link to it broke"
    if isinstance(error, ray.exceptions.RayActorError):
        return "its process ended"
    if isinstance(error, ray.exceptions.RayTaskError):
        error = error.cause
    return describe_error(error)[:300] if isinstance(error, Exception) else "it was told to go"
