"""The service's side of the predictor. No call here waits for it."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable

from scheduler.helper_process import HelperProcess
from scheduler.predictors.messages import (
    Answered,
    Health,
    Notice,
    Predict,
    PredictorReply,
    PredictorSetup,
)
from scheduler.predictors.prompt_features import PromptSummary

_SLOW_S = 5.0
_STUCK_S = 120.0
_MAX_UNANSWERED = 2000


class PredictorProcessClient:
    """Restarts the process when it dies. Until a prediction comes, a request keeps the prior."""

    def __init__(self, setup: PredictorSetup, on_reply: Callable[[PredictorReply], None]) -> None:
        self.start_attempted = threading.Event()  # it has come up, or failed to, at least once
        self._setup = setup
        self._on_reply = on_reply
        self._unanswered = 0
        self._heard_s = 0.0
        self._health: Health | None = None
        self._slow = False
        self._lock = threading.Lock()
        self._closing = threading.Event()
        self._sidecar = self._spawn()
        self._thread = threading.Thread(target=self._listen, name="predictor", daemon=True)
        self._thread.start()

    @property
    def pid(self) -> int:
        return self._sidecar.pid

    def request_prediction(self, id: int, question: PromptSummary, model: str = "") -> bool:
        with self._lock:
            if self._unanswered >= _MAX_UNANSWERED:
                return False
            if not self._unanswered:
                self._heard_s = time.monotonic()
            self._unanswered += 1
            self._sidecar.send(Predict(id, question, model))
        return True

    def report_answer(self, id: int, tokens: int, censored: bool) -> None:
        self._sidecar.send(Answered(id, tokens, censored))

    def close(self) -> None:
        with self._lock:
            self._closing.set()
        self._sidecar.close(wait_s=5.0 if self._health and not self._slow else 0.0)
        self._thread.join(2)

    def _spawn(self) -> HelperProcess:
        sidecar = HelperProcess("scheduler.predictors.process")
        sidecar.send(self._setup)
        return sidecar

    def _listen(self) -> None:
        pause_s = 1.0
        while True:
            while (replies := self._sidecar.receive(16, timeout_s=1.0)) is not None:
                for reply in replies:
                    self._hear(reply)
                self._watch()
            if self._closing.is_set():
                return
            pause_s = 1.0 if self._health else min(300.0, 2 * pause_s)
            self._health = None
            self._slow = False
            self._on_reply(Notice(f"The predictor's process ended: {self._sidecar.close(0.5)}"))
            self._on_reply(Health(False, "down, so the prior stands in; restarting"))
            self.start_attempted.set()
            self._closing.wait(pause_s)
            with self._lock:
                if self._closing.is_set():
                    return
                self._sidecar = self._spawn()
                self._unanswered = 0

    def _hear(self, reply: PredictorReply) -> None:
        with self._lock:
            self._heard_s = time.monotonic()
            self._unanswered -= len(reply) if isinstance(reply, list) else 0
        self._on_reply(reply)
        if isinstance(reply, Health):
            self._health = reply
            self.start_attempted.set()

    def _watch(self) -> None:
        if self._health is None:
            return
        silent_s = time.monotonic() - self._heard_s if self._unanswered else 0.0
        if self._slow != (silent_s > _SLOW_S):
            self._slow = not self._slow
            slow = Health(False, "slow, so the prior stands in")
            self._on_reply(slow if self._slow else self._health)
        if silent_s > _STUCK_S:
            self._sidecar.close(0.0)
