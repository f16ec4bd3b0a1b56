"""Shares out the work around the queue: holding bodies, tokenizing, decoding images, compiling
grammars, and writing large responses.

Each tenant has its own places and its own three threads, so nobody waits behind another's work.
"""

from __future__ import annotations

import string
import time
import traceback
import zlib
from collections import defaultdict
from collections.abc import AsyncIterator, Callable
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from functools import partial
from typing import TypeVar
from weakref import WeakValueDictionary

import anyio
from starlette.requests import ClientDisconnect, Request

from iq_console.api.access.resource_quotas import QuotaClaim
from iq_console.api.errors import ApiError, retry_after
from scheduler.errors import ModelError

MAX_BODY_BYTES = 4 << 20
_WITH_IMAGES = 8  # times as much
_MAX_WITH_IMAGES = MAX_BODY_BYTES * _WITH_IMAGES
_BASE64 = (string.ascii_letters + string.digits + "+/=").encode()
SMALL_BYTES = 32 << 10
MAX_LARGE_BODIES = 8
_A_PERSON = 2
_UPLOAD_S = 30.0
_LARGE_BODY_WAIT_S = 60.0
_MODEL_WAIT_S = 60.0
_FREE_WORK_S = 0.05  # no rest follows less than this
_REMEMBERED = 4096

Made = TypeVar("Made")


def release_frames(error: BaseException | None) -> None:
    """Free the variables of every call that an error, and its causes, came through.

    An error that came from a thread is in a reference cycle with its future. Its frames hold the
    request's body, which would then stay in memory until a full garbage collection.
    """
    while error is not None:
        traceback.clear_frames(error.__traceback__)
        error = error.__context__


def _too_large() -> ApiError:
    limits = f"{MAX_BODY_BYTES >> 20} MiB, or {_MAX_WITH_IMAGES >> 20} MiB with images"
    message = f"The body is over {limits}."
    return ApiError(413, message, "request_too_large")


def over_request_quota(memory: QuotaClaim) -> ApiError:
    message = (
        f"This key's requests may hold {memory.quota.limit / 2**20:g} MiB at once, and each person "
        "behind it a quarter of that. Try again in 5 s."
    )
    return ApiError(429, message, "rate_limit_exceeded", headers=retry_after(5))


def weight(data: bytes | bytearray) -> int:
    """The size of JSON that holds images. Base64 counts for little, since it parses at once."""
    others = len(data.translate(None, _BASE64))
    return min(len(data), max(len(data) // _WITH_IMAGES, 4 * others))


async def _expanded(request: Request) -> AsyncIterator[bytes]:
    """A little at a time, so that a compressed body meets every limit as a plain one does."""
    encoding = request.headers.get("content-encoding", "").strip().lower()
    if encoding in ("", "identity"):
        async for chunk in request.stream():
            yield chunk
        return
    if encoding not in ("gzip", "x-gzip", "deflate"):
        message = f"Content-Encoding {encoding[:20]!r} is not read. Send gzip, or a plain body."
        raise ApiError(415, message, "unsupported_encoding", headers={"accept-encoding": "gzip"})
    inflater = zlib.decompressobj(zlib.MAX_WBITS | 32)
    sent = 0
    with suppress(zlib.error):
        async for chunk in request.stream():
            if (sent := sent + len(chunk)) > _MAX_WITH_IMAGES:
                raise _too_large()
            rest = chunk
            while more := inflater.decompress(rest, SMALL_BYTES):
                rest = inflater.unconsumed_tail
                yield more
                await anyio.lowlevel.checkpoint()
        if inflater.eof and not inflater.unused_data:
            return
    raise ApiError(400, f"The body is not one whole stream of {encoding}.", "invalid_encoding")


class _Bench:
    """One piece of work at a time. Whoever has had least of its time goes next."""

    def __init__(self) -> None:
        self._thread = anyio.CapacityLimiter(1)
        self._rests_until_s = 0.0
        self._spent_s: defaultdict[str, float] = defaultdict(float)
        self._waiting: list[tuple[str, anyio.Event]] = []
        self._busy = False

    async def run(
        self, request: Request, tenant: str, rivals: Callable[[], int], work: Callable[[], Made]
    ) -> tuple[Made, float]:
        """What `work` returns, and the seconds that it took.

        The work takes a core and the GIL from the model. So after it the key rests as long, for
        each of the `rivals`: the other keys that have anything in flight.
        """
        waited_from = time.monotonic()
        async with self._turn(tenant):
            while rivals() and (rest_s := self._rests_until_s - time.monotonic()) > 0:
                await anyio.sleep(min(rest_s, 0.1))
            began = time.monotonic()
            if began - waited_from > _FREE_WORK_S and await request.is_disconnected():
                raise ClientDisconnect
            try:
                made = await anyio.to_thread.run_sync(work, limiter=self._thread)
            finally:
                spent_s = time.monotonic() - began
                if spent_s > _FREE_WORK_S:
                    self._rests_until_s = time.monotonic() + spent_s * max(1, rivals())
        return made, spent_s

    @asynccontextmanager
    async def _turn(self, tenant: str) -> AsyncIterator[None]:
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


class TenantWorkers:
    """One key's. Only the event loop calls it."""

    def __init__(self) -> None:
        self._large_bodies = anyio.Semaphore(MAX_LARGE_BODIES)
        self._persons: WeakValueDictionary[str, anyio.Semaphore] = WeakValueDictionary()
        self._benches = {False: _Bench(), True: _Bench()}  # by whether the body is large
        self.responses = _Bench()

    async def take(
        self,
        request: Request,
        tenant: str,
        memory: QuotaClaim,
        prepare: Callable[[bytearray], Made],
        rivals: Callable[[], int],
    ) -> tuple[Made, float]:
        """What `prepare` makes of the body, and the seconds that it took.

        It leaves `memory` at the body's size. While its model is being changed, it tries again.
        """
        async with AsyncExitStack() as held:
            body = await self._read(request, tenant, memory, held)
            memory.resize(len(body))
            bench = self._benches[len(body) > SMALL_BYTES]
            until_s = time.monotonic() + _MODEL_WAIT_S
            delay_s = 0.05
            while True:
                try:
                    return await bench.run(request, tenant, rivals, partial(prepare, body))
                except ModelError as error:
                    late = time.monotonic() > until_s
                    if error.status != 503 or late or await request.is_disconnected():
                        raise
                    release_frames(error)
                await anyio.sleep(delay_s)
                delay_s = min(1.0, 2 * delay_s)

    async def _read(
        self, request: Request, tenant: str, memory: QuotaClaim, held: AsyncExitStack
    ) -> bytearray:
        if (declared := int(request.headers.get("content-length", 0))) > _MAX_WITH_IMAGES:
            raise _too_large()
        is_known = declared and "content-encoding" not in request.headers
        expected = declared if is_known else _MAX_WITH_IMAGES
        body = bytearray()
        with anyio.move_on_after(_UPLOAD_S) as upload:
            async for chunk in _expanded(request):
                grows_large = len(body) <= SMALL_BYTES < len(body) + len(chunk)
                body += chunk
                if len(body) > _MAX_WITH_IMAGES:
                    raise _too_large()
                if grows_large:
                    left_s = upload.deadline - anyio.current_time()
                    upload.deadline = float("inf")
                    await self._hold_a_large_body(tenant, memory, expected, held)
                    upload.deadline = anyio.current_time() + left_s
            if len(body) > MAX_BODY_BYTES < weight(body):
                raise _too_large()
            return body
        raise ApiError(408, f"The body took over {_UPLOAD_S:g} s to arrive.", "timeout")

    async def _hold_a_large_body(
        self, tenant: str, memory: QuotaClaim, size: int, held: AsyncExitStack
    ) -> None:
        """Until there is a place and memory for it, the rest of it is left unread."""
        with anyio.move_on_after(_LARGE_BODY_WAIT_S):
            if "/" in tenant:  # one of a key's people
                own = self._persons.setdefault(tenant, anyio.Semaphore(_A_PERSON))
                await held.enter_async_context(own)
            await held.enter_async_context(self._large_bodies)
            while not memory.fits(size):
                await anyio.sleep(0.05)
            memory.resize(size)
            return
        if not memory.fits(size):
            raise over_request_quota(memory)
        message = f"This key may send {MAX_LARGE_BODIES} large bodies at once. Try again in 1 s."
        raise ApiError(429, message, "rate_limit_exceeded", headers=retry_after(1))
