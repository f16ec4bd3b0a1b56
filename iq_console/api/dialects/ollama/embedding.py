"""`/api/embed`, which cuts what is too long unless told not to, and the older `/api/embeddings`."""

from __future__ import annotations

from functools import partial
from typing import Annotated, Any

from msgspec import Meta
from starlette.responses import Response

from iq_console.api.bodies import decode
from iq_console.api.dialect import Asked, Json, Parsed
from iq_console.api.errors import json_response
from iq_console.api.generation import Generation
from iq_console.api.prompts.inputs import to_embed
from iq_console.api.prompts.truncation import TruncationFields
from iq_console.api.vectors import VectorForm, Vectors


class _Body(TruncationFields):
    model: Any = ""
    input: str | list[str] = []
    prompt: str | None = None
    dimensions: Annotated[int, Meta(ge=0)] = 0


def _answer(vectors: list[Any], generation: Generation) -> Json:
    result = generation.results[0]
    return {
        "model": generation.model,
        "embeddings": vectors,
        "total_duration": int(1e9 * (result.wait_s + result.service_s)),
        "load_duration": 0,
        "prompt_eval_count": result.prompt_tokens,
        "inferqueue": generation.timing(),
    }


def embed(asked: Asked) -> Parsed | Response:
    body = decode(asked.body, _Body)
    listing = asked.service.catalog.find(body.model, "embeds")
    inputs = [body.input] if isinstance(body.input, str) else body.input
    if not inputs:
        return json_response({"model": listing.name, "embeddings": []})
    form = VectorForm(body.dimensions).check(listing)
    wanted = to_embed(
        inputs, listing, asked.caller, "input", body.truncation(listing, by_default=True)
    )
    return Parsed(wanted, partial(Vectors, form.of, _answer))


def embed_one(asked: Asked) -> Parsed | Response:
    """As in Ollama, its vector keeps its own length."""
    body = decode(asked.body, _Body)
    listing = asked.service.catalog.find(body.model, "embeds")
    if body.prompt is None:
        return json_response({"embedding": []})
    wanted = to_embed([body.prompt], listing, asked.caller, "prompt", body.truncation(listing))
    return Parsed(
        wanted,
        partial(Vectors, VectorForm(unit=False).of, lambda vectors, _: {"embedding": vectors[0]}),
    )
