"""Latency against a llama-server (4 slots, a pool of 8,192): bursts, then any loads given.

Each round has a fresh InferQueue, whose predictor has met none of the prompts.
"""

from __future__ import annotations

import random
import statistics
import sys

from benchmarks.common import serving
from workloads.traffic import prompts
from workloads.traffic.bench import Measurement, Target, headline_figures, ratios
from workloads.traffic.schedule import Traffic

REQUESTS, MAX_TOKENS = 40, 1024
BURST_SEEDS, _STEADY_SEEDS = range(5), range(2)


def compare(peer: str, label: str, rates: dict[int, float | None]) -> list[Measurement]:
    """`rates` has each seed's requests a second, or None for a burst. Returns the peer's rounds."""
    rounds: dict[str, list[Measurement]] = {"own": [], "peer": []}
    for seed, rate in rates.items():
        rows = prompts.draw(REQUESTS, "mixed", random.Random(seed))
        with serving("--kv-tokens", 8192) as served:
            for name, url in [("own", served.url), ("peer", peer)][:: -1 if seed % 2 else 1]:
                target = Target(url, max_tokens=MAX_TOKENS)
                rounds[name].append(target.run(rows, Traffic.of(None, rate), seed))
    done = {name: sum(one.completed for one in own) for name, own in rounds.items()}
    print(f"{label}: completed {done} of {REQUESTS * len(rates)}")
    for figure, ratio in ratios(rounds["own"], rounds["peer"]).items():
        own, other = (
            statistics.fmean(headline_figures(one)[figure] or 0 for one in side)
            for side in rounds.values()
        )
        spread = "{ratio:.2f} ({min:.2f}-{max:.2f})".format(**ratio)
        print(f"  {figure}: {own:.3f} against {other:.3f}, {spread}", flush=True)
    return rounds["peer"]


def main(peer: str, loads: list[float]) -> None:
    bursts = compare(peer, "burst", dict.fromkeys(BURST_SEEDS))
    for load in loads:
        # Capacity is the pace at which the peer cleared the same prompts as a burst.
        rates = {seed: load * REQUESTS / bursts[seed].last_answer_s for seed in _STEADY_SEEDS}
        compare(peer, f"load {load}", dict(rates))


if __name__ == "__main__":
    main(sys.argv[1], [*map(float, sys.argv[2:])])
