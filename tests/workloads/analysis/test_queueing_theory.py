"""The simulator and the toy queue agree with the formulas of queueing theory."""

import numpy as np
import pytest
from samples.workload_files import write_predicted_workload

from scheduler.core.cost_model import UNIT_COST
from scheduler.core.length_distribution import PRIOR_LENGTHS, LengthDistribution
from scheduler.core.settings import Settings
from scheduler.simulation.simulator import SimulatedRequest, Simulation, simulate
from scheduler.telemetry.stats.request_summary import summarize
from workloads.analysis.queueing_theory import (
    QueueingDemo,
    mg1_wait_s,
)
from workloads.readers import read_workload
from workloads.simulate.prepare_workload import Scenario
from workloads.traffic.send_schedule import TrafficSpec


@pytest.fixture
def workload(tmp_path):
    return write_predicted_workload(tmp_path / "w.jsonl")


def shuffled_quantiles(count, generator):
    """Return evenly spread values in (0, 1) in a random order, which vary less than random ones."""
    return (generator.permutation(count) + 0.5) / count


def lindley_mean_wait(gaps, services):
    """Return the exact mean wait of a FIFO queue with one server, by Lindley's recursion."""
    waits = [0.0]
    for gap, service_before in zip(gaps[1:], services, strict=False):
        waits.append(max(0.0, waits[-1] + service_before - gap))
    return np.mean(waits)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("size_at_quantile", "variation"),
    [
        (lambda quantile: 1 + int(-500 * np.log(quantile)), 1),
        (lambda quantile: 500, 0),
        (lambda quantile: 100 if quantile < 0.9 else 4100, 5.76),
    ],
    ids=["M/M/1", "M/D/1", "bimodal"],
)
def test_fifo_waits_as_pollaczek_khinchine_says(size_at_quantile, variation):
    generator = np.random.default_rng(1)
    rate = 0.5 / 500
    gaps = -np.log(shuffled_quantiles(5000, generator)) / rate
    sizes = [size_at_quantile(quantile) for quantile in shuffled_quantiles(5000, generator)]
    requests = [
        SimulatedRequest(t, 1, size, PRIOR_LENGTHS)
        for t, size in zip(np.cumsum(gaps).tolist(), sizes, strict=True)
    ]
    request_log = simulate(requests, Settings(policy="fifo", slots=1, kv_tokens=1 << 20), UNIT_COST)
    summary = summarize(request_log.records(), request_log.now)
    assert summary.wait.mean == pytest.approx(500 * (1 + variation) / 2, rel=0.12)
    assert summary.wait.mean == pytest.approx(lindley_mean_wait(gaps, sizes))
    assert summary.starved == 0
    services = [record.service_s for record in request_log.records()]
    measured_variation = np.var(services) / np.mean(services) ** 2
    predicted = mg1_wait_s(rate, np.mean(services), measured_variation)
    assert predicted == pytest.approx(summary.wait.mean, rel=0.1)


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


def test_the_queue_lab_gives_the_textbook_times():
    assert [QueueingDemo(rate, 3).expected_s for rate in (2, 2.5, 3, 4)] == pytest.approx(
        [1, 2, None, None]
    )
    lab = QueueingDemo()
    for _ in range(200):
        lab.step(100)
    assert lab.measured_s == pytest.approx(1, rel=0.1)
