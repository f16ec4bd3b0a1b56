"""One request's output so far, and the updates and the result that its client receives."""

from __future__ import annotations

import math
from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass

from msgspec import Struct
from msgspec.structs import replace

from scheduler.core import events as ev
from scheduler.core.request import DispatcherRequest
from scheduler.core.step_plan import KVPayload, Logprob
from scheduler.predictors import repetition_detection
from scheduler.serving.registry.catalog import ServedModel
from scheduler.serving.replica_messages import NewTokens
from scheduler.serving.requests.detokenizer import Detokenizer
from scheduler.task import Task

_NO_DRAFTS = ev.DraftStats()
# The API gets an update after this many tokens even if it is not streaming them, so that it can
# charge the answer to its key's rate limit as the answer grows.
_MAX_UNSENT_TOKENS = 128


@dataclass(frozen=True, slots=True)
class RequestResult:
    """How a request ended, with its token counts and timings."""

    outcome: ev.Outcome
    reason: str
    prompt_tokens: int
    output_tokens: int = 0
    cached_tokens: int = 0  # The prompt tokens that were found in the prefix cache.
    wait_s: float = 0.0  # The time since its first byte that the request was not running.
    service_s: float = 0.0  # The time that it was running.
    retry_after_s: float = 0.0  # When to try again after a rejection, or 0 if that is unknown.
    stop_string: str = ""  # The stop string that ended the answer, if one did.
    embeddings: Sequence[bytes] = ()  # One float32 vector for each input.
    drafts: ev.DraftStats = _NO_DRAFTS
    limit: ev.LimitReached | None = None  # The budget that ended the request, if one did.
    error: str = ""  # Why an upstream's request has failed, unless the upstream itself said so.


class ForwardedOutput(Struct, frozen=True, gc=False):
    """The next part of an upstream's response, ready for the client."""

    body: bytes
    output_tokens: int = 0  # The answer's tokens so far.
    # Only the first part has these two.
    status: int = 0
    content_type: str = ""


@dataclass(frozen=True, slots=True)
class RequestUpdate:
    """What a request has produced since its previous update.

    An admitted request's first update is empty. Every request's last update has the `result`.
    """

    # The text that each token released. The last update adds any text that was still held back.
    texts: Sequence[str] = ()
    tokens: Sequence[int] = ()
    logprobs: Sequence[Logprob] = ()
    result: RequestResult | None = None
    # These three are totals for the request so far.
    cached_tokens: int = 0
    prefill_s: float = 0.0  # The time spent on prefill.
    decode_s: float = 0.0  # The time spent on decoding.
    forwarded: ForwardedOutput | None = None  # An upstream's answer has this in place of tokens.

    @property
    def text(self) -> str:
        return "".join(self.texts)


class UnfinishedRequest(Struct, frozen=True):
    """A request as a restart hands it to the next server."""

    task: Task  # Its `resumed_tokens` are the answer so far.
    content_id: str  # The `ServedModel.content_id` of the model that its tokens are meant for.
    index: int  # The answer's position among those of its HTTP request.
    before_s: float  # The time since its first byte.
    handover: ev.Handover | None = None  # This is None if the old server never queued it.
    running_on: str = ""  # The upstream that runs it, whose answer the old server goes on reading.


# Receives the updates of tasks that were submitted together, each with its task's index.
Listener = Callable[[int, RequestUpdate], None]
# Receives the updates of one request.
RequestListener = Callable[[RequestUpdate], None]


def rejection(reason: str, prompt_tokens: int, retry_after_s: float = 0.0) -> RequestUpdate:
    """Returns the only update that a rejected request gets."""
    result = RequestResult("rejected", reason, prompt_tokens, retry_after_s=retry_after_s)
    return RequestUpdate(result=result)


class RequestState:
    """The service's record of one request's output, from its admission to its end.

    New text has two readers, which take it at different rates: the client's listener, through
    `take_update`, and the event stream, through `take_progress`.
    """

    def __init__(
        self,
        task: Task,
        arrival: ev.Arrived,
        request: DispatcherRequest,
        model: ServedModel,
        listener: RequestListener,
        index: int,
    ) -> None:
        self.task = task
        self.index = index  # The answer's position among the tasks that were submitted with it.
        self.request = request  # The dispatcher owns this, and it is only read here.
        self.model = model
        self.listener = listener
        self.tokens: list[int] = []
        self.is_looping = False
        self.limit: ev.LimitReached | None = None  # The budget for which it is being cancelled.
        self.kv_payload: KVPayload | None = None  # This is set while the request is migrating.
        self._detokenizer = Detokenizer(task, model.codec)
        self._embeddings: list[bytes] = []
        self._cached_tokens = 0
        self._looping_checks = 0

        # What the listener has yet to get.
        self._sent_tokens = 0
        self._unsent_texts: list[str] = []
        self._unsent_logprobs: list[Logprob] = []

        # What the event stream has yet to get, and the spans of it that were accepted drafts.
        self._unpublished_text = ""
        self._drafted_spans: list[tuple[int, int]] = []

        self._first_byte_s = arrival.t - arrival.before_s
        self._service_before_s = 0.0  # The time that the request ran before its last preemption.
        self._running_since_s = math.inf
        self._prefill_s: float | None = None
        if arrival.handover is not None:
            self._continue_from(arrival.handover)

    def _continue_from(self, earlier: ev.Handover) -> None:
        """Takes over the tokens and the timings of an answer that began before a restart."""
        self.tokens = list(self.task.resumed_tokens)
        self._detokenizer.add(self.tokens)
        self._sent_tokens = len(self.tokens)
        self._service_before_s = earlier.service_s
        if self.generated:
            self._cached_tokens = earlier.cached_tokens
        if earlier.ttft_s is not None and earlier.started_after_s is not None:
            self._prefill_s = min(earlier.service_s, earlier.ttft_s - earlier.started_after_s)

    @property
    def generated(self) -> int:
        """The answer's length so far, which may be ahead of the dispatcher's count."""
        return len(self.tokens)

    def add_tokens(self, output: NewTokens) -> None:
        self.tokens += output.tokens
        self._unsent_logprobs += output.logprobs
        self._embeddings += output.embeddings
        texts = [self._detokenizer.add((token,)) for token in output.tokens]
        self._add_texts(texts, {*output.drafted})

    def _add_texts(self, texts: list[str], drafted: Container[int] = ()) -> None:
        for index, text in enumerate(texts):
            visible = self._detokenizer.to_visible_text(text)
            start = len(self._unpublished_text)
            self._unpublished_text += visible
            # A chat's output parser needs the placeholders of the special tokens.
            self._unsent_texts.append(text if self.task.is_chat else visible)
            if index in drafted and visible:
                if self._drafted_spans and self._drafted_spans[-1][1] == start:
                    start = self._drafted_spans.pop()[0]
                self._drafted_spans.append((start, len(self._unpublished_text)))

    def detect_looping(self) -> bool:
        """Returns True once, when the answer is first found to be repeating itself."""
        checks_due = len(self.tokens) // repetition_detection.CHECK_EVERY
        if checks_due == self._looping_checks or self.is_looping:
            return False
        self._looping_checks = checks_due
        if self.model.source == "real" and not self.task.has_forced_length:
            self.is_looping = repetition_detection.is_looping(self.tokens)
        return self.is_looping

    def apply_event(self, event: ev.Started | ev.Prefilled | ev.Paused) -> None:
        """Updates the request's timings and its count of cached tokens."""
        if isinstance(event, ev.Started):
            self._cached_tokens = self._cached_tokens or event.cached_tokens
            self._running_since_s = event.t
        elif isinstance(event, ev.Paused):
            self._service_before_s = self._service_s(event.t)
            self._running_since_s = math.inf
            if event.reason in ("lost", "replica") and not self.tokens:
                self._cached_tokens = 0  # The cache hit was lost before it was of any use.
        elif self._prefill_s is None:
            self._prefill_s = self._service_s(event.t)

    def _service_s(self, now: float) -> float:
        return self._service_before_s + max(0.0, now - self._running_since_s)

    def take_update(self, now: float) -> RequestUpdate | None:
        """Returns the output not yet sent to the client and marks it sent, or returns None.

        A streaming client gets an update whenever there is new text. Any API client also gets one
        once `_MAX_UNSENT_TOKENS` tokens have piled up.
        """
        has_text_to_stream = self.task.streams and any(self._unsent_texts)
        is_overdue = len(self.tokens) - self._sent_tokens >= _MAX_UNSENT_TOKENS
        if has_text_to_stream or (is_overdue and self.task.caller.origin == "api"):
            return self.flush(now)
        return None

    def flush(self, now: float, result: RequestResult | None = None) -> RequestUpdate:
        """Returns all the output that the client has yet to get, and marks it sent."""
        service_s = self._service_s(now)
        prefill_s = service_s if self._prefill_s is None else self._prefill_s
        update = RequestUpdate(
            self._unsent_texts,
            self.tokens[self._sent_tokens :],
            self._unsent_logprobs,
            result,
            self._cached_tokens,
            prefill_s,
            max(0.0, service_s - prefill_s),
        )
        self._unsent_texts = []
        self._unsent_logprobs = []
        self._sent_tokens = len(self.tokens)
        return update

    def take_progress(self) -> tuple[ev.ProgressRow, ev.TextSpans]:
        """Returns the request's token counts and new text, for the console's `Progress` event.

        The second value gives the spans of that text that came from accepted draft tokens.
        """
        request = self.request
        generated = self.generated
        # Tokens arrive more often than the stats from which the dispatcher takes its counts.
        computed = request.computed + max(0, generated - request.generated)
        is_private = self.task.caller.origin == "api"
        row = ev.ProgressRow(request.id, computed, generated, self._unpublished_text, is_private)
        drafted_spans = tuple(self._drafted_spans)
        self._unpublished_text = ""
        self._drafted_spans = []
        return row, drafted_spans

    def task_to_resume(self, with_kv: bool) -> Task:
        """Returns a copy of the request with its output so far, to continue on another replica.

        If `with_kv` is True, the copy carries the exported KV cache. This object drops that cache
        either way, along with any embeddings computed so far.
        """
        kv_payload = self.kv_payload if with_kv else None
        self.kv_payload = None
        self._embeddings = []  # An embedding request starts again from its first input.
        return replace(self.task, resumed_tokens=tuple(self.tokens), kv_payload=kv_payload)

    def finish(self, ended: ev.Ended) -> RequestUpdate:
        """Returns the client's final update, with the rest of the text and the request's result."""
        held_back = self._detokenizer.finish()
        if held_back:
            self._add_texts([held_back])
        reason = ended.reason
        if reason == "stop" and self._detokenizer.ended_by_line_limit:
            reason = "length"
        elif reason == "length" and self._detokenizer.stop_string:
            reason = "stop"  # The stop string was in text that was still held back.
        request = self.request
        result = RequestResult(
            ended.outcome,
            reason,
            request.prompt_tokens,
            ended.output_tokens,
            self._cached_tokens,
            wait_s=max(0.0, ended.t - self._first_byte_s - request.service_s),
            service_s=request.service_s,
            retry_after_s=ended.retry_after_s,
            stop_string=self._detokenizer.stop_string,
            embeddings=self._embeddings,
            drafts=ended.drafts or _NO_DRAFTS,
            limit=ended.limit,
        )
        return self.flush(ended.t, result)
