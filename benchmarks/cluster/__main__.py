"""Replicas on Ray: what a second one gains, what a fault costs, and what one dispatcher carries.

It runs in a network namespace of its own, so the model must have been pulled.
"""

from __future__ import annotations

import argparse
import random
import statistics
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import psutil

from benchmarks.cluster import dispatcher_capacity, replica_failures
from benchmarks.harness.network_namespaces import rerun_isolated
from benchmarks.harness.servers import SMALL_MODEL, chat_row, format_ratio, run_server
from scheduler.models.sources.pull import pull
from workloads.traffic.http_benchmark import BenchTarget
from workloads.traffic.send_schedule import TrafficSpec

_SLOTS = 4
_REQUESTS = 8
_ANSWER_TOKENS = 120
_ROUNDS = 6
_EACH = ("--threads", 1, "--slots", _SLOTS, "--kv-tokens", 4096, "--speculation", "off")
# The flags of each server, and its replicas.
_LAYOUTS: dict[str, tuple[list[tuple[object, ...]], int]] = {
    "one local": ([()], 1),
    "one remote": ([("--ray", "local", "--replicas", 1)], 1),
    "two remote": ([("--ray", "local", "--replicas", 2)], 2),
    "two servers": ([(), ()], 1),
}


def _tokens_per_s(urls: list[str], requests: int, tokens: int, seed: int) -> float:
    def send(url: str) -> int:
        texts = (f"{seed * 1000 + n} Write a story about a ship." for n in range(requests))
        rows = [chat_row(text, tokens) for text in texts]
        found = BenchTarget(url, ignore_eos=True).run(rows, TrafficSpec(), seed)
        if found.completed != requests:
            raise RuntimeError(f"{found.completed} of {requests} completed")
        return found.tokens

    began = time.perf_counter()
    with ThreadPoolExecutor(len(urls)) as pool:
        return sum(pool.map(send, urls)) / (time.perf_counter() - began)


def scaling() -> None:
    """Each layout is up alone, since even an idle Ray takes from the cores."""
    rates = defaultdict(list)
    model = str(pull(SMALL_MODEL))
    for seed in range(_ROUNDS):
        for name in random.Random(seed).sample(list(_LAYOUTS), len(_LAYOUTS)):
            servers, replicas = _LAYOUTS[name]
            with ExitStack() as stack:
                flags = ((*_EACH, "--predictor", "prompt-length", *own) for own in servers)
                urls = [stack.enter_context(run_server(*own, model=model)).url for own in flags]
                _tokens_per_s(urls, _SLOTS * replicas, 10, 100 + seed)
                while psutil.cpu_percent(0.5) > 25:  # Ray goes on starting for a while
                    pass
                rates[name].append(_tokens_per_s(urls, _REQUESTS * replicas, _ANSWER_TOKENS, seed))
        print({name: round(own[-1]) for name, own in rates.items()}, flush=True)
    for name, own in rates.items():
        mean = statistics.geometric_mean(own)
        gain = format_ratio(own, rates["one local"])
        print(f"{name}: {mean:.0f} tok/s, {gain} of one local")


def faults() -> None:
    with replica_failures.two_boxes(str(pull(SMALL_MODEL))) as boxes:
        for fault in replica_failures.FAULTS:
            print(fault, replica_failures.suffer(boxes, fault, streams=8, tokens=400), flush=True)


def dispatcher() -> None:
    for replicas in (2, 4, 8, 16, 32, 64):
        print(dispatcher_capacity.measure(replicas), flush=True)


def main() -> None:
    parts = {part.__name__: part for part in (scaling, faults, dispatcher)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=parts)
    part = parts[parser.parse_args().part]
    rerun_isolated()
    part()


if __name__ == "__main__":
    main()
