"""The command that sizes a server."""

import math
import re
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import msgspec
from typer import Option

from iq_console.cli import shared_options as opt
from iq_console.cli.output import print_json, print_line, print_table
from iq_console.cli.simulate.simulation_options import (
    UNLIMITED_KV_TOKENS,
    SimulationSetup,
    progress_bar,
    simulation_setup,
)
from iq_console.reports import formatting
from scheduler.core.settings import OffloadSize, Settings
from scheduler.errors import InferQueueError

if TYPE_CHECKING:
    from scheduler.core.events import MemoryFootprint
    from workloads.simulate.capacity_planning import CapacityPlan, ExtraGpu, GpuFit, PolicyCapacity

_PLAN_REQUESTS = 1000


def _gibibytes(text: str) -> float:
    found = re.fullmatch(r"(\d*\.?\d+)\s*([gm])?(?:i?b)?", text.strip().lower())
    if found is None:
        raise InferQueueError(f"Cannot read --gpu-memory {text!r}. Write GiB, like 24 or 24GiB.")
    return float(found[1]) / (1024 if found[2] == "m" else 1)


@contextmanager
def _room(path: Path, gpu_bytes: int, kv_type: str, settings: Settings) -> Iterator["GpuFit"]:
    from scheduler.backends.llama import devices
    from scheduler.backends.llama.loading import device_layout
    from scheduler.backends.llama.loading.memory_profiler import MemoryProfiler
    from scheduler.models.sizing.fit_to_memory import KV_TOKENS_MULTIPLE, LoadOptions, usable_bytes
    from workloads.simulate.capacity_planning import GpuFit

    usable = usable_bytes(gpu_bytes, gpu_bytes)
    with closing(MemoryProfiler(path, devices.gpus()[:1], kv_type)) as sizer:
        wishes = LoadOptions(slots=settings.slots, auto_slots=settings.auto_slots)
        wishes = replace(
            wishes, slots=device_layout.max_slots_within(sizer, wishes, usable, on_gpu=True)
        )
        pool_tokens = device_layout.max_kv_tokens_within(sizer, wishes, usable)

        def footprint(kv_tokens: int) -> "MemoryFootprint":
            return device_layout.single_gpu_footprint(sizer, wishes, kv_tokens)

        within = f"{formatting.byte_size(usable)} of the GPU's {formatting.byte_size(gpu_bytes)}"
        if not pool_tokens:
            needed = formatting.byte_size(footprint(KV_TOKENS_MULTIPLE).total_bytes)
            raise InferQueueError(
                f"The weights and buffers take {needed}, which leaves no room for a KV pool in "
                f"{within}. Choose a smaller quantization, fewer slots or a larger GPU."
            )
        assumption = (
            f"The whole model is on the GPU, with a pool in {kv_type}, within {within}. Sizes "
            f"are llama.cpp's own, as it lays the model out on {devices.describe_devices(sizer.devices)}."
        )
        yield GpuFit(sizer.outline, wishes.slots, pool_tokens, footprint, assumption)


def _carried(by: "PolicyCapacity | ExtraGpu") -> str:
    return f"{by.agents} agents" if by.agents else f"{by.rate_per_s:.3g} requests a second"


def _one_more(found: "CapacityPlan") -> str:
    more = found.one_more_gpu
    lead = f"One more GPU (--replicas {more.replicas}, under {more.policy})"
    if not more.rate_per_s:
        return f"{lead} would not bring the objective within reach."
    text = f"{lead} would carry {_carried(more)}"
    text += f", {more.times:.2f} times as many." if more.times else "."
    if more.figure_s is not None and more.figure_without_s is not None:
        text += (
            f" At {found.demand_per_s:.3g} a second, the {found.objective.partition(' <')[0]} "
            f"would go from {more.figure_without_s:.3g} s to {more.figure_s:.3g} s."
        )
    return text


@opt.with_options_of(simulation_setup)
def plan(
    build: Callable[[], SimulationSetup],
    model: opt.Model,
    gpu_memory: Annotated[str, Option(help="The GPU's memory in GiB.")],
    objective: Annotated[
        str, Option(help="mean, max or pNN, of ttft, latency or wait.")
    ] = "p95 ttft < 2s",
    kv_type: opt.KvType = "f16",
    gpu_price: Annotated[float | None, opt.positive_option("What one GPU costs an hour.")] = None,
    rate: Annotated[
        float | None, opt.positive_option("Requests a second to provide for. [the file's own]")
    ] = None,
    agents: Annotated[
        int | None, Option(min=1, max=1_000_000, help="Agents to provide for, all at once.")
    ] = None,
    host_memory: opt.HostMemoryGib = None,
    json: opt.AsJson = False,
) -> None:
    """Size a server: what fits, what rate or how many agents it carries, and what is saved."""
    from scheduler.models.hardware.host_memory_limits import HostMemoryBudget
    from scheduler.models.sources.pull import pull
    from workloads.simulate.capacity_planning import REJECTED_S, CapacityPlanner, LatencyObjective
    from workloads.simulate.multi_model_settings import describe_models

    goal = LatencyObjective.parse(objective)
    gpu_bytes = int(_gibibytes(gpu_memory) * 2**30)
    path = pull(str(model))
    setup = build().scalable()
    rows = len(setup.scenario.rows)
    traffic = replace(
        setup.traffic,
        requests=setup.traffic.requests
        or (None if _PLAN_REQUESTS / 2 <= rows <= _PLAN_REQUESTS else _PLAN_REQUESTS),
    )
    if agents and rate:
        raise InferQueueError("--agents and --rate both say what to provide for. Give one of them.")
    follows = sum(row.think_s is not None and row.is_follow_up for row in setup.scenario.rows)
    if agents or (not rate and follows > rows / 2):
        traffic = replace(setup.traffic, agents=agents or 0)
    settings = setup.settings
    pool = settings.kv_tokens
    together = min(
        settings.max_loaded or math.inf, sum(m.kind == "generates" for m in settings.models)
    )
    gpu_bytes //= max(1, int(together))
    with _room(path, gpu_bytes, kv_type, settings) as room, progress_bar(1) as bar:
        if traffic.agents is not None and settings.host_tokens is None:
            outline = room.outline
            cell = outline.kv_bytes_per_token
            state = outline.state_bytes + outline.window_bytes
            unit = max(1, cell or state >> 10)
            pause = OffloadSize(
                unit_bytes=unit, cell_bytes=cell, state_bytes=state, checkpoints=bool(state)
            )
            tokens = int(HostMemoryBudget(host_memory and host_memory * 2**30).cache_bytes() / unit)
            settings = msgspec.structs.replace(settings, host_tokens=tokens, pause=pause)

        def advance(runs: int, most_runs: int) -> None:
            bar.total = most_runs
            bar.update(runs - bar.n)

        def tell_early(policy: str, offer: "PolicyCapacity") -> None:
            bar.set_postfix_str(f"{policy} carries {_carried(offer)}", refresh=False)

        scenario = setup.scenario.without_unused_cache()
        planner = CapacityPlanner(
            scenario, traffic, settings, setup.cost, goal, setup.seed, advance, tell_early
        )
        found = planner.plan(
            room,
            setup.policies,
            kv_tokens=None if pool == UNLIMITED_KV_TOKENS else pool,
            demand_per_s=rate,
            price=gpu_price,
        )
    found.assumptions.insert(
        0, f"Step times: {setup.cost_text}. Other batch sizes are extrapolated."
    )
    if models := describe_models(settings):
        alike = "Each that generates is as large as --model, and has an equal part of the GPU."
        found.assumptions.insert(1, f"{models}. {alike}")
    if json:
        print_json(found)
        return
    print_line(f"SIMULATED plan for {found.objective}", "bold")
    facts = [
        ["KV bytes a token", f"{found.kv_bytes_per_token:,}"],
        ["weights", formatting.byte_size(found.memory.weights_bytes)],
        ["suggested pool", formatting.byte_size(found.memory.pool_bytes)],
        ["buffers", formatting.byte_size(found.memory.buffer_bytes)],
        ["pool that fits, in tokens", f"{found.pool_tokens_that_fit:,}"],
        ["requests at once, of the mean size", f"{found.max_concurrent:,}"],
        ["requests at once, of the largest size", f"{found.max_concurrent_at_largest:,}"],
    ]
    print_table("Memory", ("", "value"), facts)
    of_agents = traffic.agents is not None
    best = "most agents that meet" if of_agents else "highest rate that meets"
    print_table(
        f"The {best} the objective  SIMULATED",
        ("", *["agents"] * of_agents, "requests/s", "load", "GPUs", "saved", "a month", "saved"),
        (
            [
                name,
                *[str(o.agents)] * of_agents,
                f"{o.rate_per_s:.3g}" if o.rate_per_s else "out of reach",
                formatting.number(o.load),
                *(
                    formatting.number(v, 0)
                    for v in (o.gpus, o.gpus_saved, o.monthly_cost, o.monthly_saving)
                ),
            ]
            for name, o in found.policies.items()
        ),
    )
    print_line()
    if any(offer.rate_per_s for offer in found.policies.values()):
        replicas = f" --replicas {found.replicas}" * (found.replicas > 1)
        slots = "auto" if settings.auto_slots else found.slots
        print_line(f"Suggested: --slots {slots} --kv-tokens {found.kv_tokens}{replicas}", "bold")
    elif (best_s := min(o.best_s or 0.0 for o in found.policies.values())) > REJECTED_S / 1e6:
        print_line("The objective is out of reach: too many requests do not fit the pool.", "bold")
    else:
        print_line(
            f"The objective is out of reach, even almost idle: the best is {goal.statistic} "
            f"{goal.measure} {best_s:.3g} s. Loosen it, or take a smaller model or a faster GPU.",
            "bold",
        )
    print_line(_one_more(found))
    print_line("Assumptions:")
    for assumption in found.assumptions:
        print_line(f"- {assumption}")
