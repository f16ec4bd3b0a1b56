"""Offloading, on two stand-in devices. Each server is a process of its own, which sees them."""

import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import httpx
import numpy as np
import pynvml
import pytest
from helpers import COMMAND, free_port, until, url_of, user
from stand_in_gpus import devices, doctor

from benchmarks.synthetic_models import architectures
from scheduler.backends.llama.loading.model_loader import load_model
from scheduler.models.hardware import gpu_status
from scheduler.models.sizing.fit_to_memory import LoadOptions
from workloads.analysis.recorded_run import RecordedRun

pytestmark = pytest.mark.model


@pytest.fixture(scope="module")
def dense(tmp_path_factory):
    """Eight layers of 12 MiB."""
    path = tmp_path_factory.mktemp("dense") / "m.gguf"
    return architectures.write_random_model(path, architectures.full_attention(8, 16384))


@pytest.fixture(scope="module")
def mixture(tmp_path_factory):
    """Eight layers, each with 48 MiB of experts, which is much beside a large step's buffers."""
    path = tmp_path_factory.mktemp("mixture") / "m.gguf"
    return architectures.write_random_model(
        path, architectures.mixture_of_experts(8, 1024, count=64)
    )


@contextmanager
def serving(folder, environment, model, *flags):
    """Its URL, and what it printed as it started."""
    port = free_port()
    log = folder / "log"
    words = ["--model", model, "--port", port, "--state-dir", folder / "state", "--threads", 1]
    command = [*COMMAND, "serve", "--predictor", "prompt-length", *map(str, (*words, *flags))]
    with log.open("w") as file, subprocess.Popen(command, env=environment, stderr=file) as process:
        try:
            # It serves by the time it says this. A device takes one client, so its predictor hangs.
            until(lambda: "recording" in log.read_text() or process.poll() is not None)
            assert process.poll() is None, log.read_text()
            yield f"http://127.0.0.1:{port}"
        finally:
            process.terminate()


def recorded(folder):
    return RecordedRun.read(next((folder / "state/recordings").iterdir()))


def logprobs(url, text, tokens):
    body = {"messages": user(text), "max_tokens": tokens, "temperature": 0, "logprobs": True}
    body |= {"logit_bias": {"100": 100}, "top_logprobs": 3}
    reply = httpx.post(f"{url}/v1/chat/completions", json=body, timeout=90, trust_env=False).json()
    entries = reply["choices"][0]["logprobs"]["content"]
    return [[top["logprob"] for top in entry["top_logprobs"]] for entry in entries]


@pytest.mark.parametrize("design", ["windowed", "hybrid"])
def test_requests_paused_on_two_devices_match_a_cpu(tmp_path, servers, design):
    path = architectures.write_random_model(tmp_path / "m.gguf", getattr(architectures, design)())
    texts = [f"{n} " + "abc" * 60 for n in range(4)]
    with (
        devices(tmp_path, 100, 100) as environment,
        serving(tmp_path, environment, path, "--kv-tokens", 1024) as url,
        ThreadPoolExecutor(4) as threads,
    ):
        found = list(threads.map(lambda text: logprobs(url, text, 200), texts))
    cpu = url_of(servers(model=str(path), threads=1, state_dir=tmp_path / "cpu"))
    right = [logprobs(cpu, text, 200) for text in texts]
    np.testing.assert_allclose(found, right, atol=0.005)
    lines = next((tmp_path / "state/recordings").iterdir()).read_text().splitlines()
    paused = [event for event in map(json.loads, lines) if event["type"] == "paused"]
    assert paused and all(event["kept"] == "host" for event in paused)
    model = recorded(tmp_path).header.model
    assert model.gpu_layers == model.layers and all(place.layers for place in model.memory[:2])


def test_the_pool_is_as_large_as_fits_or_as_the_slots_can_use(tmp_path, dense):
    with devices(tmp_path, 400, 300) as environment:
        checks = doctor(environment, "--model", dense, "--slots", 4)
        with serving(tmp_path, environment, dense, "--slots", 4):
            pass
    header = recorded(tmp_path).header
    memory = checks["memory"]
    assert checks["gpu"]["text"].count("free") == 2
    assert header.settings.kv_tokens == pytest.approx(memory["kv_tokens"], abs=256)
    rooms = [size * 7 / 8 * 2**20 for size in (400, 300)]
    shares = [p.total_bytes / room for p, room in zip(header.model.memory, rooms, strict=False)]
    assert header.settings.kv_tokens > 16384 and 0.97 < max(shares) <= 1
    with devices(tmp_path, 4000, 4000) as environment:
        assert doctor(environment, "--model", dense, "--slots", 2)["memory"]["kv_tokens"] == 65536


@pytest.mark.parametrize(("size_mib", "whole"), [(260, True), (40, False)])
def test_experts_give_way_before_layers(tmp_path, servers, mixture, size_mib, whole):
    with (
        devices(tmp_path, size_mib, size_mib) as environment,
        serving(tmp_path, environment, mixture) as url,
    ):
        found = logprobs(url, "Hi", 3)
    cpu = url_of(servers(model=str(mixture), threads=1, state_dir=tmp_path / "cpu"))
    np.testing.assert_allclose(found, logprobs(cpu, "Hi", 3), atol=0.005)
    model = recorded(tmp_path).header.model
    said = (tmp_path / "log").read_text()
    assert (model.gpu_layers == model.layers, "experts in 8 of 8" in said) == (whole, not whole)
    assert "layers are on the CPU" in said and "RPC0" in said and "RPC1" in said and "host" in said


def test_a_load_that_runs_out_of_memory_steps_down_and_says_so(tmp_path, dense):
    with (
        devices(tmp_path, (400, 200), 400) as environment,
        serving(tmp_path, environment, dense) as url,
    ):
        assert len(logprobs(url, "Hi", 2)) == 2
    assert "Memory ran out, so loading stepped down: KV tokens" in (tmp_path / "log").read_text()


def test_a_second_model_is_not_charged_the_margin_again(tmp_path, dense):
    """What the first one's back end takes as it runs comes out of the margin."""
    with devices(tmp_path, 1000) as environment:
        command = [sys.executable, "-c", _TWO_MODELS, dense]
        assert subprocess.check_output(command, env=environment).split() == [b"9", b"9"]


_TWO_MODELS = """
import sys
from scheduler.backends.engine_factory import EngineOptions, open_engine
from scheduler.backends.llama.devices import gpus
from scheduler.backends.llama.bindings import POINTER, native
from scheduler.serving.registry.catalog import Wish
from scheduler.serving.registry.catalog_builder import Library
wishes = [Wish(EngineOptions(model=sys.argv[1], name=name, threads=1)) for name in "ab"]
first, second = Library().catalog(wishes, None).listings
print(open_engine(first.options, first.codec)[0].info.gpu_layers)
kind = native("ggml_backend_dev_buffer_type", POINTER, POINTER)(gpus()[0].handle)
assert native("ggml_backend_buft_alloc_buffer", POINTER, POINTER, POINTER)(kind, 80 << 20)
print(open_engine(second.options, second.codec)[0].info.gpu_layers)
"""


def test_the_default_model_goes_by_the_devices_that_llama_cpp_sees(tmp_path):
    code = "from scheduler.backends.engine_factory import choose_model; print(choose_model(None))"
    for sizes, name in (((5000, 5000), "8B"), ((5000,), "360M")):
        with devices(tmp_path, *sizes) as environment:
            assert name in subprocess.check_output(
                [sys.executable, "-c", code], env=environment, text=True
            )


def test_doctor_sizes_a_replica_for_one_gpu_of_the_box(tmp_path, dense):
    """The cluster is one that cannot be joined, so no Ray is started."""
    with devices(tmp_path, 400, 400) as environment:
        whole, one = (
            doctor(environment, "--model", dense, *flags)["memory"]["places"]
            for flags in ((), ("--ray", f"127.0.0.1:{free_port()}"))
        )
    assert (len(whole), len(one)) == (3, 2)  # the host is the last


def test_the_gpu_benchmarks_checks_pass(tmp_path):
    with devices(tmp_path, 1500, 1500) as environment:
        command = [sys.executable, "-c", _OFFLOADING]
        ran = subprocess.run([*command, tmp_path], env=environment, capture_output=True)
    assert ran.stdout.split() == [b"True"] * 6, ran.stderr


_OFFLOADING = """
import sys
from pathlib import Path
from benchmarks.gpu.offload_checks import SMALL, offloading, pauses
from benchmarks.gpu.harness import Box
from benchmarks.synthetic_models.gguf_writer import write_quantized
folder = Path(sys.argv[1])
box = Box(write_quantized(folder / "m.gguf", SMALL), folder)
with box.keeping_weights():
    print(*(passed for passed, _ in (*offloading(box), *pauses(box)) if passed is not None))
"""


def test_a_card_that_only_nvml_sees_is_said_loudly(dense, monkeypatch):
    """And whatever else NVML refuses to say, nothing depends on it."""

    def refuse(*_):
        raise pynvml.NVMLError(pynvml.NVML_ERROR_NO_PERMISSION)

    monkeypatch.setattr(gpu_status, "_nvidia_gpu_count", lambda: 2)
    monkeypatch.setattr(pynvml, "nvmlDeviceGetHandleByPciBusId", refuse)
    loaded = load_model(dense, LoadOptions(kv_tokens=256), 1)
    loaded.close()
    assert (
        loaded.info.device,
        loaded.info.gpu_layers,
        gpu_status.gpu_utilization_percent("0:1"),
    ) == (
        "CPU",
        0,
        0,
    )
    assert "GPU NOT USED" in loaded.info.warning and "GGML_CUDA=on" in loaded.info.warning
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert not gpu_status.unused_gpu_warning()
