"""The models by name. Each has a codec, which needs only its vocabulary and no engine."""

from __future__ import annotations

from dataclasses import dataclass

from scheduler.backends.engine import Codec
from scheduler.core.events import Source


@dataclass(frozen=True)
class Listing:
    name: str
    source: Source
    codec: Codec
    context_tokens: int


@dataclass(frozen=True)
class Catalog:
    listings: tuple[Listing, ...]

    def find(self, name: str = "") -> Listing:
        """The first serves any name that is not listed."""
        return next((one for one in self.listings if one.name == name), self.listings[0])
