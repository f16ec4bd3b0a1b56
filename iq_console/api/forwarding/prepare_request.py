"""Finds whether a request is for an upstream's model, and if so prepares it to be forwarded."""

from __future__ import annotations

import asyncio
from functools import partial

import aiohttp
from msgspec.structs import replace
from starlette.responses import Response

from iq_console.api.dialect_interface import Dialect, PreparedRequest, RequestContext
from iq_console.api.errors import ApiError, invalid_value, retry_after_header
from iq_console.api.forwarding.forward_response import (
    ForwardedFormatter,
    missing_route_error,
    raise_if_route_is_missing,
)
from iq_console.api.http.json_decoding import MAX_ANSWERS, split_body
from iq_console.api.prompts.conversation_hints import identify_conversation
from iq_console.api.prompts.sampling_params import class_of_tier
from iq_console.api.submit_and_receive import GenerationRequest
from scheduler.backends.interface import Codec
from scheduler.errors import ModelError
from scheduler.serving.registry.catalog import ModelCatalog, ServedModel
from scheduler.serving.upstream.forwarded_task import forwarded_task
from scheduler.task import ForwardedRequest
from scheduler.upstream.address import UpstreamAddress
from scheduler.upstream.answer_reader import without_key
from scheduler.upstream.probe_session import connection_error, open_session, status_error
from scheduler.upstream.request_body import build_body, limit_tokens, normalize_names, read_field
from scheduler.upstream.request_facts import describe
from scheduler.upstream.routes import Route, find_route
from scheduler.upstream.server_info import UpstreamInfo

# Any other header could carry the client's key, or set its priority at the upstream.
_FORWARDED_HEADERS = ("anthropic-version", "anthropic-beta")
# A request that needs no queue holds its tenant's thread for up to this long.
_UNQUEUED_TIMEOUT_S = 20.0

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

    serving = _serving_upstreams(ctx, model)
    if _lacks_route(serving, route):
        if route.path == "/api/show":  # Ollama's clients ask this of every model that they list.
            return None
        raise missing_route_error(route, model.name)
    if route.kind is None:
        return _ask_upstream(ctx, route, fields, model, serving)
    request = _build_request(ctx, route, fields, model, serving)
    make_formatter = partial(ForwardedFormatter, route, dialect, ctx.request.headers)
    return PreparedRequest(request, make_formatter)


def _serving_upstreams(ctx: RequestContext, model: ServedModel) -> _Upstreams:
    infos = ((address, ctx.service.upstream_info(address.name)) for address in model.upstreams)
    return [(address, info) for address, info in infos if info is not None]


def _lacks_route(serving: _Upstreams, route: Route) -> bool:
    return any(info.kind in route.lacking for _, info in serving)


def _forwarded_headers(ctx: RequestContext) -> dict[str, str]:
    sent = ctx.request.headers
    return {name: sent[name] for name in _FORWARDED_HEADERS if name in sent}


def _find_model(ctx: RequestContext, route: Route, fields: dict[str, bytes]) -> ServedModel | None:
    """Returns the model that a request names, or None if the route's own handler is to say."""
    name = read_field(fields, "model")
    if route.path == "/api/show":
        name = name or read_field(fields, "name")
    catalog = ctx.catalog

    def is_preferred(codec: Codec) -> bool:
        return codec.kind == (route.kind or "generates") and not any(
            model.codec is codec and _lacks_route(_serving_upstreams(ctx, model), route)
            for model in ctx.service.catalog.models
        )

    # llama-server does not tell that its model embeds or reranks, so no model may have that kind.
    has_kind = route.kind is None or any(one.codec.kind == route.kind for one in catalog.models)
    try:
        return catalog.find(name, route.kind if has_kind else None, is_preferred, not has_kind)
    except ModelError:
        if catalog.local_models:
            return None
        raise


def _build_request(
    ctx: RequestContext,
    route: Route,
    fields: dict[str, bytes],
    model: ServedModel,
    serving: _Upstreams,
) -> GenerationRequest:
    kinds = {info.kind for _, info in serving}
    kind = kinds.pop() if len(kinds) == 1 else "other"
    limit = ctx.service.max_output_tokens
    # vLLM and SGLang end an answer at the context's end, and refuse a limit that would pass it.
    if limit and not (kind in ("vLLM", "SGLang") and 0 < model.context_tokens <= limit):
        fields = limit_tokens(route, fields, limit)
    facts = describe(route, fields, kind)
    if facts.answers > MAX_ANSWERS:
        raise invalid_value("n", f"a request may have {MAX_ANSWERS} answers, over all its prompts")

    task = forwarded_task(route, fields, facts, model, ctx.caller, _forwarded_headers(ctx))
    if facts.is_chat:
        hints = identify_conversation(facts.messages, read_field(fields, "prompt_cache_key"))
        task = replace(task, conversation=hints)
    requested_class = class_of_tier(read_field(fields, "service_tier"))
    return GenerationRequest([task], route.id_prefix, requested_class=requested_class)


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
    headers = _forwarded_headers(ctx) | {"content-type": "application/json"}

    def failure(cause: str) -> ApiError:
        message = f"The upstream of {model.name} {cause}."
        return ApiError(502, message, "upstream_error", headers=retry)

    async def ask() -> tuple[int, bytes]:
        url = address.url + route.path
        async with (
            asyncio.timeout(_UNQUEUED_TIMEOUT_S),
            open_session(address) as session,
            session.post(url, data=body, headers=headers, allow_redirects=False) as response,
        ):
            return response.status, await response.read()

    try:
        status, reply = asyncio.run(ask())
    except (aiohttp.ClientError, TimeoutError) as error:
        raise failure(connection_error(address, error).cause) from None
    if status in (401, 403) or 300 <= status < 400:
        raise failure(status_error(address, status).cause)
    raise_if_route_is_missing(status, reply, route, model.name)
    reply = without_key(reply, address.key, is_error=status != 200)
    return Response(reply, status, media_type="application/json")
