"""Holds the set of served models, the catalog, and rebuilds it when the config or a file changes.

Two threads of its own do the slow work. One builds the catalogs, since a model may have to be
downloaded. The other watches the files, so that a download never delays noticing a change.
"""

from __future__ import annotations

import dataclasses
import queue
import threading
import time
from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple, Protocol

from msgspec.structs import replace

from scheduler.core.settings import Settings
from scheduler.errors import InferQueueError
from scheduler.models.file_change_detection import ModelFileWatcher
from scheduler.serving.registry.catalog import (
    ModelCatalog,
    ModelSpec,
    ServedModel,
    UnavailableModel,
)
from scheduler.serving.replica_messages import ModelLoaded

# The models' files are checked this often, which costs one `stat` each while nothing changes.
_CHECK_FILES_EVERY_S = 0.25
# A model's outgoing version still takes requests for this long, since some were tokenized for it.
# A request takes far less than this from its preparation to the queue.
_OUTGOING_S = 0.5


class CatalogBuilderProtocol(Protocol):
    """The methods of `CatalogBuilder`, declared here so that the service imports no llama.cpp."""

    def build(
        self, model_specs: Sequence[ModelSpec], max_loaded: int | None, reopen: Collection[str] = ()
    ) -> ModelCatalog: ...

    def keep_kv_size(self, name: str, kv_tokens: int, context_tokens: int) -> None: ...

    def record_failed_load(self, name: str, cause: str) -> None: ...

    def drop_superseded(self) -> None: ...

    def watched_files(self) -> list[ModelFileWatcher]: ...


class _Rebuild(NamedTuple):
    """A message that tells the background thread to rebuild the set of served models."""

    reopen: tuple[str, ...] = ()  # These models are opened again, even if they look unchanged.
    failed_load: tuple[str, str] | None = None  # A model whose load has failed, and the cause.


class ModelRegistry:
    """Owns the set of models being served (`catalog`), and the set that the config now asks for.

    The two differ while a changed model's old version is still in use. Any thread may read
    `catalog` and call `find`. Only the service's thread may do anything else.
    """

    def __init__(
        self,
        builder: CatalogBuilderProtocol,
        model_specs: Sequence[ModelSpec],
        max_loaded: int | None,
    ) -> None:
        """Fetches and sizes the configured models, and raises if the first, the default, fails."""
        self.catalog = builder.build(model_specs, max_loaded)
        for model in self.catalog.unavailable:
            # Going on would silently make another model the default.
            if model.settings.name == model_specs[0].label:
                raise InferQueueError(model.error)
        self._builder = builder
        self._listed = (model_specs, max_loaded)
        self._wanted = self.catalog
        self._in_use = {model.name: model for model in self.catalog.models}
        self._pins: dict[str, bool] = {}  # The operator's choices, which override the config's.
        self._outgoing_until_s: dict[int, float] = {}  # By version.
        self._jobs: queue.SimpleQueue[_Rebuild | None] = queue.SimpleQueue()
        self._closed = threading.Event()

    def find(self, name: str) -> ServedModel:
        """Returns the model of this name for a replica to load. No name means the default model.

        A model that has been removed or replaced is still found until its requests have ended.
        """
        if name:
            return self._in_use[name]
        return (*self.catalog.models, *self._in_use.values())[0]

    def record_first_load(self, loaded: ModelLoaded) -> None:
        """Stores the KV cache size, context length and timings from the default model's load."""
        first, *others = self.catalog.models
        kv_tokens = loaded.settings.kv_tokens
        context_tokens = loaded.info.context_tokens
        self._builder.keep_kv_size(first.name, kv_tokens, context_tokens)
        options = first.options
        if first.settings.kind == "generates":
            options = dataclasses.replace(options, kv_tokens=kv_tokens)
        first = dataclasses.replace(
            first,
            settings=replace(
                first.settings, kv_tokens=kv_tokens, cost=loaded.cost, load_s=loaded.load_s
            ),
            context_tokens=context_tokens,
            options=options,
        )
        self.catalog = dataclasses.replace(self.catalog, models=(first, *others))
        self._wanted = self.catalog
        self._in_use[first.name] = first

    def with_models(self, settings: Settings) -> Settings:
        """Returns a copy of the scheduler's `settings` that lists the models now being served.

        The copy also says how many of them may be loaded at once, and in how much memory.
        """
        catalog = self.catalog
        models = [*catalog.models, *catalog.replaced]
        models.sort(key=lambda model: catalog.names.index(model.name))
        return replace(
            settings,
            models=tuple(model.settings for model in models),
            max_loaded=catalog.max_loaded,
            room_bytes=catalog.memory_budget_bytes,
        )

    # Building new catalogs.

    def start(
        self, on_catalog: Callable[[ModelCatalog], None], on_error: Callable[[Exception], None]
    ) -> None:
        """Starts one thread that watches the model files, and one that rebuilds the served models.

        The rebuilding thread calls `on_catalog` with each new set of models, or `on_error` if it
        cannot build one.
        """
        threading.Thread(
            target=self._build_catalogs, args=(on_catalog, on_error), name="catalog", daemon=True
        ).start()
        threading.Thread(target=self._watch_files, name="model files", daemon=True).start()

    def close(self) -> None:
        self._closed.set()
        self._jobs.put(None)

    def set_models(self, model_specs: Sequence[ModelSpec], max_loaded: int | None) -> None:
        """Starts fetching and sizing a new list of models in the background, if it has changed."""
        if (model_specs, max_loaded) != self._listed:
            self._listed = (model_specs, max_loaded)
            self._jobs.put(_Rebuild())

    def reopen(self, name: str) -> None:
        """Has one model's files read again in the background, even if they look unchanged."""
        self._jobs.put(_Rebuild(reopen=(name,)))

    def record_failed_load(self, name: str, cause: str) -> None:
        """Reports a failed load, so that the model may revert to its last working config."""
        self._jobs.put(_Rebuild(failed_load=(name, cause)))

    def _watch_files(self) -> None:
        changed_before: set[ModelFileWatcher] = set()
        while not self._closed.wait(_CHECK_FILES_EVERY_S):
            changed = {files for files in self._builder.watched_files() if files.check_for_change()}
            if changed != changed_before:
                self._jobs.put(_Rebuild())
            changed_before = changed

    def _build_catalogs(
        self, on_catalog: Callable[[ModelCatalog], None], on_error: Callable[[Exception], None]
    ) -> None:
        while True:
            try:
                job = self._jobs.get(timeout=_CHECK_FILES_EVERY_S)
            except queue.Empty:
                self._builder.drop_superseded()
                continue
            if job is None:
                return
            try:
                if job.failed_load is not None:
                    self._builder.record_failed_load(*job.failed_load)
                on_catalog(self._builder.build(*self._listed, job.reopen))
            except Exception as error:  # Whatever went wrong, the models stay as they are.
                on_error(error)

    # Switching to a new catalog.

    @property
    def is_changing(self) -> bool:
        """Whether a changed model still waits for its old version to finish and be unloaded."""
        return len(self.catalog.models) < len(self._wanted.models)

    def set_pinned(self, name: str, pinned: bool) -> None:
        """Sets whether a model must stay loaded, overriding the config's `pinned`.

        This takes effect at the next call of `update_catalog`.
        """
        self._pins[name] = pinned

    def update_catalog(
        self, names_in_use: Collection[str], wanted: ModelCatalog | None = None
    ) -> None:
        """Switches the set of served models to `wanted`, or by default to the last set given.

        `names_in_use` are the models that the dispatcher still has. It cannot have two versions of
        one name. So if such a model has changed, its new version is listed as unavailable until a
        later call finds the name no longer in use.
        """
        if wanted is not None:
            self._wanted = wanted
        in_use = {name: model for name, model in self._in_use.items() if name in names_in_use}
        available = []
        unavailable = list(self._wanted.unavailable)
        replaced = []
        now = time.monotonic()
        for new in self._wanted.models:
            old = in_use.get(new.name, new)
            if old.version == new.version:
                available.append(self._with_new_settings(old, new))
                continue
            unavailable.append(UnavailableModel(new.settings, "", new.codec, new.files))
            until_s = self._outgoing_until_s.setdefault(old.version, now + _OUTGOING_S)
            if now < until_s and not old.files.changed:
                replaced.append(old)
        self._in_use = in_use | {model.name: model for model in available}
        self.catalog = dataclasses.replace(
            self._wanted, models=tuple(available), unavailable=unavailable, replaced=tuple(replaced)
        )
        if not self.is_changing:
            self._outgoing_until_s.clear()

    def _with_new_settings(self, old: ServedModel, new: ServedModel) -> ServedModel:
        """Returns the model `old` with the scheduler settings of `new`, its reconfigured form.

        The old KV cache size and step-time model are kept, since the model is not reloaded. So is
        an operator's choice to keep the model loaded or not.
        """
        pinned = self._pins.get(new.name, new.settings.pinned)
        settings = replace(
            new.settings, kv_tokens=old.settings.kv_tokens, cost=old.settings.cost, pinned=pinned
        )
        return dataclasses.replace(old, settings=settings)
