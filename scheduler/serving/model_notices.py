"""Tells the operator what is wrong with the models, and says each thing once."""

from __future__ import annotations

from collections.abc import Collection, Iterable
from functools import partial

from scheduler.core import events as ev
from scheduler.core.seats import Seat
from scheduler.errors import cause_of
from scheduler.serving.catalog import Catalog
from scheduler.telemetry.hub import Hub

_OVERDUE_AFTER_S = 10.0


def is_overdue(seat: Seat, now: float) -> bool:
    """Whether a load has taken far longer than it was expected to."""
    return seat.state == "loading" and now - seat.since_s > max(_OVERDUE_AFTER_S, 3 * seat.load_s)


class ModelNotices:
    """Only the service's thread calls it, except for `catalog_failed`."""

    def __init__(self, hub: Hub) -> None:
        self._hub = hub
        first = hub.header.model  # The header already has its notices.
        self._warned = {(first.name, notice) for notice in (first.warning, *first.notices)}
        self._troubles: dict[str, str] = {}
        self._overdue: set[Seat] = set()

    def warn_once(self, model: str, notices: Iterable[str]) -> None:
        for notice in notices:
            if notice and (model, notice) not in self._warned:
                self._warned.add((model, notice))
                self._hub.log("warning", f"{model}: {notice}")

    def catalog_changed(self, catalog: Catalog) -> None:
        """Reports the models that could not be opened, and what a Modelfile asks in vain."""
        troubles, moved = catalog.troubles, partial(ev.ModelMoved, t=self._hub.now())
        for name in self._troubles.keys() - troubles.keys():
            self._hub.publish([moved(model=name, state="unloaded", why="unlisted")])
        for name, why in troubles.items() - self._troubles.items():
            self._hub.publish([moved(model=name, state="failed", why=why)])
        self._troubles = troubles
        for listing in catalog.listings:
            self.warn_once(listing.name, listing.codec.card.notices)

    def catalog_failed(self, error: Exception) -> None:
        self._hub.status("models", False, f"{cause_of(error)} The models stay as they were.")

    def bad_entries(self, catalog: Catalog) -> None:
        text = " ".join(
            f"{name} goes on under its last good entry. {cause}"
            for name, cause in catalog.bad_entries.items()
        )
        was = self._hub.ledger.statuses.get("models")
        if text != (was.text if was and not was.ok else ""):
            self._hub.status("models", not text, text or "every entry is in order")

    def files_changed_while_loaded(self, model: str) -> None:
        self._hub.log(
            "warning",
            f"{model}: its files have been changed or removed. It goes on with what is in memory "
            "until it is swapped out, or loaded again from the Models view.",
        )

    def overdue_loads(self, seats: Collection[Seat]) -> None:
        now = self._hub.now()
        overdue = {seat for seat in seats if is_overdue(seat, now)}
        for seat in overdue - self._overdue:
            took = f"{now - seat.since_s:.0f} s, where {seat.load_s:.1f} s was expected"
            self._hub.log("warning", f"{seat.model} is still loading after {took}.")
        self._overdue = overdue
