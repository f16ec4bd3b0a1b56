"""Measures what prompts of 100,000 tokens cost the scheduler, and a stream that runs beside them.

The first part times the scheduler alone, on 1,000 conversations with SIMULATED steps. The second is
a server with the 135M model's tokenizer and template, whose MOCK steps stand in for a GPU's.
"""

from __future__ import annotations

import json
import math
import statistics
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any
from unittest import mock

import httpx
import numpy as np

from benchmarks.harness.servers import SMALL_MODEL, run_server_in_process
from iq_console.server.options import ServerOptions
from scheduler.backends import engine_factory
from scheduler.backends import mock as mock_engine
from scheduler.backends.llama.tokenizer.codec import LlamaCodec
from scheduler.core.cost_model import GPU_PRIOR, CostModel
from scheduler.core.kvcache.usage_by_conversation import cache_usage
from scheduler.core.length_distribution import PRIOR_LENGTHS
from scheduler.core.settings import CACHED_PREFIXES, Settings
from scheduler.models.sources.pull import pull
from scheduler.simulation.simulator import SimulatedRequest, Simulation, TextBlocks
from workloads.traffic.synthetic_agents import filler_text

_CONVERSATIONS = 1000
_PROMPT_TOKENS = 100_000
_SYSTEM_TOKENS = 10_000
_TURNS = 3
_KV_TOKENS = 1 << 20
# The time of these methods of a replica's scheduler is what a step costs.
_TIMED_METHODS = ("handle", "schedule", "apply", "take_stats")


def _conversation(index: int) -> list[SimulatedRequest]:
    """Return the turns of one conversation. All conversations share their system prompt."""
    block_ids = np.array([0, 1 + index], np.intc)
    block_tokens = np.array([_SYSTEM_TOKENS, 2 * _PROMPT_TOKENS], np.intc)
    return [
        SimulatedRequest(
            index * 0.01,
            _PROMPT_TOKENS + 500 * turn,
            50,
            PRIOR_LENGTHS,
            think_s=10.0 if turn else None,
            blocks=TextBlocks(block_ids, block_tokens),
            calls_tool=True,
        )
        for turn in range(_TURNS)
    ]


def scheduler_time(host_tokens: int) -> None:
    """Simulate the conversations one step at a time, and print the scheduler's time for a step."""
    settings = Settings(
        slots=8,
        kv_tokens=_KV_TOKENS,
        host_tokens=host_tokens,
        cached_prefixes=CACHED_PREFIXES,
        step_tokens=2048,
    )
    # Prefill is made fast, since its steps are the cheapest to schedule and would lower the mean.
    cost = CostModel(GPU_PRIOR.decode_s, prefill_s=1e-5, copy_s=1e-6)
    requests = [turn for index in range(_CONVERSATIONS) for turn in _conversation(index)]
    simulation = Simulation(requests, settings, cost)
    scheduler = simulation.replicas["1"].schedulers[""]
    step_ms = [0.0]

    def timed(method: Callable[..., Any], *arguments: Any) -> Any:
        started = time.perf_counter()
        result = method(*arguments)
        step_ms[-1] += 1000 * (time.perf_counter() - started)
        return result

    for name in _TIMED_METHODS:
        setattr(scheduler, name, partial(timed, getattr(scheduler, name)))
    while simulation.request_log.totals["completed"] < len(requests):
        if simulation.request_log.live:
            simulation.step(simulation.now + 1e-9)  # So near a limit allows only one step.
            step_ms.append(0.0)
        else:
            simulation.step(math.inf)
    started = time.perf_counter()
    cache_usage(scheduler.view.kv_cache)
    usage_report_ms = 1000 * (time.perf_counter() - started)

    records = simulation.request_log.records()
    hits = sum(r.cached_tokens for r in records) / sum(r.arrival.prompt_tokens for r in records)
    print(
        f"host memory of {host_tokens:,} tokens, {len(records)} turns, {hits:.0%} cached: "
        f"a step takes {np.mean(step_ms):.3f} ms, {np.percentile(step_ms, 99):.2f} at p99, "
        f"{max(step_ms):.0f} at most; each second's cache report {usage_report_ms:.1f} ms",
        flush=True,
    )


@contextmanager
def _mock_server_with_real_tokenizer() -> Iterator[str]:
    """Yield the URL of a mock whose prefill is free, so only preparing a turn can delay a token."""
    codec = LlamaCodec(pull(SMALL_MODEL))
    codec.pieces = [b"x"] * len(codec.pieces)
    with (
        tempfile.TemporaryDirectory() as state_dir,
        mock.patch.object(engine_factory, "MockCodec", lambda: codec),
        mock.patch.object(mock_engine, "GPU_PRIOR", CostModel(GPU_PRIOR.decode_s)),
        mock.patch.object(mock_engine.MockEngine, "step_tokens", _KV_TOKENS),
    ):
        engine = engine_factory.EngineOptions(model="mock", kv_tokens=_KV_TOKENS)
        options = ServerOptions(
            state_dir=Path(state_dir), engine=engine, port=0, predictor="prompt-length"
        )
        with run_server_in_process(options) as server:
            yield f"http://{server.service.bus.header.address}"


def _record_token_times(url: str, token_times: list[float], stop: threading.Event) -> None:
    body = {"prompt": "Go on.", "ignore_eos": True, "stream": True, "logit_bias": {}}
    with httpx.stream("POST", f"{url}/v1/completions", json=body, trust_env=False) as response:
        for line in response.iter_lines():
            if stop.is_set():
                return
            if line.startswith("data:"):
                token_times.append(time.perf_counter())


def stream_beside_turns() -> None:
    """Send the turns of one long chat, and print the gaps that they cause in another stream."""
    roles = ("user", "assistant")
    chat = [{"role": roles[n % 2], "content": filler_text(n, 245)} for n in range(441)]
    bodies = [json.dumps({"messages": chat[:n], "max_tokens": 1}) for n in range(401, 442, 2)]
    token_times: list[float] = []
    turns = []  # Each has its start and its end.
    stop = threading.Event()
    with (
        _mock_server_with_real_tokenizer() as url,
        httpx.Client(base_url=url, timeout=60, trust_env=False) as client,
    ):
        stream = threading.Thread(target=_record_token_times, args=(url, token_times, stop))
        stream.start()
        time.sleep(3)
        for body in bodies:
            started = time.perf_counter()
            usage = client.post("/v1/chat/completions", content=body).json()["usage"]
            turns.append((started, time.perf_counter()))
            time.sleep(0.5)
        stop.set()
        stream.join()

    def longest_gap_ms(start: float, end: float) -> float:
        return 1000 * max(b - a for a, b in pairwise(token_times) if b > start and a < end)

    quiet = [longest_gap_ms(end + 0.2, end + 0.3) for _, end in turns]
    first, *later = (longest_gap_ms(start, end) for start, end in turns)
    turn_ms = [1000 * (end - start) for start, end in turns]
    print(
        f"turns of {usage['prompt_tokens']:,} tokens take {turn_ms[0]:.0f} ms at first, and then "
        f"{statistics.median(turn_ms[1:]):.0f}. The stream's longest gap is {first:.0f} ms in the "
        f"first, {statistics.median(later):.0f} in a later one ({max(later):.0f} at worst), and "
        f"{statistics.median(quiet):.0f} between them ({max(quiet):.0f} at worst)."
    )


if __name__ == "__main__":
    for host_tokens in (128 << 20, 16 << 20):
        scheduler_time(host_tokens)
    stream_beside_turns()
