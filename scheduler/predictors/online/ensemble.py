"""The predictor: three experts that learn from each answer, and the choice between them."""

from __future__ import annotations

import math
import zlib
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from scheduler.core.length_distribution import LengthDistribution
from scheduler.predictors.error_distribution import LOGISTIC, spread_of
from scheduler.predictors.npz_files import Arrays
from scheduler.predictors.online.kalman_expert import ExpertInputs, KalmanExpert
from scheduler.predictors.online.recurring_prompts import RecurringPrompts
from scheduler.predictors.prompt_features import PromptSummary, request_features
from scheduler.predictors.regression_head import Float32s, RegressionHead


class PromptInputs(NamedTuple):
    """A question as each expert sees it. It holds no text."""

    template: int
    inputs: dict[str, ExpertInputs]


_TYPICAL = math.log(250)
_COMPONENTS = 128
_REQUEST_CUES = len(request_features(PromptSummary("", 0)))
_LOSS_MEMORY = 0.02
_MARGIN = 0.93
_FIRST_DOUBT = 0.35
_TENANT_VARIANCE = 0.1
_TEMPLATE_VARIANCE = 0.15


class OnlinePredictor:
    """Without a head it predicts from the prompt's length and the tenant's history alone."""

    def __init__(self, head: RegressionHead | None, only: str | None = None) -> None:
        self.head = head
        self.answers = 0
        self._experts: dict[str, KalmanExpert] = {}
        if head is not None:
            variances = [
                [0.5, 0.05],
                [0.1] * _REQUEST_CUES,
                [0.015] * len(head.cue_weights),
                [0.2] * _COMPONENTS,
            ]
            self._experts["distilbert"] = KalmanExpert(np.concatenate(variances), head.errors)
        self._experts["prompt-length"] = KalmanExpert(np.array([1.0, 0.05]), LOGISTIC)
        self._experts["tenant-history"] = KalmanExpert(np.array([1.0]), LOGISTIC)
        self._losses = dict.fromkeys(self._experts, 1.0)
        self._templates = RecurringPrompts()
        self._only = only

    @property
    def best_expert(self) -> str:
        """The first expert, unless another has lately done clearly better."""
        first = next(iter(self._losses))
        best = min(self._losses, key=self._losses.__getitem__)
        return self._only or (best if self._losses[best] < _MARGIN * self._losses[first] else first)

    def featurize(
        self, questions: Sequence[PromptSummary], vectors: Float32s | None
    ) -> list[PromptInputs]:
        readings = []
        for question in questions:
            size = math.log(max(1, question.prompt_tokens or question.chars / 4) / 50)
            tenant = (_tenant_key(question), 1.0)
            by_length = ExpertInputs(_TYPICAL + 0.2 * size, 1.0, np.array([1.0, size]), ())
            by_tenant = ExpertInputs(_TYPICAL, 1.0, np.array([1.0]), (tenant,))
            inputs = {"prompt-length": by_length, "tenant-history": by_tenant}
            readings.append(PromptInputs(question.template, inputs))
        if self.head is not None and vectors is not None:
            features = self.head.features(questions, vectors)
            log_tokens, log_spread = self.head.predict(features).T
            spreads = spread_of(log_spread)
            for i, question in enumerate(questions):
                base = float(log_tokens[i])
                parts = [[1.0, base - _TYPICAL], request_features(question), features.cues[i]]
                readings[i].inputs["distilbert"] = ExpertInputs(
                    base,
                    float(spreads[i]),
                    np.concatenate([*parts, features.points[i, :_COMPONENTS]]),
                    (
                        (question.template, _TEMPLATE_VARIANCE),
                        (_tenant_key(question), _TENANT_VARIANCE),
                    ),
                )
        return readings

    def predict(self, reading: PromptInputs) -> tuple[LengthDistribution, str]:
        if self._only is None and (lengths := self._templates.predict(reading.template)):
            return lengths, "template"
        name = self._speaker(reading)
        # The head's errors were measured on other traffic, and are too narrow for this at first.
        doubt = _FIRST_DOUBT / (1 + self.answers / 20) if name == "distilbert" else 0.0
        return self._experts[name].predict(reading.inputs[name], doubt), name

    def _speaker(self, reading: PromptInputs) -> str:
        return self.best_expert if self.best_expert in reading.inputs else "prompt-length"

    def baseline(self, reading: PromptInputs) -> LengthDistribution:
        return self._experts["prompt-length"].predict(reading.inputs["prompt-length"])

    def learn(self, reading: PromptInputs, tokens: int, censored: bool) -> None:
        self.answers += 1
        speaker = self._speaker(reading)
        if self._only is None and len(reading.inputs) == len(self._experts):
            known = self._templates.predict(reading.template) is not None
            center, _ = self._experts[speaker].center(reading.inputs[speaker])
            self._templates.learn(reading.template, tokens, censored, center)
            if known:
                return  # it would only pull the experts away from all the other prompts
        errors = {
            name: self._experts[name].learn(inputs, tokens, censored)
            for name, inputs in reading.inputs.items()
        }
        # The experts are compared only on answers that show the error of them all.
        if len(errors) == len(self._experts) and None not in errors.values():
            for name, error in errors.items():
                self._losses[name] += _LOSS_MEMORY * (
                    min(3.0, abs(error or 0)) - self._losses[name]
                )

    def state(self) -> Arrays:
        state = {"answers": np.array(self.answers), "templates": self._templates.state()}
        for name, expert in self._experts.items():
            state[f"{name}.loss"] = np.array(self._losses[name])
            state |= {f"{name}.{key}": value for key, value in expert.state().items()}
        state["head"] = np.array(self.head.identity if self.head else 0)
        return state

    def restore(self, state: Arrays) -> None:
        self.answers = int(state["answers"])
        self._templates.restore(state["templates"])
        for name, expert in self._experts.items():
            self._losses[name] = float(state[f"{name}.loss"])
            expert.restore({k.split(".")[1]: v for k, v in state.items() if k.startswith(name)})


def _tenant_key(question: PromptSummary) -> int:
    return (1 << 32) + zlib.crc32(question.tenant.encode())
