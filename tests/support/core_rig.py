"""The pure core, driven by hand on a virtual clock."""

import math
from array import array
from collections import deque
from functools import partial

import pytest
from kv_checking_engine import ModelEngine
from msgspec.structs import replace

from scheduler.core import events as ev
from scheduler.core.cost_model import UNIT_COST, StepWork
from scheduler.core.dispatch.dispatcher import Dispatcher
from scheduler.core.kvcache.usage_report import cache_usage
from scheduler.core.length_distribution import LengthDistribution
from scheduler.core.messages import AddRequest, LoadModel, MigrateRequest, UnloadModel
from scheduler.core.replicas.model_instance import LoadedModelInfo, instance_name
from scheduler.core.replicas.replica_table import SWAP_REVIEW_S
from scheduler.core.request import Prompt
from scheduler.core.routing.conversations import PromptFingerprint, block_hashes
from scheduler.core.schedule.scheduler import Scheduler
from scheduler.core.settings import Settings
from scheduler.core.step_plan import StepPlan
from scheduler.policies import BASELINES, LIVE
from scheduler.simulation.simulated_replica import GroundTruth, SimulatedBackend


def seeds(count):
    """`make quick` runs the first fifth of them."""
    return [pytest.param(n, marks=pytest.mark.slow if n >= count / 5 else ()) for n in range(count)]


class Machine:
    """A model on a replica. It keeps its own account of the cells that an engine would hold."""

    def __init__(self, name, settings, cost, answers, orders, tallies):
        self.replica = name
        self.loaded_at_s = math.inf
        self.backend = SimulatedBackend(cost, answers)
        self.scheduler = Scheduler(name, settings, LIVE | BASELINES, cost)
        self.floor = self.scheduler.view
        self.engine = ModelEngine(settings)
        self.orders, self.tallies = orders, tallies  # on their way, for all the replica's models


class Rig:
    def __init__(self, policy="boost", cost=UNIT_COST, replicas=1, **settings):
        self.settings = Settings(policy=policy, **settings)
        self.cost = cost
        self.dispatcher = Dispatcher(self.settings, (LIVE | BASELINES)[policy], cost)
        self.view = self.dispatcher.view
        self._answers = GroundTruth()
        self.now = 0.0
        self.count = 0
        self.events = []
        self._found = {}
        self.machines = {}
        self._prompts = {}
        self._calls = set()
        self._parcels = {}
        for number in range(1, replicas + 1):
            self.start(str(number))
        self.machine = next(iter(self.machines.values()))
        self.floor = self.machine.floor
        self.backend = self.machine.backend

    def start(self, name, cost=None, stamp="", **sizes):
        """Starts a replica, with the first model loaded."""
        settings = replace(self.settings, **sizes)
        channels = (deque(), deque())
        models = [terms.name for terms in settings.models] or [""]
        for model in models:
            machine = Machine(name, settings, cost or self.cost, self._answers, *channels)
            machine.name = instance_name(name, model)
            machine.scheduler.loaded = model == models[0]
            self.machines[machine.name] = machine
        self.dispatcher.add_replica(
            name, LoadedModelInfo(settings.kv_tokens, settings.pause, stamp)
        )
        if cost:
            self.dispatcher.set_cost(name, "", cost)

    def add(self, output, guess=None, prompt=10, tokens=None, scope="", **fields):
        """Every answer is of sevens. `fields` are an arrival's, or `key`, `settled` or `calls`."""
        self.count += 1
        key = fields.pop("key", "")
        settled = fields.pop("settled", 0)
        if fields.pop("calls", False):
            self._calls.add(self.count)
        prompt = len(tokens) if tokens else prompt
        self.backend.last_cell[self.count] = prompt + output - 1
        cap = max(1, self.settings.kv_tokens - prompt)
        arrival = ev.Arrived(
            t=self.now, id=self.count, prompt_tokens=prompt, max_tokens=cap, **fields
        )
        self._prompts[self.count] = tokens, scope, settled
        cached = PromptFingerprint(scope, block_hashes(tokens), key) if tokens else 0
        guess = guess or LengthDistribution.with_median(output, 0.2)
        self.dispatcher.submit(arrival, guess, "simulated", cached)
        return self.count

    def switch(self, policy, held=False):
        self.dispatcher.set_controls(LIVE[policy], self.settings.dial, held, False)

    def cancel(self, id):
        self.dispatcher.end_request(id, "cancelled", "test", self.now)

    def decide(self):
        for name, orders in self.dispatcher.decide(self.now).items():
            machine = self.machines[name]
            machine.orders += ((machine, order) for order in orders)
        self.events += self.dispatcher.take_events()

    def deliver(self, machine):
        """Every order for its replica arrives."""
        while machine.orders:
            machine, order = machine.orders.popleft()
            if type(order) in (LoadModel, UnloadModel):
                self._swap(machine, order)
                continue
            tokens, *rest = self._prompts[order.spec.id] if type(order) is AddRequest else [None]
            if type(order) is AddRequest and order.resume:
                tokens = tokens and tokens + [7] * order.resume.generated
                machine.engine.parcels[order.spec.id] = self._parcels.pop(order.spec.id, None)
            machine.scheduler.handle(order, self.now, tokens and Prompt(array("i", tokens), *rest))
            if type(order) is MigrateRequest or (type(order) is AddRequest and order.resume):
                machine.engine.execute(StepPlan(machine.scheduler.take_ops(), [], StepWork()), None)
                self._parcels |= machine.engine.parcels
                machine.engine.parcels.clear()

    def _swap(self, machine, order):
        leaving = [machine]
        if type(order) is LoadModel:
            machine.loaded_at_s = self.now + self.dispatcher.seats[machine.name].settings.load_s
            leaving = [self.machines[instance_name(machine.replica, m)] for m in order.replaces]
        for other in leaving:
            other.scheduler.unload(self.now)
            other.engine.execute(other.scheduler.schedule(self.now), self._text)
            assert not other.engine.cells
            self._report(other)

    def _report(self, machine):
        hear = partial(self.dispatcher.apply_stats, machine.name, machine.scheduler.take_stats())
        machine.tallies.append(hear)

    def _report_loaded(self, machine):
        instance = self.dispatcher.seats[machine.name]
        fittings = LoadedModelInfo(self.settings.kv_tokens, self.settings.pause)
        self.dispatcher.model_loaded(instance.name, fittings, instance.settings.load_s, self.now)

    def _text(self, id):
        tokens, scope, _ = self._prompts[id]
        sevens = [7] * (self.backend.last_cell[id] - len(tokens or ()))
        return (scope, tokens + sevens) if tokens else (id, sevens)

    def work(self, machine, after_plan=lambda: None, spoil=lambda result: None):
        """One step. Returns its plan, and how long it took."""
        if self.now >= machine.loaded_at_s:
            machine.scheduler.loaded = True
            machine.loaded_at_s = math.inf
            machine.tallies.append(partial(self._report_loaded, machine))
        plan = machine.scheduler.schedule(self.now)
        after_plan()
        machine.engine.execute(plan, self._text)
        cache_usage(machine.floor.kv_cache)
        plan.steps = 1
        result = machine.backend.finish(machine.backend.begin(plan, 0))
        for id, stepped in result.requests.items():
            stepped.tokens = [7] * stepped.generated
            stepped.called_tool = id in self._calls
        spoil(result)
        took_s = result.copy_s + result.engine_s
        machine.scheduler.apply(result, self.now + took_s)
        self._report(machine)
        return plan, took_s

    def hear(self, name):
        while self.machines[name].tallies:
            self.machines[name].tallies.popleft()()
        self.events += self.dispatcher.take_events()

    def step(self, after_plan=lambda: None):
        """Every message arrives at once. Returns the first replica's plan."""
        self.decide()
        done = []
        for name, machine in self.machines.items():
            self.deliver(machine)
            done.append(self.work(machine, after_plan))
            self.hear(name)
        self.now += max(took_s for _, took_s in done) or (
            SWAP_REVIEW_S if self.settings.models else 0
        )
        return done[0][0]

    def finish(self):
        for _ in range(50_000):
            self.step()
            if not self.dispatcher.requests:
                return
        raise AssertionError("the work never ended")

    def of(self, kind):
        seen, found = self._found.get(kind, (0, []))
        found = found + [event for event in self.events[seen:] if isinstance(event, kind)]
        self._found[kind] = len(self.events), found
        return found

    def start_of(self, id):
        return next(start for start in self.of(ev.Started) if start.id == id)

    def order(self):
        """Once the replicas have priced the newcomers."""
        self.decide()
        for name, machine in self.machines.items():
            self.deliver(machine)
            self._report(machine)
            self.hear(name)
        return [place.id for place in self.dispatcher.queue_positions(self.now, None, quoted=True)]
