"""Tells the dispatcher of changes to the models: new configs, load results and operator actions."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from enum import Enum, auto
from typing import Literal, NamedTuple

from scheduler.core import events as ev
from scheduler.core.dispatch.dispatcher import Dispatcher
from scheduler.core.replicas.model_instance import ModelInstance, instance_name
from scheduler.core.settings import Settings
from scheduler.serving.registry.catalog import ModelCatalog
from scheduler.serving.registry.model_registry import ModelRegistry
from scheduler.serving.registry.model_warnings import ModelWarnings, is_load_overdue
from scheduler.serving.replica_messages import ModelLoaded, ModelLoadFailed, StuckLoadReturned
from scheduler.telemetry.event_bus import EventBus

# When every model has failed to load, one is tried again after this long.
_RETRY_AFTER_S = 60.0


class _Stage(Enum):
    """How far the server has got with replacing a model whose files or config have changed."""

    # The files on disk have changed. The model serves from memory until it is unloaded.
    FILES_CHANGED = auto()
    # The model is unloaded, and the registry has been asked to open it again.
    REOPENING = auto()
    # The new version is open, and the old one was loaded. So the new one is loaded as soon as the
    # old one is dropped, and any fault in it shows before a client meets it.
    REPLACING = auto()


class _Change(NamedTuple):
    stage: _Stage
    version: int | None = None  # The version whose files have changed.


class ModelManager:
    """Tells the dispatcher which models are served, and how their loads and unloads went.

    Only the thread that drives the dispatcher may call it, except for `is_loaded` and `health`.
    """

    def __init__(self, registry: ModelRegistry, dispatcher: Dispatcher, bus: EventBus) -> None:
        self._registry = registry
        self._dispatcher = dispatcher
        self._bus = bus
        self._warnings = ModelWarnings(bus)
        self._key_limits: tuple[ev.KeyLimits, ...] = ()
        self._changes: dict[str, _Change] = {}  # By name, for the models that are being changed.
        # The instances whose load has timed out and is still running, each with the error to show.
        self._stuck_loads: dict[ModelInstance, str] = {}

    def start(self, on_catalog: Callable[[ModelCatalog], None]) -> None:
        """Starts watching for changes to the models' config and files.

        After a change, the watcher's thread calls `on_catalog` with the new set of models. That
        callback must hand the set to the thread that drives the dispatcher, for `switch_catalog`.
        """
        self._warnings.report_catalog(self._registry.catalog)
        self._registry.start(on_catalog, self._warnings.report_build_error)

    def is_loaded(self, model: str) -> bool:
        """Whether any replica has the model in memory."""
        instances = self._dispatcher.instances()
        return any(instance.model == model and instance.state == "loaded" for instance in instances)

    def health(self) -> Literal["ok", "degraded", "loading", "failed"]:
        """Returns the models' overall health: "ok", "degraded", "loading" or "failed".

        "failed" means that every model has failed. "loading" means that no model is loaded, and a
        load is taking too long. "degraded" is any other case of a failed model or an overlong load.
        """
        instances = self._dispatcher.instances()
        catalog = self._registry.catalog
        working = {instance.model for instance in instances if instance.state != "failed"}
        failed = {instance.model for instance in instances} - working
        failed.update(catalog.open_errors)
        if failed.issuperset(catalog.names):
            return "failed"
        now = self._bus.now()
        any_overdue = any(is_load_overdue(instance, now) for instance in instances)
        if any_overdue and all(instance.state != "loaded" for instance in instances):
            return "loading"
        return "degraded" if failed or any_overdue else "ok"

    # The config and the catalog.

    def configure(self, settings: Settings, key_limits: Sequence[ev.KeyLimits]) -> None:
        """Gives the dispatcher new settings and API key limits, with the list of served models."""
        self._key_limits = tuple(key_limits)
        settings = self._registry.with_models(settings)
        configured = ev.Configured(t=self._bus.now(), settings=settings, grants=self._key_limits)
        self._dispatcher.configure(configured)

    def switch_catalog(self, catalog: ModelCatalog) -> None:
        """Starts serving a new set of models.

        If a model's files or config have changed, its old copy must be unloaded first.
        `check_models` finishes that replacement later.
        """
        self._update_catalog(catalog)
        self._warnings.report_bad_entries(self._registry.catalog)

    def _update_catalog(self, wanted: ModelCatalog | None = None) -> None:
        before = self._registry.catalog
        self._registry.update_catalog(self._dispatcher.models, wanted)
        catalog = self._registry.catalog
        if catalog != before:
            self.configure(self._dispatcher.settings, self._key_limits)
        self._warnings.report_catalog(catalog)
        self._advance_changes(catalog)
        self._block_loads_that_would_fail()

    def _advance_changes(self, catalog: ModelCatalog) -> None:
        """Updates the record of which models are being replaced after a change of files or config.

        A replacement is loaded as soon as it appears among the servable models of `catalog`.
        """
        replacing = {name for name, one in self._changes.items() if one.stage is _Stage.REPLACING}
        outdated = {name: one for name, one in self._changes.items() if name not in replacing}
        self._changes = {}
        for model in catalog.models:
            if model.name in replacing:
                self._dispatcher.load_model(model.name, self._bus.now())
            if not model.files.changed:
                continue
            change = outdated.get(model.name)
            if change is None and self.is_loaded(model.name):
                self._warnings.report_files_changed(model.name)
            if change is None or change.version != model.version:
                change = _Change(_Stage.FILES_CHANGED, model.version)
            self._changes[model.name] = change
        for waiting in catalog.unavailable:
            name = waiting.settings.name
            if not waiting.error and (name in replacing or self.is_loaded(name)):
                self._changes[name] = _Change(_Stage.REPLACING)

    def _block_loads_that_would_fail(self) -> None:
        """Forbids loading a model whose files have changed, or whose last load is still stuck.

        Such a load would fail, after other models had been unloaded to make room for it.
        """
        instances = self._dispatcher.instances()
        self._stuck_loads = {one: why for one, why in self._stuck_loads.items() if one in instances}
        for instance in instances:
            blocker = self._stuck_loads.get(instance, "")
            if self._registry.find(instance.model).files.changed:
                blocker = "Its files have been changed or removed."
            self._dispatcher.block_load(instance.name, blocker, self._bus.now())

    def check_models(self) -> None:
        """Does the models' periodic upkeep, which must follow each `Dispatcher.decide`.

        It continues replacing models whose files or config have changed, retries a load if every
        model has failed, and warns of slow loads.
        """
        if self._registry.is_changing:
            self._update_catalog()
        for name, change in self._changes.items():
            if change.stage is _Stage.FILES_CHANGED and self._is_unloaded_everywhere(name):
                self._changes[name] = change._replace(stage=_Stage.REOPENING)
                self._registry.reopen(name)
        instances = self._dispatcher.instances()
        self._retry_if_all_failed(instances)
        self._warnings.report_overdue_loads(instances)

    def _is_unloaded_everywhere(self, model: str) -> bool:
        instances = self._dispatcher.instances_of(model)
        return bool(instances) and all(one.state in ("unloaded", "failed") for one in instances)

    def _retry_if_all_failed(self, instances: Sequence[ModelInstance]) -> None:
        """Retries one load when every model has been in the failed state for a minute.

        No request would trigger that, since a load balancer sends none while `/health` says 503.
        """
        now = self._bus.now()
        for instance in instances:
            if instance.state != "failed" or now <= instance.state_since_s + _RETRY_AFTER_S:
                return
        for instance in instances:
            if not instance.load_blocker:
                self._dispatcher.load_model(instance.model, now)
                return

    # The replicas' loads.

    def is_current(self, loaded: ModelLoaded) -> bool:
        """Returns whether a model that a replica has just loaded is still the one to serve.

        It is not if the model was removed, or replaced by a new version, during the load.
        """
        return any(
            model.name == loaded.info.name and model.version == loaded.model_version
            for model in self._registry.catalog.models
        )

    def mark_loaded(self, model: str) -> None:
        """Records that a model has loaded, and starts hashing its files to detect changes.

        Its config can then serve as a fallback if a later edit is bad. This covers only this
        machine's files, since a remote replica tracks its own copies.
        """
        self._registry.find(model).files.note_loaded()

    def handle_load_result(
        self, replica: str, result: ModelLoaded | ModelLoadFailed | StuckLoadReturned
    ) -> None:
        """Tells the dispatcher whether a running replica's load of a model succeeded or failed."""
        dispatcher = self._dispatcher
        now = self._bus.now()
        model = result.info.name if isinstance(result, ModelLoaded) else result.model
        instance = dispatcher.find_instance(instance_name(replica, model))
        if instance is None:
            return
        if isinstance(result, StuckLoadReturned):
            self._stuck_loads.pop(instance, None)
        elif isinstance(result, ModelLoadFailed):
            dispatcher.load_failed(instance.name, result.cause, now)
            self._registry.record_failed_load(model, result.cause)
            if result.stuck:
                self._stuck_loads[instance] = result.cause
        else:
            if not instance.loads:
                self._warnings.warn_once(model, (result.info.warning, *result.info.notices))
            self.mark_loaded(model)
            dispatcher.set_cost(replica, model, result.cost)
            dispatcher.model_loaded(instance.name, result.loaded_info, result.load_s, now)
        self._block_loads_that_would_fail()

    # The operator's actions.

    def load(self, model: str) -> None:
        """Loads a model for the operator, first rereading its files if they failed or changed."""
        catalog = self._registry.catalog
        change = self._changes.get(model)
        if (
            model in catalog.open_errors
            or model in catalog.bad_entries
            or (change is not None and change.stage is not _Stage.REPLACING)
            or any(instance.state == "failed" for instance in self._dispatcher.instances_of(model))
        ):
            self._registry.reopen(model)
        self._dispatcher.load_model(model, self._bus.now())

    def unload(self, model: str) -> None:
        """Unloads a model once it has no requests, even if it was pinned to stay in memory."""
        self.set_pinned(model, False)
        self._dispatcher.unload_model(model)

    def set_pinned(self, model: str, pinned: bool) -> None:
        self._registry.set_pinned(model, pinned)
        self._update_catalog()
