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

from benchmarks.common import MODEL, asking, ratio, serving
from scheduler.backends.llama.batch import Batch
from scheduler.backends.llama.library import llama
from scheduler.backends.llama.loading import Loaded, load
from scheduler.models.fit import Wishes
from scheduler.models.pull import pull
from workloads.row import Row
from workloads.traffic.bench import Target
from workloads.traffic.schedule import Traffic

_PROMPT, _ANSWER, _SLOTS = 36, 150, 8
_ROUNDS = {1: 40, 4: 16, 8: 12}  # by streams: about five minutes of each


def bare_tokens_per_s(loaded: Loaded, streams: int) -> float:
    """It samples nothing."""
    llama.llama_memory_clear(llama.llama_get_memory(loaded.context), True)
    batch = Batch(512, _SLOTS)
    began = time.perf_counter()
    for start, count in ((0, _PROMPT), *((_PROMPT + i, 1) for i in range(_ANSWER - 1))):
        batch.fill([(id, start, [1000 + id + start] * count, True) for id in range(streams)])
        if llama.llama_decode(loaded.context, batch.struct):
            raise RuntimeError("llama_decode failed")
    llama.llama_synchronize(loaded.context)
    return streams * _ANSWER / (time.perf_counter() - began)


def _cold(number: int, tokens: int) -> Row:
    """About 36 tokens, which differ from the fourth on, so that no prefix is reused."""
    system = {"role": "system", "content": f"{number * 7919 % 10007} You tell long stories."}
    row = asking("Write a story about a ship that sails far away.", tokens)
    return Row(messages=[system, *row.messages], max_tokens=tokens)


def _target(url: str) -> Target:
    """A stop string that never comes leaves the length unknown, so the predictor has to work."""
    return Target(url, ignore_eos=True, stop="<never>")


def main(peer: str | None) -> None:
    loaded = load(pull(MODEL), Wishes(slots=_SLOTS, kv_tokens=8192, reuse_prefixes=False))
    bare_tokens_per_s(loaded, 1)
    flags = ("--slots", _SLOTS, "--kv-tokens", 8192, "--speculation", "off")
    with ExitStack() as stack:
        urls = {
            "serve": stack.enter_context(serving(*flags)).url,
            "console": stack.enter_context(serving(*flags, screen=True)).url,
        }
        targets = {name: _target(url) for name, url in urls.items()}
        targets |= {"llama-server": _target(peer)} if peer else {}
        numbers = iter(range(1, 10007))
        draw = random.Random(0)
        for target in targets.values():
            target.run([_cold(next(numbers), _ANSWER) for _ in range(2)], Traffic(), 0)
        for streams, rounds in _ROUNDS.items():
            rates = defaultdict(list)
            for round in range(rounds):
                for name in draw.sample(["bare", *targets], 1 + len(targets)):
                    rows = [_cold(next(numbers), _ANSWER) for _ in range(streams)]
                    time.sleep(0.3)  # for the one before to settle
                    rates[name].append(
                        bare_tokens_per_s(loaded, streams)
                        if name == "bare"
                        else targets[name].run(rows, Traffic(), round).tokens_per_s
                    )
            print(f"{streams} streams: bare {statistics.median(rates['bare']):.0f} tok/s")
            for name, other in (*((name, "bare") for name in targets), ("console", "serve")):
                print(f"  {name} over {other}: {ratio(rates[name], rates[other])}", flush=True)
        firsts = defaultdict(list)
        for round in range(81):
            for name, target in targets.items():
                time.sleep(0.1)
                alone = target.run([_cold(next(numbers), 2)], Traffic(), round)
                firsts[name].append(alone.ttft.mean or 0.0)
        print(
            {
                name: f"first token {1000 * statistics.median(s):.1f} ms"
                for name, s in firsts.items()
            }
        )


if __name__ == "__main__":
    main(sys.argv[1] if len(sys.argv) > 1 else None)
