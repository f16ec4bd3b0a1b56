"""Holds the set of served models, the catalog, and rebuilds it when the config or a file changes.

Two threads of its own do the slow work. One builds the catalogs, since a model may have to be
downloaded. The other watches the files, so that a download never delays noticing a change.
"""

from __future__ import annotations

import dataclasses
import queue
import threading
from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple, Protocol, TypeVar

from msgspec.structs import replace

from scheduler.core.settings import Settings
from scheduler.errors import InferQueueError
from scheduler.serving.registry.catalog import ModelCatalog, ModelSpec, ServedModel
from scheduler.serving.replica_messages import ModelLoaded

# The models' files are checked this often, which costs one `stat` each while nothing changes.
_CHECK_FILES_EVERY_S = 0.25

_Started = TypeVar("_Started")


class CatalogBuilderProtocol(Protocol):
    """The methods of `CatalogBuilder`, declared here so that the service imports no llama.cpp."""

    def build(
        self, model_specs: Sequence[ModelSpec], max_loaded: int | None, reopen: Collection[str] = ()
    ) -> ModelCatalog: ...

    def keep(self, model: ServedModel) -> None: ...

    def revert(self, failed: ServedModel, good: ServedModel, cause: str) -> None: ...

    def leave_out(self, failed: ServedModel, cause: str) -> None: ...

    def check_files(self) -> bool: ...


class _Rebuild(NamedTuple):
    """A message that tells the background thread to rebuild the set of served models."""

    reopen: tuple[str, ...] = ()  # These models are opened again, even if they look unchanged.
    revert: tuple[ServedModel, ServedModel, str] | None = None  # The builder's `revert` takes this.


class ModelRegistry:
    """Owns each model's newest version (`catalog`), and the version that replicas load (`find`).

    The two differ while a changed model's old version finishes its requests. Any thread may read
    `catalog`, and call `find` and `is_untried`. Only the service's thread may do anything else.
    """

    def __init__(
        self,
        builder: CatalogBuilderProtocol,
        model_specs: Sequence[ModelSpec],
        max_loaded: int | None,
    ) -> None:
        """Fetches and sizes the configured models, and raises if the first, the default, fails."""
        self._builder = builder
        self._listed = (model_specs, max_loaded)
        self._build_first_catalog()
        self._pins: dict[str, bool] = {}  # The operator's choices, which override the config's.
        # By name, the version that was last loaded, until its replacement has loaded too.
        self._last_good: dict[str, ServedModel] = {}
        # By version that has failed its first load, the one to serve in its place.
        self._fallbacks: dict[int, ServedModel] = {}
        self._jobs: queue.SimpleQueue[_Rebuild | None] = queue.SimpleQueue()
        self._closed = threading.Event()

    def _build_first_catalog(self) -> None:
        model_specs, max_loaded = self._listed
        self.catalog = self._builder.build(model_specs, max_loaded)
        for model in self.catalog.unavailable:
            # Going on would silently make another model the default.
            if model.settings.name == model_specs[0].label:
                raise InferQueueError(model.error)
        self._wanted = self.catalog
        self._in_use = {model.name: model for model in self.catalog.models}
        self._last_default = self.catalog.local_models[:1]

    def try_each_default(self, start: Callable[[], _Started]) -> _Started:
        """Returns the result of `start`, which loads the default model or raises.

        A model of Ollama's store that fails so is left out, and the next one is tried.
        """
        in_store = {spec.label for spec in self._listed[0] if spec.store_entry}
        while True:
            default = (self.catalog.local_models or self.catalog.models)[0]
            try:
                return start()
            except InferQueueError as error:
                if default.name not in in_store:
                    raise
                self._builder.leave_out(default, str(error))
            self._build_first_catalog()

    def find(self, name: str) -> ServedModel:
        """Returns the model of this name for a replica to load, or for "" the one to start with.

        A replica starts with the first local model, or with another if that one's files are gone. A
        model that has been removed or replaced is still found until its requests have ended.
        """
        if name:
            return self._in_use[name]
        models = [self._in_use[model.name] for model in self.catalog.local_models]
        models = models or self._last_default  # Ollama's store has been emptied.
        return next((model for model in models if not model.files.changed), models[0])

    def record_first_load(self, loaded: ModelLoaded) -> None:
        """Stores the KV cache size, context length and timings from the first local load."""
        if not self.catalog.local_models:
            return
        first = self.catalog.local_models[0]
        kv_tokens = loaded.settings.kv_tokens
        options = first.options
        memory = first.memory
        if first.settings.kind == "generates":
            options = dataclasses.replace(options, kv_tokens=kv_tokens)
            memory = memory._replace(max_kv_tokens=kv_tokens, is_fixed=True)
        first = dataclasses.replace(
            first,
            settings=replace(
                first.settings, kv_tokens=kv_tokens, cost=loaded.cost, load_s=loaded.load_s
            ),
            context_tokens=loaded.info.context_tokens,
            options=options,
            memory=memory,
        )
        self._builder.keep(first)
        models = tuple(first if one.name == first.name else one for one in self.catalog.models)
        self.catalog = dataclasses.replace(self.catalog, models=models)
        self._wanted = self.catalog
        self._in_use[first.name] = first

    def with_models(self, settings: Settings) -> Settings:
        """Returns a copy of the scheduler's `settings` that lists the models now being served.

        The copy also says how many of them may be loaded at once, and in how much memory.
        """
        catalog = self.catalog
        return replace(
            settings,
            models=tuple(self._in_use[model.name].settings for model in catalog.models),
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

    def _watch_files(self) -> None:
        while not self._closed.wait(_CHECK_FILES_EVERY_S):
            if self._builder.check_files() and self._jobs.empty():
                self._jobs.put(_Rebuild())
            # The builder has forgotten the old versions that are still finishing their requests.
            for files in [model.files for model in list(self._in_use.values())]:
                files.check_for_change()

    def _build_catalogs(
        self, on_catalog: Callable[[ModelCatalog], None], on_error: Callable[[Exception], None]
    ) -> None:
        while (job := self._jobs.get()) is not None:
            try:
                if job.revert is not None:
                    self._builder.revert(*job.revert)
                on_catalog(self._builder.build(*self._listed, job.reopen))
            except Exception as error:  # Whatever went wrong, the models stay as they are.
                on_error(error)
            del job  # It would keep a replaced model's tokenizer in memory until the next one.

    # Switching to a new catalog.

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
        one name. So if such a model has changed, its old version stays in use until `use_newest`.
        """
        if wanted is not None:
            self._wanted = wanted
        in_use = {name: model for name, model in self._in_use.items() if name in names_in_use}
        models = []
        for built in self._wanted.models:
            new = self._fallbacks.get(built.version, built)
            old = in_use.get(new.name, new)
            is_same_version = old.version == new.version
            cost = (old if is_same_version else new).settings.cost
            pinned = self._pins.get(new.name, new.settings.pinned)
            new = dataclasses.replace(new, settings=replace(new.settings, cost=cost, pinned=pinned))
            models.append(new)
            if is_same_version:
                in_use[new.name] = new
        self._in_use = in_use
        self.catalog = dataclasses.replace(self._wanted, models=tuple(models))
        self._last_default = self.catalog.local_models[:1] or self._last_default
        versions = {model.version for model in (*self._wanted.models, *in_use.values())}
        self._fallbacks = {key: good for key, good in self._fallbacks.items() if key in versions}
        self._last_good = {name: good for name, good in self._last_good.items() if name in in_use}

    # Replacing a model's version.

    def use_newest(self, name: str) -> ServedModel:
        """Has replicas load a model's newest version from now on, and returns that version."""
        old = self._in_use[name]
        new = next(model for model in self.catalog.models if model.name == name)
        self._in_use[name] = new
        if new.files.was_loaded:
            self._last_good.pop(name, None)
        elif old.files.was_loaded:
            self._last_good[name] = old
        return new

    def mark_loaded(self, name: str) -> None:
        """Records that a model has loaded, and starts hashing its files to detect changes.

        This covers only this machine's files, since a remote replica tracks its own copies.
        """
        self._in_use[name].files.note_loaded()
        self._last_good.pop(name, None)

    def is_untried(self, name: str) -> bool:
        """Whether a model's version in use has replaced one that worked, and has yet to load."""
        return name in self._last_good

    def reject(self, name: str, cause: str) -> bool:
        """Gives up on a model's untried version, and returns whether there is one to go back to.

        If so, that one is in the catalog from the next call of `update_catalog`.
        """
        good = self._last_good.get(name)
        if good is None or good.files.may_have_changed:
            return False
        failed = self._in_use[name]
        self._fallbacks[failed.version] = good
        self._jobs.put(_Rebuild(revert=(failed, good, cause)))
        return True

    def is_rejected(self, name: str) -> bool:
        """Whether `reject` has given up on the model's version in use."""
        return self._in_use[name].version in self._fallbacks
