"""Predicts the output length of each request of a workload, by the method that `--predictor` names.

A prediction is a distribution, held as its survival function: the chance that the answer is longer
than each length on `GRID`.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache
from pathlib import Path

import numpy as np

from scheduler.core.length_distribution import GRID, PRIOR_LENGTHS, Floats, LengthDistribution
from scheduler.errors import InferQueueError
from scheduler.predictors.online.ensemble import OnlinePredictor
from scheduler.predictors.online.saved_state import load_predictor, state_path
from scheduler.predictors.regression_head import SHIPPED_HEAD, RegressionHead
from workloads.workload_row import WorkloadRow

# This share of a `column` prediction is uniform, so that no length in the file is impossible.
_UNIFORM_SHARE = 0.02
# `prompt-length` sorts rows into buckets, and wants about this many rows in each half of one.
_ROWS_PER_HALF_BUCKET = 100
_MAX_BUCKETS = 12
# In a bucket, the prior weighs as much as this many rows.
_PRIOR_ROWS = 10
# A survival function is averaged over lengths that differ by these factors, which smooths it.
_SMOOTHING_FACTORS = np.exp(0.06 * np.array([-1.5, -0.5, 0.5, 1.5]))


def predict_rows(
    rows: Sequence[WorkloadRow], predictor: str, state_dir: Path | None
) -> list[LengthDistribution]:
    """Predicts each request's output length, from its prompt length alone if it has no text."""
    if predictor == "oracle":
        return [LengthDistribution.exactly(row.output_tokens or 1) for row in rows]
    if predictor == "column":
        return _from_column(rows)
    predictions = _from_prompt_length(rows)
    if predictor == "prompt-length":
        return predictions
    opened = open_predictor(predictor, state_dir)
    with_text = [i for i, row in enumerate(rows) if row.messages]
    if with_text:
        from scheduler.predictors.distilbert_embeddings import DistilBertEncoder

        prompts = [rows[i].prompt_summary for i in with_text]
        embeddings = DistilBertEncoder().embed([prompt.text for prompt in prompts], progress=True)
        for i, inputs in zip(with_text, opened.featurize(prompts, embeddings), strict=True):
            predictions[i] = opened.predict(inputs)[0]
    return predictions


def open_predictor(predictor: str, state_dir: Path | None) -> OnlinePredictor:
    """Loads the output length predictor that `--predictor` names, for offline use.

    It starts with what a server learned and saved in `state_dir`, if that is given. What it learns
    from here on is never saved.
    """
    if predictor == "prompt-length":
        return OnlinePredictor(None, only="prompt-length")
    head = RegressionHead.load(SHIPPED_HEAD if predictor == "distilbert" else Path(predictor))
    if state_dir is None:
        return OnlinePredictor(head)
    # A server saves a file for each model that it serves. The most recent one is used.
    unnamed = state_path(state_dir, "", head)
    saved = list(unnamed.parent.glob(f"*{unnamed.name}"))
    if not saved:
        return OnlinePredictor(head)
    path = max(saved, key=lambda file: file.stat().st_mtime)
    try:
        return load_predictor(head, path)
    except ValueError as error:
        raise InferQueueError(f"Cannot use {path}: {error}. Leave out --state-dir.") from None


def _from_column(rows: Sequence[WorkloadRow]) -> list[LengthDistribution]:
    """Returns the output length predictions that the workload file itself holds.

    A server's recording has whole distributions. A `predicted_tokens` column has single numbers,
    each of which is widened into a distribution by the whole file's ratios of true to predicted
    length.
    """
    if not any(row.predicted for row in rows):
        for row in rows:
            if row.predicted_tokens is None:
                raise InferQueueError(
                    f"Line {row.line} has no predicted_tokens, which --predictor column needs. "
                    "Add it, or choose another --predictor."
                )
    known = [row for row in rows if row.output_tokens and row.predicted_tokens]
    actual = np.array([row.output_tokens for row in known], dtype=np.float64)
    predicted = np.array([row.predicted_tokens for row in known], dtype=np.float64)
    censored = np.array([row.censored for row in known], dtype=bool)
    error_ratios = np.sort(actual[~censored] / predicted[~censored])
    # Answers that ran into a limit of tokens end there, whatever was predicted.
    censored_share = censored.mean() if censored.any() else 0.0
    censored_survival = censored_share * _survival(np.sort(actual[censored]))
    uniform = np.clip(1 - GRID / actual.max(initial=1.0), 0, 1)

    @cache
    def widen(tokens: float) -> LengthDistribution:
        median = max(1.0, tokens)
        if not len(error_ratios):
            return LengthDistribution.with_median(median)
        survival = (1 - censored_share) * _survival(error_ratios, median) + censored_survival
        return LengthDistribution.from_survival(
            (1 - _UNIFORM_SHARE) * survival + _UNIFORM_SHARE * uniform
        )

    def predict(row: WorkloadRow) -> LengthDistribution:
        if row.predicted:
            return row.predicted
        return PRIOR_LENGTHS if row.predicted_tokens is None else widen(row.predicted_tokens)

    return [predict(row) for row in rows]


def _from_prompt_length(rows: Sequence[WorkloadRow]) -> list[LengthDistribution]:
    """Predicts each request's output length from the answers to other prompts of similar length.

    Requests are put in buckets by prompt length, and the file is split into two halves. A request
    is predicted from its bucket in the other half, so it never sees its own answer.
    """
    prompt_lengths = np.array([row.prompt_length for row in rows])
    output_tokens = np.array([row.output_tokens or 0 for row in rows], dtype=np.float64)
    bucket_count = min(_MAX_BUCKETS, max(1, len(rows) // (2 * _ROWS_PER_HALF_BUCKET)))
    boundaries = np.quantile(prompt_lengths, np.arange(1, bucket_count) / bucket_count)
    buckets = np.searchsorted(boundaries, prompt_lengths)
    # Equal prompts go in the same half, so that a repeated prompt cannot give its answer away.
    prompt_numbers: dict[object, int] = {}
    prompts = (str(row.messages) if row.messages else i for i, row in enumerate(rows))
    halves = np.array([prompt_numbers.setdefault(p, len(prompt_numbers)) % 2 for p in prompts])

    @cache
    def predict(bucket: int, half: int) -> LengthDistribution:
        sample = output_tokens[(buckets == bucket) & (halves != half) & (output_tokens > 0)]
        weight = len(sample) / (len(sample) + _PRIOR_ROWS)
        prior = np.array(PRIOR_LENGTHS.survival)
        return LengthDistribution.from_survival(
            weight * _survival(np.sort(sample)) + (1 - weight) * prior
        )

    return list(map(predict, buckets.tolist(), halves.tolist()))


def _survival(sorted_sample: Floats, scale: float = 1.0) -> Floats:
    """Returns the smoothed survival function of some observed values, each multiplied by `scale`.

    That is the fraction of them that exceed each answer length in `GRID`.
    """
    lengths = GRID[:, None] * _SMOOTHING_FACTORS / scale
    not_longer = np.searchsorted(sorted_sample, lengths, side="right").mean(axis=1)
    return np.asarray(1 - not_longer / max(1, len(sorted_sample)), dtype=np.float64)
