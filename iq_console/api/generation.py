"""The answers to one HTTP request, carried from the service to the event loop."""

from __future__ import annotations

import asyncio
import itertools
import time
from collections import deque
from collections.abc import AsyncIterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from iq_console.api.access.rate_limits import Reservation
from iq_console.api.access.resource_quotas import QuotaClaim
from iq_console.api.errors import ApiError, error_from_result
from iq_console.api.http.chunked_json import raw_json
from iq_console.api.http.event_loop_mailbox import running_mailbox
from iq_console.api.output.answer_parser import AnswerParser, ParseOptions
from scheduler.backends.interface import Compiled
from scheduler.core.step_plan import Logprob
from scheduler.models.chat.parse.output_deltas import OutputDelta
from scheduler.serving.requests.request_state import RequestResult, RequestUpdate
from scheduler.serving.service import Service
from scheduler.task import Task

# About what each takes, in memory or as JSON, whichever is more.
_UPDATE_BYTES = 512
_TOKEN_BYTES = 100
_LOGPROB_BYTES = 64
_ALWAYS_HELD_BYTES = 1 << 20  # So a stream that keeps up never fails for another's sake.


@dataclass(frozen=True)
class GenerationRequest:
    """What one HTTP request asks for: a task for each answer."""

    tasks: list[Task]
    id_prefix: str
    answers_each: int = 1  # so many tasks in a row have the same prompt
    expected: ParseOptions = field(default_factory=ParseOptions)
    held: Sequence[Compiled] = ()  # so that a replica in this process need not make them again
    silent: bool = False  # it wants no token, but only its prompt read
    service_class: str = ""  # that it asks for
    prompt_param: str = "prompt"
    call_prefix: str = "call_"

    @property
    def prompt_bytes(self) -> int:
        """The memory that its tokens and images take."""
        return sum(
            4 * len(task.tokens) + sum(len(picture.data) for picture in task.images)
            for task in self.tasks[:: self.answers_each]
        )


@dataclass(frozen=True)
class Delta:
    """What one answer has gained. The last has a `finish`."""

    index: int
    parts: Sequence[OutputDelta]
    logprobs: Sequence[Logprob]
    finish: str | None
    tokens: Sequence[int] = ()
    texts: Sequence[str] = ()  # each token's, where the answer is raw text


@dataclass
class AnswerProgress:
    """Of one answer, so far."""

    tokens: list[int] = field(default_factory=list)
    cached_tokens: int = 0
    prompt_s: float = 0.0
    answer_s: float = 0.0


def _size_of(update: RequestUpdate) -> int:
    logprobs = sum(1 + len(logprob.top) for logprob in update.logprobs)
    vectors = sum(map(len, update.result.embeddings)) if update.result else 0
    return _UPDATE_BYTES + _TOKEN_BYTES * len(update.tokens) + _LOGPROB_BYTES * logprobs + vectors


class Generation:
    """Nothing that it holds may refer back to it: it holds the request's images, and a reference
    cycle would keep them until a full garbage collection."""

    def __init__(
        self, service: Service, wanted: GenerationRequest, permit: Reservation, unsent: QuotaClaim
    ) -> None:
        """`unsent` counts what has been generated, until the client has taken it."""
        self.tasks = wanted.tasks
        served_model = service.catalog.model_for(self.tasks[0])
        self.id = self.tasks[0].request_id
        self.created = int(time.time())
        self.model = served_model.name
        self.pieces = served_model.codec.pieces
        self._source = served_model.source
        self.context_tokens = served_model.context_tokens
        self.caps = [0 if wanted.silent else service.max_output_tokens(task) for task in self.tasks]
        self.gains = [AnswerProgress() for _ in self.tasks]
        self.tenant = self.tasks[0].caller.tenant
        self.permit = permit
        self.request_ids: list[int] = []
        self.results: dict[int, RequestResult] = {}
        self._service = service
        self._wanted = wanted
        # Every id that a client gets holds its request's, so that `explain` takes any of them.
        self.token = self.id.removeprefix(wanted.id_prefix)
        call_prefix = wanted.call_prefix + self.token
        call_ids = (f"{call_prefix}{number}" for number in itertools.count())
        self._readings = [
            AnswerParser(wanted.expected, served_model.codec.chat, call_ids) for _ in self.tasks
        ]
        self._mailbox = running_mailbox()
        self._updates: deque[tuple[int, RequestUpdate]] = deque()
        self._arrived = asyncio.Event()
        self.unsent = unsent
        self._closed = self._overflowed = False

    def submit(self, before_s: float, prepared_s: float) -> None:
        self.request_ids = self._service.submit(self.tasks, self._hear, before_s, prepared_s)

    async def accepted(self) -> None:
        """Returns once every answer is in the queue, and raises if any was refused."""
        while len({index for index, _ in self._updates}) < len(self.tasks):
            await self._wait()
        self._check_results()

    async def finished(self) -> None:
        """Returns once every answer has ended, and raises as soon as one has failed.

        After that, `deltas` and `wholes` never wait, so any thread may read them.
        """
        while True:
            self._check_results()
            if len(self.results) == len(self.tasks):
                return
            await self._wait()

    def _check_results(self) -> None:
        self._check_overflow()
        for result in self.results.values():
            if result.outcome != "completed":
                raise error_from_result(result, self.model)

    def _check_overflow(self) -> None:
        if self._overflowed:
            message = (
                f"This key's unsent responses may hold {self.unsent.quota.limit / 2**20:g} MiB, "
                "and each person behind it a quarter of that. Stream the answer and read it as it "
                "comes, or ask for fewer answers, tokens or log-probabilities."
            )
            raise ApiError(400, message, "response_too_large")

    def close(self) -> None:
        """Its reply has ended. Whatever still runs is cancelled."""
        self.cancel("client")
        self._closed = True
        self.unsent.resize(0)

    def cancel(self, reason: str) -> None:
        for index, id in enumerate(self.request_ids):
            if index not in self.results:
                self._service.cancel(id, reason)

    def _hear(self, index: int, update: RequestUpdate) -> None:
        self._mailbox.post(self._receive, index, update)

    def _receive(self, index: int, update: RequestUpdate) -> None:
        if index in self.results:
            return
        if (result := update.result) is not None:
            self.results[index] = result
            served = result.service_s > 0
            self.permit.end(index, result.output_tokens if served else -result.prompt_tokens)
        else:
            self.permit.spend(index, len(update.tokens))
        if self._closed or self._overflowed:
            return
        size = self.unsent.size + _size_of(update)
        if size > _ALWAYS_HELD_BYTES and not self.unsent.fits(size):
            self._overflowed = True
            self.cancel("server")
        self.unsent.resize(size)
        self._updates.append((index, update))
        self._arrived.set()

    async def _wait(self) -> None:
        await self._arrived.wait()
        self._arrived.clear()

    async def deltas(self) -> AsyncIterator[Delta]:
        while self._updates or len(self.results) < len(self.tasks):
            self._check_overflow()
            if not self._updates:
                await self._wait()
                continue
            index, update = self._updates.popleft()
            if self.tasks[0].streams:
                self.unsent.resize(self.unsent.size - _size_of(update))
            result = update.result
            finish = None
            if result is not None and result.outcome != "completed":
                raise error_from_result(result, self.model)
            if self._wanted.silent:
                update = replace(update, texts=(), tokens=(), logprobs=())
            gains = self.gains[index]
            gains.tokens += update.tokens
            gains.cached_tokens = update.cached_tokens
            gains.prompt_s = update.prompt_s
            gains.answer_s = update.answer_s
            reading = self._readings[index]
            parts = await reading.parts(update.texts, result.reason if result else None)
            if result is not None:
                called = reading.calls and result.reason == "stop"
                finish = "tool_calls" if called else result.reason
            if parts or update.logprobs or finish:
                yield Delta(index, parts, update.logprobs, finish, update.tokens, update.texts)

    async def wholes(self) -> list[Delta]:
        """Each answer as one delta."""
        deltas: list[list[Delta]] = [[] for _ in self.tasks]
        async for delta in self.deltas():
            deltas[delta.index].append(delta)
        return [
            Delta(
                index,
                [part for delta in own for part in delta.parts],
                [logprob for delta in own for logprob in delta.logprobs],
                own[-1].finish,
                self.gains[index].tokens,
            )
            for index, own in enumerate(deltas)
        ]

    def token_name(self, token: int, as_id: bool) -> str:
        """A token as log-probabilities show it: by its text, or by its id as vLLM writes that."""
        return f"token_id:{token}" if as_id else self.pieces[token].decode(errors="replace")

    def token_logprobs(
        self, logprobs: Sequence[Logprob], every_token: bool = False, as_ids: bool = False
    ) -> list[Any]:
        """A token with no text, such as the one that ends an answer, needs `every_token`.

        Each is encoded at once. Millions of small objects would take seconds to collect and free.
        """

        def entry(token: int, logprob: float) -> dict[str, Any]:
            name = self.token_name(token, as_ids)
            return {"token": name, "logprob": logprob, "bytes": list(self.pieces[token])}

        return [
            raw_json(entry(token, logprob) | {"top_logprobs": [entry(*other) for other in top]})
            for token, logprob, top in logprobs
            if every_token or self.pieces[token]
        ]

    @property
    def thought_tokens(self) -> int:
        return sum(reading.thought_tokens for reading in self._readings)

    def counts(self) -> tuple[int, int, int]:
        """Prompt, cached and output tokens. A prompt counts once, however many answers it has."""
        each = self._wanted.answers_each
        firsts = [result for index, result in self.results.items() if index % each == 0]
        return (
            sum(result.prompt_tokens for result in firsts),
            sum(result.cached_tokens for result in firsts),
            sum(len(gains.tokens) for gains in self.gains),
        )

    def speeds(self, index: int = 0) -> dict[str, float]:
        """Of one answer so far, as llama-server's `timings`. Waiting counts in none of them."""
        gains = self.gains[index]
        read = len(self.tasks[index].tokens) - gains.cached_tokens
        figures: dict[str, float] = {"cache_n": gains.cached_tokens}
        # An answer's first token comes with its prompt.
        for name, tokens, timed, seconds in (
            ("prompt", read, read, gains.prompt_s),
            ("predicted", len(gains.tokens), len(gains.tokens) - 1, gains.answer_s),
        ):
            known = timed > 0 and seconds > 0
            figures |= {
                f"{name}_n": tokens,
                f"{name}_ms": round(1000 * seconds, 3),
                f"{name}_per_token_ms": round(1000 * seconds / timed, 3) if known else 0.0,
                f"{name}_per_second": round(timed / seconds, 3) if known else 0.0,
            }
        if (result := self.results.get(index)) and result.drafts.drafted:
            figures |= {
                "draft_n": result.drafts.drafted,
                "draft_n_accepted": result.drafts.accepted,
            }
        return figures

    def timing(self) -> dict[str, Any]:
        """Of the answer that ended last."""
        result = max(self.results.values(), key=lambda result: result.wait_s + result.service_s)
        return {
            "request_id": self.id,
            "source": self._source,
            "wait_s": round(result.wait_s, 4),
            "service_s": round(result.service_s, 4),
        }


def find_own_generation(active: Mapping[str, Generation], id: str, tenant: str) -> Generation:
    generation = active.get(id)
    if generation is None or generation.tenant != tenant:
        raise ApiError(404, "You have no request with that id in flight.", "not_found")
    return generation
