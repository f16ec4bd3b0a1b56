"""Nobody is shut out: of the queue, of their share of the work, or of an answer that has begun."""

import random
from collections import Counter

import pytest
from core_rig import Rig

from scheduler.core import events as ev
from scheduler.core.cost_model import GPU_PRIOR
from scheduler.core.length_distribution import LengthDistribution
from scheduler.policies import LIVE
from scheduler.telemetry.request_log import RequestLog
from scheduler.telemetry.stats.request_summary import longest_stall_s


def tokens_by_tenant(rig):
    tenants = {event.id: event.tenant for event in rig.events_of(ev.Arrived)}
    served = Counter()
    for end in rig.events_of(ev.Ended):
        served[tenants[end.id]] += end.output_tokens
    return served


def stalls(rig):
    request_log = RequestLog()
    for event in rig.events:
        request_log.apply(event)
    return [longest_stall_s(record) for record in request_log.records()]


@pytest.mark.parametrize("limit", [{"max_queue": 8}, {"max_queue": 1}, {"max_queued_work_s": 900}])
@pytest.mark.parametrize(("flooder", "other"), [("a", "b"), ("a/x", "a/y")])
def test_whoever_fills_the_queue_gives_way(limit, flooder, other):
    rig = Rig("fifo", slots=1, **limit)
    for _ in range(15):
        for _ in range(12):
            rig.add(100, tenant=flooder)
        rig.step()
        small = rig.add(2, tenant=other)
        assert small in rig.dispatcher.requests
        assert rig.dispatcher.queue_length <= limit.get("max_queue", 12)
        while small in rig.dispatcher.requests:
            rig.step()
    assert tokens_by_tenant(rig)[other] == 30
    refusals = [end for end in rig.events_of(ev.Ended) if end.outcome == "rejected" and end.t]
    assert refusals and all(end.retry_after_s > 0 for end in refusals)


def test_places_in_a_full_queue_go_by_weight():
    rig = Rig("fifo", slots=1, max_queue=40)
    rig.set_policy("fifo", held=True)
    for _ in range(60):
        rig.add(9, tenant="light")
    for _ in range(60):
        rig.add(9, tenant="heavy", weight=3.0)
    assert Counter(r.account.tenant for r in rig.dispatcher.waiting_in_order()) == {
        "light": 10,
        "heavy": 30,
    }


def test_max_queue_counts_those_that_memory_keeps_waiting():
    rig = Rig("fifo", slots=16, kv_tokens=1000, max_queue=1)
    for _ in range(20):
        rig.add(50, prompt=900)
    rig.step()
    assert (len(rig.dispatcher.running), rig.dispatcher.queue_length) == (1, 1)


@pytest.mark.parametrize("policy", LIVE)
@pytest.mark.parametrize(("crowd", "replicas"), [(4, 1), (1, 1), (4, 2)])
def test_new_names_buy_a_key_no_more_than_its_crowd(policy, crowd, replicas):
    rig = Rig(policy, slots=2, replicas=replicas)
    while len(rig.events_of(ev.Ended)) < 250:
        tenants = Counter(r.account.key_account.tenant for r in rig.dispatcher.requests.values())
        for _ in range(12 - tenants["web"]):
            rig.add(10, tenant=f"web/{rig.last_id}", crowd=crowd)
        for _ in range(12 - tenants["ide"]):
            rig.add(10, tenant="ide")
        rig.step()
    served = tokens_by_tenant(rig)
    assert (served.total() - served["ide"]) / served["ide"] == pytest.approx(crowd, rel=0.25)


def test_a_newcomer_waits_no_longer_behind_a_crowd_than_behind_one_person():
    def passed_by(name_of):
        rig = Rig("fifo", slots=1)
        for number in range(400):
            rig.add(10, tenant=name_of(number))
        while len(rig.events_of(ev.Ended)) < 200:
            rig.step()
        own = rig.add(10, tenant="ide")
        while own not in (ended := [end.id for end in rig.events_of(ev.Ended)]):
            rig.step()
        return len(ended) - 201

    assert 0 < passed_by(lambda number: f"web/{number}") <= passed_by(lambda _: "web") + 1


def test_a_keys_people_share_alike_however_much_one_sends():
    rig = Rig("fifo", slots=1)
    for tenant, count in (("web/ann", 300), ("web/bob", 60), ("ide", 100)):
        for _ in range(count):
            rig.add(10, tenant=tenant)
    while len(rig.events_of(ev.Ended)) < 150:
        rig.step()
    assert list(tokens_by_tenant(rig).values()) == [pytest.approx(500, rel=0.2)] * 3


def test_the_work_of_preparing_a_request_is_charged():
    rig = Rig("fifo", slots=1)
    rig.add(5, tenant="a")
    dear = rig.add(5, tenant="b", prepared_s=5000.0)
    cheap = rig.add(5, tenant="c")
    assert rig.queue_order()[1:] == [cheap, dear]


@pytest.mark.parametrize("policy", LIVE)
@pytest.mark.parametrize("memory", [{}, {"kv_tokens": 2000}, {"kv_tokens": 2000, "host_tokens": 0}])
def test_a_begun_answer_never_stands_still_past_the_limit(policy, memory):
    def longest(max_stall_s):
        rig = Rig(policy, GPU_PRIOR, max_stall_s=max_stall_s, **memory)
        draw = random.Random(0)
        for _ in range(5):
            rig.add(900, prompt=50)
        for step in range(1800):
            if step > 500 and draw.random() < 0.15:
                rig.add(draw.randint(5, 50), tenant=draw.choice(["local", "other"]))
            rig.step()
        rig.finish()
        return max(stalls(rig))

    assert longest(3.0) <= 3.0
    if policy == "boost":
        assert longest(None) > 6.0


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
    assert len(rig.replica_view.stalled) > 15 and max(waits) < 0.3 and max(stalls(rig)) <= 3.0


def test_the_answer_that_is_paused_is_one_that_nobody_is_watching():
    rig = Rig(cost=GPU_PRIOR, slots=2, max_stall_s=30)
    watched = rig.add(900)
    unwatched = rig.add(600, streams=False)
    for _ in range(40):
        rig.step()
    rig.add(5)
    rig.finish()
    assert [pause.id for pause in rig.events_of(ev.Paused)] == [unwatched] != [watched]


@pytest.mark.parametrize("policy", ["adaptive", "deadline"])
def test_reading_the_queue_changes_nothing(policy):
    def story(reads):
        rig = Rig(policy, slots=1, patience=0.2)
        draw = random.Random(0)
        for _ in range(600):
            if draw.random() < 0.06:
                rig.add(draw.choice([3, 40]))
            if reads:
                rig.dispatcher.queue_positions(rig.now + 500, None, quoted=False)
            rig.step()
        return rig.events

    assert story(True) == story(False)


def test_an_idle_replica_takes_what_waits_at_another():
    rig = Rig("fifo", slots=1, replicas=2)
    for tokens in (400, 5, 5, 5, 5, 5):
        rig.add(tokens, LengthDistribution.with_median(5))
    rig.finish()
    assert max(end.t for end in rig.events_of(ev.Ended) if end.id > 1) < 40
    assert {start.replica for start in rig.events_of(ev.Started) if start.id > 1} == {"2"}


@pytest.mark.parametrize(
    ("classes", "share"), [(["batch"], 0.25 / 4.25), (["interactive", "default", "batch"], 0.5)]
)
def test_asking_for_a_lower_class_gives_way_and_buys_nothing(classes, share):
    rig = Rig("fifo", slots=1)
    for _ in range(400):
        rig.add(10, tenant="plain", service_class="interactive")
        for name in classes:
            lowered = "interactive" * (name != "interactive")
            rig.add(10, tenant="sly", service_class=name, key_class=lowered)
    while len(rig.events_of(ev.Ended)) < 400:
        rig.step()
    served = tokens_by_tenant(rig)
    assert served["sly"] / served.total() == pytest.approx(share, abs=0.025)
