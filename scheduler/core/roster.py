"""The dispatcher's books on replicas and models: seats, costs, and what is in memory where."""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Iterable

from msgspec.structs import replace

from scheduler.core import events as ev
from scheduler.core import swaps
from scheduler.core.cost import CostModel
from scheduler.core.estimates import Estimates, SizeHistory
from scheduler.core.orders import Load, Offer, Order, Steer, Unload
from scheduler.core.policy import View
from scheduler.core.seats import Fittings, Seat, by_model
from scheduler.core.settings import ModelTerms, Settings

REVIEW_S = 0.25  # while a model is waited for


def _is_present(seat: Seat) -> bool:
    return seat.state in ("loaded", "loading") and not seat.draining


def _reluctance(own: list[Seat]) -> tuple[bool, int]:
    return all(s.open_until_s == math.inf for s in own), sum(seat.running for seat in own)


class Roster:
    def __init__(self, settings: Settings, cost: CostModel) -> None:
        self.seats: dict[str, Seat] = {}
        self.orders: defaultdict[str, list[Order]] = defaultdict(list)
        self.events: list[ev.AnyEvent] = []
        self.sizes = SizeHistory()
        self.terms: dict[str, ModelTerms] = {}  # the retired among them
        self.costs: dict[str, CostModel] = {}
        self.changed = False  # who may start where
        self.replicas: dict[str, dict[str, Seat]] = {}  # and their seats, by model
        self._usual_cost = cost
        self.follow(settings, 0.0)

    def follow(self, settings: Settings, now: float) -> None:
        models = settings.models or [settings.only_model] * (not any(self.terms))
        listed = self._listed = {terms.name: terms for terms in models}
        self.terms = listed | {name: t for name, t in self.terms.items() if name not in listed}
        for name, terms in listed.items():
            self.costs.setdefault(name, terms.cost or self._usual_cost)
            for replica, own in self.replicas.items():
                if (seat := own.get(name)) is None:
                    self._add(replica, terms, now)
                elif name:
                    seat.terms = terms
        for seat in self.seats.values():
            seat.retired = seat.model not in listed
            if seat.state == "failed" and not (seat.failures or seat.blocked):  # It lacked room.
                self._move(seat, "unloaded", "", now)
        self.changed = True

    def _add(self, replica: str, terms: ModelTerms, now: float) -> None:
        own = self.replicas[replica]
        seat = Seat(replica, terms, self.costs[terms.name], terms.kv_tokens, "unloaded")
        seat.load_s, seat.since_s = terms.load_s, now
        seat.retired = terms.name not in self._listed
        seat.draining = any(other.draining for other in own.values())
        self.seats[seat.name] = own[terms.name] = seat

    def add_replica(self, replica: str, fittings: Fittings, model: str | None, now: float) -> None:
        """It comes with one model loaded: the first, unless another is named."""
        own = self.replicas[replica] = {}
        for terms in self.terms.values():
            self._add(replica, terms, now)
        if (seat := own.get(next(iter(self.terms)) if model is None else model)) is not None:
            self.loaded(seat, fittings, seat.load_s, now)
            seat.has_served = True  # It was not loaded for any request.

    def lose_replica(self, replica: str) -> None:
        for seat in self.replicas.pop(replica, {}).values():
            del self.seats[seat.name]
            self.orders.pop(seat.name, None)
        self.changed = True

    def drain(self, replica: str, draining: bool) -> None:
        """Nothing more starts there, and what is paused there leaves."""
        for seat in self.at(replica):
            seat.draining = draining
        self.changed = True

    def at(self, replica: str) -> list[Seat]:
        return list(self.replicas.get(replica, {}).values())

    @property
    def serving(self) -> list[str]:
        return [*dict.fromkeys(s.replica for s in self.seats.values() if not s.draining)]

    @property
    def breadth(self) -> int:
        """How many replicas serve, or 1 if none does."""
        return max(1, len(self.serving))

    def set_cost(self, replica: str, model: str, cost: CostModel) -> None:
        """Ranks and shares go by the replica of middling speed."""
        if (seat := self.replicas.get(replica, {}).get(model)) is not None:
            seat.cost = cost
            costs = [one.cost for one in self.of(model) if one.loads or one is seat]
            costs.sort(key=lambda one: one.batch_s(seat.terms.slots))
            self.costs[model] = costs[len(costs) // 2]

    def steer(self, view: View, seats: Iterable[Seat] | None = None) -> None:
        """Tells them how things stand: by default, all."""
        holds = (view.held, view.draining, frozenset(view.queue.held_tenants))
        for seat in self.seats.values() if seats is None else seats:
            limits = (seat.max_stall_s or view.settings.max_stall_s, view.settings.token_gap_s)
            steer = Steer(view.policy.name, view.estimates_of(seat.model), *holds, *limits)
            self.orders[seat.name].append(steer)

    def tell(self, names: Iterable[str], order: Order) -> None:
        for name in names:
            if name in self.seats and self.seats[name].state == "loaded":
                self.orders[name].append(order)

    def withdraw(self, name: str, id: int) -> None:
        """An offer that has not yet left."""
        if orders := self.orders.get(name):
            orders[:] = [o for o in orders if not (isinstance(o, Offer) and o.ticket.id == id)]

    def of(self, model: str) -> list[Seat]:
        return [seat for seat in self.seats.values() if seat.model == model]

    def estimates(self, dial: float) -> dict[str, Estimates]:
        models = [(terms, self.costs[name]) for name, terms in self.terms.items()]
        return self.sizes.estimates(models, dial, self.breadth)

    def loaded(self, seat: Seat, fittings: Fittings, took_s: float, now: float) -> None:
        seat.fittings, seat.width = fittings, None
        seat.free_cells = seat.free_cells if seat.loads else seat.kv_tokens
        seat.load_s, seat.loads, seat.failures = took_s, seat.loads + 1, 0
        seat.used_s, seat.wish, seat.has_served = now, seat.wish and None, False
        self._move(seat, "loaded", "", now)

    def failed(self, seat: Seat, cause: str, now: float) -> None:
        seat.failures, seat.wish = seat.failures + 1, None
        self._move(seat, "failed", cause, now)

    def block(self, seat: Seat, why: str, now: float) -> None:
        """Forbids loading the seat's model for this reason, or with none allows it at once."""
        if seat.blocked and not why and seat.state == "failed":
            seat.failures = 0
            self._move(seat, "unloaded", "", now)
        seat.blocked = why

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
        self._drop_retired(view)
        if not (due := [own for own in self.replicas.values() if not self._is_settled(own)]):
            return []
        hopeless, promised = Counter[str](), set[str]()
        present = Counter(s.model for s in self.seats.values() if _is_present(s))
        # One replica makes room for a model: the one that has begun to, or else the least busy.
        for own in sorted((list(own.values()) for own in due), key=_reluctance):
            present.subtract(seat.model for seat in own if _is_present(seat))
            elsewhere = promised | set(+present)
            if own[0].draining:
                elsewhere = set(self.terms)
            elif not any(seat.running or seat.waiting for seat in own):
                elsewhere = {m for m in elsewhere if not self._needs_help(m, own, view)}
            moves = swaps.moves(own, elsewhere, view)
            hopeless.update(seat.model for seat in moves.hopeless if not seat.draining)
            self._carry_out(moves, own, view)
            present.update(seat.model for seat in own if _is_present(seat))
            if moves.open_until_s:
                promised |= {seat.model for seat in own if seat.state == "unloaded"}
        return [model for model, count in hopeless.items() if count >= len(self.serving)]

    def _needs_help(self, model: str, idle: list[Seat], view: View) -> bool:
        """Whether its queue would outlast a load here, and another back."""
        seats = [seat for seat in self.of(model) if _is_present(seat)]
        loads_s = 2 * max(seat.load_s for seat in idle)
        coming = not seats or any(seat.state == "loading" for seat in seats)
        return not coming and view.queue.of(model).work_s > loads_s * len(seats)

    def _is_settled(self, own: dict[str, Seat]) -> bool:
        return all(seat.state == "loaded" and self._stays(seat) for seat in own.values())

    def _stays(self, seat: Seat) -> bool:
        return (
            seat.terms.keep_alive_s is None and seat.wish is None and seat.open_until_s == math.inf
        )

    def _carry_out(self, moves: swaps.Moves, seats: list[Seat], view: View) -> None:
        now = view.now
        for seat in seats:
            if (limit_s := moves.max_stall_s.get(seat)) != seat.max_stall_s:
                seat.max_stall_s = limit_s
                self.steer(view, [seat])
            until_s = moves.open_until_s.get(seat, math.inf)
            self.changed |= until_s != seat.open_until_s
            seat.open_until_s = until_s
        for seat in moves.hopeless:
            if seat.state != "failed":
                seat.wish, seat.failures = None, 0
                why = seat.blocked or "The pinned models leave it no room."
                self._move(seat, "failed", why, now)
        for seat in moves.unload:
            seat.wish, seat.restore_s = None, 0.0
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
                    del self.replicas[seat.replica][model]
                    self._move(self.seats.pop(seat.name), "unloaded", "unlisted", view.now)
                    self.orders[seat.name].append(Unload(for_good=True))

    def next_review_s(self, view: View) -> float:
        """When `review` may decide otherwise, though nothing has happened."""
        away = (seat.model for seat in self.seats.values() if seat.state != "loaded")
        waited_for = not view.held and any(map(view.queue.of, away))
        return view.now + REVIEW_S if waited_for else math.inf
