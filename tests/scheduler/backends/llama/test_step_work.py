"""The work of a step in real llama.cpp: its graph's shapes, and the bytes that it copies."""

import random
import signal
import subprocess
import sys
import time

import httpx
import numpy as np
import pytest
from comparable_answers import Asked
from helpers import CHAT, SHORT, free_port, is_ready, until
from msgspec.structs import replace

from benchmarks.harness.attention_shapes import record_attention_shapes
from benchmarks.synthetic_models import architectures
from scheduler.backends.llama.engine import LlamaEngine
from scheduler.backends.llama.kv_cache_ops import HostPageStore
from scheduler.core.cost_model import GPU_PRIOR
from scheduler.core.estimate.cost_fitting import CostFitter
from scheduler.task import SamplingParams

pytestmark = pytest.mark.model

CUDA = replace(GPU_PRIOR, masked_s=1e-7, reshape_s=0.003)


@pytest.fixture
def seen():
    with record_attention_shapes() as seen:
        yield seen


@pytest.fixture
def serving(seen, services, tmp_path, monkeypatch):
    def start(cost, **options):
        monkeypatch.setattr(CostFitter, "model", cost)
        path = architectures.write_random_model(
            tmp_path / "m.gguf", architectures.full_attention(1)
        )
        return services(path, threads=1, ceiling=1 << 20, **{"speculates": False} | options)

    return start


def text(count, seed):
    return random.Random(seed).choices(range(40, 120), k=count)


def test_a_prompt_beside_long_streams_attends_to_its_own_cells_and_answers_alike(serving, seen):
    service = serving(CUDA, slots=7, kv_tokens=200_000)
    alone = Asked(service, text(600, 9), 2).logprobs()
    for seed in range(6):
        Asked(service, text(1500, seed), 1 << 20).begun()
    seen.clear()
    beside = Asked(service, text(600, 9), 2).logprobs()
    assert max(one.attended for one in seen if one.rows > 16) <= 768
    np.testing.assert_allclose(beside, alone, atol=0.005)


def test_drafts_of_several_long_streams_attend_to_their_own_cells(serving, seen):
    service = serving(CUDA, slots=4, kv_tokens=200_000, speculates=True)
    service.set_controls(held=True)
    unforeseen = Asked(
        service, text(6000, 0), 1 << 20, SamplingParams(temperature=2, ignore_eos=True)
    )
    repeating = [Asked(service, text(6000, seed), 1 << 20) for seed in (1, 2)]
    service.set_controls(held=False)
    for one in (unforeseen, *repeating):
        one.begun()
    seen.clear()
    until(lambda: sum(one.rows > 3 for one in seen) > 20)
    shapes = [one for one in list(seen) if one.rows > 3][:20]
    assert all(one.rows % 3 == 0 and one.attended < 18_000 for one in shapes), shapes


@pytest.mark.parametrize("kind", ["without kv_rows", "quantized"])
def test_idle_prefixes_are_out_of_an_answers_way(serving, seen, monkeypatch, kind):
    if kind == "quantized":
        service = serving(replace(CUDA, pool_s=2e-7), kv_tokens=8192, reuse=True, kv_type="q8_0")
    else:
        monkeypatch.setenv("LLAMA_KV_ROWS_DISABLE", "1")
        service = serving(replace(CUDA, dense=True, masked_s=2e-7), kv_tokens=8192, reuse=True)
    assert service.engine.prior_cost.dense == (kind == "without kv_rows")
    Asked(service, text(4000, 0), 1).ended()
    seen.clear()
    Asked(service, text(20, 1), 300).ended()
    assert max(max(one.attended, one.view) for one in seen) <= 512
    assert Asked(service, text(4000, 0), 1).ended().cached_tokens == 3999


def test_a_restore_copies_a_few_pages_a_step_into_buffers_that_it_reuses(serving, monkeypatch):
    service = serving(
        replace(GPU_PRIOR, copy_s=1e-4, prefill_s=0.002),
        kv_tokens=6400,
        reuse=True,
        host_tokens=30_000,
    )
    right = Asked(service, text(5000, 0), 2).logprobs()
    Asked(service, text(6000, 1), 1).ended()
    steps = []
    buffers = []
    old = list(service.engine.sequences.pages.values())
    execute = LlamaEngine.execute
    buffer = HostPageStore.buffer

    def noting(engine, plan):
        if plan.copied_cells:
            steps.append((plan.copied_cells, len(plan.batch)))
        time.sleep(0.01)  # or the stream would end before the restore is asked for
        return execute(engine, plan)

    def keeping(shelf, size):
        buffers.append(buffer(shelf, size))
        return buffers[-1]

    monkeypatch.setattr(LlamaEngine, "execute", noting)
    monkeypatch.setattr(HostPageStore, "buffer", keeping)
    Asked(service, text(20, 2), 600).begun()
    np.testing.assert_allclose(Asked(service, text(5000, 0), 2).logprobs(), right, atol=0.005)
    assert sum(cells for cells, _ in steps) > 8000
    assert all(cells <= 500 and feeds for cells, feeds in steps)
    assert sum(any(one is page for page in old) for one in buffers) >= len(buffers) - 2 > 10


ABORTS = """
import ctypes, resource
from iq_console.__main__ import main
from scheduler.backends.llama import engine, library
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
abort = library.native("ggml_abort", None, ctypes.c_char_p, ctypes.c_int, ctypes.c_char_p)
execute = engine.LlamaEngine.execute
def failing(self, plan):
    if any(feed.id > 0 for feed in plan.feeds):
        library.callback(4, b"CUDA error: an illegal memory access", None)
        abort(b"ggml-cuda.cu", 7, b"CUDA error")
    return execute(self, plan)
engine.LlamaEngine.execute = failing
main()
"""


def test_the_cause_of_an_abort_is_in_the_log_and_the_recording(tmp_path):
    path = architectures.write_random_model(tmp_path / "m.gguf", architectures.full_attention(1))
    port = free_port()
    flags = ["--model", path, "--port", str(port), "--state-dir", tmp_path / "state"]
    command = [sys.executable, "-c", ABORTS, "serve", "--predictor", "prompt-length", *flags]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            until(lambda: is_ready(port))
            with pytest.raises(httpx.HTTPError):
                httpx.post(
                    f"http://127.0.0.1:{port}{CHAT}", json=SHORT, trust_env=False, timeout=60
                )
            log = process.communicate(timeout=60)[1]
        finally:
            process.kill()
    cause = "llama.cpp aborted: CUDA error: an illegal memory access ggml-cuda.cu:7: CUDA error"
    assert process.returncode == -signal.SIGABRT and cause in log
    assert cause in next((tmp_path / "state/recordings").iterdir()).read_text()
