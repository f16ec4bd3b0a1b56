"""Scores a predictor, always beside the prompt's length alone."""

from __future__ import annotations

import random
from collections.abc import Sequence

import numpy as np
from tqdm import tqdm

from scheduler.predictors.encoder import WIDTH, Encoder
from scheduler.predictors.head import Head, Singles
from scheduler.predictors.learner import Learner, Reading
from scheduler.predictors.training import Example, fit_head
from workloads.labels.examples import merge
from workloads.labels.scoring import Point

Scored = tuple[Point, Point]  # the predictor's, and the baseline's


class Evaluator:
    """Reads each prompt with DistilBERT once, however often it is fitted or scored."""

    def __init__(self, examples: Sequence[Example], embed: bool = True) -> None:
        texts = list(dict.fromkeys(example.question.text for example in examples))
        vectors = (
            Encoder().embed(texts, progress=True)
            if embed
            else np.zeros((len(texts), WIDTH), np.float32)
        )
        self._vectors = dict(zip(texts, vectors, strict=True))

    def _matrix(self, examples: Sequence[Example]) -> Singles:
        return np.array([self._vectors[example.question.text] for example in examples])

    def _read(self, learner: Learner, examples: Sequence[Example]) -> list[Reading]:
        return learner.read([example.question for example in examples], self._matrix(examples))

    def fit(self, examples: Sequence[Example], base: Head | None = None) -> Head:
        examples = merge(examples)
        return fit_head(examples, self._matrix(examples), base)

    def plain(self, learner: Learner, examples: Sequence[Example]) -> list[Scored]:
        return [
            _scored(learner, reading, example)
            for example, reading in zip(examples, self._read(learner, examples), strict=True)
        ]

    def online(self, learner: Learner, examples: Sequence[Example], seed: int) -> list[Scored]:
        """In a seeded shuffle, each scored before it is learned from."""
        readings = self._read(learner, examples)
        scored = {}
        for i in random.Random(seed).sample(range(len(examples)), len(examples)):
            scored[i] = _scored(learner, readings[i], examples[i])
            learner.learn(readings[i], *examples[i].answers[0])
        return [scored[i] for i in range(len(examples))]

    def held_out(
        self,
        examples: Sequence[Example],
        folds: Sequence[int],
        training: Sequence[Example],
        base: Head | None = None,
        only_fold: int | None = None,
    ) -> list[Scored]:
        """Each fold, scored by a fit on what `training` has of other prompts."""
        scored: dict[int, Scored] = {}
        chosen = sorted(set(folds)) if only_fold is None else [only_fold]
        for fold in tqdm(chosen, "Fitting", disable=None):
            positions = [i for i, own in enumerate(folds) if own == fold]
            tested = [examples[i] for i in positions]
            unseen = {example.question.text for example in tested}
            rest = [example for example in training if example.question.text not in unseen]
            learner = Learner(self.fit(rest, base))
            own = [example for example in rest if not example.foreign] or rest
            random.Random(0).shuffle(own)
            for example, reading in zip(
                own, learner.read([e.question for e in own], None), strict=True
            ):
                learner.learn(reading, *example.answers[0])  # the baseline is fitted too
            scored.update(zip(positions, self.plain(learner, tested), strict=True))
        return [scored[i] for i in sorted(scored)]


def _scored(learner: Learner, reading: Reading, example: Example) -> Scored:
    shares = np.array([0.1, 0.5, 0.9])
    guesses = (learner.predict(reading)[0], learner.baseline(reading))
    own, baseline = (
        Point(round(low), median, round(high), *example.answers[0])
        for low, median, high in (guess.quantiles(shares).tolist() for guess in guesses)
    )
    return own, baseline
