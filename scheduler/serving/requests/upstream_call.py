"""Sends one request to an upstream, and passes the answer to its client as it arrives.

A request is sent again only if the upstream has not started it, whether it streams or not:

    what happened                                    what follows
    the connection could not be made                 it waits in the queue again
    the upstream answered 429 or 503                 the same, up to `_MAX_REFUSALS` times
    the upstream died before it read the request     the same, once
    a proxy with no server closed it, or sent 502    the same, once
    the connection broke in any other way            the request fails
"""

from __future__ import annotations

import asyncio
import errno
from collections.abc import Callable
from contextlib import suppress

import aiohttp
from msgspec import Struct

from scheduler.core import events as ev
from scheduler.errors import InferQueueError
from scheduler.serving.requests.request_state import ForwardedOutput, RequestListener, RequestUpdate
from scheduler.task import Task
from scheduler.upstream.address import UpstreamAddress
from scheduler.upstream.answer_reader import AnswerReader, without_key
from scheduler.upstream.probe_session import status_error
from scheduler.upstream.request_body import build_body
from scheduler.upstream.server_info import UpstreamKind

PROGRESS_INTERVAL_S = 0.2
# The pause after a refusal doubles each time, from the first of these up to the second.
_FIRST_PAUSE_S = 0.25
_LONGEST_PAUSE_S = 5.0
_LONGEST_RETRY_AFTER_S = 30.0
# An upstream that seems healthy may refuse one request for ever, which would hold up the others.
_MAX_REFUSALS = 12
# A proxy whose server is gone closes a connection, or answers 502, sooner than this.
_AT_ONCE_S = 0.1
_MAX_ERROR_BYTES = 1 << 20
# llama-server fails every running request with this, if its slots share a KV cache that is full.
_KV_CACHE_FULL = "Context size has been exceeded."
_NOT_TOLD = ev.UpstreamUsage(is_output_estimated=True)
_NOTHING_RAN = ev.UpstreamUsage(prompt_tokens=0, cached_tokens=0)


class CallEnd(Struct, frozen=True):
    """How one try at a request has ended."""

    outcome: ev.Outcome
    reason: str
    error: str = ""  # This is for the client, if the upstream has sent it no error of its own.
    called_tool: bool = False
    retry_after_s: float = 0.0  # If this is set, the request has not started, and waits again.
    refusal: str = ""  # This says how the upstream has refused the request for now, if it has.
    was_kv_cache_full: bool = False


class CallProgress(Struct, frozen=True, tag=True):
    """After a restart, tells the new server of a call that the old one is still making."""

    id: int  # The old server's number for the request.
    output_tokens: int
    usage: ev.UpstreamUsage
    text: str
    end: CallEnd | None


class UpstreamCall:
    """One request's tries on upstreams. Only the event loop `loop` may change it."""

    def __init__(
        self,
        task: Task,
        listener: RequestListener,
        loop: asyncio.AbstractEventLoop,
        running_on: str = "",
    ) -> None:
        """With `running_on`, the previous server of a restart is calling that upstream for it."""
        self.task = task
        self.loop = loop
        self.running_on = running_on  # The name of the upstream, for as long as a try lasts.
        self.on_change: Callable[[UpstreamCall], None] = _ignore  # It has more tokens, or its end.
        self.output_tokens = 0
        self.end: CallEnd | None = None
        self._listener = listener
        self._usage = _NOT_TOLD
        self._text = ""
        self._reader: AnswerReader | None = None
        self._sending: asyncio.Task[None] | None = None
        self._has_output = False
        self._refusals = 0
        self._was_dropped = False

    @property
    def usage(self) -> ev.UpstreamUsage:
        return self._reader.usage if self._reader else self._usage

    def take_text(self) -> str:
        """Returns the answer's text since the previous call."""
        text = self._text
        self._text = ""
        return self._reader.take_text() if self._reader else text

    def send(
        self,
        session: aiohttp.ClientSession,
        address: UpstreamAddress,
        kind: UpstreamKind,
        upstream_model: str,
    ) -> asyncio.Task[None]:
        """Starts a try, and returns the task that lasts until it has ended."""
        self.running_on = address.name
        self.end = self._reader = None
        self._usage = _NOT_TOLD
        self._sending = asyncio.create_task(self._try(session, address, kind, upstream_model))
        return self._sending

    def abort(self, outcome: ev.Outcome, reason: str) -> None:
        """Closes the connection, by which the upstream knows to stop."""
        # A client may leave as soon as it has the last chunk, before the response's end is read.
        self._end(self._end_of_answer() or CallEnd(outcome, reason))

    def give_up(self) -> None:
        """Ends a try on an upstream that hangs, as if its connection had broken."""
        self._end(self._end_of_answer() or _lost("stopped replying"))

    def detach(self) -> None:
        """Takes the request off its upstream, once the end of its try has been dealt with."""
        self.running_on = ""
        self.on_change = _ignore

    def _end(self, end: CallEnd) -> None:
        if self.end is None:
            self.end = end
            self.on_change(self)
        if self._sending is not None:
            self._sending.cancel()
            self._sending = None

    # One try.

    async def _try(
        self,
        session: aiohttp.ClientSession,
        address: UpstreamAddress,
        kind: UpstreamKind,
        model: str,
    ) -> None:
        task = self.task
        assert task.forwarded is not None
        response = None
        sent_s = self.loop.time()
        try:
            async with session.post(
                address.url + task.forwarded.route,
                data=build_body(task.forwarded, kind, model, task.caller, task.request_id),
                headers={**task.forwarded.headers, "content-type": "application/json"},
                allow_redirects=False,
            ) as response:
                if response.status == 200:
                    end = await self._pass_answer(response, kind, address.key)
                elif response.status == 502:
                    end = self._dropped("answered HTTP 502", self.loop.time() - sent_s < _AT_ONCE_S)
                else:
                    end = await self._pass_error(response, address)
        except (aiohttp.ClientConnectorError, aiohttp.ConnectionTimeoutError):
            end = CallEnd("failed", "upstream_lost", retry_after_s=_FIRST_PAUSE_S)
        except aiohttp.ClientError as error:
            is_unread = response is None and await _is_unread(
                session, address, error, self.loop.time() - sent_s
            )
            end = self._end_of_answer() or self._dropped("closed the connection", is_unread)
        except Exception as error:  # Whatever went wrong, the client may not be left waiting.
            # Only our own errors are sure to quote neither a prompt nor the upstream's key.
            cause = str(error) if isinstance(error, InferQueueError) else type(error).__name__
            end = CallEnd("failed", "upstream_lost", f"Forwarding the request failed: {cause}")
        self._sending = None
        self._end(end)

    async def _pass_answer(
        self, response: aiohttp.ClientResponse, kind: UpstreamKind, key: str
    ) -> CallEnd:
        task = self.task
        assert task.forwarded is not None
        reader = self._reader = AnswerReader(
            task.forwarded, kind, task.model, task.request_id, response.content_type, key
        )
        while data := await response.content.readany():
            if body := reader.feed(data):
                self._pass_on(body, response, reader.output_tokens)
        rest = reader.finish()
        end = self._end_of_answer()
        if end is None:
            return _lost("ended its response")
        if rest:
            self._pass_on(rest, response, reader.output_tokens)
        return end

    async def _pass_error(
        self, response: aiohttp.ClientResponse, address: UpstreamAddress
    ) -> CallEnd:
        status = response.status
        if status in (429, 503) and self._refusals < _MAX_REFUSALS:
            pause_s = min(_LONGEST_PAUSE_S, _FIRST_PAUSE_S * 2**self._refusals)
            with suppress(ValueError):
                asked_s = float(response.headers.get("retry-after", ""))
                pause_s = max(pause_s, min(asked_s, _LONGEST_RETRY_AFTER_S))
            self._refusals += 1
            refusal = status_error(address, status).cause
            return CallEnd("failed", "upstream_error", retry_after_s=pause_s, refusal=refusal)
        self._usage = _NOTHING_RAN
        if status < 400 or status in (401, 403):
            error = f"The upstream answered HTTP {status}. The operator must check its URL and key."
            return CallEnd("failed", "upstream_refused", error)
        body = b""
        while len(body) < _MAX_ERROR_BYTES and (data := await response.content.readany()):
            body += data
        self._pass_on(without_key(body, address.key, is_error=True), response)
        was_full = f'"message":"{_KV_CACHE_FULL}"'.encode() in body
        outcome: ev.Outcome = "rejected" if status < 500 else "failed"
        return CallEnd(outcome, "upstream_error", was_kv_cache_full=was_full)

    def _pass_on(self, body: bytes, response: aiohttp.ClientResponse, tokens: int = 0) -> None:
        if self._has_output:
            output = ForwardedOutput(body, tokens)
        else:
            self._has_output = True
            content_type = response.headers.get("content-type", "")
            output = ForwardedOutput(body, tokens, response.status, content_type)
        self._listener(RequestUpdate(forwarded=output))
        self.output_tokens = tokens
        self.on_change(self)

    def _end_of_answer(self) -> CallEnd | None:
        """Returns how the upstream has itself ended the answer, or None if it has not."""
        reader = self._reader
        if reader is not None and reader.error:
            was_full = reader.error == _KV_CACHE_FULL
            return CallEnd("failed", "upstream_error", was_kv_cache_full=was_full)
        if reader is not None and reader.is_complete:
            return CallEnd("completed", reader.finish_reason, called_tool=reader.called_tool)
        return None

    def _dropped(self, cause: str, is_unread: bool) -> CallEnd:
        if self._was_dropped or not is_unread:
            return _lost(cause)
        self._was_dropped = True
        return CallEnd("failed", "upstream_lost", retry_after_s=_FIRST_PAUSE_S)

    # After a restart, the old server goes on with the call, and the new one accounts for it.

    async def report_progress(self, id: int, send: Callable[[CallProgress], None]) -> None:
        """Keeps the next server informed until this try has ended."""
        has_ended = asyncio.Event()
        self.on_change = lambda call: has_ended.set() if call.end else None
        while self.end is None:
            send(CallProgress(id, self.output_tokens, self.usage, self.take_text(), None))
            with suppress(TimeoutError):
                async with asyncio.timeout(PROGRESS_INTERVAL_S):
                    await has_ended.wait()
        send(CallProgress(id, self.output_tokens, self.usage, self.take_text(), self.end))

    def apply_progress(self, progress: CallProgress) -> None:
        """Takes in what the previous server's `report_progress` has sent."""
        if self.end is None:
            self.output_tokens = progress.output_tokens
            self._usage = progress.usage
            self._text += progress.text
            self.end = progress.end
            self.on_change(self)


def _lost(cause: str) -> CallEnd:
    error = f"The upstream {cause} before the answer was complete."
    return CallEnd("failed", "upstream_lost", error)


async def _is_unread(
    session: aiohttp.ClientSession, address: UpstreamAddress, error: Exception, elapsed_s: float
) -> bool:
    """Returns whether a request whose connection broke with no reply had not reached the server.

    When a process dies, the kernel resets the connections that have unread data, and closes the
    others normally. Something that still listens may be a proxy, of which only the time tells.
    """
    if isinstance(error.__cause__ or error, aiohttp.ClientConnectionResetError):
        return True  # The connection was closed before the whole request could be written.
    url = address.url + "/v1/models"
    try:
        async with asyncio.timeout(1), session.get(url, allow_redirects=False):
            pass
    except aiohttp.ClientConnectorError:
        return isinstance(error, OSError) and error.errno in (errno.ECONNRESET, errno.EPIPE)
    except (aiohttp.ClientError, TimeoutError):
        pass
    return elapsed_s < _AT_ONCE_S


def _ignore(call: UpstreamCall) -> None:
    pass
