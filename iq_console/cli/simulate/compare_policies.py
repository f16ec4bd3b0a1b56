"""`iq-console compare` simulates several scheduling policies on the same workload."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from iq_console.cli import shared_options as opt
from iq_console.cli.output import print_chart, print_json, print_line, print_table
from iq_console.cli.simulate.simulation_options import (
    Seeds,
    SimulationSetup,
    progress_bar,
    simulation_setup,
)
from iq_console.reports import formatting
from scheduler.errors import InferQueueError
from scheduler.telemetry.stats.request_summary import STARVATION_FACTOR

if TYPE_CHECKING:
    from workloads.simulate.compare_policies import PolicyResult

# The tables of ratios and of confidence intervals show these statistics of latency.
_STATISTICS = ("mean", "p50", "p99", "max")


@opt.with_options_of(simulation_setup)
def compare(
    build: Callable[[], SimulationSetup],
    load: Annotated[
        float | None,
        opt.positive_option(
            "Send Poisson arrivals at this fraction of the server's capacity, such as 0.9. "
            "[default: the file's own times]"
        ),
    ] = None,
    rate: opt.Rate = None,
    speed: opt.Speed = 1.0,
    agents: Annotated[
        int | None,
        Option(
            min=1, max=10_000, help="Run this many conversations at once; one starts as one ends."
        ),
    ] = None,
    seeds: Seeds = 1,
    starved_after: opt.StarvedAfter = STARVATION_FACTOR,
    score_ranges: Annotated[
        bool,
        Option(
            "--score-ranges",
            help="Also measure how often a request's estimated start (ETA) holds. Slower.",
        ),
    ] = False,
    json: opt.AsJson = False,
) -> None:
    """Compare scheduling policies by simulating the same requests."""
    from iq_console.reports.report_tables import summary_tables
    from workloads.simulate.compare_policies import PERCENTILES

    if load and rate:
        raise InferQueueError("--load and --rate both set the arrival rate. Give one of them.")
    if agents and (load or rate):
        raise InferQueueError("Agents set their own pace. Leave out --load and --rate.")
    setup = build().with_traffic(agents=agents)
    if agents and setup.pattern_given:
        raise InferQueueError("Agents set their own pace. Leave out --arrivals.")
    if (load or rate) and not setup.pattern_given:
        setup = setup.with_traffic(pattern="poisson")
    setup = setup.at_load(load) if load else setup.with_traffic(rate_per_s=rate, speed=speed)
    with progress_bar(seeds * len(setup.policies)) as progress:
        results = setup.simulate(seeds, progress, starved_after, score_etas=score_ranges)

    if json:
        print_json(_figures(results, seeds))
        return
    print_line(f"{setup.describe()}, load {load:g}" if load else setup.describe(), "bold")
    summaries = {name: result.summary for name, result in results.items()}
    for table in summary_tables("SIMULATED", summaries):
        print_table(table.title, table.heading, table.rows)
    _print_ratios(results)
    if seeds > 1:
        _print_confidence_intervals(results, seeds)
    curves = {name: (PERCENTILES, result.latency_curve) for name, result in results.items()}
    print_chart("Latency in seconds by percentile  SIMULATED", curves, log_y=True)


def _figures(results: dict[str, "PolicyResult"], seeds: int) -> dict[str, Any]:
    """Returns what `compare --json` prints."""
    figures = {
        "source": "simulated",
        "policies": {name: result.summary for name, result in results.items()},
        "objectives_met": {name: result.objectives_met for name, result in results.items()},
        "common_requests": min(result.common_requests for result in results.values()),
        "common_latency": {name: result.common_latency for name, result in results.items()},
        "seeds": seeds,
    }
    if seeds > 1:
        figures["confidence_95"] = {name: result.confidence() for name, result in results.items()}
    return figures


def _print_ratios(results: dict[str, "PolicyResult"]) -> None:
    """Prints each policy's latency as a multiple of the first policy's."""
    first = next(iter(results))
    title = f"Latency as a ratio to {first}'s"
    common = results[first].common_requests
    if all(result.summary.completed == common for result in results.values()):
        latencies = {name: result.summary.latency for name, result in results.items()}
    else:
        # Under a queue limit or a timeout, each policy completes a different set of requests.
        latencies = {name: result.common_latency for name, result in results.items()}
        title += f", over the {common} requests that all of them completed"

    def ratio(name: str, statistic: str) -> str:
        value = getattr(latencies[name], statistic)
        baseline = getattr(latencies[first], statistic)
        return formatting.number(value / baseline if value is not None and baseline else None)

    rows = [
        [
            name,
            *(ratio(name, statistic) for statistic in _STATISTICS),
            formatting.percent(result.objectives_met),
            formatting.percent(result.summary.start_range_held),
        ]
        for name, result in results.items()
    ]
    heading = ("", *_STATISTICS, "first tokens on time", "started within ETA")
    print_table(f"{title}  SIMULATED", heading, rows)


def _print_confidence_intervals(results: dict[str, "PolicyResult"], seeds: int) -> None:
    from iq_console.reports.report_tables import format_figure

    rows = []
    for name, result in results.items():
        latency = result.confidence()["latency"]
        intervals = (latency[statistic] or () for statistic in _STATISTICS)
        rows.append([name, *(" to ".join(map(format_figure, ends)) for ends in intervals)])
    title = f"95% confidence intervals of latency, over {seeds} seeds  SIMULATED"
    print_table(title, ("", *_STATISTICS), rows)
