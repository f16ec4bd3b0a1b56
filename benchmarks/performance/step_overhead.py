"""Measures the time that a step spends outside `llama_decode`, with 32 streams over HTTP.

The model is one layer of random weights with a vocabulary of 128,256, and runs on one thread. So
another core is free, as it is beside a GPU.
"""

from __future__ import annotations

import json
import multiprocessing
import random
import selectors
import socket
import tempfile
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

from benchmarks.harness.servers import run_server_in_process
from benchmarks.synthetic_models.gguf_writer import LlamaShape, write_quantized_model
from iq_console.server.options import ServerOptions
from scheduler.backends.engine_factory import EngineOptions
from scheduler.backends.llama.bindings import llama
from scheduler.backends.llama.devices import gpus
from scheduler.core.settings import Settings
from scheduler.serving.service import Service
from scheduler.task import Caller, SamplingParams, Task

SHAPE = LlamaShape(1, 256, 4, 2, 256, 128256, 131072)
_STREAMS = 32
_ANSWER_TOKENS = 4000
_SETTLING_STEPS = 40
_QUEUED_AT_ONCE = 50


@dataclass(frozen=True)
class Case:
    """One condition under which the overhead is measured."""

    label: str
    prompt_tokens: int = 50
    queued: int = 0  # The requests that wait behind the streams.
    steps: int = 200
    sampling: dict[str, object] = field(default_factory=dict)


CASES = (
    Case("Default sampling"),
    Case("Prompts of 2,000 tokens", prompt_tokens=2000),
    # This runs long enough to include a snapshot, and a ranking of the whole queue.
    Case("10,000 queued", queued=10_000, steps=1000),
    Case("Penalties", sampling={"repeat_penalty": 1.1, "presence_penalty": 1.5}),
    Case("Five log-probabilities", sampling={"logprobs": True, "top_logprobs": 5}),
)


def _read_streams(address: str, case: Case) -> None:
    """Open the streams and drain them. Nothing is parsed, so the client takes little CPU time."""
    host, _, port = address.partition(":")
    selector = selectors.DefaultSelector()
    rng = random.Random(0)
    for _ in range(_STREAMS):
        text = "".join(rng.choices("abcdefghijklmnopqrstuvwxyz", k=case.prompt_tokens))
        fields = {"max_tokens": _ANSWER_TOKENS, "ignore_eos": True, "stream": True}
        messages = [{"role": "user", "content": text}]
        body = json.dumps({"messages": messages, **fields, **case.sampling})
        head = f"POST /v1/chat/completions HTTP/1.1\r\nhost: {address}\r\n"
        head += f"content-type: application/json\r\ncontent-length: {len(body)}\r\n\r\n"
        connection = socket.create_connection((host, int(port)))
        connection.sendall((head + body).encode())
        selector.register(connection, selectors.EVENT_READ, connection)
    while all(key.data.recv(1 << 16) for key, _ in selector.select()):
        time.sleep(0.005)


class _Totals(NamedTuple):
    """The running totals at the start of one step."""

    steps: int = 0
    decode_s: float = 0.0
    wall_s: float = 0.0
    cpu_s: float = 0.0


class _TimedDecode:
    """A replacement for `llama_decode` that adds up the time spent in the real function."""

    def __init__(self) -> None:
        self._real_decode = llama.llama_decode
        self._on_gpu = bool(gpus())
        self._steps = 0
        self._decode_s = 0.0
        self._totals = _Totals()

    def __call__(self, context: Any, batch: Any) -> int:
        self._totals = _Totals(
            self._steps, self._decode_s, time.perf_counter(), time.process_time()
        )
        started = time.thread_time()
        status: int = self._real_decode(context, batch)
        self._steps += 1
        self._decode_s += time.thread_time() - started
        if self._on_gpu:
            started = time.perf_counter()
            llama.llama_synchronize(context)
            self._decode_s += time.perf_counter() - started
        return status

    def totals_after(self, steps: int) -> _Totals:
        """Wait for at least this many more steps, or until the streams have ended."""
        target = self._steps + steps
        previous = -1
        while self._steps < target and self._steps != previous:
            previous = self._steps
            time.sleep(2.0)
        return self._totals


def _count_started(service: Service) -> int:
    return sum(1 for record in list(service.bus.request_log.live.values()) if record.generated)


def _fill_queue(service: Service, count: int) -> None:
    """Queue requests that are longer than the streams, so that none takes a stream's slot."""
    sampling = SamplingParams(ignore_eos=True)
    task = Task(tokens=list(range(300, 350)), sampling=sampling, caller=Caller(origin="api"))
    for _ in range(0, count, _QUEUED_AT_ONCE):
        service.submit([task] * _QUEUED_AT_ONCE)
        time.sleep(0.05)
    while len(service.bus.request_log.live) < _STREAMS + count:
        time.sleep(0.2)


def measure(model: Path, case: Case, state_dir: Path) -> str:
    """Run one case on a fresh server, and return a line that describes its overhead."""
    kv_tokens = _STREAMS * (case.prompt_tokens + _ANSWER_TOKENS + 50)
    options = ServerOptions(
        state_dir=state_dir,
        engine=EngineOptions(model=str(model), slots=_STREAMS, kv_tokens=kv_tokens, threads=1),
        settings=Settings(slots=_STREAMS),
        port=0,
        predictor="prompt-length",
    )
    decode = _TimedDecode()
    with mock.patch.object(llama, "llama_decode", decode), run_server_in_process(options) as server:
        service = server.service
        client = multiprocessing.get_context("spawn").Process(
            target=_read_streams, args=(service.bus.header.address, case), daemon=True
        )
        client.start()
        while _count_started(service) < _STREAMS:
            time.sleep(0.2)
        _fill_queue(service, case.queued)
        before = decode.totals_after(_SETTLING_STEPS)
        after = decode.totals_after(case.steps)
        started = _count_started(service)
        client.kill()
    if started != _STREAMS:
        raise RuntimeError(f"{started} requests had started, and not {_STREAMS}")
    steps, decode_s, wall_s, cpu_s = (new - old for old, new in zip(before, after, strict=True))
    return (
        f"{case.label}: {1000 * (wall_s - decode_s) / steps:.2f} ms between steps, "
        f"{1000 * (cpu_s - decode_s) / steps:.2f} ms of all threads' processor time, "
        f"beside {1000 * decode_s / steps:.1f} ms in llama_decode, over {steps:.0f} steps"
    )


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        model = write_quantized_model(Path(folder) / "tiny.gguf", SHAPE)
        for number, case in enumerate(CASES):
            print(measure(model, case, Path(folder) / str(number)), flush=True)


if __name__ == "__main__":
    main()
