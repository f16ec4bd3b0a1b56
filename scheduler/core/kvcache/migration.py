"""Exports a preempted request's KV cache for another replica, and imports it at that replica."""

from __future__ import annotations

from scheduler.core.kvcache.manager import KVCacheManager
from scheduler.core.kvcache.prefix_tree import PrefixNode
from scheduler.core.request import ReplicaRequest
from scheduler.core.step_plan import ExportKV, KVLayout


def export_kv(cache: KVCacheManager, request: ReplicaRequest) -> KVLayout | None:
    """Has the engine copy out a preempted request's KV cache, to move it to another replica.

    The copy is only queued here, and the tokens stay cached on this replica too. The result lists
    the token ranges and sizes of the copy's parts, or is None if no copy can be made.
    """
    cache.claim(request)
    match = cache.claims.match_of(request)
    if match is None or not match.cells or match.page_end != match.cells:
        return None
    nodes = [node for node in reversed(match.node.path()) if node.start < match.cells]
    pages = [page for node in nodes for page in node.pages if page.end <= match.cells]
    layout = [(page.end, page.size) for page in pages]

    # The cells before the first page are in the KV cache, and travel as one more page.
    resident_cells = pages[0].start if pages else match.cells
    resident_size = 0
    seq_id = 0
    if resident_cells:
        last_resident = next(node for node in reversed(nodes) if node.start < resident_cells)
        leaf = last_resident.sequence_leaf()
        if cache.needs_checkpoints and leaf.ref_count:
            return None  # A copy of that sequence would hold another request's recurrent state.
        seq_id = leaf.seq_id
        resident_size = cache.store.sizes.page_size(resident_cells)
        layout.insert(0, (resident_cells, resident_size))

    checkpoint_size = None
    if cache.needs_checkpoints:
        checkpoint = nodes[-1].checkpoints[match.cells]
        pages.append(checkpoint)
        checkpoint_size = checkpoint.size
    for page in pages:
        cache.store.confirm_save(page)
    page_ids = tuple(page.id for page in pages)
    cache.store.add_op(ExportKV(request.id, seq_id, resident_cells, page_ids, resident_size))
    return KVLayout(tuple(layout), checkpoint_size)


def import_kv(cache: KVCacheManager, request: ReplicaRequest, layout: KVLayout) -> None:
    """Adds the KV cache of a request from another replica to this replica's cache in host memory.

    Call it before the request's first prefix cache lookup, which then finds those tokens. If host
    memory has no space, nothing is imported, and the request will recompute its tokens.
    """
    if not cache.can_reserve_host_memory(request, layout.size):
        return
    node = PrefixNode(
        cache.claims.root_of(request),
        end=layout.cells,
        tokens=None if request.token_ids is None else request.token_ids[: layout.cells],
        tenant=request.account.tenant,
        last_used_s=cache.eviction.now,
        conversation=request.spec.conversation,
    )
    if cache.store.import_node(request.id, node, layout):
        cache.host_reservations[request] = layout.size
