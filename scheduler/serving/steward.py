"""Keeps the dispatcher's models in step with the catalog, the replicas and the operator."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial

from scheduler.core import events as ev
from scheduler.core.dispatcher import Dispatcher
from scheduler.core.seats import Seat, seat_name
from scheduler.core.settings import Settings
from scheduler.serving.catalog import Catalog, Wish
from scheduler.serving.listings import Listings
from scheduler.serving.messages import LoadReturned, NotLoaded, Ready
from scheduler.serving.model_notices import ModelNotices
from scheduler.telemetry.hub import Hub

_RETRY_S = 60.0


class Steward:
    """Only the service's thread calls it. `post` has that thread do something later."""

    def __init__(
        self,
        listings: Listings,
        dispatcher: Dispatcher,
        hub: Hub,
        post: Callable[[Callable[[], object]], None],
    ) -> None:
        self._listings, self._dispatcher, self._hub = listings, dispatcher, hub
        self._grants: tuple[ev.Grant, ...] = ()
        self._notices = ModelNotices(hub)
        self._stuck: dict[Seat, str] = {}  # These have a load that was given up, and still runs.
        self._replaced: set[str] = set()  # These were loaded when their new edition came.
        self._to_reopen: set[str] = set()  # Their files have changed since they were opened.
        self._reopened: set[int] = set()  # These editions have been sent to be opened again.
        self._notices.catalog_changed(listings.catalog)
        listings.follow(
            lambda catalog: post(partial(self._adopt, catalog)), self._notices.catalog_failed
        )

    def configure(self, settings: Settings, grants: Sequence[ev.Grant]) -> None:
        self._grants, settings = tuple(grants), self._listings.settings(settings)
        configured = ev.Configured(t=self._hub.now(), settings=settings, grants=self._grants)
        self._dispatcher.configure(configured)

    def relist(self, wishes: Sequence[Wish], max_loaded: int | None) -> None:
        self._listings.relist(wishes, max_loaded)

    def _adopt(self, wanted: Catalog | None = None) -> None:
        before = self._listings.catalog
        self._listings.adopt(self._dispatcher.roster.terms, wanted)
        catalog = self._listings.catalog
        if catalog != before:
            self.configure(self._dispatcher.view.settings, self._grants)
        self._load_replacements()
        self._notices.catalog_changed(catalog)
        if wanted is not None:
            self._notices.bad_entries(catalog)
        changed = {listing.name for listing in catalog.listings if listing.files.changed}
        for name in filter(self._is_loaded, changed - self._to_reopen):
            self._notices.files_changed_while_loaded(name)
        self._to_reopen = changed
        self._reopened &= {one.edition for one in catalog.listings if one.files.changed}
        self._block_doomed_loads()

    def _is_loaded(self, model: str) -> bool:
        return any(seat.state == "loaded" for seat in self._dispatcher.roster.of(model))

    def _load_replacements(self) -> None:
        """A changed model that was in use is loaded at once, so that no client finds its fault."""
        catalog, roster = self._listings.catalog, self._dispatcher.roster
        for listing in catalog.listings:
            if listing.name in self._replaced:
                roster.wish(listing.name, True, self._hub.now())
        changing = {one.terms.name for one in catalog.unready if not one.trouble}
        self._replaced = {n for n in changing if n in self._replaced or self._is_loaded(n)}

    def _block_doomed_loads(self) -> None:
        """No model is unloaded to make room for a load that cannot work."""
        roster = self._dispatcher.roster
        self._stuck = {s: why for s, why in self._stuck.items() if roster.seats.get(s.name) is s}
        for seat in roster.seats.values():
            why = self._stuck.get(seat, "")
            if self._listings.find(seat.model).files.changed:
                why = "Its files have been changed or removed."
            if why != seat.blocked:
                roster.block(seat, why, self._hub.now())

    def watch(self) -> None:
        """Call after each decision."""
        if self._listings.changing:
            self._adopt()
        roster = self._dispatcher.roster
        # A model that is in memory goes on with its old weights. Its next load takes the new ones.
        for name in self._to_reopen:
            edition, seats = self._listings.find(name).edition, roster.of(name)
            is_away = seats and all(seat.state in ("unloaded", "failed") for seat in seats)
            if is_away and edition not in self._reopened:
                self._reopened.add(edition)
                self._listings.reopen(name)
        self._retry_when_all_have_failed()
        self._notices.overdue_loads(roster.seats.values())

    def _retry_when_all_have_failed(self) -> None:
        """`/health` then says 503, so a load balancer sends no request that would start a load."""
        seats, now = self._dispatcher.seats.values(), self._hub.now()
        if all(seat.state == "failed" and now > seat.since_s + _RETRY_S for seat in seats):
            for seat in seats:
                if not seat.blocked:
                    self._dispatcher.roster.wish(seat.model, True, now)
                    break

    def is_current(self, ready: Ready) -> bool:
        return self._listings.is_current(ready)

    def note_loaded(self, model: str) -> None:
        self._listings.find(model).files.note_loaded()

    def hear(self, replica: str, news: Ready | NotLoaded | LoadReturned) -> None:
        dispatcher, now = self._dispatcher, self._hub.now()
        model = news.info.name if isinstance(news, Ready) else news.model
        if (seat := dispatcher.seats.get(seat_name(replica, model))) is None:
            return
        if isinstance(news, LoadReturned):
            self._stuck.pop(seat, None)
        elif isinstance(news, NotLoaded):
            dispatcher.roster.failed(seat, news.cause, now)
            self._listings.note_failed_load(model, news.cause)
            if news.stuck:
                self._stuck[seat] = news.cause
        else:
            if not seat.loads:
                self._notices.warn_once(model, (news.info.warning, *news.info.notices))
            self.note_loaded(model)
            dispatcher.set_cost(replica, model, news.cost)
            dispatcher.loaded(seat.name, news.fittings, news.took_s, now)
        self._block_doomed_loads()

    def wish(self, model: str, loaded: bool) -> None:
        """A model that has failed, or has new files or a bad entry, is opened anew to be loaded."""
        roster, catalog = self._dispatcher.roster, self._listings.catalog
        troubled = {*catalog.troubles, *self._to_reopen, *catalog.bad_entries}
        if loaded and (model in troubled or any(s.state == "failed" for s in roster.of(model))):
            self._listings.reopen(model)
        elif not loaded:
            self.pin(model, False)
        roster.wish(model, loaded, self._hub.now())

    def pin(self, model: str, pinned: bool) -> None:
        self._listings.pins[model] = pinned
        self._adopt()
