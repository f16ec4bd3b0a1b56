"""Reads request bodies, and runs the API's CPU-heavy work on threads that belong to one tenant.

That work is parsing, tokenizing, decoding images, compiling grammars and encoding large responses.
Each tenant has three threads: for small bodies, for large bodies and for responses. So no tenant
waits for another tenant's work, and a short prompt never waits for a long one.
"""

from __future__ import annotations

import math
import time
from collections import defaultdict
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AsyncExitStack, asynccontextmanager
from functools import partial
from typing import NamedTuple, TypeVar
from weakref import WeakValueDictionary

import anyio
from starlette.requests import ClientDisconnect, Request

from iq_console.api.access.resource_quotas import QuotaUsage, is_end_user, request_memory_error
from iq_console.api.errors import ApiError, rate_limit_error, release_frames
from iq_console.api.http.body_limits_and_gzip import (
    MAX_BODY_BYTES,
    MAX_BODY_BYTES_WITH_IMAGES,
    SMALL_BODY_BYTES,
    body_too_large_error,
    decompressed_chunks,
    discounted_size,
)
from scheduler.core.events import LimitReached
from scheduler.errors import ModelError

# A tenant may have this many large bodies being read or prepared at once.
MAX_LARGE_BODIES = 8
# One end user of a front end's shared API key may have this many of them.
_MAX_LARGE_BODIES_PER_PERSON = 2
# A client must send its body within this time. Time that the server makes it wait does not count.
_UPLOAD_TIMEOUT_S = 30.0
# A large body waits this long for its turn and its memory, and then gets a 429.
_LARGE_BODY_WAIT_S = 60.0
# A request waits this long for a model whose first usable files are still being written.
_MODEL_WAIT_S = 60.0
# A job's turn on a thread takes several rounds of the event loop, which are long while it carries
# hundreds of streams. A body of this size that needs no tokenizer is parsed in less time.
_QUICK_BODY_BYTES = 8 << 10
# Work that takes less than this is followed by no cooldown, and a wait this short is ignored.
_NEGLIGIBLE_S = 0.05
# A thread forgets its callers' usage when it has more entries than this, to bound its memory.
_MAX_TRACKED_CALLERS = 4096

Result = TypeVar("Result")


class TenantThreads:
    """The threads that parse one tenant's requests and format its large responses.

    It also limits how many large bodies the tenant uploads at once. Only the event loop calls it.
    """

    def __init__(self) -> None:
        self._small_body_thread = TenantWorkerThread()
        self._large_body_thread = TenantWorkerThread()
        self.response_thread = TenantWorkerThread()
        self._large_bodies = anyio.Semaphore(MAX_LARGE_BODIES)
        self._large_bodies_by_person = WeakValueDictionary[str, anyio.Semaphore]()

    async def read_and_prepare(
        self,
        request: Request,
        tenant: str,
        memory: QuotaUsage,
        prepare: Callable[[bytearray], Result],
        count_other_busy_tenants: Callable[[], int],
        is_quick: bool = False,
    ) -> tuple[Result, float, Callable[[], Awaitable[tuple[Result, float]]]]:
        """Reads a request's body, and has `prepare` parse and tokenize it on a tenant's thread.

        Returns the result of `prepare(body)`, the seconds that it took, and a function that runs it
        again. `memory` counts this request's bytes against the tenant's memory quota, and still
        holds the body's size on return. If `prepare` `is_quick`, a short body skips the thread.
        """
        async with AsyncExitStack() as permits:
            body = await self._read_body(request, tenant, memory, permits)
            memory.resize(len(body))
            is_large = len(body) > SMALL_BODY_BYTES
            thread = self._large_body_thread if is_large else self._small_body_thread
            run = partial(
                thread.run, request, tenant, count_other_busy_tenants, partial(prepare, body)
            )
            if is_quick and len(body) <= _QUICK_BODY_BYTES:
                return prepare(body), 0.0, run
            deadline_s = time.monotonic() + _MODEL_WAIT_S
            backoff_s = 0.05
            while True:
                try:
                    return *await run(), run
                except ModelError as error:
                    is_late = time.monotonic() > deadline_s
                    if error.status != 503 or is_late or await request.is_disconnected():
                        raise
                    release_frames(error)
                await anyio.sleep(backoff_s)
                backoff_s = min(1.0, 2 * backoff_s)

    async def _read_body(
        self, request: Request, tenant: str, memory: QuotaUsage, permits: AsyncExitStack
    ) -> bytearray:
        """Reads and decompresses a request's body, or raises if it is too large or too slow.

        Once a body passes `SMALL_BODY_BYTES`, reading waits for room in the tenant's memory quota.
        """
        declared_bytes = int(request.headers.get("content-length", 0))
        if declared_bytes > MAX_BODY_BYTES_WITH_IMAGES:
            raise body_too_large_error()
        size_is_known = declared_bytes and "content-encoding" not in request.headers
        expected_bytes = declared_bytes if size_is_known else MAX_BODY_BYTES_WITH_IMAGES

        body = bytearray()
        with anyio.move_on_after(_UPLOAD_TIMEOUT_S) as upload:
            async for chunk in decompressed_chunks(request):
                becomes_large = len(body) <= SMALL_BODY_BYTES < len(body) + len(chunk)
                body += chunk
                if len(body) > MAX_BODY_BYTES_WITH_IMAGES:
                    raise body_too_large_error()
                if becomes_large:
                    # The upload's clock stops while the server keeps the client waiting.
                    remaining_s = upload.deadline - anyio.current_time()
                    upload.deadline = math.inf
                    await self._admit_large_body(tenant, memory, expected_bytes, permits)
                    upload.deadline = anyio.current_time() + remaining_s
            if len(body) > MAX_BODY_BYTES and discounted_size(body) > MAX_BODY_BYTES:
                raise body_too_large_error()
            return body
        raise ApiError(408, f"The body took over {_UPLOAD_TIMEOUT_S:g} s to arrive.", "timeout")

    async def _admit_large_body(
        self, tenant: str, memory: QuotaUsage, size: int, permits: AsyncExitStack
    ) -> None:
        """Waits until the tenant's limits allow one more large upload, or raises a 429."""
        with anyio.move_on_after(_LARGE_BODY_WAIT_S):
            if is_end_user(tenant):
                person_semaphore = self._large_bodies_by_person.setdefault(
                    tenant, anyio.Semaphore(_MAX_LARGE_BODIES_PER_PERSON)
                )
                await permits.enter_async_context(person_semaphore)
            await permits.enter_async_context(self._large_bodies)
            while not memory.fits(size):
                await anyio.sleep(0.05)
            memory.resize(size)
            return
        if not memory.fits(size):
            raise request_memory_error(memory)
        raise rate_limit_error(LimitReached("fixed", f"{MAX_LARGE_BODIES} large bodies at once"))


class _Waiter(NamedTuple):
    """A request that waits for the thread, and the event that tells it to go ahead."""

    tenant: str
    turn: anyio.Event


class TenantWorkerThread:
    """Runs one tenant's CPU-heavy jobs off the event loop, one at a time, fairly among its users.

    The end user who has had the least of the thread's time goes next. A job takes a core and the
    GIL from the model, so while other tenants are busy, the thread idles after each job: for the
    job's running time, multiplied by the number of those tenants.
    """

    def __init__(self) -> None:
        self._limiter = anyio.CapacityLimiter(1)
        self._cooldown_ends_s = 0.0
        self._used_s: defaultdict[str, float] = defaultdict(float)
        self._waiters: list[_Waiter] = []
        self._is_busy = False

    async def run(
        self,
        request: Request,
        tenant: str,
        count_other_busy_tenants: Callable[[], int],
        work: Callable[[], Result],
    ) -> tuple[Result, float]:
        """Runs `work` on the thread once it is free, and returns its result and its seconds.

        If the client disconnected during the wait, it raises `ClientDisconnect` instead.
        """
        queued_s = time.monotonic()
        async with self._turn(tenant):
            while count_other_busy_tenants():
                cooldown_s = self._cooldown_ends_s - time.monotonic()
                if cooldown_s <= 0:
                    break
                await anyio.sleep(min(cooldown_s, 0.1))
            started_s = time.monotonic()
            if started_s - queued_s > _NEGLIGIBLE_S and await request.is_disconnected():
                raise ClientDisconnect
            try:
                # For a request's body, `work` is `_Api._run_handler` in `app.py`.
                result = await anyio.to_thread.run_sync(work, limiter=self._limiter)
            finally:
                work_s = time.monotonic() - started_s
                if work_s > _NEGLIGIBLE_S:
                    cooldown_s = work_s * max(1, count_other_busy_tenants())
                    self._cooldown_ends_s = time.monotonic() + cooldown_s
        return result, work_s

    @asynccontextmanager
    async def _turn(self, tenant: str) -> AsyncIterator[None]:
        """Locks the worker thread for one job, and adds the job's time to its end user's total.

        Of the jobs that wait for the lock, the one whose user has the lowest total goes first.
        """
        waiter = _Waiter(tenant, anyio.Event())
        self._waiters.append(waiter)
        self._wake_next_waiter()
        started_s = time.monotonic()
        try:
            await waiter.turn.wait()
            started_s = time.monotonic()
            yield
        finally:
            if waiter.turn.is_set():
                self._used_s[tenant] += time.monotonic() - started_s
                self._is_busy = False
            else:
                self._waiters.remove(waiter)
            self._wake_next_waiter()

    def _wake_next_waiter(self) -> None:
        if self._is_busy:
            return
        # Past usage counts only while callers compete for the thread.
        if not self._waiters or len(self._used_s) > _MAX_TRACKED_CALLERS:
            self._used_s.clear()
        if self._waiters:
            waiter = min(self._waiters, key=lambda waiter: self._used_s[waiter.tenant])
            self._waiters.remove(waiter)
            self._is_busy = True
            waiter.turn.set()
