"""Keeps the catalog as the operator lists it, while serving."""

from __future__ import annotations

import dataclasses
import queue
import threading
import time
from collections.abc import Callable, Collection, Sequence
from functools import partial
from typing import Protocol

from msgspec.structs import replace

from scheduler.core.settings import ModelSettings, Settings
from scheduler.errors import InferQueueError
from scheduler.models.file_change_detection import ModelFiles
from scheduler.serving.registry.catalog import (
    ModelCatalog,
    ModelSpec,
    ServedModel,
    UnavailableModel,
)
from scheduler.serving.replica_messages import ModelLoaded

_VERIFY_FILES_EVERY_S = 0.25
_OUTGOING_S = 0.5  # A request takes far less from its preparation to the queue.


class Opener(Protocol):
    """The library, as far as the service may know it."""

    def build(
        self, wishes: Sequence[ModelSpec], max_loaded: int | None, anew: Collection[str] = ()
    ) -> ModelCatalog: ...

    def keep_kv_size(self, name: str, kv_tokens: int, context_tokens: int) -> None: ...

    def watched_files(self) -> list[ModelFiles]: ...

    def drop_superseded(self) -> None: ...

    def note_failed_load(self, name: str, cause: str) -> None: ...


class ModelRegistry:
    """Any thread may read `catalog`, and call `find`. The service's does the rest.

    Once it follows the models, a thread of its own makes each new catalog, since a model
    may have to be fetched, and its disk may be slow. Another watches the files, so that a download
    and a change of some other model's file never wait for each other.
    """

    def __init__(
        self, library: Opener, wishes: Sequence[ModelSpec], max_loaded: int | None
    ) -> None:
        self._library = library
        self._listed = (wishes, max_loaded)
        self.catalog = self._wanted = library.build(wishes, max_loaded)
        for one in self.catalog.unavailable:
            if one.terms.name == wishes[0].label:  # or another would silently be the default
                raise InferQueueError(one.error)
        self.pins: dict[str, bool] = {}  # the operator's, over the config's
        self._in_use = {served_model.name: served_model for served_model in self.catalog.models}
        self._outgoing_until_s: dict[int, float] = {}  # by edition
        self._closed = threading.Event()
        self._jobs: queue.SimpleQueue[Callable[[], ModelCatalog] | None] = queue.SimpleQueue()

    def find(self, name: str) -> ServedModel:
        """For a replica. One that is no longer listed stays until its requests have ended."""
        return self._in_use[name] if name else (*self.catalog.models, *self._in_use.values())[0]

    def is_current(self, ready: ModelLoaded) -> bool:
        """It may have been changed or dropped while a replica loaded it."""
        listed = ((served_model.name, served_model.version) for served_model in self.catalog.models)
        return (ready.info.name, ready.model_version) in listed

    def note_first(self, ready: ModelLoaded) -> None:
        """Loading may have chosen its pool, or stepped down."""
        first, *others = self.catalog.models
        kv_tokens = ready.settings.kv_tokens
        context = ready.info.context_tokens
        self._library.keep_kv_size(first.name, kv_tokens, context)
        options = first.options
        if first.terms.kind == "generates":
            options = dataclasses.replace(options, kv_tokens=kv_tokens)
        terms = replace(first.terms, kv_tokens=kv_tokens, cost=ready.cost, load_s=ready.load_s)
        first = dataclasses.replace(first, terms=terms, context_tokens=context, options=options)
        self.catalog = self._wanted = dataclasses.replace(self.catalog, models=(first, *others))
        self._in_use[first.name] = first

    def follow(
        self, adopt: Callable[[ModelCatalog], None], fail: Callable[[Exception], None]
    ) -> None:
        """From now on, a new catalog goes to `adopt` whenever the entries or their files change."""
        threading.Thread(target=self._run, args=(adopt, fail), name="library", daemon=True).start()
        threading.Thread(target=self._watch_files, name="model files", daemon=True).start()

    def _watch_files(self) -> None:
        changed: set[ModelFiles] = set()
        while not self._closed.wait(_VERIFY_FILES_EVERY_S):
            before = changed
            changed = set(filter(ModelFiles.check_for_change, self._library.watched_files()))
            if changed != before:
                self._jobs.put(self._make_catalog)

    def _run(
        self, adopt: Callable[[ModelCatalog], None], fail: Callable[[Exception], None]
    ) -> None:
        while True:
            try:
                job = self._jobs.get(timeout=_VERIFY_FILES_EVERY_S)
            except queue.Empty:
                self._library.drop_superseded()
                continue
            if job is None:
                return
            try:
                adopt(job())
            except Exception as error:  # Whatever it was, the models stay as they are.
                fail(error)

    def _make_catalog(self, anew: Collection[str] = ()) -> ModelCatalog:
        return self._library.build(*self._listed, anew)

    def relist(self, wishes: Sequence[ModelSpec], max_loaded: int | None) -> None:
        if (wishes, max_loaded) != self._listed:
            self._listed = wishes, max_loaded
            self._jobs.put(self._make_catalog)

    def reopen(self, name: str) -> None:
        self._jobs.put(partial(self._make_catalog, [name]))

    def note_failed_load(self, name: str, cause: str) -> None:
        def job() -> ModelCatalog:
            self._library.note_failed_load(name, cause)
            return self._make_catalog()

        self._jobs.put(job)

    @property
    def changing(self) -> bool:
        return len(self.catalog.models) < len(self._wanted.models)

    def adopt(self, seated: Collection[str], wanted: ModelCatalog | None = None) -> None:
        """A new edition waits until the old one is no longer among the `seated`."""
        self._wanted = wanted = wanted or self._wanted
        in_use = {
            name: served_model for name, served_model in self._in_use.items() if name in seated
        }
        ready = []
        unready = list(wanted.unavailable)
        outgoing = []
        now = time.monotonic()
        for served_model in wanted.models:
            old = in_use.get(served_model.name, served_model)
            if old.version != served_model.version:
                unready.append(
                    UnavailableModel(served_model.terms, "", served_model.codec, served_model.files)
                )
                until_s = self._outgoing_until_s.setdefault(old.version, now + _OUTGOING_S)
                if now < until_s and not old.files.changed:
                    outgoing.append(old)
                continue
            pinned = self.pins.get(served_model.name, served_model.terms.pinned)
            kept = {"kv_tokens": old.terms.kv_tokens, "cost": old.terms.cost, "pinned": pinned}
            ready.append(dataclasses.replace(old, terms=replace(served_model.terms, **kept)))
        self._in_use = in_use | {served_model.name: served_model for served_model in ready}
        self.catalog = dataclasses.replace(
            wanted, models=tuple(ready), unavailable=unready, replaced=tuple(outgoing)
        )
        if not self.changing:
            self._outgoing_until_s.clear()

    def settings(self, others: Settings) -> Settings:
        catalog = self.catalog
        served = sorted(
            (*catalog.models, *catalog.replaced), key=lambda one: catalog.names.index(one.name)
        )
        models: tuple[ModelSettings, ...] = tuple(served_model.terms for served_model in served)
        room = {"max_loaded": catalog.max_loaded, "room_bytes": catalog.memory_budget_bytes}
        return replace(others, models=models, **room)

    def close(self) -> None:
        self._closed.set()
        self._jobs.put(None)
