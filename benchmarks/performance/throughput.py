"""Throughput over HTTP against a bare llama_decode loop, and a lone request's first token.

Give a llama-server's URL (8 slots, a pool of 8,192) to measure it in the same rounds.
"""

from __future__ import annotations

import random
import statistics
import sys
import time
from collections import defaultdict
from contextlib import ExitStack

from benchmarks.harness.servers import SMALL_MODEL, chat_row, format_ratio, run_server
from scheduler.backends.llama.bindings import llama
from scheduler.backends.llama.loading.model_loader import LoadedModel, load_model
from scheduler.backends.llama.token_batch import TokenBatch
from scheduler.models.sizing.fit_to_memory import LoadOptions
from scheduler.models.sources.pull import pull
from workloads.traffic.http_benchmark import BenchTarget
from workloads.traffic.send_schedule import TrafficSpec
from workloads.workload_row import WorkloadRow

_PROMPT = 36
_ANSWER = 150
_SLOTS = 8
_ROUNDS = {1: 40, 4: 16, 8: 12}  # by streams: about five minutes of each


def bare_tokens_per_s(loaded: LoadedModel, streams: int) -> float:
    """It samples nothing."""
    llama.llama_memory_clear(llama.llama_get_memory(loaded.context), True)
    batch = TokenBatch(512, _SLOTS)
    began = time.perf_counter()
    for start, count in ((0, _PROMPT), *((_PROMPT + i, 1) for i in range(_ANSWER - 1))):
        batch.fill([(id, start, [1000 + id + start] * count, True) for id in range(streams)])
        if llama.llama_decode(loaded.context, batch.struct):
            raise RuntimeError("llama_decode failed")
    llama.llama_synchronize(loaded.context)
    return streams * _ANSWER / (time.perf_counter() - began)


def _cold(number: int, tokens: int) -> WorkloadRow:
    """About 36 tokens, which differ from the fourth on, so that no prefix is reused."""
    system = {"role": "system", "content": f"{number * 7919 % 10007} You tell long stories."}
    row = chat_row("Write a story about a ship that sails far away.", tokens)
    return WorkloadRow(messages=[system, *row.messages], max_tokens=tokens)


def _target(url: str) -> BenchTarget:
    """A stop string that never comes leaves the length unknown, so the predictor has to work."""
    return BenchTarget(url, ignore_eos=True, stop="<never>")


def main(peer: str | None) -> None:
    loaded = load_model(
        pull(SMALL_MODEL), LoadOptions(slots=_SLOTS, kv_tokens=8192, reuse_prefixes=False)
    )
    bare_tokens_per_s(loaded, 1)
    flags = ("--slots", _SLOTS, "--kv-tokens", 8192, "--speculation", "off")
    with ExitStack() as stack:
        urls = {
            "serve": stack.enter_context(run_server(*flags)).url,
            "console": stack.enter_context(run_server(*flags, screen=True)).url,
        }
        targets = {name: _target(url) for name, url in urls.items()}
        targets |= {"llama-server": _target(peer)} if peer else {}
        numbers = iter(range(1, 10007))
        draw = random.Random(0)
        for target in targets.values():
            target.run([_cold(next(numbers), _ANSWER) for _ in range(2)], TrafficSpec(), 0)
        for streams, rounds in _ROUNDS.items():
            rates = defaultdict(list)
            for round in range(rounds):
                for name in draw.sample(["bare", *targets], 1 + len(targets)):
                    rows = [_cold(next(numbers), _ANSWER) for _ in range(streams)]
                    time.sleep(0.3)  # for the one before to settle
                    rates[name].append(
                        bare_tokens_per_s(loaded, streams)
                        if name == "bare"
                        else targets[name].run(rows, TrafficSpec(), round).tokens_per_s
                    )
            print(f"{streams} streams: bare {statistics.median(rates['bare']):.0f} tok/s")
            for name, other in (*((name, "bare") for name in targets), ("console", "serve")):
                print(
                    f"  {name} over {other}: {format_ratio(rates[name], rates[other])}", flush=True
                )
        firsts = defaultdict(list)
        for round in range(81):
            for name, target in targets.items():
                time.sleep(0.1)
                alone = target.run([_cold(next(numbers), 2)], TrafficSpec(), round)
                firsts[name].append(alone.ttft.mean or 0.0)
        print(
            {
                name: f"first token {1000 * statistics.median(s):.1f} ms"
                for name, s in firsts.items()
            }
        )


if __name__ == "__main__":
    main(sys.argv[1] if len(sys.argv) > 1 else None)
