"""`iq-console train` fits the length predictor, `evaluate` scores it, and `forget` resets it."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from msgspec.structs import asdict
from typer import Argument, Option

from iq_console.cli import shared_options as opt
from iq_console.cli.output import print_chart, print_json, print_line, print_message, print_table
from iq_console.reports import formatting
from scheduler.errors import InferQueueError

if TYPE_CHECKING:
    from workloads.predictor_eval.evaluator import ScoredPair

Files = Annotated[
    list[Path],
    Argument(metavar="FILE...", help="Labels, recordings, or any workload with answer lengths."),
]
# `train` holds out one of this many folds to score its fit.
_TRAIN_FOLDS = 5
# The table has a row for each of these: the metric's JSON key, its label, and its format.
_METRIC_ROWS = (
    ("kendall_tau", "Kendall tau", partial(formatting.number, digits=3)),
    ("mae", "mean error, in tokens", partial(formatting.number, digits=0)),
    ("coverage_80", "within the 80% interval", formatting.percent),
    ("underestimated", "over twice the prediction", formatting.percent),
    ("underestimate_tokens", "  by, in tokens", partial(formatting.number, digits=0)),
)


def train(
    files: Files,
    out: Annotated[
        Path, Option("--out", "-o", help="Where to write the predictor. Give it to --predictor.")
    ] = Path("predictor.npz"),
    from_scratch: Annotated[
        bool, Option("--from-scratch", help="Do not start from the shipped predictor's weights.")
    ] = False,
    seed: opt.Seed = 0,
    json: opt.AsJson = False,
) -> None:
    """Train the length predictor. It is scored on a held-out fifth, then fitted on all prompts."""
    from scheduler.predictors.regression_head import SHIPPED_HEAD, RegressionHead
    from workloads.predictor_eval.evaluator import Evaluator
    from workloads.predictor_eval.training_examples import assign_folds, read_examples, subsample

    if out.exists():
        RegressionHead.load(out)  # This raises rather than overwrite any other kind of file.
    examples = [example for path in files for example in read_examples(path, print_message)]
    examples = subsample(examples, print_message)
    # Answers that people wrote help the fit, but the score is of models' answers if there are any.
    tested = [example for example in examples if not example.human_written] or examples
    folds = assign_folds(tested, _TRAIN_FOLDS, seed)
    base = None if from_scratch else RegressionHead.load(SHIPPED_HEAD)
    evaluator = Evaluator(examples)
    metrics = _metrics(evaluator.cross_validate(tested, folds, examples, base, only_fold=0))
    evaluator.fit(examples, base).save(out)
    if json:
        print_json(metrics | {"path": str(out)})
        return
    _print_metrics("On held-out prompts", metrics)
    print_line(f"Use it with --predictor {out}")


def evaluate(
    files: Files,
    predictor: Annotated[
        str, Option(help="The predictor: distilbert, prompt-length, or a file from `train`.")
    ] = "distilbert",
    online: Annotated[
        bool, Option("--online", help="Learn from each row after scoring it, as a server does.")
    ] = False,
    folds: Annotated[
        int | None,
        Option(min=2, max=20, help="Cross-validate: score each fold by a new fit on the others."),
    ] = None,
    leave_out: Annotated[
        bool, Option("--leave-out", help="Score each file by a new fit on the other files.")
    ] = False,
    also: Annotated[
        list[Path] | None,
        Option(help="A file that new fits also learn from, but that is not scored. Repeatable."),
    ] = None,
    shuffle_lengths: opt.ShuffleLengths = False,
    state_dir: opt.LearnedFrom = None,
    seed: opt.Seed = 0,
    json: opt.AsJson = False,
) -> None:
    """Score the length predictor against a baseline.

    The baseline knows only the prompt's length. What a server has learned is never changed.
    """
    from workloads.predictor_eval.evaluator import Evaluator
    from workloads.predictor_eval.training_examples import (
        assign_folds,
        read_examples,
        shuffle_lengths_among,
        subsample,
    )
    from workloads.simulate.length_predictions import open_predictor

    modes = [mode for mode in (online, folds, leave_out) if mode]
    refits = bool(folds) or leave_out
    if len(modes) > 1 or (also and not refits) or (refits and predictor != "distilbert"):
        raise InferQueueError(
            "Give at most one of --online, --folds and --leave-out. The last two fit a new "
            "predictor, so they take --also and no --predictor."
        )
    by_file = {str(path): read_examples(path, print_message) for path in files}
    examples = [example for in_file in by_file.values() for example in in_file]
    file_numbers = [number for number, in_file in enumerate(by_file.values()) for _ in in_file]
    if shuffle_lengths:
        examples = shuffle_lengths_among(examples, seed)

    if refits:
        extra = [example for path in also or () for example in read_examples(path, print_message)]
        training = subsample([*examples, *extra], print_message)
        fold_numbers = assign_folds(examples, folds, seed) if folds else file_numbers
        scored = Evaluator([*examples, *training]).cross_validate(examples, fold_numbers, training)
    else:
        opened = open_predictor(predictor, state_dir)
        evaluator = Evaluator(examples, embed=opened.head is not None)
        if online:
            scored = evaluator.score_online(opened, examples, seed)
        else:
            scored = evaluator.score(opened, examples)

    overall = _metrics(scored)
    metrics_by_file = {
        name: _metrics([pair for pair, n in zip(scored, file_numbers, strict=True) if n == number])
        for number, name in enumerate(by_file)
    }
    if json:
        print_json(overall | {"files": metrics_by_file} if len(by_file) > 1 else overall)
        return
    for name, metrics in metrics_by_file.items():
        _print_metrics(Path(name).name, metrics)
    if len(by_file) > 1:
        _print_metrics("All", overall)
    _print_scatter_plot(scored)


def forget(state_dir: opt.StateDir = None) -> None:
    """Reset what the length predictor has learned while serving."""
    from iq_console.server.state_dir_lock import lock_holder

    state_dir = opt.resolve_state_dir(state_dir)
    server = lock_holder(state_dir)
    if server:
        raise InferQueueError(
            f"A running server ({server}) would save what it learned again. "
            "Run `iq-console stop` first."
        )
    paths = list((state_dir / "predictor").glob("*.npz"))
    for path in paths:
        path.unlink()
    print_line(f"Removed {len(paths)} files of learned state from {state_dir}.")


def _metrics(scored: Sequence["ScoredPair"]) -> dict[str, Any]:
    """Returns the length predictor's accuracy metrics, together with those of a baseline.

    The baseline knows only the prompt's length, and its metrics are under the key "prompt_length".
    """
    from workloads.predictor_eval.accuracy_metrics import measure_accuracy

    predictor = measure_accuracy([pair.predictor for pair in scored])
    baseline = measure_accuracy([pair.baseline for pair in scored])
    return asdict(predictor) | {"prompt_length": asdict(baseline)}


def _print_metrics(title: str, metrics: dict[str, Any]) -> None:
    rows = [
        [label, format_value(metrics[key]), format_value(metrics["prompt_length"][key])]
        for key, label, format_value in _METRIC_ROWS
    ]
    title = f"{title}: {metrics['answers']} answers, {metrics['censored']} cut off"
    print_table(title, ("", "predictor", "prompt length"), rows)


def _print_scatter_plot(scored: Sequence["ScoredPair"]) -> None:
    actual = [pair.predictor.actual for pair in scored]
    points = {
        "prompt length": ([pair.baseline.median for pair in scored], actual),
        "predictor": ([pair.predictor.median for pair in scored], actual),
    }
    title = "Actual tokens (up) against predicted"
    print_chart(title, points, log_x=True, log_y=True, joined=False)
