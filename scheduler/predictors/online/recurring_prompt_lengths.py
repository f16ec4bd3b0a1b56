"""Predicts the length of answers to recurring prompts from their own history.

Clients fill in fixed prompt templates, such as a request for a chat's title, whose answers hardly
vary in length. Such a template, which is not a chat template, is known by a hash of how its prompts
open.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from scheduler.core.length_distribution import Floats, LengthDistribution
from scheduler.predictors.error_distribution import PRIOR_ERRORS, length_distribution

# Beyond this many templates, the least recently used is forgotten.
_MAX_TEMPLATES = 4096
# A template's history is trusted once it has this many answers.
_MIN_ANSWERS = 3
# The moving means follow about this many of a template's latest answers.
_WINDOW_ANSWERS = 20
# A template predicts itself only if its mean error in log length is below this,
_MAX_ERROR = 0.4
# and is also below this share of the learners' error on the same answers.
_MAX_ERROR_RATIO = 0.6


class _History(NamedTuple):
    """The mean log length of one recurring prompt's answers, and how well it predicts them."""

    answers: float = 0.0
    mean: float = 0.0
    own_error: float = 0.0  # The absolute error of predicting by `mean`.
    learner_error: float = 0.0  # The absolute error that the best learner made.

    def with_answer(self, log_tokens: float, learner_log_tokens: float) -> _History:
        answers = min(_WINDOW_ANSWERS, self.answers + 1)
        own_error = abs(log_tokens - self.mean) if self.answers else 0.0
        learner_error = abs(log_tokens - learner_log_tokens)
        return _History(
            answers,
            self.mean + (log_tokens - self.mean) / answers,
            self.own_error + (own_error - self.own_error) / max(1, answers - 1),
            self.learner_error + (learner_error - self.learner_error) / answers,
        )


class RecurringPrompts:
    """Predicts an answer's length from earlier answers to prompts that began with the same text.

    It predicts only where that has been more accurate than the general length predictor.
    """

    def __init__(self) -> None:
        self._histories: dict[int, _History] = {}  # The least recently used is first.

    def predict(self, template: int) -> LengthDistribution | None:
        """Returns the distribution of answer lengths for prompts that begin with the same text.

        `template` is the hash of that text. The result is None if there are too few earlier
        answers, or if their mean has not predicted clearly better than the general length
        predictor.
        """
        history = self._histories.get(template)
        if history is None or history.answers < _MIN_ANSWERS:
            return None
        if history.own_error > min(_MAX_ERROR, _MAX_ERROR_RATIO * history.learner_error):
            return None
        spread = 0.05 + 1.3 * history.own_error + 0.6 / history.answers
        return length_distribution(history.mean, spread, PRIOR_ERRORS)

    def learn(self, template: int, tokens: int, censored: bool, learner_log_tokens: float) -> None:
        """Adds an answer's length to the history of the prompts that begin with the same text.

        `template` is the hash of that text, and `censored` means that the answer was cut off.
        `learner_log_tokens` is the general length predictor's estimate, whose error is recorded for
        comparison.
        """
        history = self._histories.pop(template, _History())
        log_tokens = math.log(max(1, tokens))
        # An answer that was cut off is informative only if it had already passed the mean.
        if not censored or (history.answers and log_tokens > history.mean):
            history = history.with_answer(log_tokens, learner_log_tokens)
        self._histories[template] = history
        if len(self._histories) > _MAX_TEMPLATES:
            del self._histories[next(iter(self._histories))]

    def to_array(self) -> Floats:
        rows = [(template, *history) for template, history in self._histories.items()]
        return np.array(rows).reshape(-1, 1 + len(_History._fields))

    def restore(self, rows: Floats) -> None:
        self._histories = {
            int(template): _History(answers, mean, own_error, learner_error)
            for template, answers, mean, own_error, learner_error in rows.tolist()
        }
