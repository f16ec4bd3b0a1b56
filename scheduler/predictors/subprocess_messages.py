"""The messages that pass between the server and the length predictor's subprocess."""

from __future__ import annotations

from pathlib import Path
from typing import NamedTuple

from scheduler.predictors.prompt_features import PromptSummary

# From the server to the predictor.


class PredictorSetup(NamedTuple):
    """The first message to a new predictor process, which tells it what to load."""

    predictor: str  # The value of `--predictor`: "distilbert", "prompt-length" or a head's path.
    model: str  # The name of the default model.
    state_dir: Path | None  # With None, nothing that the predictor learns is saved.


class Predict(NamedTuple):
    """Asks the predictor for the length of one request's answer."""

    id: int
    prompt: PromptSummary
    model: str = ""  # An empty name means the default model.


class AnswerLength(NamedTuple):
    """Tells the predictor the true length of an answer, so that it can learn from its error."""

    id: int
    tokens: int  # With zero, the predictor only forgets the request.
    censored: bool  # The answer was cut off, and would have been at least this long.


# From the predictor to the server.


class Prediction(NamedTuple):
    """The predicted distribution of one answer's length."""

    id: int
    survival: tuple[float, ...]  # As in `LengthDistribution.survival`.
    predictor_name: str  # The name of the learner that made the prediction, or "template".


class Health(NamedTuple):
    """Says whether the length predictor works, and names the method in use or the problem."""

    ok: bool
    text: str


class Notice(NamedTuple):
    """A warning from the predictor for the server's log."""

    text: str


PredictorReply = list[Prediction] | Health | Notice
