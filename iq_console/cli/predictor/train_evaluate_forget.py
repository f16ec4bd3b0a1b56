"""The commands that label, fit and score the predictor."""

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import msgspec
from typer import Argument, Option

from iq_console.cli import shared_options as opt
from iq_console.cli.output import print_chart, print_json, print_line, print_message, print_table
from iq_console.reports import formatting
from scheduler.errors import InferQueueError

if TYPE_CHECKING:
    from workloads.predictor_eval.evaluator import ScoredPair

Files = Annotated[
    list[Path],
    Argument(metavar="FILE...", help="Labels, recordings, or any workload with lengths."),
]
_HOLD_OUT_FOLDS = 5


def label(
    workload: Annotated[Path | None, Argument(help="The prompts. [the built-in ones]")] = None,
    out: Annotated[Path, Option("--out", "-o", help="An existing file is resumed.")] = Path(
        "labels.jsonl"
    ),
    model: opt.Model = None,
    repeats: Annotated[int, Option(min=1, max=100, help="Answers to each prompt.")] = 3,
    max_tokens: Annotated[
        int, Option(min=1, help="Longer answers are cut off, and marked censored.")
    ] = 1024,
    temperature: Annotated[float, Option(min=0, max=2, callback=opt.check_finite)] = 0.8,
    slots: opt.Slots = "8",
    kv_tokens: opt.KvTokens = None,
    seed: opt.Seed = 0,
    json: opt.AsJson = False,
) -> None:
    """Generate each prompt several times on the real model, and write down the lengths."""
    from scheduler.backends.engine_factory import EngineOptions, choose_model
    from scheduler.core.settings import Settings
    from scheduler.models.sources.pull import pull
    from scheduler.serving.local_startup import serve_locally
    from workloads.predictor_eval.label_generation import LabelGenerator, model_identity
    from workloads.readers import read_workload
    from workloads.traffic import built_in_prompts

    rows = read_workload(workload, print_message) if workload else built_in_prompts.all_prompts()
    # A later turn whose earlier answer is not in the file has no prompt yet.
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
    path = pull(choose_model(model))
    labeller = LabelGenerator(out, model_identity(path), repeats, max_tokens, temperature, seed)
    labeller.read_existing()
    cap, auto_slots = opt.parse_slots(slots)
    engine = EngineOptions(
        model=str(path),
        slots=cap,
        auto_slots=auto_slots,
        kv_tokens=kv_tokens,
        reuse_prefixes=False,
    )
    service = serve_locally(engine, Settings(policy="fifo"), ceiling=max_tokens)
    try:
        found = labeller.run(service, usable, print_message)
    finally:
        service.close()
    if json:
        print_json(found)
        return
    print_line(
        f"REAL {service.bus.header.model.name}: {found.labels} labels of {found.prompts} prompts "
        f"in {out}, {found.censored} cut off"
    )
    print_line(
        f"Two answers to a prompt agree at Kendall tau {formatting.number(found.repeat_tau)}."
    )
    print_line(
        f"The prompt accounts for {formatting.percent(found.explainable)} of the variance in log "
        "length; no predictor can explain more."
    )


def _scores(scored: "list[ScoredPair]") -> dict[str, Any]:
    from workloads.predictor_eval.accuracy_metrics import measure_accuracy

    own, baseline = (measure_accuracy([pair[i] for pair in scored]) for i in (0, 1))
    return msgspec.structs.asdict(own) | {"prompt_length": msgspec.structs.asdict(baseline)}


def _show_scores(title: str, scores: dict[str, Any]) -> None:
    forms: dict[str, tuple[str, Callable[[float | None], str]]] = {
        "kendall_tau": ("Kendall tau", lambda value: formatting.number(value, 3)),
        "mae": ("mean error, in tokens", lambda value: formatting.number(value, 0)),
        "coverage_80": ("80% interval held", formatting.percent),
        "underestimated": ("over twice the prediction", formatting.percent),
        "underestimate_tokens": ("  by, in tokens", lambda value: formatting.number(value, 0)),
    }
    print_table(
        f"{title}: {scores['answers']} answers, {scores['censored']} cut off",
        ("", "predictor", "prompt length"),
        (
            [name, form(scores[key]), form(scores["prompt_length"][key])]
            for key, (name, form) in forms.items()
        ),
    )


def train(
    files: Files,
    out: Annotated[Path, Option("--out", "-o", help="For --predictor.")] = Path("predictor.npz"),
    from_scratch: Annotated[
        bool, Option("--from-scratch", help="Do not start from the shipped head.")
    ] = False,
    seed: opt.Seed = 0,
    json: opt.AsJson = False,
) -> None:
    """Fit the predictor: scored on a held-out fifth of the prompts, then fitted on them all."""
    from scheduler.predictors.regression_head import SHIPPED_HEAD, RegressionHead
    from workloads.predictor_eval.evaluator import Evaluator
    from workloads.predictor_eval.training_examples import assign_folds, read_examples, subsample

    if out.exists():
        RegressionHead.load(out)  # only an earlier head may be replaced
    examples = subsample(
        [example for path in files for example in read_examples(path, print_message)], print_message
    )
    own = [example for example in examples if not example.by_people] or examples
    folds = assign_folds(own, _HOLD_OUT_FOLDS, seed)
    base = None if from_scratch else RegressionHead.load(SHIPPED_HEAD)
    evaluator = Evaluator(examples)
    scores = _scores(evaluator.cross_validate(own, folds, examples, base, only_fold=0))
    evaluator.fit(examples, base).save(out)
    if json:
        print_json(scores | {"path": str(out)})
        return
    _show_scores("On held-out prompts", scores)
    print_line(f"Use it with --predictor {out}")


def evaluate(
    files: Files,
    predictor: Annotated[
        str, Option(help="distilbert, prompt-length, or a file from `train`.")
    ] = "distilbert",
    online: Annotated[bool, Option("--online", help="Score each row, then learn from it.")] = False,
    folds: Annotated[
        int | None, Option(min=2, max=20, help="Refit from nothing, on all but each fold.")
    ] = None,
    leave_out: Annotated[
        bool, Option("--leave-out", help="Refit from nothing, on all but each file.")
    ] = False,
    also: Annotated[
        list[Path] | None, Option(help="A file that refits may learn from too. Repeatable.")
    ] = None,
    shuffle_lengths: Annotated[
        bool, Option("--shuffle-lengths", help="Deal the lengths out among the rows, as a control.")
    ] = False,
    state_dir: opt.LearnedFrom = None,
    seed: opt.Seed = 0,
    json: opt.AsJson = False,
) -> None:
    """Score the predictor beside the prompt's length alone. It never writes learned state."""
    from workloads.predictor_eval.evaluator import Evaluator
    from workloads.predictor_eval.training_examples import (
        assign_folds,
        read_examples,
        shuffle_lengths_among,
        subsample,
    )
    from workloads.simulate.length_predictions import open_learner

    refits = bool(folds) or leave_out
    if (
        online + bool(folds) + leave_out > 1
        or (also and not refits)
        or (refits and predictor != "distilbert")
    ):
        raise InferQueueError(
            "Give at most one of --online, --folds and --leave-out. The last two refit from "
            "nothing, so they take --also and no --predictor."
        )
    by_file = {str(path): read_examples(path, print_message) for path in files}
    examples = [example for own in by_file.values() for example in own]
    examples = shuffle_lengths_among(examples, seed) if shuffle_lengths else examples
    owners = [i for i, own in enumerate(by_file.values()) for _ in own]
    if refits:
        training = subsample(
            [*examples, *(e for path in also or () for e in read_examples(path, print_message))],
            print_message,
        )
        parts = assign_folds(examples, folds, seed) if folds else owners
        scored = Evaluator([*examples, *training]).cross_validate(examples, parts, training)
    else:
        learner = open_learner(predictor, state_dir)
        evaluator = Evaluator(examples, embed=learner.head is not None)
        scored = (
            evaluator.score_online(learner, examples, seed)
            if online
            else evaluator.score(learner, examples)
        )
    each = {
        name: _scores([pair for pair, owner in zip(scored, owners, strict=True) if owner == i])
        for i, name in enumerate(by_file)
    }
    if json:
        print_json(_scores(scored) | ({"files": each} if len(each) > 1 else {}))
        return
    for name, scores in (each | ({"All": _scores(scored)} if len(each) > 1 else {})).items():
        _show_scores(Path(name).name, scores)
    clouds = {
        name: ([pair[i].median for pair in scored], [pair[i].actual for pair in scored])
        for i, name in ((1, "prompt length"), (0, "predictor"))
    }
    print_chart(
        "Actual tokens (up) against predicted", clouds, log_x=True, log_y=True, joined=False
    )


def forget(state_dir: opt.StateDir = None) -> None:
    """Reset what the predictor has learned while serving."""
    from iq_console.server.control_socket import lock_holder

    state_dir = opt.resolve_state_dir(state_dir)
    if holder := lock_holder(state_dir):
        raise InferQueueError(
            f"A server ({holder}) would save it again. Run `iq-console stop` first."
        )
    paths = list((state_dir / "predictor").glob("*.npz"))
    for path in paths:
        path.unlink()
    print_line(f"Removed {len(paths)} files of learned state from {state_dir}.")
