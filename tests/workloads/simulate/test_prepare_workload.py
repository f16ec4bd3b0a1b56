"""A scenario turns a workload's rows into timed requests to simulate."""

import pytest
from helpers import write_rows
from samples.workload_files import write_predicted_workload

from scheduler.core.cost_model import UNIT_COST
from scheduler.core.settings import Settings
from scheduler.simulation.simulator import simulate
from workloads.readers import read_workload
from workloads.simulate.prepare_workload import Scenario
from workloads.traffic.send_schedule import TrafficSpec


def test_scaling_time_keeps_the_shape_of_the_arrivals(tmp_path):
    workload = write_predicted_workload(tmp_path / "w.jsonl")
    scenario = Scenario.from_rows(read_workload(workload), "column")
    slow, fast = (
        [r.arrival_s for r in scenario.requests(TrafficSpec(rate_per_s=rate), 0)] for rate in (1, 4)
    )
    assert slow == pytest.approx([4 * t for t in fast]) and len(set(slow)) == 30


def test_a_chats_next_turn_follows_its_answer(tmp_path):
    rows = read_workload(
        write_rows(tmp_path / "w", [{"turns": ["One?", "Two?"], "output_tokens": 30}])
    )
    requests = Scenario.from_rows(rows, "oracle").requests(TrafficSpec(), 0)
    first, second = simulate(requests, Settings(), UNIT_COST).records()
    assert second.arrival.t == pytest.approx(first.end.t + requests[1].think_s)
    assert second.cached_tokens == first.arrival.prompt_tokens + 30
