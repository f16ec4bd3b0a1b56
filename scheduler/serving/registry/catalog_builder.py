"""Turns the config's list of models into a catalog, the set of models that are served.

On a config reload, only the models that have changed are fetched and read again.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Collection, Sequence
from contextlib import suppress
from typing import NamedTuple

from scheduler.backends.interface import Codec, EngineOptions
from scheduler.core.settings import ModelSettings
from scheduler.errors import InferQueueError
from scheduler.models.file_change_detection import ModelFileWatcher
from scheduler.models.hardware.host_memory_limits import HostMemoryBudget
from scheduler.serving.registry.catalog import ModelCatalog, ModelSpec, UnavailableModel
from scheduler.serving.registry.fetch_and_size_model import (
    AvailableMemory,
    ModelOpener,
    OpenedModel,
)


class _Failure(NamedTuple):
    """Why a model in the config could not be fetched, read or loaded."""

    cause: str
    files: ModelFileWatcher  # The entry is tried again when one of these changes.


class CatalogBuilder:
    """Builds the set of served models from the config, at startup and after each change.

    A model whose config entry is unchanged keeps its version and its KV cache size. If an entry is
    changed to one that cannot be opened, or that fails at its first load, the model keeps serving
    under its last good entry. Only one thread may call this at a time, except for `watched_files`.
    """

    def __init__(
        self, host_memory: HostMemoryBudget | None = None, survey: AvailableMemory | None = None
    ) -> None:
        """Creates a builder that has opened no model yet.

        `survey` is a remote replica's available memory. Models' KV caches are sized to fit it, or
        to fit this machine if it is None.
        """
        self._opener = ModelOpener(host_memory or HostMemoryBudget(), survey)
        # These four are by model name.
        self._opened: dict[str, OpenedModel] = {}
        self._last_good: dict[str, OpenedModel] = {}  # Each is kept until its successor has loaded.
        self._last_codecs: dict[str, Codec] = {}
        self._last_entries: dict[str, EngineOptions] = {}  # Each is the one that last served.
        # These two are by config entry, and no entry is in both.
        self._names: dict[EngineOptions, str] = {}
        self._failures: dict[EngineOptions, _Failure] = {}

    def build(
        self, model_specs: Sequence[ModelSpec], max_loaded: int | None, reopen: Collection[str] = ()
    ) -> ModelCatalog:
        """Fetches and sizes the configured models, and returns them as a new catalog.

        A model whose config is unchanged is reused, unless it is named in `reopen`. This raises if
        none of the models has ever been usable.
        """
        is_first_build = not self._last_codecs
        entries = [spec.engine for spec in model_specs]
        self._failures = {entry: why for entry, why in self._failures.items() if entry in entries}
        opened: dict[ModelSpec, OpenedModel] = {}
        unavailable = []
        names = []
        bad_entries = {}
        for spec in model_specs:
            name = self._names.get(spec.engine, spec.label)
            taken_names = {other.options.name for other in opened.values()}
            model = self._open_or_keep(spec, name, name in reopen, len(model_specs), taken_names)
            failure = self._failures.get(spec.engine)
            if model is not None:
                name = model.options.name
                opened[spec] = model
                self._last_codecs[name] = model.codec
                self._last_entries[name] = model.origin.requested
                if failure is not None:
                    bad_entries[name] = failure.cause
            elif failure is not None:
                settings = ModelSettings(name=name, aliases=spec.aliases)
                codec = self._last_codecs.get(name)
                unavailable.append(UnavailableModel(settings, failure.cause, codec, failure.files))
            names.append(name)
        if not opened and not self._last_codecs.keys() & names:
            raise InferQueueError(unavailable[0].error)
        # Only a model that is alone from the start has its KV cache's size chosen as it loads.
        if len(opened) > 1 or (opened and not is_first_build):
            opened = self._opener.divide_memory(opened, max_loaded)
        self._remember(opened, names)
        models = tuple(
            self._opener.served_model(spec, model, is_default=index == 0)
            for index, (spec, model) in enumerate(opened.items())
        )
        budget_bytes = self._opener.budget_bytes
        return ModelCatalog(models, unavailable, names, budget_bytes, max_loaded, bad_entries)

    def _open_or_keep(
        self,
        spec: ModelSpec,
        name: str,
        reopen: bool,
        model_count: int,
        taken_names: Collection[str],
    ) -> OpenedModel | None:
        """Returns the model for one config entry, reading its files only if something changed.

        If that fails, the failure is recorded, and the model's last working config is used if it
        has one.
        """
        entry = spec.engine
        old = None if name in taken_names else self._opened.get(name)
        failure = self._failures.get(entry)
        if failure is None:
            must_open = old is None or entry not in self._names
        else:
            must_open = failure.files.changed
        if not (must_open or reopen):
            return old
        # The files are looked at before the attempt, so that a change during it is not missed.
        named_paths = (entry.model, entry.mmproj, entry.chat_template, entry.draft)
        known_paths = [path for before in (old, failure) if before for path in before.files.paths]
        files = ModelFileWatcher([*named_paths, *known_paths])
        try:
            model = self._opener.open(spec, model_count)
            if model.options.name in taken_names:
                raise InferQueueError(
                    f"Two models are named {model.options.name}. Name one: NAME=SOURCE."
                )
        except InferQueueError as error:
            self._failures[entry] = _Failure(str(error), files)
            if old is not None and not (reopen and old.files.changed):
                return old
            return None if name in taken_names else self._open_last_entry(spec, name, model_count)
        self._failures.pop(entry, None)
        return model

    def _open_last_entry(self, spec: ModelSpec, name: str, model_count: int) -> OpenedModel | None:
        """Opens a model with its last working config, after its new config has failed."""
        last_entry = self._last_entries.get(name, spec.engine)
        if last_entry != spec.engine:
            with suppress(InferQueueError):
                return self._opener.open(dataclasses.replace(spec, engine=last_entry), model_count)
        return None

    def _remember(self, opened: dict[ModelSpec, OpenedModel], names: Sequence[str]) -> None:
        for name, model in self._opened.items():
            if model.files.was_loaded:
                self._last_good[name] = model
        self._opened = {model.options.name: model for model in opened.values()}
        self.drop_superseded()
        self._names = {
            spec.engine: model.options.name
            for spec, model in opened.items()
            if spec.engine not in self._failures
        }
        for name in self._last_codecs.keys() - names:
            del self._last_codecs[name], self._last_entries[name]

    def keep_kv_size(self, name: str, kv_tokens: int, context_tokens: int) -> None:
        """Remembers the KV cache and context sizes of a model's first load, for later loads."""
        model = self._opened[name]
        if model.codec.kind == "generates":
            memory = model.memory._replace(max_kv_tokens=kv_tokens, is_fixed=True)
            self._opened[name] = model._replace(memory=memory, context_tokens=context_tokens)

    def record_failed_load(self, name: str, cause: str) -> None:
        """Reverts a model to its last working config, if its new config has never loaded."""
        failed = self._opened.get(name)
        good = self._last_good.pop(name, None)
        if failed is None or good is None or failed.files.was_loaded or good.files.may_have_changed:
            return
        self._opened[name] = good
        for entry, entry_name in list(self._names.items()):
            if entry_name == name:
                del self._names[entry]
                self._failures[entry] = _Failure(cause, ModelFileWatcher(failed.files.paths))

    def drop_superseded(self) -> None:
        """Forgets the previous configuration of each changed model, once it is no longer needed.

        It is kept as a fallback until the new configuration has loaded, or the model is removed.
        """
        untried = {name for name, model in self._opened.items() if not model.files.was_loaded}
        self._last_good = {name: good for name, good in self._last_good.items() if name in untried}

    def watched_files(self) -> list[ModelFileWatcher]:
        """Returns the model files to watch for changes, including those of models that failed.

        Any thread may call this.
        """
        models = list(self._opened.values())
        failures = list(self._failures.values())
        return [model.files for model in models] + [failure.files for failure in failures]
