"""`iq-console label` measures how long a real model's answers are, to train the predictor on."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from iq_console.cli import shared_options as opt
from iq_console.cli.output import print_json, print_line, print_message
from iq_console.reports import formatting
from scheduler.deferred_install import require_llama_cpp
from scheduler.errors import InferQueueError


def label(
    workload: Annotated[
        Path | None, Argument(help="A file of prompts. [default: the built-in prompts]")
    ] = None,
    out: Annotated[
        Path, Option("--out", "-o", help="Where to write the labels. An existing file is resumed.")
    ] = Path("labels.jsonl"),
    model: opt.Model = None,
    repeats: Annotated[
        int, Option(min=1, max=100, help="How many answers to generate for each prompt.")
    ] = 3,
    max_tokens: Annotated[
        int, Option(min=1, help="Cut longer answers off here, and mark them as censored.")
    ] = 1024,
    temperature: Annotated[
        float, Option(min=0, max=2, callback=opt.check_finite, help="The sampling temperature.")
    ] = 0.8,
    slots: opt.Slots = "8",
    kv_tokens: opt.KvTokens = None,
    seed: opt.Seed = 0,
    json: opt.AsJson = False,
) -> None:
    """Measure real answers' lengths, as labels for the predictor."""
    from scheduler.backends.engine_factory import EngineOptions, choose_model
    from scheduler.core.settings import Settings
    from scheduler.models.sources.pull import pull
    from scheduler.serving.in_process_startup import serve_locally
    from workloads.predictor_eval.label_generation import LabelGenerator, model_identity
    from workloads.readers import read_workload
    from workloads.traffic import built_in_prompts

    rows = read_workload(workload, print_message) if workload else built_in_prompts.all_prompts()
    # A later turn has no whole prompt if the file lacks the answer before it.
    usable = [row for row in rows if row.messages and all(m["content"] for m in row.messages)]
    if not usable:
        raise InferQueueError(
            f"{workload} has no prompts, only token counts. Give a file with text."
        )
    if len(usable) < len(rows):
        print_message(
            f"{len(rows) - len(usable)} rows lack text, or an earlier turn's answer, and are "
            "left out."
        )

    require_llama_cpp([model])
    path = pull(choose_model(model))
    generator = LabelGenerator(out, model_identity(path), repeats, max_tokens, temperature, seed)
    generator.read_existing()  # An unusable --out should fail before the model is loaded.
    max_slots, auto_slots = opt.parse_slots(slots)
    engine = EngineOptions(
        model=str(path),
        slots=max_slots,
        auto_slots=auto_slots,
        kv_tokens=kv_tokens,
        reuse_prefixes=False,
    )
    service = serve_locally(engine, Settings(policy="fifo"), max_output_tokens=max_tokens)
    try:
        summary = generator.run(service, usable, print_message)
    finally:
        service.close()

    if json:
        print_json(summary)
        return
    print_line(
        f"REAL {service.bus.header.model.name}: {summary.labels} labels of {summary.prompts} "
        f"prompts in {out}, {summary.censored} cut off"
    )
    print_line(
        f"Two answers to a prompt agree at Kendall tau {formatting.number(summary.repeat_tau)}."
    )
    print_line(
        f"The prompt accounts for {formatting.percent(summary.explainable)} of the variance in log "
        "length; no predictor can explain more."
    )
