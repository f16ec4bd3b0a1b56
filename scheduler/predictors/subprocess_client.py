"""Starts the length predictor's process, talks to it, and restarts it if it dies or hangs."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable

from scheduler.helper_process import HelperProcess
from scheduler.predictors.prompt_features import PromptSummary
from scheduler.predictors.subprocess_messages import (
    AnswerLength,
    Health,
    Notice,
    Predict,
    PredictorReply,
    PredictorSetup,
)

# A predictor that owes a reply and has been silent for this long is reported as slow.
_SLOW_S = 5.0
# After this much silence the process is killed, and so restarted.
_STUCK_S = 120.0
# Beyond this many outstanding predictions, new requests keep the prior distribution.
_MAX_UNANSWERED = 2000
# The wait before a restart doubles, up to this limit, while the process keeps failing to start.
_MAX_RESTART_DELAY_S = 300.0


class PredictorProcessClient:
    """The server's handle on the length predictor's subprocess. Sending never blocks.

    Replies are passed to `on_reply` on a thread that this class owns. A request is scheduled by a
    default length distribution until its prediction arrives, so a dead predictor costs only
    accuracy.
    """

    def __init__(self, setup: PredictorSetup, on_reply: Callable[[PredictorReply], None]) -> None:
        # This is set once the process has either come up or failed to, for the first time.
        self.start_attempted = threading.Event()
        self._setup = setup
        self._on_reply = on_reply
        self._unanswered = 0
        self._silent_since_s = 0.0
        self._health: Health | None = None  # None until the current process has come up.
        self._is_slow = False
        self._lock = threading.Lock()
        self._closing = threading.Event()
        self._process = self._spawn()
        self._thread = threading.Thread(target=self._supervise, name="predictor", daemon=True)
        self._thread.start()

    @property
    def pid(self) -> int:
        return self._process.pid

    def request_prediction(self, id: int, prompt: PromptSummary, model: str = "") -> bool:
        """Asks the predictor how long a request's answer will be, without waiting for the reply.

        Returns False, and sends nothing, if too many earlier requests are still unanswered.
        """
        with self._lock:
            if self._unanswered >= _MAX_UNANSWERED:
                return False
            if not self._unanswered:
                self._silent_since_s = time.monotonic()
            self._unanswered += 1
            self._process.send(Predict(id, prompt, model))
        return True

    def report_answer(self, id: int, tokens: int, censored: bool) -> None:
        """Tells the predictor how long an answer was. A `censored` answer was cut off."""
        self._process.send(AnswerLength(id, tokens, censored))

    def close(self) -> None:
        """Stops the process, giving a responsive one a few seconds to save what it has learned."""
        with self._lock:
            self._closing.set()
        self._process.close(wait_s=5.0 if self._health and not self._is_slow else 0.0)
        self._thread.join(2)

    def _spawn(self) -> HelperProcess:
        process = HelperProcess("scheduler.predictors.subprocess_main")
        process.send(self._setup)
        return process

    def _supervise(self) -> None:
        """Passes on the process's replies, and starts another whenever the current one ends."""
        delay_s = 1.0
        while True:
            while (replies := self._process.receive(16, timeout_s=1.0)) is not None:
                for reply in replies:
                    self._handle_reply(reply)
                self._check_responsiveness()
            if self._closing.is_set():
                return
            delay_s = 1.0 if self._health else min(_MAX_RESTART_DELAY_S, 2 * delay_s)
            self._report_exit()
            self._closing.wait(delay_s)
            with self._lock:
                if self._closing.is_set():
                    return
                self._process = self._spawn()
                self._unanswered = 0

    def _handle_reply(self, reply: PredictorReply) -> None:
        with self._lock:
            self._silent_since_s = time.monotonic()
            if isinstance(reply, list):
                self._unanswered -= len(reply)
        self._on_reply(reply)
        if isinstance(reply, Health):
            self._health = reply
            self.start_attempted.set()

    def _check_responsiveness(self) -> None:
        if self._health is None:
            return
        silent_s = time.monotonic() - self._silent_since_s if self._unanswered else 0.0
        is_slow = silent_s > _SLOW_S
        if is_slow != self._is_slow:
            self._is_slow = is_slow
            self._on_reply(
                Health(False, "slow, so the prior stands in") if is_slow else self._health
            )
        if silent_s > _STUCK_S:
            self._process.close(0.0)

    def _report_exit(self) -> None:
        self._health = None
        self._is_slow = False
        self._on_reply(Notice(f"The predictor's process ended: {self._process.close(0.5)}"))
        self._on_reply(Health(False, "down, so the prior stands in; restarting"))
        self.start_attempted.set()
