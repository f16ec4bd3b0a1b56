"""Predicts the length of each row of a workload, in the ways that `--predictor` names."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from scheduler.core.length_distribution import GRID, PRIOR_LENGTHS, Floats, LengthDistribution
from scheduler.errors import InferQueueError
from scheduler.predictors.online.ensemble import OnlinePredictor
from scheduler.predictors.online.saved_state import load_predictor, state_path
from scheduler.predictors.regression_head import SHIPPED_HEAD, RegressionHead
from workloads.workload_row import WorkloadRow

_UNIFORM_SHARE = 0.02
_BUCKET_ROWS = 100
_MAX_BUCKETS = 12
_PRIOR_ROWS = 10
_JITTER = np.exp(0.06 * np.array([-1.5, -0.5, 0.5, 1.5]))


def open_learner(predictor: str, state_dir: Path | None) -> OnlinePredictor:
    """Learned state is read only from a `state_dir`, and never written."""
    if predictor == "prompt-length":
        return OnlinePredictor(None, only="prompt-length")
    head = RegressionHead.load(SHIPPED_HEAD if predictor == "distilbert" else Path(predictor))
    if state_dir is None:
        return OnlinePredictor(head)
    pattern = state_path(state_dir, "", head)
    if not (saved := list(pattern.parent.glob(f"*{pattern.name}"))):
        return OnlinePredictor(head)
    path = max(saved, key=lambda file: file.stat().st_mtime)  # the model served last
    try:
        return load_predictor(head, path)
    except ValueError as error:
        raise InferQueueError(f"Cannot use {path}: {error}. Leave out --state-dir.") from None


def predict_rows(
    rows: Sequence[WorkloadRow], predictor: str, state_dir: Path | None
) -> list[LengthDistribution]:
    if predictor == "oracle":
        return [LengthDistribution.exactly(row.output_tokens or 1) for row in rows]
    if predictor == "column":
        return _from_column(rows)
    by_length = _from_prompt_length(rows)
    texts = [i for i, row in enumerate(rows) if row.messages]
    if predictor == "prompt-length":
        return by_length
    learner = open_learner(predictor, state_dir)
    if texts:
        from scheduler.predictors.distilbert import DistilBertEncoder

        questions = [rows[i].prompt_summary for i in texts]
        vectors = DistilBertEncoder().embed(
            [question.text for question in questions], progress=True
        )
        for i, reading in zip(texts, learner.featurize(questions, vectors), strict=True):
            by_length[i] = learner.predict(reading)[0]
    return by_length


def _survival(ordered: Floats, scale: float = 1.0) -> Floats:
    """Of a sorted sample times `scale`, a little smoothed."""
    below = np.searchsorted(ordered, GRID[:, None] * _JITTER / scale, side="right").mean(axis=1)
    return np.asarray(1 - below / max(1, len(ordered)), dtype=np.float64)


def _from_column(rows: Sequence[WorkloadRow]) -> list[LengthDistribution]:
    """Each prediction times the whole file's errors."""
    recorded = any(row.predicted for row in rows)
    for row in rows:
        if row.predicted_tokens is None and not recorded:
            raise InferQueueError(
                f"Line {row.line} has no predicted_tokens, which --predictor column needs. "
                "Add it, or choose another --predictor."
            )
    pairs = [(r.output_tokens, r.predicted_tokens, r.censored) for r in rows]
    known = np.array([p for p in pairs if p[0] and p[1]], dtype=np.float64).reshape(-1, 3)
    cut = known[:, 2] > 0
    ratios = np.sort(known[~cut, 0] / known[~cut, 1])
    # Answers that ran into a cap end there whatever was predicted.
    capped = cut.mean() * _survival(np.sort(known[cut, 0])) if cut.any() else 0.0
    uniform = np.clip(1 - GRID / known[:, 0].max(initial=1.0), 0, 1)
    made: dict[float, LengthDistribution] = {}

    def around(median: float) -> LengthDistribution:
        if not len(ratios):
            return LengthDistribution.with_median(median)
        survival = (1 - cut.mean()) * _survival(ratios, median) + capped
        return LengthDistribution.from_survival(
            (1 - _UNIFORM_SHARE) * survival + _UNIFORM_SHARE * uniform
        )

    for row in rows:
        if row.predicted_tokens is not None and row.predicted_tokens not in made:
            made[row.predicted_tokens] = around(max(1.0, row.predicted_tokens))
    return [
        row.predicted
        or (PRIOR_LENGTHS if row.predicted_tokens is None else made[row.predicted_tokens])
        for row in rows
    ]


def _from_prompt_length(rows: Sequence[WorkloadRow]) -> list[LengthDistribution]:
    """The lengths of rows with prompts about as long, taken from the other half of the file."""
    sizes = np.array([row.prompt_length for row in rows])
    outputs = np.array([row.output_tokens or 0 for row in rows], dtype=np.float64)
    buckets = min(_MAX_BUCKETS, max(1, len(rows) // (2 * _BUCKET_ROWS)))
    bucket = np.searchsorted(np.quantile(sizes, np.arange(1, buckets) / buckets), sizes)
    # Equal prompts fall in the same half, so that a repeat cannot give its twin away.
    seen: dict[object, int] = {}
    keys = (str(row.messages) if row.messages else i for i, row in enumerate(rows))
    half = np.array([seen.setdefault(key, len(seen)) % 2 for key in keys])
    made = {}
    for key in set(zip(bucket.tolist(), half.tolist(), strict=True)):
        sample = np.sort(outputs[(bucket == key[0]) & (half != key[1]) & (outputs > 0)])
        weight = len(sample) / (len(sample) + _PRIOR_ROWS)
        survival = weight * _survival(sample) + (1 - weight) * np.array(PRIOR_LENGTHS.survival)
        made[key] = LengthDistribution.from_survival(survival)
    return [made[key] for key in zip(bucket.tolist(), half.tolist(), strict=True)]
