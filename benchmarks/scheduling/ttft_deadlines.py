"""Simulates how many requests meet their TTFT objective under `fifo`, `boost` and `deadline`."""

from __future__ import annotations

import random

from scheduler.core.cost_model import GPU_PRIOR
from scheduler.core.settings import Settings
from workloads.simulate.compare_policies import simulate_policies
from workloads.simulate.prepare_workload import Scenario
from workloads.traffic.send_schedule import TrafficSpec
from workloads.workload_row import WorkloadRow

_LOAD = 0.85
_INTERACTIVE_SHARE = 0.6


def _mixed_workload() -> list[WorkloadRow]:
    """Draw short interactive requests and longer batch requests, with noisy predictions."""
    rng = random.Random(0)
    rows = []
    for _ in range(2000):
        interactive = rng.random() < _INTERACTIVE_SHARE
        typical_tokens = rng.lognormvariate(5.0 if interactive else 5.7, 0.7)
        row = WorkloadRow(
            prompt_tokens=rng.randint(20, 400 if interactive else 1500),
            output_tokens=min(4096, 1 + int(typical_tokens * rng.lognormvariate(0, 0.7))),
            predicted_tokens=round(typical_tokens),
            service_class="interactive" if interactive else "batch",
        )
        rows.append(row)
    return rows


def main() -> None:
    scenario = Scenario.from_rows(_mixed_workload(), "column")
    settings = Settings(kv_tokens=32768, step_tokens=512)
    rate = _LOAD * scenario.capacity_per_s(settings, GPU_PRIOR)
    traffic = TrafficSpec(pattern="bursty", rate_per_s=rate, requests=1000)
    results = simulate_policies(
        scenario, traffic, settings, GPU_PRIOR, ("fifo", "boost", "deadline"), range(5)
    )
    for name, result in results.items():
        latency = result.summary.latency
        print(
            f"SIMULATED {name}: {result.objectives_met:.1%} on time, mean {latency.mean:.1f} "
            f"s, p99 {latency.p99:.0f} s"
        )


if __name__ == "__main__":
    main()
