"""What speculation has lately saved each tenant, so that its next request is sized by that."""

from __future__ import annotations

from collections import OrderedDict

from scheduler.core.events import Arrived
from scheduler.core.request import MIN_TOKEN_COST, Request

_KEPT = 0.9  # of what the earlier answers showed, at each new one
_PRIOR_TOKENS = 64
_MOST_ENTRIES = 8192


class DraftSavings:
    """Requests that bring a prediction are counted apart. A new tenant goes by the others."""

    def __init__(self) -> None:
        self._sums = OrderedDict[tuple[str, bool, str | None], tuple[float, float]]()

    def add(self, request: Request) -> None:
        for tenant in (None, request.account.tenant):
            key = (request.model, request.spec.has_prediction, tenant)
            tokens, saved = self._sums.pop(key, (0.0, 0.0))
            self._sums[key] = (
                _KEPT * tokens + request.generated,
                _KEPT * saved + request.draft_savings,
            )
        if len(self._sums) > _MOST_ENTRIES:
            self._sums.popitem(last=False)

    def token_share(self, arrival: Arrived, model: str) -> float:
        saving = 0.0
        for tenant in (None, arrival.tenant):
            tokens, saved = self._sums.get((model, arrival.has_prediction, tenant), (0.0, 0.0))
            saving = (saved + _PRIOR_TOKENS * saving) / (tokens + _PRIOR_TOKENS)
        return min(1.0, max(MIN_TOKEN_COST, 1 - saving))
