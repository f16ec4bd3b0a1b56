"""`/embedding`, which takes texts or the model's own tokens, and has one row for each input."""

from __future__ import annotations

from functools import partial
from typing import Any, Literal

from iq_console.api.bodies import decode
from iq_console.api.dialect import Asked, Json, Parsed
from iq_console.api.dialects.openai.embeddings import TextsOrTokens, inputs_of
from iq_console.api.errors import invalid
from iq_console.api.generation import Generation
from iq_console.api.prompts.inputs import to_embed
from iq_console.api.prompts.truncation import TruncationFields
from iq_console.api.vectors import VectorForm, Vectors


class _Body(TruncationFields):
    content: TextsOrTokens = []
    input: TextsOrTokens | None = None
    model: Any = ""
    embd_normalize: Literal[-1, 2] = 2


def _answer(vectors: list[Any], _: Generation) -> list[Json]:
    return [{"index": n, "embedding": [one]} for n, one in enumerate(vectors)]


def embed(asked: Asked) -> Parsed:
    body = decode(asked.body, _Body)
    catalog = asked.service.catalog
    listing = catalog.find(body.model, "embeds")
    inputs = inputs_of(body.content if body.input is None else body.input, "content")
    has_tokens = not all(isinstance(one, str) for one in inputs)
    if has_tokens and len(catalog.order) > 1 and not catalog.lists(body.model):
        # /tokenize, asked in the same way, may have given another model's tokens.
        problem = f"to embed tokens, name the model ({listing.name}), here and in /tokenize"
        raise invalid("model", problem)
    wanted = to_embed(inputs, listing, asked.caller, "content", body.truncation(listing))
    return Parsed(wanted, partial(Vectors, VectorForm(unit=body.embd_normalize == 2).of, _answer))
