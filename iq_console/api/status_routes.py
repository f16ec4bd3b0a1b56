"""Serves InferQueue's own routes: /, /health and /metrics."""

from __future__ import annotations

import anyio
from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response
from starlette.routing import Route

from iq_console.api.access.authentication import Authenticator
from iq_console.api.http.json_encoding import json_response
from scheduler.serving.service import Service
from scheduler.telemetry.prometheus_metrics import PrometheusMetrics


def status_routes(
    service: Service, authenticator: Authenticator, metrics: PrometheusMetrics
) -> list[Route]:
    """Returns the routes by which clients and Prometheus check the server."""

    async def root(request: Request) -> Response:
        # Ollama's clients look for the last three words, to find out whether a server is up.
        text = "InferQueue is here. For clients that ask: Ollama is running"
        return PlainTextResponse(text, headers={"vary": "Accept"})  # A browser gets a page.

    async def health(request: Request) -> Response:
        status = service.health
        body: dict[str, object] = {"status": status, "source": service.bus.header.source}
        if problems := service.upstream_problems:
            body["reason"] = " ".join(
                f"The upstream {name} {why}." for name, why in problems.items()
            )
        return json_response(body, 200 if status in ("ok", "degraded") else 503)

    async def prometheus_metrics(request: Request) -> Response:
        authenticator.authorize_metrics(request.headers)
        text = await anyio.to_thread.run_sync(metrics.render)
        return Response(text, media_type="text/plain; version=0.0.4")

    return [
        Route("/", root),
        Route("/v1", root),
        Route("/health", health),
        Route("/v1/health", health),
        Route("/metrics", prometheus_metrics),
    ]
