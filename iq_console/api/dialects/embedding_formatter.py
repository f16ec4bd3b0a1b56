"""Words the vectors that a generation ends with."""

from __future__ import annotations

import base64
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from iq_console.api.endpoint import ResponseFormatter
from iq_console.api.errors import ApiError, invalid
from iq_console.api.generation import Generation
from scheduler.serving.registry.catalog import ServedModel

Values = NDArray[np.float32]  # an input's vector, or its one logit


@dataclass(frozen=True)
class VectorEncoding:
    dimensions: int | None = None  # the first so many are kept
    unit: bool = True  # in length
    packed: bool = False  # as base64 of float32

    def check(self, served_model: ServedModel) -> VectorEncoding:
        if not 0 < (self.dimensions or 1) <= (most := served_model.codec.card.dimensions):
            raise invalid("dimensions", f"{served_model.name} has {most}, so ask for 1 to {most}")
        return self

    def encode(self, values: Values) -> msgspec.Raw:
        vector = values[: self.dimensions or None].astype(np.float64)
        if self.unit:
            vector /= np.linalg.norm(vector) or 1.0
        if self.packed:
            return msgspec.Raw(b'"%s"' % base64.b64encode(vector.astype("<f4").tobytes()))
        return msgspec.Raw(msgspec.json.encode(vector.round(10).tolist()))


class EmbeddingFormatter(ResponseFormatter):
    """The answer to a request to embed or rerank, which fails if a number is not finite."""

    def __init__(
        self,
        form: Callable[[Values], Any],
        answer: Callable[[list[Any], Generation], Any],
        generation: Generation,
    ) -> None:
        self._form = form
        self._answer = answer
        self._generation = generation

    def _finite(self, index: int, data: bytes) -> Values:
        values = np.frombuffer(data, np.float32)
        if not np.isfinite(values).all():
            message = (
                f"The model {self._generation.model} gave NaN or infinity for item {index}. Its "
                "weights may be damaged, or overflow at this precision. Try another GGUF of it."
            )
            raise ApiError(500, message, "non_finite_output")
        return values

    async def whole(self) -> Any:
        generation = self._generation
        await generation.wholes()
        vectors = enumerate(generation.results[0].embeddings)
        return self._answer([self._form(self._finite(*one)) for one in vectors], generation)
