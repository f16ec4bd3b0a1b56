"""The way of a request through the API: who it is from, its limits, its body, and its reply."""

from __future__ import annotations

import math
import secrets
import time
from collections import deque
from functools import partial

from msgspec.structs import replace
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import ASGIApp, Receive, Scope, Send

from iq_console.api.access import Gate
from iq_console.api.dialects.openai import routes as openai
from iq_console.api.errors import ApiError, json_response, retry_after
from iq_console.api.generation import Generation
from iq_console.api.reply import Parse, Reply
from iq_console.api.status import status_routes
from iq_console.api.threads import header_key
from scheduler.core.events import Declined
from scheduler.errors import RequestError
from scheduler.serving.service import Service
from scheduler.task import Caller, Task
from scheduler.telemetry.metrics import Metrics

_DECLINES_NOTED_A_SECOND = 20


class _Api:
    def __init__(self, service: Service, gate: Gate) -> None:
        self._service, self._gate = service, gate
        self.active: dict[str, Generation] = {}
        self._declined: deque[float] = deque([-math.inf], _DECLINES_NOTED_A_SECOND)

    async def generate(self, parse: Parse, request: Request) -> Reply:
        came_s, service, token = time.monotonic(), self._service, secrets.token_hex(12)
        tasks, permit = [Task(tokens=[], caller=Caller(tenant=""), request_id=f"req_{token}")], None
        try:
            caller, booth = self._gate.admit(request.headers)
            tasks = [replace(tasks[0], caller=caller)]
            permit = booth.allowance.enter(caller.tenant)
            (wanted, wording), prepared_s = await booth.intake.take(
                request,
                caller.tenant,
                lambda body: parse(body, service.catalog, caller),
                partial(self._gate.rivals, booth),
            )
            tasks, key = wanted.tasks, header_key(request.headers)
            key = key or token * (
                wanted.answers_each == len(tasks) > 1
            )  # they are one conversation
            tasks[:] = [_named(task, wanted.id_prefix + token, key) for task in tasks]
            for task in tasks:
                service.check(task)
            answers = [(service.cap(task), task.forced) for task in tasks]
            permit.begin(sum(len(task.tokens) for task in tasks), answers)
        except BaseException as error:
            if permit is not None:
                permit.abandon()
            if isinstance(error, ApiError | RequestError):
                raise self._noted(_as_api_error(error), tasks) from None
            raise
        generation = Generation(service, wanted, permit)
        generation.submit(time.monotonic() - came_s, prepared_s)
        return Reply(generation, wording(generation), self.active)

    def _noted(self, error: ApiError, tasks: list[Task]) -> ApiError:
        """Anyone can send a bad request, so only so many of those a second are recorded."""
        hub, id = self._service.hub, tasks[0].request_id
        if error.status == 429:
            for task in tasks:
                self._service.refuse(task, "rate_limit")
        elif not error.counted:
            if len(self._declined) == self._declined.maxlen and hub.now() - self._declined[0] < 1:
                return error
            self._declined.append(now := hub.now())
            code, tenant = error.code or "", tasks[0].caller.tenant
            hub.publish(
                [Declined(t=now, request_id=id, status=error.status, code=code, tenant=tenant)]
            )
        error.headers["x-request-id"] = id
        return error


def _named(task: Task, request_id: str, key: str) -> Task:
    conversation = replace(task.conversation, key=task.conversation.key or key)
    return replace(task, request_id=request_id, conversation=conversation)


def _as_api_error(error: Exception) -> ApiError:
    if isinstance(error, RequestError):
        found = ApiError(400, str(error), error.code, error.param)
        found.counted = error.code == "context_length_exceeded"
        return found
    if isinstance(error, HTTPException):
        message = f"{error.detail}. The API is under /v1, as in POST /v1/chat/completions."
        return ApiError(error.status_code, message, "unknown_url", headers=error.headers)
    if isinstance(error, ClientDisconnect):
        return ApiError(400, "The body was cut short.")
    if isinstance(error, ApiError):
        return error
    return ApiError(500, "The server met an error of its own. Its log has the cause.")


async def _explain(request: Request, error: Exception) -> Response:
    return _as_api_error(error).response()


def make_app(service: Service, gate: Gate, metrics: Metrics) -> ASGIApp:
    api = _Api(service, gate)
    routes = [
        *(
            Route(path, partial(api.generate, parse), methods=["POST"], name=path)
            for path, parse in openai.PARSERS.items()
        ),
        *openai.model_routes(service, gate),
        *status_routes(service, gate, metrics, api.active),
    ]
    handled = (ApiError, RequestError, HTTPException, ClientDisconnect, Exception)
    app = Starlette(routes=routes, exception_handlers=dict.fromkeys(handled, _explain))
    # A page that has no key can do nothing, so one that has a key may call.
    for_pages = CORSMiddleware(
        app, ["*"], allow_methods=["*"], allow_headers=["*"], expose_headers=["*"]
    )

    async def either(scope: Scope, receive: Receive, send: Send) -> None:
        await (for_pages if gate.keyed else app)(scope, receive, send)

    return either


class Doorway:
    """Answers from the moment that the port is bound: with 503, until there is an `app`."""

    def __init__(self, source: str) -> None:
        self.app: ASGIApp | None = None
        self._source = source

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if (app := self.app) is None and scope["path"].endswith("/health"):
            app = json_response({"status": "loading", "source": self._source}, 503)
        elif app is None:
            app = ApiError(503, "The model is loading.", "loading", None, retry_after(5)).response()
        await app(scope, receive, send)
