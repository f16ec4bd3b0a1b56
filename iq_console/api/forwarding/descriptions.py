"""Reads what upstreams say of their models, for our own /api/tags, /api/ps and /props."""

from __future__ import annotations

from contextlib import suppress

from iq_console.api.dialect_interface import RequestContext
from iq_console.api.http.json_encoding import Json
from scheduler.serving.registry.catalog import ServedModel
from scheduler.upstream.address import UpstreamAddress
from scheduler.upstream.probe_load import router_query
from scheduler.upstream.probe_session import UpstreamError, fetch_json, open_session


async def read_ollama_entries(ctx: RequestContext, path: str) -> dict[str, Json | None]:
    """Returns the entries of one of Ollama's lists, by our name for each of the sender's models.

    A model that the list lacks has None. One that no Ollama is serving now is left out.
    """
    listings: dict[UpstreamAddress, list[Json]] = {}
    entries: dict[str, Json | None] = {}
    for model in ctx.catalog.models:
        for address in model.upstreams:
            info = ctx.service.upstream_info(address.name)
            if info is None or info.kind != "Ollama" or entries.get(model.name):
                continue
            if address not in listings:
                listings[address] = (await _fetch_object(address, path)).get("models") or []
            name = model.model_on(info).name
            found = (entry for entry in listings[address] if entry.get("name") == name)
            entries[model.name] = next(found, None)
    return entries


async def read_llama_server_props(ctx: RequestContext, model: ServedModel) -> Json:
    """Returns the /props of a llama-server that is serving a model now, or else nothing."""
    for address in model.upstreams:
        info = ctx.service.upstream_info(address.name)
        if info is not None and info.kind == "llama-server":
            return await _fetch_object(address, "/props" + router_query(model.model_on(info).name))
    return {}


async def _fetch_object(address: UpstreamAddress, path: str) -> Json:
    with suppress(UpstreamError):
        async with open_session(address) as session:
            return await fetch_json(session, address, path, Json) or {}
    return {}
