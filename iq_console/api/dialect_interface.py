"""Defines the interface between `app.py` and the dialects, which are the APIs that clients speak.

A `Dialect` lists its `Endpoint`s. An endpoint's handler takes a `RequestContext`, and returns
either a finished response or a `PreparedRequest`, which has work for the model and a
`ResponseFormatter` for the result. No code outside `dialects/` knows any one dialect.
"""

from __future__ import annotations

from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from starlette.datastructures import Headers
from starlette.requests import Request
from starlette.responses import Response

from iq_console.api.access.allowed_models import restrict_catalog
from iq_console.api.access.credential_headers import CredentialReader
from iq_console.api.errors import ApiError
from iq_console.api.http.json_encoding import EVENT_STREAM, Json, json_line
from iq_console.api.stored_responses.store import ResponseStore
from iq_console.api.submit_and_receive import ActiveRequest, Generation, GenerationRequest
from scheduler.serving.registry.catalog import ModelCatalog
from scheduler.serving.service import Service
from scheduler.task import Caller


def is_codex(request_headers: Headers) -> bool:
    """Whether a request is from the Codex CLI, which needs its own errors and keep-alives."""
    return request_headers.get("originator", "").lower().startswith("codex")


class ResponseFormatter:
    """Formats the model's output for one request, in the response format of one endpoint."""

    stream_content_type = EVENT_STREAM

    async def full_response(self) -> Any:
        """Returns the JSON body for a request that does not stream."""
        raise NotImplementedError

    def stream(self) -> AsyncIterator[bytes]:
        """Yields the chunks of a streamed response. A failure is reported in the last chunk."""
        raise NotImplementedError

    def keep_alive_chunk(self, wait_notice: Json) -> bytes:
        """Returns a chunk that keeps the client from timing out while a stream has no tokens.

        It carries the fields of `wait_notice`, which is empty unless the request is in the queue.
        By default it is a comment, since clients take any `data:` chunk for the answer's start.
        """
        if wait_notice:
            return b": waiting %s\n" % json_line(wait_notice)
        return b": waiting\n\n"


@dataclass(frozen=True)
class RequestContext:
    """What a route's handler is given: the HTTP request, its body, its sender and the scheduler."""

    request: Request
    body: bytearray
    caller: Caller
    service: Service
    active_generations: Mapping[str, ActiveRequest]  # These are all tenants', by request id.
    responses: ResponseStore
    allowed_models: Sequence[str] | None = None  # These are the API key's, if it has a list.

    @property
    def catalog(self) -> ModelCatalog:
        """The models that the sender may see and use. No handler may read the service's own."""
        return restrict_catalog(self.service.catalog, self.allowed_models)


class PreparedRequest(NamedTuple):
    """A parsed request that needs the model: its tokenized prompts and its response formatter."""

    generation_request: GenerationRequest
    make_formatter: Callable[[Generation], ResponseFormatter]


Handler = Callable[[RequestContext], PreparedRequest | Response]


class Endpoint(NamedTuple):
    """One HTTP route, with the function that handles it.

    The handler normally runs on a thread of the sender's tenant, under the API key's rate limits. A
    `lightweight` handler reads no body and never blocks, so it runs on the event loop, may be a
    coroutine, and is not rate limited.
    """

    method: str
    path: str
    handler: Handler | Callable[[RequestContext], Awaitable[Response]]
    lightweight: bool = False


@dataclass(frozen=True)
class Dialect:
    """One API that the server speaks, such as OpenAI's or Ollama's."""

    # Says whether a request with this path and these headers belongs to the dialect.
    matches: Callable[[str, Headers], bool]
    # Is called once for each server, since some endpoints keep state.
    make_endpoints: Callable[[], Sequence[Endpoint]]
    # Read the headers in which the dialect's clients send an API key.
    credential_readers: Sequence[CredentialReader]
    # Formats an error, given the request's headers.
    error_response: Callable[[ApiError, Headers], Response]
    # Is added to a 404, to name the routes that do exist.
    unknown_route_hint: str
