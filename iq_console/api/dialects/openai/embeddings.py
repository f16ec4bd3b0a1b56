"""`/v1/embeddings`, which takes only text. What is too long is an error, by default."""

from __future__ import annotations

from functools import partial
from typing import Annotated, Any, Literal

from msgspec import Meta

from iq_console.api.dialects.embedding_formatter import EmbeddingFormatter, VectorEncoding
from iq_console.api.endpoint import Json, PreparedRequest, RequestContext
from iq_console.api.errors import invalid
from iq_console.api.generation import Generation
from iq_console.api.http.json_decoding import decode_body
from iq_console.api.prompts.embedding_inputs import Input, build_embedding_request
from iq_console.api.prompts.embedding_truncation import TruncationFields

TextsOrTokens = str | list[str | int | list[int]]
# OpenAI's ids cannot be told from the model's own, and would give the vector of another text.
_NO_TOKENS = (
    "it has token ids, and those of OpenAI's tokenizer (tiktoken) mean other words to this model. "
    "Send text: in LangChain, set `check_embedding_ctx_length=False` on `OpenAIEmbeddings`. "
    "The model's own ids, from POST /tokenize, can be sent to POST /embedding"
)


class _Body(TruncationFields):
    input: TextsOrTokens
    model: Any = ""
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: Annotated[int, Meta(ge=1)] | None = None
    # These are vLLM's. A client that asks for other bytes would misread the ones that it gets.
    add_special_tokens: bool = True
    normalize: bool = True
    use_activation: bool = True  # It is the newer name of `normalize`.
    embed_dtype: Literal["float32"] = "float32"
    endianness: Literal["native", "little"] = "native"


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


def create(asked: RequestContext) -> PreparedRequest:
    body = decode_body(asked.body, _Body)
    texts = inputs_of(body.input, "input")
    if not all(isinstance(text, str) for text in texts):
        raise invalid("input", _NO_TOKENS)
    served_model = asked.service.catalog.find(body.model, "embeds")
    unit = body.normalize and body.use_activation
    form = VectorEncoding(body.dimensions, unit, body.encoding_format == "base64").check(
        served_model
    )
    truncation = body.truncation(served_model)
    wanted = build_embedding_request(
        texts, served_model, asked.caller, "input", truncation, body.add_special_tokens
    )
    return PreparedRequest(wanted, partial(EmbeddingFormatter, form.encode, _answer))
