"""Sends a generation, whole or as server-sent events, and cancels it if the client leaves."""

from __future__ import annotations

from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass
from typing import Any, Protocol

import anyio
import msgspec
from starlette.types import Receive, Scope, Send

from iq_console.api.bodies import Common
from iq_console.api.dialects.openai.conversation import Prompt
from iq_console.api.errors import ApiError, json_response
from iq_console.api.generation import Generation
from scheduler.serving.job import Job

KEEP_ALIVE_S = 2.0
Json = dict[str, Any]


class Wording(Protocol):
    """How one endpoint words a generation."""

    async def whole(self) -> Json: ...

    def stream(self) -> AsyncIterator[bytes]: ...


@dataclass(frozen=True)
class Order:
    """A request that has passed validation."""

    body: Common
    prompts: list[Prompt]
    id_prefix: str
    wording: Callable[[Generation], Wording]


def sse(data: Json, event: str | None = None) -> bytes:
    name = f"event: {event}\n".encode() if event else b""
    return b"%sdata: %s\n\n" % (name, msgspec.json.encode(data))


class Reply:
    """An ASGI application. While it runs, its generation stands in `active`."""

    def __init__(
        self, order: Order, generation: Generation, jobs: list[Job], active: dict[str, Generation]
    ) -> None:
        self._order, self._generation, self._jobs, self._active = order, generation, jobs, active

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
        generation = self._generation
        wording = self._order.wording(generation)
        try:
            await generation.start(self._jobs)
            body = None if self._order.body.stream else await wording.whole()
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
        return {"x-request-id": self._generation.id, **self._generation.caller.allowance.headers()}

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
