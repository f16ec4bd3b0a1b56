"""The rerank routes of Jina and Cohere, which cut what is too long. With `texts`, TEI's."""

from __future__ import annotations

from functools import partial
from typing import Annotated, Any, Literal

import numpy as np
from msgspec import Meta, Struct

from iq_console.api.dialects.embedding_formatter import EmbeddingFormatter
from iq_console.api.dialects.openai.embeddings import usage
from iq_console.api.endpoint import Json, PreparedRequest, RequestContext
from iq_console.api.generation import Generation
from iq_console.api.http.json_decoding import decode_body
from iq_console.api.prompts.embedding_inputs import build_rerank_request
from iq_console.api.prompts.embedding_truncation import TruncationFields


class _Document(Struct):
    text: str


class _Body(TruncationFields):
    query: Annotated[str, Meta(min_length=1)]
    documents: list[str | _Document] = []
    texts: list[str] = []
    model: Any = ""
    top_n: Annotated[int, Meta(ge=0)] = 0
    max_tokens_per_query: Annotated[int, Meta(ge=0)] = 0
    max_tokens_per_doc: Annotated[int, Meta(ge=0)] = 0
    raw_scores: bool = False
    use_activation: bool = True  # False is vLLM's way to ask for `raw_scores`.
    rank_fields: list[Literal["text"]] = []  # No other field of a document is read.
    return_documents: bool = False
    return_text: bool = False


def create(asked: RequestContext) -> PreparedRequest:
    body = decode_body(asked.body, _Body)
    served_model = asked.service.catalog.find(body.model, "reranks")
    texts = body.texts or [one if isinstance(one, str) else one.text for one in body.documents]
    param = "texts" if body.texts else "documents"
    truncation = body.truncation(served_model, by_default=not body.texts)
    most = (body.max_tokens_per_query, body.max_tokens_per_doc)
    wanted = build_rerank_request(
        body.query, texts, served_model, asked.caller, param, truncation, most
    )

    def answer(logits: list[float], generation: Generation) -> Json | list[Json]:
        best = sorted(range(len(logits)), key=lambda n: -logits[n])[: body.top_n or None]
        is_raw = body.raw_scores or not body.use_activation
        scores = logits if is_raw else np.exp(-np.logaddexp(0, -np.array(logits))).tolist()
        if body.texts:
            return [
                {"index": n, "score": scores[n]} | ({"text": texts[n]} if body.return_text else {})
                for n in best
            ]
        results: list[Json] = [{"index": n, "relevance_score": scores[n]} for n in best]
        for result in results if body.return_documents else ():
            result["document"] = {"text": texts[result["index"]]}
        meta = {"tokens": {"input_tokens": generation.counts()[0]}}  # Cohere's form of the usage
        fields = {"id": generation.id, "object": "list", "results": results, "meta": meta}
        return fields | usage(generation)

    return PreparedRequest(wanted, partial(EmbeddingFormatter, np.ndarray.item, answer))
