"""The predictor's own process, where torch can take neither the worker's GIL nor its life."""

from __future__ import annotations

import time
from pathlib import Path

from scheduler.errors import InferQueueError
from scheduler.files import explain
from scheduler.predictors.encoder import Encoder
from scheduler.predictors.head import SHIPPED, Head
from scheduler.predictors.learner import Learner, Reading
from scheduler.predictors.messages import Answered, Ask, Brief, Finding, Guess, Health, Notice
from scheduler.predictors.state import load_learner, save_learner, set_aside, state_path
from scheduler.sidecar import Channel, parent_channel

_BATCH = 48
_SAVE_EVERY_S = 10.0


class _Predictor:
    def __init__(self, setup: Brief, channel: Channel) -> None:
        self._channel = channel
        self._readings: dict[int, Reading] = {}
        self._encoder: Encoder | None = None
        self._trouble = ""
        head = None
        if setup.predictor != "prompt-length":
            try:
                head = Head.load(
                    SHIPPED if setup.predictor == "distilbert" else Path(setup.predictor)
                )
                self._encoder = Encoder(1, setup.spare_gpu_bytes)
                self._encoder.embed(["The first call is slow."])
            except InferQueueError as error:
                self._trouble = str(error)
        self._path = state_path(setup.state_dir, setup.model, head) if setup.state_dir else None
        self._learner = self._load(head)
        self._saved = (self._learner.answers, time.monotonic())
        self._told = ""
        self._tell_health()

    def _load(self, head: Head | None) -> Learner:
        if self._path is not None:
            try:
                try:
                    return load_learner(head, self._path)
                except ValueError as error:
                    kept = set_aside(self._path)
                    self._send(Notice(f"Learning anew: {error}. The old state is kept at {kept}."))
            except (InferQueueError, OSError) as error:
                self._send(Notice(f"{error} What is learned in this run will not be saved."))
                self._path = None
        return Learner(head)

    def _send(self, reply: Finding) -> None:
        self._channel.send(reply)

    def _tell_health(self) -> None:
        text = self._learner.leader
        if self._trouble:
            text = f"prompt-length. {self._trouble}"
        elif self._encoder and text != "distilbert":
            text += ", which lately beats distilbert"
        if text != self._told:
            self._told = text
            self._send(Health(not self._trouble, text))

    def serve(self) -> None:
        while (messages := self._channel.receive(_BATCH, _SAVE_EVERY_S)) is not None:
            if asks := [message for message in messages if isinstance(message, Ask)]:
                self._predict(asks)
            for message in messages:
                if isinstance(message, Answered):
                    reading = self._readings.pop(message.id, None)
                    if reading is not None and message.tokens:
                        self._learner.learn(reading, message.tokens, message.censored)
            self._tell_health()
            if time.monotonic() - self._saved[1] >= _SAVE_EVERY_S:
                self._save()
        self._save()

    def _predict(self, asks: list[Ask]) -> None:
        questions = [ask.question for ask in asks]
        vectors = self._encoder.embed([q.text for q in questions]) if self._encoder else None
        guesses = []
        for ask, reading in zip(asks, self._learner.read(questions, vectors), strict=True):
            self._readings[ask.id] = reading
            lengths, by = self._learner.predict(reading)
            guesses.append(Guess(ask.id, lengths.survival, by))
        self._send(guesses)

    def _save(self) -> None:
        if self._path is not None and self._learner.answers != self._saved[0]:
            try:
                save_learner(self._learner, self._path)
            except OSError as error:
                self._send(Notice(f"Cannot save {self._path}: {explain(error)}."))
        self._saved = (self._learner.answers, time.monotonic())


if __name__ == "__main__":
    with parent_channel() as parent:
        if first := parent.receive(1):
            _Predictor(first[0], parent).serve()
