"""Three scenarios from public bug reports, each on a fresh server with four slots."""

from __future__ import annotations

import anyio

from benchmarks.harness.servers import chat_row, run_server
from workloads.traffic.http_benchmark import BenchTarget, RequestTiming
from workloads.traffic.send_schedule import TrafficSpec
from workloads.workload_row import WorkloadRow


def _play(rows: list[WorkloadRow], *flags: object) -> list[RequestTiming]:
    with run_server(*flags, "--slots", 4, "--speculation", "off") as served:
        return anyio.run(BenchTarget(served.url, ignore_eos=True).send_all, rows, TrafficSpec(), 0)[
            0
        ]


def _share(short: RequestTiming, long: RequestTiming) -> str:
    own = short.ended_s - short.due_s
    other = long.ended_s - long.due_s
    return f"{own:.2f} s of {other:.2f} s = {own / other:.1%}"


def main() -> None:
    long = [chat_row(f"Tell story number {i}.", 400) for i in range(4)]
    *others, short = _play([*long, chat_row("Hi", 8, 1.5)])
    first = min(others, key=lambda exchange: exchange.ended_s)
    print("behind four long answers:", _share(short, first), [e.tokens for e in others])
    vast, short = _play([chat_row(" word" * 2970, 4), chat_row("Hi", 8, 0.5)])
    print("behind a 3,000-token prompt:", _share(short, vast))
    crowded = _play(long, "--kv-tokens", 1024)
    print("in a pool of 1,024:", [(exchange.outcome, exchange.tokens) for exchange in crowded])


if __name__ == "__main__":
    main()
