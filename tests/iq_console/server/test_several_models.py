"""Several models behind one queue: names, swaps, failures, and edits of the config."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from helpers import CHAT, LONG, SHORT, cli, client_of, events_of, http, live, stop_server, until
from tiny_models.scripted_qwen import anthropic_of, ollama_of

from benchmarks.synthetic_models import architectures
from iq_console.server import operator_command_types as cmd
from scheduler.core import events as ev

pytestmark = pytest.mark.usefixtures("no_predictor")


@pytest.fixture
def files(tmp_path):
    designs = {
        "a": architectures.full_attention(),
        "b": architectures.hybrid(),
        "c": architectures.sliding_window(),
    }
    return {
        n: architectures.write_random_model(tmp_path / f"{n}.gguf", d) for n, d in designs.items()
    }


def mock_models(*names, more=""):
    """Return a config that lists mock models. `more` is added to the last one's entry."""
    return "".join(f'[models.{name}]\nsource = "mock"\n' for name in names) + more


def ask(server, model, body=SHORT):
    return http(server, "POST", CHAT, json=body | {"model": model})


def states(server):
    return {instance.model: instance.state for instance in server.service.model_instances()}


def test_models_are_listed_in_every_dialect_and_only_those_can_be_named(start_with_models):
    server = start_with_models(mock_models("chat", "small", more='aliases = ["gpt-4o-mini"]'))
    listed = ["chat", "small"]
    tagged = ["chat:latest", "small:latest"]
    assert [model.id for model in client_of(server).models.list()] == listed
    assert [model.id for model in anthropic_of(server).models.list()] == listed
    assert [model.model for model in ollama_of(server).list().models] == [
        *tagged,
        "gpt-4o-mini:latest",
    ]
    assert [model.model for model in ollama_of(server).ps().models] == ["chat:latest"]
    for name, meant in (("", "chat"), ("small:latest", "small"), ("GPT-4o-mini", "small")):
        assert ask(server, name).json()["model"] == meant
    assert [model.model for model in ollama_of(server).ps().models] == tagged
    for name in ("gpt-5", "HuggingFaceTB/SmolLM2-360M-Instruct", "../a.gguf"):
        reply = ask(server, name)
        assert reply.status_code == 404 and "Choose among: chat, small" in reply.text


def test_a_short_request_passes_long_answers_on_another_model(start_with_models):
    server = start_with_models(mock_models("chat", "small"), slots=1)
    with ThreadPoolExecutor(2) as pool:
        longs = [pool.submit(ask, server, "chat", LONG) for _ in range(2)]
        until(lambda: len(live(server)) == 2)
        assert ask(server, "small").is_success and not any(long.done() for long in longs)
        server.send(cmd.CancelTenant("local"))
    assert not [pause for pause in events_of(server.service, ev.Paused) if pause.reason == "swap"]


def test_the_config_adds_and_removes_models_while_serving(start_with_models):
    server = start_with_models(mock_models("chat", "old"))
    path = server.options.config_file
    statuses = server.service.bus.request_log.statuses
    with ThreadPoolExecutor(1) as pool:
        started = pool.submit(ask, server, "old", LONG | {"max_tokens": 200})
        until(lambda: any(record.first_token_s for record in live(server)))
        path.write_text(mock_models("chat", "new", more="keep_alive_s = 0.1"))
        until(lambda: ask(server, "new").is_success)
        assert ask(server, "old").status_code == 404
        assert started.result().json()["usage"]["completion_tokens"] == 200
    until(lambda: states(server) == {"chat": "loaded", "new": "unloaded"})
    mistakes = {"": "is empty", "version = 1": "lists no model", "[models.x]": "has no `source`"}
    for text, cause in mistakes.items():
        path.write_text(text)
        server.send(cmd.ReloadConfig())
        until(lambda cause=cause: cause in statuses["config"].text)
        assert ask(server, "new").is_success


def test_a_pinned_model_stays_and_the_operator_can_load_unload_and_unpin(start_with_models):
    server = start_with_models(
        mock_models("a", "b", "c", more="pinned = true"), settings={"max_loaded": 2}
    )
    until(lambda: states(server)["c"] == "loaded")
    assert ask(server, "b").is_success
    assert states(server) == {"a": "unloaded", "b": "loaded", "c": "loaded"}
    server.send(cmd.LoadModel("a"))
    until(lambda: states(server) == {"a": "loaded", "b": "unloaded", "c": "loaded"})
    server.send(cmd.PinModel("a", True))
    until(lambda: server.service.catalog.find("a").settings.pinned)
    assert ask(server, "b").status_code == 500
    server.send(cmd.LoadModel("c", loaded=False))
    until(lambda: states(server)["c"] == "unloaded")
    assert ask(server, "b").is_success


def test_a_pin_ends_no_answer_that_has_started(start_with_models):
    server = start_with_models(mock_models("a", "b"), settings={"max_loaded": 1})
    with ThreadPoolExecutor(1) as pool:
        started = pool.submit(ask, server, "b", LONG | {"max_tokens": 200})
        until(lambda: any(record.first_token_s for record in live(server)))
        server.send(cmd.PinModel("a", True))
        assert started.result().json()["usage"]["completion_tokens"] == 200
    until(lambda: states(server)["a"] == "loaded")
    assert "b cannot be loaded" in ask(server, "b").text


@pytest.mark.model
def test_a_model_that_is_not_ready_keeps_its_requests_from_the_others(start_with_models, files):
    def listed(source):
        return f'[models.a]\nsource = "{source}"\naliases = ["*"]\n[models.b]\nsource = "b.gguf"'

    server = start_with_models('[models.b]\nsource = "b.gguf"', threads=1, kv_tokens=512)
    path = server.options.config_file
    request_log = server.service.bus.request_log
    path.write_text(listed("typo.gguf"))
    until(lambda: server.service.catalog.unavailable)
    assert [ask(server, n).status_code for n in ("a", "gpt-5", "b")] == [500, 500, 200]
    path.write_text(listed("a.gguf"))
    assert until(lambda: ask(server, "gpt-5").json().get("model")) == "a"
    assert [event.state for event in request_log.models.values()] == ["loaded"] * 2
    path.write_text(mock_models("a"))
    until(lambda: "takes a restart" in request_log.statuses["config"].text)


def logprobs(server, model, tokens):
    body = {"messages": SHORT["messages"], "max_tokens": tokens, "logit_bias": {"100": 100}}
    reply = ask(server, model, body | {"logprobs": True}).json()
    assert reply["model"] == model
    return np.array([entry["logprob"] for entry in reply["choices"][0]["logprobs"]["content"]])


@pytest.mark.model
def test_models_that_are_swapped_answer_as_they_do_when_loaded_together(servers, files):
    models = tuple(f"{name}={path}" for name, path in files.items())
    together, swapping = (
        servers(models=models, threads=1, kv_tokens=2048, settings={"max_loaded": most})
        for most in (None, 1)
    )
    alone = {name: logprobs(together, name, 400) for name in files}
    assert np.abs(alone["a"] - alone["b"]).max() > 0.1
    wanted = [(name, tokens) for tokens in (400, 5, 100, 20) for name in files] * 2
    with ThreadPoolExecutor(len(wanted)) as pool:
        answers = pool.map(lambda pair: logprobs(swapping, *pair), wanted)
        for (name, tokens), found in zip(wanted, answers, strict=True):
            assert found == pytest.approx(alone[name][:tokens], abs=0.01)
    in_memory = set()
    for event in events_of(swapping.service, ev.ModelStateChanged):
        if event.state in ("loading", "loaded"):
            in_memory.add(event.model)
        else:
            in_memory.discard(event.model)
        assert len(in_memory) <= 1
    stop_server(together)
    report = cli("report", together.recorder.path, "--json").json
    assert report["model_loads"] == 3 and list(report["models"]) == list(files)
    simulated = cli(
        "compare", together.recorder.path, "--cost", together.recorder.path, "--max-loaded", 1
    )
    assert "3 models, at most 1 loaded" in simulated.out


@pytest.mark.model
@pytest.mark.parametrize("damage", ["missing", "cut short", "cut short later"])
def test_a_model_that_fails_to_load_fails_only_its_own_requests(servers, files, damage):
    whole = files["b"].read_bytes()
    if damage == "missing":
        files["b"].unlink()
    elif damage == "cut short":
        files["b"].write_bytes(whole[: len(whole) // 2])
    models = (f"a={files['a']}", f"b={files['b']}")
    server = servers(models=models, threads=1, kv_tokens=512, settings={"max_loaded": 1})
    if damage == "cut short later":
        files["b"].write_bytes(whole[: len(whole) // 2])
    for _ in range(2):
        failure = ask(server, "b")
        assert failure.status_code == 500 and "cannot be loaded" in failure.text
        assert str(files["b"]) not in failure.text and ask(server, "a").is_success
    files["b"].write_bytes(whole)
    assert ask(server, "b").is_success


@pytest.mark.model
def test_doctor_says_whether_the_models_fit_together(files):
    flags = [word for name in "ab" for word in ("--model", f"{name}={files[name]}")]
    for more, verdict in (([], "fit together"), (["--max-loaded", 1], "take turns")):
        checks = cli("doctor", *flags, *more, "--port", 0, "--json").json["checks"]
        assert verdict in checks["models"]["text"]
