"""Checks each way in which llama.cpp's GPU back ends differ from its CPU's."""

from __future__ import annotations

import statistics
import subprocess
import sys
from collections.abc import Iterator
from contextlib import ExitStack, closing
from dataclasses import replace
from itertools import pairwise
from typing import Any
from unittest import mock

from benchmarks.gpu.harness import Check, GpuHarness, TimedStream, small_engine
from benchmarks.synthetic_models import architectures
from scheduler.backends.engine_factory import open_engine
from scheduler.backends.llama.devices import gpus
from scheduler.backends.llama.engine import LlamaEngine
from scheduler.backends.llama.loading import device_layout
from scheduler.core.settings import MAX_SLOTS
from scheduler.core.step_plan import StepPlan, StepResult
from scheduler.models.sizing.fit_to_memory import MemoryLayout
from scheduler.models.sizing.format_sizes import format_bytes
from scheduler.serving.registry.catalog import ModelSpec
from scheduler.serving.registry.catalog_builder import CatalogBuilder
from scheduler.serving.service import Service

_STREAMS = 6
_LONG_TOKENS = 5000
_PROMPT_TOKENS = 1500
_ANSWER_TOKENS = 400
_FILLING_S = 15.0  # A slow device gets shorter contexts, so that filling the pool takes this long.
_ABORT = """
from scheduler.backends.llama.bindings import native
import ctypes, resource
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
native("ggml_abort", None, ctypes.c_char_p, ctypes.c_int, ctypes.c_char_p)(b"a.c", 1, b"on purpose")
"""


def abort(box: GpuHarness) -> Iterator[Check]:
    ran = subprocess.run([sys.executable, "-c", _ABORT], capture_output=True, text=True)
    yield "llama.cpp aborted: a.c:1: on purpose" in ran.stderr, "the cause of an abort is logged"


def _long_tokens(service: Service) -> int:
    """For each of `_STREAMS` contexts, which leave a quarter of the pool free."""
    header = service.bus.header
    tokens = _LONG_TOKENS
    while tokens > 100 and _STREAMS * header.cost.prompt_s(tokens) > _FILLING_S:
        tokens = tokens * 4 // 5
    return min(tokens, header.settings.kv_tokens // 8, header.model.context_tokens * 5 // 8)


def _serving(box: GpuHarness, **changes: Any) -> Any:
    return box.serving(kv_tokens=12 * _LONG_TOKENS, speculates=False, **changes)


def prompt_beside_streams(box: GpuHarness) -> Iterator[Check]:
    with _serving(box, slots=_STREAMS + 1, auto_slots=False) as service:
        long = _long_tokens(service)
        took_s = []
        prompt = long * _PROMPT_TOKENS // _LONG_TOKENS
        for context in (20, long):
            streams = [TimedStream(service, box.tokens(context), 1 << 20) for _ in range(_STREAMS)]
            for stream in streams:
                stream.first_token_s()
            rounds = [TimedStream(service, box.tokens(prompt), 1).first_token_s() for _ in range(3)]
            took_s.append(statistics.median(rounds))
            for stream in streams:
                service.cancel(stream.id, "client")
                stream.result()
        dense = service.bus.header.cost.dense
    ratio = took_s[1] / took_s[0]
    text = f"{prompt} tokens take {ratio:.2f} times as long beside {_STREAMS} streams of {long}"
    if dense:
        yield None, f"{text} as beside short ones; this back end attends over the whole pool"
    else:
        yield ratio < 2, f"{text} as beside short ones"


def _beside_idle_prefixes(box: GpuHarness, kv_type: str) -> Check:
    with _serving(box, kv_type=kv_type) as service:

        def step_s() -> float:
            return max(
                s.step_s()
                for s in [TimedStream(service, box.tokens(20), _ANSWER_TOKENS) for _ in range(2)]
            )

        empty_s = min(step_s(), step_s())
        long = _long_tokens(service)
        for stream in [TimedStream(service, box.tokens(long), 1) for _ in range(_STREAMS)]:
            stream.result()
        full_s = min(step_s(), step_s())
    times = f"{1000 * full_s:.1f} ms after {_STREAMS * long} tokens were cached"
    text = f"in {kv_type}, a step takes {times}, and {1000 * empty_s:.1f} ms before"
    return full_s < 1.5 * empty_s, text


def idle_prefixes(box: GpuHarness) -> Iterator[Check]:
    yield _beside_idle_prefixes(box, "f16")


def quantized_pool(box: GpuHarness) -> Iterator[Check]:
    yield _beside_idle_prefixes(box, "q8_0")


def sliding_window(box: GpuHarness) -> Iterator[Check]:
    path = architectures.write_random_model(
        box.folder / "windowed.gguf", architectures.sliding_window()
    )
    sizes = []
    for full in (False, True):
        with small_engine(path, kv_tokens=131072, slots=MAX_SLOTS, rewinds=full) as engine:
            sizes.append(sum(place.pool_bytes for place in engine.info.memory))
    text = f"a Gemma-like pool takes {format_bytes(sizes[0])}, and {format_bytes(sizes[1])} with full windows"
    yield 3 * sizes[0] < sizes[1], text


def large_restore(box: GpuHarness) -> Iterator[Check]:
    """Three conversations do not fit the pool, so the first comes back from host memory."""
    with _serving(box) as service:
        context = service.bus.header.model.context_tokens
        tokens = min(2 * _long_tokens(service), context - 100)
    with box.serving(kv_tokens=2 * tokens + 1024, speculates=False) as service:
        chats = [box.tokens(tokens) for _ in range(3)]
        for chat in chats:
            TimedStream(service, chat, 1).result()
        (reader := TimedStream(service, box.tokens(20), 1 << 20)).first_token_s()
        cached = (back := TimedStream(service, chats[0], 4)).result().cached_tokens
        service.cancel(reader.id, "client")
        step_s = reader.step_s()
        gap_s = service.bus.header.settings.token_gap_s
    longest_s = max(after - before for before, after in pairwise(reader.times))
    yield (
        cached > tokens / 2,
        f"{cached} of {tokens} tokens came back, in {back.first_token_s():.2f} s",
    )
    allowed_s = 2 * (step_s + max(gap_s, step_s))
    yield (
        longest_s <= allowed_s,
        f"another stream stood still for at most {1000 * longest_s:.0f} ms",
    )


def experts_on_the_cpu(box: GpuHarness) -> Iterator[Check]:
    if not gpus():
        return
    path = architectures.write_random_model(
        box.folder / "experts.gguf", architectures.mixture_of_experts(4, 4096)
    )
    with (
        mock.patch.object(
            device_layout, "choose_layout", lambda *_: MemoryLayout(8192, (5,), cpu_expert_layers=4)
        ),
        box.serving(model=str(path)) as service,
    ):
        took_s = TimedStream(service, [100] * 4096, 1).first_token_s()
        rows = service.bus.header.settings.step_tokens
        upload_s = service.bus.header.cost.upload_s
    text = f"a step takes up to {rows} tokens, and {1000 * upload_s:.1f} ms for its upload"
    yield (rows or 0) >= 2048 and upload_s > 0, f"{text}; 4096 tokens took {took_s:.2f} s"


def second_model(box: GpuHarness) -> Iterator[Check]:
    """The two are fitted together, so their pools take all but the margin."""
    if not gpus():
        return
    path = architectures.write_random_model(
        box.folder / "second.gguf", architectures.full_attention(8, 16384)
    )
    wishes = [ModelSpec(box.options), ModelSpec(replace(box.options, model=str(path)))]
    listed = CatalogBuilder(survey=box.survey).build(wishes, None).models
    with ExitStack() as stack:
        for served_model in listed:
            second = stack.enter_context(
                closing(open_engine(served_model.options, served_model.codec)[0])
            )
        offloaded = second.info.gpu_layers
        layers = second.info.layers
    yield offloaded == layers, f"beside the first, {offloaded} of its {layers} layers are offloaded"


def graph_replay(box: GpuHarness) -> Iterator[Check]:
    steps: list[tuple[int, float]] = []
    execute = LlamaEngine.execute

    def noting(engine: LlamaEngine, plan: StepPlan) -> StepResult:
        result = execute(engine, plan)
        if plan.batch and not plan.work.prefill:
            steps.append((plan.work.decodes, result.engine_s))
        return result

    with mock.patch.object(LlamaEngine, "execute", noting), box.serving(kv_tokens=8192) as service:
        cost = service.bus.header.cost
        steps.clear()
        TimedStream(service, box.tokens(2), 60).result()
        steady_s = statistics.median(seconds for rows, seconds in steps if rows == 1)
        steps.clear()
        for stream in [
            TimedStream(service, box.tokens(2), 1000, logit_bias={400: 100}) for _ in range(2)
        ]:
            stream.result()
    said_s = cost.decode_step_s(1, 30)
    text = f"the warm-up says {1000 * said_s:.2f} ms for a step, which takes {1000 * steady_s:.2f}"
    yield 0.75 < said_s / steady_s < 1.33 if cost.reshape_s else None, text
    changes = sum(before[0] != after[0] for before, after in pairwise(steps))
    text = f"on repeated text, {changes} of {len(steps)} steps changed their shape"
    yield changes <= 10 + len(steps) / 4 if cost.reshape_s else None, text
