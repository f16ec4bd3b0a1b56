"""The commands that run the scheduler on a virtual clock."""

import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

import recordings
from iq_console import words
from iq_console.cli import options as opt
from iq_console.cli.output import chart, print_json, show, table, tell
from scheduler.core.cost import GPU_PRIOR, UNIT, CostModel
from scheduler.core.settings import DEFAULT_DIAL, Settings
from scheduler.errors import InferQueueError
from scheduler.policies import LIVE, find_policy
from scheduler.telemetry.summary import STARVED_AFTER

if TYPE_CHECKING:
    from workloads.compare import Trial
    from workloads.scenario import Scenario, Traffic

_UNLIMITED = 1 << 30
_PLAN_REQUESTS = 1000
Seeds = Annotated[int, Option(min=1, max=1000, help="Runs, with seeds counting up from --seed.")]


@dataclass(frozen=True)
class _Setup:
    scenario: "Scenario"
    traffic: "Traffic"
    pattern_given: bool
    settings: Settings
    slots_given: bool
    cost: CostModel
    cost_text: str
    policies: list[str]
    seed: int

    def at_load(self, load: float) -> "Traffic":
        rate = load * self.scenario.capacity_per_s(self.settings, self.cost)
        return replace(self.traffic, rate_per_s=rate, speed=1.0)

    def scalable(self) -> "_Setup":
        from workloads.sweep import scalable_pattern

        pattern = (
            self.traffic.pattern if self.pattern_given else scalable_pattern(self.scenario.rows)
        )
        return replace(self, traffic=replace(self.traffic, pattern=pattern))

    def __str__(self) -> str:
        pool = self.settings.kv_tokens
        return (
            f"SIMULATED: {self.traffic.pattern} arrivals, {self.settings.slots} slots, "
            f"{'unlimited' if pool == _UNLIMITED else pool} KV tokens, predictor "
            f"{self.scenario.predictor}, cost {self.cost_text}"
        )


def _cost(source: str | None) -> tuple[CostModel, str, Settings | None]:
    from workloads.run import Run

    if source is None:
        return (
            GPU_PRIOR,
            "assumed (an 8B model on a GPU, not measured; give --cost RECORDING)",
            None,
        )
    if source == "unit":
        return UNIT, "unit (one second a step)", None
    run = Run.read(recordings.find(Path(source)), tell)
    header = run.header
    text = (
        f"fitted to a {header.source.upper()} run of {header.model.name} on "
        f"{header.model.device} at {header.settings.slots} slots"
    )
    return run.cost(), text, header.settings


def _setup(
    workload: Annotated[Path, Argument(help="A workload file of any known kind, or a recording.")],
    policies: Annotated[
        str, Option(help="Comma-separated; also oracle-srpt, protect, static-batch.")
    ] = ",".join(LIVE),
    slots: Annotated[
        int | None, Option(min=1, max=128, help="Requests that decode at once. [4]")
    ] = None,
    kv_tokens: opt.KvTokens = None,
    predictor: Annotated[
        str | None,
        Option(
            help=(
                "distilbert, prompt-length, column, oracle, or a file from `train`. "
                "[distilbert; prompt-length without text]"
            )
        ),
    ] = None,
    cost: Annotated[
        str | None, Option(metavar="RECORDING|unit", help="What a step costs. [an assumed GPU]")
    ] = None,
    requests: opt.Requests = None,
    seed: opt.Seed = 0,
    arrivals: opt.Arrivals = None,
    think: opt.Think = 5.0,
    dial: opt.Dial = DEFAULT_DIAL,
    max_queue: Annotated[
        int | None, Option(min=0, help="Refuse past this many waiting requests.")
    ] = None,
    max_queued_work: opt.MaxQueuedWork = None,
    queue_timeout: opt.QueueTimeout = None,
    max_tokens: Annotated[int | None, Option(min=1, help="A ceiling on any answer.")] = None,
    config_file: opt.ConfigFile = None,
    state_dir: opt.LearnedFrom = None,
    shuffle_lengths: Annotated[
        bool, Option("--shuffle-lengths", help="Deal the lengths out among the rows, as a control.")
    ] = False,
) -> _Setup:
    from iq_console.config import load_config
    from workloads.readers import read_workload
    from workloads.scenario import Scenario, Traffic

    names = [find_policy(n.strip(), simulated=True).name for n in policies.split(",") if n.strip()]
    if not names:
        raise InferQueueError(f"--policies is empty. Choose from: {', '.join(LIVE)}.")
    config = load_config(config_file)
    model, cost_text, recorded = _cost(cost)
    rows = read_workload(recordings.find(workload), tell)
    if max_tokens or config.keys:
        weights = {key.tenant: key.weight for key in config.keys}
        rows = [
            replace(
                row,
                max_tokens=min(filter(None, (row.max_tokens, max_tokens)), default=None),
                weight=weights.get(row.tenant, row.weight),
            )
            for row in rows
        ]
    scenario = Scenario.of(
        rows,
        predictor,
        state_dir=state_dir,
        shuffle_seed=seed if shuffle_lengths else None,
        warn=tell,
    )
    settings = Settings(
        slots=slots or 4,
        kv_tokens=kv_tokens or _UNLIMITED,
        dial=dial,
        step_tokens=None if model is UNIT else 512,
        token_gap_s=recorded.token_gap_s if recorded else Settings().token_gap_s,
        max_queue=max_queue,
        max_queued_work_s=max_queued_work,
        queue_timeout_s=queue_timeout,
        classes=config.service_classes(),
    )
    traffic = Traffic(pattern=arrivals or "file", requests=requests, think_s=think)
    return _Setup(
        scenario,
        traffic,
        bool(arrivals),
        settings,
        bool(slots),
        model,
        cost_text,
        list(dict.fromkeys(names)),
        seed,
    )


def _trials(
    setup: _Setup, traffic: "Traffic", seeds: int, bar: Any, **how: Any
) -> dict[str, "Trial"]:
    from workloads.compare import compare

    each = range(setup.seed, setup.seed + seeds)
    return compare(
        setup.scenario,
        traffic,
        setup.settings,
        setup.cost,
        setup.policies,
        each,
        on_run=bar.update,
        **how,
    )


def _progress(total: int | None) -> Any:
    from tqdm import tqdm

    return tqdm(desc="Simulating", total=total, unit="run", disable=None, leave=False)


@opt.sharing(_setup)
def compare(
    build: Callable[[], _Setup],
    load: Annotated[
        float | None,
        opt.above_zero("Poisson arrivals at this share of capacity. [the file's own times]"),
    ] = None,
    rate: opt.Rate = None,
    speed: opt.Speed = 1.0,
    seeds: Seeds = 1,
    starved_after: opt.StarvedAfter = STARVED_AFTER,
    score_ranges: Annotated[
        bool, Option("--score-ranges", help="Also measure how often start ranges hold. Slower.")
    ] = False,
    json: opt.Json = False,
) -> None:
    """Simulate policies on the same requests."""
    from iq_console.sections import figure, summary_sections
    from workloads.compare import PERCENTILES

    if load and rate:
        raise InferQueueError("--load and --rate both set the pace. Give one of them.")
    setup = build()
    if (load or rate) and not setup.pattern_given:
        setup = replace(setup, traffic=replace(setup.traffic, pattern="poisson"))
    traffic = setup.at_load(load) if load else replace(setup.traffic, rate_per_s=rate, speed=speed)
    with _progress(seeds * len(setup.policies)) as bar:
        trials = _trials(
            setup, traffic, seeds, bar, starved_after=starved_after, forecast=score_ranges
        )
    summaries = {name: trial.summary for name, trial in trials.items()}
    intervals = {name: trial.confidence() for name, trial in trials.items()}
    if json:
        met = {name: trial.objectives_met for name, trial in trials.items()}
        extra = {"confidence_95": intervals} if seeds > 1 else {}
        print_json(
            {
                "source": "simulated",
                "policies": summaries,
                "objectives_met": met,
                "seeds": seeds,
                **extra,
            }
        )
        return
    show(f"{setup}, load {load:g}" if load else str(setup), "bold")
    for section in summary_sections("SIMULATED", summaries):
        table(*section[:3])
    first = next(iter(summaries))
    figures = ("mean", "p50", "p99", "max")

    def against_first(name: str, figure: str) -> str:
        own, base = (getattr(summaries[n].latency, figure) for n in (name, first))
        return words.number(own / base if own is not None and base else None)

    table(
        f"Latency as a ratio to {first}'s  SIMULATED",
        ("", *figures, "first tokens on time", "start ranges held"),
        (
            [
                name,
                *(against_first(name, f) for f in figures),
                words.share(trial.objectives_met),
                words.share(summaries[name].start_range_held),
            ]
            for name, trial in trials.items()
        ),
    )
    if seeds > 1:
        table(
            f"95% confidence intervals of latency, over {seeds} seeds  SIMULATED",
            ("", *figures),
            (
                [name, *(" to ".join(map(figure, own["latency"][f] or ())) for f in figures)]
                for name, own in intervals.items()
            ),
        )
    curves = {name: (PERCENTILES, trial.latency_curve) for name, trial in trials.items()}
    chart("Latency in seconds by percentile  SIMULATED", curves, log_y=True)


def _loads(text: str) -> list[float]:
    try:
        loads = sorted({float(part) for part in text.split(",")})
    except ValueError:
        loads = []
    if not 0 < len(loads) <= 50 or not all(0.001 <= load <= 100 for load in loads):
        raise InferQueueError("Give --loads up to 50 numbers from 0.001 to 100, like 0.5,0.8,0.95.")
    return loads


@opt.sharing(_setup)
def sweep(
    build: Callable[[], _Setup],
    loads: Annotated[
        str, Option(help="Shares of capacity, comma-separated.")
    ] = "0.3,0.5,0.6,0.7,0.8,0.9,0.95,1.1",
    seeds: Seeds = 1,
    json: opt.Json = False,
) -> None:
    """Simulate latency and outcomes against load, keeping the shape of the arrivals."""
    from iq_console.sections import OUTCOME_HEADING, figure, outcome_cells
    from workloads.sweep import knee

    levels = _loads(loads)
    setup = build().scalable()
    with _progress(seeds * len(setup.policies) * len(levels)) as bar:
        runs = [_trials(setup, setup.at_load(load), seeds, bar) for load in levels]
    curves = {name: [run[name].summary for run in runs] for name in setup.policies}
    knees = {name: knee(levels, curve) for name, curve in curves.items()}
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
    show(str(setup), "bold")
    for name, curve in curves.items():
        rows = (
            [
                f"{load:g}{' < knee' * (load == knees[name])}",
                figure(s.latency.mean),
                figure(s.latency.p99),
                *outcome_cells(s)[1:6],
            ]
            for load, s in zip(levels, curve, strict=True)
        )
        table(f"{name}  SIMULATED", ("load", "mean s", "p99 s", *OUTCOME_HEADING[1:6]), rows)
    means = {
        f"{name} (knee {knees[name] or 'not reached'})": (
            levels,
            [s.latency.mean or 0.0 for s in curve],
        )
        for name, curve in curves.items()
    }
    chart("Mean latency in seconds against load  SIMULATED", means, log_y=True)
    for outcome in ("completed", "rejected", "cancelled", "timed_out", "failed"):
        shares = {
            n: (levels, [100 * getattr(s, outcome) / s.offered for s in c])
            for n, c in curves.items()
        }
        if any(any(values) for _, values in shares.values()):
            chart(f"Percent {outcome.replace('_', ' ')} against load  SIMULATED", shares)


def _gibibytes(text: str) -> float:
    found = re.fullmatch(r"(\d*\.?\d+)\s*([gm])?(?:i?b)?", text.strip().lower())
    if found is None:
        raise InferQueueError(f"Cannot read --gpu-memory {text!r}. Write GiB, like 24 or 24GiB.")
    return float(found[1]) / (1024 if found[2] == "m" else 1)


@opt.sharing(_setup)
def plan(
    build: Callable[[], _Setup],
    model: opt.Model,
    gpu_memory: Annotated[str, Option(help="The GPU's memory in GiB.")],
    objective: Annotated[
        str, Option(help="mean, max or pNN, of ttft, latency or wait.")
    ] = "p95 ttft < 2s",
    kv_type: opt.KvType = "f16",
    gpu_price: Annotated[float | None, opt.above_zero("What one GPU costs an hour.")] = None,
    rate: Annotated[
        float | None, opt.above_zero("Requests a second to provide for. [the file's own]")
    ] = None,
    json: opt.Json = False,
) -> None:
    """Size a server: what fits, what rate meets an objective, and what a policy saves."""
    from scheduler.models.pull import pull
    from scheduler.models.shape import read_shape
    from workloads.capacity import Objective, Planner

    goal, gpu_bytes = Objective.parse(objective), _gibibytes(gpu_memory) * 2**30
    shape = read_shape(pull(str(model)))
    setup = build().scalable()
    rows = len(setup.scenario.rows)
    traffic = replace(
        setup.traffic,
        requests=setup.traffic.requests
        or (None if _PLAN_REQUESTS / 2 <= rows <= _PLAN_REQUESTS else _PLAN_REQUESTS),
    )
    pool = setup.settings.kv_tokens
    with _progress(None) as bar:
        planner = Planner(
            setup.scenario, traffic, setup.settings, setup.cost, goal, setup.seed, bar.update
        )
        found = planner.plan(
            shape,
            gpu_bytes,
            kv_type,
            setup.policies,
            slots=setup.settings.slots if setup.slots_given else None,
            kv_tokens=None if pool == _UNLIMITED else pool,
            demand_per_s=rate,
            price=gpu_price,
        )
    found.assumptions.insert(
        0, f"Step times: {setup.cost_text}. Other batch sizes are extrapolated."
    )
    if json:
        print_json(found)
        return
    show(f"SIMULATED plan for {found.objective}", "bold")
    facts = [
        ["KV bytes a token", f"{found.kv_bytes_per_token:,}"],
        ["pool that fits, in tokens", f"{found.pool_tokens_that_fit:,}"],
        ["requests at once, of the mean size", f"{found.max_concurrent:,}"],
        ["requests at once, of the largest size", f"{found.max_concurrent_at_largest:,}"],
    ]
    table("Memory", ("", "value"), facts)
    table(
        "The highest rate that meets the objective  SIMULATED",
        ("", "requests/s", "load", "GPUs", "saved", "a month", "saved"),
        (
            [
                name,
                f"{o.rate_per_s:.3g}" if o.rate_per_s else "none",
                words.number(o.load),
                *(
                    words.number(v, 0)
                    for v in (o.gpus, o.gpus_saved, o.monthly_cost, o.monthly_saving)
                ),
            ]
            for name, o in found.policies.items()
        ),
    )
    show()
    show(f"Suggested: --slots {found.slots} --kv-tokens {found.kv_tokens}", "bold")
    show("Assumptions:")
    for assumption in found.assumptions:
        show(f"- {assumption}")
