"""Drives the dispatcher and upstreams' schedulers as a live server does, which takes no steps."""

import random
from array import array
from collections import Counter

import pytest
from core_rig import seeds
from msgspec.structs import replace

from scheduler.core import events as ev
from scheduler.core.cost_model import BATCH_SIZES, GPU_PRIOR, CostModel
from scheduler.core.dispatch.dispatcher import Dispatcher
from scheduler.core.length_distribution import LengthDistribution
from scheduler.core.request import Account, Prompt, State
from scheduler.core.routing.prefix_affinity import PromptFingerprint, block_hashes
from scheduler.core.scheduler_commands import AddRequest
from scheduler.core.settings import MAX_UPSTREAM_SLOTS, NO_KV_CACHE, ModelSettings, Settings
from scheduler.core.upstream.scheduler import UpstreamScheduler
from scheduler.policies import LIVE

NO_USAGE = ev.UpstreamUsage()


class LiveRig:
    """One model on some upstreams, whose answers the test ends by hand."""

    def __init__(self, names="a", limit=2, slots=None, **settings):
        self.model = ModelSettings(
            name="m",
            slots=slots or MAX_UPSTREAM_SLOTS,
            auto_slots=not slots,
            kv_tokens=NO_KV_CACHE,
            upstreams=tuple(names),
        )
        self.settings = Settings(models=(self.model,), **settings)
        self.dispatcher = Dispatcher(self.settings, LIVE["boost"], GPU_PRIOR)
        self.now = 0.0
        self.events = []
        self.prompts = []
        self.answers = {}
        self.upstreams = {}
        for name in names:
            own = UpstreamScheduler(name, self.settings.for_model(self.model), LIVE, GPU_PRIOR)
            own.set_limit(limit)
            self.upstreams[name] = own
            self.dispatcher.add_upstream(name)
        self.first = self.upstreams[names[0]]
        self.settle()

    def add(self, tokens=range(40), median=300, answers=1, **fields):
        id = len(self.prompts)
        self.prompts.append(array("i", tokens))
        self.answers[id] = answers
        arrival = ev.Arrived(
            t=self.now, id=id, prompt_tokens=len(tokens), max_tokens=999, model="m", **fields
        )
        fingerprint = PromptFingerprint("", block_hashes(tokens))
        lengths = LengthDistribution.with_median(median)
        self.dispatcher.submit(replace(arrival, forwarded=True), lengths, "prior", fingerprint)
        return id

    def settle(self, after_s=0.0):
        """Lets time pass, and then passes messages until there are no more."""
        self.now += after_s
        for _ in range(200):
            is_quiet = not any(upstream.has_updates for upstream in self.upstreams.values())
            self._report()
            for instance, commands in self.dispatcher.decide(self.now).items():
                is_quiet = False
                upstream = self.upstreams[instance[0]]
                for command in commands:
                    prompt = None
                    if isinstance(command, AddRequest):
                        upstream.answers[command.spec.id] = self.answers[command.spec.id]
                        prompt = Prompt(self.prompts[command.spec.id][:], "")
                    upstream.handle(command, self.now, prompt)
            for name, upstream in self.upstreams.items():
                if not self.dispatcher.is_replica_draining(name):
                    upstream.start_requests(self.now)
            self.events += self.dispatcher.take_events()
            if is_quiet and not any(each.has_updates for each in self.upstreams.values()):
                return
        raise AssertionError("The dispatcher and the upstreams never came to rest.")

    def _report(self):
        for name, upstream in self.upstreams.items():
            self.dispatcher.apply_stats(f"{name}/m", upstream.take_stats())

    def finish(self, id, tokens=10, usage=NO_USAGE, called_tool=False):
        (upstream,) = (each for each in self.upstreams.values() if id in each.running)
        upstream.finish(id, self.now, "completed", "stop", tokens, usage, called_tool)
        self.settle()

    def positions(self):
        return self.dispatcher.queue_positions(self.now, None, quoted=False)

    def ends(self):
        return [event for event in self.events if isinstance(event, ev.Ended)]


@pytest.mark.parametrize(("slots", "running"), [(None, [2, 6, 0]), (3, [3, 3, 0])])
def test_the_limit_is_followed_unless_slots_are_given(slots, running):
    seen = []
    for limit in (2, 6, 0):
        rig = LiveRig(limit=1 if limit else 0, slots=slots)
        for _ in range(9):
            rig.add()
        rig.settle()
        rig.first.set_limit(limit)
        rig.settle()
        seen.append(len(rig.dispatcher.running))
    assert seen == running


def test_a_request_with_several_answers_takes_as_many_slots():
    rig = LiveRig(limit=4, policy="fifo")
    many, one, two, too_many = (rig.add(answers=n) for n in (3, 1, 2, 9))
    rig.settle()
    assert set(rig.first.running) == {many, one}
    rig.finish(one)
    assert set(rig.first.running) == {many}
    rig.finish(many)
    rig.finish(two)
    assert set(rig.first.running) == {too_many}


def test_fair_shares_are_charged_by_the_upstreams_counts():
    rig = LiveRig()
    small, large = (rig.add(range(n, n + 40), tenant=f"t{n}") for n in (0, 100))
    for n in (0, 100):  # Each tenant stays active, with a prompt that shares no prefix.
        rig.add(range(n + 50, n + 90), tenant=f"t{n}")
    rig.settle()
    rig.first.note_progress(small, 500, rig.now)
    rig.finish(small, 10, ev.UpstreamUsage(prompt_tokens=40))
    rig.finish(large, 10, ev.UpstreamUsage(prompt_tokens=4000, cached_tokens=0))
    lead_s = rig.first.waiting.shares.lead_s(Account("t100", "default"), Account("t0", "default"))
    assert lead_s == pytest.approx(GPU_PRIOR.prompt_s(4000), rel=0.05)
    assert [end.output_tokens for end in rig.ends()] == [10, 10]


def test_a_request_that_was_not_taken_waits_with_no_eta_and_times_out_unpaid():
    rig = LiveRig(queue_timeout_s=5.0)
    id = rig.add()
    rig.settle()
    rig.settle(1.0)
    rig.first.requeue(id, rig.now)
    rig.dispatcher.set_replica_draining("a", True)
    rig.settle()
    (position,) = rig.positions()
    assert (position.reason, position.starts_in_s(rig.now)) == ("upstream", None)
    rig.settle(4.1)
    (end,) = rig.ends()
    assert (end.outcome, end.usage.prompt_tokens) == ("timed_out", 0)


def test_a_request_that_one_upstream_refuses_goes_to_the_other():
    rig = LiveRig("ab")
    id = rig.add()
    rig.settle()
    refusing, other = sorted(rig.upstreams.values(), key=lambda each: id not in each.running)
    refusing.requeue(id, rig.now, after_s=30.0)
    rig.settle()
    assert id in other.running


def test_an_upstream_that_a_model_drops_finishes_its_requests_and_takes_no_more():
    rig = LiveRig("ab", limit=1)
    for _ in range(3):
        rig.add()
    rig.settle()
    settings = replace(rig.settings, models=(replace(rig.model, upstreams=("a",)),))
    rig.dispatcher.configure(ev.Configured(t=rig.now, settings=settings))
    rig.settle()
    rig.finish(*rig.upstreams["b"].running)
    assert [each.replica for each in rig.dispatcher.instances()] == ["a"]
    assert (len(rig.ends()), rig.dispatcher.queue_length) == (1, 1)


def test_an_agent_keeps_ollamas_only_slot_while_its_tool_runs():
    rig = LiveRig()
    rig.first.set_limit(1, is_ollama=True)
    first = rig.add(range(4000))
    rig.settle()
    cold = rig.add(range(5000, 9000))
    rig.settle()
    rig.finish(first, called_tool=True)
    assert [position.reason for position in rig.positions()] == ["cache"]
    second = rig.add(range(4100))
    rig.settle(1.0)
    rig.finish(second, called_tool=False)
    assert cold in rig.first.running


def test_later_cold_turns_do_not_renew_an_earlier_ones_hold():
    rig = LiveRig(policy="sejf")
    rig.first.set_limit(1, is_ollama=True)
    rig.add(range(40000), median=10)
    rig.settle()
    cold = rig.add(range(50000, 54000), median=900)
    for n in range(1, 5):
        rig.settle(20.0)
        if cold not in rig.first.running:
            rig.finish(*rig.first.running, called_tool=True)
        if n < 4:  # The operator's request takes the slot, and evicts the agent before it.
            rig.dispatcher.move_to_front(rig.add(range(n * 10**5, n * 10**5 + 40000), median=10))
            rig.settle()
    assert cold in rig.first.running


def test_an_overflow_shows_that_prompts_are_larger_than_estimated():
    rig = LiveRig(limit=4)
    for n in range(8):
        rig.add(range(200 * n, 200 * n + 200), median=10)
    rig.settle()
    rig.first.kv_cache.note_overflow(2400, rig.first.running.values())
    rig.first.set_limit(4, kv_tokens=2400, overflow_fails=True)
    for id in list(rig.first.running):
        rig.finish(id)
    assert len(rig.first.running) == 3


def test_hits_that_the_upstream_reports_enlarge_the_estimate_of_its_cache():
    rig = LiveRig()
    rig.first.set_limit(2, kv_tokens=1500)
    for turn in range(8):
        for start in (0, 5000, 10000):
            tokens = range(start, start + 1000 + 16 * turn)
            id = rig.add(tokens)
            rig.settle(100.0)
            rig.finish(id, usage=ev.UpstreamUsage(len(tokens), 990 if turn else 0))
    hits = [event.cached_tokens > 500 for event in rig.events if isinstance(event, ev.Started)]
    assert hits[3:5] == [False, False]
    assert all(hits[-3:])


def test_upstreams_that_both_lack_memory_do_not_pass_a_request_to_and_fro():
    rig = LiveRig("ab", limit=4)
    for upstream in rig.upstreams.values():
        upstream.set_limit(4, kv_tokens=300)
    for n in range(3):
        rig.add(range(100 * n, 100 * n + 40))
        rig.settle(1.0)
    assert [len(each.running) for each in rig.upstreams.values()] == [1, 1]


@pytest.mark.parametrize(("overflow_fails", "running"), [(False, 4), (True, 2)])
def test_space_is_kept_for_the_longest_answers_only_where_an_overflow_fails(
    overflow_fails, running
):
    rig = LiveRig()
    rig.first.set_limit(4, kv_tokens=2100, overflow_fails=overflow_fails)
    for _ in range(4):
        rig.add()
    rig.settle()
    assert len(rig.first.running) == running


def test_a_slot_is_kept_for_so_many_steps_however_slow_they_turn_out():
    rig = LiveRig(limit=4)
    keys = (ev.KeyLimits("local"), ev.KeyLimits("idle"))
    rig.dispatcher.configure(ev.Configured(t=0.0, settings=rig.settings, grants=keys))
    for _ in range(16):
        rig.add()
    rig.settle()
    rig.settle(60.0)
    assert (len(rig.first.running), rig.positions()[0].reason) == (3, "reserved")
    for id in list(rig.first.running):
        rig.first.note_progress(id, 900, rig.now)
    rig.settle()
    assert len(rig.first.running) == 4


def test_turns_are_balanced_and_stay_put_although_one_upstream_seems_far_faster():
    rig = LiveRig("ab", limit=4)
    rig.dispatcher.set_cost("a", "m", GPU_PRIOR.scaled(0.1, 0.1))
    for turn in range(3):
        ids = [rig.add(range(5000 * n, 5000 * n + 900 + 50 * turn)) for n in range(4)]
        rig.settle(1.0)
        for id in ids:
            rig.finish(id)
    replicas = [end.replica for end in rig.ends()]
    assert sorted(replicas[:4]) == ["a", "a", "b", "b"]
    assert replicas == replicas[:4] * 3


@pytest.mark.parametrize(("is_probing", "fills_all"), [(True, True), (False, False)])
def test_the_batch_is_not_cut_while_the_limit_is_being_found(is_probing, fills_all):
    rig = LiveRig()
    rig.dispatcher.set_cost("a", "m", CostModel(tuple(0.01 * rows for rows in BATCH_SIZES)))
    rig.first.set_limit(17, is_probing=is_probing)
    for n in range(20):
        rig.add(median=10 + 40 * n)
    rig.settle()
    assert (len(rig.first.running) == 17) == fills_all


@pytest.mark.parametrize("seed", seeds(6))
def test_every_request_ends_once_and_no_start_exceeds_the_limit(seed):
    generator = random.Random(seed)
    rig = LiveRig("ab"[: 1 + seed % 2])
    keys = tuple(ev.KeyLimits(tenant) for tenant in "xyz")
    rig.dispatcher.configure(ev.Configured(t=0.0, settings=rig.settings, grants=keys))
    for _ in range(120):
        name, upstream = generator.choice(list(rig.upstreams.items()))
        id = generator.choice([*upstream.running] or [-1])
        match generator.randrange(11):
            case 0:
                limit = generator.randrange(5)
                kv_tokens = generator.choice([0, 300, 2500])
                upstream.set_limit(limit, kv_tokens, is_ollama=generator.random() < 0.3)
            case 1 if id >= 0 and not upstream.running[id].generated:
                upstream.requeue(id, rig.now, generator.random())
            case 2:
                rig.dispatcher.set_replica_draining(name, generator.random() < 0.3)
            case 3 if rig.prompts:
                victim = generator.randrange(len(rig.prompts))
                rig.dispatcher.end_request(victim, "cancelled", "client", rig.now)
            case 4:
                upstream.note_progress(id, generator.randrange(2000), rig.now)
            case 5 | 6:
                usage = ev.UpstreamUsage(
                    generator.randrange(2000), generator.choice([None, 0, 900])
                )
                upstream.finish(
                    id, rig.now, "completed", "stop", generator.randrange(50), usage, True
                )
            case _:
                start = 2000 * generator.randrange(4)
                tokens = range(start, start + generator.choice([1, 40, 700, 1000]))
                rig.add(tokens, generator.choice([10, 500]), tenant=generator.choice("xxxyz"))
        before = {name: set(each.running) for name, each in rig.upstreams.items()}
        rig.settle(generator.random())
        rig.positions()
        for name, each in rig.upstreams.items():
            assert set(each.running) <= before[name] or len(each.running) <= each.limit.slots

    for name, upstream in rig.upstreams.items():
        upstream.set_limit(2)
        rig.dispatcher.set_replica_draining(name, False)
    for _ in rig.prompts:
        rig.settle(61.0)
        for id in [
            id for id, each in rig.dispatcher.requests.items() if each.state is State.RUNNING
        ]:
            rig.finish(id)
    assert Counter(end.id for end in rig.ends()) == Counter(range(len(rig.prompts)))
    assert not any(each.requests or each.answers for each in rig.upstreams.values())
