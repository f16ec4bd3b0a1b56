"""`--slots auto` against `fifo` and `boost` at their best fixed numbers, on the assumed GPU.

Give it a workload with `predicted_tokens`. Without that column, the shipped predictor is used.
"""

from __future__ import annotations

import sys
from pathlib import Path

from scheduler.core.cost_model import GPU_PRIOR
from scheduler.core.settings import MAX_SLOTS, Settings
from workloads.readers import read_workload
from workloads.simulate.compare_policies import simulate_policies
from workloads.simulate.scenario import Scenario
from workloads.traffic.send_schedule import TrafficSpec

_POOLS = (8192, 16384, 131072)
_FIXED = (4, 8, 16, 32, 64, 128)
_TRAFFIC = {
    "a burst of 200": (TrafficSpec(pattern="poisson", rate_per_s=1e9, requests=200), range(5)),
    **{
        f"{rate} a second": (
            TrafficSpec(pattern="poisson", rate_per_s=rate, requests=1200),
            range(1),
        )
        for rate in (0.3, 0.5, 1.0)
    },
}


def _mean_s(scenario: Scenario, label: str, pool: int, policy: str, slots: int | None) -> float:
    traffic, seeds = _TRAFFIC[label]
    sizes = Settings(
        slots=slots or MAX_SLOTS, auto_slots=not slots, kv_tokens=pool, step_tokens=512
    )
    trial = simulate_policies(scenario, traffic, sizes, GPU_PRIOR, [policy], seeds)[policy]
    return trial.summary.latency.mean or 0.0


def main(path: Path) -> None:
    rows = read_workload(path)
    scenario = Scenario.from_rows(rows, "column" if rows[0].predicted_tokens else None)
    for label in _TRAFFIC:
        for pool in _POOLS:
            auto_s = _mean_s(scenario, label, pool, "boost", None)
            line = f"SIMULATED {label}, a pool of {pool}: auto {auto_s:.1f} s"
            for policy in ("fifo", "boost"):
                best_s, slots = min((_mean_s(scenario, label, pool, policy, n), n) for n in _FIXED)
                line += f"; {policy} {best_s:.1f} s on {slots} ({auto_s / best_s:.3f})"
            print(line, flush=True)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
