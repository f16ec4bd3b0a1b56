"""Sends a large JSON response in chunks. Encoding it in one call would stall every other stream."""

from __future__ import annotations

import asyncio
from collections.abc import Iterable, Iterator, Mapping
from functools import partial
from typing import Any

import msgspec
from starlette.datastructures import Headers
from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send

# The event loop gets a turn after each chunk of this size.
_CHUNK_BYTES = 256 << 10
# A longer list is encoded this many items at a time. A shorter one, such as a list of choices,
# may have large items, so each of its items is split further.
_ITEMS_PER_PIECE = 32


def json_pieces(value: Any) -> Iterator[bytes]:
    """Yields a value's JSON in small pieces, which join to what `msgspec.json.encode` returns.

    The keys of all dicts in the value must be strings.
    """
    if isinstance(value, dict) and value:
        separator = b"{"
        for name, item in value.items():
            yield separator + msgspec.json.encode(name) + b":"
            yield from json_pieces(item)
            separator = b","
        yield b"}"
    elif isinstance(value, list) and len(value) > _ITEMS_PER_PIECE:
        separator = b"["
        for start in range(0, len(value), _ITEMS_PER_PIECE):
            in_brackets = msgspec.json.encode(value[start : start + _ITEMS_PER_PIECE])
            yield separator + in_brackets[1:-1]
            separator = b","
        yield b"]"
    elif isinstance(value, list) and value:
        separator = b"["
        for item in value:
            yield separator
            yield from json_pieces(item)
            separator = b","
        yield b"]"
    else:
        yield msgspec.json.encode(value)


def chunked_json_response(body: Any, headers: Mapping[str, str]) -> ASGIApp:
    """Returns a JSON response that encodes each chunk only when the client is ready for it.

    The response therefore has no Content-Length.
    """
    all_headers = Headers({**headers, "content-type": "application/json"})
    return partial(_send_pieces, 200, all_headers, json_pieces(body))


def send_in_chunks(response: Response) -> ASGIApp:
    """Sends an encoded response in chunks, so that it is not copied whole for a slow client."""
    return partial(_send_pieces, response.status_code, response.headers, [response.body])


async def _send_pieces(
    status: int,
    headers: Headers,
    pieces: Iterable[bytes | memoryview],
    scope: Scope,
    receive: Receive,
    send: Send,
) -> None:
    await send({"type": "http.response.start", "status": status, "headers": headers.raw})
    chunk = bytearray()
    for piece in pieces:
        for start in range(0, len(piece), _CHUNK_BYTES):
            chunk += piece[start : start + _CHUNK_BYTES]
            if len(chunk) >= _CHUNK_BYTES:
                await send({"type": "http.response.body", "body": bytes(chunk), "more_body": True})
                await asyncio.sleep(0)
                chunk.clear()
    await send({"type": "http.response.body", "body": bytes(chunk)})
