"""Learns how often each kind of draft token is accepted, for a model and within one answer."""

from __future__ import annotations

from collections.abc import Sequence

# The prior rate counts as this many observed tokens.
_PRIOR_TRIALS = 8.0
# Past this many trials of one kind, its counts are halved, so that recent tokens count most.
_MAX_TRIALS = 256.0


class AcceptanceRates:
    """The estimated chance that a draft token is accepted, for each kind of draft token.

    The caller numbers the kinds, for instance by the length of an n-gram match. `prior` gives the
    starting rates. An instance for a whole model starts from a list of constants. An instance for
    one answer starts from the model's instance, and records each outcome in both.
    """

    def __init__(self, prior: AcceptanceRates | Sequence[float]) -> None:
        self._parent = prior if isinstance(prior, AcceptanceRates) else None
        self._priors = prior.chances if isinstance(prior, AcceptanceRates) else prior
        self.chances: list[float] = list(self._priors)
        self._accepted = [0.0] * len(self.chances)
        self._trials = [0.0] * len(self.chances)

    def record(self, kind: int, right: bool) -> None:
        """Updates one kind's acceptance rate with a draft token that was `right` or wrong."""
        if self._parent is not None:
            self._parent.record(kind, right)
        if right:
            self._accepted[kind] += 1
        self._trials[kind] += 1
        self._rescale(kind, 0.5 if self._trials[kind] > _MAX_TRIALS else 1.0)

    def decay(self, kept: float) -> None:
        """Multiplies the acceptance counts by `kept`, which moves the rates back towards the prior.

        A kind of draft that was abandoned for its low rate is thus tried again eventually.
        """
        for kind in range(len(self.chances)):
            self._rescale(kind, kept)

    def _rescale(self, kind: int, factor: float) -> None:
        """Multiplies one kind's counts by `factor`, and recomputes its acceptance rate."""
        self._accepted[kind] *= factor
        self._trials[kind] *= factor
        accepted = self._accepted[kind] + _PRIOR_TRIALS * self._priors[kind]
        self.chances[kind] = accepted / (self._trials[kind] + _PRIOR_TRIALS)
