"""Passes a restart's unfinished requests to the new server, and their output back to the clients.

The old process keeps each client's connection, detokenizer and output parser. So only token ids
come back from the new one, and a client cannot tell where its answer changed hands.

An upstream's answer cannot move. So the old process goes on reading one that has started, and
reports its progress to the new one, which counts it and says how it has ended.
"""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Sequence

from msgspec import Struct

from scheduler.backends.interface import Codec
from scheduler.core.step_plan import Logprob
from scheduler.serving.requests.detokenizer import Detokenizer
from scheduler.serving.requests.request_state import (
    ForwardedOutput,
    RequestListener,
    RequestResult,
    RequestUpdate,
    UnfinishedRequest,
)
from scheduler.serving.requests.upstream_call import CallProgress, UpstreamCall


class ContinueRequest(Struct, frozen=True, tag=True):
    """Asks the new server to finish a request. `id` is the old server's number for it."""

    id: int
    request: UnfinishedRequest


class CancelContinued(Struct, frozen=True, tag=True):
    """Asks the new server to cancel a request that it was asked to finish."""

    id: int
    reason: str


class ContinuedOutput(Struct, frozen=True, tag=True):
    """A `RequestUpdate` from the new server, without its text."""

    id: int
    tokens: Sequence[int]
    logprobs: Sequence[Logprob]
    result: RequestResult | None
    cached_tokens: int
    prefill_s: float
    decode_s: float
    forwarded: ForwardedOutput | None = None

    @classmethod
    def from_update(cls, id: int, update: RequestUpdate) -> ContinuedOutput:
        totals = (update.cached_tokens, update.prefill_s, update.decode_s)
        return cls(id, update.tokens, update.logprobs, update.result, *totals, update.forwarded)


class RequestRelay:
    """The old server's record of the requests that the new one is finishing.

    One thread at a time may call `add` and `cancel`, and another may call the rest.
    """

    def __init__(
        self, send: Callable[[ContinueRequest | CancelContinued | CallProgress], None]
    ) -> None:
        self._send = send
        self._requests: dict[int, tuple[Detokenizer, bool, RequestListener]] = {}
        self._calls: dict[int, UpstreamCall] = {}
        self._is_successor_gone = False

    def __len__(self) -> int:
        return len(self._requests)

    def add(
        self,
        id: int,
        request: UnfinishedRequest,
        codec: Codec,
        listener: RequestListener,
        call: UpstreamCall | None = None,
    ) -> None:
        """Sends a request on. Its listener must already have the text of its tokens so far.

        `call` is that of a request which an upstream is running.
        """
        task = request.task
        detokenizer = Detokenizer(task, codec)
        detokenizer.add(task.resumed_tokens)
        self._requests[id] = (detokenizer, task.is_chat, listener)
        if call is not None:
            self._calls[id] = call
        try:
            self._send(ContinueRequest(id, request))
        except (OverflowError, UnicodeError):  # The other requests must still be handed over.
            self._fail(id, "one of its fields could not be passed on in a restart")
        if call is not None and id in self._calls:
            asyncio.run_coroutine_threadsafe(call.report_progress(id, self._send), call.loop)
        if self._is_successor_gone:
            self.fail_all()

    def cancel(self, id: int, reason: str) -> None:
        if id in self._requests:
            self._send(CancelContinued(id, reason))

    def deliver(self, output: ContinuedOutput) -> None:
        """Detokenizes the new server's output for a request, and calls the request's listener."""
        detokenizer, is_chat, listener = self._requests[output.id]
        texts = [detokenizer.add((token,)) for token in output.tokens]
        if output.result is not None:
            del self._requests[output.id]
            self._close_call(output.id)
            texts += filter(None, [detokenizer.finish()])
        if not is_chat:  # A chat's output parser needs the placeholders of the special tokens.
            texts = list(map(detokenizer.to_visible_text, texts))
        totals = (output.cached_tokens, output.prefill_s, output.decode_s)
        listener(
            RequestUpdate(
                texts, output.tokens, output.logprobs, output.result, *totals, output.forwarded
            )
        )

    def fail_all(self) -> None:
        """Fails the requests that are left, and any later ones, once the new server has died."""
        self._is_successor_gone = True
        for id in list(self._requests):
            self._fail(id, "the server crashed")

    def _close_call(self, id: int) -> None:
        if call := self._calls.pop(id, None):
            call.loop.call_soon_threadsafe(call.abort, "cancelled", "shutdown")

    def _fail(self, id: int, reason: str) -> None:
        request = self._requests.pop(id, None)
        self._close_call(id)
        if request is not None:
            _, _, listener = request
            listener(RequestUpdate(result=RequestResult("failed", reason, prompt_tokens=0)))
