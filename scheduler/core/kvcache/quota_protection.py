"""Counts the cached tokens that a request may not evict, as they are within others' quotas."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Mapping

from scheduler.core.kvcache.tiered_store import TieredStore
from scheduler.core.request import ReplicaRequest, State


def protected_idle_cells(
    store: TieredStore, capacity: int, takers: Iterable[ReplicaRequest]
) -> dict[str, int]:
    """Returns, by tenant, how many tokens of unused prefixes should stay in the KV cache.

    `takers` are the requests that need the space. A tenant's tokens are protected from them only if
    offloading them would overflow its quota of host memory, so that eviction would lose them.
    Tokens beyond the tenant's quota of the KV cache, which holds `capacity` tokens, are never
    protected.
    """
    host_limit = store.host.limit
    if host_limit is None or host_limit >= capacity or not store.quotas.has_several_tenants:
        return {}
    idle = Counter[str]()
    for node in store.resident_nodes():
        if not node.ref_count and not any(request.state is State.PAUSED for request in node.claims):
            idle[node.tenant] += node.resident - node.start
    # The takers are assumed to want all that there is, both of the KV cache and of host memory.
    wanted = Counter({request.account.tenant: capacity for request in takers})
    used = store.resident_cells_by_tenant() + wanted
    host_used = store.host.cells_by_tenant
    host_quotas = store.quotas.divide(host_limit, host_used + idle + wanted)
    protected = {}
    for tenant, quota in store.quotas.divide(capacity, used).items():
        if not idle[tenant]:
            continue
        if host_used[tenant] + store.sizes.page_size(idle[tenant]) > host_quotas[tenant].amount:
            over_quota = max(0, used[tenant] - int(quota.amount))
            protected[tenant] = max(0, idle[tenant] - over_quota)
    return protected


def protected_host_cells(
    store: TieredStore,
    host_limit: int,
    requesting_tenant: str,
    reservations: Mapping[ReplicaRequest, int],
) -> float:
    """Returns how many tokens of host memory `requesting_tenant` may not evict.

    Those are the tokens that other tenants hold within their quotas, less what they have set aside
    for their preempted requests. `reservations` gives the tokens set aside for each such request.
    """
    reserved = Counter[str]()
    for request, size in reservations.items():
        reserved[request.account.tenant] += size
    # The requesting tenant is assumed to want all of host memory.
    used = store.host.cells_by_tenant + Counter({requesting_tenant: host_limit})
    return sum(
        max(0.0, min(used[tenant], quota.amount) - reserved[tenant])
        for tenant, quota in store.quotas.divide(host_limit, used).items()
        if tenant != requesting_tenant
    )
