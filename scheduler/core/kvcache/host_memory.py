"""Tracks the KV cache pages offloaded to host memory, and picks which to evict when it is full."""

from __future__ import annotations

import heapq
import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Mapping
from operator import itemgetter
from typing import NamedTuple

from scheduler.core.kvcache.eviction_policy import RESERVED, CacheValue, EvictionPolicy
from scheduler.core.kvcache.prefix_tree import HostPage, PrefixNode
from scheduler.core.kvcache.tenant_quotas import UNPROTECTED, CacheQuotas, Protection
from scheduler.core.settings import Settings

# Where host memory has no limit, idle prefixes may still take only this many KV caches' worth.
DEFAULT_HOST_LIMIT_FACTOR = 4
# At most this many nodes have pages or checkpoints, which bounds the work of searching the tree.
_MAX_NODES = 4096
# Values fall as prefixes age, so the heaps are rebuilt once they are this old.
_HEAP_LIFETIME_S = 1.0

# An entry is a node's value when it was pushed, a serial number to break ties, and the node.
_Heap = list[tuple[CacheValue, int, PrefixNode]]


class _Priority(NamedTuple):
    """The sort key for eviction from host memory. The page with the lowest is evicted first."""

    is_reserved: bool
    protection: Protection
    value: CacheValue

    @classmethod
    def of(cls, value: CacheValue, protection: Protection) -> _Priority:
        return cls(value[0] == RESERVED, protection, value)


def can_drop_last_page(node: PrefixNode) -> bool:
    """Returns whether a cached prefix ends in an offloaded page that nothing else depends on."""
    return bool(node.pages) and not node.children and not node.ref_count


class HostMemory:
    """The bookkeeping of offloaded KV cache. It ranks the pages, and `TieredStore` evicts them.

    Each tenant has a heap of its evictable nodes by value. Entries are never removed when a node
    changes, but are checked and corrected when they reach the top.
    """

    def __init__(self, settings: Settings, eviction: EvictionPolicy, quotas: CacheQuotas) -> None:
        self.limit = settings.host_tokens
        self.cells = 0
        self.cells_by_tenant = Counter[str]()
        self.nodes: dict[
            PrefixNode, None
        ] = {}  # The nodes that have pages or checkpoints, in order.
        self._default_limit = DEFAULT_HOST_LIMIT_FACTOR * settings.kv_tokens
        self._eviction = eviction
        self._quotas = quotas
        self._heaps = defaultdict[str, _Heap](list)
        self._heap_entries = 0  # This counts the outdated entries too.
        self._heaps_built_s = -math.inf
        self._serial = itertools.count()

    @property
    def idle_limit(self) -> int:
        """The most tokens of unused prefixes that host memory may hold.

        That is host memory's limit or, if it has none, a fixed multiple of the KV cache's size.
        """
        return self._default_limit if self.limit is None else self.limit

    def set_limit(self, cells: int) -> None:
        self.limit = cells
        self._heaps_built_s = -math.inf

    def add_page(self, page: HostPage) -> None:
        self._count(page.tenant, page.size)

    def remove_page(self, page: HostPage) -> None:
        self._count(page.tenant, -page.size)

    def update_node(self, node: PrefixNode) -> None:
        """Tracks a prefix-tree node if it has anything in host memory, and otherwise forgets it."""
        if node.pages or node.checkpoints:
            self.nodes[node] = None
        else:
            self.nodes.pop(node, None)

    def forget_node(self, node: PrefixNode) -> None:
        """Stops tracking a prefix-tree node that has been merged into its child."""
        self.nodes.pop(node, None)

    def mark_evictable(self, node: PrefixNode) -> None:
        """Lists a prefix-tree node for eviction from host memory, if it has anything to evict."""
        if self._heap_entries > 4 * _MAX_NODES:
            self._clear_heaps()
            self._heaps_built_s = -math.inf
        if node.checkpoints or can_drop_last_page(node):
            entry = (self._value_of(node), next(self._serial), node)
            heapq.heappush(self._heaps[node.tenant], entry)
            self._heap_entries += 1

    def has_space(self, size: int) -> bool:
        """Returns whether host memory can take a page of this size without evicting another."""
        return self.cells + size <= self.idle_limit and len(self.nodes) < _MAX_NODES

    def victim_for(self, size: int, value: CacheValue, tenant: str) -> PrefixNode | None:
        """Picks the prefix to evict from host memory so that a new page fits, or returns None.

        The new page has `size` tokens and belongs to `tenant`. `value` is the worth of keeping it.
        A prefix is picked only if quotas protect its tenant less than `tenant`, or if they protect
        both equally and the prefix is worth no more. One reserved for a preempted request is never
        picked.
        """
        protections = {}
        if self._quotas.has_several_tenants:
            if self.cells + size > self.idle_limit:
                used = self.cells_by_tenant.copy()
                used[tenant] += size
            else:  # It is the number of nodes that has run out.
                used = Counter(node.tenant for node in self.nodes)
                used[tenant] += 1
            protections = self._quotas.protections(used)
        lowest = self._lowest_priority(protections)
        if lowest is None:
            return None
        priority, node = lowest
        new_priority = _Priority.of(value, protections.get(tenant, UNPROTECTED))
        return None if priority.is_reserved or priority > new_priority else node

    def victim_over_limit(self) -> PrefixNode | None:
        """Picks a prefix to evict if host memory is over its limit, and otherwise returns None.

        As a last resort it picks a prefix that is reserved for a preempted request.
        """
        if self.cells <= self.idle_limit:
            return None
        lowest = self._lowest_priority(self._quotas.protections(self.cells_by_tenant))
        return lowest[1] if lowest else None

    def _lowest_priority(
        self, protections: Mapping[str, Protection]
    ) -> tuple[_Priority, PrefixNode] | None:
        now = self._eviction.now
        if now - self._heaps_built_s >= _HEAP_LIFETIME_S:
            self._clear_heaps()
            self._heaps_built_s = now
            for node in self.nodes:
                self.mark_evictable(node)
        candidates = []
        for tenant, heap in self._heaps.items():
            least_valuable = self._top_of(heap)
            if least_valuable:
                value, node = least_valuable
                candidates.append((_Priority.of(value, protections.get(tenant, UNPROTECTED)), node))
        return min(candidates, key=itemgetter(0), default=None)

    def _top_of(self, heap: _Heap) -> tuple[CacheValue, PrefixNode] | None:
        """Returns the least valuable prefix in one tenant's eviction heap, with its value, or None.

        On the way it removes entries that are no longer evictable, and updates values that rose.
        """
        while heap:
            pushed_value, serial, node = heap[0]
            if node not in self.nodes or not (node.checkpoints or can_drop_last_page(node)):
                heapq.heappop(heap)
                continue
            value = self._value_of(node)
            if value <= pushed_value:
                return value, node
            heapq.heapreplace(heap, (value, serial, node))
        return None

    def _value_of(self, node: PrefixNode) -> CacheValue:
        """Returns the worth of keeping the part of a prefix that would be evicted next.

        That part is its last offloaded page if the page can be dropped, and otherwise its earliest
        checkpoint of recurrent or sliding-window state.
        """
        start = node.pages[-1].start if can_drop_last_page(node) else min(node.checkpoints) - 1
        return self._eviction.value(node, start)

    def _clear_heaps(self) -> None:
        self._heaps.clear()
        self._heap_entries = 0

    def _count(self, tenant: str, change: int) -> None:
        self.cells += change
        self.cells_by_tenant[tenant] += change
        if not self.cells_by_tenant[tenant]:
            del self.cells_by_tenant[tenant]
