"""The ASGI application, which takes an HTTP request from its route to the scheduler's queue.

`_Api.handle_request` is the place to start reading. uvicorn (`http_server.py`) reaches it through
`StartupGuard` and the routers that `make_app` builds. It calls the handler of the request's route,
which each API lists in its `dialects/*/routes.py`.

Everything here runs on the HTTP thread's event loop, except for the call of a route's handler.
"""

from __future__ import annotations

import dataclasses
import secrets
import time
from collections.abc import Awaitable, Callable, Sequence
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
from iq_console.api.access.rate_limits import RateLimitReservation, pass_rate_limits
from iq_console.api.access.rejection_recorder import RejectionRecorder, placeholder_task
from iq_console.api.access.resource_quotas import QuotaUsage, grow_request_memory
from iq_console.api.access.token_budgets import TokenBudgets
from iq_console.api.colleagues.routes import is_colleague_path
from iq_console.api.colleagues.web_page import is_page_request, page_response
from iq_console.api.dialect_interface import Dialect, Endpoint, PreparedRequest, RequestContext
from iq_console.api.dialects import DIALECTS, find_dialect
from iq_console.api.dialects.ollama.routes import is_ollama_command
from iq_console.api.errors import ApiError, error_from_exception, release_frames, retry_after_header
from iq_console.api.forwarding.prepare_request import (
    is_always_queued_for_upstream,
    prepare_for_upstream,
)
from iq_console.api.http.chunked_json import send_in_chunks
from iq_console.api.http.json_encoding import json_response
from iq_console.api.http.request_path import normalize_request, split_path
from iq_console.api.prompts.conversation_hints import conversation_key_from_headers
from iq_console.api.queue_positions import QueuePositions
from iq_console.api.send_response import ResponseSender
from iq_console.api.status_routes import status_routes
from iq_console.api.stored_responses.store import ResponseStore
from iq_console.api.submit_and_receive import ActiveRequest, Generation, GenerationRequest
from scheduler.errors import RequestError
from scheduler.serving.service import Service
from scheduler.task import Caller, Task
from scheduler.telemetry.prometheus_metrics import PrometheusMetrics
from scheduler.upstream.probe_session import OWN_VIA

# Runs a route's handler on a body that has been read, and returns its result and its seconds.
_RunHandler = Callable[[], Awaitable[tuple[PreparedRequest | Response, float]]]


def make_app(
    service: Service,
    authenticator: Authenticator,
    metrics: PrometheusMetrics,
    responses: ResponseStore,
    active_generations: dict[str, ActiveRequest],
    budgets: TokenBudgets,
    queue_positions: QueuePositions,
    colleague_routes: Sequence[Route],
) -> ASGIApp:
    """Builds the ASGI application that serves all four APIs, and routes such as /health."""
    api = _Api(service, authenticator, budgets, responses, active_generations, queue_positions)
    shared_routes = [*status_routes(service, authenticator, metrics), *colleague_routes]
    dialect_apps = {dialect: _make_dialect_app(dialect, api, shared_routes) for dialect in DIALECTS}

    async def route_to_dialect(scope: Scope, receive: Receive, send: Send) -> None:
        dialect = find_dialect(scope["path"], Headers(scope=scope))
        await api.run_within_connection_share(dialect, dialect_apps[dialect], scope, receive, send)

    with_cors = CORSMiddleware(
        route_to_dialect, ["*"], allow_methods=["*"], allow_headers=["*"], expose_headers=["*"]
    )

    async def app(scope: Scope, receive: Receive, send: Send) -> None:
        # Allowing every origin is safe only while a web page needs an API key to do anything.
        if authenticator.requires_key:
            await with_cors(scope, receive, send)
        else:
            await route_to_dialect(scope, receive, send)

    return app


def _make_dialect_app(dialect: Dialect, api: _Api, shared_routes: list[Route]) -> ASGIApp:
    """Builds the router of one API, such as OpenAI's, with errors in that API's format."""
    routes = []
    for endpoint in dialect.make_endpoints():
        handle = api.handle_lightweight_request if endpoint.lightweight else api.handle_request
        handler = partial(handle, dialect, endpoint)
        routes.append(Route(endpoint.path, handler, methods=[endpoint.method], name=endpoint.path))

    async def on_exception(request: Request, error: Exception) -> Response:
        api_error = error_from_exception(error, dialect.unknown_route_hint)
        return dialect.error_response(api_error, request.headers)

    # An exception that only `Exception` matches is also re-raised by Starlette, and so is logged.
    handled = (ApiError, RequestError, HTTPException, ClientDisconnect, Exception)
    return Starlette(
        routes=routes + shared_routes, exception_handlers=dict.fromkeys(handled, on_exception)
    )


class _Api:
    """Carries out the steps that all routes share: authentication, limits and submission."""

    def __init__(
        self,
        service: Service,
        authenticator: Authenticator,
        budgets: TokenBudgets,
        responses: ResponseStore,
        active_generations: dict[str, ActiveRequest],
        queue_positions: QueuePositions,
    ) -> None:
        self._service = service
        self._authenticator = authenticator
        self._budgets = budgets
        self._rejections = RejectionRecorder(service)
        self._responses = responses
        self._queue_positions = queue_positions
        self.active_generations = active_generations  # These are keyed by request id.

    async def handle_request(
        self, dialect: Dialect, endpoint: Endpoint, request: Request
    ) -> ASGIApp:
        """Authenticates, parses and submits a request, and returns the sender of its response.

        Starlette then calls that `ResponseSender`, in `send_response.py`. If the request is
        rejected, or needs no model, a plain response is returned instead.
        """
        held_s = request.state.held_s  # A restart leaves new requests unread for a while.
        arrived_s = time.monotonic() - held_s
        id_suffix = secrets.token_hex(12)
        # A rejection is recorded under `tasks`, which is a placeholder until the body is parsed.
        tasks = [placeholder_task(Caller(tenant=""), id_suffix)]
        key_state = None
        reservation = None
        with ExitStack() as cleanup:
            try:
                # 1. Find the API key, and apply its rate limits before reading the body.
                caller, key_state = self._authenticate(dialect, request.headers)
                tasks = [placeholder_task(caller, id_suffix)]
                admit = partial(key_state.rate_limiter.admit, caller.tenant)
                reservation = await pass_rate_limits(admit, held_s)
                memory = QuotaUsage(key_state.quotas.request_bytes, caller.tenant)
                cleanup.callback(memory.release)

                # 2. Read the body, and parse and tokenize it.
                prepared, prepared_s, run_again = await self._read_and_parse(
                    dialect, endpoint, request, caller, key_state, memory
                )
                if isinstance(prepared, Response):
                    _settle_plain_response(prepared, key_state, reservation, memory)
                    return _with_cleanup(cleanup.pop_all(), send_in_chunks(prepared))

                # 3. Check the prompts, and count them against the budgets and the rate limit.
                tasks = self._label_tasks(prepared.generation_request, id_suffix, request)
                generation_request = dataclasses.replace(prepared.generation_request, tasks=tasks)
                output_limits = self._check_prompts(generation_request, memory)
                await self._budgets.wait_for_room(request, tasks, output_limits)
                reserve = partial(reservation.reserve_tokens, tasks, output_limits)
                await pass_rate_limits(reserve, held_s)

                # 4. Check the key again, in case it has just been revoked, and submit the tasks.
                self._authenticate(dialect, request.headers)
                unsent_bytes = QuotaUsage(key_state.quotas.response_bytes, caller.tenant)
                prepare_again = partial(self._prepare_again, run_again, dialect, request, id_suffix)
                generation = Generation(
                    self._service, generation_request, reservation, unsent_bytes, prepare_again
                )
                sender = self._make_sender(
                    generation, prepared, dialect, request, caller, key_state
                )
                # The service's thread goes on in `Service._admit`, and this one in `sender`.
                generation.submit(time.monotonic() - arrived_s, prepared_s)
                self._budgets.note_submitted(
                    generation.scheduler_ids.values(), tasks, output_limits
                )
                return _with_cleanup(cleanup.pop_all(), sender)
            except BaseException as error:
                if reservation is not None:
                    reservation.abandon()
                release_frames(error)
                if not isinstance(error, ApiError | RequestError):
                    raise
                error.__traceback__ = None
                api_error = error_from_exception(error, dialect.unknown_route_hint)
                self._rejections.record(api_error, tasks)
                return self._error_response(dialect, request, key_state, api_error)

    async def _read_and_parse(
        self,
        dialect: Dialect,
        endpoint: Endpoint,
        request: Request,
        caller: Caller,
        key_state: KeyState,
        memory: QuotaUsage,
    ) -> tuple[PreparedRequest | Response, float, _RunHandler]:
        """Reads the request's body, and runs the route's handler to parse and tokenize it.

        The handler runs on one of the tenant's own threads, off the event loop. This returns the
        handler's result, the seconds that it took, and a function that runs it again.
        """
        run_handler = partial(self._run_handler, dialect, endpoint, request, caller, key_state)
        count_others = partial(self._authenticator.count_other_busy_tenants, key_state)
        is_quick = is_always_queued_for_upstream(self._service.catalog, endpoint.path)
        return await key_state.threads.read_and_prepare(
            request, caller.tenant, memory, run_handler, count_others, is_quick
        )

    def _run_handler(
        self,
        dialect: Dialect,
        endpoint: Endpoint,
        request: Request,
        caller: Caller,
        key_state: KeyState,
        body: bytearray,
    ) -> PreparedRequest | Response:
        ctx = self._context(request, body, caller, key_state)
        forwarded = prepare_for_upstream(ctx, dialect, endpoint.path)
        if forwarded is not None:
            return forwarded
        # For POST /v1/chat/completions, the handler is `create_chat_completion`, in
        # `dialects/openai/chat_completions.py`.
        prepared = endpoint.handler(ctx)
        assert not isinstance(prepared, Awaitable)
        if isinstance(prepared, PreparedRequest):
            task = prepared.generation_request.tasks[0]
            # A handler may choose another model than `prepare_for_upstream` did, if none is named.
            if self._service.catalog.model_for(task).upstreams:
                raise RequestError("Name the model that is meant in `model`.", "model")
            self._service.check_model_files(task)
        return prepared

    def _context(
        self, request: Request, body: bytearray, caller: Caller, key_state: KeyState
    ) -> RequestContext:
        active = self.active_generations
        return RequestContext(
            request, body, caller, self._service, active, self._responses, key_state.models
        )

    async def _prepare_again(
        self, run_handler: _RunHandler, dialect: Dialect, request: Request, id_suffix: str
    ) -> GenerationRequest | None:
        """Tokenizes a request again after its model has changed. None means that it needs none."""
        prepared, _ = await run_handler()
        self._authenticate(dialect, request.headers)
        if isinstance(prepared, Response):
            return None
        tasks = self._label_tasks(prepared.generation_request, id_suffix, request)
        return dataclasses.replace(prepared.generation_request, tasks=tasks)

    def _check_prompts(self, request: GenerationRequest, memory: QuotaUsage) -> list[int]:
        """Raises unless the prompts fit the model's context and the tenant's memory quota.

        It charges the prompts' memory to that quota, and returns the most tokens that each of the
        request's answers may have.
        """
        for task in request.tasks:
            self._service.validate_prompt(task, request.prompt_param)
        grow_request_memory(memory, request.prompt_bytes)
        return [self._service.output_limit_for(task) for task in request.tasks]

    def _make_sender(
        self,
        generation: Generation,
        prepared: PreparedRequest,
        dialect: Dialect,
        request: Request,
        caller: Caller,
        key_state: KeyState,
    ) -> ResponseSender:
        """Returns the ASGI application that will send a generation's output to the client."""
        count_others = partial(self._authenticator.count_other_busy_tenants, key_state)
        return ResponseSender(
            generation,
            prepared.make_formatter(generation),
            error_response=partial(self._error_response, dialect, request, key_state),
            run_on_thread=partial(
                key_state.threads.response_thread.run, request, caller.tenant, count_others
            ),
            active_generations=self.active_generations,
            queue_positions=self._queue_positions,
        )

    async def handle_lightweight_request(
        self, dialect: Dialect, endpoint: Endpoint, request: Request
    ) -> ASGIApp:
        """Answers a request that has no body and needs no model, such as a list of the models."""
        caller, key_state = self._authenticate(dialect, request.headers)
        ctx = self._context(request, bytearray(), caller, key_state)
        response = endpoint.handler(ctx)
        if isinstance(response, Awaitable):
            return await response
        assert isinstance(response, Response)
        return response

    async def run_within_connection_share(
        self, dialect: Dialect, app: ASGIApp, scope: Scope, receive: Receive, send: Send
    ) -> None:
        """Runs `app`, or sends 429 if the tenant already uses its fair share of the connections."""
        headers = Headers(scope=scope)
        key_state = None
        path = scope["path"]
        if not (path.endswith(("/health", "/metrics")) or is_colleague_path(path)):
            with suppress(ApiError):  # The route itself rejects a caller that has no key.
                caller, key_state = self._authenticate(dialect, headers)
        if key_state is None:
            await app(scope, receive, send)
            return

        connection = scope["state"]["connection"]
        connection.assign_to_tenant(caller.tenant.partition("/")[0])
        quota = key_state.quotas.connections
        quota.limit = self._authenticator.connection_share(key_state, connection.table.busy_left)
        usage = QuotaUsage(quota, caller.tenant)
        if not usage.fits(1):
            error = key_state.rate_limiter.limit_error("only its share of the server's connections")
            self._rejections.record(error, [placeholder_task(caller, secrets.token_hex(12))])
            await dialect.error_response(error, headers)(scope, receive, send)
            return

        usage.resize(1)
        try:
            with connection.busy():
                await app(scope, receive, send)
        finally:
            usage.release()

    def _authenticate(self, dialect: Dialect, headers: Headers) -> tuple[Caller, KeyState]:
        return self._authenticator.authenticate(headers, dialect.credential_readers)

    def _label_tasks(
        self, request: GenerationRequest, id_suffix: str, http_request: Request
    ) -> list[Task]:
        """Returns copies of a request's tasks, with its id, conversation key and service class.

        A task is one answer to generate, and the service class sets its priority. The conversation
        key tells the scheduler which conversation's cached prefix the request continues.
        """
        headers = http_request.headers
        default_key = conversation_key_from_headers(headers)
        # Several answers to one prompt are one conversation.
        if not default_key and request.answers_per_prompt == len(request.tasks) > 1:
            default_key = id_suffix
        requested_class = headers.get("x-inferqueue-class") or request.requested_class
        return [
            replace(
                task,
                request_id=request.id_prefix + id_suffix,
                conversation=replace(task.conversation, key=task.conversation.key or default_key),
                caller=self._authenticator.with_requested_class(task.caller, requested_class),
                waited_for_restart=http_request.state.held_s > 0,
            )
            for task in request.tasks
        ]

    def _error_response(
        self, dialect: Dialect, request: Request, key_state: KeyState | None, error: ApiError
    ) -> ASGIApp:
        """Returns an ASGI application that sends an error in the format of the request's API.

        A 429 is delayed if its API key is retrying in a loop while other tenants are being served.
        The application keeps no reference to the request or the exception, so the request's body
        can be freed during the delay.
        """
        response = dialect.error_response(error, request.headers)
        is_rate_limited = error.status == 429

        async def send_error(scope: Scope, receive: Receive, send: Send) -> None:
            if key_state is not None and is_rate_limited:
                await self._authenticator.delay_rejection(key_state)
            await response(scope, receive, send)

        return send_error


def _settle_plain_response(
    response: Response, key_state: KeyState, reservation: RateLimitReservation, memory: QuotaUsage
) -> None:
    """Does the accounting for a request that was answered without running the model.

    It counts the response's body against the tenant's memory quota, releases what the request
    reserved of the rate limits, and adds the rate-limit headers.
    """
    grow_request_memory(memory, len(response.body))
    reservation.abandon()
    response.headers.update(key_state.rate_limiter.response_headers())


def _with_cleanup(cleanup: ExitStack, app: ASGIApp) -> ASGIApp:
    """Wraps a response so that `cleanup` runs once the response has been sent, or has failed."""

    async def respond(scope: Scope, receive: Receive, send: Send) -> None:
        with cleanup:
            await app(scope, receive, send)

    return respond


class StartupGuard:
    """The outermost ASGI application, which answers 503 until the model has loaded.

    The server binds its port before it loads a model, and sets `app` once it is ready. The guard
    also normalizes the path of every request, and serves the page that a browser gets from `/`.
    """

    def __init__(self, source: str) -> None:
        self.app: ASGIApp | None = None
        self._source = source  # /health reports this as "real" or "mock".

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        normalize_request(scope)
        if (b"via", OWN_VIA.encode()) in scope["headers"]:  # Its upstream is its own address.
            await Response(status_code=508)(scope, receive, send)
            return
        page = page_response() if is_page_request(scope) else None
        app = page or self.app or self._loading_response(scope["path"], Headers(scope=scope))
        await app(scope, receive, send)

    def _loading_response(self, path: str, headers: Headers) -> Response:
        if path.endswith("/health"):
            return json_response({"status": "loading", "source": self._source}, 503)
        if path == "/" and is_ollama_command(headers):
            return Response()  # It asks with HEAD, so only its next request can show it the cause.
        error = ApiError(503, "The model is loading.", "loading", headers=retry_after_header(5))
        return error_response_for_path(path, headers, error)


def error_response_for_path(path: str, headers: Headers, error: ApiError) -> Response:
    """Formats an error that comes before routing, in the style of the API that the path is in."""
    _, route = split_path(path)
    return find_dialect(route, headers).error_response(error, headers)
