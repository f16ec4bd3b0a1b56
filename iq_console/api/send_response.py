"""Sends a request's response, whole or as a stream, and cancels it if the client disconnects."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any

import anyio
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Receive, Scope, Send

from iq_console.api.dialect_interface import ResponseFormatter
from iq_console.api.errors import ApiError, release_frames
from iq_console.api.forwarding.forward_response import ForwardedFormatter
from iq_console.api.http.chunked_json import chunked_json_response, send_in_chunks
from iq_console.api.http.json_encoding import json_response
from iq_console.api.queue_positions import QueuePositions
from iq_console.api.submit_and_receive import ActiveRequest, Generation

# A stream is never silent for longer than this, even while its request waits in the queue.
KEEP_ALIVE_S = 2.0
# A whole response of this size is formatted on its tenant's thread, and not on the event loop.
_LARGE_RESPONSE_BYTES = 256 << 10
# A stream that has fallen behind lets the other streams run after sending this much.
_MAX_BURST_BYTES = 16 << 10


class ResponseSender:
    """The ASGI application that sends a submitted request's output to its client.

    While it runs, the request is listed in `active_generations`, so that its tenant can see it in
    /v1/queue and cancel it.
    """

    def __init__(
        self,
        generation: Generation,
        formatter: ResponseFormatter,
        error_response: Callable[[ApiError], ASGIApp],
        run_on_thread: Callable[[Callable[[], Any]], Awaitable[tuple[Any, float]]],
        active_generations: dict[str, ActiveRequest],
        queue_positions: QueuePositions,
    ) -> None:
        self._generation = generation
        self._formatter = formatter
        self._error_response = error_response
        self._run_on_thread = run_on_thread
        self._active_generations = active_generations
        self._queue_positions = queue_positions

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        generation = self._generation
        self._active_generations[generation.id] = generation
        try:
            async with anyio.create_task_group() as task_group:
                task_group.start_soon(_cancel_on_disconnect, receive, task_group.cancel_scope)
                await self._respond(scope, receive, send)
                task_group.cancel_scope.cancel()
        finally:
            generation.close()
            del self._active_generations[generation.id]

    async def _respond(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Sends the stream, the whole response, or an error.

        A stream starts only once the scheduler has accepted the request, so that a full queue can
        still be answered with a 429.
        """
        response: ASGIApp | None = None
        try:
            if isinstance(self._formatter, ForwardedFormatter):
                response = await self._forwarded_response(self._formatter)
            else:
                await self._generation.wait_until_accepted()
                if not self._generation.tasks[0].streams:
                    response = await self._build_full_response()
        except ApiError as error:
            release_frames(error)
            error.headers |= self._headers()
            response = self._error_response(error)
        except ClientDisconnect:
            return
        if response is None:
            await self._send_stream(send)
        else:
            await response(scope, receive, send)

    async def _send_stream(self, send: Send) -> None:
        """Sends the formatter's chunks as they come, and a keep-alive chunk during each silence."""
        formatter = self._formatter
        headers = self._headers() | {
            "content-type": formatter.stream_content_type,
            "cache-control": "no-cache",
            "x-accel-buffering": "no",  # Otherwise nginx would hold the chunks back.
        }
        raw_headers = [(name.encode(), value.encode()) for name, value in headers.items()]
        await send({"type": "http.response.start", "status": 200, "headers": raw_headers})
        is_silent = True

        async def send_keep_alives() -> None:
            nonlocal is_silent
            while True:
                is_silent = True
                await anyio.sleep(KEEP_ALIVE_S / 2)
                if not is_silent:
                    continue
                notice = await self._queue_positions.wait_notice(self._generation)
                if is_silent:  # Meanwhile the answer may have started, or even ended.
                    ping = formatter.keep_alive_chunk(notice)
                    await send({"type": "http.response.body", "body": ping, "more_body": True})

        # A task group would leave this frame, and so the request, in a reference cycle.
        keep_alive_task = asyncio.create_task(send_keep_alives())
        burst_bytes = 0
        try:
            # For a chat completion, this is `ChoicesFormatter.stream`, in `chat_completions.py`. It
            # formats the output that `Generation.deltas` yields.
            async for chunk in formatter.stream():
                is_silent = False
                await send({"type": "http.response.body", "body": chunk, "more_body": True})
                burst_bytes += len(chunk)
                if burst_bytes > _MAX_BURST_BYTES:
                    burst_bytes = 0
                    await asyncio.sleep(0)
        finally:
            keep_alive_task.cancel()
        await send({"type": "http.response.body", "body": b""})

    async def _build_full_response(self) -> ASGIApp:
        """Waits for every answer to finish, and returns the response of a non-streaming request."""
        generation = self._generation
        formatter = self._formatter
        await generation.wait_until_finished()
        headers = self._headers_with_timing()
        if generation.unsent_bytes.size < _LARGE_RESPONSE_BYTES:
            body = await formatter.full_response()
            return json_response(body, headers=headers)
        body, _ = await self._run_on_thread(lambda: asyncio.run(formatter.full_response()))
        return chunked_json_response(body, headers)

    async def _forwarded_response(self, formatter: ForwardedFormatter) -> ASGIApp | None:
        """Returns an upstream's whole response, or None if it is to be streamed."""
        wait_notice = partial(self._queue_positions.wait_notice, self._generation)
        response = await formatter.response_unless_streaming(wait_notice)
        if response is None:
            return None
        response.headers.update(self._headers_with_timing())
        return send_in_chunks(response)

    def _headers_with_timing(self) -> dict[str, str]:
        timing = self._generation.queue_timing()
        return self._headers() | {
            "x-wait-seconds": str(timing["wait_s"]),
            "x-service-seconds": str(timing["service_s"]),
        }

    def _headers(self) -> dict[str, str]:
        generation = self._generation
        return generation.reservation.rate_limiter.response_headers() | {
            "x-request-id": generation.id,  # OpenAI's clients read this header.
            "request-id": generation.id,  # Anthropic's clients read this header.
            "x-inferqueue-class": generation.tasks[0].caller.service_class,
        }


async def _cancel_on_disconnect(receive: Receive, cancel_scope: anyio.CancelScope) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
    cancel_scope.cancel()
