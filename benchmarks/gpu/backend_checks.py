"""Checks that InferQueue copes with each way in which llama.cpp's GPU back ends differ from CPU."""

from __future__ import annotations

import statistics
import subprocess
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, closing
from dataclasses import replace
from itertools import pairwise
from typing import Any
from unittest import mock

from benchmarks.gpu.harness import ENDLESS_TOKENS, Check, GpuHarness, TimedStream, small_engine
from benchmarks.synthetic_models import architectures
from scheduler.backends.engine_factory import open_engine
from scheduler.backends.llama.devices import gpus
from scheduler.backends.llama.engine import LlamaEngine
from scheduler.backends.llama.loading import device_layout
from scheduler.core.settings import MAX_SLOTS
from scheduler.core.step_plan import StepPlan, StepResult
from scheduler.models.sizing.describe_memory_use import format_bytes
from scheduler.models.sizing.fit_to_memory import MemoryLayout
from scheduler.serving.registry.catalog import ModelSpec
from scheduler.serving.registry.catalog_builder import CatalogBuilder
from scheduler.serving.service import Service

_STREAMS = 6
_LONG_CONTEXT_TOKENS = 5000
_PROMPT_TOKENS = 1500
_ANSWER_TOKENS = 400
# A slow GPU gets shorter contexts, so that prefilling all the streams takes at most this long.
_MAX_PREFILL_S = 15.0
_ABORT_ON_PURPOSE = """
import ctypes, resource
from scheduler.backends.llama.bindings import native_function
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
abort = native_function("ggml_abort", None, ctypes.c_char_p, ctypes.c_int, ctypes.c_char_p)
abort(b"a.c", 1, b"on purpose")
"""


def abort(harness: GpuHarness) -> Iterator[Check]:
    """Check that the cause is logged when llama.cpp aborts, as it does on a CUDA error."""
    ran = subprocess.run([sys.executable, "-c", _ABORT_ON_PURPOSE], capture_output=True, text=True)
    yield "llama.cpp aborted: a.c:1: on purpose" in ran.stderr, "the cause of an abort is logged"


def _long_context_tokens(service: Service) -> int:
    """Choose the length of each stream's context, so that a quarter of the KV cache stays free."""
    header = service.bus.header
    tokens = _LONG_CONTEXT_TOKENS
    while tokens > 100 and _STREAMS * header.cost.prompt_s(tokens) > _MAX_PREFILL_S:
        tokens = tokens * 4 // 5
    return min(tokens, header.settings.kv_tokens // 8, header.model.context_tokens * 5 // 8)


def _serve_long_contexts(harness: GpuHarness, **changes: Any) -> AbstractContextManager[Service]:
    return harness.serving(kv_tokens=12 * _LONG_CONTEXT_TOKENS, speculates=False, **changes)


def _start_streams(
    harness: GpuHarness, service: Service, count: int, prompt_tokens: int, length: int
) -> list[TimedStream]:
    return [
        TimedStream(service, harness.random_tokens(prompt_tokens), length) for _ in range(count)
    ]


def prompt_beside_streams(harness: GpuHarness) -> Iterator[Check]:
    """Check that a prefill is not much slower beside long streams than beside short ones."""
    with _serve_long_contexts(harness, slots=_STREAMS + 1, auto_slots=False) as service:
        long = _long_context_tokens(service)
        prompt = long * _PROMPT_TOKENS // _LONG_CONTEXT_TOKENS

        def ttft_beside_streams_s(context_tokens: int) -> float:
            streams = _start_streams(harness, service, _STREAMS, context_tokens, ENDLESS_TOKENS)
            for stream in streams:
                stream.first_token_s()
            ttft_s = statistics.median(
                TimedStream(service, harness.random_tokens(prompt), 1).first_token_s()
                for _ in range(3)
            )
            for stream in streams:
                service.cancel(stream.id, "client")
                stream.result()
            return ttft_s

        beside_short_s = ttft_beside_streams_s(20)
        ratio = ttft_beside_streams_s(long) / beside_short_s
        is_dense = service.bus.header.cost.dense
    text = (
        f"{prompt} tokens take {ratio:.2f} times as long beside {_STREAMS} streams of {long} as "
        "beside short ones"
    )
    if is_dense:
        yield None, f"{text}; this back end attends over the whole KV cache"
    else:
        yield ratio < 2, text


def _step_beside_idle_prefixes(harness: GpuHarness, kv_type: str) -> Check:
    with _serve_long_contexts(harness, kv_type=kv_type) as service:

        def step_s() -> float:
            streams = _start_streams(harness, service, 2, 20, _ANSWER_TOKENS)
            return max(stream.step_s() for stream in streams)

        empty_s = min(step_s(), step_s())
        long = _long_context_tokens(service)
        for stream in _start_streams(harness, service, _STREAMS, long, 1):
            stream.result()
        full_s = min(step_s(), step_s())
    text = (
        f"in {kv_type}, a step takes {1000 * full_s:.1f} ms after {_STREAMS * long} tokens were "
        f"cached, and {1000 * empty_s:.1f} ms before"
    )
    return full_s < 1.5 * empty_s, text


def idle_prefixes(harness: GpuHarness) -> Iterator[Check]:
    """Check that idle prefixes in the KV cache do not slow decoding much."""
    yield _step_beside_idle_prefixes(harness, "f16")


def quantized_pool(harness: GpuHarness) -> Iterator[Check]:
    """Check that idle prefixes do not slow decoding much in a quantized KV cache either."""
    yield _step_beside_idle_prefixes(harness, "q8_0")


def sliding_window(harness: GpuHarness) -> Iterator[Check]:
    """Check that sliding-window layers get a KV cache for their windows only."""
    path = harness.folder / "windowed.gguf"
    architectures.write_random_model(path, architectures.sliding_window())

    def kv_bytes(full_windows: bool) -> int:
        options = {"kv_tokens": 131072, "slots": MAX_SLOTS, "needs_full_rollback": full_windows}
        with small_engine(path, **options) as engine:
            return sum(footprint.pool_bytes for footprint in engine.info.memory)

    windowed_bytes = kv_bytes(full_windows=False)
    full_bytes = kv_bytes(full_windows=True)
    text = (
        f"a Gemma-like KV cache takes {format_bytes(windowed_bytes)}, and "
        f"{format_bytes(full_bytes)} with full windows"
    )
    yield 3 * windowed_bytes < full_bytes, text


def large_restore(harness: GpuHarness) -> Iterator[Check]:
    """Check that a long conversation is restored from host memory without stalling a stream."""
    with _serve_long_contexts(harness) as service:
        context_tokens = service.bus.header.model.context_tokens
        tokens = min(2 * _long_context_tokens(service), context_tokens - 100)
    # The KV cache holds two of the three conversations, so the first is offloaded.
    with harness.serving(kv_tokens=2 * tokens + 1024, speculates=False) as service:
        conversations = [harness.random_tokens(tokens) for _ in range(3)]
        for conversation in conversations:
            TimedStream(service, conversation, 1).result()
        bystander = TimedStream(service, harness.random_tokens(20), ENDLESS_TOKENS)
        bystander.first_token_s()
        restored = TimedStream(service, conversations[0], 4)
        cached = restored.result().cached_tokens
        service.cancel(bystander.id, "client")
        step_s = bystander.step_s()
        token_gap_s = service.bus.header.settings.token_gap_s
    text = f"{cached} of {tokens} tokens were restored, in {restored.first_token_s():.2f} s"
    yield cached > tokens / 2, text
    stall_s = max(after - before for before, after in pairwise(bystander.token_times))
    allowed_s = 2 * (step_s + max(token_gap_s, step_s))
    yield stall_s <= allowed_s, f"another stream stalled for at most {1000 * stall_s:.0f} ms"


def experts_on_the_cpu(harness: GpuHarness) -> Iterator[Check]:
    """Check that a model with experts in host memory gets large steps, and a cost for uploads."""
    if not gpus():
        return
    path = harness.folder / "experts.gguf"
    architectures.write_random_model(path, architectures.mixture_of_experts(4, 4096))
    layout = MemoryLayout(8192, (5,), cpu_expert_layers=4)
    with (
        mock.patch.object(device_layout, "choose_layout", return_value=layout),
        harness.serving(model=str(path)) as service,
    ):
        ttft_s = TimedStream(service, [100] * 4096, 1).first_token_s()
        step_tokens = service.bus.header.settings.step_tokens or 0
        upload_s = service.bus.header.cost.upload_s
    text = f"a step takes up to {step_tokens} tokens, and {1000 * upload_s:.1f} ms for its upload"
    yield step_tokens >= 2048 and upload_s > 0, f"{text}; 4096 tokens took {ttft_s:.2f} s"


def second_model(harness: GpuHarness) -> Iterator[Check]:
    """Check that a second model fits on the GPU when the two KV caches are sized together."""
    if not gpus():
        return
    path = harness.folder / "second.gguf"
    architectures.write_random_model(path, architectures.full_attention(8, 16384))
    specs = [ModelSpec(harness.options), ModelSpec(replace(harness.options, model=str(path)))]
    with ExitStack() as stack:
        for model in CatalogBuilder(survey=harness.survey).build(specs, None).models:
            engine, _ = open_engine(model.options, model.codec)
            stack.enter_context(closing(engine))
    second = engine.info
    text = f"beside the first, {second.gpu_layers} of its {second.layers} layers are offloaded"
    yield second.gpu_layers == second.layers, text


def graph_replay(harness: GpuHarness) -> Iterator[Check]:
    """Check that the warm-up times replayed CUDA graphs, and that drafts seldom change a graph."""
    decode_steps: list[tuple[int, float]] = []  # Each has its rows and its time.
    real_execute = LlamaEngine.execute

    def recording_execute(engine: LlamaEngine, plan: StepPlan) -> StepResult:
        result = real_execute(engine, plan)
        if plan.batch and not plan.work.prefill:
            decode_steps.append((plan.work.decodes, result.engine_s))
        return result

    with (
        mock.patch.object(LlamaEngine, "execute", recording_execute),
        harness.serving(kv_tokens=8192) as service,
    ):
        cost = service.bus.header.cost
        decode_steps.clear()
        TimedStream(service, harness.random_tokens(2), 60).result()
        steady_s = statistics.median(seconds for rows, seconds in decode_steps if rows == 1)
        decode_steps.clear()
        repeating = [
            TimedStream(service, harness.random_tokens(2), 1000, logit_bias={400: 100})
            for _ in range(2)
        ]
        for stream in repeating:
            stream.result()

    has_graphs = bool(cost.reshape_s)  # Without graphs there is nothing to pass.
    warm_up_s = cost.decode_step_s(1, 30)
    agrees = 0.75 < warm_up_s / steady_s < 1.33
    times = f"{1000 * warm_up_s:.2f} ms for a step, which takes {1000 * steady_s:.2f}"
    yield agrees if has_graphs else None, f"the warm-up says {times}"
    reshapes = sum(1 for before, after in pairwise(decode_steps) if before[0] != after[0])
    is_steady = reshapes <= 10 + len(decode_steps) / 4
    text = f"on repeated text, {reshapes} of {len(decode_steps)} steps changed their shape"
    yield is_steady if has_graphs else None, text
