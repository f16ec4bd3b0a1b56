"""`iq-console plan` sizes a server: what fits on a GPU, and what traffic meets a latency SLO.

Without a workload, or with `--since`, it hands over to `plan_from_history`.
"""

import math
import re
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import msgspec
from typer import Argument, Context, Option

import recordings
from iq_console.cli import shared_options as opt
from iq_console.cli.config_file_flags import command_line_flags
from iq_console.cli.history.period_and_source_options import Since, Until
from iq_console.cli.output import print_json, print_line, print_table
from iq_console.cli.simulate.plan_from_history import plan_from_history
from iq_console.cli.simulate.simulation_options import (
    UNLIMITED_KV_TOKENS,
    SimulationSetup,
    progress_bar,
    simulation_setup,
)
from iq_console.cli.state_dir_from_config import read_state_dir_and_db
from iq_console.reports.formatting import byte_size, number
from scheduler.core.settings import OffloadSize, Settings
from scheduler.deferred_install import require_llama_cpp
from scheduler.errors import InferQueueError

if TYPE_CHECKING:
    from scheduler.core.events import MemoryFootprint
    from scheduler.models.sizing.fit_to_memory import ModelShape
    from workloads.simulate.capacity_planning import CapacityPlan, ExtraGpu, GpuMemoryFit
    from workloads.simulate.capacity_search import LatencyObjective, PolicyCapacity
    from workloads.traffic.send_schedule import TrafficSpec

# A plan runs dozens of simulations, so a workload far from this size is resampled to it.
_REQUESTS_PER_RUN = 1000
# With `--since`, only these parameters apply. The recordings give all the others.
_HISTORY_PARAMETERS = (
    *("workload", "since", "until", "state_dir", "config_file", "db"),
    *("objective", "replicas", "gpu_price", "json"),
)


@opt.with_options_of(simulation_setup)
def plan(
    build: Callable[[], SimulationSetup],
    context: Context,
    workload: Annotated[
        Path | None,
        Argument(help="A workload file, a folder of them, or a recording. --since needs none."),
    ] = None,
    since: Since = None,
    until: Until = None,
    state_dir: Annotated[
        Path | None,
        Option(
            help="The server's state directory. With --since, its recordings are replayed. With a "
            "workload, the predictor starts from what that server has learned."
        ),
    ] = None,
    config_file: opt.ConfigFile = None,
    db: opt.Db = None,
    model: opt.Model = None,
    gpu_memory: Annotated[
        str | None, Option(help="With a workload, the memory of one GPU, in GiB.")
    ] = None,
    objective: Annotated[
        str,
        Option(
            help="The latency objective: the mean, max or a percentile of ttft, latency or wait."
        ),
    ] = "p95 ttft < 2s",
    kv_type: opt.KvType = "f16",
    gpu_price: Annotated[float | None, opt.positive_option("What one GPU costs an hour.")] = None,
    rate: Annotated[
        float | None,
        opt.positive_option(
            "Count the GPUs that this many requests a second need. [default: the file's own rate]"
        ),
    ] = None,
    agents: Annotated[
        int | None,
        Option(min=1, max=1_000_000, help="Count the GPUs that this many agents at once need."),
    ] = None,
    host_memory: opt.HostMemoryGib = None,
    json: opt.AsJson = False,
) -> None:
    """Say whether a server needs another GPU, or size one for a workload.

    With --since, it replays the server's busiest recorded hours on one more GPU. With a workload,
    --model and --gpu-memory, it finds the KV cache and the GPUs that meet the objective.
    """
    from scheduler.models.sources.pull import pull
    from workloads.simulate.capacity_planning import CapacityPlanner
    from workloads.simulate.capacity_search import CapacitySearch, LatencyObjective
    from workloads.simulate.multi_model_settings import describe_models

    goal = LatencyObjective.parse(objective)
    typed = command_line_flags(context)
    if workload is None or since or until:
        if unusable := sorted(typed.difference(_HISTORY_PARAMETERS)):
            raise InferQueueError(
                f"--{unusable[0].replace('_', '-')} needs a workload, and no --since or --until. "
                "Leave it out to replay the server's own runs, which have its models and settings."
            )
        # Reading the config also keeps a bad one from falling back on the default state directory.
        configured_db = read_state_dir_and_db(config_file)[1] if config_file else None
        earlier_db = None if workload or "state_dir" in typed else configured_db
        source = recordings.find(workload) if workload else state_dir
        replicas = context.params["replicas"] if "replicas" in typed else None
        plan_from_history(source, db, earlier_db, since, until, goal, replicas, gpu_price, json)
        return
    if model is None or gpu_memory is None or "db" in typed:
        raise InferQueueError(
            "To size a server for a workload, give --model and --gpu-memory, and no --db. To "
            "replay the server's own runs, give --since, as in `iq-console plan --since 7d`."
        )
    gpu_bytes = _parse_gpu_memory(gpu_memory)
    path = pull(model)
    setup = build().with_scalable_arrivals()
    traffic = _choose_traffic(setup, agents, rate)
    settings = setup.settings
    kv_tokens = None if settings.kv_tokens == UNLIMITED_KV_TOKENS else settings.kv_tokens
    gpu_bytes //= _models_on_one_gpu(settings)

    with _fit_on_gpu(path, gpu_bytes, kv_type, settings) as fit, progress_bar(1) as progress:
        if traffic.agents is not None and settings.host_tokens is None:
            settings = _with_host_memory(settings, fit.shape, host_memory)

        def show_progress(runs: int, max_runs: int) -> None:
            progress.total = max_runs
            progress.update(runs - progress.n)

        def show_result(policy: str, capacity: "PolicyCapacity") -> None:
            progress.set_postfix_str(f"{policy} carries {_traffic_text(capacity)}", refresh=False)

        scenario = setup.scenario.without_unused_cache()
        search = CapacitySearch(scenario, traffic, setup.cost, goal, setup.seed, show_progress)
        capacity_plan = CapacityPlanner(search, fit, gpu_price, show_result).plan(
            settings, setup.policies, kv_tokens, rate
        )

    leading = [f"Step times: {setup.cost_text}. Other batch sizes are extrapolated."]
    models = describe_models(settings)
    if models:
        leading.append(
            f"{models}. Each chat model is as large as --model, and has an equal part of the GPU."
        )
    if any(each.upstreams for each in settings.models):
        leading.append(
            "An upstream runs the model, so give it the suggested sizes by its own flags."
        )
    capacity_plan.assumptions[:0] = leading
    if json:
        print_json(capacity_plan)
        return
    print_line(f"SIMULATED plan for {capacity_plan.objective}", "bold")
    _print_memory(capacity_plan)
    _print_policies(capacity_plan, of_agents=traffic.agents is not None)
    print_line()
    print_line(_suggestion(capacity_plan, goal, settings.auto_slots), "bold")
    print_line(_extra_gpu_text(capacity_plan, goal))
    print_line("Assumptions:")
    for assumption in capacity_plan.assumptions:
        print_line(f"- {assumption}")


def _parse_gpu_memory(text: str) -> int:
    """Turns a size such as "24", "24GiB" or "8192MB" into bytes."""
    size = re.fullmatch(r"(\d*\.?\d+)\s*([gm])?(?:i?b)?", text.strip().lower())
    if size is None:
        raise InferQueueError(f"Cannot read --gpu-memory {text!r}. Write GiB, like 24 or 24GiB.")
    return int(float(size[1]) * (2**20 if size[2] == "m" else 2**30))


def _choose_traffic(
    setup: SimulationSetup, agents: int | None, rate: float | None
) -> "TrafficSpec":
    """Returns the kind of load that `plan` sizes a server for: concurrent agents or request rate.

    It is agents if `--agents` is given, or if `--rate` is not and most of the workload's requests
    are follow-up turns. In the second case the result's `agents` is 0, as no number was asked for.
    Giving both flags raises `InferQueueError`.
    """
    if agents and rate:
        raise InferQueueError("--agents and --rate both say what to provide for. Give one of them.")
    rows = setup.scenario.rows
    follow_ups = [row for row in rows if row.is_follow_up and row.think_s is not None]
    if agents or (not rate and len(follow_ups) > len(rows) / 2):
        return replace(setup.traffic, agents=agents or 0)
    if setup.traffic.requests or _REQUESTS_PER_RUN / 2 <= len(rows) <= _REQUESTS_PER_RUN:
        return setup.traffic
    return replace(setup.traffic, requests=_REQUESTS_PER_RUN)


def _models_on_one_gpu(settings: Settings) -> int:
    """Returns how many chat models are loaded at once, and so share the GPU's memory."""
    chat_models = [model for model in settings.models if model.kind == "generates"]
    return max(1, int(min(settings.max_loaded or math.inf, len(chat_models))))


@contextmanager
def _fit_on_gpu(
    path: Path, gpu_bytes: int, kv_type: str, settings: Settings
) -> Iterator["GpuMemoryFit"]:
    """Yields the batch size and KV cache that fit beside the weights on a GPU of `gpu_bytes`.

    llama.cpp works out the sizes, without loading the weights.
    """
    require_llama_cpp()
    from scheduler.backends.llama import devices
    from scheduler.backends.llama.loading import device_layout
    from scheduler.backends.llama.loading.memory_profiler import MemoryProfiler
    from scheduler.models.sizing.fit_to_memory import KV_TOKENS_MULTIPLE, LoadOptions, usable_bytes
    from workloads.simulate.capacity_planning import GpuMemoryFit

    usable = usable_bytes(gpu_bytes, gpu_bytes)
    with closing(MemoryProfiler(path, devices.gpus()[:1], kv_type)) as profiler:
        options = LoadOptions(slots=settings.slots, auto_slots=settings.auto_slots)
        slots = device_layout.max_slots_within(profiler, options, usable, on_gpu=True)
        options = replace(options, slots=slots)
        max_kv_tokens = device_layout.max_kv_tokens_within(profiler, options, usable)

        def footprint(kv_tokens: int) -> "MemoryFootprint":
            return device_layout.single_gpu_footprint(profiler, options, kv_tokens)

        budget = f"{byte_size(usable)} of the GPU's {byte_size(gpu_bytes)}"
        if not max_kv_tokens:
            needed = byte_size(footprint(KV_TOKENS_MULTIPLE).total_bytes)
            raise InferQueueError(
                f"The weights and buffers take {needed}, which leaves no room for a KV cache in "
                f"{budget}. Choose a smaller quantization, fewer slots or a larger GPU."
            )
        assumption = (
            f"The whole model is on the GPU, with its KV cache in {kv_type}, within {budget}. "
            "Sizes are llama.cpp's own, as it lays the model out on "
            f"{devices.describe_devices(profiler.devices)}."
        )
        yield GpuMemoryFit(profiler.shape, slots, max_kv_tokens, footprint, assumption)


def _with_host_memory(settings: Settings, shape: "ModelShape", gib: float | None) -> Settings:
    """Returns simulation settings with the host memory for KV offload that a server would have."""
    from scheduler.models.hardware.host_memory_limits import HostMemoryBudget

    token_bytes = shape.kv_bytes_per_token
    state_bytes = shape.state_bytes + shape.window_bytes
    # A purely recurrent model has no bytes per token, so its unit is a 1024th of its state.
    unit_bytes = max(1, token_bytes or state_bytes // 1024)
    offload = OffloadSize(
        unit_bytes=unit_bytes,
        cell_bytes=token_bytes,
        state_bytes=state_bytes,
        checkpoints=bool(state_bytes),
    )
    budget = HostMemoryBudget(None if gib is None else gib * 2**30)
    host_tokens = int(budget.cache_bytes() / unit_bytes)
    return msgspec.structs.replace(settings, host_tokens=host_tokens, pause=offload)


def _print_memory(plan: "CapacityPlan") -> None:
    rows = [
        ["KV bytes a token", f"{plan.kv_bytes_per_token:,}"],
        ["weights", byte_size(plan.memory.weights_bytes)],
        ["suggested KV cache", byte_size(plan.memory.pool_bytes)],
        ["buffers", byte_size(plan.memory.buffer_bytes)],
        ["KV cache that fits, in tokens", f"{plan.pool_tokens_that_fit:,}"],
        ["requests at once, of the mean size", f"{plan.max_concurrent:,}"],
        ["requests at once, of the largest size", f"{plan.max_concurrent_at_largest:,}"],
    ]
    print_table("Memory", ("", "value"), rows)


def _print_policies(plan: "CapacityPlan", of_agents: bool) -> None:
    rows = []
    for name, capacity in plan.policies.items():
        row = [name, str(capacity.agents)] if of_agents else [name]
        row += [
            f"{capacity.rate_per_s:.3g}" if capacity.rate_per_s else "out of reach",
            number(capacity.load),
            number(capacity.gpus, 0),
            number(capacity.gpus_saved, 0),
            number(capacity.monthly_cost, 0),
            number(capacity.monthly_saving, 0),
        ]
        rows.append(row)
    columns = ("requests/s", "load", "GPUs", "saved", "a month", "saved")
    if of_agents:
        title = "The most agents that meet the objective  SIMULATED"
        print_table(title, ("", "agents", *columns), rows)
    else:
        print_table("The highest rate that meets the objective  SIMULATED", ("", *columns), rows)


def _suggestion(plan: "CapacityPlan", goal: "LatencyObjective", auto_slots: bool) -> str:
    """Returns the server flags that `plan` recommends, or why no policy meets the objective."""
    from workloads.simulate.capacity_search import is_due_to_rejections

    if any(capacity.rate_per_s for capacity in plan.policies.values()):
        flags = f"--slots {'auto' if auto_slots else plan.slots} --kv-tokens {plan.kv_tokens}"
        if plan.replicas > 1:
            flags += f" --replicas {plan.replicas}"
        return f"Suggested: {flags}"
    best_s = min(capacity.best_s or 0.0 for capacity in plan.policies.values())
    if is_due_to_rejections(best_s):
        return "The objective is out of reach: too many requests do not fit in the KV cache."
    return (
        f"The objective is out of reach, even almost idle: the best is {goal.statistic} "
        f"{goal.measure} {best_s:.3g} s. Loosen it, or take a smaller model or a faster GPU."
    )


def _extra_gpu_text(plan: "CapacityPlan", goal: "LatencyObjective") -> str:
    extra = plan.one_more_gpu
    subject = f"One more GPU (--replicas {extra.replicas}, under {extra.policy})"
    if not extra.rate_per_s:
        return f"{subject} would not bring the objective within reach."
    text = f"{subject} would carry {_traffic_text(extra)}"
    text += f", {extra.times:.2f} times as many." if extra.times else "."
    if extra.figure_s is not None and extra.figure_without_s is not None:
        text += (
            f" At {plan.demand_per_s:.3g} a second, the {goal.statistic} {goal.measure} "
            f"would go from {extra.figure_without_s:.3g} s to {extra.figure_s:.3g} s."
        )
    return text


def _traffic_text(capacity: "PolicyCapacity | ExtraGpu") -> str:
    if capacity.agents:
        return f"{capacity.agents} agents"
    return f"{capacity.rate_per_s:.3g} requests a second"
