"""The way of a request through the API: who it is from, its limits, its body, and its reply."""

from __future__ import annotations

import time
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
from iq_console.api.config import Config
from iq_console.api.dialects.openai import routes as openai
from iq_console.api.errors import ApiError, json_response, retry_after
from iq_console.api.generation import Generation
from iq_console.api.reply import Parse, Reply
from iq_console.api.status import status_routes
from iq_console.api.threads import header_key
from scheduler.errors import RequestError
from scheduler.serving.service import Service
from scheduler.task import Task
from scheduler.telemetry.metrics import Metrics


class _Api:
    def __init__(self, service: Service, gate: Gate) -> None:
        self._service, self._gate = service, gate
        self.active: dict[str, Generation] = {}

    async def generate(self, parse: Parse, request: Request) -> Reply:
        came_s, service = time.monotonic(), self._service
        caller, booth = self._gate.admit(request.headers)
        tasks, permit = [Task(tokens=[], caller=caller)], None
        try:
            permit = booth.allowance.enter(caller.tenant)
            (wanted, wording), prepared_s = await booth.intake.take(
                request,
                caller.tenant,
                lambda body: parse(body, service.catalog, caller),
                partial(self._gate.rivals, booth),
            )
            tasks = wanted.tasks
            if key := header_key(request.headers):
                tasks[:] = [task if task.conversation.key else _keyed(task, key) for task in tasks]
            for task in tasks:
                service.check(task)
            answers = [(service.cap(task), task.forced) for task in tasks]
            permit.begin(sum(len(task.tokens) for task in tasks), answers)
        except BaseException as error:
            if permit is not None:
                permit.abandon()
            if isinstance(error, ApiError) and error.status == 429:
                for task in tasks:
                    service.refuse(task, "rate_limit")
            raise
        generation = Generation(service, wanted, permit)
        generation.submit(time.monotonic() - came_s, prepared_s)
        return Reply(generation, wording(generation), self.active)


def _keyed(task: Task, key: str) -> Task:
    return replace(task, conversation=replace(task.conversation, key=key))


async def _explain(request: Request, error: Exception) -> Response:
    if isinstance(error, RequestError):
        error = ApiError(400, str(error), error.code, error.param)
    elif isinstance(error, HTTPException):
        message = f"{error.detail}. The API is under /v1, as in POST /v1/chat/completions."
        error = ApiError(error.status_code, message, "unknown_url", headers=error.headers)
    elif isinstance(error, ClientDisconnect):
        error = ApiError(400, "The body was cut short.")
    elif not isinstance(error, ApiError):
        error = ApiError(500, "The server met an error of its own. Its log has the cause.")
    return error.response()


def make_app(service: Service, config: Config, metrics: Metrics, loopback: bool) -> ASGIApp:
    gate = Gate(config, loopback)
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
    if not config.keys:
        return app
    # A page that has no key can do nothing, so one that has a key may call.
    return CORSMiddleware(
        app, ["*"], allow_methods=["*"], allow_headers=["*"], expose_headers=["*"]
    )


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
