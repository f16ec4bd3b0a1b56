"""Reads prompts with known output lengths to train the length predictor, and splits them up."""

from __future__ import annotations

import math
import random
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from scheduler.errors import InferQueueError
from scheduler.predictors.head_training import MAX_EXAMPLES, TrainingExample
from scheduler.telemetry.recordings.sequential_reader import Warn
from workloads.readers import read_rows
from workloads.readers.json_csv_to_rows import DATASET_MAX_TOKENS, reference_model
from workloads.workload_row import WorkloadRow

# A fit takes at most this many answers that people wrote, since models write differently.
_MAX_EXAMPLES_BY_PEOPLE = 4000


def read_examples(path: Path, warn: Warn) -> list[TrainingExample]:
    """Reads a file's prompts and their output lengths, as examples for the length predictor.

    A request is skipped, with a warning, if it lacks its prompt or output length, or if that length
    was forced, as in a benchmark. It raises if no request is left.
    """
    rows = list(read_rows(path, warn))
    usable = [row for row in rows if row.messages and row.output_tokens and not row.forced_length]
    if not usable:
        raise InferQueueError(
            f"{path} has no row with both a prompt and a real answer's length. Make labels with "
            "`iq-console label`, or record a real run with --record-text."
        )
    if len(usable) < len(rows):
        warn(
            f"{path}: {len(rows) - len(usable)} rows lack text or a natural length, and are "
            "left out."
        )
    log_lengths: dict[str, list[float]] = defaultdict(list)
    for row in usable:
        for model, lengths in (row.lengths_by_model or {}).items():
            log_lengths[model] += map(_log_length, lengths)
    verbosity = {model: float(np.mean(logs)) for model, logs in log_lengths.items()}
    return [_example(row, verbosity) for row in usable]


def _example(row: WorkloadRow, verbosity: dict[str, float]) -> TrainingExample:
    """Turns one prompt and its answers' lengths into a training example for the length predictor.

    If several models answered the prompt, one is picked as the reference, and its lengths are the
    labels. The other models' log lengths are kept as `hints`, shifted by the difference between
    each one's `verbosity` and the reference's. `verbosity` is a model's mean log length in the
    file.
    """
    if not row.lengths_by_model:
        return TrainingExample(row.prompt_summary, ((row.output_tokens or 1, row.censored),))
    reference = reference_model(row.lengths_by_model)
    hints = tuple(
        _log_length(tokens) - verbosity[model] + verbosity[reference]
        for model, lengths in row.lengths_by_model.items()
        if model != reference
        for tokens in lengths
    )
    lengths = row.lengths_by_model[reference]
    answers = tuple((tokens, tokens >= DATASET_MAX_TOKENS) for tokens in lengths)
    return TrainingExample(row.prompt_summary, answers, hints, human_written=reference == "human")


def _log_length(tokens: int) -> float:
    return math.log(min(max(1, tokens), DATASET_MAX_TOKENS))


def merge_by_prompt(examples: Sequence[TrainingExample]) -> list[TrainingExample]:
    """Merges the examples that have the same prompt into one example with several answers."""
    merged: dict[str, TrainingExample] = {}
    for example in examples:
        earlier = merged.get(example.prompt.text)
        if earlier is not None:
            answers = earlier.answers
            if example.hints:
                # A dataset of several models may quote another's answer, which counts only once.
                answers = tuple(answer for answer in answers if answer not in example.answers)
            example = replace(
                earlier, answers=(*answers, *example.answers), hints=earlier.hints or example.hints
            )
        merged[example.prompt.text] = example
    return list(merged.values())


def subsample(examples: Sequence[TrainingExample], warn: Warn) -> list[TrainingExample]:
    """Returns a repeatable sample of training examples, small enough to train on.

    Answers that models wrote are preferred to answers that people wrote.
    """
    generator = random.Random(0)
    by_models = [example for example in examples if not example.human_written]
    by_people = [example for example in examples if example.human_written]
    if len(by_models) > MAX_EXAMPLES:
        warn(f"Fitting on a sample of {MAX_EXAMPLES:,} of the {len(by_models):,} prompts.")
        by_models = generator.sample(by_models, MAX_EXAMPLES)
    people_count = min(len(by_people), _MAX_EXAMPLES_BY_PEOPLE, MAX_EXAMPLES - len(by_models))
    return by_models + generator.sample(by_people, people_count)


def assign_folds(examples: Sequence[TrainingExample], folds: int, seed: int) -> list[int]:
    """Returns each example's fold for cross-validation. Equal prompts get the same fold."""
    prompts = sorted({example.prompt.text for example in examples})
    if len(prompts) < 2 * folds:
        raise InferQueueError(f"{len(prompts)} prompts are too few for {folds} folds. Add labels.")
    random.Random(seed).shuffle(prompts)
    fold_by_prompt = {prompt: i % folds for i, prompt in enumerate(prompts)}
    return [fold_by_prompt[example.prompt.text] for example in examples]


def shuffle_lengths_among(examples: Sequence[TrainingExample], seed: int) -> list[TrainingExample]:
    """Returns the examples with their output lengths shuffled at random among the prompts.

    This is a control for evaluation: a predictor trained on them should do no better than chance.
    """
    donors = random.Random(seed).sample(examples, len(examples))
    return [
        replace(donor, prompt=example.prompt)
        for example, donor in zip(examples, donors, strict=True)
    ]
