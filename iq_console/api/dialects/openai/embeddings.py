"""`/v1/embeddings`. An input that is too long is an error."""

from __future__ import annotations

from functools import partial
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from iq_console.api.bodies import decode
from iq_console.api.dialect import Asked, Json, Parsed
from iq_console.api.errors import invalid
from iq_console.api.generation import Generation
from iq_console.api.prompts.inputs import Input, to_embed
from iq_console.api.vectors import VectorForm, Vectors

TextsOrTokens = str | list[str | int | list[int]]


class _Body(Struct):
    input: TextsOrTokens
    model: Any = ""
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: Annotated[int, Meta(ge=1)] | None = None


def inputs_of(given: TextsOrTokens, param: str) -> list[Input]:
    items = [given] if isinstance(given, str) else given
    ids = [item for item in items if isinstance(item, int)]
    if ids and len(ids) < len(items):
        raise invalid(param, "it mixes tokens with other items")
    return [ids] if ids else [item for item in items if not isinstance(item, int)]


def usage(generation: Generation) -> Json:
    counted = dict.fromkeys(("prompt_tokens", "total_tokens"), generation.counts()[0])
    return {"model": generation.model, "usage": counted, "inferqueue": generation.timing()}


def _answer(vectors: list[Any], generation: Generation) -> Json:
    data = [{"object": "embedding", "index": n, "embedding": one} for n, one in enumerate(vectors)]
    return {"object": "list", "data": data} | usage(generation)


def create(asked: Asked) -> Parsed:
    body = decode(asked.body, _Body)
    listing = asked.service.catalog.find(body.model, "embeds")
    form = VectorForm(body.dimensions, packed=body.encoding_format == "base64").check(listing)
    if not all(inputs := inputs_of(body.input, "input")):
        raise invalid("input", f"item {list(map(bool, inputs)).index(False)} is empty")
    wanted = to_embed(inputs, listing, asked.caller, "input")
    return Parsed(wanted, partial(Vectors, form.of, _answer))
