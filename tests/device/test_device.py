"""What needs a real device back end. `make test-device` gives it a GPU, or else Mesa's lavapipe.

Each answer is compared with that of the same model on the CPU.
"""

import random
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import httpx
import numpy as np
import pytest
from comparable_answers import Asked
from helpers import CHAT, COMMAND, cli, events_of, free_port, http, is_ready, until, user
from sample_images import VISION_ARCHITECTURES, picture, shown, write_vision_model

from benchmarks.harness.attention_shapes import record_attention_shapes
from benchmarks.synthetic_models import architectures
from iq_console.config.config_file import load_config
from scheduler.backends.engine_factory import EngineOptions, open_engine
from scheduler.backends.llama.devices import gpus
from scheduler.backends.llama.loading import device_layout
from scheduler.core import events as ev
from scheduler.core.cost_model import GPU_PRIOR
from scheduler.core.estimate.cost_fitting import CostFitter
from scheduler.core.settings import Settings
from scheduler.models.sizing.fit_to_memory import MemoryLayout
from scheduler.serving.local_startup import serve_locally
from scheduler.task import Caller
from workloads.analysis.recorded_run import RecordedRun

TOLERANCE = 0.05  # Devices round to 16 bits in places. An unsound cache is off by tenths.
KINDS = ["full", "windowed", "hybrid", "experts"]


@pytest.fixture(autouse=True)
def _a_device():
    assert gpus(), "llama.cpp sees no device. Run these tests with `make test-device`."


@pytest.fixture
def priced_as_a_gpu(monkeypatch):
    """Measured on such small models, no copy, pause or draft would be worth making."""
    monkeypatch.setattr(CostFitter, "model", GPU_PRIOR)


@pytest.fixture
def pair(tmp_path, priced_as_a_gpu):
    """Starts a model on the device, and cold on the CPU."""
    started = []

    def start(kind, **options):
        path = architectures.write_random_model(tmp_path / "m.gguf", getattr(architectures, kind)())
        cold = {"gpu_layers": 0, "kv_tokens": 2048, "reuse_prefixes": False, "speculates": False}
        for own in ({"kv_tokens": 1024, "speculates": False} | options, cold):
            started.append(
                serve_locally(EngineOptions(model=str(path), threads=1, **own), Settings())
            )
        return started[-2:]

    yield start
    for service in started:
        service.close()


def text(count, seed):
    return random.Random(seed).choices(range(40, 120), k=count)


def agrees(asked, cpu, prompt):
    right = Asked(cpu, prompt, len(found := asked.logprobs())).logprobs()
    np.testing.assert_allclose(found, right, atol=TOLERANCE)


@pytest.mark.parametrize(
    ("kind", "options"),
    [*((kind, {}) for kind in KINDS), ("full", {"gpu_layers": 2}), ("full", {"kv_type": "q8_0"})],
)
def test_offloaded_layers_answer_as_the_cpu_does(pair, kind, options):
    device, cpu = pair(kind, **options)
    model = device.hub.header.model
    assert model.gpu_layers == options.get("gpu_layers", model.layers)
    assert any("converts" in notice for notice in model.notices) == ("kv_type" in options)
    agrees(Asked(device, text(200, 0), 5), cpu, text(200, 0))


def test_experts_on_the_cpu_get_large_steps_and_a_price_for_their_upload(pair, monkeypatch):
    def on_the_cpu(profiler, wishes, rooms=None):
        return (
            MemoryLayout(2048)
            if wishes.gpu_layers == 0
            else MemoryLayout(4096, (5,), cpu_expert_layers=4)
        )

    monkeypatch.setattr(device_layout, "choose_layout", on_the_cpu)
    device, cpu = pair("experts", kv_tokens=4096)
    assert device.hub.header.settings.step_tokens == 2048
    agrees(Asked(device, text(1200, 0), 3), cpu, text(1200, 0))


@pytest.mark.parametrize(
    ("kind", "kv_tokens"), [("full", 65536), ("windowed", 65536), ("qwen_35_9b", 2048)]
)
def test_doctor_says_what_serving_puts_on_the_device(tmp_path, kind, kv_tokens):
    """A much larger pool would have a mask of more than lavapipe binds, which is 128 MiB."""
    path = architectures.write_random_model(tmp_path / "m.gguf", getattr(architectures, kind)())
    flags = ("--model", path, "--kv-tokens", kv_tokens, "--slots", 4, "--port", 0, "--json")
    checks = cli("doctor", *flags).json["checks"]
    with closing(open_engine(EngineOptions(model=str(path), kv_tokens=kv_tokens))[0]) as engine:
        taken = engine.info.memory[0]
        dense = engine.prior_cost.dense
    assert checks["memory"]["places"][0]["pool_bytes"] == taken.pool_bytes > 0
    assert checks["memory"]["places"][0]["buffer_bytes"] == pytest.approx(
        taken.buffer_bytes, rel=0.05
    )
    assert ("whole used pool" in checks["attention"]["text"]) == dense


def test_the_cost_model_knows_how_this_back_end_attends(tmp_path, priced_as_a_gpu):
    path = architectures.write_random_model(tmp_path / "m.gguf", architectures.full_attention(1))
    options = EngineOptions(model=str(path), kv_tokens=4096, speculates=False)
    with closing(open_engine(options)[0]) as engine:
        dense = engine.prior_cost.dense
    with record_attention_shapes() as seen, closing(serve_locally(options, Settings())) as service:
        Asked(service, text(2000, 0), 1).ended()
        Asked(service, text(20, 1), 2).ended()
    assert (seen[-1].attended > 2000) == dense


@pytest.mark.parametrize("kind", KINDS[:3])
def test_pauses_restores_and_reuse_change_no_answer(pair, kind):
    device, cpu = pair(kind)
    first = text(500, 0)
    second = text(900, 1)
    Asked(device, first, 2).ended()
    Asked(device, second, 2).ended()  # which pushes the first out to host memory
    again = Asked(device, [*first, 100, 50], 4)
    agrees(again, cpu, [*first, 100, 50])
    assert again.result.cached_tokens >= 499 and events_of(device, ev.Started)[-1].restored_tokens
    while not events_of(device, ev.Paused):
        long = Asked(device, first, 150).begun()
        device.move_to_front(Asked(device, second, 1, caller=Caller(cache_scope=None)).id)
        agrees(long, cpu, first)
    assert {pause.kept for pause in events_of(device, ev.Paused)} == {"host"}


@pytest.mark.parametrize("kind", KINDS[:2])
def test_drafts_change_no_answer(pair, kind):
    device, cpu = pair(kind, speculates=True)
    prompts = [text(150, seed) for seed in range(3)]
    guess = [100] * 20 + [101] + [100] * 60
    for asked, prompt in zip(
        [Asked(device, p, 80, prediction=guess) for p in prompts], prompts, strict=True
    ):
        agrees(asked, cpu, prompt)
        assert asked.result.drafts.accepted > 20


def chat_logprobs(server, messages, **more):
    body = {"messages": messages, "max_tokens": 4, "logit_bias": {"100": 100}, "logprobs": True}
    reply = http(server, "POST", CHAT, json=body | more).raise_for_status().json()
    return [entry["logprob"] for entry in reply["choices"][0]["logprobs"]["content"]]


@pytest.mark.parametrize("design", VISION_ARCHITECTURES)
def test_an_image_is_seen_as_on_the_cpu(servers, tmp_path, design, priced_as_a_gpu):
    model, mmproj = write_vision_model(tmp_path, design)
    device, cpu = (
        servers(model=str(model), mmproj=mmproj, kv_tokens=1024, threads=1, gpu_layers=layers)
        for layers in (None, 0)
    )
    assert device.engine.info.gpu_layers and not cpu.engine.info.gpu_layers
    for seed in (1, 2, 1):
        chat = user(shown(picture(seed)))
        assert chat_logprobs(device, chat) == pytest.approx(chat_logprobs(cpu, chat), abs=TOLERANCE)


@pytest.mark.parametrize("max_loaded", [None, 1])
def test_two_models_are_both_offloaded_together_or_in_turns(servers, tmp_path, max_loaded):
    paths = {
        name: architectures.write_random_model(
            tmp_path / f"{name}.gguf", getattr(architectures, name)()
        )
        for name in ("full", "hybrid")
    }
    entries = (f'[models.{name}]\nsource = "{path}"\n' for name, path in paths.items())
    (config := tmp_path / "config.toml").write_text("".join(entries))
    listed = {"config": load_config(config), "config_file": config, "kv_tokens": 1024}
    both = servers(model=None, settings={"max_loaded": max_loaded}, **listed)
    cpus = {name: servers(model=str(path), gpu_layers=0, threads=1) for name, path in paths.items()}
    for name in (*paths, *paths):
        right = chat_logprobs(cpus[name], user("Hi"))
        assert chat_logprobs(both, user("Hi"), model=name) == pytest.approx(right, abs=TOLERANCE)
        weights = sum(instance.state == "loaded" for instance in both.service.model_instances())
        assert weights <= (max_loaded or 2)
    assert weights == (max_loaded or 2)


QUESTIONS = (
    "What is the capital of France?",
    "What is the capital of Japan?",
    "What color is a ripe banana?",
    "Which planet do we live on?",
)


@pytest.mark.timeout(1800)
def test_with_no_flag_but_the_model_a_burst_is_answered_as_on_the_cpu(gguf, servers, tmp_path):
    def ask(url, question):
        body = {"messages": user(question), "max_tokens": 6, "temperature": 0}
        body |= {"logprobs": True, "top_logprobs": 5}
        reply = httpx.post(url + CHAT, json=body, trust_env=False, timeout=1500)
        return reply.raise_for_status().json()["choices"][0]["logprobs"]["content"]

    port = free_port()
    state = tmp_path / "state"
    command = [*COMMAND, "serve", "--model", gguf, "--port", str(port), "--state-dir", state]
    with subprocess.Popen(command) as process, ThreadPoolExecutor(4) as pool:
        try:
            until(lambda: is_ready(port), 900)
            found = list(pool.map(ask, [f"http://127.0.0.1:{port}"] * 4, QUESTIONS))
        finally:
            process.terminate()
    header = RecordedRun.read(next((state / "recordings").iterdir())).header
    assert header.model.gpu_layers == header.model.layers and header.settings.auto_slots
    cpu = servers(model=str(gguf), gpu_layers=0)
    for question, answer in zip(QUESTIONS, found, strict=True):
        right = ask(f"http://{cpu.service.bus.header.address}", question)
        for own, other in zip(answer, right, strict=False):
            # The CPU rounds activations to 8 bits, so a near tie may go the other way.
            chances = {top["token"]: top["logprob"] for top in other["top_logprobs"]}
            assert np.exp(own["logprob"]) == pytest.approx(np.exp(chances[own["token"]]), abs=0.1)
            if own["token"] != other["token"]:
                break
    assert "".join(entry["token"] for entry in found[0]) == "The capital of France is Paris"
