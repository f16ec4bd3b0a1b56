"""Loads a replica's models in the background, and gives up on a load that does not return.

A thread cannot be ended from outside. So a load that is given up keeps its engine, and frees it if
it ever returns. Until then, its model is not loaded again.
"""

from __future__ import annotations

import math
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field
from functools import partial

from scheduler.core.settings import Settings
from scheduler.errors import InferQueueError, describe_error
from scheduler.serving.registry.catalog import ServedModel
from scheduler.serving.replica_messages import ModelLoadFailed, ReplicaMessage, StuckLoadReturned
from scheduler.serving.worker.model_runner import ModelRunner

# A load may take this long, and also the time to read its weights from a slow network disk.
LOAD_LIMIT_S = 60.0
_SLOWEST_BYTES_PER_S = 25e6


def load_model(
    replica: str, served_model: ServedModel, settings: Settings, berth: ModelRunner | None = None
) -> tuple[ModelRunner, float]:
    """Loads a model, or loads it again into its `berth`, and returns how long that took.

    The time leaves out warming up, which happens only once.
    """
    _refuse_changed_files(served_model)
    began = time.perf_counter()
    is_new = berth is None
    if berth is None:
        berth = ModelRunner(replica, served_model, settings)
    else:
        berth.engine.reload()
    took_s = time.perf_counter() - began
    try:
        _refuse_changed_files(served_model)
        served_model.files.note_loaded()
        if is_new:
            berth.warm_up()
    except BaseException:
        berth.engine.unload()
        raise
    return berth, took_s


def _refuse_changed_files(served_model: ServedModel) -> None:
    if served_model.files.check_for_change():
        raise InferQueueError("Its files were changed or removed after it was opened.")


@dataclass(eq=False)
class _Load:
    model: str
    berth: ModelRunner | None  # It has one if it was loaded before.
    unloading_s: float
    result: Future[tuple[ModelRunner, float]] = field(default_factory=Future)
    began_s: float = field(default_factory=time.monotonic)
    limit_s: float = math.inf


class ModelLoader:
    """Only the worker's thread calls it. `post` has that thread do something between two steps."""

    def __init__(
        self,
        replica: str,
        find: Callable[[str], ServedModel],
        settings: Settings,
        post: Callable[[Callable[[], None]], None],
        tell: Callable[[ReplicaMessage], None],
        on_loaded: Callable[[str, ModelRunner, float], None],
    ) -> None:
        self._replica = replica
        self._find = find
        self._settings = settings
        self._post = post
        self._tell = tell
        self._on_loaded = on_loaded
        self._active: list[_Load] = []
        self._given_up: list[_Load] = []
        self._late_s: dict[str, float] = {}  # How long each model's load took, if it was given up.

    @property
    def is_loading(self) -> bool:
        return bool(self._active)

    def start(self, model: str, berth: ModelRunner | None, unloading_s: float) -> None:
        load = _Load(model, berth, unloading_s)
        self._active.append(load)
        load.result.add_done_callback(lambda _: self._post(partial(self._finish, load)))
        threading.Thread(target=self._run, args=(load, berth), name="loader", daemon=True).start()

    def _run(self, load: _Load, berth: ModelRunner | None) -> None:
        try:
            served_model = self._find(
                load.model
            )  # On a cluster this may download it, with no limit.
            limit_s = LOAD_LIMIT_S + served_model.codec.card.size_bytes / _SLOWEST_BYTES_PER_S
            load.began_s = time.monotonic()
            load.limit_s = max(limit_s, 2 * self._late_s.get(load.model, 0.0))
            berth, took_s = load_model(self._replica, served_model, self._settings, berth)
            if berth.settings.kv_tokens < served_model.terms.kv_tokens:
                berth.engine.close()
                raise InferQueueError("There is no memory for its pool. Lower its kv_tokens.")
            load.result.set_result((berth, took_s))
        except Exception as error:  # Whatever it was, only this model's requests fail.
            load.result.set_exception(error)

    def _finish(self, load: _Load) -> None:
        error = load.result.exception()
        if load in self._given_up:
            self._given_up.remove(load)
            self._late_s[load.model] = time.monotonic() - load.began_s
            _free(load.result)
            self._tell(StuckLoadReturned(load.model))
            return
        self._active.remove(load)
        if isinstance(error, Exception):
            self._tell(ModelLoadFailed(load.model, describe_error(error)))
        else:
            berth, took_s = load.result.result()
            self._on_loaded(load.model, berth, load.unloading_s + took_s)

    def watch(self) -> None:
        """Gives up on any load that is past its limit. Call it every few seconds."""
        for load in list(self._active):
            if time.monotonic() - load.began_s > load.limit_s:
                self._active.remove(load)
                self._given_up.append(load)
                cause = (
                    f"Its load has not returned after {load.limit_s:.0f} s. "
                    "Check the disk that holds it, and the GPU."
                )
                self._tell(ModelLoadFailed(load.model, cause, stuck=True))

    def is_using(self, berth: ModelRunner) -> bool:
        """Whether a load's thread may be inside that berth's engine, so nothing may free it."""
        return any(load.berth is berth for load in (*self._active, *self._given_up))

    def close(self) -> None:
        """It waits for no load. Each frees its engine when it returns."""
        for load in (*self._active, *self._given_up):
            load.result.add_done_callback(_free)


def _free(result: Future[tuple[ModelRunner, float]]) -> None:
    if result.exception() is None:
        result.result()[0].engine.unload()
