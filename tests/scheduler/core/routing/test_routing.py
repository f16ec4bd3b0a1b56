"""Which replica a request runs on, and when that is decided."""

import random
from collections import Counter

import pytest
from core_rig import Rig

from scheduler.core import events as ev
from scheduler.core.cost_model import GPU_PRIOR, MeasuredSteps, StepWork
from scheduler.core.length_distribution import LengthDistribution
from scheduler.core.messages import AddRequest
from scheduler.core.settings import OffloadSize
from scheduler.telemetry.stats.bottleneck_diagnosis import diagnose
from workloads.analysis.explain_request import RequestQuery, explain_request
from workloads.analysis.recorded_run import RecordedRun

COPIES = OffloadSize(unit_bytes=1000, cell_bytes=1000)


def pair(policy="boost", **settings):
    usual = {"slots": 1, "cached_prefixes": 4, "kv_tokens": 8192, "pause": COPIES, "replicas": 2}
    return Rig(policy, GPU_PRIOR, **usual | settings)


def words(seed, count):
    return random.Random(seed).choices(range(10, 1000), k=count)


def starts(rig, id):
    return [start for start in rig.events_of(ev.Started) if start.id == id]


def run_until(rig, condition):
    for _ in range(5000):
        if condition():
            return
        rig.step()
    raise AssertionError("it never held")


def test_a_request_is_bound_only_when_a_slot_frees_whatever_was_predicted():
    rig = pair("fifo")
    soon = rig.add(20, LengthDistribution.with_median(300, 0.2))
    late = rig.add(600, LengthDistribution.with_median(200, 0.2))
    run_until(rig, lambda: len(rig.events_of(ev.Started)) == 2)
    third = rig.add(5)
    rig.finish()
    assert rig.start_of(third).replica == rig.start_of(soon).replica != rig.start_of(late).replica
    assert [end.id for end in rig.events_of(ev.Ended)] == [soon, third, late]


def test_a_request_waits_for_a_fast_replica_only_where_it_then_finishes_first():
    for ahead, chosen in ((10, "1"), (4000, "2")):
        rig = pair("fifo", replicas=1)
        rig.start_replica("2", GPU_PRIOR.scaled(10, 10))
        first = rig.add(ahead)
        run_until(rig, lambda rig=rig: rig.events_of(ev.Started))
        second = rig.add(100)
        run_until(rig, lambda rig=rig: len(rig.events_of(ev.Started)) == 2)
        assert (rig.start_of(first).replica, rig.start_of(second).replica) == ("1", chosen)


@pytest.mark.parametrize(("busy_for", "stays"), [(20, True), (3000, False)])
def test_a_conversation_stays_with_its_cache_until_waiting_costs_more(busy_for, stays):
    rig = pair("fifo")
    text = words(1, 4000)
    first = rig.add(4, tokens=text)
    rig.finish()
    home = rig.start_of(first).replica
    other = rig.add(busy_for, tokens=text[:3000] + words(2, 5))
    run_until(rig, lambda: starts(rig, other))
    again = rig.add(4, tokens=text + [7] * 4 + words(3, 50))
    run_until(rig, lambda: starts(rig, again))
    assert rig.start_of(other).replica == home
    start = rig.start_of(again)
    assert (start.replica == home, start.cached_tokens >= 4000) == (stays, stays)


@pytest.mark.parametrize("stamp", ["", "another file"])
def test_a_paused_answer_moves_to_an_idle_replica_and_its_state_only_to_a_like_one(stamp):
    rig = pair(replicas=1)
    long = rig.add(3000, tokens=words(1, 2000))
    run_until(rig, lambda: rig.dispatcher.requests[long].generated > 20)
    rig.add(300)
    rig.dispatcher.move_to_front(2)
    run_until(rig, lambda: rig.events_of(ev.Paused))
    rig.start_replica("2", kv_format=stamp)
    read = 0
    while len(starts(rig, long)) < 2 or rig.dispatcher.requests[long].prefilling:
        rig.decide()
        for name, machine in rig.instances.items():
            rig.deliver_commands(machine)
            plan, took_s = rig.run_step(machine)
            read += plan.work.prefill * (name == "2")
            rig.deliver_stats(machine)
        rig.now += took_s + 0.01
    assert starts(rig, long)[1].replica == "2" and not rig.events_of(ev.Ended)
    assert (read > 2000) if stamp else (read <= 1)


def test_a_draining_replica_finishes_what_it_runs_and_starts_nothing():
    rig = pair("fifo")
    ids = [rig.add(30) for _ in range(6)]
    run_until(rig, lambda: len(rig.events_of(ev.Started)) == 2)
    rig.dispatcher.set_replica_draining("2", True)
    rig.finish()
    assert Counter(start.replica for start in rig.events_of(ev.Started)) == {"1": 5, "2": 1}
    assert {(end.id, end.output_tokens) for end in rig.events_of(ev.Ended)} == {
        (id, 30) for id in ids
    }


def test_a_request_that_outlives_three_replicas_is_failed_and_not_tried_on_a_fourth():
    rig = pair("fifo")
    id = rig.add(3000)
    for count in range(1, 4):
        run_until(rig, lambda count=count: len(starts(rig, id)) == count)
        rig.dispatcher.lose_replica(name := starts(rig, id)[-1].replica, "worker", rig.now, True)
        rig.start_replica(name)
    rig.finish()
    assert [(end.outcome, end.reason) for end in rig.events_of(ev.Ended)] == [("failed", "worker")]


def test_the_time_that_a_replica_was_silent_counts_as_a_pause_and_is_not_blamed_on_memory():
    rig = pair("fifo", slots=4)
    ids = [rig.add(300, prompt=1500) for _ in range(8)]
    run_until(rig, lambda: all(rig.dispatcher.requests[id].generated for id in ids))
    rig.now += 7
    rig.dispatcher.lose_replica("1", "worker", rig.now, True, silent_s=7)
    del rig.instances["1"]
    rig.finish()
    about = {"run": "r", "format": 1, "source": "simulated", "model": ev.ModelInfo("m")}
    header = ev.RunStarted(t=0, started_at=0, settings=rig.settings, cost=GPU_PRIOR, **about)
    moved = rig.events_of(ev.Paused)[0]
    events = [header, *rig.events]
    events.insert(events.index(moved), ev.Sample(t=moved.t + 7))  # of the other replica
    story = explain_request(events, RequestQuery(number=moved.id))
    resumed_s = starts(rig, moved.id)[1].t
    assert story.pauses[0].lasted_s == pytest.approx(resumed_s - moved.t) and story.wait_s > 7
    step = ev.Sample(t=0, steps=(MeasuredSteps(StepWork(1, 9), 1, 0.1),))
    found = diagnose(RecordedRun.from_events(events).records, [step], rig.settings, rig.now)
    assert (found.name, found.evidence) == ("interrupted", "4 of 8 requests lost their replica")


def test_no_offer_leaves_for_a_request_that_ended_after_its_replica_gave_it_back():
    rig = pair(replicas=1)
    long = rig.add(3000, tokens=words(1, 2000))
    run_until(rig, lambda: rig.dispatcher.requests[long].generated > 20)
    rig.dispatcher.move_to_front(rig.add(300))
    waiting = rig.add(5)
    run_until(rig, lambda: rig.events_of(ev.Paused))
    rig.start_replica("2")
    unsent = rig.dispatcher._outbox._commands
    run_until(rig, lambda: any(isinstance(order, AddRequest) for order in unsent.get("2", ())))
    rig.cancel(waiting)
    orders = rig.dispatcher.decide(rig.now)["2"]
    assert waiting not in [order.spec.id for order in orders if isinstance(order, AddRequest)]


def test_the_window_for_overtaking_shrinks_as_replicas_come_and_grows_as_they_go():
    rig = pair(replicas=1)
    alone_s = rig.dispatcher.estimates.window_s
    for name in "234":
        rig.start_replica(name)
    rig.step()
    windows_s = [one.view.estimates.window_s for one in rig.instances.values()]
    assert [rig.dispatcher.estimates.window_s, *windows_s] == pytest.approx([alone_s / 4] * 5)
    for name in "34":
        rig.dispatcher.set_replica_draining(name, True)
    rig.step()
    assert rig.dispatcher.estimates.window_s == pytest.approx(alone_s / 2)


def test_tenants_share_all_the_replicas_as_one():
    rig = pair("fifo", replicas=4)
    for tenant, count in (("flood", 200), ("other", 60)):
        for _ in range(count):
            rig.add(20, tenant=tenant)
    run_until(rig, lambda: len(rig.events_of(ev.Ended)) >= 100)
    assert 40 <= sum(end.id > 200 for end in rig.events_of(ev.Ended)) <= 60


@pytest.mark.parametrize(("placement", "order"), [("round-robin", "1212"), ("sticky", "1111")])
def test_the_baselines_go_in_turn_by_request_or_by_conversation(placement, order):
    rig = pair("fifo", placement=placement)
    text = words(1, 300)
    for turn in range(4):
        rig.add(4, tokens=text)
        rig.finish()
        text = text + [7] * 4 + words(turn, 30)
    assert "".join(start.replica for start in rig.events_of(ev.Started)) == order
