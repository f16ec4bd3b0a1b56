"""The dispatcher's books on replicas and models: seats, costs, and what is in memory where."""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Iterable

from msgspec.structs import replace

from scheduler.core import events as ev
from scheduler.core.cost_model import CostModel
from scheduler.core.estimate.request_work import Estimates, SizeHistory
from scheduler.core.messages import AddRequest, Command, LoadModel, SetControls, UnloadModel
from scheduler.core.queueing.policy import QueueView
from scheduler.core.replicas import swap_policy
from scheduler.core.replicas.model_instance import LoadedModelInfo, ModelInstance, group_by_model
from scheduler.core.settings import ModelSettings, Settings

SWAP_REVIEW_S = 0.25  # while a model is waited for


def _is_present(instance: ModelInstance) -> bool:
    return instance.state in ("loaded", "loading") and not instance.draining


def _reluctance(own: list[ModelInstance]) -> tuple[bool, int]:
    return all(s.arrival_cutoff_s == math.inf for s in own), sum(
        instance.running_count for instance in own
    )


class ReplicaTable:
    def __init__(self, settings: Settings, cost: CostModel) -> None:
        self.seats: dict[str, ModelInstance] = {}
        self.orders: defaultdict[str, list[Command]] = defaultdict(list)
        self.events: list[ev.AnyEvent] = []
        self.sizes = SizeHistory()
        self.terms: dict[str, ModelSettings] = {}  # the retired among them
        self.costs: dict[str, CostModel] = {}
        self.changed = False  # who may start where
        self.replicas: dict[str, dict[str, ModelInstance]] = {}  # and their seats, by model
        self._usual_cost = cost
        self.follow(settings, 0.0)

    def follow(self, settings: Settings, now: float) -> None:
        models = settings.models or [settings.single_model] * (not any(self.terms))
        listed = self._listed = {terms.name: terms for terms in models}
        self.terms = listed | {name: t for name, t in self.terms.items() if name not in listed}
        for name, terms in listed.items():
            self.costs.setdefault(name, terms.cost or self._usual_cost)
            for replica, own in self.replicas.items():
                if (instance := own.get(name)) is None:
                    self._add(replica, terms, now)
                elif name:
                    instance.settings = terms
        for instance in self.seats.values():
            instance.retired = instance.model not in listed
            if instance.state == "failed" and not (
                instance.failures or instance.load_blocker
            ):  # It lacked room.
                self._move(instance, "unloaded", "", now)
        self.changed = True

    def _add(self, replica: str, terms: ModelSettings, now: float) -> None:
        own = self.replicas[replica]
        instance = ModelInstance(
            replica, terms, self.costs[terms.name], terms.kv_tokens, "unloaded"
        )
        instance.load_s = terms.load_s
        instance.state_since_s = now
        instance.retired = terms.name not in self._listed
        instance.draining = any(other.draining for other in own.values())
        self.seats[instance.name] = own[terms.name] = instance

    def add_replica(
        self, replica: str, fittings: LoadedModelInfo, model: str | None, now: float
    ) -> None:
        """It comes with one model loaded: the first, unless another is named."""
        own = self.replicas[replica] = {}
        for terms in self.terms.values():
            self._add(replica, terms, now)
        if (instance := own.get(next(iter(self.terms)) if model is None else model)) is not None:
            self.loaded(instance, fittings, instance.load_s, now)
            instance.has_served = True  # It was not loaded for any request.

    def lose_replica(self, replica: str) -> None:
        for instance in self.replicas.pop(replica, {}).values():
            del self.seats[instance.name]
            self.orders.pop(instance.name, None)
        self.changed = True

    def drain(self, replica: str, draining: bool) -> None:
        """Nothing more starts there, and what is paused there leaves."""
        for instance in self.at(replica):
            instance.draining = draining
        self.changed = True

    def at(self, replica: str) -> list[ModelInstance]:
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
        if (instance := self.replicas.get(replica, {}).get(model)) is not None:
            instance.cost = cost
            costs = [one.cost for one in self.of(model) if one.loads or one is instance]
            costs.sort(key=lambda one: one.batch_s(instance.settings.slots))
            self.costs[model] = costs[len(costs) // 2]

    def steer(self, view: QueueView, instances: Iterable[ModelInstance] | None = None) -> None:
        """Tells them how things stand: by default, all."""
        holds = (view.held, view.draining, frozenset(view.queue.held_tenants))
        for instance in self.seats.values() if instances is None else instances:
            limits = (instance.max_stall_s or view.settings.max_stall_s, view.settings.token_gap_s)
            steer = SetControls(
                view.policy.name, view.estimates_of(instance.model), *holds, *limits
            )
            self.orders[instance.name].append(steer)

    def tell(self, names: Iterable[str], order: Command) -> None:
        for name in names:
            if name in self.seats and self.seats[name].state == "loaded":
                self.orders[name].append(order)

    def withdraw(self, name: str, id: int) -> None:
        """An offer that has not yet left."""
        if orders := self.orders.get(name):
            orders[:] = [o for o in orders if not (isinstance(o, AddRequest) and o.spec.id == id)]

    def of(self, model: str) -> list[ModelInstance]:
        return [instance for instance in self.seats.values() if instance.model == model]

    def estimates(self, dial: float) -> dict[str, Estimates]:
        models = [(terms, self.costs[name]) for name, terms in self.terms.items()]
        return self.sizes.estimates(models, dial, self.breadth)

    def loaded(
        self, instance: ModelInstance, fittings: LoadedModelInfo, took_s: float, now: float
    ) -> None:
        instance.loaded_info = fittings
        instance.batch_size = None
        instance.free_cells = instance.free_cells if instance.loads else instance.kv_tokens
        instance.load_s = took_s
        instance.loads = instance.loads + 1
        instance.failures = 0
        instance.last_used_s = now
        instance.wanted_loaded = instance.wanted_loaded and None
        instance.has_served = False
        self._move(instance, "loaded", "", now)

    def failed(self, instance: ModelInstance, cause: str, now: float) -> None:
        instance.failures = instance.failures + 1
        instance.wanted_loaded = None
        self._move(instance, "failed", cause, now)

    def block(self, instance: ModelInstance, why: str, now: float) -> None:
        """Forbids loading the seat's model for this reason, or with none allows it at once."""
        if instance.load_blocker and not why and instance.state == "failed":
            instance.failures = 0
            self._move(instance, "unloaded", "", now)
        instance.load_blocker = why

    def wish(self, model: str, loaded: bool, now: float) -> None:
        for instance in self.of(model):
            instance.wanted_loaded = (
                None if loaded == (instance.state in ("loaded", "loading")) else loaded
            )
            instance.state = "unloaded" if loaded and instance.state == "failed" else instance.state
            instance.last_used_s = now if loaded else instance.last_used_s

    def _move(self, instance: ModelInstance, state: ev.ModelState, why: str, now: float) -> None:
        instance.state = state
        instance.state_since_s = now
        instance.arrival_cutoff_s = math.inf
        self.changed = True
        if instance.model:
            moved = ev.ModelMoved(
                t=now, model=instance.model, replica=instance.replica, state=state
            )
            self.events.append(
                replace(moved, why=why, load_s=instance.load_s, loads=instance.loads)
            )

    def review(self, view: QueueView) -> list[str]:
        """Orders loads and unloads. Returns the models whose requests cannot be served."""
        self._drop_retired(view)
        if not (due := [own for own in self.replicas.values() if not self._is_settled(own)]):
            return []
        hopeless = Counter[str]()
        promised = set[str]()
        present = Counter(s.model for s in self.seats.values() if _is_present(s))
        # One replica makes room for a model: the one that has begun to, or else the least busy.
        for own in sorted((list(own.values()) for own in due), key=_reluctance):
            present.subtract(instance.model for instance in own if _is_present(instance))
            elsewhere = promised | set(+present)
            if own[0].draining:
                elsewhere = set(self.terms)
            elif not any(instance.running_count or instance.waiting for instance in own):
                elsewhere = {m for m in elsewhere if not self._needs_help(m, own, view)}
            moves = swap_policy.moves(own, elsewhere, view)
            hopeless.update(instance.model for instance in moves.hopeless if not instance.draining)
            self._carry_out(moves, own, view)
            present.update(instance.model for instance in own if _is_present(instance))
            if moves.open_until_s:
                promised |= {instance.model for instance in own if instance.state == "unloaded"}
        return [model for model, count in hopeless.items() if count >= len(self.serving)]

    def _needs_help(self, model: str, idle: list[ModelInstance], view: QueueView) -> bool:
        """Whether its queue would outlast a load here, and another back."""
        instances = [instance for instance in self.of(model) if _is_present(instance)]
        loads_s = 2 * max(instance.load_s for instance in idle)
        coming = not instances or any(instance.state == "loading" for instance in instances)
        return not coming and view.queue.for_model(model).work_s > loads_s * len(instances)

    def _is_settled(self, own: dict[str, ModelInstance]) -> bool:
        return all(
            instance.state == "loaded" and self._stays(instance) for instance in own.values()
        )

    def _stays(self, instance: ModelInstance) -> bool:
        return (
            instance.settings.keep_alive_s is None
            and instance.wanted_loaded is None
            and instance.arrival_cutoff_s == math.inf
        )

    def _carry_out(
        self, moves: swap_policy.Moves, instances: list[ModelInstance], view: QueueView
    ) -> None:
        now = view.now
        for instance in instances:
            if (limit_s := moves.max_stall_s.get(instance)) != instance.max_stall_s:
                instance.max_stall_s = limit_s
                self.steer(view, [instance])
            until_s = moves.open_until_s.get(instance, math.inf)
            self.changed |= until_s != instance.arrival_cutoff_s
            instance.arrival_cutoff_s = until_s
        for instance in moves.hopeless:
            if instance.state != "failed":
                instance.wanted_loaded = None
                instance.failures = 0
                why = instance.load_blocker or "The pinned models leave it no room."
                self._move(instance, "failed", why, now)
        for instance in moves.unload:
            instance.wanted_loaded = None
            instance.restore_s = 0.0
            self._move(instance, "unloaded", moves.why, now)
            if moves.load is None:
                self.orders[instance.name].append(UnloadModel())
        if moves.load is not None:
            self._move(moves.load, "loading", "", now)
            self.orders[moves.load.name].append(
                LoadModel(tuple(instance.model for instance in moves.unload))
            )

    def _drop_retired(self, view: QueueView) -> None:
        for model, instances in group_by_model(s for s in self.seats.values() if s.retired).items():
            parked = any(request.model == model for request in view.queue.held.values())
            busy = any(
                instance.running_count or instance.waiting or instance.state == "loading"
                for instance in instances
            )
            if not (busy or parked or view.queue.for_model(model)):
                del self.terms[model], self.costs[model]
                for instance in instances:
                    del self.replicas[instance.replica][model]
                    self._move(self.seats.pop(instance.name), "unloaded", "unlisted", view.now)
                    self.orders[instance.name].append(UnloadModel(drop_cache=True))

    def next_review_s(self, view: QueueView) -> float:
        """When `review` may decide otherwise, though nothing has happened."""
        away = (instance.model for instance in self.seats.values() if instance.state != "loaded")
        waited_for = not view.held and any(map(view.queue.for_model, away))
        return view.now + SWAP_REVIEW_S if waited_for else math.inf
