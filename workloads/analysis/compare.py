"""Simulates policies on the same requests."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import msgspec
import numpy as np
from msgspec.structs import replace

from scheduler.core.cost import CostModel
from scheduler.core.settings import Settings
from scheduler.simulation import simulate
from scheduler.telemetry.spread import Spread
from scheduler.telemetry.summary import (
    STARVED_AFTER,
    Summary,
    completed,
    latency_s,
    meets_objective,
    summarize,
)
from workloads.analysis.scenario import Scenario
from workloads.traffic.schedule import Traffic

PERCENTILES = (10, 25, 50, 75, 90, 95, 99, 100)


@dataclass(frozen=True)
class Trial:
    """One policy, over every seed."""

    summaries: list[Summary]
    objectives_met: float  # the share of all offered whose first token met their class's
    latency_curve: list[float]  # at `PERCENTILES`

    @property
    def summary(self) -> Summary:
        """Counts are summed over the seeds, and everything else is averaged."""
        merged: dict[str, Any] = {}
        for name in Summary.__struct_fields__:
            values = [getattr(summary, name) for summary in self.summaries]
            if isinstance(values[0], Spread):
                merged[name] = Spread(
                    *map(_mean, zip(*map(msgspec.structs.astuple, values), strict=True))
                )
            else:
                summed = isinstance(values[0], int) or name == "pause_cost_s"
                merged[name] = sum(values) if summed else _mean(values)
        return Summary(**merged)

    def confidence(self) -> dict[str, dict[str, tuple[float, float] | None]]:
        """Student's 95% interval for each averaged time."""
        return {
            name: {
                figure: interval([getattr(getattr(s, name), figure) for s in self.summaries])
                for figure in Spread.__struct_fields__
            }
            for name in ("latency", "wait", "service", "ttft", "wait_to_service", "stall")
        }


def _mean(values: Sequence[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return float(np.mean(known)) if known else None


def interval(values: Sequence[float | None]) -> tuple[float, float] | None:
    known = [value for value in values if value is not None]
    if len(known) < 2:
        return None
    from scipy.special import stdtrit

    half = float(stdtrit(len(known) - 1, 0.975) * np.std(known, ddof=1) / np.sqrt(len(known)))
    return float(np.mean(known)) - half, float(np.mean(known)) + half


def compare(
    scenario: Scenario,
    traffic: Traffic,
    settings: Settings,
    cost: CostModel,
    policies: Sequence[str],
    seeds: Sequence[int] = (0,),
    *,
    starved_after: float = STARVED_AFTER,
    forecast: bool = False,
    on_run: Callable[[], object] = lambda: None,
) -> dict[str, Trial]:
    runs: dict[str, list[tuple[Summary, float, list[float]]]] = {name: [] for name in policies}
    for seed in seeds:
        requests = scenario.requests(traffic, seed)
        for name, results in runs.items():
            ledger = simulate(requests, replace(settings, policy=name), cost, forecast)
            records = ledger.records()
            met = sum(
                meets_objective(r, settings.class_of(r.arrival.service_class).first_token_s)
                for r in records
            )
            latencies = [latency_s(record) for record in completed(records)] or [0.0]
            summary = summarize(records, ledger.now, starved_after)
            results.append(
                (summary, met / len(records), np.percentile(latencies, PERCENTILES).tolist())
            )
            on_run()
    return {
        name: Trial(
            [summary for summary, _, _ in results],
            float(np.mean([met for _, met, _ in results])),
            np.mean([curve for _, _, curve in results], axis=0).tolist(),
        )
        for name, results in runs.items()
    }
