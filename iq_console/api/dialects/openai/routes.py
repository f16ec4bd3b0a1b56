"""OpenAI's routes. llama-server answers them without the /v1 too."""

from __future__ import annotations

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from iq_console.api.access import Gate
from iq_console.api.dialects.openai import chat, completions, responses
from iq_console.api.errors import json_response
from iq_console.api.reply import Json, Parse
from scheduler.serving.catalog import Listing
from scheduler.serving.service import Service

_BASES = ("/v1", "")
PARSERS: dict[str, Parse] = {
    f"{base}/{path}": parse
    for base in _BASES
    for path, parse in (
        ("chat/completions", chat.parse),
        ("completions", completions.parse),
        ("responses", responses.parse),
    )
}


def model_routes(service: Service, gate: Gate) -> list[Route]:
    def entry(listing: Listing) -> Json:
        about = {"created": int(service.hub.header.started_at), "owned_by": "inferqueue"}
        context = {"context_length": listing.context_tokens}
        return {"id": listing.name, "object": "model", **about, **context}

    async def models(request: Request) -> Response:
        gate.admit(request.headers)
        if name := request.path_params.get("name"):
            return json_response(entry(service.catalog.find(name)))
        return json_response({"object": "list", "data": list(map(entry, service.catalog.listings))})

    paths = ("models", "models/{name:path}")
    return [Route(f"{base}/{path}", models) for base in _BASES for path in paths]
