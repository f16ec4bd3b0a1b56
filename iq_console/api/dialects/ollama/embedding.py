"""`/api/embed`, which cuts what is too long unless told not to, and the older `/api/embeddings`."""

from __future__ import annotations

from functools import partial
from typing import Annotated, Any

from msgspec import Meta
from starlette.responses import Response

from iq_console.api.dialects.embedding_formatter import EmbeddingFormatter, VectorEncoding
from iq_console.api.endpoint import Json, PreparedRequest, RequestContext
from iq_console.api.errors import json_response
from iq_console.api.generation import Generation
from iq_console.api.http.json_decoding import decode_body
from iq_console.api.prompts.embedding_inputs import build_embedding_request
from iq_console.api.prompts.embedding_truncation import TruncationFields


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


def embed(asked: RequestContext) -> PreparedRequest | Response:
    body = decode_body(asked.body, _Body)
    served_model = asked.service.catalog.find(body.model, "embeds")
    inputs = [body.input] if isinstance(body.input, str) else body.input
    if not inputs:
        return json_response({"model": served_model.name, "embeddings": []})
    form = VectorEncoding(body.dimensions).check(served_model)
    wanted = build_embedding_request(
        inputs, served_model, asked.caller, "input", body.truncation(served_model, by_default=True)
    )
    return PreparedRequest(wanted, partial(EmbeddingFormatter, form.encode, _answer))


def embed_one(asked: RequestContext) -> PreparedRequest | Response:
    """As in Ollama, its vector keeps its own length."""
    body = decode_body(asked.body, _Body)
    served_model = asked.service.catalog.find(body.model, "embeds")
    if body.prompt is None:
        return json_response({"embedding": []})
    wanted = build_embedding_request(
        [body.prompt], served_model, asked.caller, "prompt", body.truncation(served_model)
    )
    return PreparedRequest(
        wanted,
        partial(
            EmbeddingFormatter,
            VectorEncoding(unit=False).encode,
            lambda vectors, _: {"embedding": vectors[0]},
        ),
    )
