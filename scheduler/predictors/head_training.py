"""Trains the regression head that predicts an answer's length from its prompt's embedding.

The fit is kernel ridge regression on log length, done twice. The first fit gives a leave-one-out
prediction for each prompt. Those predictions say how long the answers that were cut off would have
been, and which answers are outliers, and the second fit uses targets corrected for both. A third
regression, on the sizes of the leave-one-out errors, learns each prompt's spread: how large an
error to expect.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy import linalg, stats

from scheduler.core.length_distribution import Floats
from scheduler.predictors.distilbert_embeddings import EMBEDDING_SIZE
from scheduler.predictors.error_distribution import PRIOR_ERRORS, fit_errors, spread_from_log
from scheduler.predictors.prompt_features import PromptSummary, text_features
from scheduler.predictors.regression_head import (
    BLOCK_ROWS,
    POINT_SCALE,
    TERM_BUCKETS,
    Float32s,
    HeadInputs,
    RegressionHead,
    append_text_features,
    gaussian_kernel,
    hash_terms,
)

# The kernel matrix has a row and a column for each example, and is held in memory whole.
MAX_EXAMPLES = 10_000

# Embeddings are projected onto this many principal components.
_COMPONENTS = 256
# These weigh the two linear kernels against the Gaussian one.
_TERM_KERNEL_WEIGHT = 0.3
_TEXT_KERNEL_WEIGHT = 0.1
# These are the ridge penalties: for a model's lengths, for human-written ones, and for spreads.
_MODEL_NOISE = 0.45
_HUMAN_NOISE = 2.5
_SPREAD_NOISE = 12.0
# A target is clipped to within this much of its prediction, since a looping answer's length says
# little about its prompt.
_MAX_LOG_ERROR = 0.8
# The log length of an answer that was cut off is taken to be normal, with this standard deviation.
_CENSORED_SPREAD = 0.7
# Adding this to the log of a typical error gives about the log of a standard deviation.
_TYPICAL_ERROR_TO_SPREAD = 0.2

# The number of tokens in an answer, and whether the answer was cut off.
ObservedLength = tuple[int, bool]


@dataclass(frozen=True)
class TrainingExample:
    """A prompt, with the lengths of the answers that it got."""

    prompt: PromptSummary
    answers: tuple[ObservedLength, ...]  # From the model whose lengths are to be predicted.
    hints: tuple[float, ...] = ()  # Other models' log lengths, shifted to that model's level.
    human_written: bool = False  # Such answers rank like a model's, but run shorter.


class _LengthFit(NamedTuple):
    """The coefficients that predict log answer length from an already trained head's prediction.

    The result is `slope` times that prediction, plus the constant `level`, plus the prompt's kernel
    similarity to each training prompt times that prompt's entry in `weights`.
    """

    slope: float
    level: float
    weights: Floats


def fit_head(
    examples: Sequence[TrainingExample], embeddings: Float32s, base: RegressionHead | None = None
) -> RegressionHead:
    """Trains a regression head that predicts answer lengths from prompts and their embeddings.

    With a `base` head, it starts from that head's predictions and learns what they miss.
    """
    prompts = [example.prompt for example in examples]
    human_written = np.array([example.human_written for example in examples])
    if human_written.all():
        human_written[:] = False  # With no model's answers to go by, human ones are the target.
    by_model = ~human_written
    head = base or _untrained_head(prompts, embeddings, by_model)
    inputs = head.inputs(prompts, embeddings)
    base_predictions = head.predict(inputs)[:, 0]
    # The fit uses the points as they will be stored, so that rounding them adds no error.
    points = np.clip(np.round(inputs.points * POINT_SCALE), -127, 127).astype(np.int8)
    rounded_inputs = replace(inputs, points=(points / POINT_SCALE).astype(np.float32))
    kernel = _kernel_matrix(rounded_inputs, human_written)
    inverse = _ridge_inverse(kernel, np.where(human_written, _HUMAN_NOISE, _MODEL_NOISE))

    raw_targets = _mean_log_lengths(examples, None)
    first_fit = _fit_lengths(raw_targets, base_predictions, inverse, by_model)
    leave_one_out = raw_targets - first_fit.weights / inverse.diagonal()
    errors = _mean_log_lengths(examples, leave_one_out) - leave_one_out
    targets = leave_one_out + np.clip(errors, -_MAX_LOG_ERROR, _MAX_LOG_ERROR)
    fit = _fit_lengths(targets, base_predictions, inverse, by_model)
    spread_weights, spread_level, error_survival = _fit_spreads(
        examples, leave_one_out, kernel, by_model
    )

    weights = np.column_stack([fit.weights, spread_weights]).astype(np.float32)
    # The new head keeps a part of the base's length weights, and none of its spread weights.
    kept = np.array([fit.slope, 0], np.float32)
    term_weights = head.term_weights * kept + _TERM_KERNEL_WEIGHT * inputs.terms.T @ weights
    return replace(
        head,
        points=np.vstack([head.points, points]),
        point_weights=np.vstack([head.point_weights * kept, weights]),
        cue_weights=head.cue_weights * kept
        + _TEXT_KERNEL_WEIGHT * inputs.text_features.T @ weights,
        term_weights=term_weights.astype(np.float16),
        intercept=(head.intercept * kept + [fit.level, spread_level]).astype(np.float32),
        errors=error_survival,
    )


def _untrained_head(
    prompts: Sequence[PromptSummary], embeddings: Float32s, by_model: NDArray[np.bool_]
) -> RegressionHead:
    """Returns a regression head with zero weights, and PCA and IDF fitted to these prompts."""
    features = np.array([text_features(prompt) for prompt in prompts], np.float32)
    vectors = append_text_features(embeddings, features)
    center = vectors[by_model].mean(0)
    scale = np.ones(vectors.shape[1], np.float32)
    deviations = vectors[:, :EMBEDDING_SIZE].std(0)
    scale[:EMBEDDING_SIZE] = 1 / (deviations * np.sqrt(EMBEDDING_SIZE) + 1e-3)
    standardized = (vectors - center) * scale
    _, eigenvectors = linalg.eigh(standardized.T @ standardized)
    axes = eigenvectors[:, ::-1][:, :_COMPONENTS]
    # The projection is scaled so that nine prompts in ten lie within a distance of 1.
    radius = np.sqrt(np.quantile(((standardized @ axes) ** 2).sum(1), 0.9)) + 1e-3
    term_counts = hash_terms(prompts).sum(axis=0)
    # A term that only one prompt has would merely memorize that prompt, so it is left out.
    rarity = np.where(term_counts > 1, np.log(1 + len(prompts) / (1 + term_counts)), 0)
    return RegressionHead(
        center=center,
        projection=(axes * scale[:, None] / radius).astype(np.float16),
        rarity=rarity.astype(np.float16),
        points=np.zeros((0, _COMPONENTS), np.int8),
        point_weights=np.zeros((0, 2), np.float32),
        cue_weights=np.zeros((features.shape[1], 2), np.float32),
        term_weights=np.zeros((TERM_BUCKETS, 2), np.float16),
        intercept=np.zeros(2, np.float32),
        errors=PRIOR_ERRORS,
    )


def _kernel_matrix(inputs: HeadInputs, human_written: NDArray[np.bool_]) -> Float32s:
    """Returns the similarity of each pair of training prompts, by embedding, features and words."""
    kernel = gaussian_kernel(inputs.points, inputs.points)
    # Human answers get a level and a shape of their own on top, which prediction leaves out.
    both_human = np.ix_(human_written, human_written)
    kernel[both_human] = 1.3 * kernel[both_human] + 4
    kernel += _TEXT_KERNEL_WEIGHT * (inputs.text_features @ inputs.text_features.T)
    for start in range(0, len(kernel), BLOCK_ROWS):
        block = inputs.terms[start : start + BLOCK_ROWS] @ inputs.terms.T
        kernel[start : start + BLOCK_ROWS] += _TERM_KERNEL_WEIGHT * block.toarray()
    return kernel


def _ridge_inverse(kernel: Float32s, noise: Floats) -> Float32s:
    """Returns the inverse of a kernel matrix with `noise` added to its diagonal."""
    noisy = kernel.copy()
    noisy[np.diag_indices_from(noisy)] += noise.astype(np.float32)
    inverse: Float32s = linalg.inv(noisy, overwrite_a=True, check_finite=False, assume_a="pos")
    return inverse


def _mean_log_lengths(examples: Sequence[TrainingExample], predictions: Floats | None) -> Floats:
    """Returns the regression target of each example, which is the mean log length of its answers.

    Given `predictions`, an answer that was cut off counts as its expected length beyond the cut.
    """
    targets = []
    for i, example in enumerate(examples):
        log_lengths = []
        for tokens, censored in example.answers:
            log_tokens = float(np.log(max(1, tokens)))
            if censored and predictions is not None:
                z = (log_tokens - predictions[i]) / _CENSORED_SPREAD
                tail_mean = np.exp(stats.norm.logpdf(z) - stats.norm.logsf(z))
                log_tokens = predictions[i] + _CENSORED_SPREAD * tail_mean
            # The target model's own answers count twice as much as other models' hints.
            log_lengths += [log_tokens, log_tokens]
        targets.append(np.mean([*log_lengths, *example.hints]))
    return np.array(targets)


def _fit_lengths(
    targets: Floats, base_predictions: Floats, inverse: Float32s, by_model: NDArray[np.bool_]
) -> _LengthFit:
    """Fits log answer lengths as a linear function of `base_predictions`, plus a kernel term.

    `base_predictions` come from an already trained regression head. Kernel ridge regression fits
    the residuals of the linear part.
    """
    centered = base_predictions[by_model] - base_predictions[by_model].mean()
    # The 2 draws the slope towards 1, so that a few examples cannot discard the base head.
    slope = (centered @ targets[by_model] + 2) / (centered @ centered + 2)
    residuals = targets - slope * base_predictions
    level = residuals[by_model].mean()
    return _LengthFit(slope, level, inverse @ (residuals - level).astype(np.float32))


def _fit_spreads(
    examples: Sequence[TrainingExample],
    predictions: Floats,
    kernel: Float32s,
    by_model: NDArray[np.bool_],
) -> tuple[Floats, float, Floats]:
    """Fits a second regression, which predicts the size of each prompt's length prediction error.

    It trains on the errors of the leave-one-out `predictions`. It returns the kernel weights and
    the intercept that predict the log of that size. The third result is the survival function of
    the errors, each divided by its predicted size.
    """
    answers = [
        (i, np.log(max(1, tokens)) - predictions[i], censored)
        for i in np.flatnonzero(by_model).tolist()
        for tokens, censored in examples[i].answers
    ]
    example_of, errors, censored = (np.array(column) for column in zip(*answers, strict=True))
    # An answer that was cut off below its prediction shows no error in either direction.
    informative = ~censored | (errors > 0)
    counts = np.bincount(example_of[informative], minlength=len(examples))
    error_sums = np.bincount(example_of[informative], np.abs(errors[informative]), len(examples))
    known = counts > 0

    level = -0.5
    weights = np.zeros(len(examples))
    log_spreads = np.full(len(examples), level)
    if known.any():
        log_errors = np.log(0.15 + error_sums[known] / counts[known])
        level = float(log_errors.mean())
        inverse = _ridge_inverse(kernel[np.ix_(known, known)], np.full(known.sum(), _SPREAD_NOISE))
        weights[known] = inverse @ (log_errors - level)
        log_spreads[:] = level
        log_spreads[known] = log_errors - weights[known] / inverse.diagonal()
    spreads = spread_from_log(log_spreads[example_of] + _TYPICAL_ERROR_TO_SPREAD)
    survival = fit_errors(errors / spreads, censored, PRIOR_ERRORS, prior_weight=20.0)
    return weights, level + _TYPICAL_ERROR_TO_SPREAD, survival
