"""Measures a short request's latency behind long answers, and behind a long prompt.

A third case runs long answers in a KV cache that cannot hold them all. The three come from public
bug reports, and each gets a fresh server with four slots.
"""

from __future__ import annotations

import anyio

from benchmarks.harness.measuring import chat_row
from benchmarks.harness.servers import run_server
from workloads.traffic.http_benchmark import BenchTarget, RequestTiming
from workloads.traffic.send_schedule import TrafficSpec
from workloads.workload_row import WorkloadRow


def _run(rows: list[WorkloadRow], *flags: object) -> list[RequestTiming]:
    with run_server(*flags, "--slots", 4, "--speculation", "off") as server:
        target = BenchTarget(server.url, ignore_eos=True)
        timings, _ = anyio.run(target.send_all, rows, TrafficSpec(), 0)
    return timings


def _compare_latency(short: RequestTiming, long: RequestTiming) -> str:
    short_s = short.ended_s - short.due_s
    long_s = long.ended_s - long.due_s
    return f"{short_s:.2f} s of {long_s:.2f} s = {short_s / long_s:.1%}"


def main() -> None:
    stories = [chat_row(f"Tell story number {n}.", 400) for n in range(4)]
    *longs, short = _run([*stories, chat_row("Hi", 8, arrival_s=1.5)])
    first = min(longs, key=lambda timing: timing.ended_s)
    print("behind four long answers:", _compare_latency(short, first), [t.tokens for t in longs])

    long_prompt, short = _run([chat_row(" word" * 2970, 4), chat_row("Hi", 8, arrival_s=0.5)])
    print("behind a 3,000-token prompt:", _compare_latency(short, long_prompt))

    crowded = _run(stories, "--kv-tokens", 1024)
    print("in a KV cache of 1,024:", [(timing.outcome, timing.tokens) for timing in crowded])


if __name__ == "__main__":
    main()
