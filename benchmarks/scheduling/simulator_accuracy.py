"""Fits the cost model on one real run, simulates another workload, then runs that for real."""

from __future__ import annotations

import json
import random
import subprocess
import tempfile
from pathlib import Path
from typing import Any

from benchmarks.harness.servers import IQ_CONSOLE, SMALL_MODEL
from workloads.analysis.recorded_run import RecordedRun
from workloads.readers import read_workload
from workloads.simulate.scenario import Scenario

_LOAD = 0.85


def _write(path: Path, seed: int, count: int, rate_per_s: float) -> Path:
    """A trace without text, so that each length is forced."""
    draw = random.Random(seed)
    now = 0.0
    lines: list[str] = []
    for _ in range(count):
        # Arrivals come in clumps, so that there is a queue to get right.
        now += draw.expovariate(rate_per_s / 6) if len(lines) % 6 == 0 and lines else 0.0
        prompt = draw.randint(20, 160)
        output = min(400, 4 + int(draw.lognormvariate(3.9, 0.9)))
        lines.append(
            json.dumps({"arrival_s": now, "prompt_tokens": prompt, "output_tokens": output})
        )
    path.write_text("\n".join(lines))
    return path


def _json(*words: object) -> Any:
    return json.loads(subprocess.check_output([*IQ_CONSOLE, *map(str, words), "--json"]))


def _serve(workload: Path, name: str, *flags: object) -> Path:
    record = workload.with_name(f"{name}.jsonl")
    where = ("--no-api", "--state-dir", workload.parent, "--record", record, "--stop-when-done")
    flags = (*flags, "--speculation", "off")  # the trace does not say how well it can be guessed
    words = (
        "serve",
        "--model",
        SMALL_MODEL,
        "--predictor",
        "prompt-length",
        "--workload",
        workload,
        *where,
        *flags,
    )
    subprocess.run([*IQ_CONSOLE, *map(str, words)], check=True, capture_output=True)
    return record


def judge(slots: int, policy: str, fit: Path, records: list[Path]) -> None:
    """A run's own costs take the machine's drift out, and leave the simulator's error."""

    def simulated(record: Path, cost: Path) -> Any:
        # From `record` come the arrivals, the lengths and the predictions, and no time.
        flags = ("--slots", slots, "--policies", policy, "--cost", cost, "--predictor", "column")
        return _json("compare", record, *flags)["policies"][policy]["latency"]

    ahead = simulated(records[0], fit)
    own = [simulated(record, record) for record in records]
    first, second = (_json("report", record)["total"]["latency"] for record in records)
    for name in ("mean", "p95"):
        real = (first[name] + second[name]) / 2
        print(
            (
                f"{slots} slots {policy} {name}: real {real:.2f} s, error "
                f"{ahead[name] / real - 1:+.0%}"
            ),
            f"between real runs {abs(first[name] - second[name]) / real:.0%}",
            f"with own costs {(own[0][name] + own[1][name]) / 2 / real - 1:+.0%}",
            sep=", ",
            flush=True,
        )


def main(folder: Path) -> None:
    for slots in (1, 4):
        fit = _serve(_write(folder / "fit", 1, 18, 1.2), f"fit{slots}", "--slots", slots)
        run = RecordedRun.read(fit)
        scenario = Scenario.from_rows(read_workload(_write(folder / "test", 2, 30, 1.0)))
        rate = _LOAD * scenario.capacity_per_s(run.header.settings, run.fitted_cost())
        test = _write(folder / "test", 2, 30, rate)
        for policy in ("fifo", "boost"):
            flags = ("--slots", slots)
            records = [
                _serve(test, f"{policy}{slots}{i}", *flags, "--policy", policy) for i in "ab"
            ]
            judge(slots, policy, fit, records)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
