"""Preemption keeps every started answer within the stall limit, whoever else floods the server."""

import random

import pytest
from core_rig import Rig

from scheduler.core import events as ev
from scheduler.core.cost_model import GPU_PRIOR
from scheduler.core.length_distribution import LengthDistribution
from scheduler.policies import LIVE
from scheduler.telemetry.request_log import RequestLog
from scheduler.telemetry.stats.request_summary import longest_stall_s


def longest_stalls_s(rig):
    """Returns each request's longest time without a token, once its answer had started."""
    request_log = RequestLog()
    for event in rig.events:
        request_log.apply(event)
    return [longest_stall_s(record) for record in request_log.records()]


@pytest.mark.slow
@pytest.mark.parametrize("policy", LIVE)
@pytest.mark.parametrize("memory", [{}, {"kv_tokens": 2000}, {"kv_tokens": 2000, "host_tokens": 0}])
def test_a_started_answer_never_stalls_past_the_limit(policy, memory):
    def longest_stall_under(max_stall_s):
        rig = Rig(policy, GPU_PRIOR, max_stall_s=max_stall_s, **memory)
        draw = random.Random(0)
        for _ in range(5):
            rig.add(900, prompt=50)
        for step in range(1800):
            if step > 500 and draw.random() < 0.15:
                rig.add(draw.randint(5, 50), tenant=draw.choice(["local", "other"]))
            rig.step()
        rig.finish()
        return max(longest_stalls_s(rig))

    assert longest_stall_under(3.0) <= 3.0
    if policy == "boost":
        assert longest_stall_under(None) > 6.0


@pytest.mark.slow
@pytest.mark.parametrize("name", ["bad", "bad/{}"])
def test_a_keys_own_pauses_never_use_up_what_another_key_needs(name):
    rig = Rig(cost=GPU_PRIOR, slots=2, max_stall_s=3.0)
    waits = []
    for number in range(80):
        rig.add(3000, LengthDistribution.with_median(10), tenant=name.format(number))
    for _ in range(60):
        for _ in range(40):
            rig.step()
        small = rig.add(1, tenant="good")
        sent_s = rig.now
        while small in rig.dispatcher.requests:
            rig.step()
        waits.append(rig.now - sent_s)
    assert (
        len(rig.replica_view.stalled) > 15
        and max(waits) < 0.3
        and max(longest_stalls_s(rig)) <= 3.0
    )


def test_an_answer_that_is_not_streamed_is_preempted_first():
    rig = Rig(cost=GPU_PRIOR, slots=2, max_stall_s=30)
    watched = rig.add(900)
    unwatched = rig.add(600, streams=False)
    for _ in range(40):
        rig.step()
    rig.add(5)
    rig.finish()
    assert [pause.id for pause in rig.events_of(ev.Paused)] == [unwatched] != [watched]
