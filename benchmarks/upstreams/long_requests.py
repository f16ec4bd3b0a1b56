"""Sends one key's 16 long requests, and measures their throughput or a newcomer's wait behind them.

A slot that is kept free shortens the wait and costs throughput, so both have the same requests and
the same keys. Ollama has no `ignore_eos`, so a few of its answers end before their limit.
"""

from __future__ import annotations

import random
import statistics

import anyio

from benchmarks.harness.measuring import chat_row, cpu_s_with_children, format_ratio
from benchmarks.upstreams.comparison import (
    DIRECT,
    SIDES,
    THROUGH,
    Comparison,
    Figures,
    in_turn,
    send,
    verdict,
)
from workloads.traffic import built_in_prompts
from workloads.traffic.http_benchmark import BenchTarget, RequestTiming
from workloads.traffic.send_schedule import TrafficSpec
from workloads.workload_row import WorkloadRow

_REQUESTS = 16
_TENANTS = ("heavy", "newcomer")
_NEWCOMER = chat_row("What is the capital of France? Answer in one word.", 8)
# In each round the newcomer comes at another of these times after the long requests.
_ARRIVALS_S = (1.0, 4.0, 2.0, 6.0, 0.3, 3.0, 5.0)
_CANCELLING_S = 1.0  # The upstream has dropped the cancelled requests within this time.
_THROUGHPUT_TARGET = 0.97
_WAIT_TARGET = 0.2


def _long_rows(seed: int) -> list[WorkloadRow]:
    return built_in_prompts.draw(_REQUESTS, "long", random.Random(seed))


def _long_target(comparison: Comparison, url: str, key: str | None = None) -> BenchTarget:
    return BenchTarget(url, key, max_tokens=comparison.long_tokens, ignore_eos=True)


def _numbered(rows: list[WorkloadRow], number: int) -> list[WorkloadRow]:
    """Start each prompt with a number, so that no side finds the other's in the prefix cache."""
    return [chat_row(f"{number:02}. {row.messages[-1]['content']}") for row in rows]


def measure_throughput(comparison: Comparison) -> None:
    with (
        comparison.run_upstream() as url,
        comparison.run_inferqueue(url, tenants=_TENANTS) as (server, keys),
    ):
        targets = {
            DIRECT: _long_target(comparison, url),
            THROUGH: _long_target(comparison, server.url, keys[0]),
        }
        for number in comparison.remaining():
            figures: Figures = {}
            for place, side in enumerate(in_turn(SIDES, number)):
                before_s = cpu_s_with_children(server.parent_pid)
                rows = _numbered(_long_rows(number), 2 * number + place)
                result = send(targets[side], rows, number)
                figures[side] = result.tokens_per_s
                used_s = cpu_s_with_children(server.parent_pid) - before_s
                figures[f"{side} cores"] = used_s / result.last_answer_s
            comparison.save(figures)


def report_throughput(comparison: Comparison) -> None:
    direct, through = map(comparison.column, SIDES)
    cores = statistics.fmean(comparison.column(f"{THROUGH} cores"))
    print(
        f"  {statistics.fmean(direct):.0f} tokens/s direct and {statistics.fmean(through):.0f} "
        f"through, on {comparison.slots} slots, for answers of {comparison.long_tokens} tokens. "
        f"InferQueue used {cores:.1%} of a core."
    )
    print(f"  Through over direct: {format_ratio(through, direct)}")
    ratio = statistics.geometric_mean(through) / statistics.geometric_mean(direct)
    print(verdict(ratio >= _THROUGHPUT_TARGET, f"at least {_THROUGHPUT_TARGET}"))


async def _newcomer(
    heavy: BenchTarget, newcomer: BenchTarget, rows: list[WorkloadRow], number: int
) -> RequestTiming:
    """Time the newcomer's request, and then cancel the long ones."""
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(heavy.send_all, rows, TrafficSpec(), number)
        await anyio.sleep(_ARRIVALS_S[number % len(_ARRIVALS_S)])
        (timing,), _ = await newcomer.send_all([_NEWCOMER], TrafficSpec(), number)
        tasks.cancel_scope.cancel()
    await anyio.sleep(_CANCELLING_S)
    if timing.outcome != "completed":
        raise RuntimeError(f"The newcomer's request to {newcomer.url} ended as {timing.outcome}.")
    return timing


def measure_newcomer(comparison: Comparison) -> None:
    with comparison.run_upstream() as url:
        for number in comparison.remaining():
            figures: Figures = {}
            # Each round has a fresh InferQueue, which has seen no newcomer and no long request.
            with comparison.run_inferqueue(url, tenants=_TENANTS) as (server, keys):
                targets = {
                    DIRECT: (_long_target(comparison, url), BenchTarget(url)),
                    THROUGH: (
                        _long_target(comparison, server.url, keys[0]),
                        BenchTarget(server.url, keys[1]),
                    ),
                }
                for place, side in enumerate(in_turn(SIDES, number)):
                    rows = _numbered(_long_rows(number), 2 * number + place)
                    timing = anyio.run(_newcomer, *targets[side], rows, number)
                    figures[side] = min(timing.chunks_s, default=timing.ended_s)
                    figures[f"{side} latency"] = timing.ended_s
            comparison.save(figures)


def report_newcomer(comparison: Comparison) -> None:
    print(f"  Behind answers of {comparison.long_tokens} tokens, on {comparison.slots} slots:")
    for number, figures in enumerate(comparison.saved()):
        print(
            f"  Coming after {_ARRIVALS_S[number % len(_ARRIVALS_S)]} s, its first token took "
            f"{figures[DIRECT]:.2f} s direct and {figures[THROUGH]:.2f} s through: "
            f"{figures[THROUGH] / figures[DIRECT]:.2f}"
        )
    wait, latency = (
        sum(comparison.column(THROUGH + suffix)) / sum(comparison.column(DIRECT + suffix))
        for suffix in ("", " latency")
    )
    print(f"  Through over direct: {wait:.2f} of the mean wait, {latency:.2f} of the mean latency")
    print(verdict(wait <= _WAIT_TARGET, f"at most {_WAIT_TARGET} of the wait"))
