"""Predicts an answer's length with whichever of three online learners has lately been best.

One learner corrects the DistilBERT regression head, one goes by the prompt's length, and one by the
tenant's past answers. All three learn from every answer. For a prompt that recurs with answers of
much the same length, its own history overrides them.
"""

from __future__ import annotations

import math
import zlib
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from scheduler.core.length_distribution import LengthDistribution
from scheduler.predictors.error_distribution import PRIOR_ERRORS, spread_from_log
from scheduler.predictors.npz_files import Arrays
from scheduler.predictors.online.kalman_learner import KalmanLearner, LearnerInputs
from scheduler.predictors.online.recurring_prompt_lengths import RecurringPrompts
from scheduler.predictors.prompt_features import PromptSummary, request_features
from scheduler.predictors.regression_head import Float32s, RegressionHead

_TYPICAL_LOG_TOKENS = math.log(250)
# The DistilBERT learner learns a weight for this many of the head's principal components.
_COMPONENTS = 128
_REQUEST_FEATURES = len(request_features(PromptSummary("", 0)))
# A learner's loss is a moving mean of its errors, in which each new error has this weight.
_LOSS_RATE = 0.02
# An error in log length counts in the loss as at most this much.
_MAX_LOSS = 3.0
# Another learner replaces the preferred one only if its loss is below this share of that one's.
_SWITCH_RATIO = 0.93
# The head's errors were measured on other traffic, so its first predictions get this much more
# spread.
_INITIAL_EXTRA_SPREAD = 0.35
# These are the prior variances of a tenant's offset and of a template's offset, in log length.
_TENANT_VARIANCE = 0.1
_TEMPLATE_VARIANCE = 0.15


class PromptInputs(NamedTuple):
    """A prompt reduced to the numbers that each way of predicting needs, with none of its text."""

    template: int  # The hash of the prompt's opening.
    by_learner: dict[str, LearnerInputs]


class OnlinePredictor:
    """Predicts the lengths of one model's answers, and learns from each answer that ends.

    It uses the best of three learners, which go by DistilBERT's embedding, by the prompt's length,
    and by the tenant's past answers. Without a regression `head`, it has only the last two. `only`
    names a learner that is to make every prediction.
    """

    def __init__(self, head: RegressionHead | None, only: str | None = None) -> None:
        self.head = head
        self.answers = 0  # The number of answers that it has learned from.
        self._learners: dict[str, KalmanLearner] = {}  # The preferred learner is first.
        if head is not None:
            prior_variances = [
                np.array([0.5, 0.05]),  # The intercept, and the slope on the head's own prediction.
                np.full(_REQUEST_FEATURES, 0.1),
                np.full(len(head.cue_weights), 0.015),
                np.full(_COMPONENTS, 0.2),
            ]
            self._learners["distilbert"] = KalmanLearner(np.hstack(prior_variances), head.errors)
        self._learners["prompt-length"] = KalmanLearner(np.array([1.0, 0.05]), PRIOR_ERRORS)
        self._learners["tenant-history"] = KalmanLearner(np.array([1.0]), PRIOR_ERRORS)
        self._losses = dict.fromkeys(self._learners, 1.0)
        self._recurring = RecurringPrompts()
        self._only = only

    @property
    def best_learner(self) -> str:
        """The name of the learner that should predict answer lengths now.

        The default is the DistilBERT learner or, if there is no regression head, the one that goes
        by prompt length. Another is chosen if its recent loss is clearly lower, or if `only` named
        it.
        """
        if self._only:
            return self._only
        preferred = next(iter(self._losses))
        best = min(self._losses, key=self._losses.__getitem__)
        return best if self._losses[best] < _SWITCH_RATIO * self._losses[preferred] else preferred

    def featurize(
        self, prompts: Sequence[PromptSummary], embeddings: Float32s | None
    ) -> list[PromptInputs]:
        """Turns prompts into the numeric inputs of `predict` and `learn`.

        Without `embeddings`, these prompts are predicted only from their length and their tenant.
        """
        featurized = [_inputs_without_head(prompt) for prompt in prompts]
        if self.head is not None and embeddings is not None:
            from_head = _distilbert_inputs(self.head, prompts, embeddings)
            for inputs, learner_inputs in zip(featurized, from_head, strict=True):
                inputs.by_learner["distilbert"] = learner_inputs
        return featurized

    def predict(self, inputs: PromptInputs) -> tuple[LengthDistribution, str]:
        """Returns the distribution of an answer's length, and the name of what predicted it."""
        if self._only is None:
            distribution = self._recurring.predict(inputs.template)
            if distribution is not None:
                return distribution, "template"
        name = self._learner_for(inputs)
        extra_spread = 0.0
        if name == "distilbert":
            extra_spread = _INITIAL_EXTRA_SPREAD / (1 + self.answers / 20)
        return self._learners[name].predict(inputs.by_learner[name], extra_spread), name

    def baseline(self, inputs: PromptInputs) -> LengthDistribution:
        """Predicts an answer's length from the prompt's length alone, as a baseline to beat."""
        return self._learners["prompt-length"].predict(inputs.by_learner["prompt-length"])

    def learn(self, inputs: PromptInputs, tokens: int, censored: bool) -> None:
        """Learns from an answer's true length, which is only a lower bound if it is `censored`."""
        self.answers += 1
        has_every_learner = len(inputs.by_learner) == len(self._learners)
        if self._only is None and has_every_learner:
            was_recurring = self._recurring.predict(inputs.template) is not None
            name = self._learner_for(inputs)
            learner_log_tokens = self._learners[name].log_length(inputs.by_learner[name])
            self._recurring.learn(inputs.template, tokens, censored, learner_log_tokens)
            if was_recurring:
                return  # This answer would only pull the learners away from all the other prompts.
        errors = {
            name: self._learners[name].learn(learner_inputs, tokens, censored)
            for name, learner_inputs in inputs.by_learner.items()
        }
        known_errors = {name: error for name, error in errors.items() if error is not None}
        # The learners are compared only on answers that show the error of them all.
        if len(known_errors) == len(self._learners):
            for name, error in known_errors.items():
                self._losses[name] += _LOSS_RATE * (min(_MAX_LOSS, abs(error)) - self._losses[name])

    def _learner_for(self, inputs: PromptInputs) -> str:
        return self.best_learner if self.best_learner in inputs.by_learner else "prompt-length"

    def to_arrays(self) -> Arrays:
        """Returns all that has been learned from answers, as named arrays to save in a file."""
        arrays = {"answers": np.array(self.answers), "templates": self._recurring.to_array()}
        for name, learner in self._learners.items():
            arrays[f"{name}.loss"] = np.array(self._losses[name])
            arrays |= {f"{name}.{key}": array for key, array in learner.to_arrays().items()}
        arrays["head"] = np.array(self.head.identity if self.head else 0)
        return arrays

    def restore(self, arrays: Arrays) -> None:
        """Takes over the learned state that `to_arrays` returned."""
        self.answers = int(arrays["answers"])
        self._recurring.restore(arrays["templates"])
        for name, learner in self._learners.items():
            prefix = f"{name}."
            self._losses[name] = float(arrays[f"{prefix}loss"])
            own_keys = [key for key in arrays if key.startswith(prefix)]
            learner.restore({key.removeprefix(prefix): arrays[key] for key in own_keys})


def _inputs_without_head(prompt: PromptSummary) -> PromptInputs:
    log_prompt_size = math.log(max(1, prompt.prompt_tokens or prompt.chars / 4) / 50)
    by_length = LearnerInputs(
        base=_TYPICAL_LOG_TOKENS + 0.2 * log_prompt_size,
        spread=1.0,
        features=np.array([1.0, log_prompt_size]),
        groups=(),
    )
    by_tenant = LearnerInputs(
        base=_TYPICAL_LOG_TOKENS,
        spread=1.0,
        features=np.array([1.0]),
        groups=((_tenant_group(prompt), 1.0),),
    )
    return PromptInputs(prompt.template, {"prompt-length": by_length, "tenant-history": by_tenant})


def _distilbert_inputs(
    head: RegressionHead, prompts: Sequence[PromptSummary], embeddings: Float32s
) -> list[LearnerInputs]:
    head_inputs = head.inputs(prompts, embeddings)
    log_lengths, log_spreads = head.predict(head_inputs).T
    spreads = spread_from_log(log_spreads)
    inputs = []
    for i, prompt in enumerate(prompts):
        base = float(log_lengths[i])
        features = [
            [1.0, base - _TYPICAL_LOG_TOKENS],
            request_features(prompt),
            head_inputs.text_features[i],
            head_inputs.points[i, :_COMPONENTS],
        ]
        groups = ((prompt.template, _TEMPLATE_VARIANCE), (_tenant_group(prompt), _TENANT_VARIANCE))
        inputs.append(LearnerInputs(base, float(spreads[i]), np.hstack(features), groups))
    return inputs


def _tenant_group(prompt: PromptSummary) -> int:
    """Returns the integer key under which a Kalman filter learns one tenant's answer lengths.

    Such filters are also keyed by 32-bit hashes of how prompts begin. This key is at least 2**32,
    so the two kinds cannot collide.
    """
    return (1 << 32) + zlib.crc32(prompt.tenant.encode())
