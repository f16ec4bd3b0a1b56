"""Tracks the work that speculative decoding saves each tenant, for ranking its next requests."""

from __future__ import annotations

from collections import OrderedDict

from scheduler.core.events import Arrived
from scheduler.core.request import MIN_TOKEN_COST, Request

# Each new answer multiplies the weight of the earlier answers by this.
_DECAY = 0.9
# In a tenant's own saving, the saving of all tenants together counts as this many tokens.
_PRIOR_TOKENS = 64
# Beyond this many entries, the least recently updated is forgotten.
_MAX_ENTRIES = 8192

# A key is a model, whether the client sent a `prediction`, and a tenant or None for all tenants.
_Key = tuple[str, bool, str | None]


class DraftSavings:
    """A moving average of the share of each tenant's decode time that speculation saves."""

    def __init__(self) -> None:
        self._totals = OrderedDict[_Key, tuple[float, float]]()  # Tokens generated, and saved.

    def add(self, request: Request) -> None:
        """Records the decode work that speculative decoding saved one completed request.

        It updates two moving averages: that of the request's tenant, and that of all tenants.
        """
        for tenant in (None, request.account.tenant):
            key = (request.model, request.spec.has_prediction, tenant)
            generated, saved = self._totals.pop(key, (0.0, 0.0))
            self._totals[key] = (
                _DECAY * generated + request.generated,
                _DECAY * saved + request.draft_savings,
            )
        if len(self._totals) > _MAX_ENTRIES:
            self._totals.popitem(last=False)

    def expected_token_cost(self, arrival: Arrived, model: str) -> float:
        """Returns a new request's expected time per token, relative to no speculative decoding.

        A tenant with little history is expected to save what the other tenants do.
        """
        saving = 0.0
        for tenant in (None, arrival.tenant):
            generated, saved = self._totals.get((model, arrival.has_prediction, tenant), (0.0, 0.0))
            saving = (saved + _PRIOR_TOKENS * saving) / (generated + _PRIOR_TOKENS)
        return min(1.0, max(MIN_TOKEN_COST, 1 - saving))
