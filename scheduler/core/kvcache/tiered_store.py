"""Where the tree's cells are: in the pool, or in host memory, and never in both.

Cells leave from the end of a prefix, a page at a time. Each change is also an order to the engine.
What is evicted is taken first from the tenants that are over their quota of what has run out.
"""

from __future__ import annotations

import heapq
import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from operator import attrgetter, itemgetter
from typing import NamedTuple

from scheduler.core.kvcache.eviction_policy import PROMISED, CacheValue, EvictionPolicy
from scheduler.core.kvcache.prefix_tree import HostPage, Node
from scheduler.core.kvcache.tenant_quotas import UNPROTECTED, Protection, TenantQuotas
from scheduler.core.request import ReplicaRequest, is_mid_image
from scheduler.core.settings import OffloadSize, Settings
from scheduler.core.step_plan import (
    CacheOp,
    DiscardPage,
    DropSequence,
    ForkSequence,
    ImportKV,
    KVLayout,
    RestorePage,
    SaveCheckpoint,
    SavePage,
    TrimSequence,
)

_PAGE_CELLS = 1024
_PAGES_A_POOL = 32
DEFAULT_HOST_LIMIT_FACTOR = 4  # that host memory keeps, where it has no limit
_HOSTED_NODES = 4096
_REAPPRAISED_S = 1.0
_TENANT = attrgetter("tenant")
_Heap = list[tuple[CacheValue, int, Node]]


class _Priority(NamedTuple):
    """The least leaves host memory first."""

    is_promised: bool
    protection: Protection
    worth: CacheValue


def _priority(worth: CacheValue, protection: Protection) -> _Priority:
    return _Priority(worth[0] == PROMISED, protection, worth)


class TieredStore:
    def __init__(self, settings: Settings, appraiser: EvictionPolicy) -> None:
        self.free = settings.kv_tokens
        self.host_cells = 0
        self.host_used = Counter[str]()  # These are the same cells, by tenant.
        self.quotas = TenantQuotas()
        self.host_limit = settings.host_tokens
        self.sizes = settings.pause or OffloadSize(unit_bytes=1, cell_bytes=1)
        self.tips: dict[Node, None] = {}  # the nodes that have a line
        self.hosted: dict[Node, None] = {}  # those that have pages or checkpoints
        self.stale_claims: dict[
            ReplicaRequest, None
        ] = {}  # waiting requests whose match may have changed
        self.ops: list[CacheOp] = []
        self._appraiser = appraiser
        self._most_lines = settings.slots + settings.cached_prefixes
        self._page = max(1, min(_PAGE_CELLS, settings.kv_tokens // _PAGES_A_POOL))
        self._usual_limit = DEFAULT_HOST_LIMIT_FACTOR * settings.kv_tokens
        self._ids = itertools.count(1)
        self._unsent: dict[int, CacheOp] = {}  # saves that the engine has yet to hear of, by page
        self._cheapest = defaultdict[str, _Heap](list)  # These are each tenant's hosted nodes.
        self._offers = 0  # This counts their entries, the stale among them.
        self._appraised_s = -math.inf

    def take_ops(self) -> list[CacheOp]:
        ops = self.ops
        self.ops = []
        self._unsent.clear()
        return ops

    def unsettle(self, node: Node) -> None:
        self.stale_claims.update(dict.fromkeys(node.claims))

    def split(self, node: Node, at: int) -> Node:
        upper = node.split(at)
        for part in (node, upper):
            self._file(part)
        return upper

    def merge(self, node: Node) -> None:
        upper = node.absorb_parent()
        self.hosted.pop(upper, None)
        self._file(node)

    def pooled_nodes(self) -> dict[Node, None]:
        nodes: dict[Node, None] = {}
        for node in self.tips:
            while node.parent is not None and node not in nodes:
                nodes[node] = None
                node = node.parent
        return nodes

    def pool_used(self) -> Counter[str]:
        """Returns each tenant's cells in the pool, held and idle."""
        used = Counter[str]()
        for node in self.pooled_nodes():
            used[node.tenant] += (node.end if node.writer else node.resident) - node.start
        return used

    def take(self, cells: int, tenant: str = "") -> None:
        """Cells for a request. Idle prefixes give way."""
        while self.free < cells:
            if self.quotas.are_contested:  # After each page, another may be over its quota.
                used = self.pool_used() + Counter({tenant: cells})
                self._evict(self.free + 1, self._least_protected(used))
            else:
                self._evict(cells)
        self.free -= cells

    def _least_protected(self, used: Mapping[str, int]) -> list[Node]:
        protections = self.quotas.protections(used)
        idle = defaultdict(list)
        for node in self.tips:
            if not node.ref_count:
                idle[protections.get(node.tenant, UNPROTECTED)].append(node)
        return idle[min(idle, default=UNPROTECTED)]

    def empty(self) -> None:
        """Nobody may hold anything. What is worth its copy goes to host memory."""
        while self.tips:
            self._evict(math.inf)

    def branch(self, node: Node) -> None:
        """Give a line to a node that has none of its own cells in the pool yet."""
        parent = node.parent
        assert parent is not None
        while not parent.seq_id and len(self.tips) >= self._most_lines:
            lines = Counter(map(_TENANT, (node, *self.tips)))
            self._evict(math.inf, self._least_protected(lines))
        if parent.seq_id:
            node.seq_id = parent.seq_id
            parent.seq_id = 0
            del self.tips[parent]
        else:
            node.seq_id = next(self._ids)
            if node.start:
                source = parent
                while not source.seq_id:
                    source = source.resident_children[0]
                self.ops.append(ForkSequence(node.seq_id, source.seq_id, node.start))
        self.tips[node] = None
        parent.resident_children.append(node)

    def bring_back(self, node: Node) -> None:
        """Page by page, so that what it pushes out can take its place in host memory."""
        while node.pages:
            page = node.pages[0]
            self.take(page.end - page.start, node.tenant)
            if not node.seq_id:
                self.branch(node)
            self.ops.append(RestorePage(page.id, node.seq_id, page.size))
            self._unsent.pop(page.id, None)
            self._count_host(node.pages.pop(0), -1)
            node.resident = page.end
        self._file(node)
        self.unsettle(node)

    def checkpoint(self, node: Node, worth: CacheValue) -> None:
        """Keep the state of its line, if host memory has room."""
        position = node.resident
        size = self.sizes.checkpoint_size(node.resident)
        if position not in node.checkpoints and self._host_room(size, worth, node.tenant):
            page = node.checkpoints[position] = self._new_page(node, position, position, size)
            self._save(SaveCheckpoint(page.id, node.seq_id, size), node)

    def lodge(self, id: int, node: Node, luggage: KVLayout) -> bool:
        """Put a new node into the tree, with a request's luggage as its pages."""
        assert node.parent is not None
        if not self._host_room(luggage.size, (PROMISED, 0.0), node.tenant):
            return False
        for end, worth in luggage.pages:
            start = node.pages[-1].end if node.pages else 0
            node.pages.append(self._new_page(node, start, end, worth))
        if luggage.checkpoint_size is not None:
            node.checkpoints[node.end] = self._new_page(
                node, node.end, node.end, luggage.checkpoint_size
            )
        node.parent.adopt(node)
        self.ops.append(
            ImportKV(id, tuple(p.id for p in (*node.pages, *node.checkpoints.values())))
        )
        self._file(node)
        self._offer_up(node)
        return True

    def drop_checkpoint(self, node: Node, position: int) -> None:
        self._discard(node.checkpoints.pop(position))
        self._file(node)
        self.unsettle(node)

    def keep_unsent(self, page: HostPage) -> None:
        """A later order reads it, so its saving cannot be called off."""
        self._unsent.pop(page.id, None)

    def cut(self, node: Node, end: int) -> None:
        """Forget its cells from `end` on, and all that follow them. Nobody may hold those."""
        for below in reversed(list(node.subtree())):
            self._shorten(below, end if below is node else below.start)

    def _shorten(self, node: Node, end: int) -> None:
        parent = node.parent
        assert parent is not None and not node.children
        self.unsettle(node)
        while node.pages and node.pages[-1].start >= end:
            self._discard(node.pages.pop())
        for position in [p for p in node.checkpoints if p > end]:
            self._discard(node.checkpoints.pop(position))
        if node.seq_id and (end < node.resident or end == node.start):
            self._vacate(node, end)
        node.end = end
        if node.tokens is not None:
            del node.tokens[end - node.start :]
        self._file(node)
        if end == node.start:
            parent.disown(node)
            self._offer_up(parent)

    def _vacate(self, node: Node, resident: int) -> None:
        """Take a line's last cells out of the pool."""
        line = node.seq_id
        parent = node.parent
        assert parent is not None
        self.free += node.resident - resident
        node.resident = resident
        if resident == node.start:
            node.seq_id = 0
            del self.tips[node]
            parent.resident_children.remove(node)
            if parent.parent is None or parent.resident_children:
                self.ops.append(DropSequence(line))
                return
            parent.seq_id = line
            self.tips[parent] = None
        if self.ops and isinstance(self.ops[-1], TrimSequence) and self.ops[-1].seq_id == line:
            self.ops.pop()
        self.ops.append(TrimSequence(line, resident))

    def offload_idle(self) -> None:
        """Move out the idle prefixes that nobody waits for, as far as host memory has room."""
        limit = self._usual_limit if self.host_limit is None else self.host_limit

        def movable(node: Node) -> bool:
            fits = self.host_cells + self.sizes.page_size(node.resident - node.start) <= limit
            return fits and not (node.ref_count or node.claims)

        while node := next(filter(movable, self.tips), None):
            self._evict(math.inf, [node])

    def _evict(self, wanted: float, among: Iterable[Node] | None = None) -> None:
        """From the end of the idle line that is worth least, until that is no longer so."""

        def last_page(node: Node) -> int:
            start = max(node.start, node.resident - self._page)
            while (
                node.tokens and start > node.start and is_mid_image(node.tokens[start - node.start])
            ):
                start -= 1
            return start

        appraise = self._appraiser.value
        idle = [
            (appraise(node, last_page(node)), node)
            for node in among or self.tips
            if not node.ref_count
        ]
        if not idle:
            raise AssertionError(f"{wanted} cells are needed, and only {self.free} can be had")
        worth, node = min(idle, key=lambda pair: pair[0])
        self.unsettle(node)
        while node.seq_id and self.free < wanted and appraise(node, last_page(node))[0] == worth[0]:
            start = last_page(node)
            size = self.sizes.page_size(node.resident - start)
            repays = node.pages or self._appraiser.should_offload(node, start, worth, size)
            if repays and self._host_room(size, worth, node.tenant):
                page = self._new_page(node, start, node.resident, size)
                node.pages.insert(0, page)
                self._save(SavePage(page.id, node.seq_id, start, node.resident, size), node)
                self._vacate(node, start)
            else:
                self.cut(node, start)

    def _host_room(self, size: int, worth: CacheValue, tenant: str) -> bool:
        """Makes room out of what is less protected by its quota, or else is worth no more."""
        limit = self.host_limit
        if limit is None:
            if worth[0] == PROMISED:
                return True
            limit = self._usual_limit
        if size > limit:
            return False
        while (is_full := self.host_cells + size > limit) or len(self.hosted) >= _HOSTED_NODES:
            protections = {}
            if self.quotas.are_contested:
                used = self.host_used.copy() if is_full else Counter(map(_TENANT, self.hosted))
                used[tenant] += size if is_full else 1
                protections = self.quotas.protections(used)
            cheapest = self._cheapest_hosted(protections)
            own = _priority(worth, protections.get(tenant, UNPROTECTED))
            if cheapest is None or cheapest[0] > own or cheapest[0].is_promised:
                return False
            self._shed(cheapest[1])
        return True

    def set_host_limit(self, cells: int) -> None:
        """Discards what is over the new limit. The pages of paused answers go last."""
        self.host_limit = cells
        self._appraised_s = -math.inf
        while self.host_cells > cells:
            if (cheapest := self._cheapest_hosted(self.quotas.protections(self.host_used))) is None:
                return
            self._shed(cheapest[1])

    def _shed(self, node: Node) -> None:
        if _sheds_a_page(node):
            self._shorten(node, node.pages[-1].start)
        else:
            self.drop_checkpoint(node, min(node.checkpoints))

    def _cheapest_hosted(
        self, protections: Mapping[str, Protection]
    ) -> tuple[_Priority, Node] | None:
        if (now := self._appraiser.now) - self._appraised_s >= _REAPPRAISED_S:
            self._offers = 0
            self._appraised_s = now
            self._cheapest.clear()
            for node in self.hosted:
                self._offer_up(node)
        candidates = [
            (_priority(top[0], protections.get(tenant, UNPROTECTED)), top[1])
            for tenant, heap in self._cheapest.items()
            if (top := self._top_of(heap))
        ]
        return min(candidates, key=itemgetter(0), default=None)

    def _top_of(self, heap: _Heap) -> tuple[CacheValue, Node] | None:
        while heap:
            was, order, node = heap[0]
            if node not in self.hosted or not (node.checkpoints or _sheds_a_page(node)):
                heapq.heappop(heap)
            elif (worth := self._hosted_worth(node)) > was:
                heapq.heapreplace(heap, (worth, order, node))
            else:
                return worth, node
        return None

    def _hosted_worth(self, node: Node) -> CacheValue:
        start = node.pages[-1].start if _sheds_a_page(node) else min(node.checkpoints) - 1
        return self._appraiser.value(node, start)

    def _offer_up(self, node: Node) -> None:
        if self._offers > 4 * _HOSTED_NODES:
            self._cheapest.clear()
            self._offers = 0
            self._appraised_s = -math.inf
        if node.checkpoints or _sheds_a_page(node):
            entry = self._hosted_worth(node), next(self._ids), node
            heapq.heappush(self._cheapest[node.tenant], entry)
            self._offers += 1

    def _new_page(self, node: Node, start: int, end: int, size: int) -> HostPage:
        self._count_host(page := HostPage(next(self._ids), start, end, size, node.tenant), 1)
        return page

    def _count_host(self, page: HostPage, sign: int) -> None:
        self.host_cells += sign * page.size
        self.host_used[page.tenant] += sign * page.size
        if not self.host_used[page.tenant]:
            del self.host_used[page.tenant]

    def _save(self, op: SavePage | SaveCheckpoint, node: Node) -> None:
        self.ops.append(op)
        self._unsent[op.page] = op
        self.hosted[node] = None
        self._offer_up(node)

    def _discard(self, page: HostPage) -> None:
        self._count_host(page, -1)
        if (save := self._unsent.pop(page.id, None)) is not None:
            self.ops = [op for op in self.ops if op is not save]
        else:
            self.ops.append(DiscardPage(page.id))

    def _file(self, node: Node) -> None:
        for files, belongs in (
            (self.tips, node.seq_id),
            (self.hosted, node.pages or node.checkpoints),
        ):
            if belongs:
                files[node] = None
            else:
                files.pop(node, None)


def _sheds_a_page(node: Node) -> bool:
    return bool(node.pages) and not node.children and not node.ref_count
