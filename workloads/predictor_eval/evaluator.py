"""Trains and scores the output length predictor, beside a baseline that uses only prompt length."""

from __future__ import annotations

import random
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from tqdm import tqdm

from scheduler.core.length_distribution import LengthDistribution
from scheduler.predictors.distilbert_embeddings import EMBEDDING_SIZE, DistilBertEncoder
from scheduler.predictors.head_training import TrainingExample, fit_head
from scheduler.predictors.online.ensemble import OnlinePredictor, PromptInputs
from scheduler.predictors.regression_head import Float32s, RegressionHead
from workloads.predictor_eval.accuracy_metrics import ScoredPrediction
from workloads.predictor_eval.training_examples import merge_by_prompt

# These quantiles give a prediction's median and its 80% interval.
_QUANTILES = np.array([0.1, 0.5, 0.9])


class ScoredPair(NamedTuple):
    """Two predictions of one answer's length: the predictor's, and the prompt-length baseline's."""

    predictor: ScoredPrediction
    baseline: ScoredPrediction


class Evaluator:
    """Trains and scores output length predictors, embedding each prompt with DistilBERT only once.

    With `embed` off, DistilBERT is not loaded, which suits a predictor that does not read text.
    """

    def __init__(self, examples: Sequence[TrainingExample], embed: bool = True) -> None:
        texts = list(dict.fromkeys(example.prompt.text for example in examples))
        if embed:
            embeddings = DistilBertEncoder().embed(texts, progress=True)
        else:
            embeddings = np.zeros((len(texts), EMBEDDING_SIZE), np.float32)
        self._embedding_by_text = dict(zip(texts, embeddings, strict=True))

    def fit(
        self, examples: Sequence[TrainingExample], base: RegressionHead | None = None
    ) -> RegressionHead:
        """Trains the regression head that maps a prompt's embedding to its output length.

        Training starts from the head `base`, if that is given.
        """
        examples = merge_by_prompt(examples)
        return fit_head(examples, self._embeddings(examples), base)

    def score(
        self, predictor: OnlinePredictor, examples: Sequence[TrainingExample]
    ) -> list[ScoredPair]:
        """Returns each example's predicted and true output lengths, without any training."""
        inputs = self._featurize(predictor, examples)
        return [_score(predictor, *pair) for pair in zip(inputs, examples, strict=True)]

    def score_online(
        self, predictor: OnlinePredictor, examples: Sequence[TrainingExample], seed: int
    ) -> list[ScoredPair]:
        """Predicts each example's output length and then learns it, as a live server would.

        The examples are taken in a random order.
        """
        inputs = self._featurize(predictor, examples)
        scored = {}
        for i in random.Random(seed).sample(range(len(examples)), len(examples)):
            scored[i] = _score(predictor, inputs[i], examples[i])
            predictor.learn(inputs[i], *examples[i].answers[0])
        return [scored[i] for i in range(len(examples))]

    def cross_validate(
        self,
        examples: Sequence[TrainingExample],
        folds: Sequence[int],
        training: Sequence[TrainingExample],
        base: RegressionHead | None = None,
        only_fold: int | None = None,
    ) -> list[ScoredPair]:
        """Predicts each example's output length with a predictor that was trained without its fold.

        `folds` gives each example's fold. Each predictor is trained on `training`, less the prompts
        of that fold. The scores come back in the order of the examples.
        """
        scored: dict[int, ScoredPair] = {}
        fold_numbers = sorted(set(folds)) if only_fold is None else [only_fold]
        for fold in tqdm(fold_numbers, "Fitting", disable=None):
            indexes = [i for i, example_fold in enumerate(folds) if example_fold == fold]
            held_out = [examples[i] for i in indexes]
            held_out_texts = {example.prompt.text for example in held_out}
            rest = [example for example in training if example.prompt.text not in held_out_texts]
            predictor = OnlinePredictor(self.fit(rest, base))
            _train_baseline(predictor, rest)
            scored.update(zip(indexes, self.score(predictor, held_out), strict=True))
        return [scored[i] for i in sorted(scored)]

    def _embeddings(self, examples: Sequence[TrainingExample]) -> Float32s:
        return np.array([self._embedding_by_text[example.prompt.text] for example in examples])

    def _featurize(
        self, predictor: OnlinePredictor, examples: Sequence[TrainingExample]
    ) -> list[PromptInputs]:
        prompts = [example.prompt for example in examples]
        return predictor.featurize(prompts, self._embeddings(examples))


def _train_baseline(predictor: OnlinePredictor, examples: list[TrainingExample]) -> None:
    """Trains the part of a predictor that estimates output length without reading the prompt.

    Examples with human-written answers are used only if there are no others. No embeddings are
    given, so the parts that read the prompt's text learn nothing.
    """
    examples = [example for example in examples if not example.human_written] or list(examples)
    random.Random(0).shuffle(examples)
    all_inputs = predictor.featurize([example.prompt for example in examples], None)
    for inputs, example in zip(all_inputs, examples, strict=True):
        predictor.learn(inputs, *example.answers[0])


def _score(
    predictor: OnlinePredictor, inputs: PromptInputs, example: TrainingExample
) -> ScoredPair:
    actual, censored = example.answers[0]

    def beside_actual(prediction: LengthDistribution) -> ScoredPrediction:
        low, median, high = prediction.quantiles(_QUANTILES).tolist()
        return ScoredPrediction(round(low), median, round(high), actual, censored)

    return ScoredPair(
        predictor=beside_actual(predictor.predict(inputs)[0]),
        baseline=beside_actual(predictor.baseline(inputs)),
    )
