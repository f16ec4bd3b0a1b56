"""Sends a generation, whole or as server-sent events, and cancels it if the client leaves."""

from __future__ import annotations

from collections.abc import AsyncIterator, Callable
from typing import Any, Protocol

import anyio
import msgspec
from starlette.types import Receive, Scope, Send

from iq_console.api.errors import ApiError, json_response
from iq_console.api.generation import Generation, Wanted
from scheduler.serving.catalog import Catalog
from scheduler.task import Caller

KEEP_ALIVE_S = 2.0
Json = dict[str, Any]


class Wording(Protocol):
    """How one endpoint words a generation."""

    async def whole(self) -> Json: ...

    def stream(self) -> AsyncIterator[bytes]: ...


# A dialect's reading of a body: what is wanted, and how the reply to it is worded.
Parsed = tuple[Wanted, Callable[[Generation], Wording]]
Parse = Callable[[bytearray, Catalog, Caller], Parsed]


def sse(data: Json, event: str | None = None) -> bytes:
    name = f"event: {event}\n".encode() if event else b""
    return b"%sdata: %s\n\n" % (name, msgspec.json.encode(data))


class Reply:
    """An ASGI application. While it runs, its generation stands in `active`."""

    def __init__(
        self, generation: Generation, wording: Wording, active: dict[str, Generation]
    ) -> None:
        self._generation, self._wording, self._active = generation, wording, active

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        generation = self._generation
        self._active[generation.id] = generation
        try:
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(_cancel_on_leaving, receive, tasks.cancel_scope)
                await self._answer(scope, receive, send)
                tasks.cancel_scope.cancel()
        finally:
            generation.cancel("client")
            del self._active[generation.id]

    async def _answer(self, scope: Scope, receive: Receive, send: Send) -> None:
        generation, wording = self._generation, self._wording
        try:
            await generation.accepted()
            body = None if generation.tasks[0].streams else await wording.whole()
        except ApiError as error:
            error.headers |= self._headers()
            await error.response()(scope, receive, send)
            return
        if body is None:
            await self._stream(wording, send)
            return
        timing = generation.timing()
        times = {f"x-{name}-seconds": str(timing[f"{name}_s"]) for name in ("wait", "service")}
        await json_response(body, headers=self._headers() | times)(scope, receive, send)

    def _headers(self) -> dict[str, str]:
        return {"x-request-id": self._generation.id, **self._generation.permit.allowance.headers()}

    async def _stream(self, wording: Wording, send: Send) -> None:
        headers = self._headers() | {
            "content-type": "text/event-stream; charset=utf-8",
            "cache-control": "no-cache",
            "x-accel-buffering": "no",
        }
        encoded = [(name.encode(), value.encode()) for name, value in headers.items()]
        await send({"type": "http.response.start", "status": 200, "headers": encoded})
        quiet = True

        async def keep_alive() -> None:
            nonlocal quiet
            while True:
                quiet = True
                await anyio.sleep(KEEP_ALIVE_S / 2)
                if quiet:
                    await send(
                        {"type": "http.response.body", "body": b": waiting\n\n", "more_body": True}
                    )

        async with anyio.create_task_group() as tasks:
            tasks.start_soon(keep_alive)
            async for chunk in wording.stream():
                quiet = False
                await send({"type": "http.response.body", "body": chunk, "more_body": True})
            tasks.cancel_scope.cancel()
        await send({"type": "http.response.body", "body": b""})


async def _cancel_on_leaving(receive: Receive, scope: anyio.CancelScope) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
    scope.cancel()
