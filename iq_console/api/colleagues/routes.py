"""Serves a caller's own business: /v1/me, /v1/queue and /v1/requests.

None of these counts against a key's rate limits or budgets, so all work for a key that is past one.
"""

from __future__ import annotations

import heapq
import re
from collections.abc import Mapping

import msgspec
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from iq_console.api.access.allowed_models import restrict_catalog
from iq_console.api.access.authentication import Authenticator, KeyState
from iq_console.api.access.caller_status import describe_caller
from iq_console.api.access.token_budgets import TokenBudgets
from iq_console.api.colleagues.own_story import (
    VisibleModels,
    own_explanation,
    own_model,
    own_summary,
)
from iq_console.api.colleagues.request_history import RequestHistory
from iq_console.api.colleagues.web_page import without_own_page_headers
from iq_console.api.errors import ApiError, invalid_value
from iq_console.api.http.json_encoding import Json, json_response
from iq_console.api.queue_positions import QueuePositions
from iq_console.api.submit_and_receive import ActiveRequest, find_own_generation
from iq_console.reports.reason_code_text import wait_explanation
from iq_console.reports.request_explanation import explanation_paragraphs
from scheduler.core.request import matches_tenant
from scheduler.serving.service import Service
from scheduler.task import Caller
from scheduler.telemetry.request_log import is_waiting
from workloads.analysis.explain_request import find_id_token

# Each request in flight adds this much to how long a poll with `limit` reuses the queue's order.
_POLL_REUSE_S_PER_REQUEST = 0.004


def is_colleague_path(path: str) -> bool:
    """Whether a path is one of these routes, which must work for a tenant that is at any limit."""
    return re.match(r"/v1/(me|queue|requests)(/|$)", path) is not None


def colleague_routes(
    service: Service,
    authenticator: Authenticator,
    active_generations: Mapping[str, ActiveRequest],
    positions: QueuePositions,
    budgets: TokenBudgets,
    history: RequestHistory,
) -> list[Route]:
    """Returns the routes by which callers see their limits, and see or cancel their requests."""

    async def describe_own_key(request: Request) -> Response:
        caller, key_state = _authenticate(authenticator, request)
        status = msgspec.to_builtins(describe_caller(caller, key_state, budgets))
        catalog = restrict_catalog(service.catalog, key_state.models)
        models: list[Json] = [
            {
                "id": model.name,
                "kind": model.settings.kind,
                "context_length": model.context_tokens or None,
            }
            for model in catalog.models
        ]
        models += [
            {"id": model.settings.name, "kind": None, "context_length": None}
            for model in catalog.waiting
        ]
        return _private_response(status | {"available_models": models})

    async def list_own_requests(request: Request) -> Response:
        caller, key_state = _authenticate(authenticator, request)
        limit = _parse_limit(request)
        live = service.bus.request_log.live
        own = [
            (generation, index, record)
            for generation in active_generations.values()
            if generation.tenant == caller.tenant
            for index, scheduler_id in generation.scheduler_ids.items()
            if (record := live.get(scheduler_id))
        ]
        shown = own
        max_age_s = 0.0
        if limit is not None:
            shown = heapq.nsmallest(limit, own, key=lambda one: is_waiting(one[2]))
            max_age_s = len(live) * _POLL_REUSE_S_PER_REQUEST
        if any(is_waiting(record) for _, _, record in shown):
            await positions.refresh(max_age_s)

        models = _visible_models(service, key_state)
        rows = []
        for generation, index, record in shown:
            if record.end is None:
                status = positions.describe(record)
                why = status["reason"] and wait_explanation(status["reason"])
                model = own_model(generation.model, record.arrival.prompt_tokens, models)
                rows.append(
                    {"id": generation.id, "index": index, "model": model, **status, "why": why}
                )
        records = list(live.values())  # The service's thread changes the dict meanwhile.
        waiting = sum(map(is_waiting, records))
        controls = service.controls
        return _private_response(
            {
                "object": "list",
                "policy": controls.policy,
                "held": controls.held or matches_tenant(caller.tenant, controls.held_tenants),
                "running": len(records) - waiting,
                "waiting": waiting,
                "total": len(own) - len(shown) + len(rows),
                "data": rows,
            }
        )

    async def cancel_own_request(request: Request) -> Response:
        caller, _ = _authenticate(authenticator, request)
        request_id = request.path_params["id"]
        find_own_generation(active_generations, request_id, caller.tenant).cancel("client")
        return _private_response({"id": request_id, "cancelled": True})

    async def list_recent_requests(request: Request) -> Response:
        caller, key_state = _authenticate(authenticator, request)
        models = _visible_models(service, key_state)
        rows = [own_summary(one, models) for one in await history.recent(caller.tenant)]
        return _private_response({"object": "list", "data": rows})

    async def explain_own_request(request: Request) -> Response:
        caller, key_state = _authenticate(authenticator, request)
        token = find_id_token(request.path_params["id"])
        explanation = await history.explain(caller.tenant, token) if token else None
        if explanation is None:
            message = (
                "No request of yours with that id is on record. Give its response's x-request-id, "
                "its `id` or a tool call's. Old records are deleted."
            )
            raise ApiError(404, message, "not_found")
        models = _visible_models(service, key_state)
        own = own_explanation(explanation, models, service.bus.header.run)
        story = list(explanation_paragraphs(own))
        return _private_response(msgspec.to_builtins(own) | {"story": story})

    return [
        Route("/v1/me", describe_own_key),
        Route("/v1/queue", list_own_requests),
        Route("/v1/queue/{id}", cancel_own_request, methods=["DELETE"]),
        Route("/v1/requests", list_recent_requests),
        Route("/v1/requests/{id}", explain_own_request),
    ]


def _authenticate(authenticator: Authenticator, request: Request) -> tuple[Caller, KeyState]:
    """Authenticates a request. Only these routes take one from the page of a keyless server."""
    return authenticator.authenticate(without_own_page_headers(request.headers))


def _visible_models(service: Service, key_state: KeyState) -> VisibleModels:
    return restrict_catalog(service.catalog, key_state.models).names if key_state.models else None


def _parse_limit(request: Request) -> int | None:
    text = request.query_params.get("limit")
    if text is not None and not re.fullmatch("[0-9]{1,9}", text):
        raise invalid_value("limit", "it must be a whole number, from 0 up")
    return None if text is None else int(text)


def _private_response(body: Json) -> Response:
    return json_response(body, headers={"cache-control": "no-store"})
