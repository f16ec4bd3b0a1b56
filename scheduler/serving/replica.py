"""A replica in this process: a thread that loads an engine, and then works it."""

from __future__ import annotations

import queue
import threading
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass, replace

import msgspec

from scheduler.backends.engine import Codec
from scheduler.backends.engines import EngineOptions, open_engine, spare_gpu_bytes
from scheduler.core.settings import Settings
from scheduler.errors import InferQueueError
from scheduler.serving.messages import Errand, Gone, News, Ready
from scheduler.serving.meter import Meter
from scheduler.serving.worker import Worker


@dataclass(frozen=True)
class Recipe:
    """What a replica is made from. A codec only answers questions, so one can serve several."""

    engine: EngineOptions
    codec: Codec
    settings: Settings
    host_memory_bytes: float | None = None  # with none, the settings say


class LocalReplica:
    """Loading, warming up and serving share one thread. Each thread that has decoded keeps an
    OpenMP team, and two teams sleep at every barrier: a third of the throughput."""

    def __init__(
        self, recipe: Recipe, name: str, kv_tokens: int | None, tell: Callable[[News], None]
    ) -> None:
        self._recipe, self._name, self._tell = recipe, name, tell
        self._options = replace(recipe.engine, kv_tokens=kv_tokens or recipe.engine.kv_tokens)
        self._inbox: queue.SimpleQueue[Errand] = queue.SimpleQueue()
        threading.Thread(target=self._run, name="worker", daemon=True).start()

    def send(self, errand: Errand) -> None:
        self._inbox.put(errand)

    def _run(self) -> None:
        cause = ""
        try:
            self._serve()
        except InferQueueError as error:
            cause = str(error)
        except Exception as error:  # whatever it was, no client may be left waiting
            cause = f"{type(error).__name__}: {error}"
        self._tell(Gone(cause))

    def _serve(self) -> None:
        recipe = self._recipe
        engine, kv_tokens = open_engine(self._options, recipe.codec)
        with closing(engine):
            pause, host_tokens = engine.pause, recipe.settings.host_tokens
            if pause and recipe.host_memory_bytes is not None:
                host_tokens = int(recipe.host_memory_bytes / pause.unit_bytes)
            settings = msgspec.structs.replace(
                recipe.settings,
                kv_tokens=kv_tokens,
                host_tokens=host_tokens,
                step_tokens=engine.step_tokens,
                small_chunks_dear=engine.source == "real" and not engine.info.gpu_layers,
                cached_prefixes=engine.cached_prefixes,
                pause=pause,
            )
            meter = Meter(engine, self._name)
            meter.warm_up(engine, settings.slots, kv_tokens)
            cost, spare = meter.fitter.model, spare_gpu_bytes(engine)
            self._tell(Ready(engine.source, engine.info, settings, cost, spare))
            Worker(self._name, engine, settings, meter, self._inbox, self._tell).run()
