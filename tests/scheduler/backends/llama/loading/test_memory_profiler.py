"""The one figure for memory, against what is really allocated; and the choice of a layout."""

import json
import random
import subprocess
import sys
from contextlib import closing

import pytest
from helpers import cli, write_rows
from stand_in_gpus import devices, doctor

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
from scheduler.models.sizing.fit_to_memory import (
    DEFAULT_KV_TOKENS,
    LoadOptions,
    ModelShape,
    fit_to_memory,
)
from scheduler.task import SamplingParams, Task

pytestmark = pytest.mark.model

MIB = 1 << 20


def written(folder, design):
    return architectures.write_random_model(folder / "m.gguf", getattr(architectures, design)())


def engine_of(path, **wishes):
    return closing(open_engine(EngineOptions(model=str(path), threads=1, **wishes))[0])


_LOAD = """
import json, sys
from scheduler.backends.llama.devices import gpus
from scheduler.backends.engine_factory import EngineOptions, open_engine
free = gpus()[0].free_bytes
engine, _ = open_engine(EngineOptions(model=sys.argv[1], kv_tokens=int(sys.argv[2]), threads=1))
print(json.dumps([engine.info.memory[0].total_bytes, free - gpus()[0].free_bytes]))
"""


@pytest.mark.parametrize(
    ("design", "kv_tokens"),
    [
        *(("full", 32768), ("experts", 32768), ("windowed", 32768), ("mla", 16384)),
        *(("gemma_4", 512), ("qwen_35_9b", 1024)),
    ],
)
def test_serving_and_doctor_give_what_a_device_allocates(tmp_path, design, kv_tokens):
    """The device is another process, which counts what it has taken from the C library."""
    path = written(tmp_path, design)
    with devices(tmp_path, 4000) as environment:
        command = [sys.executable, "-c", _LOAD, path, str(kv_tokens)]
        said, allocated = json.loads(subprocess.check_output(command, env=environment))
        memory = doctor(environment, "--model", path, "--kv-tokens", kv_tokens, "--slots", 4)[
            "memory"
        ]
    assert said == pytest.approx(allocated, rel=0.05)
    assert MemoryFootprint(**memory["places"][0]).total_bytes == pytest.approx(allocated, rel=0.05)


def test_gemma_4_takes_20480_bytes_a_token_in_plan_too(tmp_path):
    path = written(tmp_path, "gemma_4")
    rows = [{"prompt_tokens": 50, "output_tokens": 20, "arrival_s": n} for n in range(20)]
    workload = write_rows(tmp_path / "w.jsonl", rows)
    flags = ("--model", path, "--slots", 2, "--json")
    plan = cli("plan", workload, "--gpu-memory", 2, "--requests", 20, *flags).json
    checks = cli("doctor", "--kv-tokens", plan["kv_tokens"], "--port", 0, *flags).json["checks"]
    memory = checks["memory"]
    assert plan["kv_bytes_per_token"] == memory["kv_bytes_per_token"] == 20_480
    assert plan["memory"] == memory["places"][0]


def test_gemma_4_keeps_a_window_for_each_slot_and_four_more(tmp_path):
    flags = ("--model", written(tmp_path, "gemma_4"), "--kv-tokens", 131072, "--slots", 4)
    (host,) = cli("doctor", *flags, "--port", 0, "--json").json["checks"]["memory"]["places"]
    assert host["pool_bytes"] == 131072 * 20_480 + ((4 + 4) * 1024 + 512) * 204_800


@pytest.mark.parametrize(("design", "slots"), [("full", (128, 128)), ("qwen_35_9b", (8, 64))])
def test_the_cap_counts_recurrent_states(tmp_path, design, slots):
    rows = [{"prompt_tokens": 50, "output_tokens": 20, "arrival_s": n} for n in range(20)]
    flags = ("--model", written(tmp_path, design), "--requests", 20, "--policies", "fifo", "--json")
    workload = write_rows(tmp_path / "w.jsonl", rows)
    small, large = (cli("plan", workload, "--gpu-memory", n, *flags).json for n in (2, 8))
    assert (small["slots"], large["slots"]) == pytest.approx(slots, rel=0.3)
    assert min(small["pool_tokens_that_fit"], large["pool_tokens_that_fit"]) >= DEFAULT_KV_TOKENS


def test_a_window_smaller_than_llama_cpps_padding_is_counted(tmp_path):
    with closing(MemoryProfiler(written(tmp_path, "gpt_oss"), (), "f16")) as sizer:
        assert sizer.outline.window_bytes == architectures.WINDOW * sizer.outline.kv_bytes_per_token


def test_a_model_that_spills_leaves_the_margin_even_beside_another(tmp_path):
    code = (
        "import sys; from scheduler.backends.engine_factory import *; "
        "print(open_engine(EngineOptions(model=sys.argv[1], kv_tokens=256, budgeted=True))[0]"
        ".info.memory[0].total_bytes)"
    )
    path = architectures.write_random_model(
        tmp_path / "m.gguf", architectures.full_attention(40, 4096)
    )
    with devices(tmp_path, 128) as environment:
        taken = int(subprocess.check_output([sys.executable, "-c", code, path], env=environment))
    assert 100 * MIB < taken <= 112 * MIB


def test_qwen_35_keeps_a_state_for_each_slot_and_four_more(tmp_path):
    with engine_of(written(tmp_path, "qwen_35_9b")) as engine:
        assert engine.info.kv_bytes_per_token * DEFAULT_KV_TOKENS == 512 * MIB
        assert engine.info.memory[0].pool_bytes / MIB == pytest.approx(512 + (4 + 4) * 50.25)


@pytest.mark.parametrize("design", ["full", "windowed", "hybrid", "mla", "recurrent", "qwen_35_9b"])
def test_a_pause_is_charged_its_real_size(tmp_path, design):
    with engine_of(written(tmp_path, design), kv_tokens=1024) as engine:
        for id, cells in enumerate((30, 400)):
            engine.add_request(id, Task(tokens=[50] * cells, sampling=SamplingParams()))
            engine.execute(
                StepPlan([BindRequest(id, id)], [BatchItem(id, 0, cells, False)], StepWork())
            )
            size = engine.offload_size
            pages = engine.sequences.pages
            state = [SaveCheckpoint(0, id, 0), ClearState(id)] * size.checkpoints
            engine.execute(StepPlan([*state, SavePage(1, id, 0, cells, 0)], [], StepWork()))
            worth = size.page_size(cells) + size.checkpoints * size.checkpoint_size(cells)
            assert worth * size.unit_bytes == pytest.approx(sum(map(len, pages.values())), rel=0.05)


def test_a_layout_fits_and_gives_things_up_in_order():
    draw = random.Random(0)
    for _ in range(300):
        outline = ModelShape(draw.randint(2, 40), draw.choice((4096, 131072)), draw.random() < 0.5)
        wishes = LoadOptions(slots=draw.choice((1, 4)))
        dense = draw.randint(10, 99) * 1000
        experts = 400_000 * outline.has_experts
        cell = 2

        def measure(layout, dense=dense, experts=experts, cell=cell, outline=outline):
            resident = experts * (1 - layout.cpu_expert_layers / (outline.layers - 1))
            return [
                n * (dense + resident + cell * layout.kv_tokens) for n in layout.layers_per_device
            ]

        rooms = [int(2 ** draw.uniform(15, 26)) for _ in range(draw.randint(1, 3))]
        layout = fit_to_memory(outline, wishes, rooms, measure)
        assert all(need <= room for need, room in zip(measure(layout), rooms, strict=False))
        usable = wishes.slots * outline.context_tokens
        assert min(usable, DEFAULT_KV_TOKENS) <= layout.kv_tokens <= usable
        if 0 < sum(layout.layers_per_device) < outline.layers:
            assert layout.cpu_expert_layers == (outline.layers - 1) * outline.has_experts
            assert layout.kv_tokens <= DEFAULT_KV_TOKENS
        elif layout.layers_per_device and layout.kv_tokens < usable:
            larger = type(layout)(
                layout.kv_tokens + 256, layout.layers_per_device, layout.cpu_expert_layers
            )
            assert any(need > room for need, room in zip(measure(larger), rooms, strict=True))
    assert fit_to_memory(outline, LoadOptions(), [], measure).kv_tokens == 16384
