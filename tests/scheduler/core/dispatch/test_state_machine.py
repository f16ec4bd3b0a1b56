"""The dispatcher and its replicas, with any events in any order, and messages that come late.

Safety: the cells add up, and each request is in one place. Liveness: every request ends, and no
model is evicted, or brought back, before the load that came first has served anything.
IQ_EXAMPLES sets the number of examples, for a long run from a new seed.
"""

import os
from collections import Counter

from core_rig import Rig
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule
from msgspec.structs import replace

from scheduler.core import events as ev
from scheduler.core.cost_model import CPU_PRIOR, UNIT_COST
from scheduler.core.kvcache.usage_report import cache_usage
from scheduler.core.length_distribution import LengthDistribution
from scheduler.core.settings import ModelSettings, OffloadSize
from scheduler.core.step_plan import RequestOutput
from scheduler.policies import LIVE

ANY = st.integers(0, 5)
TENANTS = st.sampled_from(["a", "b", "b/ann", "b/bob", "c"])
POLICIES = st.sampled_from(list(LIVE))
LENGTHS = st.integers(1, 40)
SLOW_COPIES = replace(CPU_PRIOR, copy_s=0.005, prefill_s=0.02, pool_s=0.001)
RECENT = st.integers(0, 12)


class Watched(Rig):
    """It checks each swap against what the engines have really computed."""

    def __init__(self, **options):
        self._furthest = Counter()  # The most cells that each request has had.
        self._came_for = {}  # For each load that has served nothing: its requests, and its victims.
        self._checked = 0
        super().__init__(**options)

    def start(self, name, **options):
        self._came_for = {at: load for at, load in self._came_for.items() if at[0] != name}
        super().start(name, **options)

    def work(self, machine, after_plan=lambda: None, spoil=lambda result: None):
        def watch(result):
            spoil(result)
            for id, stepped in result.requests.items():
                if stepped.cells > self._furthest[id]:
                    self._furthest[id] = stepped.cells
                    self._came_for.pop((machine.replica, machine.name.partition("/")[2]), None)

        return super().work(machine, after_plan, watch)

    def decide(self):
        super().decide()
        moves = self.of(ev.ModelMoved)
        evicted = set()
        for move in moves[self._checked :]:
            at = move.replica, move.model
            if move.state == "unloaded":
                assert not self._is_unserved(*at), f"{move} undoes a load that has served nothing"
                self._came_for.pop(at, None)
                evicted.add(at)
            elif move.state == "loading":
                for other, (_, victims) in self._came_for.items():
                    undone = at in victims and self._is_unserved(*other)
                    assert not undone, f"{move} undoes an eviction that has served nothing"
                ids = {id for id, r in self.dispatcher.requests.items() if r.model == move.model}
                self._came_for[at] = (ids, evicted)
                evicted = set()
        self._checked = len(moves)

    def _is_unserved(self, replica, model):
        """A load is excused if its requests have gone, or the operator keeps them from starting."""
        instance = self.dispatcher.seats[f"{replica}/{model}"]
        ids, _ = self._came_for.get((replica, model), ((), ()))
        left = filter(None, map(self.dispatcher.requests.get, ids))
        here = (
            r for r in left if r.replica in ("", instance.name) and not self.view.queue.is_held(r)
        )
        return any(here) and not (self.view.held or instance.draining)


class Core(RuleBasedStateMachine):
    rig = None

    @initialize(
        replicas=st.sampled_from([2, 1]),
        loads_s=st.lists(st.sampled_from([0.01, 0.5, 4.0]), min_size=1, max_size=3),
        max_loaded=st.sampled_from([1, 1, 2]),
        dial=st.sampled_from([0.4, 50.0]),
        policy=POLICIES,
        cost=st.sampled_from([UNIT_COST, CPU_PRIOR, SLOW_COPIES]),
        slots=st.integers(1, 3),
        auto_slots=st.booleans(),
        kv_tokens=st.integers(70, 200),
        host_tokens=st.sampled_from([None, 0, 60]),
        cached_prefixes=st.sampled_from([0, 3]),
        step_tokens=st.sampled_from([None, 16]),
        pause=st.sampled_from(
            [None, OffloadSize(unit_bytes=1, cell_bytes=1, state_bytes=9, checkpoints=True)]
        ),
        max_queue=st.sampled_from([None, 4]),
        max_queued_work_s=st.sampled_from([None, 60.0]),
        queue_timeout_s=st.sampled_from([None, 20.0]),
        max_stall_s=st.sampled_from([None, 0.1, 10.0]),
    )
    def start(self, loads_s, **options):
        sizes = {size: options[size] for size in ("slots", "auto_slots", "kv_tokens")}
        models = [ModelSettings(name=f"m{n}", load_s=s, **sizes) for n, s in enumerate(loads_s)]
        self.rig = Watched(models=tuple(models) if len(models) > 1 else (), **options)

    def machine(self, number):
        machines = list(self.rig.machines.values())
        return machines[number % len(machines)]

    def model(self, number):
        return self.machine(number).name.partition("/")[2]

    @rule(
        batch=st.lists(st.tuples(LENGTHS, LENGTHS, st.integers(0, 1), LENGTHS), max_size=8),
        tenant=TENANTS,
        model=ANY,
        streams=st.booleans(),
    )
    def arrive(self, batch, tenant, model, streams):
        fields = {"tenant": tenant, "model": self.model(model), "streams": streams}
        for output, guess, topic, prompt in batch:
            self.rig.add(
                output, LengthDistribution.with_median(guess), tokens=[topic] * prompt, **fields
            )

    @rule(
        clients=st.lists(
            st.tuples(TENANTS, ANY, st.sampled_from([2, 30])), min_size=2, max_size=5
        ),
        steps=st.integers(10, 40),
    )
    def clients_keep_asking(self, clients, steps):
        rig = self.rig
        ids = [0] * len(clients)
        for _ in range(steps):
            for n, (tenant, model, output) in enumerate(clients):
                if ids[n] not in rig.dispatcher.requests:
                    fields = {"tenant": tenant, "model": self.model(model)}
                    ids[n] = rig.add(output, tokens=[n] * 5, **fields)
            rig.step()

    @rule(seconds=st.sampled_from([1.0, 8.0, 100.0]))
    def time_passes(self, seconds):
        self.rig.now += seconds

    @rule(tenants=st.sets(st.sampled_from("ab"), max_size=1))
    def hold(self, tenants):
        self.rig.dispatcher.hold_tenants(tenants)

    @precondition(lambda self: self.rig.settings.models)
    @rule(model=ANY, loaded=st.booleans())
    def the_operator_wishes(self, model, loaded):
        self.rig.dispatcher.roster.wish(self.model(model), loaded, self.rig.now)

    @rule(back=RECENT)
    def cancel(self, back):
        self.rig.cancel(self.rig.count - back)

    @rule(back=RECENT)
    def move_to_front(self, back):
        self.rig.dispatcher.move_to_front(self.rig.count - back)

    @rule(back=RECENT, guess=LENGTHS)
    def predict(self, back, guess):
        self.rig.dispatcher.set_prediction(
            self.rig.count - back, LengthDistribution.with_median(guess), "a", self.rig.now
        )

    @rule(policy=POLICIES, held=st.booleans())
    def switch(self, policy, held):
        self.rig.switch(policy, held)

    @rule(steps=st.integers(1, 12))
    def everything_moves(self, steps):
        for _ in range(steps):
            self.rig.step()

    @rule(at=ANY)
    def orders_arrive(self, at):
        self.rig.decide()
        self.rig.deliver(self.machine(at))

    @rule(
        at=ANY,
        fault=st.sampled_from(
            [None, None, RequestOutput(lost=True), RequestOutput(lost=True, failure="x")]
        ),
    )
    def a_replica_steps_unheard(self, at, fault):
        def spoil(result):
            if fault and result.requests:
                result.requests[min(result.requests)] = fault

        self.rig.now += self.rig.work(self.machine(at), spoil=spoil)[1]

    @rule(at=ANY)
    def tallies_arrive(self, at):
        self.rig.hear(self.machine(at).name)

    @rule(at=ANY, resumes=st.sampled_from([True, True, False]), stamp=st.sampled_from("aab"))
    def a_replica_dies(self, at, resumes, stamp):
        name = self.machine(at).replica
        self.rig.dispatcher.lose_replica(name, "worker", self.rig.now, resumes)
        self.rig.start(name, stamp=stamp.strip("a"))

    @precondition(lambda self: len(self.rig.dispatcher.roster.replicas) > 1)
    @rule(name=st.sampled_from("123"))
    def at_most_one_drains(self, name):
        for other in self.rig.dispatcher.roster.replicas:
            self.rig.dispatcher.roster.drain(other, other == name)

    @invariant()
    def cells_add_up_and_each_request_is_in_one_place(self):
        rig = self.rig
        dispatcher = self.rig.dispatcher
        for machine in rig.machines.values():
            cache_usage(machine.floor.kv_cache)
            assert len(machine.floor.running) <= rig.settings.slots
        waiting = [request.id for request in rig.view.queue.in_order()]
        assert sorted([*waiting, *rig.view.queue.held, *rig.view.running]) == sorted(
            dispatcher.requests
        )
        assert sum(instance.running_count for instance in dispatcher.seats.values()) == len(
            rig.view.running
        )
        assert rig.view.queue.shares.in_flight.total() == len(dispatcher.requests)
        held = Counter(id for m in rig.machines.values() for id in m.scheduler.requests)
        assert max(held.values(), default=1) == 1

    def teardown(self):
        if (rig := self.rig) is None:
            return
        rig.switch(rig.view.policy.name)
        rig.dispatcher.hold_tenants(())
        rig.finish()
        rig.step()
        assert Counter(end.id for end in rig.of(ev.Ended)) == Counter(range(1, rig.count + 1))
        prompts = {arrival.id: arrival.prompt_tokens for arrival in rig.of(ev.Arrived)}
        for end in rig.of(ev.Ended):
            whole = prompts[end.id] + end.output_tokens - 1 == rig.backend.last_cell[end.id]
            assert whole or end.reason != "stop"
        for machine in rig.machines.values():
            assert machine.floor.kv_cache.available == rig.settings.kv_tokens
            assert machine.engine.cells == machine.floor.kv_cache.idle_cells
            assert not (machine.scheduler.requests or machine.floor.stalled)
            assert not machine.floor.kv_cache.eviction.host_reservations


EXAMPLES = int(os.environ.get("IQ_EXAMPLES", "0"))
Core.TestCase.settings = settings(
    max_examples=EXAMPLES or 120,
    stateful_step_count=40,
    deadline=None,
    derandomize=not EXAMPLES,
    database=None,
)
TestCore = Core.TestCase
