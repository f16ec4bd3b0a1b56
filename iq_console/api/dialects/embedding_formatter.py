"""Formats the embedding vectors or rerank scores of a finished request, for all of the APIs."""

from __future__ import annotations

import base64
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from iq_console.api.dialect_interface import ResponseFormatter
from iq_console.api.errors import ApiError, invalid_value
from iq_console.api.http.json_encoding import pre_encoded
from iq_console.api.submit_and_receive import Generation
from scheduler.serving.registry.catalog import ServedModel

# The model's output for one input is an embedding, or a reranker's single logit.
ModelOutput = NDArray[np.float32]


@dataclass(frozen=True)
class VectorEncoding:
    """How a request wants its embeddings: cut to fewer dimensions, normalized, or as base64."""

    dimensions: int | None = None  # Only so many leading dimensions are kept.
    normalize: bool = True  # The vector is scaled to length 1, after it has been cut.
    as_base64: bool = False  # It is sent as float32 bytes, and not as a list of numbers.

    def validate(self, served_model: ServedModel) -> None:
        """Raises a 400 if the request asks for more dimensions than the model has."""
        available = served_model.codec.card.dimensions
        if not 0 < (self.dimensions or 1) <= available:
            problem = f"{served_model.name} has {available}, so ask for 1 to {available}"
            raise invalid_value("dimensions", problem)

    def encode(self, embedding: ModelOutput) -> msgspec.Raw:
        """Returns one embedding as encoded JSON, cut and normalized as the request asked."""
        vector = embedding[: self.dimensions or None].astype(np.float64)
        if self.normalize:
            vector /= np.linalg.norm(vector) or 1.0
        if self.as_base64:
            return msgspec.Raw(b'"%s"' % base64.b64encode(vector.astype("<f4").tobytes()))
        return pre_encoded(vector.round(10).tolist())


class EmbeddingFormatter(ResponseFormatter):
    """Builds an embedding or rerank response, or raises a 500 if the model gave NaN or infinity.

    `encode_output` converts the output for one input, and `build_body` wraps the list of those.
    """

    def __init__(
        self,
        encode_output: Callable[[ModelOutput], Any],
        build_body: Callable[[list[Any], Generation], Any],
        generation: Generation,
    ) -> None:
        self._encode_output = encode_output
        self._build_body = build_body
        self._generation = generation

    async def full_response(self) -> Any:
        generation = self._generation
        await generation.full_answers()
        encoded = []
        for index, data in enumerate(generation.results[0].embeddings):
            output = np.frombuffer(data, np.float32)
            if not np.isfinite(output).all():
                message = (
                    f"The model {generation.model} gave NaN or infinity for item {index}. Its "
                    "weights may be damaged, or overflow at this precision. Try another GGUF of it."
                )
                raise ApiError(500, message, "non_finite_output")
            encoded.append(self._encode_output(output))
        return self._build_body(encoded, generation)
