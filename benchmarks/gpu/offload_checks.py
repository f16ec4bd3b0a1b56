"""Checks that a model's layers really run on the GPU, and that a preemption changes no answer."""

from __future__ import annotations

import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from benchmarks.gpu.harness import Check, GpuHarness, small_engine
from benchmarks.synthetic_models.gguf_writer import LlamaShape, write_quantized_model
from scheduler.backends.llama.bindings import llama
from scheduler.backends.llama.devices import gpus
from scheduler.backends.llama.engine import LlamaEngine
from scheduler.core.cost_model import StepWork
from scheduler.core.step_plan import (
    BatchItem,
    BindRequest,
    CacheOp,
    ClearState,
    DropSequence,
    LoadCheckpoint,
    RestorePage,
    SaveCheckpoint,
    SavePage,
    StepPlan,
)
from scheduler.models.hardware import host_memory_limits
from scheduler.models.sizing.describe_memory_use import describe_memory_use, format_bytes
from scheduler.task import SamplingParams, Task

SMALL_SHAPE = LlamaShape(4, 256, 4, 2, 768, 4096, 8192)
_PREEMPTED_TOKENS = 2048
# GPUs round differently from the CPU, but a misplaced layer would leave almost no correlation.
_MIN_CORRELATION = 0.98


def _logits_of_a_fixed_prompt(engine: LlamaEngine) -> NDArray[np.float32]:
    engine.add_request(1, Task(tokens=list(range(300, 332))))
    engine.execute(StepPlan([], [BatchItem(1, 0, 32, True)], StepWork()))
    row = llama.llama_get_logits_ith(engine.context, -1)
    return np.array(np.ctypeslib.as_array(row, (len(engine.codec.pieces),)))


def _free_gpu_bytes() -> int:
    return sum(device.free_bytes for device in gpus())


def offloading(harness: GpuHarness) -> Iterator[Check]:
    """Check that all layers are on a GPU, take the reported memory, and give sound logits."""
    free_before = _free_gpu_bytes()
    with harness.engine() as engine:
        taken_bytes = free_before - _free_gpu_bytes()
        logits = _logits_of_a_fixed_prompt(engine)
    info = engine.info
    memory_use = describe_memory_use(engine.kv_tokens, info.kv_bytes_per_token, info.memory)
    yield None, f"{info.device}: {memory_use}"
    yield bool(np.isfinite(logits).all() and logits.std() > 0), "the logits are sound"
    if not gpus():
        yield None, "llama.cpp sees no GPU, so nothing is offloaded"
        return
    yield info.gpu_layers == info.layers, f"{info.gpu_layers} of {info.layers} layers are offloaded"

    reported_bytes = sum(footprint.total_bytes for footprint in info.memory[:-1])
    host_bytes = host_memory_limits.total_bytes()
    # If the GPU uses the host's memory, every other process moves its free memory too.
    shares_host_memory = abs(gpus()[0].total_bytes - host_bytes) < 0.01 * host_bytes
    agrees = None if shares_host_memory else abs(taken_bytes - reported_bytes) <= 0.05 * taken_bytes
    yield agrees, f"{format_bytes(reported_bytes)} reported, {format_bytes(taken_bytes)} taken"
    yield from _compare_with_cpu(write_quantized_model(harness.folder / "split.gguf", SMALL_SHAPE))


def _compare_with_cpu(path: Path) -> Iterator[Check]:
    def logits_with(gpu_layers: int) -> NDArray[np.float32]:
        with small_engine(path, kv_tokens=512, gpu_layers=gpu_layers) as engine:
            return _logits_of_a_fixed_prompt(engine)

    on_cpu = logits_with(0)
    for gpu_layers in (SMALL_SHAPE.layers // 2, SMALL_SHAPE.layers + 1):
        correlation = float(np.corrcoef(on_cpu, logits_with(gpu_layers))[0, 1])
        text = f"a small model with {gpu_layers} layers offloaded correlates with the CPU at"
        yield correlation >= _MIN_CORRELATION, f"{text} {correlation:.4f}"


class _NextToken(NamedTuple):
    top_logprobs: list[float]
    prefill_s: float
    copy_s: float


def _next_token(engine: LlamaEngine, id: int, prompt: list[int], preempt: bool) -> _NextToken:
    """Prefill a prompt and sample, with `preempt` offloading and restoring it in between."""
    sampling = SamplingParams(temperature=0, top_logprobs=5)
    engine.add_request(id, Task(tokens=prompt, sampling=sampling))
    engine.execute(StepPlan([BindRequest(id, id)], [], StepWork()))
    cells = len(prompt) - 1
    started = time.perf_counter()
    for start in range(0, cells, engine.step_tokens):
        chunk = BatchItem(id, start, min(engine.step_tokens, cells - start), False)
        engine.execute(StepPlan([], [chunk], StepWork()))
    prefill_s = time.perf_counter() - started

    ops: list[CacheOp] = []
    if preempt:
        ops = [SavePage(0, id, 0, cells, cells), DropSequence(id), RestorePage(0, id, cells)]
        if engine.offload_size and engine.offload_size.checkpoints:
            ops = [SaveCheckpoint(1, id, 0), ClearState(id), *ops, LoadCheckpoint(1, id, 0)]
    result = engine.execute(StepPlan(ops, [BatchItem(id, cells, 1, True)], StepWork()))
    engine.execute(StepPlan([DropSequence(id)], [], StepWork()))
    top_logprobs = [logprob for _, logprob in result.requests[id].logprobs[0].top]
    return _NextToken(top_logprobs, prefill_s, result.copy_s)


def pauses(harness: GpuHarness) -> Iterator[Check]:
    """Check that offloading a request and restoring it leaves its log-probabilities unchanged."""
    prompt = harness.random_tokens(_PREEMPTED_TOKENS)
    with harness.engine(slots=2, auto_slots=False, kv_tokens=4 * _PREEMPTED_TOKENS) as engine:
        plain = _next_token(engine, 0, prompt, preempt=False)
        resumed = _next_token(engine, 1, prompt, preempt=True)
    change = float(np.abs(np.subtract(plain.top_logprobs, resumed.top_logprobs)).max())
    yield change < 0.01, f"a preemption moved the next log-probabilities by {change:.5f}"
    times = f"{1000 * resumed.copy_s:.0f} ms, and computing them {1000 * resumed.prefill_s:.0f} ms"
    yield None, f"offloading and restoring {_PREEMPTED_TOKENS} tokens took {times}"
