"""Sends a generation, whole or as a stream, and cancels it if the client leaves."""

from __future__ import annotations

from collections.abc import Awaitable, Callable

import anyio
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from iq_console.api.dialect import Wording
from iq_console.api.errors import ApiError, json_response
from iq_console.api.generation import Generation

KEEP_ALIVE_S = 2.0


class Reply:
    """An ASGI application. While it runs, its generation stands in `active`."""

    def __init__(
        self,
        generation: Generation,
        wording: Wording,
        refuse: Callable[[ApiError], Awaitable[Response]],
        active: dict[str, Generation],
    ) -> None:
        self._generation, self._wording, self._active = generation, wording, active
        self._refuse = refuse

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
            await (await self._refuse(error))(scope, receive, send)
            return
        if body is None:
            await self._stream(wording, send)
            return
        timing = generation.timing()
        times = {f"x-{name}-seconds": str(timing[f"{name}_s"]) for name in ("wait", "service")}
        await json_response(body, headers=self._headers() | times)(scope, receive, send)

    def _headers(self) -> dict[str, str]:
        generation = self._generation
        return generation.permit.allowance.headers() | {
            **dict.fromkeys(("x-request-id", "request-id"), generation.id),
            "x-inferqueue-class": generation.tasks[0].caller.service_class,
        }

    async def _stream(self, wording: Wording, send: Send) -> None:
        headers = self._headers() | {
            "content-type": wording.stream_type,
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
                        {"type": "http.response.body", "body": wording.ping(), "more_body": True}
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
