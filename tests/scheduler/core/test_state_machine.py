"""The dispatcher and two replicas, with any events in any order, and messages that come late."""

from collections import Counter

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule
from msgspec.structs import replace
from rig import Rig

from scheduler.core import events as ev
from scheduler.core.cache.census import census
from scheduler.core.cost import CPU_PRIOR, UNIT
from scheduler.core.lengths import Lengths
from scheduler.core.plan import Stepped
from scheduler.core.settings import PauseSize
from scheduler.policies import LIVE

NAMES = st.sampled_from("12")
POLICIES = st.sampled_from(list(LIVE))
LENGTHS = st.integers(1, 40)
SLOW_COPIES = replace(CPU_PRIOR, copy_s=0.005, prefill_s=0.02, pool_s=0.001)
RECENT = st.integers(0, 12)


class Core(RuleBasedStateMachine):
    rig = None

    @initialize(
        policy=POLICIES,
        cost=st.sampled_from([UNIT, CPU_PRIOR, SLOW_COPIES]),
        slots=st.integers(1, 3),
        auto_slots=st.booleans(),
        kv_tokens=st.integers(70, 200),
        host_tokens=st.sampled_from([None, 0, 60]),
        cached_prefixes=st.sampled_from([0, 3]),
        step_tokens=st.sampled_from([None, 16]),
        pause=st.sampled_from(
            [None, PauseSize(unit_bytes=1, cell_bytes=1, state_bytes=9, checkpoints=True)]
        ),
        max_queue=st.sampled_from([None, 4]),
        max_queued_work_s=st.sampled_from([None, 60.0]),
        queue_timeout_s=st.sampled_from([None, 20.0]),
        max_stall_s=st.sampled_from([None, 0.1, 10.0]),
    )
    def start(self, **options):
        self.rig = Rig(replicas=2, **options)

    @rule(
        batch=st.lists(st.tuples(LENGTHS, LENGTHS, st.integers(0, 1), LENGTHS), max_size=8),
        tenant=st.sampled_from(["a", "b", "b/ann", "b/bob"]),
        streams=st.booleans(),
    )
    def arrive(self, batch, tenant, streams):
        for output, guess, topic, prompt in batch:
            tokens = [topic] * prompt
            self.rig.add(
                output, Lengths.around(guess), tokens=tokens, tenant=tenant, streams=streams
            )

    @rule(back=RECENT)
    def cancel(self, back):
        self.rig.cancel(self.rig.count - back)

    @rule(back=RECENT)
    def move_to_front(self, back):
        self.rig.dispatcher.move_to_front(self.rig.count - back)

    @rule(back=RECENT, guess=LENGTHS)
    def predict(self, back, guess):
        self.rig.dispatcher.predict(self.rig.count - back, Lengths.around(guess), "a", self.rig.now)

    @rule(policy=POLICIES, held=st.booleans())
    def switch(self, policy, held):
        self.rig.switch(policy, held)

    @rule(steps=st.integers(1, 12))
    def everything_moves(self, steps):
        for _ in range(steps):
            self.rig.step()

    @rule(name=NAMES)
    def orders_arrive(self, name):
        self.rig.decide()
        self.rig.deliver(self.rig.machines[name])

    @rule(
        name=NAMES,
        fault=st.sampled_from([None, None, Stepped(lost=True), Stepped(lost=True, failure="x")]),
    )
    def a_replica_steps_unheard(self, name, fault):
        def spoil(result):
            if fault and result.requests:
                result.requests[min(result.requests)] = fault

        self.rig.now += self.rig.work(self.rig.machines[name], spoil=spoil)[1]

    @rule(name=NAMES)
    def tallies_arrive(self, name):
        self.rig.hear(name)

    @rule(name=NAMES, resumes=st.sampled_from([True, True, False]), stamp=st.sampled_from("aab"))
    def a_replica_dies(self, name, resumes, stamp):
        self.rig.dispatcher.lose_replica(name, "worker", self.rig.now, resumes)
        self.rig.start(name, stamp=stamp.strip("a"))

    @rule(name=st.sampled_from("123"))
    def at_most_one_drains(self, name):
        for other in self.rig.machines:
            self.rig.dispatcher.roster.drain(other, other == name)

    @invariant()
    def cells_add_up_and_each_request_is_in_one_place(self):
        rig, dispatcher = self.rig, self.rig.dispatcher
        for machine in rig.machines.values():
            census(machine.floor.pool)
            assert len(machine.floor.running) <= rig.settings.slots
        waiting = [request.id for request in rig.view.queue.in_order()]
        assert sorted([*waiting, *rig.view.running]) == sorted(dispatcher.requests)
        assert sum(seat.running for seat in dispatcher.seats.values()) == len(rig.view.running)
        assert rig.view.queue.shares.in_flight.total() == len(dispatcher.requests)
        held = Counter(id for m in rig.machines.values() for id in m.scheduler.requests)
        assert max(held.values(), default=1) == 1

    def teardown(self):
        if (rig := self.rig) is None:
            return
        rig.switch("boost")
        rig.finish()
        rig.step()
        assert Counter(end.id for end in rig.of(ev.Ended)) == Counter(range(1, rig.count + 1))
        prompts = {arrival.id: arrival.prompt_tokens for arrival in rig.of(ev.Arrived)}
        for end in rig.of(ev.Ended):
            whole = prompts[end.id] + end.output_tokens - 1 == rig.backend.last_cell[end.id]
            assert whole or end.reason != "stop"
        for machine in rig.machines.values():
            assert machine.floor.pool.available == rig.settings.kv_tokens
            assert machine.engine.cells == machine.floor.pool.idle_cells
            assert not (machine.scheduler.requests or machine.floor.stalled)
            assert not machine.floor.pool.appraiser.promised


Core.TestCase.settings = settings(
    max_examples=120, stateful_step_count=40, deadline=None, derandomize=True, database=None
)
TestCore = Core.TestCase
