"""Runs a replica's worker thread inside a Ray actor, and pickles its messages in and out."""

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

from scheduler.backends.interface import CompiledSampler
from scheduler.cluster.model_manifest import ModelManifest
from scheduler.core.settings import Settings
from scheduler.errors import RequestError
from scheduler.models.hardware.host_memory_limits import (
    HostMemoryBudget,
    tune_malloc_to_release_memory,
)
from scheduler.serving.registry.catalog import ServedModel
from scheduler.serving.replica_messages import (
    GIL_SWITCH_INTERVAL_S,
    CommandBatch,
    ModelLoaded,
    ReplicaMessage,
    ReplicaReport,
    StreamedTokens,
)
from scheduler.serving.transport.thread_replica import ThreadReplica
from scheduler.serving.worker.worker import WorkerConfig

# An actor that has had no ping for this long exits, since it would hold its GPU for nobody.
_ORPHANED_AFTER_S = 15
# The worker's clock runs slow by more than two machines' clocks differ, so it is never ahead.
_CLOCK_RATE = 1 - 1e-4
# This many compiled grammars are kept alive, so that the worker finds them in the codec's cache.
_COMPILED_KEPT = 256
# On a CPU, mere progress is sent only this often, since each call through Ray takes milliseconds
# of the cores that the model needs.
_CPU_SEND_INTERVAL_S = 0.2


class ActorConfig(NamedTuple):
    """The first message to a replica's Ray actor, with its settings and the model to load."""

    name: str
    settings: Settings
    host_memory: HostMemoryBudget | None
    replicas_per_node: int
    first_model: ModelManifest


ToActor = ActorConfig | ModelManifest | CommandBatch


class ReplicaActor:
    """The Ray actor that hosts one model replica.

    Ray's driver calls `put` to send it commands, `take` to collect its messages and `ping` to keep
    it alive. Each of the three runs on a thread of its own.
    """

    _config: ActorConfig
    _replica: ThreadReplica

    def __init__(self) -> None:
        sys.setswitchinterval(GIL_SWITCH_INTERVAL_S)
        tune_malloc_to_release_memory()
        self._manifests: dict[str, ModelManifest] = {}
        self._models: dict[str, ServedModel] = {}
        self._compiled: deque[CompiledSampler] = deque(maxlen=_COMPILED_KEPT)
        self._outbox: queue.SimpleQueue[ReplicaMessage] = queue.SimpleQueue()
        self._send_interval_s = 0.0
        self._has_urgent_message = threading.Event()
        self._has_loaded = False
        self._seconds_since_ping = 0
        threading.Thread(target=self._exit_when_orphaned, daemon=True).start()

    def ping(self) -> bool:
        """Keeps the actor alive, and returns whether it has loaded its first model."""
        self._seconds_since_ping = 0
        return self._has_loaded

    def _exit_when_orphaned(self) -> None:
        """Exits the process once the server's pings stop, so that its GPU is freed.

        It counts sleeps and reads no clock, so that a suspended machine does not lose its actor.
        """
        while self._seconds_since_ping < _ORPHANED_AFTER_S:
            time.sleep(1)
            self._seconds_since_ping += 1
        os._exit(1)

    def put(self, packets: list[bytes]) -> None:
        """Unpickles the server's messages, and passes their commands to the worker's thread."""
        for packet in packets:
            for message in pickle.loads(packet):
                self._handle(message)

    def _handle(self, message: ToActor) -> None:
        if isinstance(message, CommandBatch):
            self._compile_grammars(message)
            self._replica.send(message)
        elif isinstance(message, ModelManifest):
            self._manifests[message.settings.name] = message
        else:
            self._start_worker(message)

    def _start_worker(self, config: ActorConfig) -> None:
        self._config = config
        self._manifests[config.first_model.settings.name] = config.first_model
        worker_config = WorkerConfig(
            self._find_model,
            config.settings,
            config.host_memory,
            _CLOCK_RATE,
            config.replicas_per_node,
        )
        self._replica = ThreadReplica(worker_config, config.name, self._queue_message)

    def _find_model(self, name: str) -> ServedModel:
        """Returns the named model for the worker to load, or the actor's first model for "".

        The model is fetched to this node first, if it is new or has changed since its last load.
        """
        manifest = self._manifests[name] if name else self._config.first_model
        model = self._models.get(manifest.settings.name)
        if model is None or model.version != manifest.version:
            model = manifest.open(self._config.replicas_per_node)
            self._models[model.name] = model
        return model

    def _compile_grammars(self, batch: CommandBatch) -> None:
        """Compiles new requests' grammars on this thread, so that the worker need not stall."""
        model = self._models.get(batch.model)
        if model is None:
            return
        for task in batch.tasks.values():
            with suppress(RequestError):  # The worker meets the same error, and fails that request.
                self._compiled += model.codec.prepare_sampling(task.sampling)

    def _queue_message(self, message: ReplicaMessage) -> None:
        if isinstance(message, ModelLoaded) and not self._has_loaded:
            self._has_loaded = True
            if message.source == "real" and not message.info.gpu_layers:
                self._send_interval_s = _CPU_SEND_INTERVAL_S
            gc.freeze()  # No collection between two steps then walks all that was loaded.
        self._outbox.put(message)
        if not _is_only_progress(message):
            self._has_urgent_message.set()

    def take(self) -> bytes:
        """Waits for the worker's messages to the server, and returns them as a pickled list.

        On a CPU, messages with nothing but new tokens are batched, to save calls through Ray.
        """
        due_s = time.monotonic() + self._send_interval_s
        messages = [self._outbox.get()]
        self._has_urgent_message.wait(due_s - time.monotonic())
        self._has_urgent_message.clear()
        while not self._outbox.empty():
            messages.append(self._outbox.get())
        return pickle.dumps(messages)


def _is_only_progress(message: ReplicaMessage) -> bool:
    """Whether a replica's message has only tokens or metrics, and so may be sent a little late."""
    if isinstance(message, ReplicaReport):
        stats = message.stats
        return not (stats.events or stats.returned or stats.cache_matches)
    return isinstance(message, StreamedTokens)
