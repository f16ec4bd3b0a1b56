"""The memory that serving, `doctor` and `plan` report, against what is really allocated."""

import json
from contextlib import closing
from functools import cache

import pytest
from helpers import cli, write_rows
from stand_in_gpus import run_python, stand_in_gpus

from benchmarks.synthetic_models import architectures
from scheduler.backends.engine_factory import EngineOptions, open_engine
from scheduler.backends.llama.loading.memory_profiler import MemoryProfiler
from scheduler.core.cost_model import StepWork
from scheduler.core.events import MemoryFootprint
from scheduler.core.step_plan import (
    BatchItem,
    BindRequest,
    ClearState,
    SaveCheckpoint,
    SavePage,
    StepPlan,
)
from scheduler.models.sizing.fit_to_memory import DEFAULT_KV_TOKENS
from scheduler.task import SamplingParams, Task

pytestmark = pytest.mark.model

MIB = 1 << 20


@pytest.fixture(scope="module")
def model_of(tmp_path_factory):
    """Returns the path of a model with the named architecture, which is written only once."""

    @cache
    def write(architecture):
        path = tmp_path_factory.mktemp(architecture) / "m.gguf"
        return architectures.write_random_model(path, getattr(architectures, architecture)())

    return write


@pytest.fixture
def workload(tmp_path):
    rows = [{"prompt_tokens": 50, "output_tokens": 20, "arrival_s": n} for n in range(20)]
    return write_rows(tmp_path / "w.jsonl", rows)


def open_cpu_engine(path, **options):
    engine, _ = open_engine(EngineOptions(model=str(path), threads=1, **options))
    return closing(engine)


# One process does both, since starting it takes longer than either.
RUN_DOCTOR_THEN_LOAD = """
import contextlib, json, sys
from iq_console.__main__ import main
from scheduler.backends.engine_factory import EngineOptions, open_engine
from scheduler.backends.llama.devices import gpus

model, kv_tokens = sys.argv[1:]
sys.argv[1:] = ["doctor", "--model", model, "--kv-tokens", kv_tokens, "--slots", "4"]
sys.argv += ["--port", "0", "--json"]
with contextlib.suppress(SystemExit):
    main()

free_before = gpus()[0].free_bytes
engine, _ = open_engine(EngineOptions(model=model, kv_tokens=int(kv_tokens), threads=1))
print(json.dumps([engine.info.memory[0].total_bytes, free_before - gpus()[0].free_bytes]))
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("architecture", "kv_tokens"),
    [
        ("full_attention", 32768),
        ("mixture_of_experts", 32768),
        ("sliding_window", 32768),
        ("mla", 16384),
        ("gemma_4", 512),
        ("qwen_35_9b", 1024),
    ],
)
def test_serving_and_doctor_report_what_a_gpu_allocates(
    tmp_path, model_of, architecture, kv_tokens
):
    """The GPU is another process, which counts what it has taken from the C library."""
    path = model_of(architecture)
    with stand_in_gpus(tmp_path, 4000) as environment:
        output = run_python(environment, RUN_DOCTOR_THEN_LOAD, path, kv_tokens)
    doctor_json, _, load_json = output.rstrip().rpartition("\n")
    checks = json.loads(doctor_json)["checks"]
    reported, allocated = json.loads(load_json)
    assert reported == pytest.approx(allocated, rel=0.05)
    by_doctor = MemoryFootprint(**checks["memory"]["places"][0])
    assert by_doctor.total_bytes == pytest.approx(allocated, rel=0.05)


def test_gemma_4_takes_20480_bytes_a_token_in_plan_too(model_of, workload):
    flags = ("--model", model_of("gemma_4"), "--slots", 2, "--json")
    plan = cli("plan", workload, "--gpu-memory", 2, "--requests", 20, *flags).json
    checks = cli("doctor", "--kv-tokens", plan["kv_tokens"], "--port", 0, *flags).json["checks"]
    memory = checks["memory"]
    assert plan["kv_bytes_per_token"] == memory["kv_bytes_per_token"] == 20_480
    assert plan["memory"] == memory["places"][0]


def test_gemma_4_keeps_a_window_for_each_slot_and_four_more(model_of):
    flags = ("--model", model_of("gemma_4"), "--kv-tokens", 131072, "--slots", 4)
    (host,) = cli("doctor", *flags, "--port", 0, "--json").json["checks"]["memory"]["places"]
    assert host["pool_bytes"] == 131072 * 20_480 + ((4 + 4) * 1024 + 512) * 204_800


@pytest.mark.slow
@pytest.mark.parametrize(
    ("architecture", "slots"), [("full_attention", (128, 128)), ("qwen_35_9b", (8, 64))]
)
def test_recurrent_states_limit_the_automatic_slots(model_of, workload, architecture, slots):
    flags = ("--model", model_of(architecture), "--requests", 20, "--policies", "fifo", "--json")
    small = cli("plan", workload, "--gpu-memory", 2, *flags).json
    large = cli("plan", workload, "--gpu-memory", 8, *flags).json
    assert (small["slots"], large["slots"]) == pytest.approx(slots, rel=0.3)
    assert min(small["pool_tokens_that_fit"], large["pool_tokens_that_fit"]) >= DEFAULT_KV_TOKENS


def test_a_window_smaller_than_llama_cpps_padding_is_counted(model_of):
    with closing(MemoryProfiler(model_of("gpt_oss"), (), "f16")) as profiler:
        shape = profiler.shape
    assert shape.window_bytes == architectures.WINDOW * shape.kv_bytes_per_token


LOAD_AS_ALREADY_FITTED = """
import sys
from scheduler.backends.engine_factory import EngineOptions, open_engine

options = EngineOptions(model=sys.argv[1], kv_tokens=256, kv_tokens_fitted=True, threads=1)
print(open_engine(options)[0].info.memory[0].total_bytes)
"""


@pytest.mark.slow
def test_a_model_that_spills_to_the_cpu_leaves_the_margin_even_beside_another(tmp_path):
    architecture = architectures.full_attention(40, 4096)
    path = architectures.write_random_model(tmp_path / "m.gguf", architecture)
    with stand_in_gpus(tmp_path, 128) as environment:
        gpu_bytes = int(run_python(environment, LOAD_AS_ALREADY_FITTED, path))
    assert 100 * MIB < gpu_bytes <= 112 * MIB


@pytest.fixture(scope="module")
def qwen_35_engine(model_of):
    """An engine with the KV cache and recurrent states of Qwen 3.5 9B, which are slow to set up."""
    with open_cpu_engine(model_of("qwen_35_9b")) as engine:
        yield engine


@pytest.mark.slow
def test_qwen_35_keeps_a_state_for_each_slot_and_four_more(qwen_35_engine):
    info = qwen_35_engine.info
    assert info.kv_bytes_per_token * DEFAULT_KV_TOKENS == 512 * MIB
    assert info.memory[0].pool_bytes / MIB == pytest.approx(512 + (4 + 4) * 50.25)


def assert_offloads_are_charged_their_real_size(engine):
    size = engine.offload_size
    for id, cells in enumerate((30, 400)):
        engine.add_request(id, Task(tokens=[50] * cells, sampling=SamplingParams()))
        prefill = BatchItem(id, 0, cells, samples=False)
        engine.execute(StepPlan([BindRequest(id, id)], [prefill], StepWork()))
        ops = [SavePage(1, id, 0, cells, 0)]
        charged_cells = size.page_size(cells)
        if size.checkpoints:
            ops = [SaveCheckpoint(0, id, 0), ClearState(id), *ops]
            charged_cells += size.checkpoint_size(cells)
        engine.execute(StepPlan(ops, [], StepWork()))
        real_bytes = sum(map(len, engine.sequences.pages.values()))
        assert charged_cells * size.unit_bytes == pytest.approx(real_bytes, rel=0.05)


@pytest.mark.slow
def test_an_offloaded_sequence_of_qwen_35_is_charged_its_real_size(qwen_35_engine):
    assert_offloads_are_charged_their_real_size(qwen_35_engine)


@pytest.mark.parametrize(
    "architecture", ["full_attention", "sliding_window", "hybrid", "mla", "recurrent"]
)
def test_an_offloaded_sequence_is_charged_its_real_size(model_of, architecture):
    with open_cpu_engine(model_of(architecture), kv_tokens=1024) as engine:
        assert_offloads_are_charged_their_real_size(engine)
