"""Encodes JSON as whole responses, as lines of NDJSON, and as server-sent events."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import msgspec
from starlette.responses import Response

Json = dict[str, Any]
EVENT_STREAM = "text/event-stream; charset=utf-8"
# JSON allows these characters in a string, but clients such as httpx split lines at them.
_UNICODE_LINE_BREAKS = "\u0085\u2028\u2029"


def json_response(
    body: Any, status: int = 200, headers: Mapping[str, str] | None = None
) -> Response:
    return Response(msgspec.json.encode(body), status, headers, "application/json")


def json_line(data: Json) -> bytes:
    """Encodes an object as exactly one line of a stream, with Unicode's line breaks escaped."""
    line = msgspec.json.encode(data)
    if not line.isascii():
        for line_break in _UNICODE_LINE_BREAKS:
            line = line.replace(line_break.encode(), rb"\u%04x" % ord(line_break))
    return line + b"\n"


def sse_event(data: Json, name: str | None = None) -> bytes:
    """Encodes an object as one server-sent event, with an `event:` line if it has a name."""
    name_line = f"event: {name}\n".encode() if name else b""
    return b"%sdata: %s\n" % (name_line, json_line(data))


def pre_encoded(value: Any) -> msgspec.Raw:
    """Encodes a value now, so that encoding the response around it only copies the bytes."""
    return msgspec.Raw(msgspec.json.encode(value))
