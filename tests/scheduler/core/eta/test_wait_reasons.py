"""Each waiting request is given the true reason for its wait, a hold on its tenant included."""

import random

import pytest
from core_rig import Rig

from iq_console.reports.reason_code_text import wait_label
from scheduler.core import events as ev
from scheduler.core.cost_model import GPU_PRIOR
from scheduler.policies import LIVE


def reasons(rig):
    """Returns each waiting request's reason by its id, in the order of the queue."""
    positions = rig.dispatcher.queue_positions(rig.now, None, quoted=False)
    return {position.id: position.reason for position in positions}


def test_a_request_that_fair_shares_hold_back_is_said_to_be_over_its_share():
    rig = Rig("fifo", slots=1)
    flood = [rig.add(200, tenant="bob") for _ in range(12)]
    rig.step()
    assert set(reasons(rig).values()) == {"in turn"}
    own = rig.add(200, tenant="ann")
    rig.step()
    assert (reasons(rig)[flood[-1]], reasons(rig)[own]) == ("share", "in turn")


def test_with_a_free_slot_the_reason_is_memory_or_a_prefix():
    rig = Rig(slots=3, kv_tokens=100)
    *_, second, third, fourth = (rig.add(20, prompt=60) for _ in range(4))
    rig.step()
    assert [reasons(rig)[id] == "memory" for id in (second, third, fourth)] == [True, True, False]
    rig = Rig(slots=2, cached_prefixes=4, step_tokens=50)
    _, follower = (rig.add(5, tokens=[1] * 400 + [n]) for n in (2, 3))
    rig.step()
    assert reasons(rig) == {follower: "prefix"}


def test_a_preemption_names_the_request_that_it_was_for():
    rig = Rig(slots=1)
    rig.add(2000)
    rig.step()
    short = rig.add(5)
    rig.step()
    assert [pause.gave_way_to for pause in rig.events_of(ev.Paused)] == [short]


@pytest.mark.parametrize("policy", LIVE)
def test_a_held_tenant_starts_nothing_takes_no_others_place_and_loses_nothing(policy):
    rig = Rig(policy, slots=1, max_queue=3)
    started, *waiting = (rig.add(30, tenant="web/bob") for _ in range(3))
    rig.step()
    rig.dispatcher.hold_tenants(["web"])
    waiting.append(rig.add(5, tenant="web/eve"))
    refused = rig.add(5, tenant="web/eve")
    others = [rig.add(5, tenant="ann") for _ in range(3)]
    for _ in range(100):
        rig.step()
    outcomes = {ended.id: ended.outcome for ended in rig.events_of(ev.Ended)}
    assert outcomes == {refused: "rejected"} | dict.fromkeys([started, *others], "completed")
    assert reasons(rig) == dict.fromkeys(waiting, "held")
    rig.dispatcher.hold_tenants([])
    rig.finish()
    assert sum(ended.outcome == "completed" for ended in rig.events_of(ev.Ended)) == 7


def test_size_is_the_reason_only_where_it_has_changed_the_order():
    rig = Rig("sejf", slots=1)
    rig.add(3000)
    rig.step()
    first = rig.add(900)
    second = rig.add(900)
    rig.step()
    assert reasons(rig) == {first: "in turn", second: "in turn"}
    short = rig.add(5)
    rig.step()
    assert reasons(rig) == {short: "overtakes", first: "overtaken", second: "overtaken"}


def test_a_request_that_its_prompt_holds_back_says_so():
    rig = Rig("sejf", cost=GPU_PRIOR, slots=1, kv_tokens=32768)
    rig.add(3000)
    rig.step()
    document = rig.add(20, prompt=20000)
    question = rig.add(200)
    rig.step()
    assert reasons(rig) == {question: "overtakes", document: "prompt"}


def test_size_is_no_reason_where_the_operator_changed_the_order():
    rig = Rig("sejf", slots=1)
    rig.add(3000)
    rig.step()
    small = rig.add(50)
    large = rig.add(900)
    rig.dispatcher.move_to_front(large)
    assert reasons(rig) == {large: "front", small: "in turn"}


@pytest.mark.parametrize("policy", LIVE)
def test_each_reason_of_size_has_a_neighbour_that_bears_it_out(policy):
    rig = Rig(policy, slots=2)
    draw = random.Random(0)
    tokens = {}
    seen = set()
    for _ in range(60):
        size = draw.choice((30, 60, 120, 300, 400, 900))
        tokens[rig.add(size, tenant=draw.choice(("ann", "bob")))] = size
        rig.step()
        given = reasons(rig)
        order = list(given)
        for position, id in enumerate(order):
            ahead = [*rig.dispatcher.running, *order[:position]]
            behind = order[position:]
            if given[id] == "overtaken":
                assert any(other > id and tokens[other] < tokens[id] for other in ahead)
            if given[id] == "overtakes":
                assert any(other < id and tokens[other] > tokens[id] for other in behind)
        seen.update(given.values())
    assert policy in ("fifo", "deadline") or seen >= {"overtaken", "overtakes"}


def test_the_reasons_in_older_recordings_are_read_as_comparisons():
    assert (wait_label("short"), wait_label("long")) == ("ahead of longer", "behind shorter")
