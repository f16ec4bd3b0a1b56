"""The way of a request through the API: who it is from, its limits, its body, and its reply."""

from __future__ import annotations

import math
import re
import secrets
import time
from collections import deque
from contextlib import ExitStack, suppress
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

from iq_console.api.access.authentication import Authenticator, KeyState
from iq_console.api.access.resource_quotas import QuotaClaim
from iq_console.api.access.tenant_workers import SMALL_BYTES, over_request_quota, release_frames
from iq_console.api.dialects import DIALECTS, dialect_of
from iq_console.api.endpoint import Dialect, Endpoint, PreparedRequest, RequestContext
from iq_console.api.errors import ApiError, json_response, retry_after
from iq_console.api.generation import Generation
from iq_console.api.http.chunked_json import in_chunks
from iq_console.api.prompts.conversation_keys import conversation_key_from_headers
from iq_console.api.reply import Reply
from iq_console.api.status_routes import status_routes
from scheduler.core.events import Declined
from scheduler.errors import ContextLengthError, ModelError, RequestError
from scheduler.serving.service import Service
from scheduler.task import Caller, Task
from scheduler.telemetry.prometheus_metrics import PrometheusMetrics

_DECLINES_NOTED_A_SECOND = 20


class _Api:
    def __init__(self, service: Service, gate: Authenticator) -> None:
        self._service = service
        self._gate = gate
        self.active: dict[str, Generation] = {}
        self._declined: deque[float] = deque([-math.inf], _DECLINES_NOTED_A_SECOND)

    async def look(self, dialect: Dialect, endpoint: Endpoint, request: Request) -> ASGIApp:
        caller, _ = self._gate.authenticate(request.headers, dialect.credentials)
        response = endpoint.handle(
            RequestContext(request, bytearray(), caller, self._service, self.active)
        )
        assert isinstance(response, Response)
        return response

    async def work(self, dialect: Dialect, endpoint: Endpoint, request: Request) -> ASGIApp:
        came_s = time.monotonic()
        service = self._service
        token = secrets.token_hex(12)
        tasks = [Task(tokens=[], caller=Caller(tenant=""), request_id=f"req_{token}")]
        permit = None
        key_state = None
        with ExitStack() as held:
            try:
                caller, key_state = self._gate.authenticate(request.headers, dialect.credentials)
                tasks = [replace(tasks[0], caller=caller)]
                permit = key_state.rate_limiter.enter(caller.tenant)
                memory = QuotaClaim(key_state.quotas.request_bytes, caller.tenant)
                held.callback(memory.resize, 0)
                rivals = partial(self._gate.rivals, key_state)
                prepare = partial(self._prepare, endpoint, request, caller)
                made, prepared_s = await key_state.workers.take(
                    request, caller.tenant, memory, prepare, rivals
                )
                if isinstance(made, Response):
                    _grow(memory, len(made.body))
                    permit.abandon()
                    made.headers.update(key_state.rate_limiter.headers())
                    return _releasing(held.pop_all(), in_chunks(made))
                wanted, wording = made
                tasks = wanted.tasks
                one_prompt = wanted.answers_each == len(tasks) > 1  # so they are one conversation
                key = conversation_key_from_headers(request.headers) or token * one_prompt
                asked_class = request.headers.get("x-inferqueue-class") or wanted.service_class
                id = wanted.id_prefix + token
                tasks[:] = [self._named(task, id, key, asked_class) for task in tasks]
                for task in tasks:
                    service.validate_prompt(task, wanted.prompt_param)
                _grow(memory, wanted.prompt_bytes)
                answers = [
                    (service.max_output_tokens(task), task.has_forced_length) for task in tasks
                ]
                self._gate.authenticate(
                    request.headers, dialect.credentials
                )  # It may be revoked by now.
                unsent = QuotaClaim(key_state.quotas.response_bytes, caller.tenant)
                generation = Generation(service, wanted, permit, unsent)
                refuse = partial(self._refusal, dialect, request, key_state)
                on_thread = partial(key_state.workers.responses.run, request, caller.tenant, rivals)
                reply = Reply(generation, wording(generation), refuse, on_thread, self.active)
                permit.begin(sum(len(task.tokens) for task in tasks), answers)
                generation.submit(time.monotonic() - came_s, prepared_s)
                return _releasing(held.pop_all(), reply)
            except BaseException as error:
                if permit is not None:
                    permit.abandon()
                release_frames(error)
                if not isinstance(error, ApiError | RequestError):
                    raise
                error.__traceback__ = None
                refusal = self._noted(_as_api_error(error, dialect), tasks)
                return self._refusal(dialect, request, key_state, refusal)

    def _prepare(
        self, endpoint: Endpoint, request: Request, caller: Caller, body: bytearray
    ) -> PreparedRequest | Response:
        made = endpoint.handle(RequestContext(request, body, caller, self._service, self.active))
        if isinstance(made, PreparedRequest):
            self._service.check_model_files(made.wanted.tasks[0])
        return made

    def _refusal(
        self, dialect: Dialect, request: Request, key_state: KeyState | None, error: ApiError
    ) -> ASGIApp:
        """It holds nothing of the request, since a 429 may be delayed."""
        response = dialect.refuse(error, request.headers)
        is_429 = error.status == 429

        async def refuse(scope: Scope, receive: Receive, send: Send) -> None:
            if key_state is not None and is_429:
                await self._gate.slow_a_flood(key_state)
            await response(scope, receive, send)

        return refuse

    async def within_share(
        self, dialect: Dialect, app: ASGIApp, scope: Scope, receive: Receive, send: Send
    ) -> None:
        """Run `app` if the caller's tenant may keep one more connection busy, and refuse if not."""
        headers = Headers(scope=scope)
        connection = scope["state"]["connection"]
        key_state = None
        if not scope["path"].endswith(("/health", "/metrics")):
            with suppress(ApiError):  # The route itself refuses a caller that has no key.
                caller, key_state = self._gate.authenticate(headers, dialect.credentials)
        if key_state is None:
            await app(scope, receive, send)
            return
        connection.assign(caller.tenant.partition("/")[0])
        claim = QuotaClaim(key_state.quotas.connections, caller.tenant)
        claim.quota.limit = self._gate.connection_share(key_state, connection.table.free)
        if not claim.fits(1):
            error = key_state.rate_limiter.over("only its share of the server's connections", 1)
            task = Task(tokens=[], caller=caller, request_id=f"req_{secrets.token_hex(12)}")
            await dialect.refuse(self._noted(error, [task]), headers)(scope, receive, send)
            return
        claim.resize(1)
        try:
            with connection.busy():
                await app(scope, receive, send)
        finally:
            claim.resize(0)

    def _named(self, task: Task, request_id: str, key: str, asked_class: str) -> Task:
        conversation = replace(task.conversation, key=task.conversation.key or key)
        caller = self._gate.lowered(task.caller, asked_class)
        return replace(task, request_id=request_id, conversation=conversation, caller=caller)

    def _noted(self, error: ApiError, tasks: list[Task]) -> ApiError:
        """Anyone can send a bad request, so only so many of those a second are recorded."""
        bus = self._service.bus
        id = tasks[0].request_id
        if error.status == 429:
            for task in tasks:
                self._service.record_rejection(task, "rate_limit")
        elif not (error.overflow and tasks[0].tokens):  # the service has counted that
            if len(self._declined) == self._declined.maxlen and bus.now() - self._declined[0] < 1:
                return error
            self._declined.append(now := bus.now())
            code = error.code or ""
            tenant = tasks[0].caller.tenant
            bus.publish(
                [Declined(t=now, request_id=id, status=error.status, code=code, tenant=tenant)]
            )
        error.headers["x-request-id"] = id
        return error


def _grow(memory: QuotaClaim, size: int) -> None:
    """A body has waited for its memory, so only one that becomes far larger is refused here."""
    if size > max(SMALL_BYTES, 2 * memory.size) and not memory.fits(size):
        raise over_request_quota(memory)
    memory.resize(max(size, memory.size))


def _releasing(held: ExitStack, app: ASGIApp) -> ASGIApp:
    async def respond(scope: Scope, receive: Receive, send: Send) -> None:
        with held:
            await app(scope, receive, send)

    return respond


def _as_api_error(error: Exception, dialect: Dialect) -> ApiError:
    if isinstance(error, ModelError):
        headers = retry_after(5) if error.status == 503 else {}
        return ApiError(error.status, str(error), error.code, error.param, headers)
    if isinstance(error, RequestError):
        found = ApiError(400, str(error), error.code, error.param)
        found.overflow = (
            (error.tokens, error.context) if isinstance(error, ContextLengthError) else None
        )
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


def make_app(service: Service, gate: Authenticator, metrics: PrometheusMetrics) -> ASGIApp:
    api = _Api(service, gate)
    own = status_routes(service, gate, metrics, api.active)
    apps = {dialect: _app_of(dialect, api, own) for dialect in DIALECTS}

    async def app(scope: Scope, receive: Receive, send: Send) -> None:
        dialect = dialect_of(scope["path"], Headers(scope=scope))
        await api.within_share(dialect, apps[dialect], scope, receive, send)

    # A page that has no key can do nothing, so one that has a key may call.
    for_pages = CORSMiddleware(
        app, ["*"], allow_methods=["*"], allow_headers=["*"], expose_headers=["*"]
    )

    async def either(scope: Scope, receive: Receive, send: Send) -> None:
        await (for_pages if gate.requires_key else app)(scope, receive, send)

    return either


def _tidy(path: str) -> str:
    """Clients join a base URL and a route carelessly. A redirect would lose a proxy's https."""
    return re.sub(r"^/v1(?=/v1/|/api/)", "", "/" + "/".join(filter(None, path.split("/"))))


def error_response_for_path(path: str, headers: Headers, error: ApiError) -> Response:
    """An error in the shape of the protocol that the request seems to be in."""
    return dialect_of(_tidy(path), headers).refuse(error, headers)


class StartupGuard:
    """Answers from the moment that the port is bound: with 503, until there is an `app`."""

    def __init__(self, source: str) -> None:
        self.app: ASGIApp | None = None
        self._source = source

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        scope["path"] = path = _tidy(scope["path"])
        if (app := self.app) is None and path.endswith("/health"):
            app = json_response({"status": "loading", "source": self._source}, 503)
        elif app is None:
            loading = ApiError(503, "The model is loading.", "loading", None, retry_after(5))
            app = error_response_for_path(path, Headers(scope=scope), loading)
        await app(scope, receive, send)
