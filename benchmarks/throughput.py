"""Throughput over HTTP against a bare llama_decode loop, and a lone request's first token.

Give a llama-server's URL (8 slots, a pool of 8,192) to measure it in the same rounds.
"""

from __future__ import annotations

import statistics
import sys
import time
from collections import defaultdict
from contextlib import ExitStack

from benchmarks.common import MODEL, asking, serving
from scheduler.backends.llama.batch import Batch
from scheduler.backends.llama.library import llama
from scheduler.backends.llama.loading import Loaded, load
from scheduler.models.pull import pull
from workloads.bench import Target
from workloads.row import Row
from workloads.scenario import Traffic

_PROMPT, _ANSWER, _SLOTS, _ROUNDS = 36, 150, 8, 5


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
    loaded = load(pull(MODEL), sequences=_SLOTS, kv_tokens=8192)
    bare_tokens_per_s(loaded, 1)
    with ExitStack() as stack:
        urls = {
            "serve": stack.enter_context(serving("--slots", _SLOTS)).url,
            "console": stack.enter_context(serving("--slots", _SLOTS, screen=True)).url,
        }
        targets = {name: _target(url) for name, url in urls.items()}
        targets |= {"llama-server": _target(peer)} if peer else {}
        numbers = iter(range(1, 10007))
        for streams in (1, 4, 8):
            rates = defaultdict(list)
            for round in range(_ROUNDS):
                for name in ["bare", *targets][:: -1 if round % 2 else 1]:
                    rows = [_cold(next(numbers), _ANSWER) for _ in range(streams)]
                    time.sleep(0.5)  # for the one before to settle
                    rates[name].append(
                        bare_tokens_per_s(loaded, streams)
                        if name == "bare"
                        else targets[name].run(rows, Traffic(), round).tokens_per_s
                    )
            print(f"{streams} streams: bare {statistics.median(rates['bare']):.0f} tok/s", end="")
            for name in targets:
                each = [a / b for a, b in zip(rates[name], rates["bare"], strict=True)]
                print(
                    f"; {name} {statistics.median(each):.3f} ({min(each):.2f}-{max(each):.2f})",
                    end="",
                )
            print(flush=True)
        firsts = defaultdict(list)
        for round in range(21):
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
