"""Starts the engines and servers of the GPU checks, which all share one copy of the weights."""

from __future__ import annotations

import dataclasses
import multiprocessing
import random
import tempfile
import threading
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any
from unittest import mock

from benchmarks.harness.servers import run_server_in_process
from iq_console.server.options import ServerOptions
from scheduler.backends.interface import EngineOptions
from scheduler.backends.llama.bindings import llama
from scheduler.backends.llama.devices import gpus
from scheduler.backends.llama.engine import LlamaEngine
from scheduler.backends.llama.loading import device_layout
from scheduler.backends.llama.loading.memory_profiler import MemoryProfiler
from scheduler.backends.llama.tokenizer.codec import LlamaCodec
from scheduler.core.settings import MAX_SLOTS, Settings
from scheduler.models.hardware.host_memory_limits import HostMemoryBudget
from scheduler.models.sizing.fit_to_memory import LoadOptions, MemoryLayout
from scheduler.serving.registry.fetch_and_size_model import measure_available_memory
from scheduler.serving.requests.request_state import RequestResult, RequestUpdate
from scheduler.serving.service import Service
from scheduler.task import SamplingParams, Task
from workloads.traffic.http_benchmark import BenchResult, BenchTarget
from workloads.traffic.send_schedule import TrafficSpec
from workloads.workload_row import WorkloadRow

# A check is whether it passed, and a line for the report. None marks a figure with no verdict.
Check = tuple[bool | None, str]
ENDLESS_TOKENS = 1 << 20
_TIMEOUT_S = 300


class GpuHarness:
    """The model under test, with the options that `iq-console --model PATH` would give it."""

    def __init__(self, path: Path, folder: Path, llama_server: str | None = None) -> None:
        self.path = path
        self.folder = folder
        self.llama_server = llama_server
        self.options = EngineOptions(model=str(path), slots=MAX_SLOTS, auto_slots=True)
        self.codec = LlamaCodec(path)
        self.survey = measure_available_memory(HostMemoryBudget())
        self.layout = MemoryLayout(0)  # The first load replaces this with the layout that it chose.
        # The `batch` check leaves its burst's answer lengths and mean latency here, for `peer`.
        self.burst: tuple[list[int], float] | None = None
        self._rng = random.Random(0)
        self._weights: Any = None
        # Clients run in another process, so that they do not take the server's GIL.
        self._client = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))

    @contextmanager
    def keeping_weights(self) -> Iterator[None]:
        """Patch the loader so that the weights are loaded once, and reused by every later load."""
        real_open = MemoryProfiler.open_with_layout
        real_choose_layout = device_layout.choose_layout
        real_free = llama.llama_model_free

        def open_once(profiler: MemoryProfiler, layout: MemoryLayout, weights: bool) -> Any:
            if not weights or profiler.path != self.path:
                return real_open(profiler, layout, weights)
            if self._weights is None:
                self._weights = real_open(profiler, layout, weights)
                self.layout = layout
            return self._weights

        def keep_layout(
            profiler: MemoryProfiler,
            options: LoadOptions,
            device_bytes: Sequence[int] | None = None,
        ) -> MemoryLayout:
            if self._weights is None or profiler.path != self.path:
                return real_choose_layout(profiler, options, device_bytes)
            kv_tokens = options.kv_tokens or self.layout.kv_tokens
            if self.layout.layers_per_device:  # No larger KV cache fits on the GPU.
                kv_tokens = min(kv_tokens, self.layout.kv_tokens)
            return dataclasses.replace(self.layout, kv_tokens=kv_tokens)

        def free_other_models(model: Any) -> None:
            if model != self._weights:
                real_free(model)

        with (
            mock.patch.object(MemoryProfiler, "open_with_layout", open_once),
            mock.patch.object(device_layout, "choose_layout", keep_layout),
            mock.patch.object(llama, "llama_model_free", free_other_models),
        ):
            yield
        if self._weights is not None:
            real_free(self._weights)

    def close(self) -> None:
        self._client.shutdown()

    def send_burst(self, url: str, rows: Sequence[WorkloadRow]) -> BenchResult:
        """Send these requests over HTTP all at once, and wait for their answers."""
        target = BenchTarget(url, ignore_eos=True)
        return self._client.submit(target.run, rows, TrafficSpec(), 0).result()

    def random_tokens(self, count: int) -> list[int]:
        return self._rng.choices(range(300, min(4000, len(self.codec.pieces))), k=count)

    def engine(self, **changes: Any) -> closing[LlamaEngine]:
        """Open a bare engine on the model, with these changes to its options."""
        options = dataclasses.replace(self.options, **changes)
        if options.auto_slots:
            with closing(MemoryProfiler(self.path, gpus(), options.kv_type)) as profiler:
                slots = device_layout.max_slots_within(
                    profiler, options, self.survey.budget_bytes, self.survey.on_gpu
                )
            options = dataclasses.replace(options, slots=slots)
        return closing(LlamaEngine(options, self.codec))

    @contextmanager
    def serving(self, policy: str = "boost", **changes: Any) -> Iterator[Service]:
        """Run a server on the model in this process, with these changes to its engine's options."""
        options = ServerOptions(
            state_dir=Path(tempfile.mkdtemp(dir=self.folder)),
            engine=dataclasses.replace(self.options, **changes),
            settings=Settings(policy=policy, max_stall_s=30),
            port=0,
            predictor="prompt-length",
            max_output_tokens=ENDLESS_TOKENS,
        )
        with run_server_in_process(options) as server:
            yield server.service


def small_engine(path: Path, **options: Any) -> closing[LlamaEngine]:
    """Open a bare engine on one thread, for a small model other than the one under test."""
    engine_options = EngineOptions(model=str(path), threads=1, **options)
    return closing(LlamaEngine(engine_options, LlamaCodec(path)))


class TimedStream:
    """Submits a request with a fixed answer length, and records when each token arrives."""

    def __init__(self, service: Service, prompt: list[int], length: int, **sampling: Any) -> None:
        self.token_times: list[float] = []
        self._result: RequestResult | None = None
        self._started = threading.Event()
        self._ended = threading.Event()
        self._sent_at = time.perf_counter()
        params = SamplingParams(ignore_eos=True, **sampling)
        task = Task(tokens=prompt, sampling=params, max_tokens=length, streams=True)
        (self.id,) = service.submit([task], self._on_update)

    def _on_update(self, _index: int, update: RequestUpdate) -> None:
        self.token_times += [time.perf_counter()] * len(update.tokens)
        if update.tokens or update.result:
            self._started.set()
        if update.result:
            self._result = update.result
            self._ended.set()

    def first_token_s(self) -> float:
        """Wait for the first token, and return the time that it took."""
        if not (self._started.wait(_TIMEOUT_S) and self.token_times):
            raise RuntimeError(f"a request gave no token: {self._result}")
        return self.token_times[0] - self._sent_at

    def result(self) -> RequestResult:
        """Wait for the request to end, and return its result."""
        if not self._ended.wait(_TIMEOUT_S) or self._result is None:
            raise RuntimeError("a request did not end")
        return self._result

    def step_s(self) -> float:
        """Wait for the request to end, and return its mean inter-token latency."""
        self.result()
        return (self.token_times[-1] - self.token_times[0]) / (len(self.token_times) - 1)
