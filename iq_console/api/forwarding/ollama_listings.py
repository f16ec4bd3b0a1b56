"""Reads what Ollama says of its models in /api/tags and /api/ps, for our own answers to those."""

from __future__ import annotations

from contextlib import suppress

from msgspec import Struct

from iq_console.api.dialect_interface import RequestContext
from iq_console.api.http.json_encoding import Json
from scheduler.upstream.address import UpstreamAddress
from scheduler.upstream.probe_session import UpstreamError, fetch_json, open_session


class _Listing(Struct):
    models: list[Json] | None = None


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
                listings[address] = await _fetch_listing(address, path)
            name = model.model_on(info).name
            found = (entry for entry in listings[address] if entry.get("name") == name)
            entries[model.name] = next(found, None)
    return entries


async def _fetch_listing(address: UpstreamAddress, path: str) -> list[Json]:
    with suppress(UpstreamError):
        async with open_session(address) as session:
            listing = await fetch_json(session, address, path, _Listing)
            if listing and listing.models:
                return listing.models
    return []
