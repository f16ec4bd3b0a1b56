"""The Ray driver's connection to one replica's actor: it relays messages, and notices a death."""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from typing import Any

import ray

from scheduler.cluster.driver_messages import (
    ActorPlaced,
    ActorStopped,
    FromDriver,
    Packet,
    ReplicaResources,
)
from scheduler.cluster.replica_actor import ReplicaActor
from scheduler.cluster.version_check import VERSION_MISMATCH, source_digest
from scheduler.errors import InferQueueError, describe_error

# An actor that does not answer a ping for this long is given up, and its requests move elsewhere.
_PING_TIMEOUT_S = 6
# Until it has loaded its first model, an actor may be this slow to answer.
_LOADING_PING_TIMEOUT_S = 60


class InferQueueReplica(ReplicaActor):
    """The actor class that Ray runs. `ps` and `ray status` show its name."""

    def identify(self) -> tuple[str, str]:
        """Returns the actor's node's IP address, and a hash of InferQueue's source there."""
        return ray.util.get_node_ip_address(), source_digest()


_RemoteActor: Any = ray.remote(InferQueueReplica)


class ActorClient:
    """Starts one replica's Ray actor, and relays its messages to and from the server.

    When `task` ends or is cancelled, the actor is killed.
    """

    def __init__(
        self, key: int, resources: ReplicaResources, send_to_server: Callable[[FromDriver], None]
    ) -> None:
        self._key = key
        self._send_to_server = send_to_server
        self._outbox: asyncio.Queue[bytes] = asyncio.Queue()
        # The actor needs a thread for each of the three loops below.
        self._actor = _RemoteActor.options(**resources.ray_options, max_concurrency=3).remote()
        self.task = asyncio.create_task(self._run())
        self.task.add_done_callback(self._stop_actor)

    def send(self, data: bytes) -> None:
        self._outbox.put_nowait(data)

    async def _run(self) -> None:
        node, digest = await self._actor.identify.remote()  # This waits until Ray places the actor.
        if digest != source_digest():
            raise InferQueueError(f"its node {node} {VERSION_MISMATCH}")
        self._send_to_server(ActorPlaced(self._key, node))
        async with asyncio.TaskGroup() as group:
            group.create_task(self._write_loop())
            group.create_task(self._read_loop())
            group.create_task(self._ping_loop())

    def _stop_actor(self, task: asyncio.Task[None]) -> None:
        error = None if task.cancelled() else task.exception()
        self._send_to_server(ActorStopped(self._key, _describe_stop(error)))
        # `ray.kill` waits for the cluster's head, which may be the very thing that is lost.
        asyncio.get_running_loop().run_in_executor(None, ray.kill, self._actor)

    async def _write_loop(self) -> None:
        """Sends queued messages to the actor, one Ray call at a time so that they stay in order."""
        while True:
            packets = [await self._outbox.get()]
            while not self._outbox.empty():
                packets.append(self._outbox.get_nowait())
            await self._actor.put.remote(packets)

    async def _read_loop(self) -> None:
        while True:
            self._send_to_server(Packet(self._key, await self._actor.take.remote()))

    async def _ping_loop(self) -> None:
        """Pings the replica's Ray actor every second, and raises when it stops answering.

        A ping is a separate Ray call, so that it does not wait behind large messages. The timeout
        counts one-second sleeps and not clock time, so suspending this machine does not make a
        healthy actor look dead.
        """
        timeout_s = _LOADING_PING_TIMEOUT_S
        while True:
            answer = asyncio.ensure_future(self._actor.ping.remote())
            try:
                for _ in range(timeout_s):
                    await asyncio.sleep(1)
                    if answer.done():
                        break
                else:
                    raise InferQueueError(f"it has not answered for {timeout_s} s")
            finally:
                answer.cancel()
            has_loaded = answer.result()
            if has_loaded:
                timeout_s = _PING_TIMEOUT_S


def _describe_stop(error: BaseException | None) -> str:
    """Returns a short phrase for the operator that says why a replica's actor stopped."""
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    if isinstance(error, ray.exceptions.ActorUnavailableError):
        return "the link to it broke"
    if isinstance(error, ray.exceptions.RayActorError):
        return "its process ended"
    if isinstance(error, ray.exceptions.RayTaskError):
        error = error.cause
    return describe_error(error)[:300] if isinstance(error, Exception) else "it was told to stop"
