"""A task between its acceptance and its end: its text so far, and what its listener hears."""

from __future__ import annotations

import math
from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass

from msgspec.structs import replace

from scheduler.core import events as ev
from scheduler.core.request import Request
from scheduler.core.step_plan import KVPayload, Logprob
from scheduler.serving.registry.catalog import ServedModel
from scheduler.serving.replica_messages import NewTokens
from scheduler.serving.requests.detokenizer import Detokenizer
from scheduler.task import Task

_NO_DRAFTS = ev.DraftStats()
_MOST_UNSENT_TOKENS = 128


@dataclass(frozen=True, slots=True)
class RequestResult:
    outcome: ev.Outcome
    reason: str
    prompt_tokens: int
    output_tokens: int = 0
    cached_tokens: int = 0
    wait_s: float = 0.0
    service_s: float = 0.0
    retry_after_s: float = 0.0
    stop_string: str = ""  # the stop string that ended it
    embeddings: Sequence[bytes] = ()  # of float32, one for each input
    drafts: ev.DraftStats = _NO_DRAFTS


@dataclass(frozen=True, slots=True)
class RequestUpdate:
    """The first is empty and says that the task was accepted. The last has the result."""

    texts: Sequence[str] = ()  # what each token set free, and last of all what was held back
    tokens: Sequence[int] = ()
    logprobs: Sequence[Logprob] = ()
    result: RequestResult | None = None
    # So far:
    cached_tokens: int = 0
    prompt_s: float = 0.0
    answer_s: float = 0.0

    @property
    def text(self) -> str:
        return "".join(self.texts)


Listener = Callable[[int, RequestUpdate], None]  # by the task's place among those submitted with it


class RequestState:
    def __init__(
        self, task: Task, arrival: ev.Arrived, request: Request, served_model: ServedModel
    ) -> None:
        self.task = task
        self.request = request
        self.listing = served_model
        self.tokens: list[int] = []
        self.cached_tokens = 0
        self.looping = False
        self.parcel: KVPayload | None = None  # while it moves
        self._came_s = arrival.t - arrival.before_s
        self._answer = Detokenizer(task, served_model.codec)
        self._unsent: list[str] = []
        self._unshown = ""
        self._drafted: list[tuple[int, int]] = []  # stretches of that
        self._vectors: list[bytes] = []
        self._sent = 0  # tokens
        self._served_s = 0.0
        self._runs_since_s = math.inf
        self._prompt_s: float | None = None
        self._logprobs: list[Logprob] = []

    def add(self, output: NewTokens) -> None:
        self.tokens += output.tokens
        self._logprobs += output.logprobs
        self._vectors += output.embeddings
        self._grow([self._answer.add((token,)) for token in output.tokens], {*output.drafted})

    def resumed(self, with_state: bool) -> Task:
        """For another replica. Inputs that it embeds are all read again."""
        parcel = self.parcel
        self.parcel = None
        self._vectors = []
        return replace(
            self.task, resumed_tokens=tuple(self.tokens), kv_payload=parcel if with_state else None
        )

    def news(self, now: float) -> RequestUpdate | None:
        """What its listener should hear now.

        The API hears of every answer as it grows, so that it can hold a key to its limits.
        """
        has_text = self.task.streams and any(self._unsent)
        overdue = len(self.tokens) - self._sent >= _MOST_UNSENT_TOKENS
        due = has_text or (overdue and self.task.caller.origin == "api")
        return self._update(now, None) if due else None

    def note(self, event: ev.Started | ev.Prefilled | ev.Paused) -> None:
        if isinstance(event, ev.Started):
            self.cached_tokens = self.cached_tokens or event.cached_tokens
            self._runs_since_s = event.t
        elif isinstance(event, ev.Paused):
            self._served_s = self._service_s(event.t)
            self._runs_since_s = math.inf
            if event.reason in ("lost", "replica") and not self.tokens:
                self.cached_tokens = 0
        elif self._prompt_s is None:
            self._prompt_s = self._service_s(event.t)

    def _service_s(self, now: float) -> float:
        return self._served_s + max(0.0, now - self._runs_since_s)

    def advance(self) -> tuple[ev.ProgressRow, ev.TextSpans]:
        shown = self._unshown
        drafted = tuple(self._drafted)
        self._unshown = ""
        self._drafted = []
        private = self.task.caller.origin == "api"
        generated = len(self.tokens)
        # Tokens come more often than tallies do.
        computed = self.request.computed + max(0, generated - self.request.generated)
        return ev.ProgressRow(self.request.id, computed, generated, shown, private), drafted

    def end(self, ended: ev.Ended) -> RequestUpdate:
        if held := self._answer.finish():
            self._grow([held])
        request = self.request
        reason = ended.reason
        if reason == "stop" and self._answer.ended_by_line_limit:
            reason = "length"
        elif (
            reason == "length" and self._answer.stop_string
        ):  # It was in text that was still held back.
            reason = "stop"
        return self._update(
            ended.t,
            RequestResult(
                ended.outcome,
                reason,
                request.prompt_tokens,
                ended.output_tokens,
                self.cached_tokens,
                wait_s=max(0.0, ended.t - self._came_s - request.service_s),
                service_s=request.service_s,
                retry_after_s=ended.retry_after_s,
                stop_string=self._answer.stop_string,
                embeddings=self._vectors,
                drafts=ended.drafts or _NO_DRAFTS,
            ),
        )

    def _grow(self, texts: list[str], drafted: Container[int] = ()) -> None:
        for place, text in enumerate(texts):
            plain = self._answer.plain(text)
            start = len(self._unshown)
            self._unshown += plain
            self._unsent.append(text if self.task.is_chat else plain)
            if place in drafted and plain:
                if self._drafted and self._drafted[-1][1] == start:
                    start = self._drafted.pop()[0]
                self._drafted.append((start, len(self._unshown)))

    def _update(self, now: float, result: RequestResult | None) -> RequestUpdate:
        service_s = self._service_s(now)
        prompt_s = service_s if self._prompt_s is None else self._prompt_s
        so_far = (self.cached_tokens, prompt_s, max(0.0, service_s - prompt_s))
        update = RequestUpdate(
            self._unsent, self.tokens[self._sent :], self._logprobs, result, *so_far
        )
        self._unsent = []
        self._logprobs = []
        self._sent = len(self.tokens)
        return update
