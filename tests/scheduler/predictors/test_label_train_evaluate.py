"""Making labels, training a head on them and scoring it: `label`, `train` and `evaluate`."""

import json
import random
import shutil
import signal
import subprocess

import pytest
from helpers import COMMAND, FORMATS, cli, until, write_rows

from scheduler.predictors.regression_head import SHIPPED_HEAD, RegressionHead
from workloads.traffic import built_in_prompts


@pytest.fixture(scope="module")
def contrary_labels(tmp_path_factory):
    """Labels from a model that answers at length exactly where other models are brief."""
    rng = random.Random(0)
    labels = []
    for rows, typical in zip(
        built_in_prompts.by_answer_size().values(), (700, 120, 15), strict=True
    ):
        for row in rows[:30]:
            tokens = round(typical * rng.lognormvariate(0, 0.2))
            labels.append({"prompt": row.prompt_summary.text, "output_tokens": tokens})
    return write_rows(tmp_path_factory.mktemp("labels") / "contrary.jsonl", labels * 2)


def tau_of(*command):
    """Run a command that scores a predictor, and return its Kendall's tau."""
    return cli(*command, "--json").json["kendall_tau"]


@pytest.mark.model
def test_a_head_of_version_1_still_predicts():
    labels = FORMATS / "labels-1.jsonl"
    scores = cli("evaluate", labels, "--predictor", FORMATS / "head-1.npz", "--json").json
    assert scores["answers"] == 4


def test_labelling_resumes_after_a_kill(gguf, tmp_path, monkeypatch):
    # `label` has no --threads, and two threads mostly wait for each other on a busy machine.
    monkeypatch.setattr("scheduler.backends.llama.loading.model_loader.default_threads", lambda: 1)
    monkeypatch.setenv("OMP_THREAD_LIMIT", "1")
    prompts = tmp_path / "prompts.txt"
    rows = built_in_prompts.all_prompts()[::34]
    prompts.write_text("".join(f"{row.prompt_summary.text}\n" for row in rows))
    out = tmp_path / "labels.jsonl"
    flags = ["--repeats", 2, "--max-tokens", 16, "--slots", 1]
    command = ["label", prompts, "-o", out, "--model", gguf, *flags]
    process = subprocess.Popen([*COMMAND, *map(str, command)], stderr=subprocess.DEVNULL)
    until(lambda: out.exists() and "\n" in out.read_text())
    process.send_signal(signal.SIGKILL)
    process.wait()
    before_kill = out.read_text()
    out.write_text(before_kill + '{"labels_format": 1, "mess')

    summary = cli(*command, "--json").json
    labels = [json.loads(line) for line in out.read_text().splitlines()]
    assert out.read_text().startswith(before_kill)
    assert before_kill.count("\n") < summary["labels"] == len(labels) == 12
    assert len({(str(label["messages"]), label["repeat"]) for label in labels}) == 12
    assert all(label["output_tokens"] == 16 for label in labels if label["censored"])
    assert summary["censored"]
    assert "other sampling settings" in cli(*command, "--temperature", 0.1).err


@pytest.mark.model
@pytest.mark.usefixtures("shared_encoder")
def test_training_learns_what_the_shipped_head_gets_wrong(contrary_labels, tmp_path):
    own_head = tmp_path / "own.npz"
    assert tau_of("evaluate", contrary_labels) < -0.3
    assert tau_of("train", contrary_labels, "-o", own_head) > 0.35
    assert tau_of("evaluate", contrary_labels, "--predictor", own_head) > 0.6

    def mean_latency_s(*flags):
        found = cli(
            "compare", contrary_labels, "--policies", "sejf", "--slots", 1, "--json", *flags
        )
        return found.json["policies"]["sejf"]["latency"]["mean"]

    assert mean_latency_s("--predictor", own_head) < 0.7 * mean_latency_s()


@pytest.mark.model
@pytest.mark.usefixtures("shared_encoder")
def test_evaluation_leaks_no_length_and_writes_no_state(contrary_labels, tmp_path):
    assert tau_of("evaluate", contrary_labels, "--folds", 3) > 0.4
    rng = random.Random(1)
    noise = [
        {"prompt": row.prompt_summary.text, "output_tokens": rng.randint(5, 900)}
        for row in built_in_prompts.all_prompts()
    ]
    # Each prompt appears twice with one random length: a fold that split the pair would score high.
    twice = write_rows(tmp_path / "twice", noise * 2)
    assert abs(tau_of("evaluate", twice, "--folds", 3)) < 0.15

    (tmp_path / "predictor").mkdir()
    state = tmp_path / f"predictor/m.{RegressionHead.load(SHIPPED_HEAD).identity:08x}.npz"
    shutil.copy(FORMATS / "state-1.npz", state)
    modified_ns = state.stat().st_mtime_ns
    once = write_rows(tmp_path / "once", noise)
    report = cli("evaluate", once, "--online", "--state-dir", tmp_path).out
    assert "prompt length" in report
    assert "┤" in report
    assert state.stat().st_mtime_ns == modified_ns
    assert abs(tau_of("evaluate", once, "--online")) < 0.15
