"""Two models that do not fit together: simulated, and in real bursts, keys and swaps."""

from __future__ import annotations

import random
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import httpx

from benchmarks.harness.servers import (
    IQ_CONSOLE,
    SMALL_MODEL,
    RunningServer,
    process_status,
    run_server,
)
from benchmarks.synthetic_models.architectures import full_attention, write_random_model
from scheduler.core.cost_model import GPU_PRIOR
from scheduler.core.length_distribution import PRIOR_LENGTHS
from scheduler.core.settings import DEFAULT_MAX_STALL_S, ModelSettings, Settings
from scheduler.models.sources.pull import STARTER_MODELS
from scheduler.simulation.simulator import SimulatedRequest, simulate
from scheduler.telemetry.stats.request_summary import latency_s
from workloads.analysis.run_report import report_run

_NAMES = ("small", "large")
_SWAP_S = 8.0
_RARE = 0.2
_REQUESTS = 1000
_SEEDS = 3


def _traffic(per_s: float, seed: int) -> Iterator[SimulatedRequest]:
    """Nothing is known of an answer's length but the prior."""
    draw = random.Random(seed)
    t = 0.0
    for _ in range(_REQUESTS):
        t += draw.expovariate(per_s)
        tokens = 1 + int(draw.lognormvariate(5, 0.9))
        model = _NAMES[draw.random() < _RARE]
        yield SimulatedRequest(
            t, draw.randint(50, 500), min(tokens, 4096), PRIOR_LENGTHS, model=model
        )


def simulated() -> None:
    models = tuple(ModelSettings(name=name, kv_tokens=32_768, load_s=_SWAP_S) for name in _NAMES)
    for per_s in (0.05, 0.1, 0.15, 0.2, 0.3, 0.5):
        means = {}
        longest = {}
        for policy in ("fifo", "boost"):
            settings = Settings(
                policy=policy, models=models, max_loaded=1, max_stall_s=DEFAULT_MAX_STALL_S
            )
            runs = (
                simulate([*_traffic(per_s, seed)], settings, GPU_PRIOR) for seed in range(_SEEDS)
            )
            records = [record for run in runs for record in run.records()]
            means[policy] = statistics.fmean(map(latency_s, records))
            longest[policy] = max(r.wait_s for r in records if r.arrival.model == _NAMES[1])
        ratio = means["boost"] / means["fifo"]
        print(
            f"SIMULATED {per_s}/s: mean {means['boost']:.1f} s, {ratio:.2f} "
            f"of fifo's; the rarer waits {longest['boost']:.0f} s at most, and under fifo "
            f"{longest['fifo']:.0f} s",
            flush=True,
        )


@contextmanager
def _two(*flags: object) -> Iterator[RunningServer]:
    large = ("--model", f"{_NAMES[1]}={STARTER_MODELS[1]}", "--max-loaded", 1, "--kv-tokens", 2048)
    with run_server(*large, *flags, "--slots", 4, model=f"{_NAMES[0]}={SMALL_MODEL}") as served:
        yield served


def _ask(url: str, model: str, tokens: int, key: str = "none") -> float:
    """The odds of its first token, which tell the two models apart."""
    body = {"model": model, "prompt": "The sea is", "max_tokens": tokens, "ignore_eos": True}
    body |= {"temperature": 0, "logprobs": 1}
    url = f"{url}/v1/completions"
    headers = {"authorization": f"Bearer {key}"}
    reply = httpx.post(url, json=body, headers=headers, timeout=300, trust_env=False)
    [choice] = reply.raise_for_status().json()["choices"]
    return float(choice["logprobs"]["token_logprobs"][0])


def alternating() -> None:
    for policy in ("boost", "fifo"):
        with _two("--policy", policy) as served, ThreadPoolExecutor(24) as pool:
            asked = []
            for number in range(24):
                asked.append(pool.submit(_ask, served.url, _NAMES[number % 2], 16))
                time.sleep(0.1)
            odds = [one.result() for one in asked]
            found = report_run(served.run())
            own = [_ask(served.url, name, 1) for name in _NAMES]
        nearer = [min((0, 1), key=lambda i: abs(own[i] - one)) for one in odds]
        right = sum(which == number % 2 for number, which in enumerate(nearer))
        print(
            f"REAL {policy}: {found.model_loads} loads, mean {found.total.latency.mean:.1f} s; "
            f"{right} of 24 have their own model's odds ({own[0]:.2f} and {own[1]:.2f})",
            flush=True,
        )


def shut_out(seconds: float = 70.0) -> None:
    """One key keeps six long answers on a tiny model, and another asks for short ones.

    The dial shortens boost's window, so that the long answers that wait outlive it.
    """
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(6) as pool:
        model = write_random_model(Path(folder, "tiny.gguf"), full_attention())
        config = ("--config", f"{folder}/config.toml")
        keys = {
            n: subprocess.check_output([*IQ_CONSOLE, "key", n, *config], text=True) for n in _NAMES
        }
        flags = ("--model", f"{_NAMES[1]}={model}", "--max-loaded", 1, "--slots", 4, "--dial", 4)
        sizes = ("--kv-tokens", 65_536, "--threads", 1, "--predictor", "prompt-length")
        with run_server(*config, *flags, *sizes, model=f"{_NAMES[0]}={model}") as served:
            until_s = time.monotonic() + seconds

            def keep_asking(name: str, tokens: int) -> list[float]:
                latencies_s = []
                while (began_s := time.monotonic()) < until_s:
                    _ask(served.url, name, tokens, keys[name].strip())
                    latencies_s.append(time.monotonic() - began_s)
                    time.sleep(0.5)
                return latencies_s

            longs = [pool.submit(keep_asking, _NAMES[1], 4000) for _ in range(6)]
            shorts = keep_asking(_NAMES[0], 4)
            answers = sum(len(one.result()) for one in longs)
            loads = report_run(served.run()).model_loads
    print(
        f"REAL {len(shorts)} short requests took {statistics.median(shorts):.1f} s at the median "
        f"and {max(shorts):.1f} s at worst, beside {answers} long answers, with {loads} loads"
    )


def many(swaps: int = 200) -> None:
    with _two("--policy", "fifo") as served, ThreadPoolExecutor(3) as pool:
        loads = asked = 0
        while loads <= swaps:
            list(pool.map(lambda number: _ask(served.url, _NAMES[number % 2], 3), range(60)))
            found = report_run(served.run())
            asked = asked + 60
            loads = found.model_loads
            print(
                f"REAL {loads} loads, {found.total.completed} of {asked}: {process_status(served.pid)}"
            )


if __name__ == "__main__":
    parts = {part.__name__: part for part in (simulated, alternating, shut_out, many)}
    for name in sys.argv[1:] or parts:
        parts[name]()
