"""The same burst under three policies on the real model, in alternating order."""

from __future__ import annotations

import random
from collections import defaultdict

from benchmarks.common import serving
from workloads.traffic import prompts
from workloads.traffic.bench import Target, ratios
from workloads.traffic.schedule import Traffic

_POLICIES = ("fifo", "sejf", "boost")


def main() -> None:
    rows = prompts.draw(24, "mixed", random.Random(100))
    rounds = defaultdict(list)
    # A burst teaches the predictor its answers, so each gets a fresh server.
    for policy in (*_POLICIES, *reversed(_POLICIES)):
        with serving("--policy", policy) as served:
            rounds[policy].append(Target(served.url, max_tokens=512).run(rows, Traffic(), 100))
    for policy, own in rounds.items():
        found = ratios(own, rounds["fifo"])
        shown = ("latency_mean", "latency_p50", "last_answer_s", "tokens")
        print(
            policy,
            [round(m.latency.mean or 0, 1) for m in own],
            {k: round(found[k]["ratio"], 2) for k in shown},
        )


if __name__ == "__main__":
    main()
