"""Sends a generation, whole or as a stream, and cancels it if the client leaves."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable
from typing import Any

import anyio
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Receive, Scope, Send

from iq_console.api.access.tenant_workers import release_frames
from iq_console.api.endpoint import ResponseFormatter
from iq_console.api.errors import ApiError, json_response
from iq_console.api.generation import Generation
from iq_console.api.http.chunked_json import large_json_response

KEEP_ALIVE_S = 2.0
_LARGE_BYTES = 256 << 10  # A whole response of this size is written off the event loop.
_BURST_BYTES = 16 << 10  # A stream that has fallen behind lets the others go after so much.


class Reply:
    """An ASGI application. While it runs, its generation stands in `active`."""

    def __init__(
        self,
        generation: Generation,
        wording: ResponseFormatter,
        refuse: Callable[[ApiError], ASGIApp],
        on_thread: Callable[[Callable[[], Any]], Awaitable[tuple[Any, float]]],
        active: dict[str, Generation],
    ) -> None:
        self._generation = generation
        self._wording = wording
        self._active = active
        self._refuse = refuse
        self._on_thread = on_thread

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        generation = self._generation
        self._active[generation.id] = generation
        try:
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(_cancel_on_leaving, receive, tasks.cancel_scope)
                await self._answer(scope, receive, send)
                tasks.cancel_scope.cancel()
        finally:
            generation.close()
            del self._active[generation.id]

    async def _answer(self, scope: Scope, receive: Receive, send: Send) -> None:
        generation = self._generation
        wording = self._wording
        try:
            await generation.accepted()
            response = None if generation.tasks[0].streams else await self._whole()
        except ApiError as error:
            release_frames(error)
            error.headers |= self._headers()
            response = self._refuse(error)
        except ClientDisconnect:
            return
        if response is None:
            await self._stream(wording, send)
        else:
            await response(scope, receive, send)

    async def _whole(self) -> ASGIApp:
        generation = self._generation
        wording = self._wording
        await generation.finished()
        timing = generation.timing()
        times = {f"x-{name}-seconds": str(timing[f"{name}_s"]) for name in ("wait", "service")}
        if generation.unsent.size < _LARGE_BYTES:
            return json_response(await wording.whole(), headers=self._headers() | times)
        body, _ = await self._on_thread(lambda: asyncio.run(wording.whole()))
        return large_json_response(body, self._headers() | times)

    def _headers(self) -> dict[str, str]:
        generation = self._generation
        return generation.permit.allowance.headers() | {
            **dict.fromkeys(("x-request-id", "request-id"), generation.id),
            "x-inferqueue-class": generation.tasks[0].caller.service_class,
        }

    async def _stream(self, wording: ResponseFormatter, send: Send) -> None:
        headers = self._headers() | {
            "content-type": wording.stream_type,
            "cache-control": "no-cache",
            "x-accel-buffering": "no",
        }
        encoded = [(name.encode(), value.encode()) for name, value in headers.items()]
        await send({"type": "http.response.start", "status": 200, "headers": encoded})
        quiet = True
        burst_bytes = 0

        async def keep_alive() -> None:
            nonlocal quiet
            while True:
                quiet = True
                await anyio.sleep(KEEP_ALIVE_S / 2)
                if quiet:
                    await send(
                        {"type": "http.response.body", "body": wording.ping(), "more_body": True}
                    )

        # A task group would leave this task's frame, and so the request, in a reference cycle.
        pinging = asyncio.create_task(keep_alive())
        try:
            async for chunk in wording.stream():
                quiet = False
                await send({"type": "http.response.body", "body": chunk, "more_body": True})
                if (burst_bytes := burst_bytes + len(chunk)) > _BURST_BYTES:
                    burst_bytes = 0
                    await asyncio.sleep(0)
        finally:
            pinging.cancel()
        await send({"type": "http.response.body", "body": b""})


async def _cancel_on_leaving(receive: Receive, scope: anyio.CancelScope) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
    scope.cancel()
