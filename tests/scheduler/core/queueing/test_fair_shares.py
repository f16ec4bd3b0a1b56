"""API keys get their fair shares of the work, and so do the people behind one key."""

from collections import Counter

import pytest
from core_rig import Rig

from scheduler.core import events as ev
from scheduler.policies import LIVE


@pytest.mark.slow
@pytest.mark.parametrize("policy", LIVE)
@pytest.mark.parametrize(("crowd", "replicas"), [(4, 1), (1, 1), (4, 2)])
def test_inventing_people_gains_a_key_no_more_than_its_limit(policy, crowd, replicas):
    rig = Rig(policy, slots=2, replicas=replicas)
    while len(rig.events_of(ev.Ended)) < 250:
        in_flight = rig.dispatcher.requests.values()
        tenants = Counter(request.account.key_account.tenant for request in in_flight)
        for _ in range(12 - tenants["web"]):
            rig.add(10, tenant=f"web/{rig.last_id}", crowd=crowd)
        for _ in range(12 - tenants["ide"]):
            rig.add(10, tenant="ide")
        rig.step()
    served = rig.output_tokens_by_tenant()
    assert (served.total() - served["ide"]) / served["ide"] == pytest.approx(crowd, rel=0.25)


@pytest.mark.slow
def test_a_newcomer_waits_no_longer_behind_many_people_than_behind_one_person():
    def passed_by(name_of):
        rig = Rig("fifo", slots=1)
        for number in range(400):
            rig.add(10, tenant=name_of(number))
        rig.step_until(lambda: len(rig.events_of(ev.Ended)) >= 200)
        own = rig.add(10, tenant="ide")
        rig.step_until(lambda: own not in rig.dispatcher.requests)
        return len(rig.events_of(ev.Ended)) - 201

    assert 0 < passed_by(lambda number: f"web/{number}") <= passed_by(lambda _: "web") + 1


def test_a_keys_people_share_alike_however_much_one_sends():
    rig = Rig("fifo", slots=1)
    for tenant, count in (("web/ann", 300), ("web/bob", 60), ("ide", 100)):
        for _ in range(count):
            rig.add(10, tenant=tenant)
    rig.step_until(lambda: len(rig.events_of(ev.Ended)) >= 150)
    assert list(rig.output_tokens_by_tenant().values()) == [pytest.approx(500, rel=0.2)] * 3


def test_the_work_of_preparing_a_request_is_charged():
    rig = Rig("fifo", slots=1)
    rig.add(5, tenant="a")
    costly = rig.add(5, tenant="b", prepared_s=5000.0)
    cheap = rig.add(5, tenant="c")
    assert rig.queue_order()[1:] == [cheap, costly]


@pytest.mark.parametrize(
    ("classes", "share"), [(["batch"], 0.25 / 4.25), (["interactive", "default", "batch"], 0.5)]
)
def test_asking_for_a_lower_class_gives_way_and_buys_nothing(classes, share):
    rig = Rig("fifo", slots=1)
    for _ in range(400):
        rig.add(10, tenant="plain", service_class="interactive")
        for name in classes:
            key_class = "" if name == "interactive" else "interactive"
            rig.add(10, tenant="sly", service_class=name, key_class=key_class)
    rig.step_until(lambda: len(rig.events_of(ev.Ended)) >= 400)
    served = rig.output_tokens_by_tenant()
    assert served["sly"] / served.total() == pytest.approx(share, abs=0.025)
