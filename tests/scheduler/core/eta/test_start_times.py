"""Start times allow for model swaps, and none is given, nor a Retry-After, where it is unknown."""

import random

import pytest
from core_rig import Rig

from scheduler.core import events as ev
from scheduler.core.cost_model import GPU_PRIOR
from scheduler.core.replicas.model_instance import LoadedModelInfo
from scheduler.core.settings import ModelSettings
from scheduler.policies import LIVE


def fail_and_retry(rig):
    instance = rig.dispatcher.find_instance("1")
    rig.dispatcher.load_failed(instance.name, "a fault", rig.now)
    instance.state = "loading"
    instance.load_s = 100.0


def load_for_too_long(rig):
    instance = rig.dispatcher.find_instance("1")
    instance.state = "loading"
    instance.load_s = 1.0
    rig.now = 3.0


OBSTACLES = {
    "a held tenant": lambda rig: rig.dispatcher.hold_tenants(["local"]),
    "held admission": lambda rig: rig.set_policy("boost", held=True),
    "no replica": lambda rig: rig.dispatcher.lose_replica("1", rig.now),
    "a draining replica": lambda rig: rig.dispatcher.set_replica_draining("1", True),
    "a model that failed": fail_and_retry,
    "an overdue load": load_for_too_long,
}


def ranges(rig):
    """Returns for each waiting request the range of the time until its start, or None."""
    positions = rig.dispatcher.queue_positions(rig.now, None, quoted=False)
    return [position.starts_in_s(rig.now) for position in positions]


@pytest.mark.parametrize("obstacle", [None, *OBSTACLES])
def test_a_time_is_told_only_if_nothing_unforeseeable_is_in_the_way(obstacle):
    rig = Rig(slots=1, max_queue=2, queue_timeout_s=10.0)
    if obstacle:
        OBSTACLES[obstacle](rig)
    for _ in range(4):
        rig.add(50)
    told = ranges(rig)
    rig.now += 11
    rig.decide()
    assert {end.outcome for end in rig.events_of(ev.Ended)} == {"rejected", "timed_out"}
    told += [end.retry_after_s for end in rig.events_of(ev.Ended)]
    assert {bool(time) for time in told} == {obstacle is None}


def test_no_time_is_told_while_the_server_drains():
    rig = Rig(slots=1)
    rig.add(50)
    rig.dispatcher.set_controls(LIVE["boost"], rig.settings.dial, held=False, draining=True)
    assert ranges(rig) == [None]


def test_no_time_is_told_to_a_request_that_is_too_long_for_the_replicas_that_are_left():
    rig = Rig(kv_tokens=1000)
    rig.dispatcher.find_instance("1").loaded_info = LoadedModelInfo(kv_tokens=100)
    rig.add(50, prompt=500)
    assert ranges(rig) == [None]


def test_a_request_that_must_wait_for_two_swaps_is_not_told_that_it_starts_at_once():
    models = tuple(ModelSettings(name=name, load_s=8.0) for name in "ab")
    rig = Rig("fifo", GPU_PRIOR, models=models, max_loaded=1)
    for model in "aba":
        rig.add(5, model=model)
        rig.step()
    assert [low_s > 7.9 for low_s, _ in ranges(rig)] == [True, True]


def test_the_earliest_start_includes_the_answers_that_must_end_before_a_swap():
    models = tuple(ModelSettings(name=name, load_s=0.5) for name in "ab")
    rig = Rig("fifo", GPU_PRIOR, models=models, max_loaded=1)
    rig.add(500, model="a")
    rig.step()
    waiting = rig.add(5, model="b")
    rig.decide()
    told_at_s = rig.now
    [(low_s, high_s)] = ranges(rig)
    rig.finish()
    waited_s = rig.start_of(waiting).t - told_at_s
    assert waited_s / 2 < low_s <= waited_s <= high_s


def test_a_range_that_has_passed_is_no_longer_told():
    position = ev.QueuePosition(1, "short", 10.0, 12.0)
    assert [position.starts_in_s(now) for now in (9.0, 11.0, 12.0)] == [(1, 3), (0, 1), None]


@pytest.mark.parametrize("policy", ["adaptive", "deadline"])
def test_asking_for_start_times_changes_nothing(policy):
    def events(reads):
        rig = Rig(policy, slots=1, patience=0.2)
        draw = random.Random(0)
        for _ in range(600):
            if draw.random() < 0.06:
                rig.add(draw.choice([3, 40]))
            if reads:
                rig.dispatcher.queue_positions(rig.now + 500, None, quoted=False)
            rig.step()
        return rig.events

    assert events(reads=True) == events(reads=False)
