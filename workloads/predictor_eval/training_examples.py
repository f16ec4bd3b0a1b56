"""Turns labelled rows into examples to fit or score the predictor on."""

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
from workloads.readers.record_to_row import PUBLIC_CAP, REFERENCE_MODEL
from workloads.workload_row import WorkloadRow

_FOREIGN_EXAMPLES = 4000


def _log(tokens: int) -> float:
    return math.log(min(max(1, tokens), PUBLIC_CAP))


def read_examples(path: Path, warn: Warn) -> list[TrainingExample]:
    """One example for each row that has a prompt and a length that a model chose."""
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
    logs: dict[str, list[float]] = defaultdict(list)
    for row in usable:
        for model, lengths in (row.lengths_by_model or {}).items():
            logs[model] += map(_log, lengths)
    levels = {model: float(np.mean(values)) for model, values in logs.items()}
    return [_example(row, levels) for row in usable]


def _example(row: WorkloadRow, levels: dict[str, float]) -> TrainingExample:
    if not row.lengths_by_model:
        return TrainingExample(row.prompt_summary, ((row.output_tokens or 1, row.censored),))
    target = (
        REFERENCE_MODEL
        if REFERENCE_MODEL in row.lengths_by_model
        else next(iter(row.lengths_by_model))
    )
    hints = tuple(
        _log(tokens) - levels[model] + levels[target]
        for model, lengths in row.lengths_by_model.items()
        if model != target
        for tokens in lengths
    )
    answers = tuple((tokens, tokens >= PUBLIC_CAP) for tokens in row.lengths_by_model[target])
    return TrainingExample(row.prompt_summary, answers, hints, by_people=target == "human")


def merge_by_prompt(examples: Sequence[TrainingExample]) -> list[TrainingExample]:
    """One example for each prompt, so that holding out by example holds out by prompt."""
    merged: dict[str, TrainingExample] = {}
    for example in examples:
        if (known := merged.get(example.prompt.text)) is not None:
            # A file that quotes another's answer beside its peers' adds no second answer.
            repeats = [a for a in known.answers if not (example.hints and a in example.answers)]
            example = replace(
                known, answers=(*repeats, *example.answers), hints=known.hints or example.hints
            )
        merged[example.prompt.text] = example
    return list(merged.values())


def subsample(examples: Sequence[TrainingExample], warn: Warn) -> list[TrainingExample]:
    """A seeded sample that a fit can hold. People's answers give way first."""
    draw = random.Random(0)
    own = [example for example in examples if not example.by_people]
    if len(own) > MAX_EXAMPLES:
        warn(f"Fitting on a sample of {MAX_EXAMPLES:,} of the {len(own):,} prompts.")
        own = draw.sample(own, MAX_EXAMPLES)
    foreign = [example for example in examples if example.by_people]
    return own + draw.sample(foreign, min(len(foreign), _FOREIGN_EXAMPLES, MAX_EXAMPLES - len(own)))


def assign_folds(examples: Sequence[TrainingExample], folds: int, seed: int) -> list[int]:
    """Equal prompts get the same fold."""
    prompts = sorted({example.prompt.text for example in examples})
    if len(prompts) < 2 * folds:
        raise InferQueueError(f"{len(prompts)} prompts are too few for {folds} folds. Add labels.")
    random.Random(seed).shuffle(prompts)
    fold = {prompt: i % folds for i, prompt in enumerate(prompts)}
    return [fold[example.prompt.text] for example in examples]


def shuffle_lengths_among(examples: Sequence[TrainingExample], seed: int) -> list[TrainingExample]:
    """With the answers dealt out among the prompts, so that nothing can be predicted."""
    dealt = random.Random(seed).sample(examples, len(examples))
    return [replace(other, prompt=own.prompt) for own, other in zip(examples, dealt, strict=True)]
