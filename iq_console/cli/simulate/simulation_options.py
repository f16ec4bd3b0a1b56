"""The options that set up a simulation, shared by `compare`, `sweep` and `plan`."""

import sys
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

import recordings
from iq_console.cli import shared_options as opt
from iq_console.cli.output import print_message
from scheduler.core.cost_model import GPU_PRIOR, UNIT_COST, CostModel
from scheduler.core.settings import CACHED_PREFIXES, DEFAULT_DIAL, MAX_REPLICAS, Placement, Settings
from scheduler.errors import InferQueueError
from scheduler.policies import LIVE, find_policy

if TYPE_CHECKING:
    from workloads.simulate.scenario import Scenario
    from workloads.traffic.send_schedule import TrafficSpec

UNLIMITED_KV_TOKENS = 1 << 30


@dataclass(frozen=True)
class SimulationSetup:
    scenario: "Scenario"
    traffic: "TrafficSpec"
    pattern_given: bool
    settings: Settings
    cost: CostModel
    cost_text: str
    policies: list[str]
    seed: int

    def at_load(self, load: float) -> "TrafficSpec":
        rate = load * self.scenario.capacity_per_s(self.settings, self.cost)
        return replace(self.traffic, rate_per_s=rate, speed=1.0)

    def scalable(self) -> "SimulationSetup":
        from workloads.simulate.load_sweep import scalable_pattern

        pattern = (
            self.traffic.pattern if self.pattern_given else scalable_pattern(self.scenario.rows)
        )
        return replace(self, traffic=replace(self.traffic, pattern=pattern))

    def __str__(self) -> str:
        from workloads.simulate.multi_model_settings import describe_models

        pool = self.settings.kv_tokens
        models = describe_models(self.settings)
        agents = self.traffic.agents
        pace = f"{agents} agents at once" if agents else f"{self.traffic.pattern} arrivals"
        pace += ","
        if (replicas := self.settings.replicas) > 1:
            pace += f" {replicas} replicas placed {self.settings.placement}, each with"
        return (
            f"SIMULATED: {pace} {f'{models}, ' * bool(models)}{_slots(self.settings)}, "
            f"{'unlimited' if pool == UNLIMITED_KV_TOKENS else pool} KV tokens, predictor "
            f"{self.scenario.predictor}, cost {self.cost_text}"
        )


def _slots(settings: Settings) -> str:
    return (
        f"auto slots (up to {settings.slots})" if settings.auto_slots else f"{settings.slots} slots"
    )


def _cost(source: str | None) -> tuple[CostModel, str, Settings | None]:
    from workloads.analysis.recorded_run import RecordedRun

    if source is None:
        return (
            GPU_PRIOR,
            "assumed (an 8B model on a GPU, not measured; give --cost RECORDING)",
            None,
        )
    if source == "unit":
        return UNIT_COST, "unit (one second a step)", None
    run = RecordedRun.read(recordings.find(Path(source)), print_message)
    header = run.header
    text = (
        f"fitted to a {header.source.upper()} run of {header.model.name} on "
        f"{header.model.device} at {_slots(header.settings)}"
    )
    return run.fitted_cost(), text, run.fitted_settings()


def simulation_setup(
    workload: Annotated[Path, Argument(help="A workload file, a folder of them, or a recording.")],
    policies: Annotated[
        str, Option(help="Comma-separated; also fifo-lru, oracle-srpt, protect, static-batch.")
    ] = ",".join(LIVE),
    slots: Annotated[
        str | None,
        Option(
            metavar="auto|N",
            callback=opt.check_slots,
            help="Requests that decode at once. [auto; 4 with --cost unit]",
        ),
    ] = None,
    kv_tokens: opt.KvTokens = None,
    host_tokens: Annotated[
        int | None,
        Option(min=0, max=1 << 40, help="Tokens that host memory keeps. [pauses, and four pools]"),
    ] = None,
    replicas: Annotated[
        int, Option(min=1, max=MAX_REPLICAS, help="Behind the one queue, each of those sizes.")
    ] = 1,
    placement: Annotated[
        Placement, Option(help="Among replicas. The others are a proxy's, as baselines.")
    ] = "soonest",
    max_loaded: Annotated[
        int | None, Option(min=1, help="Of the rows' models, so many fit at once. [1, with --swap]")
    ] = None,
    swap: Annotated[
        float | None, opt.positive_option("Seconds that loading a model takes. [as recorded, or 8]")
    ] = None,
    scale: opt.Scale = 1.0,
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
    max_stall: Annotated[
        float | None, opt.positive_option("Seconds that a begun answer may stand still. [no limit]")
    ] = None,
    max_tokens: Annotated[int | None, Option(min=1, help="A ceiling on any answer.")] = None,
    config_file: opt.ConfigFile = None,
    state_dir: opt.LearnedFrom = None,
    shuffle_lengths: Annotated[
        bool, Option("--shuffle-lengths", help="Deal the lengths out among the rows, as a control.")
    ] = False,
) -> SimulationSetup:
    from iq_console.config.config_file import load_config
    from workloads.readers import read_workload
    from workloads.simulate.multi_model_settings import add_workload_models
    from workloads.simulate.scenario import Scenario
    from workloads.traffic.send_schedule import TrafficSpec

    names = [find_policy(n.strip(), simulated=True).name for n in policies.split(",") if n.strip()]
    if not names:
        raise InferQueueError(f"--policies is empty. Choose from: {', '.join(LIVE)}.")
    config = load_config(config_file)
    model, cost_text, recorded = _cost(cost)
    rows = read_workload(recordings.find(workload), print_message)
    rows = rows if scale == 1 else [row.scaled(scale) for row in rows]
    if max_tokens:
        rows = [replace(r, max_tokens=min(r.max_tokens or max_tokens, max_tokens)) for r in rows]
    keys = {key.tenant: key for key in config.keys}
    rows = [
        replace(row, weight=key.weight, max_people=key.crowd)
        if (key := keys.get(row.tenant.partition("/")[0]))
        else row
        for row in rows
    ]
    scenario = Scenario.from_rows(
        rows,
        predictor,
        state_dir=state_dir,
        shuffle_seed=seed if shuffle_lengths else None,
        warn=print_message,
    )
    # At unit cost a row is free, so the widest batch would always be chosen.
    cap, auto_slots = opt.parse_slots(slots or ("4" if model is UNIT_COST else "auto"))
    settings = Settings(
        slots=cap,
        auto_slots=auto_slots,
        kv_tokens=kv_tokens or UNLIMITED_KV_TOKENS,
        host_tokens=host_tokens,
        cached_prefixes=CACHED_PREFIXES * any(row.blocks for row in rows),
        dial=dial,
        step_tokens=None if model is UNIT_COST else 512,
        token_gap_s=recorded.token_gap_s if recorded else Settings().token_gap_s,
        max_queue=max_queue,
        max_queued_work_s=max_queued_work,
        queue_timeout_s=queue_timeout,
        max_stall_s=max_stall,
        classes=config.service_classes(),
        replicas=replicas,
        placement=placement,
    )
    settings = add_workload_models(settings, rows, model, recorded, max_loaded, swap)
    traffic = TrafficSpec(pattern=arrivals or "file", requests=requests, think_s=think)
    return SimulationSetup(
        scenario,
        traffic,
        bool(arrivals),
        settings,
        model,
        cost_text,
        list(dict.fromkeys(names)),
        seed,
    )


def progress_bar(total: int) -> Any:
    from tqdm import tqdm

    if sys.stderr.isatty():
        return tqdm(desc="Simulating", total=total, unit="run", leave=False)
    lines = "Simulating: {n} of {total} runs in {elapsed}{postfix}\n"
    return tqdm(total=total, bar_format=lines, delay=5, mininterval=5, maxinterval=5, miniters=1)
