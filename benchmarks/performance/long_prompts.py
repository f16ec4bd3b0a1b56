"""A thousand conversations of 100,000 tokens: the scheduler's time, and a stream beside a turn.

The first part is the core alone, on the wall clock, with SIMULATED steps. The second is a server
with the 135M model's tokenizer and template, and the MOCK's steps, which stand in for a GPU's.
"""

from __future__ import annotations

import json
import math
import statistics
import tempfile
import threading
import time
from collections.abc import Callable
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any
from unittest import mock

import httpx
import numpy as np

from benchmarks.harness.servers import SMALL_MODEL
from iq_console.server import commands
from iq_console.server.lifecycle import Server
from iq_console.server.options import ServerOptions
from scheduler.backends import engine_factory
from scheduler.backends import mock as mock_engine
from scheduler.backends.llama.tokenizer.codec import LlamaCodec
from scheduler.core.cost_model import GPU_PRIOR, CostModel
from scheduler.core.kvcache.usage_report import cache_usage
from scheduler.core.length_distribution import PRIOR_LENGTHS
from scheduler.core.settings import CACHED_PREFIXES, Settings
from scheduler.models.sources.pull import pull
from scheduler.simulation.simulator import SimulatedRequest, Simulation, TextBlocks
from workloads.traffic.synthetic_agents import filler_text

_CONVERSATIONS = 1000
_TOKENS = 100_000
_SYSTEM = 10_000
_TURNS = 3
_POOL = 1 << 20


def _turns(agent: int) -> list[SimulatedRequest]:
    blocks = TextBlocks(
        np.array([0, 1 + agent], np.intc), np.array([_SYSTEM, 2 * _TOKENS], np.intc)
    )
    return [
        SimulatedRequest(
            agent * 0.01,
            _TOKENS + 500 * turn,
            50,
            PRIOR_LENGTHS,
            think_s=10.0 if turn else None,
            blocks=blocks,
            calls_tool=True,
        )
        for turn in range(_TURNS)
    ]


def steps(host_tokens: int) -> None:
    """A step's time is that of all the calls into the replica's scheduler since the step before."""
    settings = Settings(
        slots=8,
        kv_tokens=_POOL,
        host_tokens=host_tokens,
        cached_prefixes=CACHED_PREFIXES,
        step_tokens=2048,
    )
    # Prompts are read quickly, so that the steps which only read, and cost least, are few.
    cost = CostModel(GPU_PRIOR.decode_s, prefill_s=1e-5, copy_s=1e-6)
    simulation = Simulation([r for a in range(_CONVERSATIONS) for r in _turns(a)], settings, cost)
    scheduler = simulation.replicas["1"].schedulers[""]
    spent = [0.0]

    def timed(call: Callable[..., Any], *arguments: Any) -> Any:
        began = time.perf_counter()
        result = call(*arguments)
        spent[-1] += time.perf_counter() - began
        return result

    for name in ("obey", "plan", "apply", "take_tally"):
        setattr(scheduler, name, partial(timed, getattr(scheduler, name)))
    while simulation.request_log.totals["completed"] < _CONVERSATIONS * _TURNS:
        busy = bool(simulation.request_log.live)
        simulation.step(simulation.now + 1e-9 if busy else math.inf)  # one step at a time
        spent += [0.0] * busy
    spent.append(0.0)
    timed(cache_usage, scheduler.view.kv_cache)
    mean, p99, most = 1000 * np.array([np.mean(spent[:-1]), *np.percentile(spent[:-1], [99, 100])])
    records = simulation.request_log.records()
    hits = sum(r.cached_tokens for r in records) / sum(r.arrival.prompt_tokens for r in records)
    print(
        f"host memory of {host_tokens:,} tokens, {len(records)} turns, {hits:.0%} cached: "
        f"a step takes {mean:.3f} ms, {p99:.2f} at p99, {most:.0f} at most; "
        f"each second's census {1000 * spent[-1]:.1f} ms",
        flush=True,
    )


def _watch(url: str, times: list[float], over: threading.Event) -> None:
    body = {"prompt": "Go on.", "ignore_eos": True, "stream": True, "logit_bias": {}}
    with httpx.stream("POST", f"{url}/v1/completions", json=body, trust_env=False) as response:
        for line in response.iter_lines():
            if over.is_set():
                return
            if line.startswith("data:"):
                times.append(time.perf_counter())


def stream_beside_turns() -> None:
    codec = LlamaCodec(pull(SMALL_MODEL))
    codec.pieces = [b"x"] * len(codec.pieces)
    free_prompts = CostModel(GPU_PRIOR.decode_s)  # so that only preparing a turn can delay a token
    with (
        tempfile.TemporaryDirectory() as state,
        mock.patch.object(engine_factory, "MockCodec", lambda: codec),
        mock.patch.object(mock_engine, "GPU_PRIOR", free_prompts),
        mock.patch.object(mock_engine.MockEngine, "step_tokens", _POOL),
    ):
        engine = engine_factory.EngineOptions(model="mock", kv_tokens=_POOL)
        server = Server(
            ServerOptions(state_dir=Path(state), engine=engine, port=0, predictor="prompt-length")
        )
        server.start()
        url = f"http://{server.service.bus.header.address}"
        times = [0.0]
        over = threading.Event()
        roles = ("user", "assistant")
        chat = [{"role": roles[n % 2], "content": filler_text(n, 245)} for n in range(441)]
        bodies = [json.dumps({"messages": chat[:n], "max_tokens": 1}) for n in range(401, 442, 2)]
        watcher = threading.Thread(target=_watch, args=(url, times, over))
        with httpx.Client(base_url=url, timeout=60, trust_env=False) as client:
            watcher.start()
            time.sleep(3)
            spans = []
            for body in bodies:
                began = time.perf_counter()
                usage = client.post("/v1/chat/completions", content=body).json()["usage"]
                spans.append((began, time.perf_counter()))
                time.sleep(0.5)
        over.set()
        watcher.join()
        server.send(commands.Stop(0))
        server.stopped.wait()

    def longest_gap_ms(start: float, end: float) -> float:
        return 1000 * max(b - a for a, b in pairwise(times) if a and b > start and a < end)

    quiet = [longest_gap_ms(end + 0.2, end + 0.3) for _, end in spans]
    first, *later = (longest_gap_ms(*span) for span in spans)
    took = [1000 * (end - start) for start, end in spans]
    print(
        f"turns of {usage['prompt_tokens']:,} tokens take {took[0]:.0f} ms at first, and then "
        f"{statistics.median(took[1:]):.0f}. The stream's longest gap is {first:.0f} ms in the "
        f"first, {statistics.median(later):.0f} in a later one ({max(later):.0f} at worst), and "
        f"{statistics.median(quiet):.0f} between them ({max(quiet):.0f} at worst)."
    )


if __name__ == "__main__":
    for host_tokens in (128 << 20, 16 << 20):
        steps(host_tokens)
    stream_beside_turns()
