"""Servers in this process, one after another, that all use one copy of the model's weights."""

from __future__ import annotations

import dataclasses
import multiprocessing
import random
import tempfile
import threading
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import Any
from unittest import mock

from iq_console.server.commands import Stop
from iq_console.server.lifecycle import Server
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
from scheduler.serving.registry.model_opener import survey_local_memory
from scheduler.serving.requests.request_state import RequestResult, RequestUpdate
from scheduler.serving.service import Service
from scheduler.task import SamplingParams, Task
from workloads.traffic.http_benchmark import BenchResult, BenchTarget
from workloads.traffic.send_schedule import TrafficSpec
from workloads.workload_row import WorkloadRow

Check = tuple[bool | None, str]  # None is a figure, with nothing to pass.
_LONGEST_WAIT_S = 300


class GpuHarness:
    """`options` are those of `iq-console --model PATH`."""

    def __init__(self, path: Path, folder: Path, peer: str | None = None) -> None:
        self.path = path
        self.folder = folder
        self.peer = peer
        self.options = EngineOptions(model=str(path), slots=MAX_SLOTS, auto_slots=True)
        self.codec = LlamaCodec(path)
        self.survey = survey_local_memory(HostMemoryBudget())
        self.layout = MemoryLayout(0)  # As the first load chose it.
        self.burst: tuple[list[int], float] | None = None  # Its lengths, and our mean latency.
        self._draw = random.Random(0)
        self._weights: Any = None
        # Clients run in another process, so that they do not take the server's GIL.
        self._client = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))

    @contextmanager
    def keeping_weights(self) -> Iterator[None]:
        open_ = MemoryProfiler.open_with_layout
        lay_out = device_layout.choose_layout
        free = llama.llama_model_free

        def open_once(profiler: MemoryProfiler, layout: MemoryLayout, weights: bool) -> Any:
            if not weights or profiler.path != self.path:
                return open_(profiler, layout, weights)
            if self._weights is None:
                self._weights = open_(profiler, layout, weights)
                self.layout = layout
            return self._weights

        def as_loaded(
            profiler: MemoryProfiler, wishes: LoadOptions, rooms: Sequence[int] | None = None
        ) -> MemoryLayout:
            if self._weights is None or profiler.path != self.path:
                return lay_out(profiler, wishes, rooms)
            pool = wishes.kv_tokens or self.layout.kv_tokens
            if self.layout.layers_per_device:  # No larger pool fits the device.
                pool = min(pool, self.layout.kv_tokens)
            return dataclasses.replace(self.layout, kv_tokens=pool)

        def free_others(model: Any) -> None:
            if model != self._weights:
                free(model)

        with ExitStack() as stack:
            stack.enter_context(mock.patch.object(MemoryProfiler, "open_with_layout", open_once))
            stack.enter_context(mock.patch.object(device_layout, "choose_layout", as_loaded))
            stack.enter_context(mock.patch.object(llama, "llama_model_free", free_others))
            yield
        if self._weights is not None:
            free(self._weights)

    def close(self) -> None:
        self._client.shutdown()

    def send(self, url: str, rows: Sequence[WorkloadRow]) -> BenchResult:
        return self._client.submit(
            BenchTarget(url, ignore_eos=True).run, rows, TrafficSpec(), 0
        ).result()

    def tokens(self, count: int) -> list[int]:
        return self._draw.choices(range(300, min(4000, len(self.codec.pieces))), k=count)

    def engine(self, **changes: Any) -> closing[LlamaEngine]:
        options = dataclasses.replace(self.options, **changes)
        if options.auto_slots:
            with closing(MemoryProfiler(self.path, gpus(), options.kv_type)) as sizer:
                room = self.survey.budget_bytes, self.survey.on_gpu
                options = dataclasses.replace(
                    options, slots=device_layout.max_slots_within(sizer, options, *room)
                )
        return closing(LlamaEngine(options, self.codec))

    @contextmanager
    def serving(self, policy: str = "boost", **changes: Any) -> Iterator[Service]:
        options = ServerOptions(
            state_dir=Path(tempfile.mkdtemp(dir=self.folder)),
            engine=dataclasses.replace(self.options, **changes),
            settings=Settings(policy=policy, max_stall_s=30),
            port=0,
            predictor="prompt-length",
            ceiling=1 << 20,
        )
        (server := Server(options)).start()
        try:
            while not server.service.ready:
                time.sleep(0.05)
            yield server.service
        finally:
            server.send(Stop(0))
            server.stopped.wait()


def small_engine(path: Path, **wishes: Any) -> closing[LlamaEngine]:
    return closing(
        LlamaEngine(EngineOptions(model=str(path), threads=1, **wishes), LlamaCodec(path))
    )


class TimedStream:
    """A request of a set length, and the times at which its tokens came."""

    def __init__(self, service: Service, prompt: list[int], length: int, **sampling: Any) -> None:
        self.times: list[float] = []
        self._result: RequestResult | None = None
        self._begun = threading.Event()
        self._ended = threading.Event()
        self.sent_s = time.perf_counter()
        knobs = SamplingParams(ignore_eos=True, **sampling)
        task = Task(tokens=prompt, sampling=knobs, max_tokens=length, streams=True)
        (self.id,) = service.submit([task], self._hear)

    def _hear(self, _: int, update: RequestUpdate) -> None:
        self.times += [time.perf_counter()] * len(update.tokens)
        if update.tokens or update.result:
            self._begun.set()
        if update.result:
            self._result = update.result
            self._ended.set()

    def first_token_s(self) -> float:
        if not (self._begun.wait(_LONGEST_WAIT_S) and self.times):
            raise RuntimeError(f"a request gave no token: {self._result}")
        return self.times[0] - self.sent_s

    def result(self) -> RequestResult:
        if not self._ended.wait(_LONGEST_WAIT_S) or self._result is None:
            raise RuntimeError("a request did not end")
        return self._result

    def step_s(self) -> float:
        self.result()
        return (self.times[-1] - self.times[0]) / (len(self.times) - 1)
