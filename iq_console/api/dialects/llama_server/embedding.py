"""`/embedding`, which takes texts or the model's own tokens, and has one row for each input."""

from __future__ import annotations

from functools import partial
from typing import Any, Literal

from iq_console.api.dialects.embedding_formatter import EmbeddingFormatter, VectorEncoding
from iq_console.api.dialects.openai.embeddings import TextsOrTokens, inputs_of
from iq_console.api.endpoint import Json, PreparedRequest, RequestContext
from iq_console.api.errors import invalid
from iq_console.api.generation import Generation
from iq_console.api.http.json_decoding import decode_body
from iq_console.api.prompts.embedding_inputs import build_embedding_request
from iq_console.api.prompts.embedding_truncation import TruncationFields


class _Body(TruncationFields):
    content: TextsOrTokens = []
    input: TextsOrTokens | None = None
    model: Any = ""
    embd_normalize: Literal[-1, 2] = 2


def _answer(vectors: list[Any], _: Generation) -> list[Json]:
    return [{"index": n, "embedding": [one]} for n, one in enumerate(vectors)]


def embed(asked: RequestContext) -> PreparedRequest:
    body = decode_body(asked.body, _Body)
    catalog = asked.service.catalog
    served_model = catalog.find(body.model, "embeds")
    inputs = inputs_of(body.content if body.input is None else body.input, "content")
    has_tokens = not all(isinstance(one, str) for one in inputs)
    if has_tokens and len(catalog.names) > 1 and not catalog.has_model(body.model):
        # /tokenize, asked in the same way, may have given another model's tokens.
        problem = f"to embed tokens, name the model ({served_model.name}), here and in /tokenize"
        raise invalid("model", problem)
    wanted = build_embedding_request(
        inputs, served_model, asked.caller, "content", body.truncation(served_model)
    )
    return PreparedRequest(
        wanted,
        partial(EmbeddingFormatter, VectorEncoding(unit=body.embd_normalize == 2).encode, _answer),
    )
