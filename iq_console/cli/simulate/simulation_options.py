"""Declares the flags that `compare`, `sweep` and `plan` share, and turns them into a setup."""

import sys
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

import recordings
from iq_console.cli import shared_options as opt
from iq_console.cli.output import print_message
from iq_console.reports import formatting
from scheduler.core.cost_model import GPU_PRIOR, UNIT_COST, CostModel
from scheduler.core.settings import CACHED_PREFIXES, DEFAULT_DIAL, MAX_REPLICAS, Placement, Settings
from scheduler.errors import InferQueueError
from scheduler.policies import LIVE, find_policy
from scheduler.telemetry.stats.request_summary import STARVATION_FACTOR

if TYPE_CHECKING:
    from iq_console.config.config_file import Config
    from workloads.simulate.compare_policies import PolicyResult
    from workloads.simulate.prepare_workload import Scenario
    from workloads.traffic.send_schedule import TrafficSpec
    from workloads.workload_row import WorkloadRow

# Without --kv-tokens, the simulated KV cache is this large, so that it never fills.
UNLIMITED_KV_TOKENS = 1 << 30
# A simulated step takes at most this many tokens, except at unit cost.
_STEP_TOKENS = 512

Seeds = Annotated[
    int, Option(min=1, max=1000, help="How many runs to average. Seeds count up from --seed.")
]


@dataclass(frozen=True)
class SimulationSetup:
    """What `compare`, `sweep` or `plan` simulates: the workload, the server and the policies."""

    scenario: "Scenario"
    traffic: "TrafficSpec"
    pattern_given: bool  # The user chose the arrival pattern with --arrivals.
    settings: Settings
    cost: CostModel
    cost_text: str  # This says where the cost model came from.
    policies: list[str]
    seed: int

    def with_traffic(self, **changes: Any) -> "SimulationSetup":
        return replace(self, traffic=replace(self.traffic, **changes))

    def at_load(self, load: float) -> "SimulationSetup":
        """Returns this setup with requests arriving at a fraction of the server's capacity."""
        rate_per_s = load * self.scenario.capacity_per_s(self.settings, self.cost)
        return self.with_traffic(rate_per_s=rate_per_s, speed=1.0)

    def with_scalable_arrivals(self) -> "SimulationSetup":
        """Returns this setup with an arrival pattern whose rate can be varied, for a load sweep.

        If the user chose a pattern with `--arrivals`, the setup is returned unchanged.
        """
        from workloads.simulate.load_sweep import scalable_pattern

        if self.pattern_given:
            return self
        return self.with_traffic(pattern=scalable_pattern(self.scenario.rows))

    def simulate(
        self,
        seeds: int,
        progress: Any,
        starved_after: float = STARVATION_FACTOR,
        score_etas: bool = False,
    ) -> dict[str, "PolicyResult"]:
        """Simulates the workload under each policy, once for each seed, with a progress bar."""
        from workloads.simulate.compare_policies import simulate_policies

        return simulate_policies(
            self.scenario,
            self.traffic,
            self.settings,
            self.cost,
            self.policies,
            range(self.seed, self.seed + seeds),
            starved_after=starved_after,
            score_etas=score_etas,
            on_run=progress.update,
        )

    def describe(self) -> str:
        """Returns a heading that says what was simulated: the traffic, server and cost model."""
        from workloads.simulate.multi_model_settings import describe_models

        settings = self.settings
        agents = self.traffic.agents
        arrivals = f"{agents} agents at once" if agents else f"{self.traffic.pattern} arrivals"
        kv_tokens = "unlimited" if settings.kv_tokens == UNLIMITED_KV_TOKENS else settings.kv_tokens
        server = f"{formatting.slots(settings.slots, settings.auto_slots)}, {kv_tokens} KV tokens"
        if settings.disk_tokens:
            server += f", {settings.disk_tokens} tokens on disk"
        models = describe_models(settings)
        if models:
            server = f"{models}, {server}"
        elif any(model.upstreams for model in settings.models):
            server = f"an upstream's {server}"
        if settings.replicas > 1:
            server = f"{settings.replicas} replicas routed {settings.placement}, each with {server}"
        return (
            f"SIMULATED: {arrivals}, {server}, predictor {self.scenario.predictor}, "
            f"cost {self.cost_text}"
        )


def simulation_setup(
    workload: Annotated[Path, Argument(help="A workload file, a folder of them, or a recording.")],
    policies: Annotated[
        str,
        Option(
            help="The policies to simulate, separated by commas. The baselines are fifo-lru, "
            "oracle-srpt, protect and static-batch."
        ),
    ] = ",".join(LIVE),
    slots: Annotated[
        str | None,
        Option(
            metavar="auto|N",
            callback=opt.check_slots,
            help="How many requests run at once. [default: auto; 4 with --cost unit]",
        ),
    ] = None,
    kv_tokens: opt.KvTokens = None,
    host_tokens: Annotated[
        int | None,
        Option(
            min=0,
            max=1 << 40,
            help="How many tokens of KV cache fit in host memory. "
            "[default: all preempted requests, and four times --kv-tokens]",
        ),
    ] = None,
    disk_tokens: Annotated[
        int,
        Option(
            min=0,
            max=1 << 40,
            help="How many tokens of KV cache fit in a disk cache, as with `serve --disk-cache`.",
        ),
    ] = 0,
    replicas: Annotated[
        int,
        Option(
            min=1,
            max=MAX_REPLICAS,
            help="How many replicas serve the one queue. Each has its own slots and KV cache.",
        ),
    ] = 1,
    placement: Annotated[
        Placement,
        Option(
            help="How requests are routed to replicas. The server uses soonest; the others are "
            "baselines that act like a proxy."
        ),
    ] = "soonest",
    as_upstream: Annotated[
        bool | None,
        Option(
            help="Simulate a server in front of an upstream, which cannot preempt. "
            "[default: as recorded, or not]"
        ),
    ] = None,
    max_loaded: Annotated[
        int | None,
        Option(
            min=1,
            help="Simulate model swaps, with this many of the workload's models loaded at once. "
            "[default: 1 with --swap]",
        ),
    ] = None,
    swap: Annotated[
        float | None,
        opt.positive_option(
            "Simulate model swaps, with a load taking this many seconds. "
            "[default: as recorded, or 8]"
        ),
    ] = None,
    scale: opt.Scale = 1.0,
    predictor: Annotated[
        str | None,
        Option(
            help="What predicts each answer's length: distilbert, prompt-length, column (the "
            "file's own predictions), oracle (the true lengths), or a file from `train`. "
            "[default: distilbert; prompt-length if the file has no text]"
        ),
    ] = None,
    cost: Annotated[
        str | None,
        Option(
            metavar="RECORDING|unit",
            help="The cost model: fitted to a recording, or one second for each step. "
            "[default: an assumed 8B model on a GPU]",
        ),
    ] = None,
    requests: opt.Requests = None,
    seed: opt.Seed = 0,
    arrivals: opt.Arrivals = None,
    think: opt.Think = 5.0,
    dial: opt.Dial = DEFAULT_DIAL,
    max_queue: Annotated[
        int | None, Option(min=0, help="Reject new requests once this many are waiting.")
    ] = None,
    max_queued_work: opt.MaxQueuedWork = None,
    queue_timeout: opt.QueueTimeout = None,
    max_stall: Annotated[
        float | None,
        opt.positive_option(
            "The most seconds that a started answer may go without a token. [default: no limit]"
        ),
    ] = None,
    max_tokens: Annotated[
        int | None, Option(min=1, help="Limit every answer to this many tokens.")
    ] = None,
    config_file: opt.ConfigFile = None,
    state_dir: opt.LearnedFrom = None,
    shuffle_lengths: opt.ShuffleLengths = False,
) -> SimulationSetup:
    """Reads the workload, predicts its lengths, and gathers the simulated server's settings."""
    from iq_console.config.config_file import load_config
    from workloads.readers import read_workload
    from workloads.simulate.multi_model_settings import add_workload_models, with_upstreams
    from workloads.simulate.prepare_workload import Scenario
    from workloads.simulate.worker_processes import tune_garbage_collector
    from workloads.traffic.send_schedule import TrafficSpec

    tune_garbage_collector()
    policy_names = _parse_policies(policies)
    config = load_config(config_file)
    cost_model, cost_text, recorded = _choose_cost(cost)
    rows = read_workload(recordings.find(workload), print_message)
    rows = _adjust_rows(rows, scale, max_tokens, config)
    scenario = Scenario.from_rows(
        rows,
        predictor,
        state_dir=state_dir,
        shuffle_seed=seed if shuffle_lengths else None,
        warn=print_message,
    )
    is_unit_cost = cost_model is UNIT_COST
    # At unit cost a larger batch is free, so `auto` would always choose the largest.
    max_slots, auto_slots = opt.parse_slots(slots or ("4" if is_unit_cost else "auto"))
    settings = Settings(
        slots=max_slots,
        auto_slots=auto_slots,
        kv_tokens=kv_tokens or UNLIMITED_KV_TOKENS,
        host_tokens=host_tokens,
        disk_tokens=disk_tokens,
        # The prefix cache is simulated only if the file says which prompts begin alike.
        cached_prefixes=CACHED_PREFIXES if any(row.blocks for row in rows) else 0,
        dial=dial,
        step_tokens=None if is_unit_cost else _STEP_TOKENS,
        token_gap_s=(recorded or Settings()).token_gap_s,
        max_queue=max_queue,
        max_queued_work_s=max_queued_work,
        queue_timeout_s=queue_timeout,
        max_stall_s=max_stall,
        classes=config.service_classes(),
        replicas=replicas,
        placement=placement,
    )
    settings = add_workload_models(settings, rows, cost_model, recorded, max_loaded, swap)
    return SimulationSetup(
        scenario=scenario,
        traffic=TrafficSpec(pattern=arrivals or "file", requests=requests, think_s=think),
        pattern_given=arrivals is not None,
        settings=with_upstreams(settings, rows, as_upstream, slots_given=slots is not None),
        cost=cost_model,
        cost_text=cost_text,
        policies=policy_names,
        seed=seed,
    )


def _parse_policies(text: str) -> list[str]:
    """Splits `--policies` into scheduling policies' names, in the order given, without repeats."""
    given = [name.strip() for name in text.split(",")]
    names = [find_policy(name, simulated=True).name for name in given if name]
    if not names:
        raise InferQueueError(f"--policies is empty. Choose from: {', '.join(LIVE)}.")
    return list(dict.fromkeys(names))


def _choose_cost(source: str | None) -> tuple[CostModel, str, Settings | None]:
    """Returns the cost model of step times that `--cost` names, its description, and settings.

    The settings are those of the recorded server run that the cost model was fitted to. They are
    None for a built-in cost model.
    """
    from workloads.analysis.load_recorded_run import RecordedRun

    if source is None:
        text = "assumed (an 8B model on a GPU, not measured; give --cost RECORDING)"
        return GPU_PRIOR, text, None
    if source == "unit":
        return UNIT_COST, "unit (one second a step)", None
    run = RecordedRun.read(recordings.find(Path(source)), print_message)
    header = run.header
    slots = formatting.slots(header.settings.slots, header.settings.auto_slots)
    text = f"fitted to a {header.source.upper()} run of {header.model.name} on "
    is_upstream = any(m.upstreams and m.name == header.model.name for m in header.settings.models)
    text += "an upstream" if is_upstream else f"{header.model.device} with {slots}"
    return run.fitted_cost(), text, run.fitted_settings()


def _adjust_rows(
    rows: list["WorkloadRow"], scale: float, max_tokens: int | None, config: "Config"
) -> list["WorkloadRow"]:
    """Returns a workload's requests with the flags and the config applied to each.

    `--scale` resizes their prompts, and `--max-tokens` caps their answers. A request whose
    tenant has an API key in the config gets that key's fair-share settings.
    """
    keys = {key.tenant: key for key in config.keys}
    adjusted = []
    for row in rows:
        if scale != 1:
            row = row.scaled(scale)
        if max_tokens:
            row = replace(row, max_tokens=min(row.max_tokens or max_tokens, max_tokens))
        tenant, _, _person = row.tenant.partition("/")
        key = keys.get(tenant)
        if key:
            row = replace(row, weight=key.weight, max_people=key.crowd)
        adjusted.append(row)
    return adjusted


def progress_bar(total_runs: int) -> Any:
    """Returns a tqdm bar. Without a terminal, it prints a line every five seconds instead."""
    from tqdm import tqdm

    if sys.stderr.isatty():
        return tqdm(desc="Simulating", total=total_runs, unit="run", leave=False)
    line = "Simulating: {n} of {total} runs in {elapsed}{postfix}\n"
    return tqdm(
        total=total_runs, bar_format=line, delay=5, mininterval=5, maxinterval=5, miniters=1
    )
