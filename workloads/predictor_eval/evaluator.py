"""Scores a predictor, always beside the prompt's length alone."""

from __future__ import annotations

import random
from collections.abc import Sequence

import numpy as np
from tqdm import tqdm

from scheduler.predictors.distilbert import EMBEDDING_SIZE, DistilBertEncoder
from scheduler.predictors.head_training import TrainingExample, fit_head
from scheduler.predictors.online.ensemble import OnlinePredictor, PromptInputs
from scheduler.predictors.regression_head import Float32s, RegressionHead
from workloads.predictor_eval.accuracy_metrics import ScoredPrediction
from workloads.predictor_eval.training_examples import merge_by_prompt

ScoredPair = tuple[ScoredPrediction, ScoredPrediction]  # the predictor's, and the baseline's


class Evaluator:
    """Reads each prompt with DistilBERT once, however often it is fitted or scored."""

    def __init__(self, examples: Sequence[TrainingExample], embed: bool = True) -> None:
        texts = list(dict.fromkeys(example.prompt.text for example in examples))
        vectors = (
            DistilBertEncoder().embed(texts, progress=True)
            if embed
            else np.zeros((len(texts), EMBEDDING_SIZE), np.float32)
        )
        self._vectors = dict(zip(texts, vectors, strict=True))

    def _matrix(self, examples: Sequence[TrainingExample]) -> Float32s:
        return np.array([self._vectors[example.prompt.text] for example in examples])

    def _read(
        self, learner: OnlinePredictor, examples: Sequence[TrainingExample]
    ) -> list[PromptInputs]:
        return learner.featurize([example.prompt for example in examples], self._matrix(examples))

    def fit(
        self, examples: Sequence[TrainingExample], base: RegressionHead | None = None
    ) -> RegressionHead:
        examples = merge_by_prompt(examples)
        return fit_head(examples, self._matrix(examples), base)

    def score(
        self, learner: OnlinePredictor, examples: Sequence[TrainingExample]
    ) -> list[ScoredPair]:
        return [
            _scored(learner, reading, example)
            for example, reading in zip(examples, self._read(learner, examples), strict=True)
        ]

    def score_online(
        self, learner: OnlinePredictor, examples: Sequence[TrainingExample], seed: int
    ) -> list[ScoredPair]:
        """In a seeded shuffle, each scored before it is learned from."""
        readings = self._read(learner, examples)
        scored = {}
        for i in random.Random(seed).sample(range(len(examples)), len(examples)):
            scored[i] = _scored(learner, readings[i], examples[i])
            learner.learn(readings[i], *examples[i].answers[0])
        return [scored[i] for i in range(len(examples))]

    def cross_validate(
        self,
        examples: Sequence[TrainingExample],
        folds: Sequence[int],
        training: Sequence[TrainingExample],
        base: RegressionHead | None = None,
        only_fold: int | None = None,
    ) -> list[ScoredPair]:
        """Each fold, scored by a fit on what `training` has of other prompts."""
        scored: dict[int, ScoredPair] = {}
        chosen = sorted(set(folds)) if only_fold is None else [only_fold]
        for fold in tqdm(chosen, "Fitting", disable=None):
            positions = [i for i, own in enumerate(folds) if own == fold]
            tested = [examples[i] for i in positions]
            unseen = {example.prompt.text for example in tested}
            rest = [example for example in training if example.prompt.text not in unseen]
            learner = OnlinePredictor(self.fit(rest, base))
            own = [example for example in rest if not example.by_people] or rest
            random.Random(0).shuffle(own)
            for example, reading in zip(
                own, learner.featurize([e.prompt for e in own], None), strict=True
            ):
                learner.learn(reading, *example.answers[0])  # the baseline is fitted too
            scored.update(zip(positions, self.score(learner, tested), strict=True))
        return [scored[i] for i in sorted(scored)]


def _scored(
    learner: OnlinePredictor, reading: PromptInputs, example: TrainingExample
) -> ScoredPair:
    shares = np.array([0.1, 0.5, 0.9])
    guesses = (learner.predict(reading)[0], learner.baseline(reading))
    own, baseline = (
        ScoredPrediction(round(low), median, round(high), *example.answers[0])
        for low, median, high in (guess.quantiles(shares).tolist() for guess in guesses)
    )
    return own, baseline
