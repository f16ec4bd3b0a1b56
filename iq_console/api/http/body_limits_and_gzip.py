"""Defines the size limits of a request's body, and decompresses a gzip or deflate body."""

from __future__ import annotations

import string
import zlib
from collections.abc import AsyncIterator
from contextlib import suppress

import anyio
from starlette.requests import Request

from iq_console.api.errors import ApiError

# A body up to this size is read at once. A larger one must wait for memory and for its turn.
SMALL_BODY_BYTES = 32 << 10
MAX_BODY_BYTES = 4 << 20
# A body that is mostly base64 may be this many times larger, because base64 is cheap to parse.
_BASE64_DISCOUNT = 8
MAX_BODY_BYTES_WITH_IMAGES = MAX_BODY_BYTES * _BASE64_DISCOUNT

_BASE64_ALPHABET = (string.ascii_letters + string.digits + "+/=").encode()


def body_too_large_error() -> ApiError:
    limits = f"{MAX_BODY_BYTES >> 20} MiB, or {MAX_BODY_BYTES_WITH_IMAGES >> 20} MiB with images"
    return ApiError(413, f"The body is over {limits}.", "request_too_large")


def discounted_size(data: bytes | bytearray) -> int:
    """Returns the size of some JSON for the request size limit, with base64 data discounted.

    The discount lets a body of images be larger than a body of text. The JSON is not parsed: the
    amount of ordinary text is estimated as four times the bytes outside base64's alphabet.
    """
    text_bytes = 4 * len(data.translate(None, _BASE64_ALPHABET))
    return min(len(data), max(len(data) // _BASE64_DISCOUNT, text_bytes))


async def decompressed_chunks(request: Request) -> AsyncIterator[bytes]:
    """Yields a request's body in chunks, decompressed as its Content-Encoding header says.

    A compressed body is expanded a little at a time, so the size limits stop a decompression bomb.
    """
    encoding = request.headers.get("content-encoding", "").strip().lower()
    if encoding in ("", "identity"):
        async for chunk in request.stream():
            yield chunk
        return
    if encoding not in ("gzip", "x-gzip", "deflate"):
        message = f"Content-Encoding {encoding[:20]!r} is not read. Send gzip, or a plain body."
        raise ApiError(415, message, "unsupported_encoding", headers={"accept-encoding": "gzip"})

    inflater = zlib.decompressobj(zlib.MAX_WBITS | 32)  # 32 accepts a gzip or a zlib header.
    received_bytes = 0
    with suppress(zlib.error):
        async for chunk in request.stream():
            received_bytes += len(chunk)
            if received_bytes > MAX_BODY_BYTES_WITH_IMAGES:
                raise body_too_large_error()
            compressed = chunk
            while expanded := inflater.decompress(compressed, SMALL_BODY_BYTES):
                compressed = inflater.unconsumed_tail
                yield expanded
                await anyio.lowlevel.checkpoint()
        if inflater.eof and not inflater.unused_data:
            return
    raise ApiError(400, f"The body is not one whole stream of {encoding}.", "invalid_encoding")
