"""The time that a step spends outside `llama_decode`, with 32 streams over HTTP.

The model is one layer of random weights with a vocabulary of 128,256, on one thread. So the other
core is free, as it is beside a GPU.
"""

from __future__ import annotations

import json
import multiprocessing
import random
import selectors
import socket
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest import mock

from benchmarks.synthetic_models.gguf_writer import LlamaShape, write_quantized_model
from iq_console.server.commands import Stop
from iq_console.server.lifecycle import Server
from iq_console.server.options import ServerOptions
from scheduler.backends.engine_factory import EngineOptions
from scheduler.backends.llama.bindings import llama
from scheduler.backends.llama.devices import gpus
from scheduler.core.settings import Settings
from scheduler.task import Caller, SamplingParams, Task

SHAPE = LlamaShape(1, 256, 4, 2, 256, 128256, 131072)
_STREAMS = 32
_ANSWER_TOKENS = 4000
_SETTLING_STEPS = 40
_LOT = 50


@dataclass(frozen=True)
class Case:
    label: str
    prompt_tokens: int = 50
    queued: int = 0
    steps: int = 200
    knobs: tuple[tuple[str, object], ...] = ()


CASES = (
    Case("Default sampling"),
    Case("Prompts of 2,000 tokens", prompt_tokens=2000),
    # Long enough for a snapshot, and a ranking of the whole queue.
    Case("10,000 queued", queued=10_000, steps=1000),
    Case("Penalties", knobs=(("repeat_penalty", 1.1), ("presence_penalty", 1.5))),
    Case("Five log-probabilities", knobs=(("logprobs", True), ("top_logprobs", 5))),
)


def _read_streams(address: str, case: Case) -> None:
    """It parses nothing, so that it takes little of the cores."""
    host, _, port = address.partition(":")
    selector = selectors.DefaultSelector()
    draw = random.Random(0)
    for _ in range(_STREAMS):
        text = "".join(draw.choices("abcdefghijklmnopqrstuvwxyz", k=case.prompt_tokens))
        fields = {"max_tokens": _ANSWER_TOKENS, "ignore_eos": True, "stream": True}
        messages = [{"role": "user", "content": text}]
        body = json.dumps({"messages": messages, **fields, **dict(case.knobs)})
        head = f"POST /v1/chat/completions HTTP/1.1\r\nhost: {address}\r\n"
        head += f"content-type: application/json\r\ncontent-length: {len(body)}\r\n\r\n"
        connection = socket.create_connection((host, int(port)))
        connection.sendall((head + body).encode())
        selector.register(connection, selectors.EVENT_READ, connection)
    while all(key.data.recv(1 << 16) for key, _ in selector.select()):
        time.sleep(0.005)


class _Decodes:
    """Stands in for `llama_decode`, and adds up the processor time of the real one."""

    def __init__(self) -> None:
        self._real = llama.llama_decode
        self.count = 0
        self.seconds = 0.0
        self.latest = (0.0, 0.0, 0.0, 0.0)
        self._on_gpu = bool(gpus())

    def __call__(self, context: Any, batch: Any) -> int:
        self.latest = (self.count, self.seconds, time.perf_counter(), time.process_time())
        began = time.thread_time()
        status: int = self._real(context, batch)
        self.count = self.count + 1
        self.seconds = self.seconds + time.thread_time() - began
        if self._on_gpu:
            began = time.perf_counter()
            llama.llama_synchronize(context)
            self.seconds += time.perf_counter() - began
        return status

    def after(self, steps: int) -> tuple[float, ...]:
        until = self.count + steps
        seen = -1
        while seen != self.count < until:  # it stands still once the streams have ended
            seen = self.count
            time.sleep(2.0)
        return self.latest


def measure(model: Path, case: Case, state_dir: Path) -> str:
    pool = _STREAMS * (case.prompt_tokens + _ANSWER_TOKENS + 50)
    engine = EngineOptions(model=str(model), slots=_STREAMS, kv_tokens=pool, threads=1)
    settings = Settings(slots=_STREAMS)
    options = ServerOptions(
        state_dir=state_dir, engine=engine, settings=settings, port=0, predictor="prompt-length"
    )
    with mock.patch.object(llama, "llama_decode", decodes := _Decodes()):
        (server := Server(options)).start()
        service = server.service
        client = multiprocessing.get_context("spawn").Process(
            target=_read_streams, args=(service.bus.header.address, case), daemon=True
        )
        client.start()
        live = service.bus.request_log.live
        while sum(record.generated > 0 for record in list(live.values())) < _STREAMS:
            time.sleep(0.2)
        # They declare a length beyond the streams', so none takes a stream's slot.
        sampling = SamplingParams(ignore_eos=True)
        tokens = list(range(300, 350))
        waiting = Task(tokens=tokens, sampling=sampling, caller=Caller(origin="api"))
        for _ in range(0, case.queued, _LOT):
            service.submit([waiting] * _LOT)
            time.sleep(0.05)
        while len(live) < _STREAMS + case.queued:
            time.sleep(0.2)
        before = decodes.after(_SETTLING_STEPS)
        after = decodes.after(case.steps)
        steps, decode_s, wall_s, cpu_s = (b - a for a, b in zip(before, after, strict=True))
        streaming = sum(record.generated > 0 for record in list(live.values()))
        client.kill()
        server.send(Stop(0))
        server.stopped.wait()
    if streaming != _STREAMS:
        raise RuntimeError(f"{streaming} requests had begun, and not {_STREAMS}")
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
