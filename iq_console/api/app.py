"""The way of a request through the API: who it is from, its limits, its body, and its reply."""

from __future__ import annotations

import math
import re
import secrets
import time
from collections import deque
from functools import partial

from msgspec.structs import replace
from starlette.applications import Starlette
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import ASGIApp, Receive, Scope, Send

from iq_console.api.access import Gate
from iq_console.api.dialect import Asked, Dialect, Endpoint
from iq_console.api.dialects import DIALECTS, dialect_of
from iq_console.api.errors import ApiError, json_response, retry_after
from iq_console.api.generation import Generation
from iq_console.api.reply import Reply
from iq_console.api.status import status_routes
from iq_console.api.threads import header_key
from scheduler.core.events import Declined
from scheduler.errors import ContextError, ModelError, RequestError
from scheduler.serving.service import Service
from scheduler.task import Caller, Task
from scheduler.telemetry.metrics import Metrics

_DECLINES_NOTED_A_SECOND = 20


class _Api:
    def __init__(self, service: Service, gate: Gate) -> None:
        self._service, self._gate = service, gate
        self.active: dict[str, Generation] = {}
        self._declined: deque[float] = deque([-math.inf], _DECLINES_NOTED_A_SECOND)

    async def look(self, dialect: Dialect, endpoint: Endpoint, request: Request) -> ASGIApp:
        caller, _ = self._gate.admit(request.headers, dialect.credentials)
        response = endpoint.handle(Asked(request, bytearray(), caller, self._service, self.active))
        assert isinstance(response, Response)
        return response

    async def work(self, dialect: Dialect, endpoint: Endpoint, request: Request) -> ASGIApp:
        came_s, service, token = time.monotonic(), self._service, secrets.token_hex(12)
        tasks, permit = [Task(tokens=[], caller=Caller(tenant=""), request_id=f"req_{token}")], None
        booth = None
        try:
            caller, booth = self._gate.admit(request.headers, dialect.credentials)
            tasks = [replace(tasks[0], caller=caller)]
            permit = booth.allowance.enter(caller.tenant)
            made, prepared_s = await booth.intake.take(
                request,
                caller.tenant,
                lambda body: endpoint.handle(Asked(request, body, caller, service, self.active)),
                partial(self._gate.rivals, booth),
                service.catalog.sees,
            )
            if isinstance(made, Response):
                permit.abandon()
                made.headers.update(booth.allowance.headers())
                return made
            wanted, wording = made
            tasks = wanted.tasks
            one_prompt = wanted.answers_each == len(tasks) > 1  # so they are one conversation
            key = header_key(request.headers) or token * one_prompt
            asked_class = request.headers.get("x-inferqueue-class") or wanted.service_class
            tasks[:] = [self._named(t, wanted.id_prefix + token, key, asked_class) for t in tasks]
            for task in tasks:
                service.check(task, wanted.prompt_param)
            answers = [(service.cap(task), task.forced) for task in tasks]
            generation = Generation(service, wanted, permit)
            permit.begin(sum(len(task.tokens) for task in tasks), answers)
            generation.submit(time.monotonic() - came_s, prepared_s)
        except BaseException as error:
            if permit is not None:
                permit.abandon()
            if not isinstance(error, ApiError | RequestError):
                raise
            refusal = self._noted(_as_api_error(error, dialect), tasks)
            if booth is not None and refusal.status == 429:
                await self._gate.slow_a_flood(booth)
            raise refusal from None

        async def refuse(error: ApiError) -> Response:
            if error.status == 429:
                await self._gate.slow_a_flood(booth)
            return dialect.refuse(error, request.headers)

        return Reply(generation, wording(generation), refuse, self.active)

    def _named(self, task: Task, request_id: str, key: str, asked_class: str) -> Task:
        conversation = replace(task.conversation, key=task.conversation.key or key)
        caller = self._gate.lowered(task.caller, asked_class)
        return replace(task, request_id=request_id, conversation=conversation, caller=caller)

    def _noted(self, error: ApiError, tasks: list[Task]) -> ApiError:
        """Anyone can send a bad request, so only so many of those a second are recorded."""
        hub, id = self._service.hub, tasks[0].request_id
        if error.status == 429:
            for task in tasks:
                self._service.refuse(task, "rate_limit")
        elif not (error.overflow and tasks[0].tokens):  # the service has counted that
            if len(self._declined) == self._declined.maxlen and hub.now() - self._declined[0] < 1:
                return error
            self._declined.append(now := hub.now())
            code, tenant = error.code or "", tasks[0].caller.tenant
            hub.publish(
                [Declined(t=now, request_id=id, status=error.status, code=code, tenant=tenant)]
            )
        error.headers["x-request-id"] = id
        return error


def _as_api_error(error: Exception, dialect: Dialect) -> ApiError:
    if isinstance(error, ModelError):
        headers = retry_after(5) if error.status == 503 else {}
        return ApiError(error.status, str(error), error.code, error.param, headers)
    if isinstance(error, RequestError):
        found = ApiError(400, str(error), error.code, error.param)
        found.overflow = (error.tokens, error.context) if isinstance(error, ContextError) else None
        return found
    if isinstance(error, HTTPException):
        message = f"{error.detail}. {dialect.unknown_route}"
        return ApiError(error.status_code, message, "unknown_url", headers=error.headers)
    if isinstance(error, ClientDisconnect):
        return ApiError(400, "The body was cut short.")
    if isinstance(error, ApiError):
        return error
    return ApiError(500, "The server met an error of its own. Its log has the cause.")


def _app_of(dialect: Dialect, api: _Api, more: list[Route]) -> ASGIApp:
    async def explain(request: Request, error: Exception) -> Response:
        return dialect.refuse(_as_api_error(error, dialect), request.headers)

    routes = [
        Route(
            endpoint.path,
            partial(api.look if endpoint.light else api.work, dialect, endpoint),
            methods=[endpoint.method],
            name=endpoint.path,
        )
        for endpoint in dialect.endpoints()
    ]
    handled = (ApiError, RequestError, HTTPException, ClientDisconnect, Exception)
    return Starlette(routes=routes + more, exception_handlers=dict.fromkeys(handled, explain))


def make_app(service: Service, gate: Gate, metrics: Metrics) -> ASGIApp:
    api = _Api(service, gate)
    own = status_routes(service, gate, metrics, api.active)
    apps = {dialect: _app_of(dialect, api, own) for dialect in DIALECTS}

    async def app(scope: Scope, receive: Receive, send: Send) -> None:
        await apps[dialect_of(scope["path"], Headers(scope=scope))](scope, receive, send)

    # A page that has no key can do nothing, so one that has a key may call.
    for_pages = CORSMiddleware(
        app, ["*"], allow_methods=["*"], allow_headers=["*"], expose_headers=["*"]
    )

    async def either(scope: Scope, receive: Receive, send: Send) -> None:
        await (for_pages if gate.keyed else app)(scope, receive, send)

    return either


def _tidy(path: str) -> str:
    """Clients join a base URL and a route carelessly. A redirect would lose a proxy's https."""
    return re.sub(r"^/v1(?=/v1/|/api/)", "", "/" + "/".join(filter(None, path.split("/"))))


class Doorway:
    """Answers from the moment that the port is bound: with 503, until there is an `app`."""

    def __init__(self, source: str) -> None:
        self.app: ASGIApp | None = None
        self._source = source

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        scope["path"] = path = _tidy(scope["path"])
        if (app := self.app) is None and path.endswith("/health"):
            app = json_response({"status": "loading", "source": self._source}, 503)
        elif app is None:
            headers = Headers(scope=scope)
            loading = ApiError(503, "The model is loading.", "loading", None, retry_after(5))
            app = dialect_of(path, headers).refuse(loading, headers)
        await app(scope, receive, send)
