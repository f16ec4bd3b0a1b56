"""What a protocol must say of itself. The rest of the API knows no protocol."""

from __future__ import annotations

from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any, NamedTuple

import msgspec
from starlette.datastructures import Headers
from starlette.requests import Request
from starlette.responses import Response

from iq_console.api.access.credential_headers import Credential
from iq_console.api.errors import ApiError
from iq_console.api.generation import Generation, GenerationRequest
from scheduler.serving.service import Service
from scheduler.task import Caller

Json = dict[str, Any]
EVENT_STREAM = "text/event-stream; charset=utf-8"


def json_line(data: Json) -> bytes:
    """Encode one line of a stream. Clients such as httpx split lines at Unicode's breaks too."""
    line = msgspec.json.encode(data)
    if not line.isascii():
        for line_break in "\u0085\u2028\u2029":
            line = line.replace(line_break.encode(), rb"\u%04x" % ord(line_break))
    return line + b"\n"


def sse(data: Json, event: str | None = None) -> bytes:
    name = f"event: {event}\n".encode() if event else b""
    return b"%sdata: %s\n" % (name, json_line(data))


def timestamp(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, UTC).isoformat().replace("+00:00", "Z")


class ResponseFormatter:
    """How one endpoint words a generation."""

    stream_type = EVENT_STREAM

    async def whole(self) -> Any:
        raise NotImplementedError

    def stream(self) -> AsyncIterator[bytes]:
        raise NotImplementedError

    def ping(self) -> bytes:
        """What its clients take for a sign of life, in a stream that is silent."""
        return b": waiting\n\n"


@dataclass(frozen=True)
class RequestContext:
    """A request that has been let in."""

    request: Request
    body: bytearray
    caller: Caller
    service: Service
    active: Mapping[str, Generation]  # everyone's, by id


class PreparedRequest(NamedTuple):
    wanted: GenerationRequest
    wording: Callable[[Generation], ResponseFormatter]


class Endpoint(NamedTuple):
    method: str
    path: str
    # It runs on a thread of its key's, under the key's limits, unless it is `light`.
    handle: Callable[[RequestContext], PreparedRequest | Response]
    light: bool = False  # it reads no body and does next to no work


@dataclass(frozen=True)
class Dialect:
    claims: Callable[[str, Headers], bool]  # whether a request to a path is in this protocol
    endpoints: Callable[[], Sequence[Endpoint]]  # anew for each server
    credentials: Sequence[Credential]
    refuse: Callable[[ApiError, Headers], Response]
    unknown_route: str  # what to do instead
