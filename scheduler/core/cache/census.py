"""Counts the cache by conversation, for the screen, and checks that its cells add up."""

from __future__ import annotations

import heapq
from collections import defaultdict

from scheduler.core.cache.pool import KvPool
from scheduler.core.cache.tree import SHARED
from scheduler.core.events import CacheUse, Holding

LISTED = 24


def census(pool: KvPool) -> CacheUse:
    """Raises if the cells do not add up."""
    cells: defaultdict[int, list[int]] = defaultdict(lambda: [0, 0, 0])  # pool, host, holders
    held = idle = 0
    for node in pool.store.pooled_nodes():
        shared = node.conversation == SHARED or node.holders > 1
        own = cells[SHARED if shared else node.conversation]
        size = (node.end if node.holders else node.resident) - node.start
        held, idle = held + size * bool(node.holders), idle + size * (not node.holders)
        own[0] += size
        own[2] = max(own[2], node.holders)
    if pool.store.free < 0 or (held, idle) != (pool.held, pool.idle_cells):
        raise AssertionError(
            f"{held} held and {idle} idle cells are counted as {pool.held} and {pool.idle_cells}"
        )
    for node in pool.store.hosted:
        own = cells[node.conversation]
        own[1] += pool.store.size.page_worth(node.end - node.resident) if node.pages else 0
        for state in node.checkpoints.values():
            own[1] += state.worth
    shared_pool, shared_host, _ = cells.pop(SHARED, (0, 0, 0))
    largest = heapq.nlargest(LISTED, cells.items(), lambda item: item[1][0] + item[1][1])
    holdings = tuple(Holding(id, own[0], own[1], own[2] > 0) for id, own in largest)
    return CacheUse(holdings, len(cells), shared_pool, shared_host, pool.store.host_cells)
