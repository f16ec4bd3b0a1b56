"""`compare` and `sweep` simulate policies on a workload, and print what they found."""

import pytest
from helpers import FORMATS, cli, write_rows
from samples.workload_files import write_predicted_workload

OUTCOMES = ("completed", "rejected", "cancelled", "timed_out", "failed", "unfinished")
UNIT_FLAGS = ("--predictor", "column", "--slots", 1, "--cost", "unit")


@pytest.fixture
def workload(tmp_path):
    return write_predicted_workload(tmp_path / "w.jsonl")


def test_unit_cost_gives_times_that_can_be_worked_out_by_hand(tmp_path):
    rows = [
        {"prompt_tokens": 900, "output_tokens": tokens, "arrival_s": t}
        for tokens, t in ((10, 0), (4, 1), (2, 2))
    ]
    flags = ("--predictor", "oracle", "--slots", 1, "--cost", "unit", "--json")
    path = write_rows(tmp_path / "w", rows)
    found = cli("compare", path, *flags, "--policies", "fifo,sejf,oracle-srpt").json
    assert found["source"] == "simulated"
    totals = {name: summary["latency"]["mean"] * 3 for name, summary in found["policies"].items()}
    assert totals == pytest.approx(
        {"fifo": 10 + 13 + 14, "sejf": 10 + 15 + 10, "oracle-srpt": 16 + 6 + 2}
    )
    assert found["policies"]["fifo"]["ttft"]["max"] == 13


@pytest.mark.slow
def test_boost_beats_sejfs_tail_and_fifos_mean_and_shuffling_takes_the_gain(workload):
    compare = ("compare", workload, *UNIT_FLAGS, "--load", 0.9, "--requests", 700, "--seeds", 3)
    found = cli(*compare, "--policies", "fifo,sejf,boost", "--json").json
    fifo, sejf, boost = (summary["latency"] for summary in found["policies"].values())
    assert boost["mean"] < 0.65 * fifo["mean"] and boost["max"] < 0.7 * sejf["max"]
    low, high = found["confidence_95"]["boost"]["latency"]["mean"]
    assert low < boost["mean"] < high
    shuffled = cli(*compare, "--policies", "fifo,sejf", "--shuffle-lengths", "--json").json
    fifo, sejf = (summary["latency"] for summary in shuffled["policies"].values())
    assert sejf["mean"] > 0.85 * fifo["mean"]


@pytest.mark.slow
def test_estimated_starts_hold_about_four_times_in_five(workload):
    flags = (*UNIT_FLAGS, "--load", 0.9, "--requests", 600, "--policies", "fifo,boost")
    found = cli("compare", workload, *flags, "--score-ranges", "--json").json
    for summary in found["policies"].values():
        assert 0.7 < summary["start_range_held"] < 0.92


@pytest.mark.slow
def test_deadline_meets_more_objectives(workload):
    flags = ("--predictor", "column", "--load", 0.95, "--arrivals", "bursty", "--slots", 1)
    found = cli("compare", workload, *flags, "--policies", "fifo,boost,deadline", "--json").json
    met = found["objectives_met"]
    assert met["deadline"] > met["boost"] > met["fifo"]


def test_compare_prints_labelled_tables_and_a_plot(workload):
    flags = ("--cost", FORMATS / "recording-1.jsonl", "--load", 0.8, "--seeds", 2, "--requests", 30)
    out = cli("compare", workload, *flags).out
    for text in ("SIMULATED", "timed out", "starved", "first token", "confidence", "┤", "REAL run"):
        assert text in out


@pytest.mark.slow
def test_sweep_counts_every_outcome_and_marks_the_knee(workload):
    flags = ("--policies", "fifo", "--loads", "0.1,0.5,0.9,3", "--slots", 4)
    flags += ("--max-queue", 25, "--queue-timeout", 14)
    found = cli("sweep", workload, *flags, "--json").json
    curve = found["policies"]["fifo"]
    assert all(sum(point[name] for name in OUTCOMES) == point["offered"] == 300 for point in curve)
    assert curve[0]["completed"] == 300 and curve[-1]["rejected"] > 0 < curve[-1]["timed_out"]
    assert found["knees"]["fifo"] in (0.5, 0.9)
    assert "< knee" in cli("sweep", workload, *flags).out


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
