"""Remembers recurring templates, such as chat-title requests, whose answers hardly vary."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from scheduler.core.length_distribution import Floats, LengthDistribution
from scheduler.predictors.error_distribution import LOGISTIC, lengths_of

_KEPT = 4096
_MIN_ANSWERS = 3
_MEMORY = 20
_STEADY = 0.4


class _History(NamedTuple):
    """Moving means, in log length."""

    answers: float = 0.0
    mean: float = 0.0
    own_error: float = 0.0
    expert_error: float = 0.0


class RecurringPrompts:
    """A template speaks for itself once its own mean has done better than the experts."""

    def __init__(self) -> None:
        self._histories: dict[int, _History] = {}

    def predict(self, template: int) -> LengthDistribution | None:
        answers, mean, own_error, expert_error = self._histories.get(template, _History())
        if answers < _MIN_ANSWERS or own_error > min(_STEADY, 0.6 * expert_error):
            return None
        return lengths_of(mean, 0.05 + 1.3 * own_error + 0.6 / answers, LOGISTIC)

    def learn(self, template: int, tokens: int, censored: bool, expert_log_tokens: float) -> None:
        old = self._histories.pop(template, _History())
        value = math.log(max(1, tokens))
        new = old
        if not censored or (old.answers and value > old.mean):
            answers = min(_MEMORY, old.answers + 1)
            error = abs(value - old.mean) if old.answers else 0.0
            new = _History(
                answers,
                old.mean + (value - old.mean) / answers,
                old.own_error + (error - old.own_error) / max(1, answers - 1),
                old.expert_error + (abs(value - expert_log_tokens) - old.expert_error) / answers,
            )
        self._histories[template] = new
        if len(self._histories) > _KEPT:
            del self._histories[next(iter(self._histories))]

    def state(self) -> Floats:
        return np.array([(key, *history) for key, history in self._histories.items()]).reshape(
            -1, 5
        )

    def restore(self, state: Floats) -> None:
        self._histories = {int(key): _History(a, b, c, d) for key, a, b, c, d in state.tolist()}
