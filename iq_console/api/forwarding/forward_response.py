"""Sends an upstream's response to its client, with our wait notices before it and errors after."""

from __future__ import annotations

from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import suppress

import anyio
import msgspec
from starlette.datastructures import Headers
from starlette.responses import Response

from iq_console.api.dialect_interface import Dialect, ResponseFormatter, is_codex
from iq_console.api.errors import ApiError, error_from_result
from iq_console.api.forwarding.own_chunks import error_chunk, wait_notice_chunk
from iq_console.api.http.json_encoding import EVENT_STREAM, Json
from iq_console.api.submit_and_receive import Generation
from scheduler.serving.requests.request_state import ForwardedOutput, RequestResult
from scheduler.upstream.routes import Route

# Once a stream has started, an error can no longer have its own status. So a stream starts early
# only if its request is still in our queue after a second, or the upstream is silent for so many.
_MAX_SILENT_SECONDS = 10
_MAX_QUOTED_BYTES = 500


def missing_route_error(route: Route, model: str) -> ApiError:
    """Returns the error for a route that a model's upstream lacks."""
    message = (
        f"The server that runs {model} has no route {route.path}, and requests are not translated "
        "for it. Use a route that it has, such as /v1/chat/completions."
    )
    return ApiError(404, message, "unknown_url")


def raise_if_route_is_missing(status: int, body: bytes, route: Route, model: str) -> None:
    """Replaces an upstream's bare "Not Found". Its own 404 for a model, or its 501, says more."""
    if status in (404, 405) and b"model" not in body.lower():
        raise missing_route_error(route, model)


class ForwardedFormatter(ResponseFormatter):
    """Passes on the bytes of an upstream's response as they come."""

    def __init__(
        self, route: Route, dialect: Dialect, request_headers: Headers, generation: Generation
    ) -> None:
        self.stream_content_type = "application/x-ndjson" if route.api == "ollama" else EVENT_STREAM
        self._route = route
        self._dialect = dialect
        self._is_codex = is_codex(request_headers)
        self._generation = generation
        self._head: ForwardedOutput | None = None  # This is the part that has the status.
        self._unsent: list[bytes] = []
        self._result: RequestResult | None = None

    async def response_unless_streaming(
        self, wait_notice: Callable[[], Awaitable[Json]]
    ) -> Response | None:
        """Returns the upstream's whole response, or None once a stream is to start.

        It raises an `ApiError` if the request ends without a response from the upstream.
        """
        if self._generation.tasks[0].streams:
            for _ in range(_MAX_SILENT_SECONDS):
                with anyio.move_on_after(1):
                    await self._wait_for_head()
                if self._head or self._result or await wait_notice():
                    break
            if self._head and self._head.status == 200:
                self.stream_content_type = self._head.content_type or self.stream_content_type
                return None
            if not (self._head or self._result):
                return None
        head, body = await self._read_to_end()
        return Response(body, head.status, media_type=head.content_type or None)

    async def stream(self) -> AsyncIterator[bytes]:
        has_started = False
        try:
            await self._wait_for_head()
            if self._head is None or self._head.status != 200:
                fields = _error_fields(*await self._read_to_end())
                yield error_chunk(self._route, fields, self._generation.id, has_started)
                return
            has_started = True
            while self._unsent or self._result is None:
                if not self._unsent:
                    await self._read()
                chunk = b"".join(self._unsent)
                self._unsent.clear()
                if chunk:
                    yield chunk
            self._raise_if_failed()
        except ApiError as error:
            fields = msgspec.json.decode(self._dialect.error_response(error, Headers()).body)
            yield error_chunk(self._route, fields, self._generation.id, has_started)

    def keep_alive_chunk(self, wait_notice: Json) -> bytes:
        if self._head is not None:  # The answer has started, and the rest is the upstream's own.
            return b""
        generation = self._generation
        return wait_notice_chunk(
            self._route, wait_notice, generation.model, generation.id, self._is_codex
        )

    async def _read(self) -> None:
        for update in await self._generation.take_updates():
            if update.forwarded is not None:
                self._head = self._head or update.forwarded
                self._unsent.append(update.forwarded.body)
            self._result = self._result or update.result

    async def _wait_for_head(self) -> None:
        while self._head is None and self._result is None:
            await self._read()

    async def _read_to_end(self) -> tuple[ForwardedOutput, bytes]:
        """Returns the first part of the upstream's response, and its whole body."""
        while self._result is None:
            await self._read()
        self._raise_if_failed()
        if self._head is None:
            raise ApiError(502, "The upstream sent an empty response.", "upstream_error")
        body = b"".join(self._unsent)
        raise_if_route_is_missing(self._head.status, body, self._route, self._generation.model)
        return self._head, body

    def _raise_if_failed(self) -> None:
        """Raises for a failure, unless the upstream's own response tells the client of it."""
        result = self._result
        if result and result.outcome != "completed" and result.reason != "upstream_error":
            raise error_from_result(result, self._generation.model)


def _error_fields(head: ForwardedOutput, body: bytes) -> Json:
    """Returns an upstream's error response if it can end a stream, or raises one that quotes it."""
    with suppress(ValueError, RecursionError):
        fields = msgspec.json.decode(body, type=Json)
        if fields.get("error"):
            return fields
    text = body[:_MAX_QUOTED_BYTES].decode(errors="replace")
    raise ApiError(head.status, f"The upstream answered: {text}")
