"""The commands that compare policies on a virtual clock."""

from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from iq_console.cli import shared_options as opt
from iq_console.cli.output import print_chart, print_json, print_line, print_table
from iq_console.cli.simulate.simulation_options import (
    SimulationSetup,
    progress_bar,
    simulation_setup,
)
from iq_console.reports import formatting
from scheduler.errors import InferQueueError
from scheduler.telemetry.stats.request_summary import STARVATION_FACTOR

if TYPE_CHECKING:
    from workloads.simulate.compare_policies import PolicyResult
    from workloads.traffic.send_schedule import TrafficSpec

Seeds = Annotated[int, Option(min=1, max=1000, help="Runs, with seeds counting up from --seed.")]


def _trials(
    setup: SimulationSetup, traffic: "TrafficSpec", seeds: int, bar: Any, **how: Any
) -> dict[str, "PolicyResult"]:
    from workloads.simulate.compare_policies import simulate_policies

    each = range(setup.seed, setup.seed + seeds)
    return simulate_policies(
        setup.scenario,
        traffic,
        setup.settings,
        setup.cost,
        setup.policies,
        each,
        on_run=bar.update,
        **how,
    )


@opt.with_options_of(simulation_setup)
def simulate_policies(
    build: Callable[[], SimulationSetup],
    load: Annotated[
        float | None,
        opt.positive_option("Poisson arrivals at this share of capacity. [the file's own times]"),
    ] = None,
    rate: opt.Rate = None,
    speed: opt.Speed = 1.0,
    agents: opt.Agents = None,
    seeds: Seeds = 1,
    starved_after: opt.StarvedAfter = STARVATION_FACTOR,
    score_ranges: Annotated[
        bool, Option("--score-ranges", help="Also measure how often start ranges hold. Slower.")
    ] = False,
    json: opt.AsJson = False,
) -> None:
    """Simulate policies on the same requests."""
    from iq_console.reports.report_tables import format_figure, summary_tables
    from workloads.simulate.compare_policies import PERCENTILES

    if load and rate:
        raise InferQueueError("--load and --rate both set the pace. Give one of them.")
    if agents and (load or rate):
        raise InferQueueError("--agents sets the pace itself. Leave out --load and --rate.")
    setup = build()
    if agents and setup.pattern_given:
        raise InferQueueError("--agents sets the pace itself. Leave out --arrivals.")
    setup = replace(setup, traffic=replace(setup.traffic, agents=agents))
    if (load or rate) and not setup.pattern_given:
        setup = replace(setup, traffic=replace(setup.traffic, pattern="poisson"))
    traffic = setup.at_load(load) if load else replace(setup.traffic, rate_per_s=rate, speed=speed)
    with progress_bar(seeds * len(setup.policies)) as bar:
        trials = _trials(
            setup, traffic, seeds, bar, starved_after=starved_after, forecast=score_ranges
        )
    summaries = {name: trial.summary for name, trial in trials.items()}
    intervals = {name: trial.confidence() for name, trial in trials.items()}
    common = min(trial.common_requests for trial in trials.values())
    if json:
        met = {name: trial.objectives_met for name, trial in trials.items()}
        extra = {"confidence_95": intervals} if seeds > 1 else {}
        print_json(
            {
                "source": "simulated",
                "policies": summaries,
                "objectives_met": met,
                "common_requests": common,
                "common_latency": {name: t.common_latency for name, t in trials.items()},
                "seeds": seeds,
                **extra,
            }
        )
        return
    print_line(f"{setup}, load {load:g}" if load else str(setup), "bold")
    for section in summary_tables("SIMULATED", summaries):
        print_table(*section[:3])
    first = next(iter(summaries))
    figures = ("mean", "p50", "p99", "max")

    # Under a queue limit or a timeout, each policy completes a set of its own.
    alike = all(summary.completed == common for summary in summaries.values())
    latencies = {n: t.summary.latency if alike else t.common_latency for n, t in trials.items()}
    over = "" if alike else f", over the {common} requests that all of them completed"

    def against_first(name: str, figure: str) -> str:
        own, base = (getattr(latencies[n], figure) for n in (name, first))
        return formatting.number(own / base if own is not None and base else None)

    print_table(
        f"Latency as a ratio to {first}'s{over}  SIMULATED",
        ("", *figures, "first tokens on time", "start ranges held"),
        (
            [
                name,
                *(against_first(name, f) for f in figures),
                formatting.percent(trial.objectives_met),
                formatting.percent(summaries[name].start_range_held),
            ]
            for name, trial in trials.items()
        ),
    )
    if seeds > 1:
        print_table(
            f"95% confidence intervals of latency, over {seeds} seeds  SIMULATED",
            ("", *figures),
            (
                [name, *(" to ".join(map(format_figure, own["latency"][f] or ())) for f in figures)]
                for name, own in intervals.items()
            ),
        )
    curves = {name: (PERCENTILES, trial.latency_curve) for name, trial in trials.items()}
    print_chart("Latency in seconds by percentile  SIMULATED", curves, log_y=True)


def _loads(text: str) -> list[float]:
    try:
        loads = sorted({float(part) for part in text.split(",")})
    except ValueError:
        loads = []
    if not 0 < len(loads) <= 50 or not all(0.001 <= load <= 100 for load in loads):
        raise InferQueueError("Give --loads up to 50 numbers from 0.001 to 100, like 0.5,0.8,0.95.")
    return loads


@opt.with_options_of(simulation_setup)
def sweep(
    build: Callable[[], SimulationSetup],
    loads: Annotated[
        str, Option(help="Shares of capacity, comma-separated.")
    ] = "0.3,0.5,0.6,0.7,0.8,0.9,0.95,1.1",
    seeds: Seeds = 1,
    json: opt.AsJson = False,
) -> None:
    """Simulate latency and outcomes against load, keeping the shape of the arrivals."""
    from iq_console.reports.report_tables import OUTCOME_HEADING, format_figure, outcome_cells
    from workloads.simulate.load_sweep import find_knee

    levels = _loads(loads)
    setup = build().scalable()
    with progress_bar(seeds * len(setup.policies) * len(levels)) as bar:
        runs = [_trials(setup, setup.at_load(load), seeds, bar) for load in levels]
    curves = {name: [run[name].summary for run in runs] for name in setup.policies}
    knees = {name: find_knee(levels, curve) for name, curve in curves.items()}
    if json:
        capacity = setup.at_load(1).rate_per_s
        print_json(
            {
                "source": "simulated",
                "capacity_per_s": capacity,
                "loads": levels,
                "policies": curves,
                "knees": knees,
            }
        )
        return
    print_line(str(setup), "bold")
    for name, curve in curves.items():
        rows = (
            [
                f"{load:g}{' < knee' * (load == knees[name])}",
                format_figure(s.latency.mean),
                format_figure(s.latency.p99),
                *outcome_cells(s)[1:6],
            ]
            for load, s in zip(levels, curve, strict=True)
        )
        print_table(f"{name}  SIMULATED", ("load", "mean s", "p99 s", *OUTCOME_HEADING[1:6]), rows)
    means = {
        f"{name} (knee {knees[name] or 'not reached'})": (
            levels,
            [s.latency.mean or 0.0 for s in curve],
        )
        for name, curve in curves.items()
    }
    print_chart("Mean latency in seconds against load  SIMULATED", means, log_y=True)
    for outcome in ("completed", "rejected", "cancelled", "timed_out", "failed"):
        shares = {
            n: (levels, [100 * getattr(s, outcome) / s.offered for s in c])
            for n, c in curves.items()
        }
        if any(any(values) for _, values in shares.values()):
            print_chart(f"Percent {outcome.replace('_', ' ')} against load  SIMULATED", shares)
