"""Shares out the work before the queue: holding bodies, tokenizing, and compiling grammars.

Each key has its own places and its own two threads, so nobody waits behind another key's work.
"""

from __future__ import annotations

import string
import time
import zlib
from collections import defaultdict
from collections.abc import AsyncIterator, Callable
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from typing import TypeVar
from weakref import WeakValueDictionary

import anyio
from starlette.requests import ClientDisconnect, Request

from iq_console.api.errors import ApiError, retry_after

MAX_BODY_BYTES = 4 << 20
_WITH_IMAGES = 8  # times as much, where a model sees
_BASE64 = (string.ascii_letters + string.digits + "+/=").encode()
SMALL_BYTES = 32 << 10
LARGE_BODIES, _A_PERSON = 8, 2
_UPLOAD_S, _PLACE_WAIT_S = 30.0, 60.0
_FREE_WORK_S = 0.05  # no rest follows less than this
_REMEMBERED = 4096

Made = TypeVar("Made")


def _too_large(limit: int) -> ApiError:
    with_images = f", or {limit >> 20} MiB with images" * (limit > MAX_BODY_BYTES)
    message = f"The body is over {MAX_BODY_BYTES >> 20} MiB{with_images}."
    return ApiError(413, message, "request_too_large")


def weight(data: bytes | bytearray) -> int:
    """The size of JSON that holds images. Base64 counts for little, since it parses at once."""
    others = len(data.translate(None, _BASE64))
    return min(len(data), max(len(data) // _WITH_IMAGES, 4 * others))


async def _expanded(request: Request, limit: int) -> AsyncIterator[bytes]:
    """A little at a time, so that a compressed body meets every limit as a plain one does."""
    encoding = request.headers.get("content-encoding", "").strip().lower()
    if encoding in ("", "identity"):
        async for chunk in request.stream():
            yield chunk
        return
    if encoding not in ("gzip", "x-gzip", "deflate"):
        message = f"Content-Encoding {encoding[:20]!r} is not read. Send gzip, or a plain body."
        raise ApiError(415, message, "unsupported_encoding", headers={"accept-encoding": "gzip"})
    inflater, sent = zlib.decompressobj(zlib.MAX_WBITS | 32), 0
    with suppress(zlib.error):
        async for chunk in request.stream():
            if (sent := sent + len(chunk)) > limit:
                raise _too_large(limit)
            rest = chunk
            while more := inflater.decompress(rest, SMALL_BYTES):
                rest = inflater.unconsumed_tail
                yield more
        if inflater.eof and not inflater.unused_data:
            return
    raise ApiError(400, f"The body is not one whole stream of {encoding}.", "invalid_encoding")


class _Bench:
    """One piece of work at a time. Whoever has had least of its time goes next."""

    def __init__(self) -> None:
        self.thread = anyio.CapacityLimiter(1)
        self.rests_until_s = 0.0
        self._spent_s: defaultdict[str, float] = defaultdict(float)
        self._waiting: list[tuple[str, anyio.Event]] = []
        self._busy = False

    @asynccontextmanager
    async def turn(self, tenant: str) -> AsyncIterator[None]:
        place = (tenant, anyio.Event())
        self._waiting.append(place)
        self._call_next()
        began = time.monotonic()
        try:
            await place[1].wait()
            began = time.monotonic()
            yield
        finally:
            if place[1].is_set():
                self._spent_s[tenant] += time.monotonic() - began
                self._busy = False
            else:
                self._waiting.remove(place)
            self._call_next()

    def _call_next(self) -> None:
        if self._busy:
            return
        if not self._waiting or len(self._spent_s) > _REMEMBERED:
            self._spent_s.clear()
        if self._waiting:
            place = min(self._waiting, key=lambda place: self._spent_s[place[0]])
            self._waiting.remove(place)
            self._busy = True
            place[1].set()


class Intake:
    """One key's. Only the event loop calls it."""

    def __init__(self) -> None:
        self._large_bodies = anyio.Semaphore(LARGE_BODIES)
        self._persons: WeakValueDictionary[str, anyio.Semaphore] = WeakValueDictionary()
        self._benches = {False: _Bench(), True: _Bench()}  # by whether the body is large

    async def take(
        self,
        request: Request,
        tenant: str,
        prepare: Callable[[bytearray], Made],
        rivals: Callable[[], int],
        images: bool = False,
    ) -> tuple[Made, float]:
        """What `prepare` makes of the body, and the seconds that it took.

        The work takes a core and the GIL from the model. So after it the key rests as long, for
        each of the `rivals`: the other keys that have anything in flight.
        """
        async with AsyncExitStack() as held:
            body = await self._read(request, tenant, held, images)
            bench = self._benches[len(body) > SMALL_BYTES]
            waited_from = time.monotonic()
            async with bench.turn(tenant):
                while rivals() and (rest_s := bench.rests_until_s - time.monotonic()) > 0:
                    await anyio.sleep(min(rest_s, 0.1))
                began = time.monotonic()
                if began - waited_from > _FREE_WORK_S and await request.is_disconnected():
                    raise ClientDisconnect
                try:
                    made = await anyio.to_thread.run_sync(prepare, body, limiter=bench.thread)
                finally:
                    spent_s = time.monotonic() - began
                    if spent_s > _FREE_WORK_S:
                        bench.rests_until_s = time.monotonic() + spent_s * max(1, rivals())
        return made, spent_s

    async def _read(
        self, request: Request, tenant: str, held: AsyncExitStack, images: bool
    ) -> bytearray:
        limit = MAX_BODY_BYTES * (_WITH_IMAGES if images else 1)
        if int(request.headers.get("content-length", 0)) > limit:
            raise _too_large(limit)
        body = bytearray()
        with anyio.move_on_after(_UPLOAD_S) as upload:
            async for chunk in _expanded(request, limit):
                grows_large = len(body) <= SMALL_BYTES < len(body) + len(chunk)
                body += chunk
                if len(body) > limit:
                    raise _too_large(limit)
                if grows_large:
                    left_s, upload.deadline = upload.deadline - anyio.current_time(), float("inf")
                    await self._hold_a_large_body(tenant, held)
                    upload.deadline = anyio.current_time() + left_s
            if len(body) > MAX_BODY_BYTES < weight(body):
                raise _too_large(limit)
            return body
        raise ApiError(408, f"The body took over {_UPLOAD_S:g} s to arrive.", "timeout")

    async def _hold_a_large_body(self, tenant: str, held: AsyncExitStack) -> None:
        """Until there is a place, the rest of it is left unread."""
        with anyio.move_on_after(_PLACE_WAIT_S):
            if "/" in tenant:  # one of a key's people
                own = self._persons.setdefault(tenant, anyio.Semaphore(_A_PERSON))
                await held.enter_async_context(own)
            await held.enter_async_context(self._large_bodies)
            return
        message = f"This key may send {LARGE_BODIES} large bodies at once. Try again in 1 s."
        raise ApiError(429, message, "rate_limit_exceeded", headers=retry_after(1))
