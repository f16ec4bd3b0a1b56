"""Words the vectors that a generation ends with."""

from __future__ import annotations

import base64
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import anyio
import msgspec
import numpy as np

from iq_console.api.dialect import Wording
from iq_console.api.errors import ApiError, invalid
from iq_console.api.generation import Generation
from scheduler.serving.catalog import Listing


@dataclass(frozen=True)
class VectorForm:
    dimensions: int | None = None  # the first so many are kept
    unit: bool = True  # in length
    packed: bool = False  # as base64 of float32

    def check(self, listing: Listing) -> VectorForm:
        if not 0 < (self.dimensions or 1) <= (most := listing.codec.card.dimensions):
            raise invalid("dimensions", f"{listing.name} has {most}, so ask for 1 to {most}")
        return self

    def of(self, data: bytes) -> msgspec.Raw:
        vector = np.frombuffer(data, np.float32)[: self.dimensions or None].astype(np.float64)
        if not np.isfinite(vector).all():
            raise ApiError(500, "The model gave what is not a number. Try another GGUF of it.")
        if self.unit:
            vector /= np.linalg.norm(vector) or 1.0
        if self.packed:
            return msgspec.Raw(b'"%s"' % base64.b64encode(vector.astype("<f4").tobytes()))
        return msgspec.Raw(msgspec.json.encode(vector.round(10).tolist()))


class Vectors(Wording):
    """One at a time and on a thread, since thousands would hold up every stream."""

    def __init__(
        self,
        form: Callable[[bytes], Any],
        answer: Callable[[list[Any], Generation], Any],
        generation: Generation,
    ) -> None:
        self._form, self._answer, self._generation = form, answer, generation

    async def whole(self) -> Any:
        generation = self._generation
        await generation.wholes()
        vectors = generation.results[0].vectors

        def word() -> Any:
            return self._answer(list(map(self._form, vectors)), generation)

        return word() if len(vectors) == 1 else await anyio.to_thread.run_sync(word)
