"""Counts the cache by conversation, for the screen, and checks that its cells add up."""

from __future__ import annotations

import heapq
from collections import defaultdict

from scheduler.core.events import CacheUsage, ConversationCells
from scheduler.core.kvcache.manager import KVCacheManager
from scheduler.core.kvcache.prefix_tree import SHARED

MAX_LISTED_CONVERSATIONS = 24


def cache_usage(pool: KVCacheManager) -> CacheUsage:
    """Raises if the cells do not add up."""
    cells: defaultdict[int, list[int]] = defaultdict(lambda: [0, 0, 0])  # pool, host, holders
    held = idle = 0
    for node in pool.store.pooled_nodes():
        shared = node.conversation == SHARED or node.ref_count > 1
        own = cells[SHARED if shared else node.conversation]
        size = (node.end if node.ref_count else node.resident) - node.start
        held = held + size * bool(node.ref_count)
        idle = idle + size * (not node.ref_count)
        own[0] += size
        own[2] = max(own[2], node.ref_count)
    if pool.store.free < 0 or (held, idle) != (pool.running_cells, pool.idle_cells):
        raise AssertionError(
            f"{held} held and {idle} idle cells are counted as {pool.running_cells} and {pool.idle_cells}"
        )
    for node in pool.store.hosted:
        own = cells[node.conversation]
        own[1] += pool.store.sizes.page_size(node.end - node.resident) if node.pages else 0
        for state in node.checkpoints.values():
            own[1] += state.size
    shared_pool, shared_host, _ = cells.pop(SHARED, (0, 0, 0))
    largest = heapq.nlargest(
        MAX_LISTED_CONVERSATIONS, cells.items(), lambda item: item[1][0] + item[1][1]
    )
    holdings = tuple(ConversationCells(id, own[0], own[1], own[2] > 0) for id, own in largest)
    return CacheUsage(holdings, len(cells), shared_pool, shared_host, pool.store.host_cells)
