"""The routes that are this server's own: its health, its metrics, and a caller's place in line."""

from __future__ import annotations

import asyncio
from collections.abc import Mapping
from typing import Any

import anyio
from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response
from starlette.routing import Route

from iq_console.api.access.authentication import Authenticator
from iq_console.api.errors import json_response
from iq_console.api.generation import Generation, find_own_generation
from scheduler.core.events import QueuePosition, RequestRecord
from scheduler.serving.service import Service
from scheduler.telemetry.prometheus_metrics import PrometheusMetrics
from scheduler.telemetry.request_log import waited_s

_PLACES_WAIT_S = 3.0


def _row(
    record: RequestRecord, place: tuple[int, QueuePosition] | None, now: float
) -> dict[str, Any]:
    row: dict[str, Any] = {
        "state": record.phases[-1][1],
        "waited_s": round(waited_s(record, now), 2),
    }
    row |= {"generated": record.generated, "position": None, "reason": None, "starts_in_s": None}
    if place is None or row["state"] not in ("waiting", "paused"):
        return row
    position, found = place
    if starts := found.starts_in_s(now):
        row["starts_in_s"] = [round(seconds, 2) for seconds in starts]
    return row | {"position": position, "reason": found.reason}


def status_routes(
    service: Service,
    gate: Authenticator,
    metrics: PrometheusMetrics,
    active: Mapping[str, Generation],
) -> list[Route]:
    async def health(request: Request) -> Response:
        status = service.health
        body = {"status": status, "source": service.bus.header.source}
        return json_response(body, 200 if status in ("ok", "degraded") else 503)

    async def root(request: Request) -> Response:
        return PlainTextResponse("InferQueue is here. For clients that ask: Ollama is running")

    async def figures(request: Request) -> Response:
        gate.authorize_metrics(request.headers)
        return Response(metrics.render(), media_type="text/plain; version=0.0.4")

    async def queue(request: Request) -> Response:
        tenant = gate.authenticate(request.headers)[0].tenant
        own = [generation for generation in active.values() if generation.tenant == tenant]
        order: tuple[QueuePosition, ...] = ()
        with anyio.move_on_after(_PLACES_WAIT_S):
            order = await asyncio.wrap_future(service.queue_order())
        places = {place.id: (i, place) for i, place in enumerate(order, start=1)}
        rows = [
            {"id": generation.id, "index": index} | _row(record, places.get(id), service.bus.now())
            for generation in own
            for index, id in enumerate(generation.request_ids)
            if (record := service.bus.request_log.live.get(id)) is not None
        ]
        about = {"policy": service.controls.policy, "waiting": len(places)}
        return json_response({"object": "list", **about, "data": rows})

    async def cancel(request: Request) -> Response:
        tenant = gate.authenticate(request.headers)[0].tenant
        id = request.path_params["id"]
        find_own_generation(active, id, tenant).cancel("client")
        return json_response({"id": id, "cancelled": True})

    return [
        Route("/", root),
        Route("/v1", root),
        Route("/health", health),
        Route("/v1/health", health),
        Route("/metrics", figures),
        Route("/v1/queue", queue),
        Route("/v1/queue/{id}", cancel, methods=["DELETE"]),
    ]
