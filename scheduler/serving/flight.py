"""A task between its acceptance and its end: its text so far, and what its listener hears."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from scheduler.backends.engine import Codec
from scheduler.core import events as ev
from scheduler.core.plan import Logprob
from scheduler.core.request import Request
from scheduler.serving.answer import Answer
from scheduler.serving.messages import Output
from scheduler.task import Task


@dataclass(frozen=True, slots=True)
class Result:
    outcome: ev.Outcome
    reason: str
    prompt_tokens: int
    output_tokens: int = 0
    cached_tokens: int = 0
    wait_s: float = 0.0
    service_s: float = 0.0
    retry_after_s: float = 0.0


@dataclass(frozen=True, slots=True)
class Update:
    """The first is empty and says that the task was accepted. The last has the result."""

    text: str = ""
    logprobs: Sequence[Logprob] = ()
    result: Result | None = None


Listener = Callable[[int, Update], None]  # by the task's place among those submitted with it


class Flight:
    def __init__(self, task: Task, arrival: ev.Arrived, request: Request, codec: Codec) -> None:
        self.task, self.request = task, request
        self.tokens: list[int] = []
        self.cached_tokens = 0
        self.looping = False
        self._came_s = arrival.t - arrival.before_s
        self._answer = Answer(task, codec)
        self._unsent = self._unshown = ""
        self._logprobs: list[Logprob] = []

    def add(self, output: Output) -> Update | None:
        """What a stream should hear now."""
        self.tokens += output.tokens
        self._logprobs += output.logprobs
        self._grow(self._answer.add(output.tokens))
        return self._update(None) if self.task.streams and self._unsent else None

    def advance(self) -> ev.Advance:
        shown, self._unshown = self._answer.plain(self._unshown), ""
        private = self.task.caller.origin == "api"
        generated = len(self.tokens)
        # Tokens come more often than tallies do.
        computed = self.request.computed + max(0, generated - self.request.generated)
        return ev.Advance(self.request.id, computed, generated, shown, private)

    def end(self, ended: ev.Ended) -> Update:
        self._grow(self._answer.finish())
        request = self.request
        return self._update(
            Result(
                ended.outcome,
                ended.reason,
                request.prompt_tokens,
                ended.output_tokens,
                self.cached_tokens,
                wait_s=max(0.0, ended.t - self._came_s - request.service_s),
                service_s=request.service_s,
                retry_after_s=ended.retry_after_s,
            )
        )

    def _grow(self, text: str) -> None:
        self._unshown += text
        self._unsent += text

    def _update(self, result: Result | None) -> Update:
        text = self._unsent if self.task.marked else self._answer.plain(self._unsent)
        update = Update(text, self._logprobs, result)
        self._unsent, self._logprobs = "", []
        return update
