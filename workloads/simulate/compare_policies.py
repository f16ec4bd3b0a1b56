"""Simulates policies on the same requests."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import msgspec
import numpy as np
from msgspec.structs import replace

from scheduler.core.cost_model import CostModel
from scheduler.core.events import RequestRecord
from scheduler.core.settings import Settings
from scheduler.simulation.simulator import SimulatedRequest, Simulation
from scheduler.telemetry.stats.percentiles import Percentiles
from scheduler.telemetry.stats.request_summary import (
    STARVATION_FACTOR,
    Summary,
    completed,
    latency_s,
    meets_objective,
    summarize,
)
from workloads.simulate.scenario import Scenario
from workloads.traffic.send_schedule import TrafficSpec

PERCENTILES = (10, 25, 50, 75, 90, 95, 99, 100)


@dataclass(frozen=True)
class PolicyResult:
    """One policy, over every seed."""

    summaries: list[Summary]
    objectives_met: float  # the share of all offered whose first token met their class's
    latency_curve: list[float]  # at `PERCENTILES`
    # These are of the requests that every policy completed, over all the seeds.
    common_requests: int
    common_latency: Percentiles

    @property
    def summary(self) -> Summary:
        """Counts are summed over the seeds, and everything else is averaged."""
        merged: dict[str, Any] = {}
        for name in Summary.__struct_fields__:
            values = [getattr(summary, name) for summary in self.summaries]
            if isinstance(values[0], Percentiles):
                merged[name] = Percentiles(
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
                figure: confidence_interval(
                    [getattr(getattr(s, name), figure) for s in self.summaries]
                )
                for figure in Percentiles.__struct_fields__
            }
            for name in ("latency", "wait", "service", "ttft", "wait_to_service", "stall")
        }


def _mean(values: Sequence[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return float(np.mean(known)) if known else None


def confidence_interval(values: Sequence[float | None]) -> tuple[float, float] | None:
    known = [value for value in values if value is not None]
    if len(known) < 2:
        return None
    from scipy.special import stdtrit

    half = float(stdtrit(len(known) - 1, 0.975) * np.std(known, ddof=1) / np.sqrt(len(known)))
    return float(np.mean(known)) - half, float(np.mean(known)) + half


def simulate_requests(
    requests: Sequence[SimulatedRequest],
    settings: Settings,
    cost: CostModel,
    forecast: bool = False,
) -> dict[int, RequestRecord]:
    """Each request's record, by its position in `requests`.

    A request that was cancelled or failed in its recording has no known length. So it keeps that
    outcome under every policy, even under one that takes it to its cap first.
    """
    simulation = Simulation(requests, settings, cost)
    simulation.run(forecast=forecast)
    records = {simulation.index_by_id[r.arrival.id]: r for r in simulation.request_log.records()}
    for position, record in records.items():
        leaving = requests[position].early_exit
        if leaving and record.end and record.end.outcome == "completed":
            record.end = replace(record.end, outcome=leaving.outcome, reason=leaving.reason)
    return records


def simulate_policies(
    scenario: Scenario,
    traffic: TrafficSpec,
    settings: Settings,
    cost: CostModel,
    policies: Sequence[str],
    seeds: Sequence[int] = (0,),
    *,
    starved_after: float = STARVATION_FACTOR,
    forecast: bool = False,
    on_run: Callable[[], object] = lambda: None,
) -> dict[str, PolicyResult]:
    runs: dict[str, list[tuple[Summary, float, list[float]]]] = {name: [] for name in policies}
    common: dict[str, list[float]] = {name: [] for name in policies}
    for seed in seeds:
        requests = scenario.requests(traffic, seed)
        latencies: dict[str, dict[int, float]] = {}
        for name, results in runs.items():
            by_position = simulate_requests(
                requests, replace(settings, policy=name), cost, forecast
            )
            records = list(by_position.values())
            met = sum(
                meets_objective(r, settings.service_class(r.arrival.service_class).first_token_s)
                for r in records
            )
            latencies[name] = {i: latency_s(r) for i, r in by_position.items() if completed([r])}
            curve = np.percentile([*latencies[name].values()] or [0.0], PERCENTILES).tolist()
            end_s = max((record.end.t for record in records if record.end), default=0.0)
            results.append((summarize(records, end_s, starved_after), met / len(records), curve))
            on_run()
        everywhere = sorted(set(range(len(requests))).intersection(*latencies.values()))
        for name, own in latencies.items():
            common[name] += (own[position] for position in everywhere)
    return {
        name: PolicyResult(
            [summary for summary, _, _ in results],
            float(np.mean([met for _, met, _ in results])),
            np.mean([curve for _, _, curve in results], axis=0).tolist(),
            len(common[name]),
            Percentiles.from_values(common[name]),
        )
        for name, results in runs.items()
    }
