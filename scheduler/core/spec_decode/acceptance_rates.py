"""How often each kind of guess has been right: for a model, and within one answer."""

from __future__ import annotations

from collections.abc import Sequence

_PRIOR_TRIES = 8.0
_MOST_TRIES = 256.0  # past so many, the older half is forgotten


class AcceptanceRates:
    """Kinds are numbered. With few tries of its own, it goes by the `usual`."""

    def __init__(self, usual: AcceptanceRates | Sequence[float]) -> None:
        self._usual = usual if isinstance(usual, AcceptanceRates) else None
        self._priors: Sequence[float] = (
            usual.chances if isinstance(usual, AcceptanceRates) else usual
        )
        self.chances: list[float] = list(self._priors)
        self._hits = [0.0] * len(self.chances)
        self._tries = [0.0] * len(self.chances)

    def record(self, kind: int, right: bool) -> None:
        if self._usual is not None:
            self._usual.record(kind, right)
        self._hits[kind] += right
        self._tries[kind] += 1
        self._fade(kind, 0.5 if self._tries[kind] > _MOST_TRIES else 1.0)

    def decay(self, kept: float) -> None:
        """So that a guess which costs something to make is tried again, now and then."""
        for kind in range(len(self.chances)):
            self._fade(kind, kept)

    def _fade(self, kind: int, kept: float) -> None:
        hits = self._hits[kind] = self._hits[kind] * kept
        tries = self._tries[kind] = self._tries[kind] * kept
        self.chances[kind] = (hits + _PRIOR_TRIES * self._priors[kind]) / (tries + _PRIOR_TRIES)
