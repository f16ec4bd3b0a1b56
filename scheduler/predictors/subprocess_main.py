"""The main loop of the length predictor's process.

The predictor has a process of its own so that torch holds neither the server's GIL nor its OpenMP
threads, and so that a crash in torch loses nothing but predictions.
"""

from __future__ import annotations

import threading
import time
from dataclasses import dataclass
from pathlib import Path

from scheduler import deferred_install
from scheduler.errors import InferQueueError
from scheduler.file_utils import describe_os_error
from scheduler.helper_process import Channel, parent_channel
from scheduler.predictors.distilbert_embeddings import DistilBertEncoder
from scheduler.predictors.online.ensemble import OnlinePredictor, PromptInputs
from scheduler.predictors.online.saved_state import (
    load_predictor,
    rename_damaged,
    save_predictor,
    state_path,
)
from scheduler.predictors.regression_head import SHIPPED_HEAD, RegressionHead
from scheduler.predictors.subprocess_messages import (
    AnswerLength,
    Health,
    Notice,
    Predict,
    Prediction,
    PredictorSetup,
)

# Messages are taken in batches of at most this many, whose prompts are embedded together.
_MAX_BATCH = 48
_SAVE_EVERY_S = 10.0


@dataclass
class _ModelPredictor:
    """The predictor for one served model, and the file that it is saved in."""

    predictor: OnlinePredictor
    path: Path | None
    saved_answers: int  # The number of answers that it had learned from when it was last saved.


class _PredictorServer:
    """Answers the server's requests for predicted lengths, learning separately for each model."""

    def __init__(self, setup: PredictorSetup, channel: Channel) -> None:
        self._setup = setup
        self._channel = channel
        self._head: RegressionHead | None = None
        self._encoder: DistilBertEncoder | None = None
        self._load_error = ""
        self._is_installing = False
        if setup.predictor != "prompt-length":
            self._load_head_and_encoder()
        self._models: dict[str, _ModelPredictor] = {}
        # A request's inputs are kept from its prediction until its answer's length is known.
        self._in_flight: dict[int, tuple[OnlinePredictor, PromptInputs]] = {}
        self._default_predictor = self._predictor_for(setup.model)
        self._saved_at_s = time.monotonic()
        self._reported_health = ""
        self._report_health()

    def run(self) -> None:
        """Predicts lengths and learns from answers until the server disconnects, and then saves."""
        while (messages := self._channel.receive(_MAX_BATCH, _SAVE_EVERY_S)) is not None:
            requests = [message for message in messages if isinstance(message, Predict)]
            for model in dict.fromkeys(request.model for request in requests):
                self._predict(model, [request for request in requests if request.model == model])
            for message in messages:
                if isinstance(message, AnswerLength):
                    self._learn(message)
            self._report_health()
            if time.monotonic() - self._saved_at_s >= _SAVE_EVERY_S:
                self._save()
        self._save()

    def _predict(self, model: str, requests: list[Predict]) -> None:
        predictor = self._predictor_for(model)
        prompts = [request.prompt for request in requests]
        embeddings = None
        if self._encoder:
            embeddings = self._encoder.embed([prompt.text for prompt in prompts])
        predictions = []
        for request, inputs in zip(requests, predictor.featurize(prompts, embeddings), strict=True):
            self._in_flight[request.id] = (predictor, inputs)
            distribution, name = predictor.predict(inputs)
            predictions.append(Prediction(request.id, distribution.survival, name))
        self._channel.send(predictions)

    def _learn(self, answer: AnswerLength) -> None:
        if answer.id not in self._in_flight:
            return
        predictor, inputs = self._in_flight.pop(answer.id)
        if answer.tokens:
            predictor.learn(inputs, answer.tokens, answer.censored)

    def _report_health(self) -> None:
        """Tells the server which prediction method is in use, or what failed, if that is new."""
        text = self._default_predictor.best_learner
        if self._load_error:
            text = f"prompt-length. {self._load_error}"
        elif self._is_installing:
            text = "prompt-length, while torch is installed for distilbert"
        elif self._encoder and text != "distilbert":
            text += ", which lately beats distilbert"
        if text != self._reported_health:
            self._reported_health = text
            self._channel.send(Health(ok=not self._load_error, text=text))

    def _load_head_and_encoder(self) -> None:
        """Loads DistilBERT, and the regression head that predicts answer lengths from its output.

        A failure is recorded instead of raised, and lengths are then predicted without DistilBERT.
        So they are while torch is being installed, after a first `make run`.
        """
        name = self._setup.predictor
        try:
            self._head = RegressionHead.load(SHIPPED_HEAD if name == "distilbert" else Path(name))
            self._is_installing = deferred_install.is_deferred("predictor")
            if self._is_installing:
                threading.Thread(target=self._install_and_load_encoder, daemon=True).start()
            else:
                self._load_encoder()
        except InferQueueError as error:
            self._load_error = str(error)

    def _install_and_load_encoder(self) -> None:
        try:
            deferred_install.install_quietly("predictor")
            self._load_encoder()
        except (InferQueueError, OSError) as error:
            self._load_error = str(error)
        self._is_installing = False

    def _load_encoder(self) -> None:
        encoder = DistilBertEncoder(threads=1)
        encoder.embed(["The first call is slow."])
        self._encoder = encoder

    def _predictor_for(self, model: str) -> OnlinePredictor:
        model = model or self._setup.model
        if model not in self._models:
            predictor, path = self._restore(model)
            self._models[model] = _ModelPredictor(predictor, path, predictor.answers)
        return self._models[model].predictor

    def _restore(self, model: str) -> tuple[OnlinePredictor, Path | None]:
        """Loads the length predictor saved for a served model, or creates a new one.

        Returns it with the path to save it to. The path is None if there is no state directory, or
        if the saved file cannot be used or replaced.
        """
        if not self._setup.state_dir:
            return OnlinePredictor(self._head), None
        path = state_path(self._setup.state_dir, model, self._head)
        try:
            return self._load_or_start_anew(path), path
        except (InferQueueError, OSError) as error:
            self._warn(f"{error} What is learned in this run will not be saved.")
            return OnlinePredictor(self._head), None

    def _load_or_start_anew(self, path: Path) -> OnlinePredictor:
        try:
            return load_predictor(self._head, path)
        except ValueError as error:
            kept_at = rename_damaged(path)
            self._warn(f"Learning anew: {error}. The old state is kept at {kept_at}.")
            return OnlinePredictor(self._head)

    def _save(self) -> None:
        for model in self._models.values():
            if model.path is not None and model.predictor.answers != model.saved_answers:
                try:
                    save_predictor(model.predictor, model.path)
                except OSError as error:
                    self._warn(f"Cannot save {model.path}: {describe_os_error(error)}.")
            model.saved_answers = model.predictor.answers
        self._saved_at_s = time.monotonic()

    def _warn(self, text: str) -> None:
        self._channel.send(Notice(text))


if __name__ == "__main__":
    with parent_channel() as parent:
        first_messages = parent.receive(1)
        if first_messages:
            _PredictorServer(first_messages[0], parent).run()
