"""The command that sizes a server."""

import re
from collections.abc import Callable
from dataclasses import replace
from typing import Annotated

from typer import Option

from iq_console import words
from iq_console.cli import options as opt
from iq_console.cli.output import print_json, show, table
from iq_console.cli.setup import UNLIMITED, Setup, progress, read_setup
from scheduler.errors import InferQueueError

_PLAN_REQUESTS = 1000


def _gibibytes(text: str) -> float:
    found = re.fullmatch(r"(\d*\.?\d+)\s*([gm])?(?:i?b)?", text.strip().lower())
    if found is None:
        raise InferQueueError(f"Cannot read --gpu-memory {text!r}. Write GiB, like 24 or 24GiB.")
    return float(found[1]) / (1024 if found[2] == "m" else 1)


@opt.sharing(read_setup)
def plan(
    build: Callable[[], Setup],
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
    with progress(None) as bar:
        planner = Planner(
            setup.scenario, traffic, setup.settings, setup.cost, goal, setup.seed, bar.update
        )
        found = planner.plan(
            shape,
            gpu_bytes,
            kv_type,
            setup.policies,
            slots=setup.settings.slots if setup.slots_given else None,
            kv_tokens=None if pool == UNLIMITED else pool,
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
