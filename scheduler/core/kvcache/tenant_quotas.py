"""Divides the cache among tenants by weight: first among keys, then among the people behind each.

A quota reserves nothing by itself. It says whose prefixes are evicted first when room runs out.
"""

from __future__ import annotations

import math
from collections import Counter, OrderedDict, defaultdict
from collections.abc import Mapping
from typing import NamedTuple

from scheduler.core.request import ReplicaRequest

ACTIVE_S = 900.0  # A tenant that has sent nothing for this long has no quota.

# Whether a tenant's key is under its quota, and whether the tenant is. The least is evicted first.
Protection = tuple[bool, bool]
UNPROTECTED: Protection = (False, False)


class _Terms(NamedTuple):
    weight: float
    crowd: float
    seen_s: float


def key_of(tenant: str) -> str:
    return tenant.partition("/")[0]


def _is_under(used: float, quota: float) -> bool:
    """The largest user may have exactly its quota, as it gets all that the others leave."""
    return used < quota and not math.isclose(used, quota)


def _divide(
    total: float, used: Mapping[str, float], weights: Mapping[str, float]
) -> dict[str, float]:
    """Gives each its part by weight, and gives the larger users what the smaller leave."""
    unit = total / sum(weights.values())
    large = {name for name, weight in weights.items() if used[name] > unit * weight}
    if large:
        left = total - sum(used[name] for name in weights if name not in large)
        unit = left / sum(weights[name] for name in large)
    return {name: unit * weight for name, weight in weights.items()}


class TenantQuotas:
    def __init__(self) -> None:
        self._active = OrderedDict[str, _Terms]()  # The one that was seen longest ago is first.

    @property
    def are_contested(self) -> bool:
        return len(self._active) > 1

    def mark_active(self, request: ReplicaRequest, now: float) -> None:
        """Its tenant is active. Asking for a lower class does not change the key's weight."""
        weight = request.spec.key_share[1] if request.spec.key_share else request.weight
        self._active[request.account.tenant] = _Terms(weight, request.max_people, now)
        self._active.move_to_end(request.account.tenant)
        while next(iter(self._active.values())).seen_s < now - ACTIVE_S:
            self._active.popitem(last=False)

    def divide(self, total: float, used: Mapping[str, int]) -> dict[str, tuple[bool, float]]:
        """Returns for each active user whether its key is under its quota, and its own quota."""
        people = defaultdict[str, dict[str, float]](dict)
        key_used = Counter[str]()
        key_weights = dict[str, float]()
        for tenant, amount in used.items():
            if amount and (terms := self._active.get(tenant)):
                key = key_of(tenant)
                people[key][tenant] = 1.0
                key_used[key] += amount
                key_weights[key] = terms.weight * min(len(people[key]), terms.crowd)
        if not people:
            return {}
        return {
            tenant: (_is_under(key_used[key], key_quota), quota)
            for key, key_quota in _divide(total, key_used, key_weights).items()
            for tenant, quota in _divide(key_quota, used, people[key]).items()
        }

    def protections(self, used: Mapping[str, int]) -> dict[str, Protection]:
        """`used` is of something that has run out, and includes what is being asked for."""
        total = sum(amount for tenant, amount in used.items() if tenant in self._active)
        quotas = self.divide(total, used).items()
        return {name: (under, _is_under(used[name], quota)) for name, (under, quota) in quotas}
