"""Compares the throughput of one and two Ray replicas with that of one and two plain servers."""

from __future__ import annotations

import random
import statistics
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from typing import NamedTuple

import psutil

from benchmarks.harness.measuring import chat_row, format_ratio
from benchmarks.harness.servers import SMALL_MODEL, run_server
from scheduler.models.sources.pull import pull
from workloads.traffic.http_benchmark import BenchTarget
from workloads.traffic.send_schedule import TrafficSpec

_SLOTS = 4
_REQUESTS_PER_REPLICA = 8
_ANSWER_TOKENS = 120
_ROUNDS = 6


class _Setup(NamedTuple):
    servers: int = 1
    ray_replicas: int = 0  # With 0, a server runs its one replica in its own process.


_SETUPS = {
    "one local": _Setup(),
    "one remote": _Setup(ray_replicas=1),
    "two remote": _Setup(ray_replicas=2),
    "two servers": _Setup(servers=2),
}


def _tokens_per_s(urls: list[str], requests: int, max_tokens: int, seed: int) -> float:
    """Send the same burst to every server at once, and return their combined throughput."""

    def send_burst(url: str) -> int:
        texts = (f"{seed * 1000 + n} Write a story about a ship." for n in range(requests))
        rows = [chat_row(text, max_tokens) for text in texts]
        result = BenchTarget(url, ignore_eos=True).run(rows, TrafficSpec(), seed)
        if result.completed != requests:
            raise RuntimeError(f"{result.completed} of {requests} completed")
        return result.tokens

    started = time.perf_counter()
    with ThreadPoolExecutor(len(urls)) as pool:
        return sum(pool.map(send_burst, urls)) / (time.perf_counter() - started)


def _measure(setup: _Setup, model: str, seed: int) -> float:
    """Start one setup alone, since even an idle Ray takes CPU time, and measure its throughput."""
    flags: list[object] = ["--threads", 1, "--slots", _SLOTS, "--kv-tokens", 4096]
    flags += ["--speculation", "off", "--predictor", "prompt-length"]
    if setup.ray_replicas:
        flags += ["--ray", "local", "--replicas", setup.ray_replicas]
    replicas = max(1, setup.ray_replicas)
    with ExitStack() as stack:
        urls = [
            stack.enter_context(run_server(*flags, model=model)).url for _ in range(setup.servers)
        ]
        _tokens_per_s(urls, _SLOTS * replicas, 10, 100 + seed)  # This warms the replicas up.
        while psutil.cpu_percent(0.5) > 25:  # Ray goes on starting for a while.
            pass
        return _tokens_per_s(urls, _REQUESTS_PER_REPLICA * replicas, _ANSWER_TOKENS, seed)


def main() -> None:
    model = str(pull(SMALL_MODEL))
    rates = defaultdict(list)
    for seed in range(_ROUNDS):
        for name in random.Random(seed).sample(list(_SETUPS), len(_SETUPS)):
            rates[name].append(_measure(_SETUPS[name], model, seed))
        print({name: round(rounds[-1]) for name, rounds in rates.items()}, flush=True)
    for name, rounds in rates.items():
        gain = format_ratio(rounds, rates["one local"])
        print(f"{name}: {statistics.geometric_mean(rounds):.0f} tok/s, {gain} of one local")
