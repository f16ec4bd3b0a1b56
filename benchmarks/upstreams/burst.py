"""Sends 40 requests at once, through InferQueue and to the upstream at several numbers of slots.

Every burst has fresh servers, so the predictor has seen none of the prompts. The model ends each
answer itself. Sampling is seeded, but batching changes some answers, so their tokens are reported.
"""

from __future__ import annotations

import random
import statistics
from contextlib import ExitStack

from benchmarks.harness.measuring import format_ratio
from benchmarks.upstreams.comparison import THROUGH, Comparison, Figures, in_turn, verdict
from workloads.traffic import built_in_prompts
from workloads.traffic.http_benchmark import BenchResult, BenchTarget
from workloads.traffic.send_schedule import TrafficSpec

_REQUESTS = 40
_MAX_TOKENS = 512
_DIRECT_SLOTS = (4, 16, 40)
_TARGET = 0.8


def _sides(comparison: Comparison) -> dict[str, int]:
    """Return the upstream's slots for each side. InferQueue's runs next to its direct peer."""
    sides = {}
    for slots in sorted({*_DIRECT_SLOTS, comparison.slots}):
        sides[f"direct at {slots}"] = slots
        if slots == comparison.slots:
            sides[THROUGH] = slots
    return sides


def _burst(comparison: Comparison, side: str, slots: int, seed: int) -> BenchResult:
    rows = built_in_prompts.draw(_REQUESTS, "mixed", random.Random(seed))
    with ExitStack() as stack:
        url = stack.enter_context(comparison.run_upstream(slots))
        if side == THROUGH:
            server, _ = stack.enter_context(comparison.run_inferqueue(url))
            url = server.url
        return BenchTarget(url, max_tokens=_MAX_TOKENS).run(rows, TrafficSpec(), seed)


def measure(comparison: Comparison) -> None:
    for seed in comparison.remaining():
        figures: Figures = {}
        for side, slots in in_turn(list(_sides(comparison).items()), seed):
            result = _burst(comparison, side, slots, seed)
            if result.latency.mean is None:
                raise RuntimeError(f"No request completed: {side}, {comparison.upstream}.")
            figures[side] = result.latency.mean
            figures[f"{side} lost"] = result.offered - result.completed
            figures[f"{side} last"] = result.last_answer_s
            figures[f"{side} tokens"] = result.tokens
        comparison.save(figures)


def report(comparison: Comparison) -> None:
    sides = _sides(comparison)
    latency_s = {side: statistics.geometric_mean(comparison.column(side)) for side in sides}
    for side in sides:
        last_s = statistics.fmean(comparison.column(f"{side} last"))
        tokens = statistics.fmean(comparison.column(f"{side} tokens"))
        name = f"{side} at {comparison.slots}" if side == THROUGH else side
        print(
            f"  {name} slots: mean latency {latency_s[side]:.1f} s, "
            f"{tokens:.0f} tokens in {last_s:.1f} s, "
            f"{sum(comparison.column(f'{side} lost')):.0f} requests not completed"
        )
    best = min(sides.keys() - {THROUGH}, key=latency_s.__getitem__)
    ratio = format_ratio(comparison.column(THROUGH), comparison.column(best))
    print(f"  Through over the best, {best} slots: {ratio}")
    is_whole = not any(comparison.column(f"{THROUGH} lost"))
    is_met = is_whole and latency_s[THROUGH] / latency_s[best] <= _TARGET
    print(verdict(is_met, f"at most {_TARGET}, with every request completed"))
