"""Sends a large JSON response in pieces, since encoding it in one call would stop every stream."""

from __future__ import annotations

import asyncio
from collections.abc import Iterable, Iterator, Mapping
from functools import partial
from typing import Any

import msgspec
from starlette.datastructures import Headers
from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send

_CHUNK_BYTES = 256 << 10
_ITEMS_AT_ONCE = 32  # A list of at most this many, such as the choices, may have large items.


def raw_json(value: Any) -> msgspec.Raw:
    """A value that is encoded now, and only copied when the response around it is."""
    return msgspec.Raw(msgspec.json.encode(value))


def json_pieces(value: Any) -> Iterator[bytes]:
    """Joined, the pieces are what `msgspec.json.encode` gives. Keys must be strings."""
    if isinstance(value, dict) and value:
        for number, (name, item) in enumerate(value.items()):
            yield (b"," if number else b"{") + msgspec.json.encode(name) + b":"
            yield from json_pieces(item)
        yield b"}"
    elif isinstance(value, list) and len(value) > _ITEMS_AT_ONCE:
        for start in range(0, len(value), _ITEMS_AT_ONCE):
            items = msgspec.json.encode(value[start : start + _ITEMS_AT_ONCE])
            yield (b"," if start else b"[") + items[1:-1]
        yield b"]"
    elif isinstance(value, list) and value:
        for number, item in enumerate(value):
            yield b"," if number else b"["
            yield from json_pieces(item)
        yield b"]"
    else:
        yield msgspec.json.encode(value)


def large_json_response(body: Any, headers: Mapping[str, str]) -> ASGIApp:
    """It has no Content-Length, since each chunk is encoded only when the client can take it."""
    head = Headers({**headers, "content-type": "application/json"})
    return partial(_send, 200, head, json_pieces(body))


def in_chunks(response: Response) -> ASGIApp:
    """The same response. A client that reads slowly then has no copy of it in its buffer."""
    return partial(_send, response.status_code, response.headers, [response.body])


async def _send(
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
