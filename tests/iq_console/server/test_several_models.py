"""Several models behind one queue: names, swaps, failures, and edits of the config."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from helpers import CHAT, LONG, SHORT, cli, client_of, events_of, http, live, stop_server, until
from scripted import anthropic_of, ollama_of

from benchmarks.synthetic_models import architectures
from iq_console.config.config_file import Config, load_config, parse_config
from iq_console.server import commands as cmd
from iq_console.server.model_specs import build_model_specs
from scheduler.backends.interface import EngineOptions
from scheduler.core import events as ev
from scheduler.errors import InferQueueError


@pytest.fixture
def configured(servers, tmp_path):
    def start(text, **options):
        (path := tmp_path / "config.toml").write_text(text)
        return servers(model=None, config=load_config(path), config_file=path, **options)

    return start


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


def mocks(*names, more=""):
    return "".join(f'[models.{name}]\nsource = "mock"\n' for name in names) + more


def ask(server, model, body=SHORT):
    return http(server, "POST", CHAT, json=body | {"model": model})


def states(server):
    return {instance.model: instance.state for instance in server.service.model_instances()}


def test_a_flag_beats_the_file_and_a_path_starts_at_the_config(tmp_path):
    text = '[models.a]\nsource = "a.gguf"\nslots = 2\n[models.b]\nsource = "b.gguf"\nslots = 3\n'
    config = parse_config(text + 'mmproj = "p.gguf"\nkv_tokens = 99', file := tmp_path / "c.toml")

    def listed(given, flags=()):
        wishes = build_model_specs(given, EngineOptions(slots=7), config, file, flags)
        return [(wish.engine.name, wish.engine.model, wish.engine.slots) for wish in wishes]

    a = ("a", str(tmp_path / "a.gguf"), 2)
    b = ("b", str(tmp_path / "b.gguf"), 3)
    assert listed([]) == [a, b] and listed(["b"]) == [b, a]
    assert listed(["b=x/y:Q4"], ["slots"]) == [("b", "x/y:Q4", 7), (*a[:2], 7)]
    (odd := tmp_path / "n=1.gguf").touch()
    assert listed([str(odd)]) == [("", str(odd), 7), a, b]
    for given, cause in ((["a=mock", "A=mock"], "Two models"), (["mock", "x.gguf"], "beside")):
        with pytest.raises(InferQueueError, match=cause):
            build_model_specs(given, EngineOptions(), Config(), None, ())


def test_models_are_listed_in_every_dialect_and_only_those_can_be_named(configured):
    server = configured(mocks("chat", "small", more='aliases = ["gpt-4o-mini"]'))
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


def test_a_short_request_passes_long_answers_on_another_model(configured):
    server = configured(mocks("chat", "small"), slots=1)
    with ThreadPoolExecutor(2) as pool:
        longs = [pool.submit(ask, server, "chat", LONG) for _ in range(2)]
        until(lambda: len(live(server)) == 2)
        assert ask(server, "small").is_success and not any(one.done() for one in longs)
        server.send(cmd.CancelTenant("local"))
    assert not [pause for pause in events_of(server.service, ev.Paused) if pause.reason == "swap"]


def test_the_config_adds_and_removes_models_while_serving(configured):
    server = configured(mocks("chat", "old"))
    path = server.options.config_file
    statuses = server.service.bus.request_log.statuses
    with ThreadPoolExecutor(1) as pool:
        begun = pool.submit(ask, server, "old", LONG | {"max_tokens": 200})
        until(lambda: any(record.first_token_s for record in live(server)))
        path.write_text(mocks("chat", "new", more="keep_alive_s = 0.1"))
        until(lambda: ask(server, "new").is_success)
        assert ask(server, "old").status_code == 404
        assert begun.result().json()["usage"]["completion_tokens"] == 200
    until(lambda: states(server) == {"chat": "loaded", "new": "unloaded"})
    slips = {"": "is empty", "version = 1": "lists no model", "[models.x]": "has no `source`"}
    for text, cause in slips.items():
        path.write_text(text)
        server.send(cmd.ReloadConfig())
        until(lambda cause=cause: cause in statuses["config"].text)
        assert ask(server, "new").is_success


def test_a_pinned_model_stays_and_the_operator_can_load_unload_and_unpin(configured):
    server = configured(mocks("a", "b", "c", more="pinned = true"), settings={"max_loaded": 2})
    until(lambda: states(server)["c"] == "loaded")
    assert ask(server, "b").is_success
    assert states(server) == {"a": "unloaded", "b": "loaded", "c": "loaded"}
    server.send(cmd.LoadModel("a"))
    until(lambda: states(server) == {"a": "loaded", "b": "unloaded", "c": "loaded"})
    server.send(cmd.PinModel("a", True))
    until(lambda: server.service.catalog.find("a").terms.pinned)
    assert ask(server, "b").status_code == 500
    server.send(cmd.LoadModel("c", loaded=False))
    until(lambda: states(server)["c"] == "unloaded")
    assert ask(server, "b").is_success


def test_a_pin_ends_no_answer_that_has_begun(configured):
    server = configured(mocks("a", "b"), settings={"max_loaded": 1})
    with ThreadPoolExecutor(1) as pool:
        begun = pool.submit(ask, server, "b", LONG | {"max_tokens": 200})
        until(lambda: any(record.first_token_s for record in live(server)))
        server.send(cmd.PinModel("a", True))
        assert begun.result().json()["usage"]["completion_tokens"] == 200
    until(lambda: states(server)["a"] == "loaded")
    assert "b cannot be loaded" in ask(server, "b").text


@pytest.mark.model
def test_a_model_that_is_not_ready_keeps_its_requests_from_the_others(configured, files):
    def listed(source):
        return f'[models.a]\nsource = "{source}"\naliases = ["*"]\n[models.b]\nsource = "b.gguf"'

    server = configured('[models.b]\nsource = "b.gguf"', threads=1, kv_tokens=512)
    path = server.options.config_file
    request_log = server.service.bus.request_log
    path.write_text(listed("typo.gguf"))
    until(lambda: server.service.catalog.unavailable)
    assert [ask(server, n).status_code for n in ("a", "gpt-5", "b")] == [500, 500, 200]
    path.write_text(listed("a.gguf"))
    assert until(lambda: ask(server, "gpt-5").json().get("model")) == "a"
    assert [move.state for move in request_log.models.values()] == ["loaded"] * 2
    path.write_text(mocks("a"))
    until(lambda: "takes a restart" in request_log.statuses["config"].text)


def odds(server, model, tokens):
    body = {"messages": SHORT["messages"], "max_tokens": tokens, "logit_bias": {"100": 100}}
    reply = ask(server, model, body | {"logprobs": True}).json()
    assert reply["model"] == model
    return np.array([entry["logprob"] for entry in reply["choices"][0]["logprobs"]["content"]])


@pytest.mark.model
def test_models_that_take_turns_answer_as_they_do_together(servers, files):
    models = tuple(f"{name}={path}" for name, path in files.items())
    together, by_turns = (
        servers(models=models, threads=1, kv_tokens=2048, settings={"max_loaded": most})
        for most in (None, 1)
    )
    alone = {name: odds(together, name, 400) for name in files}
    assert np.abs(alone["a"] - alone["b"]).max() > 0.1
    wanted = [(name, tokens) for tokens in (400, 5, 100, 20) for name in files] * 2
    with ThreadPoolExecutor(len(wanted)) as pool:
        answers = pool.map(lambda one: odds(by_turns, *one), wanted)
        for (name, tokens), found in zip(wanted, answers, strict=True):
            assert found == pytest.approx(alone[name][:tokens], abs=0.01)
    held = set()
    for move in events_of(by_turns.service, ev.ModelMoved):
        held = held | {move.model} if move.state in ("loading", "loaded") else held - {move.model}
        assert len(held) <= 1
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
