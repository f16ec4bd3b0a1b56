"""The server's end of the relay, and a replica that lies beyond it."""

from __future__ import annotations

import itertools
import os
import pickle
import shutil
import tempfile
import threading
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import NamedTuple

from scheduler.cluster import driver_messages
from scheduler.cluster.model_manifest import ModelManifest
from scheduler.cluster.replica_actor import ActorConfig
from scheduler.core.messages import LoadModel
from scheduler.core.settings import Settings
from scheduler.errors import InferQueueError
from scheduler.helper_process import HelperProcess
from scheduler.models.hardware.host_memory_limits import HostMemoryBudget
from scheduler.serving.replica_messages import (
    CommandBatch,
    ReplicaMessage,
    ReplicaPlaced,
    ReplicaStopped,
)

_LAST_WORDS_S = 10.0
_CLOSING_S = 15.0
_LONGEST_TEMP = 30  # Ray's sockets lie 75 bytes below it, and a socket's path may have 107


class _Relay(HelperProcess):
    """Either side removes its folder, since the other may have been killed."""

    def __init__(
        self, joining: driver_messages.JoinRequest, environment: Mapping[str, str]
    ) -> None:
        super().__init__("scheduler.cluster.ray_driver", environment)
        under = "/tmp" if len(tempfile.gettempdirb()) > _LONGEST_TEMP else None
        self._folder = Path(tempfile.mkdtemp(prefix="iq", dir=under))
        self.send((joining, self._folder))

    def close(self, wait_s: float) -> str:
        ending = super().close(wait_s)
        shutil.rmtree(self._folder, ignore_errors=True)
        return ending


class RemoteReplicaConfig(NamedTuple):
    """What every replica is made from."""

    find: Callable[[str], ModelManifest]  # with no name, the first
    settings: Settings
    host_memory: HostMemoryBudget | None


class RemoteReplica:
    def __init__(
        self,
        key: int,
        name: str,
        outfit: RemoteReplicaConfig,
        relay: HelperProcess,
        tell: Callable[[ReplicaMessage], None],
    ) -> None:
        self._key = key
        self._name = name
        self._outfit = outfit
        self._relay = relay
        self.tell = tell
        self._landed = False
        relay.send(driver_messages.StartActor(key))

    def land(self, box: str, sharing: int) -> None:
        find, settings, host_memory = self._outfit
        self._post([ActorConfig(self._name, settings, host_memory, sharing, find(""))])
        self._landed = True
        self.tell(ReplicaPlaced(box))

    def send(self, errand: CommandBatch) -> None:
        if landed := self._landed:
            loads = any(isinstance(order, LoadModel) for order in errand.orders)
            self._post([self._outfit.find(errand.model), errand] if loads else [errand])
        if errand.shut_down:
            self._relay.send(driver_messages.StopActor(self._key, _LAST_WORDS_S * landed))

    def _post(self, messages: list[ActorConfig | ModelManifest | CommandBatch]) -> None:
        self._relay.send(driver_messages.Packet(self._key, pickle.dumps(messages)))


class Cluster:
    """Making one joins it, or raises. A relay that is lost is replaced with the next replica."""

    def __init__(self, joining: driver_messages.JoinRequest) -> None:
        joining.options.check()
        self.on_sighting: Callable[[int | None, str], object] = lambda *_: None
        self._joining = joining
        self._environment = dict(os.environ)
        self._keys = itertools.count()
        self._lock = threading.Lock()
        self._replicas: dict[int, RemoteReplica] = {}
        relay = _Relay(joining, self._environment)
        [first] = relay.receive(1) or [None]
        if not isinstance(first, driver_messages.Joined):
            ending = relay.close(_CLOSING_S)
            raise InferQueueError(first.cause if first else f"Ray did not start: {ending}")
        self.joined: driver_messages.Joined = first
        self._relay: HelperProcess | None = self._attend(relay)

    def start(
        self, outfit: RemoteReplicaConfig, name: str, tell: Callable[[ReplicaMessage], None]
    ) -> RemoteReplica:
        with self._lock:
            again = self._joining._replace(earlier=self.joined)
            self._relay = self._relay or self._attend(_Relay(again, self._environment))
            key = next(self._keys)
            replica = self._replicas[key] = RemoteReplica(key, name, outfit, self._relay, tell)
        return replica

    def close(self) -> None:
        if (relay := self._relay) is not None:
            relay.close(_CLOSING_S)

    def _attend(self, relay: HelperProcess) -> HelperProcess:
        threading.Thread(target=self._listen, args=[relay], name="relay", daemon=True).start()
        return relay

    def _listen(self, relay: HelperProcess) -> None:
        cause = "the link to Ray was lost"
        for message in relay:
            if isinstance(message, driver_messages.JoinFailed):
                cause = message.cause
                break
            if isinstance(message, driver_messages.ClusterStatus):
                self.on_sighting(*message)
            elif not isinstance(message, driver_messages.Joined):
                self._hear(message)
        with self._lock:
            lost = self._replicas
            self._replicas = {}
            self._relay = None
        for replica in lost.values():
            replica.tell(ReplicaStopped(cause))
        relay.close(_CLOSING_S)

    def _hear(
        self,
        message: driver_messages.ActorPlaced
        | driver_messages.Packet
        | driver_messages.ActorStopped,
    ) -> None:
        with self._lock:
            replica = self._replicas.get(message.key)
            if isinstance(message, driver_messages.ActorStopped):
                self._replicas.pop(message.key, None)
        if replica is None:
            return
        if isinstance(message, driver_messages.ActorPlaced):
            replica.land(message.box, self.joined.sharing)
        elif isinstance(message, driver_messages.ActorStopped):
            replica.tell(ReplicaStopped(message.cause))
        else:
            for news in pickle.loads(message.data):
                if isinstance(news, ReplicaStopped) and self._relay is not None:
                    self._relay.send(driver_messages.StopActor(message.key, 0.0))
                replica.tell(news)
