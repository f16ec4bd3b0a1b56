"""Simulating runs that were stopped early, or that were one short burst."""

import random

import pytest
from helpers import cli, write_rows
from tqdm import tqdm

from scheduler.core import events as ev
from scheduler.core.cost_model import GPU_PRIOR
from scheduler.core.settings import Settings
from scheduler.telemetry.event_bus import EventBus
from scheduler.telemetry.recordings.recorder import Recorder, Retention
from workloads.readers import read_workload
from workloads.simulate.scenario import Scenario

POLICIES = ("--policies", "fifo,sejf,oracle-srpt", "--slots", 1, "--cost", "unit")


def record_burst(path, ending, max_tokens=4000):
    """Thirty requests come at once. Ten complete, and the others end so, or never."""
    about = {"source": "mock", "model": ev.ModelInfo("mock"), "settings": Settings()}
    bus = EventBus(ev.RunStarted(t=0, run="r", format=1, started_at=1e9, cost=GPU_PRIOR, **about))
    recorder = Recorder(bus, path, path.parent, False, Retention())
    draw = random.Random(0)
    sizes = {"prompt_tokens": 20, "max_tokens": max_tokens}
    bus.publish(ev.Arrived(t=id / 1000, id=id, conversation=id, **sizes) for id in range(30))
    for id in range(10):
        done = {"outcome": "completed", "reason": "stop", "output_tokens": draw.randint(2, 40)}
        bus.publish([ev.Started(t=20 * id + 1, id=id), ev.Ended(t=20 * id + 20, id=id, **done)])
    progress = ev.Progress(t=400, rows=(ev.ProgressRow(10, 20, 30),))
    bus.publish([ev.Started(t=200, id=10), progress])
    for id in range(10, 30) if ending else ():
        bus.publish([ev.Ended(t=400, id=id, output_tokens=30 if id == 10 else 0, **ending)])
    recorder.close()
    return path


def ended(outcome, reason):
    return {"outcome": outcome, "reason": reason}


@pytest.mark.parametrize(
    "ending", [ended("cancelled", "shutdown"), ended("failed", "worker"), None]
)
def test_what_a_stop_or_a_kill_cut_off_is_served_to_its_end_by_each_policy(tmp_path, ending):
    path = record_burst(tmp_path / "r.jsonl", ending)
    ran = cli("compare", path, *POLICIES, "--json")
    assert [summary["completed"] for summary in ran.json["policies"].values()] == [30] * 3
    assert "20 of 30 requests in flight" in ran.err
    curves = cli("sweep", path, *POLICIES, "--loads", "0.5,2", "--json").json["policies"]
    assert {summary["completed"] for curve in curves.values() for summary in curve} == {30}
    assert Scenario.from_rows(read_workload(path)).rows[10].output_tokens > 30


def test_a_request_whose_client_left_counts_under_no_policy(tmp_path):
    path = record_burst(tmp_path / "r.jsonl", ended("cancelled", "client"), max_tokens=40)
    for summary in cli("compare", path, *POLICIES, "--json").json["policies"].values():
        assert (summary["completed"], summary["cancelled"]) == (10, 20)


def test_under_a_timeout_the_ratios_are_of_the_requests_that_all_completed(tmp_path):
    path = write_rows(tmp_path / "w.jsonl", [{"output_tokens": n} for n in (5, 50, 5, 5)])
    flags = (*POLICIES, "--predictor", "oracle", "--queue-timeout", 20)
    found = cli("compare", path, *flags, "--json").json
    assert [summary["completed"] for summary in found["policies"].values()] == [2, 4, 4]
    assert found["common_requests"] == 2
    assert [found["common_latency"][name]["mean"] for name in ("fifo", "sejf")] == [30, 35]
    assert "over the 2 requests that all" in cli("compare", path, *flags).out


def test_no_ceiling_cuts_an_answer_unless_it_is_asked_for(tmp_path):
    path = write_rows(tmp_path / "w.jsonl", [{"output_tokens": 30_000}])
    for flags, tokens in (((), 30_000), (("--max-tokens", 4096), 4096)):
        found = cli("compare", path, *POLICIES, *flags, "--json").json
        assert found["policies"]["fifo"]["service"]["max"] == tokens


def test_plan_makes_no_steady_rate_of_a_burst_and_counts_up_to_its_total(
    tmp_path, gguf, monkeypatch
):
    path = record_burst(tmp_path / "r.jsonl", ended("rejected", "rate_limit"))
    flags = ("--model", gguf, "--gpu-memory", 2, "--policies", "fifo,boost", "--requests", 60)
    monkeypatch.setattr("tqdm.tqdm", lambda **how: tqdm(**how | {"delay": 0, "mininterval": 0}))
    ran = cli("plan", path, *flags, "--json")
    found = ran.json
    assumed = " ".join(ran.json["assumptions"])
    assert found["demand_per_s"] is None and "no steady rate" in assumed and "poisson" in assumed
    assert all(one["rate_per_s"] > 0 and one["gpus"] is None for one in found["policies"].values())
    assert "1 of 30 runs" in ran.err and "30 of 30 runs" in ran.err and "fifo carries" in ran.err
    assert "needs a --rate" in cli("plan", path, *flags, "--gpu-price", 1).err
