"""Checks that the model is where it is said to be, and that a pause changes nothing."""

from __future__ import annotations

import time
from collections.abc import Iterator
from pathlib import Path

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
from scheduler.models.sizing.format_sizes import describe_memory_use, format_bytes
from scheduler.task import SamplingParams, Task

SMALL_SHAPE = LlamaShape(4, 256, 4, 2, 768, 4096, 8192)
_PAUSED_TOKENS = 2048
_LEAST_CORRELATION = 0.98  # Devices round differently, but a misplaced layer leaves almost none.


def _logits(engine: LlamaEngine) -> NDArray[np.float32]:
    engine.add_request(1, Task(tokens=list(range(300, 332))))
    engine.execute(StepPlan([], [BatchItem(1, 0, 32, True)], StepWork()))
    row = llama.llama_get_logits_ith(engine.context, -1)
    return np.array(np.ctypeslib.as_array(row, (len(engine.codec.pieces),)))


def offloading(box: GpuHarness) -> Iterator[Check]:
    free = sum(device.free_bytes for device in gpus())
    with box.engine() as engine:
        info = engine.info
        taken = free - sum(device.free_bytes for device in gpus())
        logits = _logits(engine)
    yield (
        None,
        f"{info.device}: {describe_memory_use(engine.kv_tokens, info.kv_bytes_per_token, info.memory)}",
    )
    yield bool(np.isfinite(logits).all() and logits.std() > 0), "the logits are sound"
    if not gpus():
        yield None, "llama.cpp sees no GPU, so nothing is offloaded"
        return
    yield info.gpu_layers == info.layers, f"{info.gpu_layers} of {info.layers} layers are offloaded"
    said = sum(place.total_bytes for place in info.memory[:-1])
    # Where the device's memory is the host's, everything else on the box moves that figure too.
    shared = (
        abs(gpus()[0].total_bytes - host_memory_limits.total_bytes())
        < 0.01 * host_memory_limits.total_bytes()
    )
    agrees = None if shared else abs(taken - said) <= 0.05 * taken
    yield agrees, f"{format_bytes(said)} reported, {format_bytes(taken)} taken"
    yield from _against_the_cpu(write_quantized_model(box.folder / "split.gguf", SMALL_SHAPE))


def _against_the_cpu(path: Path) -> Iterator[Check]:
    found = {}
    for layers in (0, SMALL_SHAPE.layers // 2, SMALL_SHAPE.layers + 1):
        with small_engine(path, kv_tokens=512, gpu_layers=layers) as engine:
            found[layers] = _logits(engine)
        if layers:
            alike = float(np.corrcoef(found[0], found[layers])[0, 1])
            text = f"a small model with {layers} layers offloaded correlates with the CPU at"
            yield alike >= _LEAST_CORRELATION, f"{text} {alike:.4f}"


def pauses(box: GpuHarness) -> Iterator[Check]:
    prompt = box.tokens(_PAUSED_TOKENS)
    answers = []
    with box.engine(slots=2, auto_slots=False, kv_tokens=4 * _PAUSED_TOKENS) as engine:
        for id, paused in enumerate((False, True)):
            engine.add_request(
                id, Task(tokens=prompt, sampling=SamplingParams(temperature=0, top_logprobs=5))
            )
            engine.execute(StepPlan([BindRequest(id, id)], [], StepWork()))
            began = time.perf_counter()
            last = _PAUSED_TOKENS - 1
            for start in range(0, last, engine.step_tokens):
                count = min(engine.step_tokens, last - start)
                engine.execute(StepPlan([], [BatchItem(id, start, count, False)], StepWork()))
            prefill_s = time.perf_counter() - began
            ops: list[CacheOp] = [
                SavePage(0, id, 0, last, last),
                DropSequence(id),
                RestorePage(0, id, last),
            ]
            if engine.offload_size and engine.offload_size.checkpoints:
                ops = [SaveCheckpoint(1, id, 0), ClearState(id), *ops, LoadCheckpoint(1, id, 0)]
            result = engine.execute(
                StepPlan(ops if paused else [], [BatchItem(id, last, 1, True)], StepWork())
            )
            answers.append([logprob for _, logprob in result.requests[id].logprobs[0].top])
            engine.execute(StepPlan([DropSequence(id)], [], StepWork()))
    moved = float(np.abs(np.subtract(answers[0], answers[1])).max())
    yield moved < 0.01, f"a pause moved the next log-probabilities by {moved:.5f}"
    times = f"{1000 * result.copy_s:.0f} ms, and computing them {1000 * prefill_s:.0f} ms"
    yield None, f"pausing and resuming {_PAUSED_TOKENS} tokens took {times}"
