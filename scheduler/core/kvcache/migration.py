"""Packs a paused answer's cells for another replica, and lodges them in that one's host memory."""

from __future__ import annotations

from scheduler.core.kvcache.manager import KVCacheManager
from scheduler.core.kvcache.prefix_tree import Node
from scheduler.core.request import ReplicaRequest
from scheduler.core.step_plan import ExportKV, KVLayout


def export_kv(pool: KVCacheManager, request: ReplicaRequest) -> KVLayout | None:
    """The cache keeps what it had. None, if nothing can be copied out."""
    pool.claim(request)
    match = pool.match_of(request)
    store = pool.store
    if not match.cells or match.edge != match.cells:
        return None
    nodes = [node for node in reversed(match.node.path()) if node.start < match.cells]
    pages = [page for node in nodes for page in node.pages if page.end <= match.cells]
    resident = pages[0].start if pages else match.cells
    stretches = [(page.end, page.size) for page in pages]
    line = 0
    if resident:
        tip = next(node for node in reversed(nodes) if node.start < resident)
        while not tip.seq_id:
            tip = tip.resident_children[0]
        if (
            pool.needs_checkpoints and tip.ref_count
        ):  # a copy of its line would hold another's state
            return None
        stretches.insert(0, (resident, store.sizes.page_size(resident)))
        line = tip.seq_id
    if pool.needs_checkpoints:
        pages.append(nodes[-1].checkpoints[match.cells])
    for page in pages:
        store.keep_unsent(page)
    worth = stretches[0][1] if resident else 0
    store.ops.append(ExportKV(request.id, line, resident, tuple(page.id for page in pages), worth))
    return KVLayout(tuple(stretches), pages[-1].size if pool.needs_checkpoints else None)


def import_kv(pool: KVCacheManager, request: ReplicaRequest, luggage: KVLayout) -> None:
    """Before its first claim. Where host memory has no room, it is computed again."""
    if not pool.has_host_room(request, luggage.size):
        return
    ids = request.token_ids
    root = pool.root_of(request)
    cells = luggage.cells
    node = Node(root, end=cells, tokens=None if ids is None else ids[:cells])
    node.conversation = request.spec.conversation
    node.used_s = pool.eviction.now
    node.tenant = request.account.tenant
    if pool.store.lodge(request.id, node, luggage):
        pool.eviction.host_reservations[request] = luggage.size
