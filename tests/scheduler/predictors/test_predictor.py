"""The predictor, with real DistilBERT."""

import json
import random
import shutil
import signal
import subprocess

import numpy as np
import pytest
from helpers import (
    COMMAND,
    FORMATS,
    cli,
    events_of,
    stop_server,
    submit,
    task,
    until,
    user,
    write_rows,
)

from scheduler.core import events as ev
from scheduler.predictors.distilbert import DistilBertEncoder
from scheduler.predictors.online.ensemble import OnlinePredictor
from scheduler.predictors.online.saved_state import load_predictor, save_predictor
from scheduler.predictors.prompt_features import PromptSummary
from scheduler.predictors.regression_head import SHIPPED_HEAD, RegressionHead
from scheduler.predictors.repetition_detection import is_looping
from workloads.predictor_eval.accuracy_metrics import kendall_tau
from workloads.traffic import built_in_prompts

TITLE = "### Task: Write a long, detailed and thorough heading for the chat below.\n{}\n### End"


@pytest.fixture(scope="module")
def head():
    return RegressionHead.load(SHIPPED_HEAD)


@pytest.fixture(scope="module")
def read(head):
    encoder = DistilBertEncoder()

    def read(chats, **known):
        questions = [
            PromptSummary.from_messages(user(c) if isinstance(c, str) else c, **known)
            for c in chats
        ]
        return OnlinePredictor(head).featurize(
            questions, encoder.embed([q.text for q in questions])
        )

    return read


@pytest.fixture(scope="module")
def readings(read):
    return read(
        [row.prompt_summary.text for row in built_in_prompts.draw(200, "mixed", random.Random(0))]
    )


def median(learner, reading):
    return learner.predict(reading)[0].quantile(0.5)


def test_the_shipped_head_is_small_and_ranks_prompts_that_it_never_saw(head, read):
    assert SHIPPED_HEAD.stat().st_size < 5_000_000
    sizes = []
    medians = []
    for size, rows in enumerate(built_in_prompts.by_answer_size().values()):
        medians += [
            median(OnlinePredictor(head), r)
            for r in read([row.prompt_summary.text for row in rows[:30]])
        ]
        sizes += [size] * 30
    assert kendall_tau(sizes, medians) > 0.65


def test_it_reads_the_end_of_a_long_prompt_and_the_last_turn_of_a_chat(head, read):
    filler = "The committee met on Tuesday and discussed the budget for the coming year. " * 200
    brief = "Did they meet? Answer yes or no in one word."
    long = "Write a detailed essay of 1500 words on this."
    answer = {"role": "assistant", "content": "Done."}
    chats = [
        filler + brief,
        filler + long,
        [*user(long), answer, *user(brief)],
        [*user(brief), answer, *user(long)],
    ]
    a, b, c, d = (median(OnlinePredictor(head), reading) for reading in read(chats))
    assert 3 * a < b and 3 * c < d


@pytest.mark.parametrize("before", [0, 600])
def test_it_adapts_within_50_answers_to_a_model_three_times_as_wordy(head, readings, before):
    learner = OnlinePredictor(head)
    fresh = OnlinePredictor(head)
    draw = random.Random(1)
    for factor, count in ((1, before), (3, 50)):
        for reading in draw.choices(readings[:100], k=count):
            learner.learn(
                reading,
                round(1 + factor * median(fresh, reading) * draw.lognormvariate(0, 0.5)),
                False,
            )
    assert np.median(
        [median(learner, r) / median(fresh, r) for r in readings[100:]]
    ) == pytest.approx(3, rel=0.2)


def test_it_learns_a_template_without_unlearning_the_rest(head, read, readings):
    learner = OnlinePredictor(head)
    fresh = OnlinePredictor(head)
    draw = random.Random(2)
    titles = read(
        [TITLE.format(row.prompt_summary.text) for row in built_in_prompts.all_prompts()[::7]]
    )
    for title, other in zip(titles[:25], readings, strict=False):
        learner.learn(title, draw.randint(6, 12), False)
        learner.learn(other, round(1 + median(fresh, other) * draw.lognormvariate(0, 0.5)), False)
    assert all(
        median(fresh, title) > 80 and 5 < median(learner, title) < 16 for title in titles[25:]
    )
    assert np.median(
        [median(learner, r) / median(fresh, r) for r in readings[100:]]
    ) == pytest.approx(1, abs=0.35)


def test_cut_off_answers_are_not_taken_for_short_ones_and_intervals_calibrate(head, readings):
    learner = OnlinePredictor(head)
    fresh = OnlinePredictor(head)
    draw = random.Random(3)
    held = []
    for number, reading in enumerate(draw.choices(readings, k=1500)):
        reading = reading._replace(template=number)
        tokens = round(1 + median(fresh, reading) * draw.lognormvariate(0, 1.2))
        low, _, high = learner.predict(reading)[0].interval()
        held.append(low <= tokens <= high)
        cap = draw.choice([10, 100_000])
        learner.learn(reading, min(tokens, cap), tokens > cap)
    assert 0.74 < np.mean(held[300:]) < 0.86
    assert np.median([median(learner, r) / median(fresh, r) for r in readings]) == pytest.approx(
        1, abs=0.25
    )


def test_it_leans_on_a_plainer_expert_that_does_better(head, readings):
    learner = OnlinePredictor(head)
    for reading in readings[:80]:
        learner.learn(reading, 64, False)
    assert (
        learner.best_expert != "distilbert"
        and learner.predict(readings[150])[1] == learner.best_expert
    )


def test_loops_are_told_from_lists():
    draw = random.Random(0)
    prose = [draw.randrange(500) for _ in range(300)]
    assert is_looping(prose + prose[:20] * 3) and is_looping([5] * 48)
    assert not is_looping(prose + prose[:40] * 2) and not is_looping(
        [t for i in range(60) for t in (i, 1, 2, 3)]
    )


def test_state_comes_back_the_same_and_version_1_still_loads(head, readings, tmp_path):
    learner = OnlinePredictor(head)
    for reading in readings[:20]:
        learner.learn(reading, 900, False)
    save_predictor(learner, tmp_path / "state.npz")
    assert median(load_predictor(head, tmp_path / "state.npz"), readings[50]) == median(
        learner, readings[50]
    )
    old = load_predictor(head, FORMATS / "state-1.npz")
    assert old.answers == 20 and median(old, readings[50]) > 1.5 * median(
        OnlinePredictor(head), readings[50]
    )


def test_a_head_of_version_1_still_predicts():
    assert (
        cli(
            "evaluate", FORMATS / "labels-1.jsonl", "--predictor", FORMATS / "head-1.npz", "--json"
        ).json["answers"]
        == 4
    )


def test_serving_predicts_learns_and_sets_damaged_state_aside(servers, gguf, tmp_path):
    options = {"model": str(gguf), "kv_tokens": 256, "state_dir": tmp_path / "state"}
    server = servers(predictor="distilbert", slots=1, **options)
    until(lambda: server.service.ready)
    feed = server.service.bus.subscribe()
    long = submit(server.service, "Write a long essay on zanzibarian tides.", 200)
    until(lambda: any(isinstance(e, ev.Predicted) and e.by == "distilbert" for e in feed.take()))
    server.service.cancel(long.id, "test")
    submit(server.service, "Go on.", 3, {"ignore_eos": True}).wait()
    submit(server.service, "Say no.", 3, {"min_tokens": 2}).wait()
    # `train` reads recordings, and leaves out the answers that are marked so.
    assert [e.forced for e in events_of(server.service, ev.Arrived)] == [False, True, True]
    stop_server(server)
    (path,) = (tmp_path / "state/predictor").iterdir()
    assert load_predictor(RegressionHead.load(SHIPPED_HEAD), path).answers == 1
    assert all(array.dtype.kind in "fi" for name, array in np.load(path).items() if name != "kind")

    damaged = path.with_name(path.name.replace(path.suffixes[-2], ".00000000"))
    damaged.write_bytes(path.read_bytes()[:500])
    server = servers(**options)
    until(lambda: server.service.ready)
    assert any("kept at" in getattr(event, "text", "") for event in server.take_events())
    assert not damaged.exists() and list(path.parent.glob("*.damaged-*"))
    assert "stop" in cli("forget", "--state-dir", tmp_path / "state").err
    stop_server(server)
    assert cli("forget", "--state-dir", tmp_path / "state").status == 0 and not path.exists()


@pytest.mark.parametrize(("words", "waits"), [(200, True), (3000, False)])
def test_a_prediction_that_can_wait_does_so_for_a_short_prompt_only(servers, words, waits):
    service = servers(settings={"token_gap_s": 0.001}).service
    until(lambda: service.ready)
    ask = service.predictor.ask
    all_read = []

    def watched(*asked):
        all_read.append(
            all(record.first_token_s for record in service.bus.request_log.live.values())
        )
        return ask(*asked)

    service.predictor.ask = watched
    endless = {"ignore_eos": True, "stop": ("<never>",)}
    service.submit([task(service, text, None, endless) for text in ("Hi.", "word " * words)])
    until(lambda: len(all_read) == 2)
    assert all_read == [waits, waits]


def test_a_mock_run_teaches_nothing(servers):
    server = servers()
    until(lambda: server.service.ready)
    submit(server.service, "Hello", 5).wait()
    stop_server(server)
    assert not list(server.options.state_dir.glob("predictor/*"))
    assert "real answer" in cli("train", server.recorder.path).err


def test_labelling_resumes_after_a_kill(gguf, tmp_path, monkeypatch):
    # It has no --threads, and two threads mostly wait for each other on a busy machine.
    monkeypatch.setattr("scheduler.backends.llama.loading.model_loader.default_threads", lambda: 1)
    monkeypatch.setenv("OMP_THREAD_LIMIT", "1")
    (tmp_path / "prompts.txt").write_text(
        "".join(f"{row.prompt_summary.text}\n" for row in built_in_prompts.all_prompts()[::34])
    )
    out = tmp_path / "labels.jsonl"
    words = [
        "label",
        tmp_path / "prompts.txt",
        "-o",
        out,
        "--model",
        gguf,
        "--repeats",
        2,
        "--max-tokens",
        16,
        "--slots",
        1,
    ]
    process = subprocess.Popen([*COMMAND, *map(str, words)], stderr=subprocess.DEVNULL)
    until(lambda: out.exists() and "\n" in out.read_text())
    process.send_signal(signal.SIGKILL)
    process.wait()
    before = out.read_text()
    out.write_text(before + '{"labels_format": 1, "mess')
    found = cli(*words, "--json").json
    labels = [json.loads(line) for line in out.read_text().splitlines()]
    assert (
        out.read_text().startswith(before)
        and before.count("\n") < found["labels"] == len(labels) == 12
    )
    assert len({(str(label["messages"]), label["repeat"]) for label in labels}) == 12
    assert (
        all(label["output_tokens"] == 16 for label in labels if label["censored"])
        and found["censored"]
    )
    assert "other sampling settings" in cli(*words, "--temperature", 0.1).err


@pytest.fixture(scope="module")
def contrary(tmp_path_factory):
    """Labels from a model that answers at length exactly where others are brief."""
    sizes = zip(built_in_prompts.by_answer_size().values(), (700, 120, 15), strict=True)
    draw = random.Random(0)
    rows = [
        {"prompt": r.prompt_summary.text, "output_tokens": round(n * draw.lognormvariate(0, 0.2))}
        for own, n in sizes
        for r in own[:30]
    ]
    return write_rows(tmp_path_factory.mktemp("labels") / "contrary.jsonl", rows * 2)


def test_training_learns_what_the_shipped_head_gets_wrong(contrary, tmp_path):
    assert cli("evaluate", contrary, "--json").json["kendall_tau"] < -0.3
    assert cli("train", contrary, "-o", tmp_path / "own.npz", "--json").json["kendall_tau"] > 0.35
    assert (
        cli("evaluate", contrary, "--predictor", tmp_path / "own.npz", "--json").json["kendall_tau"]
        > 0.6
    )
    flags = ("--policies", "sejf", "--slots", 1, "--json")
    means = [
        cli("compare", contrary, *flags, *more).json["policies"]["sejf"]["latency"]["mean"]
        for more in (("--predictor", tmp_path / "own.npz"), ())
    ]
    assert means[0] < 0.7 * means[1]


def test_evaluation_leaks_no_length_and_writes_no_state(contrary, tmp_path):
    assert cli("evaluate", contrary, "--folds", 3, "--json").json["kendall_tau"] > 0.4
    # Each prompt stands twice with one random length: a fold that split the pair would score high.
    draw = random.Random(1)
    noise = [
        {"prompt": row.prompt_summary.text, "output_tokens": draw.randint(5, 900)}
        for row in built_in_prompts.all_prompts()
    ]
    assert (
        abs(
            cli("evaluate", write_rows(tmp_path / "twice", noise * 2), "--folds", 3, "--json").json[
                "kendall_tau"
            ]
        )
        < 0.15
    )
    (tmp_path / "predictor").mkdir()
    state = shutil.copy(
        FORMATS / "state-1.npz",
        tmp_path / f"predictor/m.{RegressionHead.load(SHIPPED_HEAD).identity:08x}.npz",
    )
    before = state.stat().st_mtime_ns
    online = cli(
        "evaluate", write_rows(tmp_path / "once", noise), "--online", "--state-dir", tmp_path
    )
    assert (
        "prompt length" in online.out and "┤" in online.out and state.stat().st_mtime_ns == before
    )
    assert abs(cli("evaluate", tmp_path / "once", "--online", "--json").json["kendall_tau"]) < 0.15
