"""Tells the operator what is wrong with the models, and says each thing once."""

from __future__ import annotations

from collections.abc import Collection, Iterable
from functools import partial

from scheduler.core import events as ev
from scheduler.core.replicas.model_instance import ModelInstance
from scheduler.errors import describe_error
from scheduler.serving.registry.catalog import ModelCatalog
from scheduler.telemetry.event_bus import EventBus

_OVERDUE_AFTER_S = 10.0


def is_overdue(instance: ModelInstance, now: float) -> bool:
    """Whether a load has taken far longer than it was expected to."""
    return instance.state == "loading" and now - instance.state_since_s > max(
        _OVERDUE_AFTER_S, 3 * instance.load_s
    )


class ModelWarnings:
    """Only the service's thread calls it, except for `catalog_failed`."""

    def __init__(self, bus: EventBus) -> None:
        self._hub = bus
        first = bus.header.model  # The header already has its notices.
        self._warned = {(first.name, notice) for notice in (first.warning, *first.notices)}
        self._troubles: dict[str, str] = {}
        self._overdue: set[ModelInstance] = set()

    def warn_once(self, model: str, notices: Iterable[str]) -> None:
        for notice in notices:
            if notice and (model, notice) not in self._warned:
                self._warned.add((model, notice))
                self._hub.log("warning", f"{model}: {notice}")

    def catalog_changed(self, catalog: ModelCatalog) -> None:
        """Reports the models that could not be opened, and what a Modelfile asks in vain."""
        troubles = catalog.open_errors
        moved = partial(ev.ModelMoved, t=self._hub.now())
        for name in self._troubles.keys() - troubles.keys():
            self._hub.publish([moved(model=name, state="unloaded", why="unlisted")])
        for name, why in troubles.items() - self._troubles.items():
            self._hub.publish([moved(model=name, state="failed", why=why)])
        self._troubles = troubles
        for served_model in catalog.models:
            self.warn_once(served_model.name, served_model.codec.card.notices)

    def catalog_failed(self, error: Exception) -> None:
        self._hub.set_status(
            "models", False, f"{describe_error(error)} The models stay as they were."
        )

    def bad_entries(self, catalog: ModelCatalog) -> None:
        text = " ".join(
            f"{name} goes on under its last good entry. {cause}"
            for name, cause in catalog.bad_entries.items()
        )
        was = self._hub.request_log.statuses.get("models")
        if text != (was.text if was and not was.ok else ""):
            self._hub.set_status("models", not text, text or "every entry is in order")

    def files_changed_while_loaded(self, model: str) -> None:
        self._hub.log(
            "warning",
            f"{model}: its files have been changed or removed. It goes on with what is in memory "
            "until it is swapped out, or loaded again from the Models view.",
        )

    def overdue_loads(self, instances: Collection[ModelInstance]) -> None:
        now = self._hub.now()
        overdue = {instance for instance in instances if is_overdue(instance, now)}
        for instance in overdue - self._overdue:
            took = (
                f"{now - instance.state_since_s:.0f} s, where {instance.load_s:.1f} s was expected"
            )
            self._hub.log("warning", f"{instance.model} is still loading after {took}.")
        self._overdue = overdue
