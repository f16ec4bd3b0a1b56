"""Divides the prefix cache into fair shares: by weight among API keys, and equally within a key.

A quota reserves nothing by itself, and any tenant may use what the others leave. When something
runs out, eviction takes first from the tenants that are over their quota of it.
"""

from __future__ import annotations

import math
from collections import Counter, OrderedDict, defaultdict
from collections.abc import Mapping
from typing import NamedTuple

from scheduler.core.request import Request

# A tenant that has run no request for this long has no quota.
ACTIVE_S = 900.0

# This is whether a tenant's API key is under its quota, and then whether the tenant is. The tenants
# with the lowest protection are evicted from first.
Protection = tuple[bool, bool]
UNPROTECTED: Protection = (False, False)


class CacheQuota(NamedTuple):
    """One tenant's fair share of the KV cache, of host memory, or of the cached sequences."""

    amount: float
    key_is_under: bool  # The tenant's API key as a whole uses less than its own quota.


class _ActiveTenant(NamedTuple):
    """The weight of a tenant that has lately run a request, and so has a cache quota."""

    weight: float
    max_people: float
    last_seen_s: float


def key_of(tenant: str) -> str:
    """Returns the API key's name from a tenant's name, which is either "key" or "key/user"."""
    return tenant.partition("/")[0]


class CacheQuotas:
    """Computes tenants' fair shares of the KV cache, of host memory or of the cached sequences.

    Only active tenants get a share: those that have run a request in the last `ACTIVE_S` seconds.
    """

    def __init__(self) -> None:
        self._active = OrderedDict[str, _ActiveTenant]()  # The least recently seen is first.

    @property
    def has_several_tenants(self) -> bool:
        """Whether several tenants have run a request lately. If not, quotas can be ignored."""
        return len(self._active) > 1

    def mark_active(self, request: Request, now: float) -> None:
        """Gives a request's tenant a cache quota, and ends those of tenants that went quiet."""
        weight = request.weight
        if request.spec.key_share:
            _, weight = request.spec.key_share  # Asking for a lower class does not lower the quota.
        tenant = request.account.tenant
        self._active[tenant] = _ActiveTenant(weight, request.max_people, now)
        self._active.move_to_end(tenant)
        while next(iter(self._active.values())).last_seen_s < now - ACTIVE_S:
            self._active.popitem(last=False)

    def divide(self, total: float, used: Mapping[str, int]) -> dict[str, CacheQuota]:
        """Returns each tenant's quota of a cache resource, of which there is `total` in all.

        `used` is each tenant's present use. Only recently active tenants that use some get a quota.
        """
        people_of_key = defaultdict[str, dict[str, float]](dict)  # Each person has a weight of 1.
        key_used = Counter[str]()
        key_weights: dict[str, float] = {}
        for tenant, amount in used.items():
            if amount and tenant in self._active:
                active = self._active[tenant]
                key = key_of(tenant)
                people_of_key[key][tenant] = 1.0
                key_used[key] += amount
                key_weights[key] = active.weight * min(len(people_of_key[key]), active.max_people)
        if not people_of_key:
            return {}
        quotas = {}
        for key, key_quota in _divide_by_weight(total, key_used, key_weights).items():
            key_is_under = _is_under(key_used[key], key_quota)
            for tenant, quota in _divide_by_weight(key_quota, used, people_of_key[key]).items():
                quotas[tenant] = CacheQuota(quota, key_is_under)
        return quotas

    def protections(self, used: Mapping[str, int]) -> dict[str, Protection]:
        """Returns a pair for each active tenant: (its API key is under quota, the tenant is).

        Eviction takes last from those under quota. `used` is each tenant's use of the resource that
        has run out, such as KV cache tokens, including the amount now being allocated.
        """
        total = sum(amount for tenant, amount in used.items() if tenant in self._active)
        return {
            tenant: (quota.key_is_under, _is_under(used[tenant], quota.amount))
            for tenant, quota in self.divide(total, used).items()
        }


def _divide_by_weight(
    total: float, used: Mapping[str, float], weights: Mapping[str, float]
) -> dict[str, float]:
    """Returns each user's quota of `total`, in proportion to the user's weight.

    If some use more than that, all quotas rise, until those users' quotas cover all that the other
    users leave unused.
    """
    per_weight = total / sum(weights.values())
    heavy = {name for name, weight in weights.items() if used[name] > per_weight * weight}
    if heavy:
        left = total - sum(used[name] for name in weights if name not in heavy)
        per_weight = left / sum(weights[name] for name in heavy)
    return {name: per_weight * weight for name, weight in weights.items()}


def _is_under(used: float, quota: float) -> bool:
    # The heaviest user gets all that the others leave, so up to rounding it uses exactly its quota.
    return used < quota and not math.isclose(used, quota)
