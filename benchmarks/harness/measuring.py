"""Builds the requests of a benchmark, and reads and formats its figures."""

from __future__ import annotations

import math
import statistics
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import psutil

from workloads.simulate.compare_policies import confidence_interval
from workloads.workload_row import WorkloadRow, user_turn

_CLOCK_TICKS_PER_S = 100


def chat_row(text: str, max_tokens: int | None = None, arrival_s: float = 0.0) -> WorkloadRow:
    """Return a workload row for a chat of one user message."""
    return WorkloadRow(messages=user_turn(text), max_tokens=max_tokens, arrival_s=arrival_s)


def format_ratio(numerators: Sequence[float], denominators: Sequence[float]) -> str:
    """Format the geometric mean of paired ratios, with its 95% confidence interval."""
    logs = [math.log(a / b) for a, b in zip(numerators, denominators, strict=True)]
    low, high = map(math.exp, confidence_interval(logs) or (math.nan, math.nan))
    return f"{math.exp(statistics.fmean(logs)):.2f} ({low:.2f}-{high:.2f})"


def cpu_s_with_children(pid: int) -> float:
    """Return the CPU time that a process and all its descendants have used."""
    total_s = 0.0
    for process in [psutil.Process(pid), *psutil.Process(pid).children(recursive=True)]:
        with suppress(psutil.Error):
            total_s += sum(process.cpu_times()[:4])
    return total_s


def process_status(pid: int) -> dict[str, float]:
    """Read a process's memory, threads, open descriptors and CPU time from Linux's /proc."""
    process = Path(f"/proc/{pid}")
    status = dict(line.split(":", 1) for line in (process / "status").read_text().splitlines())
    user_and_system_ticks = (process / "stat").read_text().rpartition(")")[2].split()[11:13]
    return {
        "rss_mib": round(int(status["VmRSS"].split()[0]) / 1024, 1),
        "threads": int(status["Threads"]),
        "descriptors": len(list((process / "fd").iterdir())),
        "cpu_s": sum(map(int, user_and_system_ticks)) / _CLOCK_TICKS_PER_S,
    }
