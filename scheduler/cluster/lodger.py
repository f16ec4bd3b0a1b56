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

from scheduler.backends.engine import Compiled
from scheduler.cluster.manifest import Manifest
from scheduler.core.settings import Settings
from scheduler.errors import RequestError
from scheduler.models.host import HostMemory, return_freed_memory
from scheduler.serving.catalog import Listing
from scheduler.serving.messages import Bulletin, Errand, Gained, News, Ready
from scheduler.serving.replica import LocalReplica
from scheduler.serving.worker import Recipe

_ORPHANED_S = 15
_PACE = 1 - 1e-4  # more than clocks differ by
_COMPILED_KEPT = 256
_CPU_BEAT_S = 0.2  # a call through Ray takes milliseconds of the cores that the model needs


class Lease(NamedTuple):
    """A lodger's first message. Manifests and errands follow."""

    name: str
    settings: Settings
    host_memory: HostMemory | None
    sharing: int
    first: Manifest


class Lodger:
    """Ray calls each method on a thread of its own, and one call of each at a time."""

    def __init__(self) -> None:
        sys.setswitchinterval(0.0002)  # as the service does, for its worker's sake
        return_freed_memory()
        self._news: queue.SimpleQueue[News] = queue.SimpleQueue()
        self._manifests: dict[str, Manifest] = {}
        self._listings: dict[str, Listing] = {}
        self._compiled: deque[Compiled] = deque(maxlen=_COMPILED_KEPT)
        self._unheard_s, self._up = 0, False
        self._beat_s, self._urgent = 0.0, threading.Event()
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
            if isinstance(message, Errand):
                self._prepare(message)
                self._replica.send(message)
            elif isinstance(message, Manifest):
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

    def _start(self, lease: Lease) -> None:
        self._lease, self._manifests[lease.first.terms.name] = lease, lease.first
        recipe = Recipe(self._find, lease.settings, lease.host_memory, _PACE, lease.sharing)
        self._replica = LocalReplica(recipe, lease.name, self._tell)

    def _find(self, name: str) -> Listing:
        manifest = self._manifests[name] if name else self._lease.first
        listing = self._listings.get(manifest.terms.name)
        if listing is None or listing.edition != manifest.edition:
            listing = self._listings[manifest.terms.name] = manifest.open(self._lease.sharing)
        return listing

    def _prepare(self, errand: Errand) -> None:
        """Grammars are compiled here, so that the worker's streams go on meanwhile."""
        if (listing := self._listings.get(errand.model)) is not None:
            for task in errand.tasks.values():
                with suppress(RequestError):  # the worker will fail that request alone
                    self._compiled += listing.codec.prepare(task.sampling)

    def _tell(self, news: News) -> None:
        if isinstance(news, Ready) and not self._up:
            self._up = True
            self._beat_s = _CPU_BEAT_S * (news.source == "real" and not news.info.gpu_layers)
            gc.freeze()  # so that no collection walks what was loaded, between two steps
        self._news.put(news)
        if not _is_progress(news):
            self._urgent.set()


def _is_progress(news: News) -> bool:
    if isinstance(news, Bulletin):
        return not (news.tally.events or news.tally.returned or news.tally.prices)
    return isinstance(news, Gained)
