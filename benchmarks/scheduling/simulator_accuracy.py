"""Measures how well the simulator predicts real latencies.

The cost model is fitted on one real run. Another workload is simulated, and run twice for real.
"""

from __future__ import annotations

import json
import random
import subprocess
import tempfile
from pathlib import Path
from typing import Any

from benchmarks.harness.servers import IQ_CONSOLE, SMALL_MODEL
from workloads.analysis.load_recorded_run import RecordedRun
from workloads.readers import read_workload
from workloads.simulate.prepare_workload import Scenario

_LOAD = 0.85
# Requests arrive this many at a time, so that there is a queue to get right.
_CLUMP_SIZE = 6


def _write_workload(path: Path, seed: int, count: int, rate_per_s: float) -> Path:
    """Write a workload that has lengths but no text, so that every answer's length is forced."""
    rng = random.Random(seed)
    now = 0.0
    lines = []
    for index in range(count):
        if index > 0 and index % _CLUMP_SIZE == 0:
            now += rng.expovariate(rate_per_s / _CLUMP_SIZE)
        prompt_tokens = rng.randint(20, 160)
        output_tokens = min(400, 4 + int(rng.lognormvariate(3.9, 0.9)))
        row = {"arrival_s": now, "prompt_tokens": prompt_tokens, "output_tokens": output_tokens}
        lines.append(json.dumps(row))
    path.write_text("\n".join(lines))
    return path


def _command_json(*words: object) -> Any:
    return json.loads(subprocess.check_output([*IQ_CONSOLE, *map(str, words), "--json"]))


def _record_real_run(workload: Path, name: str, *flags: object) -> Path:
    """Serve a workload on the 135M model, and return the path of the recording."""
    recording = workload.with_name(f"{name}.jsonl")
    words: list[object] = ["serve", "--model", SMALL_MODEL, "--predictor", "prompt-length", *flags]
    words += ["--workload", workload, "--no-api", "--stop-when-done"]
    words += ["--state-dir", workload.parent, "--record", recording]
    words += ["--speculation", "off"]  # The workload does not say how well it can be drafted.
    subprocess.run([*IQ_CONSOLE, *map(str, words)], check=True, capture_output=True)
    return recording


def print_errors(slots: int, policy: str, fitting_run: Path, real_runs: list[Path]) -> None:
    """Compare two real runs with the simulation, first with the fitted costs and then their own.

    A run's own costs take the machine's drift out, and leave only the simulator's error.
    """

    def simulate(recording: Path, costs_from: Path) -> Any:
        # Only the arrivals, the lengths and the predictions come from `recording`.
        flags = ("--slots", slots, "--policies", policy, "--predictor", "column")
        comparison = _command_json("compare", recording, "--cost", costs_from, *flags)
        return comparison["policies"][policy]["latency"]

    predicted = simulate(real_runs[0], costs_from=fitting_run)
    with_own_costs = [simulate(run, costs_from=run) for run in real_runs]
    first, second = (_command_json("report", run)["total"]["latency"] for run in real_runs)
    for figure in ("mean", "p95"):
        real_s = (first[figure] + second[figure]) / 2
        own_costs_s = (with_own_costs[0][figure] + with_own_costs[1][figure]) / 2
        print(
            f"{slots} slots {policy} {figure}: real {real_s:.2f} s, "
            f"error {predicted[figure] / real_s - 1:+.0%}, "
            f"between real runs {abs(first[figure] - second[figure]) / real_s:.0%}, "
            f"with own costs {own_costs_s / real_s - 1:+.0%}",
            flush=True,
        )


def main(folder: Path) -> None:
    for slots in (1, 4):
        fitting_workload = _write_workload(folder / "fit", seed=1, count=18, rate_per_s=1.2)
        fitting_run = _record_real_run(fitting_workload, f"fit{slots}", "--slots", slots)
        run = RecordedRun.read(fitting_run)
        # The test workload is written twice, since its rate depends on its lengths.
        workload = _write_workload(folder / "test", seed=2, count=30, rate_per_s=1.0)
        scenario = Scenario.from_rows(read_workload(workload))
        rate_per_s = _LOAD * scenario.capacity_per_s(run.header.settings, run.fitted_cost())
        _write_workload(workload, seed=2, count=30, rate_per_s=rate_per_s)
        for policy in ("fifo", "boost"):
            flags = ("--slots", slots, "--policy", policy)
            real_runs = [_record_real_run(workload, f"{policy}{slots}{n}", *flags) for n in "ab"]
            print_errors(slots, policy, fitting_run, real_runs)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
