"""The command that measures a server from outside."""

import random
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Context, Option

from iq_console.cli import shared_options as opt
from iq_console.cli.config_flags import command_line_flags
from iq_console.cli.output import print_json, print_message, print_table
from iq_console.cli.server.serve import DEFAULT_PORT
from iq_console.reports import formatting
from scheduler.core.events import OUTCOMES
from scheduler.errors import InferQueueError

_BURST = 40


def _of_agents(what: str) -> Any:
    return Option(min=1, max=1_000_000, help=f"{what} made-up agent.")


def bench(
    context: Context,
    url: Annotated[
        str, Argument(help="An OpenAI-compatible server.")
    ] = f"http://127.0.0.1:{DEFAULT_PORT}",
    against: Annotated[
        str | None, Option(metavar="URL", help="A second server, for the same requests.")
    ] = None,
    workload: Annotated[Path | None, Option(help="The requests. [built-in prompts, mixed]")] = None,
    requests: opt.Requests = None,
    rate: opt.Rate = None,
    arrivals: opt.Arrivals = None,
    speed: opt.Speed = 1.0,
    think: Annotated[
        float | None,
        opt.positive_option("Seconds before a chat's next turn. [5 on average; agents, 1]"),
    ] = None,
    agents: Annotated[
        int | None,
        Option(min=1, max=10_000, help="Conversations at once: the workload's, or made-up agents."),
    ] = None,
    turns: Annotated[int, _of_agents("Turns of each")] = 4,
    system_tokens: Annotated[int, _of_agents("The system prompt of every")] = 1000,
    task_tokens: Annotated[int, _of_agents("The task of each")] = 600,
    result_tokens: Annotated[int, _of_agents("A tool's result for each")] = 120,
    scale: opt.Scale = 1.0,
    max_tokens: Annotated[int | None, Option(min=1, help="Cap each answer.")] = None,
    ignore_eos: Annotated[bool, Option("--ignore-eos", help="Run each answer to its cap.")] = False,
    seed: opt.Seed = 0,
    seeds: Annotated[
        int, Option(min=1, max=100, help="Rounds, with seeds counting up from --seed.")
    ] = 1,
    model: Annotated[
        str | None, Option(help="The model's name. [the first that the server lists]")
    ] = None,
    api_key: Annotated[
        str | None, Option(envvar="INFERQUEUE_API_KEY", help="Sent to the first server only.")
    ] = None,
    timeout: Annotated[
        float, opt.positive_option("Seconds after which a request counts as timed out.")
    ] = 600,
    json: opt.AsJson = False,
) -> None:
    """Measure a server with seeded, open-loop traffic: by default, a burst of 40."""
    from iq_console.reports.report_tables import format_figure
    from workloads.readers import read_workload
    from workloads.traffic import built_in_prompts
    from workloads.traffic.http_benchmark import (
        BenchResult,
        BenchTarget,
        figure_ratios,
        headline_figures,
    )
    from workloads.traffic.send_schedule import TrafficSpec
    from workloads.traffic.synthetic_agents import SyntheticAgents

    if agents and (rate or arrivals):
        raise InferQueueError("--agents sets the pace itself. Leave out --rate and --arrivals.")
    sized = command_line_flags(context) & {"turns", "system_tokens", "task_tokens", "result_tokens"}
    if sized and (workload or not agents):
        flag = min(sized).replace("_", "-")
        raise InferQueueError(f"--{flag} is for made-up agents. Give --agents, and no --workload.")
    rows = read_workload(workload, print_message) if workload else []
    rows = rows if scale == 1 else [row.scaled(scale) for row in rows]
    traffic = TrafficSpec.from_flags(
        arrivals,
        rate,
        speed=speed,
        think_s=think or 5.0,
        requests=requests if rows else None,
        agents=agents,
    )
    crew = None
    if agents and not rows:
        sizes = (
            system_tokens,
            task_tokens,
            result_tokens,
            max_tokens or SyntheticAgents.answer_tokens,
        )
        crew = SyntheticAgents(agents, turns, *sizes, think or SyntheticAgents.think_s)
    first = BenchTarget(url, api_key, model, max_tokens, ignore_eos or bool(crew), timeout)
    targets = {"server": first} | (
        {"against": replace(first, url=against, api_key=None)} if against else {}
    )
    rounds: dict[str, list[BenchResult]] = {name: [] for name in targets}
    for number, own_seed in enumerate(range(seed, seed + seeds)):
        own_rows = crew.rows(own_seed) if crew else rows
        own_rows = own_rows or built_in_prompts.draw(
            requests or _BURST, "mixed", random.Random(own_seed)
        )
        # They take turns at going first, so that a drifting machine favours neither.
        for name in list(targets)[:: -1 if number % 2 else 1]:
            print_message(f"Seed {own_seed}: {name}...")
            rounds[name].append(targets[name].run(own_rows, traffic, own_seed))
    compared = figure_ratios(rounds["server"], rounds["against"]) if against else {}
    source = "mock" if any(m.source == "mock" for own in rounds.values() for m in own) else "real"
    if json:
        print_json({"source": source, **rounds} | ({"ratios": compared} if against else {}))
        return
    counts = (
        [name, *(str(sum(getattr(m, key) for m in own)) for key in ("offered", *OUTCOMES))]
        for name, own in rounds.items()
    )
    print_table(f"Outcomes  {source.upper()}", ("", "offered", *OUTCOMES), counts)
    lines = []
    for key in headline_figures(rounds["server"][0]):
        values = (
            [v for m in own if (v := headline_figures(m)[key]) is not None]
            for own in rounds.values()
        )
        line = [key, *(format_figure(sum(own) / len(own) if own else None) for own in values)]
        lines.append(
            line
            + [
                formatting.number(compared.get(key, {}).get(part))
                for part in ("ratio", "min", "max")
                if against
            ]
        )
    heading = ("", *rounds, *(("ratio", "least", "most") if against else ()))
    print_table(f"Means over {seeds} rounds; times in seconds  {source.upper()}", heading, lines)
