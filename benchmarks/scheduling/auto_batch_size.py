"""Simulates `--slots auto` against `fifo` and `boost` at their best fixed numbers of slots.

The argument is a workload file. If it has no `predicted_tokens`, the shipped predictor is used.
"""

from __future__ import annotations

import sys
from pathlib import Path

from scheduler.core.cost_model import GPU_PRIOR
from scheduler.core.settings import MAX_SLOTS, Settings
from workloads.readers import read_workload
from workloads.simulate.compare_policies import simulate_policies
from workloads.simulate.prepare_workload import Scenario
from workloads.traffic.send_schedule import TrafficSpec

_KV_SIZES = (8192, 16384, 131072)
_FIXED_SLOTS = (4, 8, 16, 32, 64, 128)
# Each kind of traffic has its rate of arrivals, its number of requests and its number of seeds.
_TRAFFIC = {
    "a burst of 200": (1e9, 200, 5),
    "0.3 a second": (0.3, 1200, 1),
    "0.5 a second": (0.5, 1200, 1),
    "1.0 a second": (1.0, 1200, 1),
}


def _mean_latency_s(
    scenario: Scenario, label: str, kv_tokens: int, policy: str, slots: int | None
) -> float:
    """Simulate one kind of traffic on the assumed GPU. `slots` is None for `--slots auto`."""
    rate_per_s, requests, seeds = _TRAFFIC[label]
    traffic = TrafficSpec(pattern="poisson", rate_per_s=rate_per_s, requests=requests)
    settings = Settings(
        slots=slots or MAX_SLOTS, auto_slots=not slots, kv_tokens=kv_tokens, step_tokens=512
    )
    results = simulate_policies(scenario, traffic, settings, GPU_PRIOR, [policy], range(seeds))
    return results[policy].summary.latency.mean or 0.0


def main(path: Path) -> None:
    rows = read_workload(path)
    scenario = Scenario.from_rows(rows, "column" if rows[0].predicted_tokens else None)
    for label in _TRAFFIC:
        for kv_tokens in _KV_SIZES:
            auto_s = _mean_latency_s(scenario, label, kv_tokens, "boost", None)
            line = f"SIMULATED {label}, a KV cache of {kv_tokens}: auto {auto_s:.1f} s"
            for policy in ("fifo", "boost"):
                best_s, best_slots = min(
                    (_mean_latency_s(scenario, label, kv_tokens, policy, slots), slots)
                    for slots in _FIXED_SLOTS
                )
                line += f"; {policy} {best_s:.1f} s on {best_slots} ({auto_s / best_s:.3f})"
            print(line, flush=True)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
