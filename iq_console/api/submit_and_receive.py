"""Submits one HTTP request to the service's thread, and receives its output tokens.

A request has one `Task` for each answer that it asks for (OpenAI's `n`). `Generation.submit` hands
them to the scheduler. Their new tokens come back through `Generation._on_service_update`, and wait
on the event loop until the response's formatter reads them from `Generation.deltas`.

If the operator changes the model before an answer has any output, the service may hand its task
back. `Generation._submit_again` then has the request tokenized for the new model.
"""

from __future__ import annotations

import asyncio
import itertools
import threading
import time
from collections import Counter, deque
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple, Protocol

from starlette.requests import ClientDisconnect

from iq_console.api.access.rate_limits import RateLimitReservation
from iq_console.api.access.resource_quotas import QuotaUsage
from iq_console.api.errors import ApiError, error_from_exception, error_from_result
from iq_console.api.http.event_loop_mailbox import running_mailbox
from iq_console.api.output.answer_parser import AnswerParser, ParseOptions
from scheduler.backends.interface import CompiledSampler
from scheduler.core.step_plan import Logprob
from scheduler.errors import RequestError
from scheduler.models.chat.parse.output_deltas import OutputDelta
from scheduler.serving.registry.model_replacement import MODEL_CHANGED
from scheduler.serving.requests.request_state import RequestResult, RequestUpdate
from scheduler.serving.service import Service
from scheduler.task import Task

# These estimate the size of unsent output, in memory or as JSON, whichever is larger.
_UPDATE_BYTES = 512
_TOKEN_BYTES = 100
_LOGPROB_BYTES = 64
# A request may always hold this much unsent output. So a stream whose client keeps up never fails
# because another of the tenant's requests has filled the quota.
_GUARANTEED_UNSENT_BYTES = 1 << 20
# A request is given up once it has been out of date so many times on reaching the queue. That
# happens if a restart has handed it to a server whose model this process cannot tokenize for.
_MAX_STALE_ARRIVALS = 4


@dataclass(frozen=True)
class GenerationRequest:
    """The tokenized prompts and output options of one HTTP request, whichever API it came by."""

    tasks: list[Task]  # There is one for each answer.
    id_prefix: str  # The request's id starts with this, such as "chatcmpl-".
    answers_per_prompt: int = 1  # So many consecutive tasks have the same prompt.
    parse_options: ParseOptions = field(default_factory=ParseOptions)
    # Compiled grammars are kept alive here, so that a replica in this process can reuse them.
    compiled: Sequence[CompiledSampler] = ()
    prefill_only: bool = False  # The client asked for zero tokens, to fill the prefix cache.
    requested_class: str = ""
    prompt_param: str = "prompt"  # An error about the prompt names this field.
    tool_call_id_prefix: str = "call_"

    @property
    def prompt_bytes(self) -> int:
        """The memory that the prompts' tokens and images take, counting each prompt once."""
        return sum(
            4 * len(task.tokens)
            + sum(len(image.data) for image in task.images)
            + sum(map(len, task.forwarded.fields.values() if task.forwarded else ()))
            for task in self.tasks[:: self.answers_per_prompt]
        )


@dataclass(frozen=True)
class AnswerDelta:
    """The next piece of one answer's output. Only its last piece has a `finish_reason`."""

    index: int  # This is the answer's position among the request's tasks.
    parts: Sequence[OutputDelta] = ()  # These are the parsed content, reasoning and tool calls.
    logprobs: Sequence[Logprob] = ()
    finish_reason: str | None = None  # It is "stop", "length" or "tool_calls".
    tokens: Sequence[int] = ()
    token_texts: Sequence[str] = ()  # This is each token's text, before parsing.


@dataclass
class AnswerProgress:
    """One answer's output tokens, cached prompt tokens and timings, so far.

    It covers the output that has been read for the response, which may lag behind the model.
    """

    tokens: list[int] = field(default_factory=list)
    cached_tokens: int = 0  # So many prompt tokens were found in the prefix cache.
    prefill_s: float = 0.0
    decode_s: float = 0.0


class TokenCounts(NamedTuple):
    """A request's usage. The cached tokens are a part of the prompt tokens."""

    prompt: int
    cached: int
    output: int


class ActiveRequest(Protocol):
    """An unfinished HTTP request, which its tenant can see in /v1/queue and cancel."""

    id: str
    tenant: str
    model: str
    created: int
    scheduler_ids: dict[int, int]  # The service's number for each answer, by the answer's index.

    def cancel(self, cancelled_by: str) -> None:
        """Cancels the answers that have not ended. `cancelled_by` is "client" or "server"."""


class Generation:
    """One HTTP request while the model serves it: submits its prompts, and buffers their output.

    It lives until the response has been sent. Nothing that it holds may refer back to it, because a
    reference cycle would keep the request's images in memory until a full garbage collection.
    """

    def __init__(
        self,
        service: Service,
        request: GenerationRequest,
        reservation: RateLimitReservation,
        unsent_bytes: QuotaUsage,
        prepare_again: Callable[[], Awaitable[GenerationRequest | None]],
    ) -> None:
        """`prepare_again` builds `request` anew from the HTTP body, for the current models.

        It returns None if no work is left, as when Ollama's client only wanted the model loaded.
        """
        self._service = service
        self._prepare_again = prepare_again
        self.reservation = reservation
        self.unsent_bytes = unsent_bytes  # It counts output until the client has been sent it.

        self.tasks = list(request.tasks)
        self.tenant = self.tasks[0].caller.tenant
        self.created = int(time.time())
        self.id = self.tasks[0].request_id
        # Every id in the response contains this, so `iq-console explain` accepts any of them.
        self.id_suffix = self.id.removeprefix(request.id_prefix)

        self.scheduler_ids: dict[int, int] = {}  # The service's number for each task, by index.
        self.progress = [AnswerProgress() for _ in self.tasks]
        self.results: dict[int, RequestResult] = {}  # An answer is added here when it ends.
        call_id_prefix = request.tool_call_id_prefix + self.id_suffix
        self._call_ids = (f"{call_id_prefix}{number}" for number in itertools.count())
        self.output_limits = [0] * len(self.tasks)
        self._parsers: dict[int, AnswerParser] = {}
        self._use_tasks(request, range(len(self.tasks)))

        self._mailbox = running_mailbox()
        self._loop_thread = threading.get_ident()
        self._updates: deque[tuple[int, RequestUpdate]] = deque()
        self._update_arrived = asyncio.Event()
        self._is_closed = False
        self._is_over_quota = False
        self._cancelled_by = ""
        self._first_byte_s = 0.0
        self._has_output: set[int] = set()
        self._stale_arrivals = Counter[int]()  # By answer.
        # The answers that a change of the model has ended, each with the update that said so.
        self._handed_back: dict[int, RequestUpdate] = {}

    def _use_tasks(self, request: GenerationRequest, indexes: Iterable[int]) -> None:
        """Takes these answers' tasks from `request`, and sets up the parsing of their output."""
        service = self._service
        served_model = service.catalog.model_for(request.tasks[0])
        self._request = request
        self.model = served_model.name
        self.token_pieces = served_model.codec.pieces
        self.context_tokens = served_model.context_tokens
        self._source = served_model.source
        chat = served_model.codec.chat
        for index in indexes:
            task = self.tasks[index] = request.tasks[index]
            self.output_limits[index] = (
                0 if request.prefill_only else service.output_limit_for(task)
            )
            self._parsers[index] = AnswerParser(request.parse_options, chat, self._call_ids)

    def submit(self, elapsed_s: float, prepared_s: float) -> None:
        """Hands the request's tasks, one for each answer, to the scheduler without waiting.

        `elapsed_s` is the time since the request's first byte, and `prepared_s` is how much of that
        went on parsing and tokenizing.
        """
        self._first_byte_s = time.monotonic() - elapsed_s
        self._submit(range(len(self.tasks)), prepared_s)

    def _submit(self, indexes: Sequence[int], prepared_s: float) -> None:
        tasks = [self.tasks[index] for index in indexes]
        listener = partial(self._on_service_update, indexes)
        elapsed_s = time.monotonic() - self._first_byte_s
        # `Service.submit` posts the tasks to its thread, where `Service._admit` goes on. Their
        # output comes back to `_on_service_update`.
        ids = self._service.submit(tasks, listener, elapsed_s, prepared_s)
        self.scheduler_ids.update(zip(indexes, ids, strict=True))

    async def _submit_again(self) -> None:
        """Tokenizes the answers that were handed back for the changed model, and queues them.

        This raises the error that a new request would get, as when its prompt no longer fits.
        """
        try:
            request = await self._prepare_again()
            if request is None:
                self._end_handed_back(RequestUpdate(result=RequestResult("completed", "length", 0)))
                return
            if bool(request.tasks[0].forwarded) != bool(self.tasks[0].forwarded):
                self._end_handed_back()  # The model has moved to an upstream, or from one.
                return
            indexes = sorted(self._handed_back)
            pieces = self._service.catalog.model_for(request.tasks[0]).codec.pieces
            has_logprobs = request.tasks[0].sampling.top_logprobs is not None
            if len(indexes) < len(self.tasks) and has_logprobs and pieces != self.token_pieces:
                self._end_handed_back()  # One response cannot spell out two vocabularies.
                return
            self._use_tasks(request, indexes)
            self._submit(indexes, 0.0)
        except (RequestError, ClientDisconnect) as error:
            raise error_from_exception(error, "") from None
        self._handed_back.clear()
        if self._cancelled_by:
            self.cancel(self._cancelled_by)

    def _end_handed_back(self, ending: RequestUpdate | None = None) -> None:
        """Ends the answers that were handed back, with `ending` or else as the service did."""
        while self._handed_back:
            index, update = self._handed_back.popitem()
            self._keep_update(index, ending or update)

    def _on_service_update(self, indexes: Sequence[int], at: int, update: RequestUpdate) -> None:
        """Passes new tokens, or an answer's end, from the service's thread to the event loop."""
        # `OutputProcessor.notify_listeners` calls this.
        # The event loop goes on in `_receive_update`.
        if threading.get_ident() == self._loop_thread:  # An upstream's replica shares the loop.
            self._receive_update(indexes[at], update)
        else:
            self._mailbox.post(self._receive_update, indexes[at], update)

    def _receive_update(self, index: int, update: RequestUpdate) -> None:
        """Keeps an update for the response, unless it hands back an answer that can start over."""
        result = update.result
        if result and result.reason == MODEL_CHANGED and not self._is_closed:
            if result.outcome == "rejected":
                self._stale_arrivals[index] += 1
            if index not in self._has_output and self._stale_arrivals[index] < _MAX_STALE_ARRIVALS:
                self._handed_back[index] = update
                self._update_arrived.set()
                return
        if update.tokens or update.forwarded:
            self._has_output.add(index)
        self._keep_update(index, update)

    def _keep_update(self, index: int, update: RequestUpdate) -> None:
        """Charges an answer's new tokens to the rate limit, and buffers them for the response.

        The request is cancelled if its tenant's unsent output outgrows its memory quota.
        """
        if index in self.results:
            return
        charge_update(self.reservation, index, update)
        if update.result is not None:
            self.results[index] = update.result

        if self._is_closed or self._is_over_quota:
            return
        size = self.unsent_bytes.size + _estimate_bytes(update)
        if size > _GUARANTEED_UNSENT_BYTES and not self.unsent_bytes.fits(size):
            self._is_over_quota = True
            self.cancel("server")
        self.unsent_bytes.resize(size)
        self._updates.append((index, update))
        self._update_arrived.set()  # This wakes `deltas`, which the response's formatter reads.

    async def wait_until_accepted(self) -> None:
        """Waits until the dispatcher has queued every answer, and raises if it rejected any."""
        while len({index for index, _ in self._updates}) < len(self.tasks):
            await self._wait_for_update()
        self._raise_if_failed()

    async def wait_until_finished(self) -> None:
        """Waits until every answer has ended, and raises as soon as one fails.

        Afterwards `deltas` and `full_answers` never wait, so any thread may call them.
        """
        self._raise_if_failed()
        while len(self.results) < len(self.tasks):
            await self._wait_for_update()
            self._raise_if_failed()

    async def deltas(self) -> AsyncIterator[AnswerDelta]:
        """Yields the parsed output of all answers as it arrives, and raises if any answer fails."""
        while self._updates or len(self.results) < len(self.tasks):
            self._raise_if_over_quota()
            if not self._updates:
                await self._wait_for_update()
                continue
            index, update = self._updates.popleft()
            if self.tasks[0].streams:
                self.unsent_bytes.resize(self.unsent_bytes.size - _estimate_bytes(update))
            result = update.result
            if result is not None and result.outcome != "completed":
                raise error_from_result(result, self.model)
            if self._request.prefill_only:
                update = replace(update, texts=(), tokens=(), logprobs=())

            progress = self.progress[index]
            progress.tokens += update.tokens
            progress.cached_tokens = update.cached_tokens
            progress.prefill_s = update.prefill_s
            progress.decode_s = update.decode_s

            parser = self._parsers[index]
            finish_reason = result.reason if result else None
            parts = await parser.parse(update.texts, finish_reason)
            if finish_reason == "stop" and parser.tool_call_count:
                finish_reason = "tool_calls"
            if parts or update.logprobs or finish_reason:
                yield AnswerDelta(
                    index, parts, update.logprobs, finish_reason, update.tokens, update.texts
                )

    async def take_updates(self) -> list[RequestUpdate]:
        """Waits for new output and returns it unparsed, which is how an upstream's is read."""
        while not self._updates:
            await self._wait_for_update()
        self._raise_if_over_quota()
        updates = [update for _, update in self._updates]
        self._updates.clear()
        if self.tasks[0].streams:
            self.unsent_bytes.release()
        return updates

    async def full_answers(self) -> list[AnswerDelta]:
        """Reads all output to the end, and returns each answer in one piece."""
        deltas_by_answer: list[list[AnswerDelta]] = [[] for _ in self.tasks]
        async for delta in self.deltas():
            deltas_by_answer[delta.index].append(delta)
        return [
            AnswerDelta(
                index,
                parts=[part for delta in deltas for part in delta.parts],
                logprobs=[logprob for delta in deltas for logprob in delta.logprobs],
                finish_reason=deltas[-1].finish_reason,
                tokens=self.progress[index].tokens,
            )
            for index, deltas in enumerate(deltas_by_answer)
        ]

    def cancel(self, cancelled_by: str) -> None:
        """Cancels the answers that have not ended. `cancelled_by` is "client" or "server"."""
        self._cancelled_by = cancelled_by
        for index, scheduler_id in self.scheduler_ids.items():
            if index not in self.results:
                self._service.cancel(scheduler_id, cancelled_by)

    def close(self) -> None:
        """Cancels any unfinished answers and releases their memory, once the response has ended."""
        self.cancel("client")
        self._is_closed = True
        self._end_handed_back()
        self.unsent_bytes.release()

    @property
    def reasoning_tokens(self) -> int:
        return sum(parser.reasoning_tokens for parser in self._parsers.values())

    def token_counts(self) -> TokenCounts:
        """Returns the usage of a finished request. A prompt with several answers counts once."""
        per_prompt = self._request.answers_per_prompt
        first_results = [result for i, result in self.results.items() if i % per_prompt == 0]
        return TokenCounts(
            prompt=sum(result.prompt_tokens for result in first_results),
            cached=sum(result.cached_tokens for result in first_results),
            output=sum(len(progress.tokens) for progress in self.progress),
        )

    def queue_timing(self) -> dict[str, Any]:
        """Returns the `inferqueue` field that responses carry: seconds queued, and seconds running.

        With several answers, the times are those of the slowest.
        """
        result = max(self.results.values(), key=lambda result: result.wait_s + result.service_s)
        return {
            "request_id": self.id,
            "source": self._source,
            "wait_s": round(result.wait_s, 4),
            "service_s": round(result.service_s, 4),
        }

    async def _wait_for_update(self) -> None:
        if not self._handed_back:
            await self._update_arrived.wait()
        self._update_arrived.clear()
        if self._handed_back:
            await self._submit_again()

    def _raise_if_failed(self) -> None:
        self._raise_if_over_quota()
        for result in self.results.values():
            if result.outcome != "completed":
                raise error_from_result(result, self.model)

    def _raise_if_over_quota(self) -> None:
        if self._is_over_quota:
            limit_mib = self.unsent_bytes.quota.limit / 2**20
            message = (
                f"This key's unsent responses may hold {limit_mib:g} MiB, "
                "and each person behind it a quarter of that. Stream the answer and read it as it "
                "comes, or ask for fewer answers, tokens or log-probabilities."
            )
            raise ApiError(400, message, "response_too_large")


def charge_update(reservation: RateLimitReservation, index: int, update: RequestUpdate) -> None:
    """Charges an answer's new tokens to its API key's rate limit, or settles one that has ended."""
    result = update.result
    if result is not None:
        has_run = result.service_s > 0 or result.output_tokens > 0
        reservation.finish_answer(
            index, result.prompt_tokens if has_run else 0, result.output_tokens
        )
    elif update.forwarded is not None:
        charged = reservation.charged_output(index)
        reservation.charge_output(index, update.forwarded.output_tokens - charged)
    else:
        reservation.charge_output(index, len(update.tokens))


def _estimate_bytes(update: RequestUpdate) -> int:
    if update.forwarded is not None:
        return _UPDATE_BYTES + len(update.forwarded.body)
    logprobs = sum(1 + len(logprob.top) for logprob in update.logprobs)
    size = _UPDATE_BYTES + _TOKEN_BYTES * len(update.tokens) + _LOGPROB_BYTES * logprobs
    if update.result:
        size += sum(map(len, update.result.embeddings))
    return size


def find_own_generation(
    active_generations: Mapping[str, ActiveRequest], request_id: str, tenant: str
) -> ActiveRequest:
    """Returns a tenant's unfinished request by id. An unknown id, or another's, raises a 404."""
    generation = active_generations.get(request_id)
    if generation is None or generation.tenant != tenant:
        raise ApiError(404, "You have no request with that id in flight.", "not_found")
    return generation
