"""Keeps the dispatcher's models in step with the catalog, the replicas and the operator."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial

from scheduler.core import events as ev
from scheduler.core.dispatch.dispatcher import Dispatcher
from scheduler.core.replicas.model_instance import ModelInstance, instance_name
from scheduler.core.settings import Settings
from scheduler.serving.registry.catalog import ModelCatalog, ModelSpec
from scheduler.serving.registry.model_registry import ModelRegistry
from scheduler.serving.registry.model_warnings import ModelWarnings
from scheduler.serving.replica_messages import ModelLoaded, ModelLoadFailed, StuckLoadReturned
from scheduler.telemetry.event_bus import EventBus

_RETRY_S = 60.0


class ModelManager:
    """Only the service's thread calls it. `post` has that thread do something later."""

    def __init__(
        self,
        listings: ModelRegistry,
        dispatcher: Dispatcher,
        bus: EventBus,
        post: Callable[[Callable[[], object]], None],
    ) -> None:
        self._listings = listings
        self._dispatcher = dispatcher
        self._hub = bus
        self._grants: tuple[ev.KeyLimits, ...] = ()
        self._notices = ModelWarnings(bus)
        self._stuck: dict[
            ModelInstance, str
        ] = {}  # These have a load that was given up, and still runs.
        self._replaced: set[str] = set()  # These were loaded when their new edition came.
        self._to_reopen: set[str] = set()  # Their files have changed since they were opened.
        self._reopened: set[int] = set()  # These editions have been sent to be opened again.
        self._notices.catalog_changed(listings.catalog)
        listings.follow(
            lambda catalog: post(partial(self._adopt, catalog)), self._notices.catalog_failed
        )

    def configure(self, settings: Settings, grants: Sequence[ev.KeyLimits]) -> None:
        self._grants = tuple(grants)
        settings = self._listings.settings(settings)
        configured = ev.Configured(t=self._hub.now(), settings=settings, grants=self._grants)
        self._dispatcher.configure(configured)

    def relist(self, wishes: Sequence[ModelSpec], max_loaded: int | None) -> None:
        self._listings.relist(wishes, max_loaded)

    def _adopt(self, wanted: ModelCatalog | None = None) -> None:
        before = self._listings.catalog
        self._listings.adopt(self._dispatcher.roster.terms, wanted)
        catalog = self._listings.catalog
        if catalog != before:
            self.configure(self._dispatcher.view.settings, self._grants)
        self._load_replacements()
        self._notices.catalog_changed(catalog)
        if wanted is not None:
            self._notices.bad_entries(catalog)
        changed = {
            served_model.name for served_model in catalog.models if served_model.files.changed
        }
        for name in filter(self._is_loaded, changed - self._to_reopen):
            self._notices.files_changed_while_loaded(name)
        self._to_reopen = changed
        self._reopened &= {one.version for one in catalog.models if one.files.changed}
        self._block_doomed_loads()

    def _is_loaded(self, model: str) -> bool:
        return any(instance.state == "loaded" for instance in self._dispatcher.roster.of(model))

    def _load_replacements(self) -> None:
        """A changed model that was in use is loaded at once, so that no client finds its fault."""
        catalog = self._listings.catalog
        roster = self._dispatcher.roster
        for served_model in catalog.models:
            if served_model.name in self._replaced:
                roster.wish(served_model.name, True, self._hub.now())
        changing = {one.terms.name for one in catalog.unavailable if not one.error}
        self._replaced = {n for n in changing if n in self._replaced or self._is_loaded(n)}

    def _block_doomed_loads(self) -> None:
        """No model is unloaded to make room for a load that cannot work."""
        roster = self._dispatcher.roster
        self._stuck = {s: why for s, why in self._stuck.items() if roster.seats.get(s.name) is s}
        for instance in roster.seats.values():
            why = self._stuck.get(instance, "")
            if self._listings.find(instance.model).files.changed:
                why = "Its files have been changed or removed."
            if why != instance.load_blocker:
                roster.block(instance, why, self._hub.now())

    def watch(self) -> None:
        """Call after each decision."""
        if self._listings.changing:
            self._adopt()
        roster = self._dispatcher.roster
        # A model that is in memory goes on with its old weights. Its next load takes the new ones.
        for name in self._to_reopen:
            edition = self._listings.find(name).version
            instances = roster.of(name)
            is_away = instances and all(
                instance.state in ("unloaded", "failed") for instance in instances
            )
            if is_away and edition not in self._reopened:
                self._reopened.add(edition)
                self._listings.reopen(name)
        self._retry_when_all_have_failed()
        self._notices.overdue_loads(roster.seats.values())

    def _retry_when_all_have_failed(self) -> None:
        """`/health` then says 503, so a load balancer sends no request that would start a load."""
        instances = self._dispatcher.seats.values()
        now = self._hub.now()
        if all(
            instance.state == "failed" and now > instance.state_since_s + _RETRY_S
            for instance in instances
        ):
            for instance in instances:
                if not instance.load_blocker:
                    self._dispatcher.roster.wish(instance.model, True, now)
                    break

    def is_current(self, ready: ModelLoaded) -> bool:
        return self._listings.is_current(ready)

    def note_loaded(self, model: str) -> None:
        self._listings.find(model).files.note_loaded()

    def hear(self, replica: str, news: ModelLoaded | ModelLoadFailed | StuckLoadReturned) -> None:
        dispatcher = self._dispatcher
        now = self._hub.now()
        model = news.info.name if isinstance(news, ModelLoaded) else news.model
        if (instance := dispatcher.seats.get(instance_name(replica, model))) is None:
            return
        if isinstance(news, StuckLoadReturned):
            self._stuck.pop(instance, None)
        elif isinstance(news, ModelLoadFailed):
            dispatcher.roster.failed(instance, news.cause, now)
            self._listings.note_failed_load(model, news.cause)
            if news.stuck:
                self._stuck[instance] = news.cause
        else:
            if not instance.loads:
                self._notices.warn_once(model, (news.info.warning, *news.info.notices))
            self.note_loaded(model)
            dispatcher.set_cost(replica, model, news.cost)
            dispatcher.model_loaded(instance.name, news.fittings, news.load_s, now)
        self._block_doomed_loads()

    def wish(self, model: str, loaded: bool) -> None:
        """A model that has failed, or has new files or a bad entry, is opened anew to be loaded."""
        roster = self._dispatcher.roster
        catalog = self._listings.catalog
        troubled = {*catalog.open_errors, *self._to_reopen, *catalog.bad_entries}
        if loaded and (model in troubled or any(s.state == "failed" for s in roster.of(model))):
            self._listings.reopen(model)
        elif not loaded:
            self.pin(model, False)
        roster.wish(model, loaded, self._hub.now())

    def pin(self, model: str, pinned: bool) -> None:
        self._listings.pins[model] = pinned
        self._adopt()
