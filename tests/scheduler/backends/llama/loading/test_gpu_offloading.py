"""Offloading to stand-in GPUs. Each server is a process of its own, so that it can see them."""

import json
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import httpx
import numpy as np
import pynvml
import pytest
from helpers import CHAT, COMMAND, free_port, start_server, stop_server, until, url_of, user
from stand_in_gpus import run_doctor, run_python, stand_in_gpus
from tiny_models.comparable_answers import TOLERANCE, write_tiny_model

from benchmarks.synthetic_models.architectures import (
    full_attention,
    mixture_of_experts,
    write_random_model,
)
from scheduler.backends.llama.loading.model_loader import load_model
from scheduler.models.hardware import gpu_status
from scheduler.models.sizing.fit_to_memory import LoadOptions
from workloads.analysis.load_recorded_run import RecordedRun

pytestmark = pytest.mark.model


@pytest.fixture(scope="module")
def dense_model(tmp_path_factory):
    """A model with eight layers of 12 MiB."""
    return write_random_model(tmp_path_factory.mktemp("dense") / "m.gguf", full_attention(8, 16384))


@pytest.fixture(scope="module")
def moe_model(tmp_path_factory):
    """A model with eight layers, whose 48 MiB of experts each outweigh a large step's buffers."""
    path = tmp_path_factory.mktemp("moe") / "m.gguf"
    return write_random_model(path, mixture_of_experts(8, 1024, count=64))


@contextmanager
def server_process(folder, environment, model, *flags):
    """Run a server and yield its URL. What it prints goes to the file `log` in `folder`."""
    port = free_port()
    log = folder / "log"
    words = ["--model", model, "--port", port, "--state-dir", folder / "state", "--threads", 1]
    command = [*COMMAND, "serve", "--predictor", "prompt-length", *map(str, (*words, *flags))]
    with log.open("w") as file, subprocess.Popen(command, env=environment, stderr=file) as process:
        try:
            # /health cannot be used: a stand-in takes only one client, so the predictor hangs.
            until(lambda: "recording" in log.read_text() or process.poll() is not None)
            assert process.poll() is None, log.read_text()
            yield f"http://127.0.0.1:{port}"
        finally:
            process.terminate()


def recording_in(folder):
    return next((folder / "state/recordings").iterdir())


def top_logprobs(url, text, max_tokens):
    body = {"messages": user(text), "max_tokens": max_tokens, "temperature": 0}
    body |= {"logit_bias": {"100": 100}, "logprobs": True, "top_logprobs": 3}
    reply = httpx.post(url + CHAT, json=body, timeout=90, trust_env=False).json()
    entries = reply["choices"][0]["logprobs"]["content"]
    return [[top["logprob"] for top in entry["top_logprobs"]] for entry in entries]


@pytest.mark.slow
@pytest.mark.parametrize("architecture", ["sliding_window", "hybrid"])
def test_requests_preempted_on_two_gpus_match_a_cpu(tmp_path, servers, architecture):
    path = write_tiny_model(tmp_path, architecture)
    texts = [f"{n} " + "abc" * 60 for n in range(4)]
    with (
        stand_in_gpus(tmp_path, 100, 100) as environment,
        server_process(tmp_path, environment, path, "--kv-tokens", 1024) as url,
        ThreadPoolExecutor(4) as threads,
    ):
        on_gpus = list(threads.map(lambda text: top_logprobs(url, text, 200), texts))
    cpu_url = url_of(servers(model=str(path), threads=1, state_dir=tmp_path / "cpu"))
    on_cpu = [top_logprobs(cpu_url, text, 200) for text in texts]
    np.testing.assert_allclose(on_gpus, on_cpu, atol=TOLERANCE)
    events = map(json.loads, recording_in(tmp_path).read_text().splitlines())
    preemptions = [event for event in events if event["type"] == "paused"]
    assert preemptions and all(event["kept"] == "host" for event in preemptions)
    model = RecordedRun.read(recording_in(tmp_path)).header.model
    assert model.gpu_layers == model.layers and all(gpu.layers for gpu in model.memory[:2])


@pytest.mark.slow
def test_the_kv_cache_is_as_large_as_fits_or_as_the_slots_can_use(tmp_path, dense_model):
    with stand_in_gpus(tmp_path, 400, 300) as environment:
        checks = run_doctor(environment, "--model", dense_model, "--slots", 4)
        with server_process(tmp_path, environment, dense_model, "--slots", 4):
            pass
    header = RecordedRun.read(recording_in(tmp_path)).header
    assert checks["gpu"]["text"].count("free") == 2
    assert header.settings.kv_tokens == pytest.approx(checks["memory"]["kv_tokens"], abs=256)
    usable_bytes = [size_mib * 7 / 8 * 2**20 for size_mib in (400, 300)]
    used = zip(header.model.memory, usable_bytes, strict=False)
    fullest = max(gpu.total_bytes / usable for gpu, usable in used)
    assert header.settings.kv_tokens > 16384 and 0.97 < fullest <= 1
    with stand_in_gpus(tmp_path, 4000, 4000) as environment:
        checks = run_doctor(environment, "--model", dense_model, "--slots", 2)
    assert checks["memory"]["kv_tokens"] == 65536


@pytest.fixture(scope="module")
def moe_logprobs_on_cpu(moe_model, tmp_path_factory):
    server = start_server(str(moe_model), state_dir=tmp_path_factory.mktemp("cpu"), kv_tokens=256)
    try:
        return top_logprobs(url_of(server), "Hi", 3)
    finally:
        stop_server(server)


@pytest.mark.slow
@pytest.mark.parametrize(("size_mib", "all_layers_fit"), [(260, True), (40, False)])
def test_experts_move_to_the_cpu_before_layers_do(
    tmp_path, moe_model, moe_logprobs_on_cpu, size_mib, all_layers_fit
):
    with (
        stand_in_gpus(tmp_path, size_mib, size_mib) as environment,
        server_process(tmp_path, environment, moe_model) as url,
    ):
        on_gpus = top_logprobs(url, "Hi", 3)
    np.testing.assert_allclose(on_gpus, moe_logprobs_on_cpu, atol=TOLERANCE)
    model = RecordedRun.read(recording_in(tmp_path)).header.model
    log = (tmp_path / "log").read_text()
    assert (model.gpu_layers == model.layers) == all_layers_fit
    assert ("experts in 8 of 8" in log) == (not all_layers_fit)
    assert "layers are on the CPU" in log and "RPC0" in log and "RPC1" in log and "host" in log


@pytest.mark.slow
def test_a_load_that_runs_out_of_memory_steps_down_and_says_so(tmp_path, dense_model):
    with (
        stand_in_gpus(tmp_path, (400, 200), 400) as environment,
        server_process(tmp_path, environment, dense_model) as url,
    ):
        assert len(top_logprobs(url, "Hi", 2)) == 2
    assert "Memory ran out, so loading stepped down: KV tokens" in (tmp_path / "log").read_text()


LOAD_TWO_MODELS = """
import sys
from scheduler.backends.engine_factory import EngineOptions, open_engine
from scheduler.backends.llama.bindings import POINTER, native_function
from scheduler.backends.llama.devices import gpus
from scheduler.serving.registry.catalog import ModelSpec
from scheduler.serving.registry.catalog_builder import CatalogBuilder

specs = [ModelSpec(EngineOptions(model=sys.argv[1], name=name, threads=1)) for name in "ab"]
first, second = CatalogBuilder().build(specs, None).models
print(open_engine(first.options, first.codec)[0].info.gpu_layers)
buffer_type = native_function("ggml_backend_dev_buffer_type", POINTER, POINTER)(gpus()[0].handle)
allocate = native_function("ggml_backend_buft_alloc_buffer", POINTER, POINTER, POINTER)
assert allocate(buffer_type, 80 << 20)
print(open_engine(second.options, second.codec)[0].info.gpu_layers)
"""


@pytest.mark.slow
def test_a_second_model_is_not_charged_the_margin_again(tmp_path, dense_model):
    """The scratch memory that the first model takes as it runs comes out of the margin."""
    with stand_in_gpus(tmp_path, 1000) as environment:
        assert run_python(environment, LOAD_TWO_MODELS, dense_model).split() == ["9", "9"]


@pytest.mark.slow
def test_the_default_model_depends_on_the_gpus_that_llama_cpp_sees(tmp_path):
    code = "from scheduler.backends.engine_factory import choose_model; print(choose_model(None))"
    for sizes_mib, model_size in (((5000, 5000), "8B"), ((5000,), "360M")):
        with stand_in_gpus(tmp_path, *sizes_mib) as environment:
            assert model_size in run_python(environment, code)


@pytest.mark.slow
def test_doctor_sizes_a_replica_for_one_gpu_of_the_node(tmp_path, dense_model):
    """The cluster is one that cannot be joined, so no Ray is started."""
    with stand_in_gpus(tmp_path, 400, 400) as environment:
        local = run_doctor(environment, "--model", dense_model)
        ray_address = f"127.0.0.1:{free_port()}"
        replica = run_doctor(environment, "--model", dense_model, "--ray", ray_address)
    # The last place is the host.
    assert (len(local["memory"]["places"]), len(replica["memory"]["places"])) == (3, 2)


RUN_GPU_CHECKS = """
import sys
from pathlib import Path
from benchmarks.gpu.harness import GpuHarness
from benchmarks.gpu.offload_checks import SMALL_SHAPE, offloading, pauses
from benchmarks.synthetic_models.gguf_writer import write_quantized_model

folder = Path(sys.argv[1])
harness = GpuHarness(write_quantized_model(folder / "m.gguf", SMALL_SHAPE), folder)
with harness.keeping_weights():
    checks = [*offloading(harness), *pauses(harness)]
print(*(passed for passed, _ in checks if passed is not None))
"""


@pytest.mark.slow
def test_the_gpu_benchmarks_offloading_checks_pass(tmp_path):
    with stand_in_gpus(tmp_path, 1500, 1500) as environment:
        assert run_python(environment, RUN_GPU_CHECKS, tmp_path).split() == ["True"] * 6


def test_a_gpu_that_only_nvml_sees_gets_a_loud_warning(dense_model, monkeypatch):
    """NVML also refuses to give the utilization here, and nothing depends on that."""

    def refuse(*_):
        raise pynvml.NVMLError(pynvml.NVML_ERROR_NO_PERMISSION)

    monkeypatch.setattr(gpu_status, "_nvidia_gpu_count", lambda: 2)
    monkeypatch.setattr(pynvml, "nvmlDeviceGetHandleByPciBusId", refuse)
    loaded = load_model(dense_model, LoadOptions(kv_tokens=256), threads=1)
    loaded.close()
    assert (loaded.info.device, loaded.info.gpu_layers) == ("CPU", 0)
    assert gpu_status.gpu_utilization_percent("0:1") == 0
    assert "GPU NOT USED" in loaded.info.warning and "GGML_CUDA=on" in loaded.info.warning
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert not gpu_status.unused_gpu_warning()
