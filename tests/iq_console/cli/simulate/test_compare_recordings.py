"""`compare` replays recordings that were stopped early, or that hold cancels and rejections."""

import json

import pytest
from helpers import FORMATS, cli, write_rows
from samples.workload_files import record_burst

from workloads.readers import read_workload
from workloads.simulate.prepare_workload import Scenario

POLICIES = ("--policies", "fifo,sejf,oracle-srpt", "--slots", 1, "--cost", "unit")


@pytest.mark.parametrize("ending", [("cancelled", "shutdown"), ("failed", "worker"), (None, None)])
def test_what_a_stop_or_a_kill_cut_off_is_served_to_its_end_by_each_policy(tmp_path, ending):
    path = record_burst(tmp_path / "r.jsonl", *ending)
    ran = cli("compare", path, *POLICIES, "--json")
    assert [summary["completed"] for summary in ran.json["policies"].values()] == [30] * 3
    assert "20 of 30 requests in flight" in ran.err
    curves = cli("sweep", path, *POLICIES, "--loads", "0.5,2", "--json").json["policies"]
    assert {summary["completed"] for curve in curves.values() for summary in curve} == {30}
    assert Scenario.from_rows(read_workload(path)).rows[10].output_tokens > 30


def test_a_request_whose_client_left_counts_under_no_policy(tmp_path):
    path = record_burst(tmp_path / "r.jsonl", "cancelled", "client", max_tokens=40)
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


def test_compare_replays_a_recordings_cancels_and_rejections(tmp_path):
    lines = [json.loads(line) for line in (FORMATS / "recording-1.jsonl").read_text().splitlines()]
    first, second, *_ = (line for line in lines if line["type"] == "ended")
    first |= {"outcome": "cancelled", "reason": "client"}
    second |= {"outcome": "rejected", "reason": "rate_limit"}
    for line in lines:
        if line["type"] == "arrived":
            line["max_tokens"] = 4000
    path = write_rows(tmp_path / "r.jsonl", lines)
    for summary in (
        cli("compare", path, "--predictor", "column", "--json").json["policies"].values()
    ):
        assert (summary["completed"], summary["cancelled"], summary["rejected"]) == (2, 1, 1)


def test_a_recording_of_upstreams_is_simulated_with_their_limit_unless_told_otherwise():
    recorded = (FORMATS / "recording-1-upstreams.jsonl", "--policies", "fifo")
    assert "2 of them on an upstream, up to 2 slots" in cli("compare", *recorded).out
    assert "on an upstream, 7 slots" in cli("compare", *recorded, "--slots", 7).out
    assert "upstream" not in cli("compare", *recorded, "--no-as-upstream").out


def test_an_upstream_is_simulated_without_preemption(tmp_path):
    rows = [{"output_tokens": 50, "arrival_s": 0}, {"output_tokens": 5, "arrival_s": 2}]
    flags = (write_rows(tmp_path / "w.jsonl", rows), *POLICIES, "--json")
    worst_waits_s = [
        cli("compare", *flags, *more).json["policies"]["oracle-srpt"]["wait"]["max"]
        for more in ((), ("--as-upstream",))
    ]
    assert worst_waits_s == [5, 48]
