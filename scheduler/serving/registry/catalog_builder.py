"""Turns the config's list of models into a catalog, the set of models that are served.

On a config reload, only the models that have changed are fetched and read again.
"""

from __future__ import annotations

import dataclasses
import operator
from collections.abc import Collection, Sequence
from contextlib import suppress
from typing import NamedTuple

from scheduler.backends.interface import EngineOptions
from scheduler.core.settings import ModelSettings
from scheduler.errors import InferQueueError, describe_error
from scheduler.models.file_change_detection import ModelFileWatcher
from scheduler.models.hardware.host_memory_limits import HostMemoryBudget
from scheduler.models.sources import ollama_store
from scheduler.serving.engine_processes import EngineProcesses
from scheduler.serving.registry.catalog import (
    ModelCatalog,
    ModelSpec,
    OpenAttempt,
    ServedModel,
    UnavailableModel,
    UnopenedModel,
)
from scheduler.serving.registry.fetch_and_size_model import (
    AvailableMemory,
    ModelOpener,
    OpenedModel,
    RunSizing,
)
from scheduler.serving.registry.opening_queue import OpeningQueue
from scheduler.serving.registry.upstream_models import UpstreamModels


class _Outcome(NamedTuple):
    """What has become of the listed models in one build."""

    opened: dict[ModelSpec, OpenedModel]
    attempts: dict[ModelSpec, OpenAttempt]
    unopened: list[UnopenedModel]

    @property
    def first_chat_model(self) -> ModelSpec | None:
        return next(
            (spec for spec, one in self.opened.items() if one.codec.kind == "generates"), None
        )


class CatalogBuilder:
    """Builds the set of served models from the config, at startup and after each change.

    A model keeps its version and its KV cache size, unless a change needs its weights to be loaded
    again. A model that has once been opened stays in the catalog for as long as it is listed: if
    its entry or files are changed to some that cannot be opened, its last good version does. That
    does not hold for a model that has changed in Ollama's store, which is then left out. Only one
    thread may call this at a time, except for `check_files`.
    """

    def __init__(
        self,
        host_memory: HostMemoryBudget | None = None,
        survey: AvailableMemory | None = None,
        run_sizing: RunSizing = operator.call,
    ) -> None:
        """Creates a builder that has opened no model yet.

        `survey` is a remote replica's available memory. Models' KV caches are sized to fit it, or
        to fit this machine if it is None.
        """
        self._opener = ModelOpener(host_memory or HostMemoryBudget(), survey, run_sizing)
        self._upstream_models = UpstreamModels(self._opener.versions)
        self._opened: dict[str, OpenedModel] = {}  # By name.
        self._attempts: dict[EngineOptions, OpenAttempt] = {}  # By config entry.
        self._last_specs: Sequence[ModelSpec] = ()
        self._queue = OpeningQueue()
        self._trial_process: EngineProcesses | None = None  # It lasts for one build.

    def build(
        self, model_specs: Sequence[ModelSpec], max_loaded: int | None, reopen: Collection[str] = ()
    ) -> ModelCatalog:
        """Fetches and sizes the configured models, and returns them as a new catalog.

        A model whose entry and files are unchanged is reused, unless it is named in `reopen`. This
        raises if there are local models, and none of them is usable at the first call.
        """
        local_specs = [spec for spec in model_specs if not spec.upstreams]
        if local_specs:
            local = self._build_local(local_specs, max_loaded, reopen)
        else:
            self._opened, self._attempts = {}, {}
            self._queue.begin_catalog()
            local = ModelCatalog((), (), (), max_loaded=max_loaded)
        return self._upstream_models.add_to(local, model_specs)

    def _build_local(
        self, model_specs: Sequence[ModelSpec], max_loaded: int | None, reopen: Collection[str]
    ) -> ModelCatalog:
        try:
            outcome = self._open_all(model_specs, reopen)
        finally:
            if self._trial_process is not None:
                self._trial_process.close()
                self._trial_process = None
        opened, attempts_by_spec, unopened = outcome
        attempts = {spec.engine: attempt for spec, attempt in attempts_by_spec.items()}
        if not opened and not unopened and attempts:
            return self._build_last_list(attempts, max_loaded, reopen)
        if not opened and not self._last_specs:
            raise InferQueueError(_why_none_is_usable(outcome))
        waiting = [model for model in unopened if not model.error]
        # Only a model that is alone from the start has its KV cache's size chosen as it loads.
        if opened and (len(opened) > 1 or waiting or self._last_specs):
            opened = self._opener.divide_memory(opened, waiting, max_loaded)
        self._opened = {model.options.name: model for model in opened.values()}
        self._attempts = attempts
        self._last_specs = model_specs
        return self._make_catalog(outcome._replace(opened=opened), max_loaded)

    def _open_all(self, model_specs: Sequence[ModelSpec], reopen: Collection[str]) -> _Outcome:
        """Opens each model that is new or has changed, but for those that wait or are left out."""
        outcome = _Outcome({}, {}, [])
        # A store's models take turns in memory, so those that are not pinned count as one.
        own_shares = sum(spec.pinned or not spec.store_entry for spec in model_specs)
        model_count = min(len(model_specs), own_shares + 1)
        self._queue.begin_catalog()
        for spec in model_specs:
            name = self._known_name(spec)
            settings = ModelSettings(name=name, aliases=spec.aliases)
            if spec.store_entry and spec.store_entry.error:
                outcome.unopened.append(UnopenedModel(settings, spec.store_entry.error))
                continue
            taken_names = {other.options.name for other in outcome.opened.values()}
            model = None if name in taken_names else self._opened.get(name)
            attempt = self._attempts.get(spec.engine)
            if model is None and attempt is None and spec.can_wait:
                is_starting = not self._last_specs
                is_needed_to_start = is_starting and outcome.first_chat_model is None
                if not (is_needed_to_start or self._queue.is_due(spec, is_starting)):
                    outcome.unopened.append(self._queue.postpone(spec))
                    continue
            is_forced = attempt is not None and (attempt.stamp != spec.stamp or name in reopen)
            if attempt is None or is_forced or _is_out_of_date(attempt, model):
                # A model that its store lacks just now stays as it is. Either the store comes back,
                # or the next list of models will lack it too.
                if not spec.store_entry or ollama_store.listed_name(spec.engine.model or ""):
                    model, attempt = self._open(spec, name, model, model_count, taken_names)
                elif model is None or attempt is None:
                    outcome.unopened.append(self._queue.postpone(spec))
                    continue
            outcome.attempts[spec] = attempt
            if model is not None:
                outcome.opened[spec] = model
            elif spec.store_entry:
                outcome.unopened.append(UnopenedModel(settings, attempt.error))
        return outcome

    def _make_catalog(self, outcome: _Outcome, max_loaded: int | None) -> ModelCatalog:
        opened, attempts, unopened = outcome
        chat_model = outcome.first_chat_model
        if chat_model and next(iter(opened)).store_entry:  # A store's default is a chat model.
            opened = {chat_model: opened[chat_model]} | opened
        models = tuple(
            self._opener.served_model(spec, model, is_default=index == 0)
            for index, (spec, model) in enumerate(opened.items())
        )
        names = []
        unavailable = []
        bad_entries = {}
        for spec, attempt in attempts.items():
            if spec in opened or not spec.store_entry:
                names.append(attempt.name)
            if spec in opened and attempt.error:
                bad_entries[attempt.name] = attempt
            elif spec not in opened and not spec.store_entry:
                settings = ModelSettings(name=attempt.name, aliases=spec.aliases)
                unavailable.append(UnavailableModel(settings, attempt.error, attempt.files))
        return ModelCatalog(
            models,
            unavailable,
            names + [model.settings.name for model in unopened if not model.error],
            self._opener.budget_bytes,
            max_loaded,
            bad_entries,
            unopened,
        )

    def _build_last_list(
        self,
        failed: dict[EngineOptions, OpenAttempt],
        max_loaded: int | None,
        reopen: Collection[str],
    ) -> ModelCatalog:
        """Builds the last usable list of models, in place of one whose entries have all failed."""
        first = next(iter(failed.values()))
        if not self._last_specs:
            raise InferQueueError(first.error)
        catalog = self._build_local(self._last_specs, max_loaded, reopen)
        self._attempts = self._attempts | failed
        bad_entries = {model.name: first for model in catalog.models[:1]}
        return dataclasses.replace(catalog, bad_entries={**bad_entries, **catalog.bad_entries})

    def _known_name(self, spec: ModelSpec) -> str:
        """Returns the name that a model had in the last build, since opening it may name it."""
        for entry, attempt in self._attempts.items():
            if (entry.name, entry.model) == (spec.engine.name, spec.engine.model):
                return attempt.name
        return spec.label

    def _open(
        self,
        spec: ModelSpec,
        name: str,
        old: OpenedModel | None,
        model_count: int,
        taken_names: Collection[str],
    ) -> tuple[OpenedModel | None, OpenAttempt]:
        """Opens a config entry, and returns the model to serve with the record of the attempt.

        If the entry cannot be opened, that model is the last good one, `old`.
        """
        entry = spec.engine
        if spec.store_entry and self._trial_process is None:
            self._trial_process = EngineProcesses()
        trial_process = self._trial_process if spec.store_entry else None
        # The files are looked at before the attempt, so that a change during it is not missed.
        template_file = ModelFileWatcher([entry.chat_template])
        all_files = _watch_all_files(entry, old)
        lost_files = old is not None and old.files.check_for_change()
        try:
            model = self._opener.open(entry, model_count, trial_process=trial_process)
            if model.options.name in taken_names:
                raise InferQueueError(
                    f"Two models are named {model.options.name}. Name one: NAME=SOURCE."
                )
        except Exception as error:  # Whatever went wrong, the other models are not affected.
            if spec.store_entry and (lost_files or not self._has_tried(name, spec.stamp)):
                old = None
            if old is not None and lost_files:
                with suppress(Exception):  # The last good entry may work with the new files.
                    old = self._opener.open(old.origin.requested, model_count, old.origin.template)
                    lost_files = False
            return old, OpenAttempt(name, all_files, describe_error(error), lost_files, spec.stamp)
        if old is not None and not lost_files:
            model = _without_reload(old, model) or model
        return model, OpenAttempt(model.options.name, template_file, stamp=spec.stamp)

    def _has_tried(self, name: str, stamp: object) -> bool:
        return any((one.name, one.stamp) == (name, stamp) for one in self._attempts.values())

    def leave_out(self, failed: ServedModel, cause: str) -> None:
        """Has the first catalog built again, without a model of Ollama's store that has failed."""
        self._last_specs = ()
        del self._opened[failed.name]
        entry = failed.origin.requested
        self._attempts[entry] = self._attempts[entry]._replace(error=cause)

    def keep(self, model: ServedModel) -> None:
        """Has later builds serve this version of a model, with the sizes that it has now."""
        self._opened[model.name] = OpenedModel.from_served(model)

    def revert(self, failed: ServedModel, good: ServedModel, cause: str) -> None:
        """Goes back to a model's `good` version, since its `failed` one could not be loaded."""
        newest = self._opened.get(failed.name)
        if newest is None or newest.version != failed.version:
            return
        self.keep(good)
        for entry, attempt in list(self._attempts.items()):
            if attempt.name == failed.name:
                files = _watch_all_files(entry, newest)
                self._attempts[entry] = OpenAttempt(failed.name, files, cause, stamp=attempt.stamp)

    def check_files(self) -> bool:
        """Looks for changes in the models' files, and returns whether one calls for a new build.

        Any thread may call this. It can be slow, since it compares the files' content.
        """
        opened = self._opened
        attempts = list(self._attempts.values())
        for model in list(opened.values()):
            model.files.check_for_change()
        for attempt in attempts:
            attempt.files.check_for_change()
        has_changed = any(_is_out_of_date(one, opened.get(one.name)) for one in attempts)
        return has_changed or not self._queue.is_empty


def _why_none_is_usable(outcome: _Outcome) -> str:
    errors = {attempt.name: attempt.error for attempt in outcome.attempts.values()}
    errors |= {model.settings.name: model.error for model in outcome.unopened}
    return " ".join(
        ["No model can be served.", *(f"{name}: {why}" for name, why in errors.items())]
    )


def _watch_all_files(entry: EngineOptions, model: OpenedModel | None) -> ModelFileWatcher:
    """Returns a watcher of the files that an entry names, and of those that `model` has."""
    named = (entry.model, entry.mmproj, entry.chat_template, entry.draft)
    return ModelFileWatcher([*named, *(model.files.paths if model else ())])


def _is_out_of_date(attempt: OpenAttempt, model: OpenedModel | None) -> bool:
    """Whether an entry's files have changed since `attempt`, and are no longer being written."""
    if model is None:
        return not attempt.error or (attempt.files.is_settled and attempt.files.changed)
    is_settled = attempt.files.is_settled and model.files.is_settled
    return is_settled and (attempt.files.changed or model.files.changed != attempt.lost_files)


def _without_reload(old: OpenedModel, new: OpenedModel) -> OpenedModel | None:
    """Returns `old` with the template and sampling defaults of `new`, if no more has changed.

    Those only affect how requests are prepared, so an engine that has loaded `old` can serve them.
    The engine also reads the answers, so the syntax of reasoning and tool calls must be the same.
    """

    def with_new_prompts(options: EngineOptions) -> EngineOptions:
        return dataclasses.replace(
            options, chat_template=new.options.chat_template, parameters=new.options.parameters
        )

    def what_the_engine_uses(model: OpenedModel) -> tuple[object, ...]:
        chat = model.codec.chat
        entry = with_new_prompts(model.origin.requested)
        return entry, model.files.paths, chat.family, chat.special_tokens.by_placeholder

    if what_the_engine_uses(old) != what_the_engine_uses(new):
        return None
    options = dataclasses.replace(
        with_new_prompts(old.options), modelfile_template=new.options.modelfile_template
    )
    return old._replace(codec=new.codec, options=options, origin=new.origin)
