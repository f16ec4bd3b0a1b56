"""The dispatcher's books on the models: their seats, their costs, and what is in memory where."""

from __future__ import annotations

import math
from collections import defaultdict

from msgspec.structs import replace

from scheduler.core import events as ev
from scheduler.core import swaps
from scheduler.core.cost import CostModel
from scheduler.core.estimates import Estimates, SizeHistory
from scheduler.core.orders import Load, Order, Unload
from scheduler.core.policy import View
from scheduler.core.seats import Seat, by_model, seat_name
from scheduler.core.settings import ModelTerms, Settings

REVIEW_S = 0.25  # while a model is waited for


class Roster:
    def __init__(self, settings: Settings, cost: CostModel) -> None:
        self.seats: dict[str, Seat] = {}
        self.orders: defaultdict[str, list[Order]] = defaultdict(list)
        self.events: list[ev.AnyEvent] = []
        self.sizes = SizeHistory()
        self.terms: dict[str, ModelTerms] = {}  # the retired among them
        self.costs: dict[str, CostModel] = {}
        self.changed = False  # who may start where
        self._usual_cost, self._replicas = cost, dict[str, None]()
        self.follow(settings, 0.0)

    def follow(self, settings: Settings, now: float) -> None:
        one = ModelTerms(name="", slots=settings.slots, kv_tokens=settings.kv_tokens)
        models = settings.models or [one] * (not any(self.terms))
        listed = {terms.name: terms for terms in models}
        self.terms = listed | {name: t for name, t in self.terms.items() if name not in listed}
        for name, terms in listed.items():
            self.costs.setdefault(name, terms.cost or self._usual_cost)
            for replica in self._replicas:
                if (seat := self.seats.get(seat_name(replica, name))) is None:
                    self._add(replica, terms, now)
                elif name:
                    seat.terms = terms
        for seat in self.seats.values():
            seat.retired = seat.model not in listed
            if seat.state == "failed" and not seat.failures:  # it only lacked room
                self._move(seat, "unloaded", "", now)
        self.changed = True

    def _add(self, replica: str, terms: ModelTerms, now: float) -> Seat:
        seat = Seat(replica, terms, terms.kv_tokens, "unloaded", load_s=terms.load_s, since_s=now)
        self.seats[seat.name] = seat
        return seat

    def add_replica(self, replica: str, kv_tokens: int, model: str | None, now: float) -> None:
        """It comes with one model loaded: the first, unless another is named."""
        self._replicas[replica] = None
        model = next(iter(self.terms)) if model is None else model
        for terms in self.terms.values():
            self._add(replica, terms, now)
        if (seat := self.seats.get(seat_name(replica, model))) is not None:
            seat.terms, seat.free_cells = replace(seat.terms, kv_tokens=kv_tokens), kv_tokens
            self.loaded(seat, seat.load_s, now)

    def lose_replica(self, replica: str) -> None:
        self._replicas.pop(replica, None)
        for seat in [seat for seat in self.seats.values() if seat.replica == replica]:
            del self.seats[seat.name]
            self.orders.pop(seat.name, None)

    def of(self, model: str) -> list[Seat]:
        return [seat for seat in self.seats.values() if seat.model == model]

    def estimates(self, dial: float) -> dict[str, Estimates]:
        return self.sizes.estimates([(t, self.costs[name]) for name, t in self.terms.items()], dial)

    def loaded(self, seat: Seat, took_s: float, now: float) -> None:
        seat.load_s, seat.loads, seat.failures = took_s, seat.loads + 1, 0
        seat.used_s, seat.wish = now, seat.wish and None
        self._move(seat, "loaded", "", now)

    def failed(self, seat: Seat, cause: str, now: float) -> None:
        seat.failures, seat.wish = seat.failures + 1, None
        self._move(seat, "failed", cause, now)

    def wish(self, model: str, loaded: bool, now: float) -> None:
        for seat in self.of(model):
            seat.wish = None if loaded == (seat.state in ("loaded", "loading")) else loaded
            seat.state = "unloaded" if loaded and seat.state == "failed" else seat.state
            seat.used_s = now if loaded else seat.used_s

    def _move(self, seat: Seat, state: ev.Residence, why: str, now: float) -> None:
        seat.state, seat.since_s, seat.open_until_s, self.changed = state, now, math.inf, True
        if seat.model:
            moved = ev.ModelMoved(t=now, model=seat.model, replica=seat.replica, state=state)
            self.events.append(replace(moved, why=why, load_s=seat.load_s, loads=seat.loads))

    def review(self, view: View) -> list[str]:
        """Orders loads and unloads. Returns the models whose requests cannot be served."""
        hopeless = []
        self._drop_retired(view)
        for replica in self._replicas:
            own = [seat for seat in self.seats.values() if seat.replica == replica]
            if all(s.state == "loaded" and self._stays(s) for s in own):
                continue
            away = (s for s in self.seats.values() if s.replica != replica)
            elsewhere = {seat.model for seat in away if seat.state in ("loaded", "loading")}
            moves = swaps.moves(own, elsewhere, view)
            hopeless += [seat.model for seat in moves.hopeless if seat.model not in elsewhere]
            self._carry_out(moves, own, view.now)
        return hopeless

    def _stays(self, seat: Seat) -> bool:
        return (
            seat.terms.keep_alive_s is None and seat.wish is None and seat.open_until_s == math.inf
        )

    def _carry_out(self, moves: swaps.Moves, seats: list[Seat], now: float) -> None:
        for seat in seats:
            until_s = moves.open_until_s.get(seat, math.inf)
            self.changed |= until_s != seat.open_until_s
            seat.open_until_s = until_s
        for seat in moves.hopeless:
            if seat.state != "failed":
                seat.wish, seat.failures = None, 0
                self._move(seat, "failed", "The pinned models leave it no room.", now)
        for seat in moves.unload:
            seat.wish = None
            self._move(seat, "unloaded", moves.why, now)
            if moves.load is None:
                self.orders[seat.name].append(Unload())
        if moves.load is not None:
            self._move(moves.load, "loading", "", now)
            self.orders[moves.load.name].append(Load(tuple(seat.model for seat in moves.unload)))

    def _drop_retired(self, view: View) -> None:
        for model, seats in by_model(s for s in self.seats.values() if s.retired).items():
            parked = any(request.model == model for request in view.queue.parked.values())
            busy = any(seat.running or seat.waiting or seat.state == "loading" for seat in seats)
            if not (busy or parked or view.queue.of(model)):
                del self.terms[model], self.costs[model]
                for seat in seats:
                    self._move(self.seats.pop(seat.name), "unloaded", "unlisted", view.now)
                    self.orders[seat.name].append(Unload(for_good=True))

    def next_review_s(self, view: View) -> float:
        """When `review` may decide otherwise, though nothing has happened."""
        away = (seat.model for seat in self.seats.values() if seat.state != "loaded")
        waited_for = not view.held and any(map(view.queue.of, away))
        return view.now + REVIEW_S if waited_for else math.inf
