"""The predictor's own process, where torch can take neither the worker's GIL nor its life."""

from __future__ import annotations

import time
from dataclasses import dataclass
from pathlib import Path

from scheduler.errors import InferQueueError
from scheduler.file_utils import describe_os_error
from scheduler.helper_process import Channel, parent_channel
from scheduler.predictors.distilbert import DistilBertEncoder
from scheduler.predictors.messages import (
    Answered,
    Health,
    Notice,
    Predict,
    Prediction,
    PredictorReply,
    PredictorSetup,
)
from scheduler.predictors.online.ensemble import OnlinePredictor, PromptInputs
from scheduler.predictors.online.saved_state import (
    load_predictor,
    save_predictor,
    set_aside,
    state_path,
)
from scheduler.predictors.regression_head import SHIPPED_HEAD, RegressionHead

_BATCH = 48
_SAVE_EVERY_S = 10.0


@dataclass
class _Pupil:
    """What is learned of one model."""

    learner: OnlinePredictor
    path: Path | None
    saved_answers: int


class _Predictor:
    def __init__(self, setup: PredictorSetup, channel: Channel) -> None:
        self._channel = channel
        self._readings: dict[int, tuple[OnlinePredictor, PromptInputs]] = {}
        self._encoder: DistilBertEncoder | None = None
        self._trouble = ""
        head = None
        if setup.predictor != "prompt-length":
            try:
                head = RegressionHead.load(
                    SHIPPED_HEAD if setup.predictor == "distilbert" else Path(setup.predictor)
                )
                self._encoder = DistilBertEncoder(1)
                self._encoder.embed(["The first call is slow."])
            except InferQueueError as error:
                self._trouble = str(error)
        self._setup = setup
        self._head = head
        self._pupils = dict[str, _Pupil]()
        self._first = self._learner(setup.model)
        self._saved_s = time.monotonic()
        self._told = ""
        self._tell_health()

    def _learner(self, model: str) -> OnlinePredictor:
        if (model := model or self._setup.model) not in self._pupils:
            folder = self._setup.state_dir
            learner, path = self._load(state_path(folder, model, self._head) if folder else None)
            self._pupils[model] = _Pupil(learner, path, learner.answers)
        return self._pupils[model].learner

    def _load(self, path: Path | None) -> tuple[OnlinePredictor, Path | None]:
        if path is not None:
            try:
                try:
                    return load_predictor(self._head, path), path
                except ValueError as error:
                    kept = set_aside(path)
                    self._send(Notice(f"Learning anew: {error}. The old state is kept at {kept}."))
            except (InferQueueError, OSError) as error:
                self._send(Notice(f"{error} What is learned in this run will not be saved."))
                path = None
        return OnlinePredictor(self._head), path

    def _send(self, reply: PredictorReply) -> None:
        self._channel.send(reply)

    def _tell_health(self) -> None:
        text = self._first.best_expert
        if self._trouble:
            text = f"prompt-length. {self._trouble}"
        elif self._encoder and text != "distilbert":
            text += ", which lately beats distilbert"
        if text != self._told:
            self._told = text
            self._send(Health(not self._trouble, text))

    def serve(self) -> None:
        while (messages := self._channel.receive(_BATCH, _SAVE_EVERY_S)) is not None:
            asks = [message for message in messages if isinstance(message, Predict)]
            for model in dict.fromkeys(ask.model for ask in asks):
                self._predict([ask for ask in asks if ask.model == model], self._learner(model))
            for message in messages:
                if isinstance(message, Answered):
                    asked = self._readings.pop(message.id, None)
                    if asked is not None and message.tokens:
                        asked[0].learn(asked[1], message.tokens, message.censored)
            self._tell_health()
            if time.monotonic() - self._saved_s >= _SAVE_EVERY_S:
                self._save()
        self._save()

    def _predict(self, asks: list[Predict], learner: OnlinePredictor) -> None:
        questions = [ask.prompt for ask in asks]
        vectors = self._encoder.embed([q.text for q in questions]) if self._encoder else None
        guesses = []
        for ask, reading in zip(asks, learner.featurize(questions, vectors), strict=True):
            self._readings[ask.id] = learner, reading
            lengths, by = learner.predict(reading)
            guesses.append(Prediction(ask.id, lengths.survival, by))
        self._send(guesses)

    def _save(self) -> None:
        for pupil in self._pupils.values():
            if pupil.path is not None and pupil.learner.answers != pupil.saved_answers:
                try:
                    save_predictor(pupil.learner, pupil.path)
                except OSError as error:
                    self._send(Notice(f"Cannot save {pupil.path}: {describe_os_error(error)}."))
            pupil.saved_answers = pupil.learner.answers
        self._saved_s = time.monotonic()


if __name__ == "__main__":
    with parent_channel() as parent:
        if first := parent.receive(1):
            _Predictor(first[0], parent).serve()
