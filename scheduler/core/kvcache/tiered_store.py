"""Evicts cached prefixes from the KV cache, offloads them to host memory, and restores them.

A cell (one token's KV state) is in the KV cache or in host memory, and never in both. Cells are
evicted from the end of a prefix, a page at a time. Each leaf of the tree's part that is in the KV
cache is one llama.cpp sequence. Every change here also queues the operation that the engine must
carry out.
"""

from __future__ import annotations

import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from operator import itemgetter

from scheduler.core.kvcache.eviction_policy import (
    RESERVED,
    RESERVED_VALUE,
    CacheValue,
    EvictionPolicy,
)
from scheduler.core.kvcache.host_memory import HostMemory, can_drop_last_page
from scheduler.core.kvcache.prefix_tree import HostPage, PrefixNode
from scheduler.core.kvcache.tenant_quotas import UNPROTECTED, CacheQuotas
from scheduler.core.request import ReplicaRequest, is_mid_image
from scheduler.core.settings import OffloadSize, Settings
from scheduler.core.step_plan import (
    CacheOp,
    DiscardPage,
    DropSequence,
    ForkSequence,
    ImportKV,
    KVLayout,
    LoadCheckpoint,
    RestorePage,
    SaveCheckpoint,
    SavePage,
    TrimSequence,
)

_MAX_PAGE_CELLS = 1024
# A small KV cache has smaller pages, so that one eviction never takes a large part of it.
_MIN_PAGES_IN_CACHE = 32


class TieredStore:
    """Moves cached tokens between the KV cache and host memory, and queues the engine's copies."""

    def __init__(self, settings: Settings, eviction: EvictionPolicy) -> None:
        self.free = settings.kv_tokens  # Cells of the KV cache that hold nothing.
        self.sizes = settings.pause or OffloadSize(unit_bytes=1, cell_bytes=1)
        self.quotas = CacheQuotas()
        self.host = HostMemory(settings, eviction, self.quotas)
        # These are the waiting requests whose cache hit may have changed, as an ordered set.
        self.stale_claims: dict[ReplicaRequest, None] = {}
        self._eviction = eviction
        self._sequence_leaves: dict[
            PrefixNode, None
        ] = {}  # The nodes that have a `seq_id`, in order.
        self._max_sequences = settings.slots + settings.cached_prefixes
        self._page_cells = max(1, min(_MAX_PAGE_CELLS, settings.kv_tokens // _MIN_PAGES_IN_CACHE))
        self._are_pages_aligned = False
        self._ids = itertools.count(1)  # This numbers both sequences and pages.
        self._ops: list[CacheOp] = []
        # A queued save is cancelled if its page is discarded before anything reads it.
        self._cancellable_saves: dict[int, CacheOp] = {}

    # The queue of operations for the engine.

    @property
    def has_ops(self) -> bool:
        return bool(self._ops)

    def add_op(self, op: CacheOp) -> None:
        self._ops.append(op)

    def take_ops(self) -> list[CacheOp]:
        """Returns the cache operations that are queued for the engine, and empties the queue."""
        ops = self._ops
        self._ops = []
        self._cancellable_saves.clear()
        return ops

    def confirm_save(self, page: HostPage) -> None:
        """Makes a page's queued copy to host memory uncancellable, since it will be read back.

        Otherwise, a page that is dropped before the engine has copied it is never copied.
        """
        self._cancellable_saves.pop(page.id, None)

    # The shape of the tree.

    def split(self, node: PrefixNode, at: int) -> PrefixNode:
        """Splits a prefix-tree node at a position, and returns the new node for its first part."""
        upper = node.split(at)
        self._update_indexes(node)
        self._update_indexes(upper)
        return upper

    def merge_with_parent(self, node: PrefixNode) -> None:
        self.host.forget_node(node.absorb_parent())
        self._update_indexes(node)
        self._mark_claims_stale(node)

    def truncate(self, node: PrefixNode, end: int) -> None:
        """Drops an unused cached prefix from position `end` on, with all that continues it."""
        for descendant in reversed(list(node.subtree())):
            self._truncate_leaf(descendant, end if descendant is node else descendant.start)

    def drop_idle(self, root: PrefixNode) -> None:
        """Drops every cached prefix under `root` that no running request uses.

        The saved recurrent or sliding-window states are dropped too, even on prefixes in use.
        """
        nodes = root.all_children()
        for node in nodes:
            if node.ref_count:
                nodes += node.all_children()
                for position in list(node.checkpoints):
                    self.drop_checkpoint(node, position)
            else:
                self.truncate(node, node.start)

    @property
    def sequence_count(self) -> int:
        """How many prefixes end in the KV cache, whether or not a request uses them."""
        return len(self._sequence_leaves)

    def resident_nodes(self) -> dict[PrefixNode, None]:
        """Returns the prefix-tree nodes that have tokens in the KV cache, as an ordered set."""
        nodes: dict[PrefixNode, None] = {}
        for node in self._sequence_leaves:
            while node.parent is not None and node not in nodes:
                nodes[node] = None
                node = node.parent
        return nodes

    def resident_cells_by_tenant(self) -> Counter[str]:
        """Returns how many tokens each tenant has in the KV cache, in use or only cached."""
        used = Counter[str]()
        for node in self.resident_nodes():
            used[node.tenant] += (node.end if node.writer else node.resident) - node.start
        return used

    # Taking cells and sequences of the KV cache.

    def take_cells(self, cells: int, tenant: str = "") -> None:
        """Allocates `cells` tokens of KV cache for a tenant, evicting unused prefixes as needed."""
        while self.free < cells:
            if self.quotas.has_several_tenants:
                # One page goes at a time, since after each another tenant may be over its quota.
                used = self.resident_cells_by_tenant() + Counter({tenant: cells})
                self._evict(self.free + 1, self._least_protected(used))
            else:
                self._evict(cells)
        self.free -= cells

    def return_cells(self, cells: int) -> None:
        """Frees KV cache that was allocated and never filled."""
        self.free += cells

    def open_sequence(self, node: PrefixNode) -> None:
        """Gives a llama.cpp sequence id to a prefix-tree node that is entering the KV cache.

        If the parent has a sequence id, the node takes it over. Otherwise the node gets a new id,
        and shares its prefix from a sibling branch's sequence. If llama.cpp has no sequence to
        spare, an unused prefix is evicted first.
        """
        parent = node.parent
        assert parent is not None
        while not parent.seq_id and len(self._sequence_leaves) >= self._max_sequences:
            sequences = Counter(leaf.tenant for leaf in (node, *self._sequence_leaves))
            self._evict(math.inf, self._least_protected(sequences))
        if parent.seq_id:
            node.seq_id = parent.seq_id
            parent.seq_id = 0
            del self._sequence_leaves[parent]
        else:
            node.seq_id = next(self._ids)
            if node.start:
                self._ops.append(
                    ForkSequence(node.seq_id, parent.sequence_leaf().seq_id, node.start)
                )
        self._sequence_leaves[node] = None
        parent.resident_children.append(node)

    def restore(self, node: PrefixNode) -> None:
        """Queues copies of a prefix-tree node's offloaded tokens from host memory to the KV cache.

        Making room may offload other prefixes. Restoring one page at a time frees host memory for
        them as it goes.
        """
        while node.pages:
            page = node.pages[0]
            self.take_cells(page.end - page.start, node.tenant)
            if not node.seq_id:
                self.open_sequence(node)
            self._ops.append(RestorePage(page.id, node.seq_id, page.size))
            self.confirm_save(page)
            self.host.remove_page(node.pages.pop(0))
            node.resident = page.end
        self._update_indexes(node)
        self._mark_claims_stale(node)

    # Eviction from the KV cache.

    def evict_all(self) -> None:
        """Empties the KV cache, offloading what may be reused. No request may be running."""
        while self._sequence_leaves:
            self._evict(math.inf)

    def offload_idle(self) -> None:
        """Evicts from the KV cache the prefixes that no running or waiting request needs.

        Each is offloaded to host memory if it is worth keeping, and otherwise dropped. A prefix
        that would not fit in host memory is left where it is.
        """

        def can_offload(node: PrefixNode) -> bool:
            size = self.sizes.page_size(node.resident - node.start)
            fits = self.host.cells + size <= self.host.idle_limit
            return fits and not node.ref_count and not node.claims

        while node := next(filter(can_offload, self._sequence_leaves), None):
            self._evict(math.inf, [node])

    def _least_protected(self, used: Mapping[str, int]) -> list[PrefixNode]:
        """Returns the unused prefixes to evict first: those that cache quotas protect the least.

        `used` is each tenant's current use of the resource that has run out. A tenant that uses
        more than its share loses its prefixes before the others do.
        """
        protections = self.quotas.protections(used)
        idle_leaves = defaultdict(list)
        for node in self._sequence_leaves:
            if not node.ref_count:
                idle_leaves[protections.get(node.tenant, UNPROTECTED)].append(node)
        return idle_leaves[min(idle_leaves, default=UNPROTECTED)]

    def _evict(self, wanted_free: float, candidates: Iterable[PrefixNode] | None = None) -> None:
        """Evicts tokens from the end of one unused prefix, the least valuable among `candidates`.

        By default, every prefix in the KV cache is a candidate. Eviction stops once `wanted_free`
        tokens are free. It also stops at tokens of a higher priority class, such as a waiting
        request's cache hit, so that the caller can try another prefix first.
        """
        idle_leaves = [
            (self._eviction.value(node, self._last_page_start(node)), node)
            for node in candidates or self._sequence_leaves
            if not node.ref_count
        ]
        if not idle_leaves:
            raise AssertionError(f"{wanted_free} cells are needed, and only {self.free} can be had")
        value, node = min(idle_leaves, key=itemgetter(0))
        self._mark_claims_stale(node)
        while node.seq_id and self.free < wanted_free:
            start = self._last_page_start(node)
            if self._eviction.value(node, start)[0] != value[0]:
                return
            self._offload_or_drop(node, start, value)

    def _last_page_start(self, node: PrefixNode) -> int:
        """Returns where the next page to evict from a prefix begins. No page splits an image."""
        start = node.resident - self._page_cells
        if self._are_pages_aligned:
            start += -start % self._page_cells
        start = max(node.start, start)
        while node.tokens and start > node.start and is_mid_image(node.tokens[start - node.start]):
            start -= 1
        return start

    def _offload_or_drop(self, node: PrefixNode, start: int, value: CacheValue) -> None:
        """Evicts a prefix's tokens from position `start` on from the KV cache.

        They are copied to host memory if the eviction policy finds them worth keeping and there is
        room. Otherwise they are dropped.
        """
        size = self.sizes.page_size(node.resident - start)
        # The later pages that are already offloaded would be useless without this one.
        is_worth_saving = node.pages or self._eviction.should_offload(node, start, value, size)
        if is_worth_saving and self.make_host_space(size, value, node.tenant):
            page = self._new_page(node, start, node.resident, size)
            node.pages.insert(0, page)
            self._queue_save(SavePage(page.id, node.seq_id, start, node.resident, size), node)
            self._trim_sequence(node, start)
        else:
            self.truncate(node, start)

    def _truncate_leaf(self, node: PrefixNode, end: int) -> None:
        """Drops a leaf of the prefix tree from `end` on, from both the KV cache and host memory."""
        parent = node.parent
        assert parent is not None and not node.children
        self._mark_claims_stale(node)
        while node.pages and node.pages[-1].start >= end:
            self._discard_page(node.pages.pop())
        for position in list(node.checkpoints):
            if position > end:
                self._discard_page(node.checkpoints.pop(position))
        if node.seq_id and (end < node.resident or end == node.start):
            self._trim_sequence(node, end)
        node.end = end
        if node.tokens is not None:
            del node.tokens[end - node.start :]
        self._update_indexes(node)
        if end == node.start:
            parent.remove_child(node)
            self.host.mark_evictable(parent)

    def _trim_sequence(self, node: PrefixNode, end: int) -> None:
        """Frees the KV cache of a leaf of the prefix tree, from position `end` on.

        If that empties the leaf, its parent inherits the llama.cpp sequence. The sequence is
        dropped instead if the parent is the root, or has another child in the KV cache.
        """
        seq_id = node.seq_id
        parent = node.parent
        assert parent is not None
        self.free += node.resident - end
        node.resident = end
        if end == node.start:
            node.seq_id = 0
            del self._sequence_leaves[node]
            parent.resident_children.remove(node)
            if parent.parent is None or parent.resident_children:
                self._ops.append(DropSequence(seq_id))
                return
            parent.seq_id = seq_id
            self._sequence_leaves[parent] = None
        last_op = self._ops[-1] if self._ops else None
        if isinstance(last_op, TrimSequence) and last_op.seq_id == seq_id:
            self._ops.pop()
        self._ops.append(TrimSequence(seq_id, end))

    # Host memory.

    def align_pages(self) -> int:
        """Makes pages begin at the multiples of a power of two, and returns that number.

        Blocks on disk do so too. A page is copied whole, so only then can one continue the other.
        """
        self._page_cells = 1 << (self._page_cells.bit_length() - 1)
        self._are_pages_aligned = True
        return self._page_cells

    def name_page(self, start: int, end: int, size: int, tenant: str) -> HostPage:
        """Returns a page with a new id, which host memory has not counted yet."""
        return HostPage(next(self._ids), start, end, size, tenant)

    def save_checkpoint(self, node: PrefixNode, value: CacheValue) -> None:
        """Saves a sequence's recurrent state to host memory, if that evicts nothing worth more."""
        position = node.resident
        size = self.sizes.checkpoint_size(position)
        if position not in node.checkpoints and self.make_host_space(size, value, node.tenant):
            page = self._new_page(node, position, position, size)
            node.checkpoints[position] = page
            self._queue_save(SaveCheckpoint(page.id, node.seq_id, size), node)

    def load_checkpoint(self, node: PrefixNode, checkpoint: HostPage, seq_id: int) -> None:
        """Loads a saved recurrent state into a sequence, and keeps the saved copy in the tree."""
        self._ops.append(LoadCheckpoint(checkpoint.id, seq_id, checkpoint.size))
        self.confirm_save(checkpoint)
        node.checkpoints[checkpoint.end] = checkpoint
        self.host.update_node(node)

    def drop_checkpoint(self, node: PrefixNode, position: int) -> None:
        self._discard_page(node.checkpoints.pop(position))
        self._update_indexes(node)
        self._mark_claims_stale(node)

    def import_node(self, request_id: int, node: PrefixNode, layout: KVLayout) -> bool:
        """Adds a migrated request's KV cache to the prefix tree, as pages in host memory.

        Returns False, and leaves the node out of the tree, if host memory has no space.
        """
        assert node.parent is not None
        if not self.make_host_space(layout.size, RESERVED_VALUE, node.tenant):
            return False
        start = 0
        for end, size in layout.pages:
            node.pages.append(self._new_page(node, start, end, size))
            start = end
        if layout.checkpoint_size is not None:
            node.checkpoints[node.end] = self._new_page(
                node, node.end, node.end, layout.checkpoint_size
            )
        node.parent.add_child(node)
        page_ids = tuple(page.id for page in (*node.pages, *node.checkpoints.values()))
        self._ops.append(ImportKV(request_id, page_ids))
        self._update_indexes(node)
        self.host.mark_evictable(node)
        return True

    def set_host_limit(self, cells: int) -> None:
        """Sets the limit on host memory and evicts down to it, preempted requests' pages last."""
        self.host.set_limit(cells)
        while victim := self.host.victim_over_limit():
            self._evict_from_host(victim)

    def make_host_space(self, size: int, value: CacheValue, tenant: str) -> bool:
        """Evicts from host memory until a new page of offloaded KV cache fits, and says if it does.

        `value` is the new page's eviction priority. The result is False if the page is too large,
        or if nothing less valuable is left to evict.
        """
        if self.host.limit is None and value[0] == RESERVED:
            return True
        if size > self.host.idle_limit:
            return False
        while not self.host.has_space(size):
            victim = self.host.victim_for(size, value, tenant)
            if victim is None:
                return False
            self._evict_from_host(victim)
        return True

    def _evict_from_host(self, node: PrefixNode) -> None:
        if can_drop_last_page(node):
            self._truncate_leaf(node, node.pages[-1].start)
        else:
            self.drop_checkpoint(node, min(node.checkpoints))

    def _new_page(self, node: PrefixNode, start: int, end: int, size: int) -> HostPage:
        page = self.name_page(start, end, size, node.tenant)
        self.host.add_page(page)
        return page

    def _queue_save(self, save: SavePage | SaveCheckpoint, node: PrefixNode) -> None:
        self._ops.append(save)
        self._cancellable_saves[save.page] = save
        self.host.update_node(node)
        self.host.mark_evictable(node)

    def _discard_page(self, page: HostPage) -> None:
        self.host.remove_page(page)
        save = self._cancellable_saves.pop(page.id, None)
        if save is None:
            self._ops.append(DiscardPage(page.id))
        else:
            self._ops = [op for op in self._ops if op is not save]

    # Bookkeeping after a change to a node.

    def _update_indexes(self, node: PrefixNode) -> None:
        if node.seq_id:
            self._sequence_leaves[node] = None
        else:
            self._sequence_leaves.pop(node, None)
        self.host.update_node(node)

    def _mark_claims_stale(self, node: PrefixNode) -> None:
        self.stale_claims.update(dict.fromkeys(node.claims))
