"""Tests the rules by which requests are sent to upstreams, in the simulator."""

from dataclasses import replace

import numpy as np
import pytest

from scheduler.core.cost_model import CPU_PRIOR, GPU_PRIOR
from scheduler.core.length_distribution import LengthDistribution
from scheduler.core.settings import NO_KV_CACHE, ModelSettings, Settings
from scheduler.simulation.simulator import SimulatedRequest, TextBlocks
from workloads.simulate.compare_policies import simulate_requests


def upstreams(count=1, slots=4, kv_tokens=NO_KV_CACHE, **settings):
    names = tuple(f"u{n}" for n in range(count))
    model = ModelSettings(name="m", slots=slots, kv_tokens=kv_tokens, upstreams=names)
    return Settings(models=(model,), **settings)


def request(arrival_s, tokens, prompt_tokens=40, **fields):
    predicted = LengthDistribution.exactly(tokens)
    return SimulatedRequest(arrival_s, prompt_tokens, tokens, predicted, **fields)


def backlog(count=16, tokens=400):
    return [request(n / 1000, tokens, tenant="flood") for n in range(count)]


def wait_s(record):
    return record.started_s - record.arrival.t


def last_end_s(records, count):
    return max(records[n].end.t for n in range(count))


@pytest.mark.parametrize("count", [1, 2])
@pytest.mark.parametrize("arrival_s", [0.5, 3.0, 8.0])
def test_a_newcomer_waits_a_fifth_of_its_turn_and_nothing_is_preempted(count, arrival_s):
    requests = [*backlog(16 * count), request(arrival_s, 400, tenant="new")]
    ours = simulate_requests(requests, upstreams(count), CPU_PRIOR)
    one_queue = [replace(each, tenant="all") for each in requests]
    direct = simulate_requests(one_queue, Settings(policy="fifo", replicas=count), CPU_PRIOR)
    assert wait_s(ours[16 * count]) <= 0.2 * wait_s(direct[16 * count])
    assert not any(record.pauses for record in ours.values())


def test_a_slot_is_kept_only_for_keys_that_exist_and_costs_little():
    direct_s = last_end_s(simulate_requests(backlog(), Settings(policy="fifo"), CPU_PRIOR), 16)
    alone = simulate_requests(backlog(), upstreams(), CPU_PRIOR)
    assert wait_s(alone[3]) < 0.3
    assert last_end_s(alone, 16) == pytest.approx(direct_s, rel=0.002)

    with_idle_key = [*backlog(), request(1e4, 8, tenant="idle")]
    records = simulate_requests(with_idle_key, upstreams(), CPU_PRIOR)
    assert wait_s(records[3]) > 1
    assert direct_s / last_end_s(records, 16) >= 0.97


def test_frequent_interactive_requests_earn_a_slot_without_any_second_key():
    flood = backlog(40, tokens=800)
    questions = [
        request(1 + 3.0 * n, 16, tenant="flood", service_class="interactive") for n in range(20)
    ]
    records = simulate_requests(flood + questions, upstreams(), CPU_PRIOR)
    assert wait_s(records[40]) > 5
    assert max(wait_s(records[40 + n]) for n in range(10, 20)) < 0.5


def test_the_batch_fits_the_kv_cache_and_a_prompt_beyond_it_still_runs():
    requests = [*(request(0.0, 400, prompt_tokens=100) for _ in range(3)), request(0.1, 4, 5000)]
    records = simulate_requests(requests, upstreams(kv_tokens=1100, policy="fifo"), GPU_PRIOR)
    assert [wait_s(records[n]) > 1 for n in range(4)] == [False, False, True, True]
    assert records[3].end.outcome == "completed"


def agents(count, turns=8, context_tokens=4000, **fields):
    """Returns agents whose every turn calls a tool, and adds a little to the conversation."""
    requests = []
    for agent in range(count):
        ends = context_tokens + 50 * np.arange(turns, dtype=np.intc)
        ids = 1 + agent * turns + np.arange(turns, dtype=np.intc)
        for turn in range(turns):
            blocks = TextBlocks(ids[: turn + 1], ends[: turn + 1])
            think_s = 0.5 if turn else None
            turn_fields = {"blocks": blocks, "think_s": think_s, "calls_tool": True, **fields}
            requests.append(request(agent / 100, 10, int(ends[turn]), **turn_fields))
    return requests


def misses(records):
    return sum(record.cached_tokens < 2000 for record in records.values())


def test_agents_that_outgrow_the_cache_take_turns_at_it():
    lru = Settings(policy="fifo-lru", kv_tokens=14000, host_tokens=0, cached_prefixes=32)
    direct = simulate_requests(agents(5), lru, GPU_PRIOR)
    ours = simulate_requests(agents(5), upstreams(kv_tokens=14000, policy="fifo"), GPU_PRIOR)
    assert misses(direct) > 30
    assert misses(ours) <= 8
    assert last_end_s(ours, 40) < 0.6 * last_end_s(direct, 40)


@pytest.mark.parametrize(
    ("fields", "settings", "least_s", "most_s"),
    [
        ({}, {}, 5, 60),
        ({}, {"queue_timeout_s": 6.0}, 2.9, 3.2),
        ({"service_class": "interactive"}, {}, 0.9, 1.2),
    ],
)
def test_a_cold_turn_is_held_back_within_a_bound(fields, settings, least_s, most_s):
    blocks = TextBlocks(np.array([999], np.intc), np.array([4000], np.intc))
    requests = [*agents(1, turns=40), request(3.0, 10, 4000, blocks=blocks, **fields)]
    records = simulate_requests(requests, upstreams(kv_tokens=6500, **settings), GPU_PRIOR)
    assert least_s < wait_s(records[40]) < most_s
    assert records[40].started_s < records[39].arrival.t


def test_an_idle_upstream_waits_for_an_agent_only_about_as_long_as_its_prefill_takes():
    blocks = TextBlocks(np.array([999], np.intc), np.array([4000], np.intc))
    requests = [*agents(1, turns=1), request(10.0, 10, 4000, blocks=blocks)]
    records = simulate_requests(requests, upstreams(kv_tokens=4500), CPU_PRIOR)
    assert 1 < wait_s(records[1]) < 2 * CPU_PRIOR.prompt_s(4000)


def test_a_chat_that_is_unlikely_to_continue_soon_holds_nothing_back():
    chats = [replace(each, calls_tool=False) for each in agents(4, turns=1)]
    requests = [replace(each, arrival_s=2.0 * n) for n, each in enumerate(chats)]
    records = simulate_requests(requests, upstreams(kv_tokens=4500), GPU_PRIOR)
    assert max(map(wait_s, records.values())) == 0


def test_a_conversation_stays_on_the_upstream_that_has_it():
    records = simulate_requests(agents(4), upstreams(2, kv_tokens=10000), GPU_PRIOR)
    assert misses(records) == 4


def test_an_upstream_takes_no_part_in_the_swaps_of_local_models():
    local = [ModelSettings(name=name, load_s=5.0) for name in "ab"]
    settings = Settings(models=(*upstreams().models, *local), max_loaded=1)
    requests = [request(n / 2, 20, model="mab"[n % 3]) for n in range(9)]
    records = simulate_requests(requests, settings, GPU_PRIOR)
    assert all(record.end.outcome == "completed" for record in records.values())
    assert [records[n].end.replica for n in range(3)] == ["u0", "1", "1"]
    assert wait_s(records[2]) >= 5
    assert max(wait_s(records[n]) for n in (0, 3, 6)) < 0.01
