"""A replica inside an actor: the local one, with queues where its thread's neighbours were."""

from __future__ import annotations

import gc
import os
import pickle
import queue
import sys
import threading
import time
from collections import deque
from contextlib import suppress
from typing import NamedTuple

from scheduler.backends.interface import Compiled
from scheduler.cluster.model_manifest import ModelManifest
from scheduler.core.settings import Settings
from scheduler.errors import RequestError
from scheduler.models.hardware.host_memory_limits import (
    HostMemoryBudget,
    tune_malloc_to_release_memory,
)
from scheduler.serving.registry.catalog import ServedModel
from scheduler.serving.replica_messages import (
    CommandBatch,
    ModelLoaded,
    ReplicaMessage,
    ReplicaReport,
    StreamedTokens,
)
from scheduler.serving.transport.thread_replica import ThreadReplica
from scheduler.serving.worker.worker import WorkerConfig

_ORPHANED_S = 15
_PACE = 1 - 1e-4  # more than clocks differ by
_COMPILED_KEPT = 256
_CPU_BEAT_S = 0.2  # a call through Ray takes milliseconds of the cores that the model needs


class ActorConfig(NamedTuple):
    """A lodger's first message. Manifests and errands follow."""

    name: str
    settings: Settings
    host_memory: HostMemoryBudget | None
    sharing: int
    first: ModelManifest


class ReplicaActor:
    """Ray calls each method on a thread of its own, and one call of each at a time."""

    def __init__(self) -> None:
        sys.setswitchinterval(0.0002)  # as the service does, for its worker's sake
        tune_malloc_to_release_memory()
        self._news: queue.SimpleQueue[ReplicaMessage] = queue.SimpleQueue()
        self._manifests: dict[str, ModelManifest] = {}
        self._listings: dict[str, ServedModel] = {}
        self._compiled: deque[Compiled] = deque(maxlen=_COMPILED_KEPT)
        self._unheard_s = 0
        self._up = False
        self._beat_s = 0.0
        self._urgent = threading.Event()
        threading.Thread(target=self._end_once_orphaned, daemon=True).start()

    def _end_once_orphaned(self) -> None:
        """Cut off, it would hold its GPU for nobody. A pause of the whole box counts as 1 s."""
        while self._unheard_s < _ORPHANED_S:
            time.sleep(1)
            self._unheard_s += 1
        os._exit(1)

    def ping(self) -> bool:
        """Whether it has loaded its first model."""
        self._unheard_s = 0
        return self._up

    def put(self, packets: list[bytes]) -> None:
        for message in (one for packet in packets for one in pickle.loads(packet)):
            if isinstance(message, CommandBatch):
                self._prepare(message)
                self._replica.send(message)
            elif isinstance(message, ModelManifest):
                self._manifests[message.terms.name] = message
            else:
                self._start(message)

    def take(self) -> bytes:
        """All the news, once there is any. More of the same waits for the beat."""
        due_s = time.monotonic() + self._beat_s
        news = [self._news.get()]
        self._urgent.wait(due_s - time.monotonic())
        self._urgent.clear()
        while not self._news.empty():
            news.append(self._news.get())
        return pickle.dumps(news)

    def _start(self, lease: ActorConfig) -> None:
        self._lease = lease
        self._manifests[lease.first.terms.name] = lease.first
        recipe = WorkerConfig(self._find, lease.settings, lease.host_memory, _PACE, lease.sharing)
        self._replica = ThreadReplica(recipe, lease.name, self._tell)

    def _find(self, name: str) -> ServedModel:
        manifest = self._manifests[name] if name else self._lease.first
        served_model = self._listings.get(manifest.terms.name)
        if served_model is None or served_model.version != manifest.edition:
            served_model = self._listings[manifest.terms.name] = manifest.open(self._lease.sharing)
        return served_model

    def _prepare(self, errand: CommandBatch) -> None:
        """Grammars are compiled here, so that the worker's streams go on meanwhile."""
        if (served_model := self._listings.get(errand.model)) is not None:
            for task in errand.tasks.values():
                with suppress(RequestError):  # the worker will fail that request alone
                    self._compiled += served_model.codec.prepare_sampling(task.sampling)

    def _tell(self, news: ReplicaMessage) -> None:
        if isinstance(news, ModelLoaded) and not self._up:
            self._up = True
            self._beat_s = _CPU_BEAT_S * (news.source == "real" and not news.info.gpu_layers)
            gc.freeze()  # so that no collection walks what was loaded, between two steps
        self._news.put(news)
        if not _is_progress(news):
            self._urgent.set()


def _is_progress(news: ReplicaMessage) -> bool:
    if isinstance(news, ReplicaReport):
        return not (news.tally.events or news.tally.returned or news.tally.cache_matches)
    return isinstance(news, StreamedTokens)
