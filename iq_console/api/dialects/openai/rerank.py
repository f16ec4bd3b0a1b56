"""`/v1/rerank`, as Jina and Cohere have it: what is too long is cut. With `texts`, as TEI does."""

from __future__ import annotations

import struct
from functools import partial
from typing import Annotated, Any

from msgspec import Meta, Struct

from iq_console.api.bodies import decode
from iq_console.api.dialect import Asked, Json, Parsed
from iq_console.api.dialects.openai.embeddings import usage
from iq_console.api.generation import Generation
from iq_console.api.prompts.inputs import to_rerank
from iq_console.api.vectors import Vectors


class _Document(Struct):
    text: str


class _Body(Struct):
    query: Annotated[str, Meta(min_length=1)]
    documents: list[str | _Document] = []
    texts: list[str] = []
    model: Any = ""
    top_n: Annotated[int, Meta(ge=0)] = 0
    max_tokens_per_doc: Annotated[int, Meta(ge=1)] | None = None
    truncate: bool | None = None
    return_documents: bool = False
    return_text: bool = False


def _score(data: bytes) -> float:
    return float(struct.unpack("f", data)[0])


def create(asked: Asked) -> Parsed:
    body = decode(asked.body, _Body)
    listing = asked.service.catalog.find(body.model, "reranks")
    texts = body.texts or [one if isinstance(one, str) else one.text for one in body.documents]
    cuts = not body.texts if body.truncate is None else body.truncate
    param, most = "texts" if body.texts else "documents", body.max_tokens_per_doc
    wanted = to_rerank(body.query, texts, listing, asked.caller, param, cuts, most)

    def answer(scores: list[float], generation: Generation) -> Json | list[Json]:
        best = sorted(range(len(scores)), key=lambda n: -scores[n])[: body.top_n or None]
        if body.texts:
            return [
                {"index": n, "score": scores[n]} | ({"text": texts[n]} if body.return_text else {})
                for n in best
            ]
        results: list[Json] = [{"index": n, "relevance_score": scores[n]} for n in best]
        for result in results if body.return_documents else ():
            result["document"] = {"text": texts[result["index"]]}
        return {"id": generation.id, "object": "list", "results": results} | usage(generation)

    return Parsed(wanted, partial(Vectors, _score, answer))
