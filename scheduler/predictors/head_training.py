"""Fits a head to prompts and the lengths of their answers."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray
from scipy import linalg, stats

from scheduler.core.length_distribution import Floats
from scheduler.predictors.distilbert import EMBEDDING_SIZE
from scheduler.predictors.error_distribution import LOGISTIC, error_survival, spread_of
from scheduler.predictors.prompt_features import PromptSummary, text_features
from scheduler.predictors.regression_head import (
    POINT_SCALE,
    TERMS,
    Features,
    Float32s,
    RegressionHead,
    count_terms,
    gaussian_kernel,
    with_cues,
)

MAX_EXAMPLES = 10_000  # the kernel matrix is held whole
_COMPONENTS = 256
_TERM_SHARE = 0.3
_CUE_SHARE = 0.1
_NOISE = 0.45
_FOREIGN_NOISE = 2.5
_SPREAD_NOISE = 12.0
_OUTLIER = 0.8  # a looping answer says little about its prompt

Observed = tuple[int, bool]  # its tokens, and whether it was cut off


@dataclass(frozen=True)
class TrainingExample:
    """`answers` are the target model's. `hints` are other models' log lengths, on its scale."""

    prompt: PromptSummary
    answers: tuple[Observed, ...]
    hints: tuple[float, ...] = ()
    by_people: bool = False  # answered by people, whose lengths rank like a model's but run shorter


def _blank_head(
    questions: Sequence[PromptSummary], vectors: Float32s, own: NDArray[np.bool_]
) -> RegressionHead:
    """A head that predicts nothing yet, with a projection and word rarities from this data."""
    cues = np.array([text_features(question) for question in questions], np.float32)
    inputs = with_cues(vectors, cues)
    center = inputs[own].mean(0)
    scale = np.ones(inputs.shape[1], np.float32)
    scale[:EMBEDDING_SIZE] = 1 / (
        inputs[:, :EMBEDDING_SIZE].std(0) * np.sqrt(EMBEDDING_SIZE) + 1e-3
    )
    standard = (inputs - center) * scale
    axes = linalg.eigh(standard.T @ standard)[1][:, ::-1][:, :_COMPONENTS]
    # Distances are measured against the spread of the more unusual prompts.
    reach = np.sqrt(np.quantile(((standard @ axes) ** 2).sum(1), 0.9)) + 1e-3
    seen = count_terms(questions).sum(axis=0)
    return RegressionHead(
        center=center,
        projection=(axes * scale[:, None] / reach).astype(np.float16),
        rarity=(np.log(1 + len(questions) / (1 + seen)) * (seen > 1)).astype(np.float16),
        points=np.zeros((0, _COMPONENTS), np.int8),
        point_weights=np.zeros((0, 2), np.float32),
        cue_weights=np.zeros((cues.shape[1], 2), np.float32),
        term_weights=np.zeros((TERMS, 2), np.float16),
        intercept=np.zeros(2, np.float32),
        errors=LOGISTIC,
    )


def _kernel(features: Features, foreign: NDArray[np.bool_]) -> Float32s:
    kernel = gaussian_kernel(features.points, features.points)
    # People's answers get a level and a shape of their own on top, which prediction leaves out.
    theirs = np.ix_(foreign, foreign)
    kernel[theirs] = 1.3 * kernel[theirs] + 4
    kernel += _CUE_SHARE * (features.cues @ features.cues.T)
    for start in range(0, len(kernel), 1024):
        block = features.terms[start : start + 1024] @ features.terms.T
        kernel[start : start + 1024] += _TERM_SHARE * block.toarray()
    return kernel


def _inverse(kernel: Float32s, noise: Floats) -> Float32s:
    noisy = kernel.copy()
    noisy[np.diag_indices_from(noisy)] += noise.astype(np.float32)
    inverse: Float32s = linalg.inv(noisy, overwrite_a=True, check_finite=False, assume_a="pos")
    return inverse


def _targets(examples: Sequence[TrainingExample], guesses: Floats | None) -> Floats:
    """Mean log lengths. One that was cut off counts as what a longer one is expected to be."""
    targets = []
    for i, example in enumerate(examples):
        logs = []
        for tokens, censored in example.answers:
            value = float(np.log(max(1, tokens)))
            if censored and guesses is not None:
                z = (value - guesses[i]) / 0.7
                value = guesses[i] + 0.7 * np.exp(stats.norm.logpdf(z) - stats.norm.logsf(z))
            logs += [value, value]  # the target model's own answers count double
        targets.append(np.mean([*logs, *example.hints]))
    return np.array(targets)


def fit_head(
    examples: Sequence[TrainingExample], vectors: Float32s, base: RegressionHead | None = None
) -> RegressionHead:
    """With a `base`, the fit starts from its predictions and learns what they miss."""
    questions = [example.prompt for example in examples]
    foreign = np.array([example.by_people for example in examples])
    foreign &= not foreign.all()
    own = ~foreign
    head = base or _blank_head(questions, vectors, own)
    features = head.features(questions, vectors)
    points = np.clip(np.round(features.points * POINT_SCALE), -127, 127).astype(np.int8)
    start = head.predict(features)[:, 0]
    kernel = _kernel(replace(features, points=(points / POINT_SCALE).astype(np.float32)), foreign)

    inverse = _inverse(kernel, np.where(foreign, _FOREIGN_NOISE, _NOISE))

    def solve(targets: Floats) -> tuple[float, float, Floats]:
        # How much of the base to keep: its regression slope, drawn towards 1.
        centered = start[own] - start[own].mean()
        slope = (centered @ targets[own] + 2) / (centered @ centered + 2)
        level = (targets - slope * start)[own].mean()
        return slope, level, inverse @ (targets - slope * start - level).astype(np.float32)

    rough = _targets(examples, None)
    guesses = rough - solve(rough)[2] / inverse.diagonal()  # each as if it had been left out
    misses = np.clip(_targets(examples, guesses) - guesses, -_OUTLIER, _OUTLIER)
    slope, level, weights = solve(guesses + misses)

    spread_weights, spread_level, errors = _fit_errors(examples, guesses, kernel, own)
    both = np.column_stack([weights, spread_weights]).astype(np.float32)
    keep = np.array([slope, 0], np.float32)
    return replace(
        head,
        points=np.vstack([head.points, points]),
        point_weights=np.vstack([head.point_weights * keep, both]),
        cue_weights=head.cue_weights * keep + _CUE_SHARE * features.cues.T @ both,
        term_weights=(head.term_weights * keep + _TERM_SHARE * features.terms.T @ both).astype(
            np.float16
        ),
        intercept=(head.intercept * keep + [level, spread_level]).astype(np.float32),
        errors=errors,
    )


def _fit_errors(
    examples: Sequence[TrainingExample], guesses: Floats, kernel: Float32s, own: NDArray[np.bool_]
) -> tuple[Floats, float, Floats]:
    """Weights and a level for the log spread, and the shape of the errors in units of it."""
    rows = [
        (i, np.log(max(1, tokens)) - guesses[i], censored)
        for i in np.flatnonzero(own).tolist()
        for tokens, censored in examples[i].answers
    ]
    owner, error, censored = (np.array(column) for column in zip(*rows, strict=True))
    # An answer cut off below its prediction shows no error either way.
    telling = ~censored | (error > 0)
    counts = np.bincount(owner[telling], minlength=len(examples))
    sizes = np.bincount(owner[telling], np.abs(error[telling]), len(examples))
    known = counts > 0
    log_sizes = np.log(0.15 + sizes[known] / counts[known])
    level = float(log_sizes.mean()) if known.any() else -0.5
    weights = np.zeros(len(examples))
    log_spread = np.full(len(examples), level)
    if known.any():
        inverse = _inverse(kernel[np.ix_(known, known)], np.full(known.sum(), _SPREAD_NOISE))
        weights[known] = inverse @ (log_sizes - level)
        log_spread[known] = log_sizes - weights[known] / inverse.diagonal()
    level_up = 0.2  # from a typical error to about a standard deviation
    standard = error / spread_of(log_spread[owner] + level_up)
    return weights, level + level_up, error_survival(standard, censored, LOGISTIC, 20.0)
