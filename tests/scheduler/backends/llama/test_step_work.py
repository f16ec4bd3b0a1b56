"""The work that real llama.cpp does in a step: the shapes of its attention, and what it copies."""

import time

import pytest
from helpers import until
from msgspec.structs import replace
from tiny_models.comparable_answers import ask, assert_same_logprobs, random_tokens

from benchmarks.harness.attention_shapes import record_attention_shapes
from benchmarks.synthetic_models.architectures import full_attention, write_random_model
from scheduler.backends.llama.engine import LlamaEngine
from scheduler.backends.llama.kv_cache_ops import HostPageStore
from scheduler.core.cost_model import GPU_PRIOR
from scheduler.core.estimate.cost_fitting import CostFitter
from scheduler.task import SamplingParams

pytestmark = pytest.mark.model

CUDA_COST = replace(GPU_PRIOR, masked_s=1e-7, reshape_s=0.003)
ENDLESS = 1 << 20


@pytest.fixture
def shapes():
    with record_attention_shapes() as shapes:
        yield shapes


@pytest.fixture
def serve(shapes, services, tmp_path, monkeypatch):
    """Starts a one-layer model that is scheduled by the given cost model."""

    def start(cost, **options):
        monkeypatch.setattr(CostFitter, "model", cost)
        path = write_random_model(tmp_path / "m.gguf", full_attention(layers=1))
        return services(path, max_output_tokens=ENDLESS, **{"speculates": False, **options})

    return start


def test_a_prompt_beside_long_streams_attends_to_its_own_cells_and_answers_alike(serve, shapes):
    service = serve(CUDA_COST, slots=7, kv_tokens=200_000)
    alone = ask(service, random_tokens(600, 9), 2)
    alone.wait()
    for seed in range(6):
        ask(service, random_tokens(1500, seed), ENDLESS).wait_for_token()
    shapes.clear()
    beside = ask(service, random_tokens(600, 9), 2)
    beside.wait()
    assert max(shape.attended for shape in shapes if shape.rows > 16) <= 768
    assert_same_logprobs(beside, alone)


def test_drafts_of_several_long_streams_attend_to_their_own_cells(serve, shapes):
    service = serve(CUDA_COST, slots=4, kv_tokens=200_000, speculates=True)
    service.set_controls(held=True)
    unpredictable = SamplingParams(temperature=2, ignore_eos=True)
    answers = [ask(service, random_tokens(6000, 0), ENDLESS, unpredictable)]
    answers += [ask(service, random_tokens(6000, seed), ENDLESS) for seed in (1, 2)]
    service.set_controls(held=False)
    for answer in answers:
        answer.wait_for_token()
    shapes.clear()
    until(lambda: sum(shape.rows > 3 for shape in shapes) > 20)
    with_drafts = [shape for shape in list(shapes) if shape.rows > 3][:20]
    assert all(s.rows % 3 == 0 and s.attended < 18_000 for s in with_drafts), with_drafts


@pytest.mark.parametrize("back_end", ["dense", "quantized"])
def test_idle_prefixes_are_offloaded_where_they_slow_a_step(serve, shapes, monkeypatch, back_end):
    if back_end == "quantized":
        cost = replace(CUDA_COST, pool_s=2e-7)
        service = serve(cost, kv_tokens=8192, reuse=True, kv_type="q8_0")
    else:
        monkeypatch.setenv("LLAMA_KV_ROWS_DISABLE", "1")
        service = serve(replace(CUDA_COST, dense=True, masked_s=2e-7), kv_tokens=8192, reuse=True)
    assert service.engine.prior_cost.dense == (back_end == "dense")
    ask(service, random_tokens(4000, 0), 1).wait()
    shapes.clear()
    ask(service, random_tokens(20, 1), 300).wait()
    assert max(max(shape.attended, shape.view) for shape in shapes) <= 512
    assert ask(service, random_tokens(4000, 0), 1).wait().cached_tokens == 3999


def test_a_restore_copies_a_few_pages_a_step_into_reused_buffers(serve, monkeypatch):
    cost = replace(GPU_PRIOR, copy_s=1e-4, prefill_s=0.002)
    service = serve(cost, kv_tokens=6400, reuse=True, host_tokens=30_000)
    expected = ask(service, random_tokens(5000, 0), 2)
    expected.wait()
    ask(service, random_tokens(6000, 1), 1).wait()
    old_pages = list(service.engine.sequences.pages.values())
    copying_steps = []
    buffers = []
    real_execute = LlamaEngine.execute
    real_allocate = HostPageStore.allocate

    def recording_execute(engine, plan):
        if plan.copied_cells:
            copying_steps.append((plan.copied_cells, len(plan.batch)))
        time.sleep(0.01)  # Otherwise the stream would end before the restore is asked for.
        return real_execute(engine, plan)

    def recording_allocate(store, size_bytes):
        buffers.append(real_allocate(store, size_bytes))
        return buffers[-1]

    monkeypatch.setattr(LlamaEngine, "execute", recording_execute)
    monkeypatch.setattr(HostPageStore, "allocate", recording_allocate)
    ask(service, random_tokens(20, 2), 600).wait_for_token()
    assert_same_logprobs(ask(service, random_tokens(5000, 0), 2), expected)
    assert sum(cells for cells, _ in copying_steps) > 8000
    assert all(cells <= 500 and batch_size for cells, batch_size in copying_steps)
    reused = [buffer for buffer in buffers if any(buffer is page for page in old_pages)]
    assert len(reused) >= len(buffers) - 2 > 10
