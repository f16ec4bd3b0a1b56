"""The simulator against queueing theory, and the commands built on it."""

import random

import numpy as np
import pytest
from helpers import FORMATS, cli, write_rows

from scheduler.core.cost_model import UNIT_COST
from scheduler.core.length_distribution import PRIOR_LENGTHS, LengthDistribution
from scheduler.core.settings import Settings
from scheduler.simulation.simulator import SimulatedRequest, Simulation, simulate
from scheduler.telemetry.stats.request_summary import summarize
from workloads.analysis.queueing_theory import (
    QueueLab,
    mg1_wait_s,
)
from workloads.readers import read_workload
from workloads.simulate.scenario import Scenario
from workloads.traffic.arrival_processes import draw_arrival_times
from workloads.traffic.send_schedule import TrafficSpec


def squared_coefficient_of_variation(values):
    return np.var(values) / np.mean(values) ** 2


OUTCOMES = ("completed", "rejected", "cancelled", "timed_out", "failed", "unfinished")
UNIT_FLAGS = ("--predictor", "column", "--slots", 1, "--cost", "unit")


@pytest.fixture
def workload(tmp_path):
    draw = random.Random(0)
    rows = []
    for i in range(300):
        typical = draw.lognormvariate(4.5, 0.9)
        output = 1 + int(typical * draw.lognormvariate(0, 0.4))
        rows.append(
            {
                "arrival_s": i // 10 * 8,
                "prompt_tokens": 50,
                "output_tokens": output,
                "predicted_tokens": round(typical),
            }
        )
    return write_rows(tmp_path / "w.jsonl", rows)


@pytest.mark.parametrize(
    ("size", "variation"),
    [
        (lambda d: 1 + int(d.expovariate(1 / 500)), 1),
        (lambda d: 500, 0),
        (lambda d: d.choice([100] * 9 + [4100]), 5.76),
    ],
    ids=["M/M/1", "M/D/1", "bimodal"],
)
def test_fifo_waits_as_pollaczek_khinchine_says(size, variation):
    draw = random.Random(1)
    rate = 0.5 / 500
    times = draw_arrival_times("poisson", 15_000, rate, 1).tolist()
    requests = [SimulatedRequest(t, 1, size(draw), PRIOR_LENGTHS) for t in times]
    request_log = simulate(requests, Settings(policy="fifo", slots=1, kv_tokens=1 << 20), UNIT_COST)
    summary = summarize(request_log.records(), request_log.now)
    assert summary.wait.mean == pytest.approx(500 * (1 + variation) / 2, rel=0.12)
    assert summary.starved == 0
    services = [record.service_s for record in request_log.records()]
    assert mg1_wait_s(
        rate, np.mean(services), squared_coefficient_of_variation(services)
    ) == pytest.approx(summary.wait.mean, rel=0.1)


@pytest.mark.parametrize("policy", ["boost", "mc-sf", "oracle-srpt", "protect", "static-batch"])
def test_summaries_obey_littles_law(workload, policy):
    requests = Scenario.from_rows(read_workload(workload), "column").requests(
        TrafficSpec(pattern="poisson", rate_per_s=0.015), 0
    )
    simulation = Simulation(requests, Settings(policy=policy, slots=3, kv_tokens=2500), UNIT_COST)
    counts = []
    while simulation.request_log.totals["completed"] < len(requests):
        moment = 20.0 * len(counts)
        simulation.run(until_s=moment)
        counts.append(simulation.in_flight)
    summary = summarize(simulation.request_log.records(), simulation.now)
    assert np.mean(counts) == pytest.approx(len(requests) / moment * summary.latency.mean, rel=0.03)


def test_starvation_is_being_passed_after_a_long_wait():
    shorts = [SimulatedRequest(9.0 * i, 1, 10, LengthDistribution.exactly(10)) for i in range(100)]
    requests = [*shorts, SimulatedRequest(1.0, 1, 50, LengthDistribution.exactly(50))]

    def starved(policy):
        request_log = simulate(requests, Settings(policy=policy, slots=1), UNIT_COST)
        return summarize(request_log.records(), request_log.now).starved

    assert (starved("sejf"), starved("fifo")) == (1, 0)


def test_unit_cost_gives_times_that_can_be_worked_out_by_hand(tmp_path):
    rows = [
        {"prompt_tokens": 900, "output_tokens": n, "arrival_s": t}
        for n, t in ((10, 0), (4, 1), (2, 2))
    ]
    flags = (
        "--predictor",
        "oracle",
        "--slots",
        1,
        "--cost",
        "unit",
        "--policies",
        "fifo,sejf,oracle-srpt",
        "--json",
    )
    found = cli("compare", write_rows(tmp_path / "w", rows), *flags).json
    assert found["source"] == "simulated"
    means = {name: summary["latency"]["mean"] * 3 for name, summary in found["policies"].items()}
    assert means == pytest.approx(
        {"fifo": 10 + 13 + 14, "sejf": 10 + 15 + 10, "oracle-srpt": 16 + 6 + 2}
    )
    assert found["policies"]["fifo"]["ttft"]["max"] == 13


def test_boost_beats_sejfs_tail_and_fifos_mean_and_shuffling_takes_the_gain(workload):
    flags = (
        *UNIT_FLAGS,
        "--load",
        0.9,
        "--requests",
        700,
        "--seeds",
        3,
        "--policies",
        "fifo,sejf,boost",
        "--json",
    )
    found = cli("compare", workload, *flags).json
    fifo, sejf, boost = (summary["latency"] for summary in found["policies"].values())
    assert boost["mean"] < 0.65 * fifo["mean"] and boost["max"] < 0.7 * sejf["max"]
    low, high = found["confidence_95"]["boost"]["latency"]["mean"]
    assert low < boost["mean"] < high
    shuffled = cli("compare", workload, *flags, "--shuffle-lengths").json["policies"]
    assert shuffled["sejf"]["latency"]["mean"] > 0.85 * shuffled["fifo"]["latency"]["mean"]


def test_start_ranges_hold_about_four_times_in_five(workload):
    flags = (
        *UNIT_FLAGS,
        "--load",
        0.9,
        "--requests",
        600,
        "--policies",
        "fifo,boost",
        "--score-ranges",
        "--json",
    )
    for summary in cli("compare", workload, *flags).json["policies"].values():
        assert 0.7 < summary["start_range_held"] < 0.92


def test_deadline_meets_more_objectives(workload):
    flags = (
        "--predictor",
        "column",
        "--load",
        0.95,
        "--arrivals",
        "bursty",
        "--slots",
        1,
        "--json",
    )
    met = cli("compare", workload, *flags, "--policies", "fifo,boost,deadline").json[
        "objectives_met"
    ]
    assert met["deadline"] > met["boost"] > met["fifo"]


def test_compare_prints_labelled_tables_and_a_plot(workload):
    out = cli(
        "compare",
        workload,
        "--cost",
        FORMATS / "recording-1.jsonl",
        "--load",
        0.8,
        "--seeds",
        2,
        "--requests",
        60,
    ).out
    for expected in (
        "SIMULATED",
        "timed out",
        "starved",
        "first token",
        "confidence",
        "┤",
        "REAL run",
    ):
        assert expected in out


def test_sweep_counts_every_outcome_and_marks_the_knee(workload):
    flags = (
        "--policies",
        "fifo",
        "--loads",
        "0.1,0.5,0.9,3",
        "--slots",
        4,
        "--max-queue",
        25,
        "--queue-timeout",
        14,
    )
    found = cli("sweep", workload, *flags, "--json").json
    curve = found["policies"]["fifo"]
    assert all(sum(point[name] for name in OUTCOMES) == point["offered"] == 300 for point in curve)
    assert curve[0]["completed"] == 300 and curve[-1]["rejected"] > 0 < curve[-1]["timed_out"]
    assert found["knees"]["fifo"] in (0.5, 0.9)
    assert "< knee" in cli("sweep", workload, *flags).out


def test_scaling_time_keeps_the_shape_of_the_arrivals(workload):
    scenario = Scenario.from_rows(read_workload(workload), "column")
    slow, fast = (
        [r.arrival_s for r in scenario.requests(TrafficSpec(rate_per_s=rate), 0)] for rate in (1, 4)
    )
    assert slow == pytest.approx([4 * t for t in fast]) and len(set(slow)) == 30


@pytest.mark.parametrize(
    ("pattern", "least", "most"), [("poisson", 0.9, 1.1), ("bursty", 7, 11), ("on-off", 10, 35)]
)
def test_arrival_processes_keep_their_rate_and_differ_in_burstiness(pattern, least, most):
    times = draw_arrival_times(pattern, 40_000, 2.0, seed=3)
    assert 40_000 / times[-1] == pytest.approx(2, rel=0.06)
    assert least < squared_coefficient_of_variation(np.diff(times).tolist()) < most
    assert (times == draw_arrival_times(pattern, 40_000, 2.0, seed=3)).all()


def test_a_chats_next_turn_follows_its_answer(tmp_path):
    rows = read_workload(
        write_rows(tmp_path / "w", [{"turns": ["One?", "Two?"], "output_tokens": 30}])
    )
    requests = Scenario.from_rows(rows, "oracle").requests(TrafficSpec(), 0)
    first, second = simulate(requests, Settings(), UNIT_COST).records()
    assert second.arrival.t == pytest.approx(first.end.t + requests[1].think_s)
    assert second.cached_tokens == first.arrival.prompt_tokens + 30


def test_plan_reads_the_models_shape_and_prices_the_policies(workload, gguf):
    flags = (
        "--model",
        gguf,
        "--gpu-memory",
        "2GiB",
        "--predictor",
        "column",
        "--policies",
        "fifo,boost",
        "--requests",
        200,
    )
    priced = (
        "--slots",
        4,
        "--objective",
        "p50 first token under 0.3 s",
        "--rate",
        100,
        "--arrivals",
        "poisson",
        "--gpu-price",
        2,
    )
    found = cli("plan", workload, *flags, *priced, "--json").json
    assert found["kv_bytes_per_token"] == 30 * 3 * 64 * 2 * 2
    beside_weights = (2 * 2**30 * 7 // 8 - found["memory"]["weights_bytes"]) // 23040
    assert 0.9 * beside_weights < found["pool_tokens_that_fit"] < beside_weights
    assert found["memory"]["weights_bytes"] == pytest.approx(gguf.stat().st_size, rel=0.02)
    fifo, boost = found["policies"].values()
    assert boost["rate_per_s"] > fifo["rate_per_s"] > 0
    assert boost["monthly_saving"] == (fifo["gpus"] - boost["gpus"]) * 2 * 730 > 0
    more = found["one_more_gpu"]
    assert more["replicas"] == 2 and more["rate_per_s"] > 1.5 * boost["rate_per_s"]
    out = cli("plan", workload, *flags[:-1], 40, "--kv-type", "q8_0").out
    assert "One more GPU (--replicas 2" in out
    assert "12,240" in out and "Suggested: --slots" in out and "Assumptions" in out


def test_plan_says_when_an_objective_is_out_of_reach_and_what_the_best_is(workload, gguf):
    flags = ("--model", gguf, "--gpu-memory", 2, "--objective", "p95 latency < 1ms")
    flags += ("--predictor", "column", "--policies", "boost", "--requests", 100)
    out = cli("plan", workload, *flags).out
    best_s = cli("plan", workload, *flags, "--json").json["policies"]["boost"]["best_s"]
    assert f"the best is p95 latency {best_s:.3g} s" in out and "Suggested" not in out


def test_the_queue_lab_gives_the_textbook_times():
    assert [QueueLab(rate, 3).expected_s for rate in (2, 2.5, 3, 4)] == pytest.approx(
        [1, 2, None, None]
    )
    lab = QueueLab()
    for _ in range(200):
        lab.step(100)
    assert lab.measured_s == pytest.approx(1, rel=0.1)


@pytest.mark.parametrize(
    ("flags", "named"),
    [
        (("--policies", "lifo"), "Choose from"),
        (("--load", 0), "above 0"),
        (("--load", "nan"), "above 0"),
        (("--predictor", "nothing.npz"), "No such file"),
        (("--cost", "nothing.jsonl"), "No such file"),
        (("--load", 1, "--rate", 1), "one of them"),
    ],
)
def test_bad_flags_are_named(workload, flags, named):
    ran = cli("compare", workload, *flags)
    assert ran.status and named in ran.err and not ran.out
