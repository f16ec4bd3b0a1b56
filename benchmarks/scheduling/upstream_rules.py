"""Simulates the rules for upstreams, beside the same upstream called directly.

It covers a newcomer behind a backlog, throughput, and a burst, on three shapes of step times. Given
a folder of Claude Code's traces, it also covers agents that outgrow the cache.
"""

from __future__ import annotations

import random
import sys
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from statistics import fmean

import numpy as np

from scheduler.core.cost_model import BATCH_SIZES, CPU_PRIOR, GPU_PRIOR, CostModel
from scheduler.core.events import RequestRecord
from scheduler.core.length_distribution import LengthDistribution
from scheduler.core.settings import NO_KV_CACHE, ModelSettings, Settings
from scheduler.simulation.simulator import SimulatedRequest
from scheduler.telemetry.stats.request_summary import latency_s
from workloads.readers import read_workload
from workloads.simulate.compare_policies import simulate_requests
from workloads.simulate.prepare_workload import Scenario
from workloads.traffic.send_schedule import TrafficSpec

# These step times are read roughly off llama-server's figures in docs/benchmarks.md.
_STEP_S = {1: 0.0105, 4: 0.036, 8: 0.062, 16: 0.075, 40: 0.15, 256: 0.9}
_ZEN_5 = CostModel(
    tuple(np.interp(BATCH_SIZES, list(_STEP_S), list(_STEP_S.values())).tolist()),
    context_s=3e-6,
    prefill_base_s=0.01,
    prefill_s=1.2e-3,
    pair_s=4e-7,
)
_COSTS = {"GPU": GPU_PRIOR, "CPU": CPU_PRIOR, "Zen 5": _ZEN_5}
_LABELS = Path(__file__).parents[2] / "workloads" / "data" / "labels.jsonl"
_BURST_SLOTS = (1, 4, 8, 16, 40)


def _ours(
    requests: Sequence[SimulatedRequest], slots: int, cost: CostModel, kv_tokens: int = NO_KV_CACHE
) -> list[RequestRecord]:
    model = ModelSettings(
        name="m", slots=slots, auto_slots=True, kv_tokens=kv_tokens, upstreams=("upstream",)
    )
    return _run(requests, Settings(models=(model,), step_tokens=512), cost)


def _direct(
    requests: Sequence[SimulatedRequest], slots: int, cost: CostModel, kv_tokens: int = NO_KV_CACHE
) -> list[RequestRecord]:
    """Simulates the upstream alone, which serves in arrival order and knows no tenants."""
    settings = Settings(
        policy="fifo-lru",
        slots=slots,
        kv_tokens=kv_tokens,
        host_tokens=0,
        cached_prefixes=128,
        step_tokens=512,
    )
    return _run([replace(request, tenant="all") for request in requests], settings, cost)


def _run(
    requests: Sequence[SimulatedRequest], settings: Settings, cost: CostModel
) -> list[RequestRecord]:
    return [record for _, record in sorted(simulate_requests(requests, settings, cost).items())]


def _last_end_s(records: Sequence[RequestRecord]) -> float:
    return max(record.end.t for record in records if record.end)


def _newcomer(slots: int, cost: CostModel, tokens: int) -> str:
    """Sends 16 equally long answers, and another key's request at times spread over their run."""
    lengths = LengthDistribution.exactly(tokens)
    backlog = [SimulatedRequest(n * 0.003, 50, tokens, lengths, tokens) for n in range(16)]

    def with_newcomer(at_s: float) -> list[SimulatedRequest]:
        short = LengthDistribution.with_median(20)
        return [*backlog, SimulatedRequest(at_s, 30, 16, short, tenant="newcomer")]

    def wait_ratio(at_s: float) -> float:
        ours, direct = (run(with_newcomer(at_s), slots, cost)[-1] for run in (_ours, _direct))
        return ((ours.started_s or 0.0) - at_s) / ((direct.started_s or 0.0) - at_s)

    direct = _direct(backlog, slots, cost)
    total_s = _last_end_s(direct)
    # A newcomer is behind a queue until the backlog's last request has started.
    times_s = np.linspace(0.2, direct[-1].started_s or 0.0, 24, endpoint=False).tolist()
    ratios = [wait_ratio(at_s) for at_s in times_s]
    one_key = total_s / _last_end_s(_ours(backlog, slots, cost))
    idle_key = total_s / _last_end_s(_ours(with_newcomer(1e5), slots, cost)[:-1])
    return (
        f"wait {wait_ratio(1.0):.2f} at 1 s, {fmean(ratios):.2f} on average and {max(ratios):.2f} "
        f"at worst; throughput {one_key:.3f} with one key and {idle_key:.3f} with an idle second"
    )


def _burst(labelled: Sequence[SimulatedRequest], cost: CostModel) -> list[str]:
    bursts = [
        [
            replace(request, arrival_s=n * 0.002, blocks=None)
            for n, request in enumerate(random.Random(seed).sample(labelled, 40))
        ]
        for seed in range(6)
    ]
    figures = {}
    for slots in _BURST_SLOTS:
        for run in (_ours, _direct):
            runs = [run(burst, slots, cost) for burst in bursts]
            mean_s = fmean(latency_s(record) for records in runs for record in records)
            figures[run, slots] = (mean_s, fmean(map(_last_end_s, runs)))
    best_s = min(figures[_direct, slots][0] for slots in _BURST_SLOTS)
    lines = []
    for slots in _BURST_SLOTS:
        ours_s, our_end_s = figures[_ours, slots]
        direct_s, direct_end_s = figures[_direct, slots]
        lines.append(
            f"{slots} slots: mean latency {ours_s / direct_s:.2f} of the upstream's and "
            f"{ours_s / best_s:.2f} of its best; last answer {our_end_s / direct_end_s:.2f}"
        )
    return lines


def _agents(traces: Path) -> None:
    rows = [row.scaled(0.25) for row in read_workload(traces)]
    scenario = Scenario.from_rows(rows, "prompt-length")
    for agents in (8, 16, 24):
        requests = scenario.requests(TrafficSpec(agents=agents, requests=600), seed=0)
        for name, run in (("direct", _direct), ("InferQueue", _ours)):
            records = run(requests, 8, GPU_PRIOR, 131072)
            times_s = [latency_s(record) for record in records]
            cached = sum(record.cached_tokens for record in records)
            share = cached / sum(record.arrival.prompt_tokens for record in records)
            print(
                f"SIMULATED GPU, {agents} agents, {name}: a turn takes {fmean(times_s):.1f} s, "
                f"p99 {np.quantile(times_s, 0.99):.0f} s, {share:.0%} cached",
                flush=True,
            )


def main(traces: Path | None) -> None:
    labelled = Scenario.from_rows(read_workload(_LABELS)).requests(TrafficSpec(), seed=0)
    for name, cost in _COSTS.items():
        for slots in (4, 8):
            for tokens in (128, 400):
                result = _newcomer(slots, cost, tokens)
                print(f"SIMULATED {name}, {slots} slots, 16 x {tokens} tokens: {result}")
        for line in _burst(labelled, cost):
            print(f"SIMULATED {name}, a burst of 40, {line}", flush=True)
    if traces:
        _agents(traces)


if __name__ == "__main__":
    main(Path(sys.argv[1]) if sys.argv[1:] else None)
