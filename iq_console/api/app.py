"""The routes."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import anyio
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import ASGIApp

from iq_console.api.access import Caller, Gate
from iq_console.api.bodies import read_body
from iq_console.api.config import Config
from iq_console.api.dialects.openai import chat, completions, responses
from iq_console.api.errors import ApiError, json_response
from iq_console.api.generation import Generation
from iq_console.api.reply import Json, Order, Reply
from scheduler.backends.engine import Codec
from scheduler.core.events import Place
from scheduler.errors import RequestError
from scheduler.predictors.cues import Question
from scheduler.serving.job import Job
from scheduler.serving.runtime import Runtime
from scheduler.telemetry.ledger import waited_s
from scheduler.telemetry.metrics import Metrics

Reader = Callable[[bytearray, Codec, int], Order]
_PREPARING_THREADS = 4


class _Api:
    def __init__(self, runtime: Runtime, gate: Gate, metrics: Metrics) -> None:
        self._runtime, self._gate, self._metrics = runtime, gate, metrics
        self._active: dict[str, Generation] = {}
        self._preparing = anyio.CapacityLimiter(_PREPARING_THREADS)

    async def generate(self, read: Reader, request: Request) -> Any:
        runtime, caller = self._runtime, self._gate.caller(request.headers)
        self._check_limits(caller, [])
        raw = await read_body(request)
        engine = runtime.engine
        order = await anyio.to_thread.run_sync(
            read, raw, engine.codec, engine.info.context_tokens, limiter=self._preparing
        )
        generation = Generation(runtime, caller, order.prompts, order.body.n, order.id_prefix)
        jobs = generation.jobs(order.body.cap, order.body.stream)
        for job in jobs:
            runtime.check(job)
        self._check_limits(caller, jobs)
        return Reply(order, generation, jobs, self._active)

    def _check_limits(self, caller: Caller, jobs: list[Job]) -> None:
        """With no jobs yet, only whether the key has anything left, which spares tokenizing."""
        try:
            caller.allowance.check(max(1, len(jobs)), max(1, sum(len(job.tokens) for job in jobs)))
        except ApiError:
            unread = Job(
                tokens=(),
                question=Question("", 0),
                tenant=caller.tenant,
                service_class=caller.service_class,
                origin="api",
            )
            for job in jobs or [unread]:
                self._runtime.refuse(job, "rate_limit")
            raise

    def _model(self) -> Json:
        header = self._runtime.hub.header
        about = {"created": int(header.started_at), "owned_by": "inferqueue"}
        context = {"context_length": header.model.context_tokens}
        return {"id": header.model.name, "object": "model", **about, **context}

    async def models(self, request: Request) -> Response:
        self._gate.caller(request.headers)
        if request.path_params.get("name"):
            return json_response(self._model())
        return json_response({"object": "list", "data": [self._model()]})

    async def health(self, request: Request) -> Response:
        runtime = self._runtime
        status = "ok" if runtime.ready else "loading"
        status = (
            "failed" if runtime.failure else "draining" if runtime.controls.draining else status
        )
        body = {"status": status, "source": runtime.engine.source}
        return json_response(body, 200 if status == "ok" else 503)

    async def metrics(self, request: Request) -> Response:
        self._gate.caller(request.headers)
        return Response(self._metrics.render(), media_type="text/plain; version=0.0.4")

    async def queue(self, request: Request) -> Response:
        tenant, runtime = self._gate.caller(request.headers).tenant, self._runtime
        hub, now = runtime.hub, runtime.hub.now()
        own = [g for g in self._active.values() if g.caller.tenant == tenant]
        places = {place.id: (i, place) for i, place in enumerate(await self._places(), start=1)}
        rows = []
        for generation in own:
            for index, id in enumerate(generation.request_ids):
                if (record := hub.ledger.live.get(id)) is None:
                    continue
                row = {"id": generation.id, "index": index, "state": record.phases[-1][1]}
                row |= {"waited_s": round(waited_s(record, now), 2), "generated": record.generated}
                row |= dict.fromkeys(("position", "reason", "starts_in_s"))
                if id in places and row["state"] in ("waiting", "paused"):
                    position, place = places[id]
                    starts = [
                        round(max(0.0, t - now), 2) for t in (place.earliest_s, place.latest_s)
                    ]
                    row |= {"position": position, "reason": place.reason, "starts_in_s": starts}
                rows.append(row)
        about = {"policy": runtime.controls.policy, "waiting": len(places)}
        return json_response({"object": "list", **about, "data": rows})

    async def _places(self) -> tuple[Place, ...]:
        """The order is published a few times a second; wait for one that holds the last arrival."""
        ranking = self._runtime.worker.ranking
        with anyio.move_on_after(0.6):
            while ranking.stale:
                ranking.asked = True
                await anyio.sleep(0.02)
        return ranking.places

    async def cancel(self, request: Request) -> Response:
        tenant = self._gate.caller(request.headers).tenant
        generation = self._active.get(request.path_params["id"])
        if generation is None or generation.caller.tenant != tenant:
            raise ApiError(404, "You have no request with that id in flight.", "not_found")
        generation.cancel("client")
        return json_response({"id": generation.id, "cancelled": True})

    async def explain(self, request: Request, error: Exception) -> Response:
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


def make_app(runtime: Runtime, config: Config, metrics: Metrics, loopback: bool) -> ASGIApp:
    api = _Api(runtime, Gate(config, loopback), metrics)
    readers: dict[str, Reader] = {
        "chat/completions": chat.order,
        "completions": completions.order,
        "responses": responses.order,
    }
    routes = [
        Route("/health", api.health),
        Route("/v1/health", api.health),
        Route("/metrics", api.metrics),
    ]
    for base in ("/v1", ""):  # llama-server answers without the /v1 too
        routes += [
            Route(f"{base}/{path}", partial(api.generate, read), methods=["POST"], name=path)
            for path, read in readers.items()
        ]
        routes += [
            Route(f"{base}/models", api.models),
            Route(f"{base}/models/{{name:path}}", api.models),
        ]
    routes += [
        Route("/v1/queue", api.queue),
        Route("/v1/queue/{id}", api.cancel, methods=["DELETE"]),
    ]
    handled = (ApiError, RequestError, HTTPException, ClientDisconnect, Exception)
    app = Starlette(routes=routes, exception_handlers=dict.fromkeys(handled, api.explain))
    if not config.keys:
        return app
    # A page that has no key can do nothing, so one that has a key may call.
    return CORSMiddleware(
        app, ["*"], allow_methods=["*"], allow_headers=["*"], expose_headers=["*"]
    )
