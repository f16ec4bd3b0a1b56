"""Offers the small model ten times what it can serve, for two minutes."""

from __future__ import annotations

import random
import sys
from collections import Counter

import anyio

from benchmarks.harness.servers import process_status, run_server
from scheduler.core.events import OUTCOMES
from scheduler.telemetry.stats.percentiles import Percentiles
from workloads.traffic import built_in_prompts
from workloads.traffic.http_benchmark import BenchTarget, summarize_timings
from workloads.traffic.send_schedule import TrafficSpec

_TIMES = 10
_SPELL_S = 60
_MAX_TOKENS = 64


def main() -> None:
    draw = random.Random(0)
    with run_server("--slots", 4, "--max-queue", 32, "--queue-timeout", 20) as served:
        target = BenchTarget(served.url, max_tokens=_MAX_TOKENS)
        full = target.run(built_in_prompts.draw(24, "mixed", draw), TrafficSpec(), 0)
        rate = _TIMES * full.completed / full.last_answer_s
        print(
            f"capacity {rate / _TIMES:.1f}/s, {full.tokens_per_s:.0f} tok/s",
            process_status(served.pid),
        )
        seen = Counter({"completed": full.completed})
        for seed in (1, 2):
            rows = built_in_prompts.draw(round(rate * _SPELL_S), "mixed", draw)
            exchanges, source = anyio.run(
                target.send_all, rows, TrafficSpec.from_flags(None, rate), seed
            )
            seen.update(exchange.outcome for exchange in exchanges)
            refusals = Percentiles.from_values(
                [e.ended_s - e.due_s for e in exchanges if e.outcome == "rejected"]
            )
            tokens_per_s = summarize_timings(exchanges, source).tokens_per_s
            print(f"refusals {refusals}, {tokens_per_s:.0f} tok/s", process_status(served.pid))
        totals = served.run().request_log.totals
    print("the clients saw", dict(seen), "and the recording has", dict(totals))
    sys.exit(totals["offered"] != seen.total() or any(totals[o] != seen[o] for o in OUTCOMES))


if __name__ == "__main__":
    main()
