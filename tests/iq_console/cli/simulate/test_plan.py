"""`plan` sizes a server for a workload, for agents, and for a recorded burst."""

import math

import pytest
from helpers import cli
from samples.workload_files import record_burst, write_agent_traces, write_predicted_workload
from tqdm import tqdm


@pytest.fixture
def workload(tmp_path):
    return write_predicted_workload(tmp_path / "w.jsonl")


def test_plan_reads_the_models_shape_and_prices_the_policies(workload, gguf):
    plan = ("plan", workload, "--model", gguf, "--gpu-memory", "2GiB", "--predictor", "column")
    plan += ("--policies", "fifo,boost")
    goal = ("--slots", 4, "--objective", "p50 first token under 0.3 s", "--requests", 200)
    demand = ("--rate", 100, "--arrivals", "poisson", "--gpu-price", 2)
    found = cli(*plan, *goal, *demand, "--json").json
    assert found["kv_bytes_per_token"] == 30 * 3 * 64 * 2 * 2
    beside_weights = (2 * 2**30 * 7 // 8 - found["memory"]["weights_bytes"]) // 23040
    assert 0.9 * beside_weights < found["pool_tokens_that_fit"] < beside_weights
    assert found["memory"]["weights_bytes"] == pytest.approx(gguf.stat().st_size, rel=0.02)
    fifo, boost = found["policies"].values()
    assert boost["rate_per_s"] > fifo["rate_per_s"] > 0
    assert boost["monthly_saving"] == (fifo["gpus"] - boost["gpus"]) * 2 * 730 > 0
    more = found["one_more_gpu"]
    assert more["replicas"] == 2 and more["rate_per_s"] > 1.5 * boost["rate_per_s"]
    out = cli(*plan, "--requests", 40, "--kv-type", "q8_0").out
    assert "One more GPU (--replicas 2" in out
    assert "12,240" in out and "Suggested: --slots" in out and "Assumptions" in out


def test_plan_says_when_an_objective_is_out_of_reach_and_what_the_best_is(workload, gguf):
    flags = ("--model", gguf, "--gpu-memory", 2, "--objective", "p95 latency < 1ms")
    flags += ("--predictor", "column", "--policies", "boost", "--requests", 20)
    out = cli("plan", workload, *flags).out
    best_s = cli("plan", workload, *flags, "--json").json["policies"]["boost"]["best_s"]
    assert f"the best is p95 latency {best_s:.3g} s" in out and "Suggested" not in out


def test_plan_finds_more_agents_where_host_memory_keeps_them(tmp_path, gguf):
    traces = write_agent_traces(tmp_path / "traces", turns=4)

    def agents(host_gib):
        flags = ("--model", gguf, "--gpu-memory", "1GiB", "--kv-tokens", 4096, "--agents", 40)
        goal = ("--objective", "p50 ttft < 0.4s", "--policies", "boost", "--host-memory", host_gib)
        found = cli("plan", traces, *flags, *goal, "--json").json["policies"]["boost"]
        assert found["gpus"] == math.ceil(40 / found["agents"])
        return found["agents"]

    assert 1 <= agents(0) < agents(0.1)


def test_plan_makes_no_steady_rate_of_a_burst_and_counts_up_to_its_total(
    tmp_path, gguf, monkeypatch
):
    path = record_burst(tmp_path / "r.jsonl", "rejected", "rate_limit")
    flags = ("--model", gguf, "--gpu-memory", 2, "--policies", "fifo,boost", "--requests", 60)
    without_delay = {"delay": 0, "mininterval": 0}
    monkeypatch.setattr("tqdm.tqdm", lambda **options: tqdm(**options | without_delay))
    ran = cli("plan", path, *flags, "--json")
    assumed = " ".join(ran.json["assumptions"])
    assert ran.json["demand_per_s"] is None and "no steady rate" in assumed and "poisson" in assumed
    for capacity in ran.json["policies"].values():
        assert capacity["rate_per_s"] > 0 and capacity["gpus"] is None
    assert "1 of 30 runs" in ran.err and "30 of 30 runs" in ran.err and "fifo carries" in ran.err
    assert "needs a --rate" in cli("plan", path, *flags, "--gpu-price", 1).err
