"""Finds whether a request is for an upstream's model, and if so prepares it to be forwarded."""

from __future__ import annotations

import asyncio
import json
from functools import partial

from msgspec.structs import replace
from starlette.responses import Response

from iq_console.api.dialect_interface import Dialect, PreparedRequest, RequestContext
from iq_console.api.errors import ApiError, invalid_value, retry_after_header
from iq_console.api.forwarding.forward_response import ForwardedFormatter, missing_route_error
from iq_console.api.http.json_decoding import MAX_ANSWERS, split_body
from iq_console.api.prompts.conversation_hints import identify_conversation
from iq_console.api.submit_and_receive import GenerationRequest
from scheduler.errors import ModelError
from scheduler.serving.registry.catalog import ModelCatalog, ServedModel
from scheduler.serving.upstream.forwarded_task import forwarded_task
from scheduler.task import ForwardedRequest
from scheduler.upstream.address import UpstreamAddress
from scheduler.upstream.probe_session import UpstreamError, fetch, open_session, status_error
from scheduler.upstream.request_body import build_body, limit_tokens, normalize_names, read_field
from scheduler.upstream.request_facts import describe
from scheduler.upstream.routes import Route, find_route
from scheduler.upstream.server_info import UpstreamInfo

# Any other header could carry the client's key, or set its priority at the upstream.
_FORWARDED_HEADERS = ("anthropic-version", "anthropic-beta")

_Upstreams = list[tuple[UpstreamAddress, UpstreamInfo]]


def is_always_queued_for_upstream(catalog: ModelCatalog, path: str) -> bool:
    """Whether preparing a request to the route `path` neither tokenizes nor waits for anything."""
    route = find_route(path)
    has_only_upstreams = bool(catalog.models) and not catalog.local_models
    return has_only_upstreams and route is not None and route.kind is not None


def prepare_for_upstream(
    ctx: RequestContext, dialect: Dialect, path: str
) -> PreparedRequest | Response | None:
    """Handles a request to the route `path`, or returns None unless its model is an upstream's."""
    catalog = ctx.service.catalog
    route = find_route(path)
    if route is None or len(catalog.local_models) == len(catalog.models):
        return None
    fields = normalize_names(split_body(ctx.body))
    model = _find_model(ctx, route, fields)
    if model is None or not model.upstreams:
        return None

    infos = ((address, ctx.service.upstream_info(address.name)) for address in model.upstreams)
    serving = [(address, info) for address, info in infos if info is not None]
    if any(info.kind in route.lacking for _, info in serving):
        if route.path == "/api/show":  # Ollama's clients ask this of every model that they list.
            return None
        raise missing_route_error(route, model.name)
    if route.kind is None:
        return _ask_upstream(ctx, route, fields, model, serving)
    request = _build_request(ctx, route, fields, model, serving)
    make_formatter = partial(ForwardedFormatter, route, dialect, ctx.request.headers)
    return PreparedRequest(request, make_formatter)


def _find_model(ctx: RequestContext, route: Route, fields: dict[str, bytes]) -> ServedModel | None:
    """Returns the model that a request names, or None if the route's own handler is to say."""
    name = read_field(fields, "model")
    if route.path == "/api/show":
        name = name or read_field(fields, "name")
    try:
        return ctx.catalog.find(name, route.kind, lambda codec: codec.kind == "generates")
    except ModelError:
        if ctx.catalog.local_models:
            return None
        raise


def _build_request(
    ctx: RequestContext,
    route: Route,
    fields: dict[str, bytes],
    model: ServedModel,
    serving: _Upstreams,
) -> GenerationRequest:
    if ctx.service.max_output_tokens:
        fields = limit_tokens(route, fields, ctx.service.max_output_tokens)
    kinds = {info.kind for _, info in serving}
    facts = describe(route, fields, kinds.pop() if len(kinds) == 1 else "other")
    if facts.answers > MAX_ANSWERS:
        raise invalid_value("n", f"a request may have {MAX_ANSWERS} answers, over all its prompts")

    sent_headers = ctx.request.headers
    headers = {name: sent_headers[name] for name in _FORWARDED_HEADERS if name in sent_headers}
    task = forwarded_task(route, fields, facts, model, ctx.caller, headers)
    if facts.is_chat:
        hints = identify_conversation(facts.messages, read_field(fields, "prompt_cache_key"))
        task = replace(task, conversation=hints)
    return GenerationRequest([task], route.id_prefix)


def _ask_upstream(
    ctx: RequestContext,
    route: Route,
    fields: dict[str, bytes],
    model: ServedModel,
    serving: _Upstreams,
) -> Response:
    """Forwards a request that needs no queue, such as one to tokenize, and waits for its answer."""
    retry = retry_after_header(5)
    if not serving:
        raise ApiError(503, f"The upstream of {model.name} is down.", "loading", headers=retry)
    address, info = serving[0]
    request = ForwardedRequest(route=route.path, fields=fields)
    body = build_body(request, info.kind, model.model_on(info).name, ctx.caller, "")

    async def ask() -> tuple[int, bytes]:
        async with open_session(address) as session:
            return await fetch(session, address, route.path, json.loads(body))

    try:
        status, reply = asyncio.run(ask())
        if status in (401, 403) or 300 <= status < 400:
            raise status_error(address, status)
    except UpstreamError as error:
        message = f"The upstream of {model.name} {error.cause}."
        raise ApiError(502, message, "upstream_error", headers=retry) from None
    if status in (404, 405):
        raise missing_route_error(route, model.name)
    if address.key and status != 200:
        reply = reply.replace(address.key.encode(), b"***")
    return Response(reply, status, media_type="application/json")
