"""`iq-console bench` measures the latency and throughput of any OpenAI-compatible server."""

import random
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Context, Option

from iq_console.cli import shared_options as opt
from iq_console.cli.config_file_flags import command_line_flags
from iq_console.cli.output import print_json, print_message, print_table
from iq_console.reports import formatting
from scheduler.core.events import OUTCOMES
from scheduler.errors import InferQueueError

if TYPE_CHECKING:
    from workloads.traffic.http_benchmark import BenchResult

# With no workload, this many built-in prompts are sent.
_DEFAULT_REQUESTS = 40
_SYNTHETIC_AGENT_FLAGS = {"turns", "system_tokens", "task_tokens", "result_tokens"}


def _agent_option(help_text: str) -> Any:
    return Option(min=1, max=1_000_000, help=f"For synthetic agents: {help_text}")


def bench(
    context: Context,
    url: Annotated[
        str, Argument(help="The URL of an OpenAI-compatible server.")
    ] = f"http://127.0.0.1:{opt.DEFAULT_PORT}",
    against: Annotated[
        str | None, Option(metavar="URL", help="A second server, which gets the same requests.")
    ] = None,
    workload: Annotated[
        Path | None, Option(help="A file of requests to send. [default: the built-in prompts]")
    ] = None,
    requests: opt.Requests = None,
    rate: opt.Rate = None,
    arrivals: opt.Arrivals = None,
    speed: opt.Speed = 1.0,
    think: Annotated[
        float | None,
        opt.positive_option(
            "Seconds between an answer and its conversation's next turn. "
            "[default: 5 on average; 1 for synthetic agents]"
        ),
    ] = None,
    agents: Annotated[
        int | None,
        Option(
            min=1,
            max=10_000,
            help="Run this many conversations at once: the workload's, or else synthetic agents.",
        ),
    ] = None,
    turns: Annotated[int, _agent_option("the turns of each conversation.")] = 4,
    system_tokens: Annotated[int, _agent_option("tokens in the shared system prompt.")] = 1000,
    task_tokens: Annotated[int, _agent_option("tokens in each agent's task.")] = 600,
    result_tokens: Annotated[int, _agent_option("tokens in each tool result.")] = 120,
    scale: opt.Scale = 1.0,
    max_tokens: Annotated[
        int | None, Option(min=1, help="Limit each answer to this many tokens.")
    ] = None,
    ignore_eos: Annotated[
        bool, Option("--ignore-eos", help="Run each answer to its limit of tokens.")
    ] = False,
    seed: opt.Seed = 0,
    seeds: Annotated[
        int, Option(min=1, max=100, help="How many rounds to run. Seeds count up from --seed.")
    ] = 1,
    model: Annotated[
        str | None, Option(help="The model to ask. [default: the first that the server lists]")
    ] = None,
    api_key: Annotated[
        str | None,
        Option(envvar="INFERQUEUE_API_KEY", help="An API key, sent to the first server only."),
    ] = None,
    timeout: Annotated[
        float, opt.positive_option("Seconds after which a request counts as timed out.")
    ] = 600,
    json: opt.AsJson = False,
) -> None:
    """Measure any OpenAI-compatible server over HTTP. By default, send a burst of 40 requests."""
    from workloads.readers import read_workload
    from workloads.traffic import built_in_prompts
    from workloads.traffic.http_benchmark import BenchTarget, figure_ratios
    from workloads.traffic.send_schedule import TrafficSpec
    from workloads.traffic.synthetic_agents import SyntheticAgents

    if agents and (rate or arrivals):
        raise InferQueueError("Agents set their own pace. Leave out --rate and --arrivals.")
    agent_flags = command_line_flags(context) & _SYNTHETIC_AGENT_FLAGS
    if agent_flags and (workload or not agents):
        flag = min(agent_flags).replace("_", "-")
        raise InferQueueError(
            f"--{flag} is for synthetic agents. Give --agents, and no --workload."
        )

    file_rows = read_workload(workload, print_message) if workload else []
    if scale != 1:
        file_rows = [row.scaled(scale) for row in file_rows]
    synthetic = None
    if agents and not workload:
        synthetic = SyntheticAgents(
            agents=agents,
            turns=turns,
            system_tokens=system_tokens,
            task_tokens=task_tokens,
            result_tokens=result_tokens,
            answer_tokens=max_tokens or SyntheticAgents.answer_tokens,
            think_s=think or SyntheticAgents.think_s,
        )
    traffic = TrafficSpec.from_flags(
        arrivals,
        rate,
        speed=speed,
        think_s=think or TrafficSpec.think_s,
        requests=requests if workload else None,
        agents=agents,
    )
    server = BenchTarget(url, api_key, model, max_tokens, ignore_eos or bool(synthetic), timeout)
    targets = {"server": server}
    if against:
        targets["against"] = replace(server, url=against, api_key=None)

    results: dict[str, list[BenchResult]] = {name: [] for name in targets}
    order = list(targets)
    for round_seed in range(seed, seed + seeds):
        rows = synthetic.rows(round_seed) if synthetic else file_rows
        if not rows:
            count = requests or _DEFAULT_REQUESTS
            rows = built_in_prompts.draw(count, "mixed", random.Random(round_seed))
        for name in order:
            print_message(f"Seed {round_seed}: {name}...")
            results[name].append(targets[name].run(rows, traffic, round_seed))
        # The servers alternate at going first, so that a machine that drifts favours neither.
        order.reverse()

    ratios = figure_ratios(results["server"], results["against"]) if against else None
    any_mock = any(result.source == "mock" for rounds in results.values() for result in rounds)
    source = "mock" if any_mock else "real"
    if json:
        figures = {"source": source, **results}
        print_json(figures if ratios is None else figures | {"ratios": ratios})
        return
    _print_outcomes(results, source.upper())
    _print_means(results, ratios, source.upper())


def _print_outcomes(results: dict[str, list["BenchResult"]], label: str) -> None:
    counts = ("offered", *OUTCOMES)
    rows = [
        [name, *(str(sum(getattr(result, count) for result in rounds)) for count in counts)]
        for name, rounds in results.items()
    ]
    print_table(f"Outcomes  {label}", ("", *counts), rows)


def _print_means(
    results: dict[str, list["BenchResult"]], ratios: dict[str, dict[str, float]] | None, label: str
) -> None:
    """Prints a table of the benchmark's figures for each server, averaged over the rounds.

    With two servers, each row also has the ratio between them.
    """
    from iq_console.reports.report_tables import format_figure
    from workloads.traffic.http_benchmark import headline_figures

    def mean(rounds: Sequence["BenchResult"], figure: str) -> float | None:
        values = [headline_figures(result)[figure] for result in rounds]
        known = [value for value in values if value is not None]
        return sum(known) / len(known) if known else None

    heading = ["", *results]
    if ratios is not None:
        heading += ["ratio", "least", "most"]
    rows = []
    for figure in headline_figures(results["server"][0]):
        row = [figure, *(format_figure(mean(rounds, figure)) for rounds in results.values())]
        if ratios is not None:
            ratio = ratios.get(figure, {})
            row += [formatting.number(ratio.get(part)) for part in ("ratio", "min", "max")]
        rows.append(row)
    title = f"Means over {len(results['server'])} rounds; times in seconds  {label}"
    print_table(title, heading, rows)
