"""What the service and the predictor's process say to each other."""

from __future__ import annotations

from pathlib import Path
from typing import NamedTuple

from scheduler.predictors.prompt_features import PromptSummary


class PredictorSetup(NamedTuple):
    predictor: str
    model: str
    state_dir: Path | None


class Predict(NamedTuple):
    id: int
    prompt: PromptSummary
    model: str = ""  # with none, the brief's


class Answered(NamedTuple):
    """With no tokens, there is nothing to learn."""

    id: int
    tokens: int
    censored: bool


class Prediction(NamedTuple):
    id: int
    survival: tuple[float, ...]
    by: str


class Health(NamedTuple):
    ok: bool
    text: str


class Notice(NamedTuple):
    text: str


PredictorReply = list[Prediction] | Health | Notice
