"""Keeps the dispatcher's models in step with the catalog, the replicas and the operator."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from concurrent.futures import Future
from functools import partial

from scheduler.core import events as ev
from scheduler.core.dispatcher import Dispatcher
from scheduler.core.seats import seat_name
from scheduler.core.settings import Settings
from scheduler.errors import cause_of
from scheduler.serving.catalog import Catalog, Wish
from scheduler.serving.listings import Listings
from scheduler.serving.messages import NotLoaded, Ready
from scheduler.telemetry.hub import Hub


class Steward:
    """Only the service's thread calls it. `post` has that thread do something later."""

    def __init__(
        self,
        listings: Listings,
        dispatcher: Dispatcher,
        hub: Hub,
        post: Callable[[Callable[[], object]], None],
    ) -> None:
        self._listings, self._dispatcher, self._hub, self._post = listings, dispatcher, hub, post
        self._grants: tuple[ev.Grant, ...] = ()
        self._troubles: dict[str, str] = {}  # of those that could not be opened
        self._tell_troubles()

    def configure(self, settings: Settings, grants: Sequence[ev.Grant]) -> None:
        self._grants, settings = tuple(grants), self._listings.settings(settings)
        configured = ev.Configured(t=self._hub.now(), settings=settings, grants=self._grants)
        self._dispatcher.configure(configured)

    def relist(self, wishes: Sequence[Wish], max_loaded: int | None) -> None:
        self._listings.relist(self._opened, (wishes, max_loaded))

    def _opened(self, opening: Future[Catalog]) -> None:
        if opening.cancelled():
            return
        if isinstance(error := opening.exception(), Exception):
            self._hub.log("error", f"The models stay as they were. {cause_of(error)}")
        else:
            self._post(partial(self._adopt, opening.result()))

    def _adopt(self, wanted: Catalog | None = None) -> None:
        before = self._listings.catalog
        self._listings.adopt(self._dispatcher.roster.terms, wanted)
        if self._listings.catalog != before:
            self.configure(self._dispatcher.view.settings, self._grants)
        self._tell_troubles()

    def _tell_troubles(self) -> None:
        troubles = {terms.name: why for terms, why, _ in self._listings.catalog.unready if why}
        moved = partial(ev.ModelMoved, t=self._hub.now())
        for name in self._troubles.keys() - troubles.keys():
            self._hub.publish([moved(model=name, state="unloaded", why="unlisted")])
        for name, why in troubles.items() - self._troubles.items():
            self._hub.publish([moved(model=name, state="failed", why=why)])
        self._troubles = troubles

    def watch(self) -> None:
        """Call after each decision."""
        if self._listings.changing:
            self._adopt()

    def is_current(self, ready: Ready) -> bool:
        return self._listings.is_current(ready)

    def hear(self, replica: str, news: Ready | NotLoaded) -> None:
        dispatcher, now = self._dispatcher, self._hub.now()
        if isinstance(news, NotLoaded):
            dispatcher.roster.failed(
                dispatcher.seats[seat_name(replica, news.model)], news.cause, now
            )
            return
        info = news.info
        seat = dispatcher.seats[seat_name(replica, info.name)]
        for notice in filter(None, (info.warning, *info.notices)) if not seat.loads else ():
            self._hub.log("warning", f"{info.name}: {notice}")
        dispatcher.set_cost(replica, info.name, news.cost)
        dispatcher.loaded(seat.name, news.fittings, news.took_s, now)

    def wish(self, model: str, loaded: bool) -> None:
        """One that has failed is opened anew, since its file may have been mended."""
        roster = self._dispatcher.roster
        if loaded and (
            model in self._troubles or any(s.state == "failed" for s in roster.of(model))
        ):
            self._listings.relist(self._opened, anew=[model])
        elif not loaded:
            self.pin(model, False)
        roster.wish(model, loaded, self._hub.now())

    def pin(self, model: str, pinned: bool) -> None:
        self._listings.pins[model] = pinned
        self._adopt()
