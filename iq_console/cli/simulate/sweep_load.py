"""`iq-console sweep` simulates a workload at rising loads, to show where latency takes off."""

from collections.abc import Callable
from typing import Annotated

from typer import Option

from iq_console.cli import shared_options as opt
from iq_console.cli.output import print_chart, print_json, print_line, print_table
from iq_console.cli.simulate.simulation_options import (
    Seeds,
    SimulationSetup,
    progress_bar,
    simulation_setup,
)
from scheduler.core.events import OUTCOMES
from scheduler.errors import InferQueueError
from scheduler.telemetry.stats.request_summary import Summary


@opt.with_options_of(simulation_setup)
def sweep(
    build: Callable[[], SimulationSetup],
    loads: Annotated[
        str, Option(help="The loads to simulate, as fractions of capacity, separated by commas.")
    ] = "0.3,0.5,0.6,0.7,0.8,0.9,0.95,1.1",
    seeds: Seeds = 1,
    json: opt.AsJson = False,
) -> None:
    """Simulate latency and outcomes at several loads. The arrivals keep their shape."""
    from workloads.simulate.load_sweep import find_knee

    levels = _parse_loads(loads)
    setup = build().with_scalable_arrivals()
    with progress_bar(seeds * len(setup.policies) * len(levels)) as progress:
        by_load = [setup.at_load(load).simulate(seeds, progress) for load in levels]
    curves = {name: [results[name].summary for results in by_load] for name in setup.policies}
    knees = {name: find_knee(levels, curve) for name, curve in curves.items()}

    if json:
        print_json(
            {
                "source": "simulated",
                "capacity_per_s": setup.scenario.capacity_per_s(setup.settings, setup.cost),
                "loads": levels,
                "policies": curves,
                "knees": knees,
            }
        )
        return
    print_line(setup.describe(), "bold")
    for name, curve in curves.items():
        _print_curve(name, levels, curve, knees[name])
    _print_charts(levels, curves, knees)


def _parse_loads(text: str) -> list[float]:
    try:
        loads = sorted({float(part) for part in text.split(",")})
    except ValueError:
        loads = []
    if not 0 < len(loads) <= 50 or not all(0.001 <= load <= 100 for load in loads):
        raise InferQueueError("Give --loads up to 50 numbers from 0.001 to 100, like 0.5,0.8,0.95.")
    return loads


def _print_curve(policy: str, loads: list[float], curve: list[Summary], knee: float | None) -> None:
    from iq_console.reports.report_tables import format_figure

    rows = [
        [
            f"{load:g} < knee" if load == knee else f"{load:g}",
            format_figure(summary.latency.mean),
            format_figure(summary.latency.p99),
            *(str(getattr(summary, outcome)) for outcome in OUTCOMES),
        ]
        for load, summary in zip(loads, curve, strict=True)
    ]
    heading = ("load", "mean s", "p99 s", *(outcome.replace("_", " ") for outcome in OUTCOMES))
    print_table(f"{policy}  SIMULATED", heading, rows)


def _print_charts(
    loads: list[float], curves: dict[str, list[Summary]], knees: dict[str, float | None]
) -> None:
    """Plots mean latency against load, then the percentage completed, rejected and so on."""
    latencies = {}
    for policy, curve in curves.items():
        label = f"{policy} (knee {knees[policy] or 'not reached'})"
        latencies[label] = loads, [summary.latency.mean or 0.0 for summary in curve]
    print_chart("Mean latency in seconds against load  SIMULATED", latencies, log_y=True)
    for outcome in OUTCOMES:
        percents = {
            policy: (loads, [100 * getattr(point, outcome) / point.offered for point in curve])
            for policy, curve in curves.items()
        }
        if any(any(values) for _, values in percents.values()):
            print_chart(f"Percent {outcome.replace('_', ' ')} against load  SIMULATED", percents)
