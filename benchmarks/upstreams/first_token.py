"""Measures what InferQueue adds to the time to first token of a lone request."""

from __future__ import annotations

import statistics
import time

from benchmarks.harness.measuring import chat_row
from benchmarks.upstreams.comparison import (
    DIRECT,
    SIDES,
    THROUGH,
    Comparison,
    in_turn,
    send,
    verdict,
)
from workloads.simulate.compare_policies import confidence_interval
from workloads.traffic import built_in_prompts
from workloads.traffic.http_benchmark import BenchTarget

_PAIRS_PER_ROUND = 20
_WARM_UP_REQUESTS = 3
# This pause keeps the work that follows one request out of the next one's time.
_PAUSE_S = 0.05
_TARGET_MS = 5


def measure(comparison: Comparison) -> None:
    prompts = [row.messages[-1]["content"] for row in built_in_prompts.by_answer_size()["long"]]
    with comparison.run_upstream() as url, comparison.run_inferqueue(url) as (server, _):
        targets = {DIRECT: BenchTarget(url), THROUGH: BenchTarget(server.url)}
        for seed in range(_WARM_UP_REQUESTS):
            send(targets[THROUGH], [chat_row("Hello.", 2)], seed)
        for number in comparison.remaining():
            times_ms: dict[str, list[float]] = {side: [] for side in SIDES}
            for pair in range(number * _PAIRS_PER_ROUND, (number + 1) * _PAIRS_PER_ROUND):
                for place, side in enumerate(in_turn(SIDES, pair)):
                    # The first digit differs from the last request's, so neither is a cache hit.
                    text = f"{place}{pair:04}. {prompts[pair % len(prompts)]}"
                    result = send(targets[side], [chat_row(text, 3)], pair)
                    times_ms[side].append(1000 * (result.ttft.mean or result.last_answer_s))
                    time.sleep(_PAUSE_S)
            added_ms = [b - a for a, b in zip(times_ms[DIRECT], times_ms[THROUGH], strict=True)]
            medians = {side: statistics.median(times_ms[side]) for side in SIDES}
            comparison.save(medians | {"added": statistics.median(added_ms)})


def report(comparison: Comparison) -> None:
    direct_ms, through_ms, added_ms = (
        statistics.fmean(comparison.column(name)) for name in (*SIDES, "added")
    )
    interval = confidence_interval(comparison.column("added"))
    spread = f" ({interval[0]:.1f} to {interval[1]:.1f})" if interval else ""
    print(f"  Median of {_PAIRS_PER_ROUND}: {direct_ms:.1f} ms direct, {through_ms:.1f} ms through")
    print(f"  Added: {added_ms:.1f} ms{spread}")
    print(verdict(added_ms <= _TARGET_MS, f"at most {_TARGET_MS} ms"))
