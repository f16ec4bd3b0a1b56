"""Requests' handles on the cache: a claim while one waits, and a hold while it runs.

A cell that several requests share is counted once.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from operator import attrgetter

from scheduler.core.cost_model import CostModel
from scheduler.core.kvcache.eviction_policy import PROMISED, WANTED, CacheValue, EvictionPolicy
from scheduler.core.kvcache.prefix_tree import SHARED, Node, PrefixMatch, match_prefix
from scheduler.core.kvcache.tiered_store import TieredStore
from scheduler.core.request import Rank, ReplicaRequest, State
from scheduler.core.settings import Settings
from scheduler.core.step_plan import BindRequest, CacheOp, ClearState, LoadCheckpoint

_WORTH_A_WAIT = 32  # tokens; also the least that is worth a checkpoint where prompts part
_CHECKPOINTS_A_NODE = 6
_SCOPES = 16384  # past so many, those that eviction has emptied are forgotten
_PASSED_OVER_SHARE = 0.25  # a longer tail is more likely a conversation beside this one
_USE = attrgetter("ref_count", "conversation", "tenant")  # Nodes are joined only if these agree.


@dataclass(slots=True)
class _Claim:
    match: PrefixMatch
    nodes: list[Node]


@dataclass(slots=True)
class _Hold:
    leaf: Node
    stops: list[int] = field(default_factory=list)  # where its prompt gets a checkpoint


def _least_awaited(request: ReplicaRequest, match: PrefixMatch) -> int:
    """Returns how much of its prompt another must be reading, for a wait to be worth it."""
    return min(match.cells + _WORTH_A_WAIT, request.tokens - 1)


class KVCacheManager:
    """After any change, each of the `unsettled` must `claim` again before another starts."""

    def __init__(self, settings: Settings, cost: CostModel) -> None:
        self.capacity = settings.kv_tokens
        self.running_cells = 0  # cells of running requests
        self.needs_checkpoints = settings.pause is not None and settings.pause.checkpoints
        self.eviction = EvictionPolicy(cost, self.needs_checkpoints)
        self.store = TieredStore(settings, self.eviction)
        self.stale_claims = self.store.stale_claims
        self.roots: dict[str | int, Node] = {}  # by scope, or by the id of one that shares nothing
        self._claims: dict[ReplicaRequest, _Claim] = {}
        self._holds: dict[ReplicaRequest, _Hold] = {}
        # Windows are never shared, and have a pool of their own that is no larger.
        window = self.store.sizes.window_tokens if self.needs_checkpoints else 0
        self._window = window and window + (settings.step_tokens or self.capacity)

    @property
    def available(self) -> int:
        return self.capacity - max(self.running_cells, self._windows())

    @property
    def free(self) -> int:
        """Cells that can be had without evicting any."""
        return min(self.store.free, self.available)

    @property
    def used(self) -> int:
        return self.capacity - self.store.free

    @property
    def idle_cells(self) -> int:
        return self.capacity - self.running_cells - self.store.free

    def _windows(self, without: Sequence[ReplicaRequest] = ()) -> int:
        if not self._window:
            return 0
        return sum(
            min(h.leaf.end, self._window) for r, h in self._holds.items() if r not in without
        )

    def claim(self, request: ReplicaRequest) -> None:
        """Find what a waiting request can start from, set its price, and mark that as wanted."""
        self._unclaim(request)
        if request.token_ids is None and request.state is State.WAITING:
            return
        root = self.root_of(request)
        for hosted in (True, False):
            match = match_prefix(
                root, request.token_ids, request.tokens - 1, self.needs_checkpoints, hosted
            )
            nodes = match.node.path()
            away = sum(p.end - p.start for n in nodes for p in n.pages if p.end <= match.edge)
            cost = self.eviction.cost
            reread = away - (match.edge - match.cells)
            copy_s = cost.copy_s * self.store.sizes.page_size(away)
            if not away or copy_s <= cost.prompt_s(reread, match.cells - reread):
                break
        if match.leader and match.awaited >= _least_awaited(request, match):
            nodes += match.leader.path()
        else:
            match = match._replace(leader=None, awaited=0)
        for node in (claim := _Claim(match, [root, *nodes])).nodes:
            node.claims[request] = max(match.cells, match.awaited)
        self._claims[request] = claim
        request.set_cached(match.cells, away)

    def match_of(self, request: ReplicaRequest) -> PrefixMatch:
        return self._claims[request].match

    def awaits_prefix(self, request: ReplicaRequest) -> bool:
        """Whether a running request is reading a part of its prompt, so that it had better wait."""
        return request in self._claims and self._claims[request].match.leader is not None

    def prefill_rank(self, request: ReplicaRequest) -> Rank:
        """A running request's, or that of a better one which waits for what it has yet to read."""
        leaf = self._holds[request].leaf
        followers = (other.rank for other, reach in leaf.claims.items() if reach > leaf.resident)
        return min((request.rank, *followers))

    def common_tokens(self, request: ReplicaRequest) -> int:
        return self._claims[request].match.common if request in self._claims else 0

    def shared_with_running(
        self, request: ReplicaRequest, leaving: Counter[Node] | None = None
    ) -> int:
        if (claim := self._claims.get(request)) is None:
            return 0
        cells = claim.match.cells
        return sum(
            max(0, min(cells, node.end) - node.start)
            for node in claim.match.node.path()
            if node.ref_count > (leaving[node] if leaving else 0)
        )

    def cells_left_after(
        self, request: ReplicaRequest, without: Sequence[ReplicaRequest] = ()
    ) -> int:
        """The cells that would be left if these were paused and it started."""
        held = self.running_cells
        leaving = None
        if without:
            leaving = Counter(node for r in without for node in self._holds[r].leaf.path())
            held -= sum(n.end - n.start for n, count in leaving.items() if count == n.ref_count)
        claim = self._claims.get(request)
        held += max(request.tokens, claim.match.edge if claim else 0)
        held -= self.shared_with_running(request, leaving)
        return self.capacity - max(held, self._windows(without) + min(request.tokens, self._window))

    def allocate(
        self, request: ReplicaRequest, offload_idle: bool = False, spare: int = 0
    ) -> list[CacheOp]:
        """Bring back what it claimed, and reserve the rest of its cells.

        So many `spare` cells are freed first, and left free. The operations up to there are
        returned, and the rest stay in the store.
        """
        assert request not in self.stale_claims
        store = self.store
        claim = self._claims.get(request)
        root = self.root_of(request)
        match = claim.match if claim else PrefixMatch(root, 0, 0, 0)
        store.quotas.mark_active(request, self.eviction.now)
        parent = self._pin(match)
        tenant = request.account.tenant
        state = parent.checkpoints.pop(match.cells, None)  # out of eviction's reach, until used
        store.take(spare, tenant)
        urgent = store.take_ops() if spare else []
        if offload_idle:
            store.offload_idle()
        parent = self._bring_back(parent, match.cells)
        self._note_passed_over(parent, request)
        self._unclaim(request)
        leaf = Node(parent, match.cells, match.cells, request.tokens, writer=request, ref_count=1)
        leaf.conversation = request.spec.conversation
        leaf.tenant = tenant
        ids = request.token_ids
        leaf.tokens = None if ids is None else ids[leaf.start :]
        store.take(leaf.end - leaf.start, tenant)
        store.free += spare
        self.running_cells += leaf.end - leaf.start
        store.branch(leaf)
        parent.adopt(leaf)
        store.ops.append(BindRequest(request.id, leaf.seq_id))
        if state is not None:
            store.ops.append(LoadCheckpoint(state.id, leaf.seq_id, state.size))
            store.keep_unsent(state)
            parent.checkpoints[match.cells] = state
            store.hosted[parent] = None
        hold = self._holds[request] = _Hold(leaf)
        self.eviction.host_reservations.pop(request, None)
        request.computed = match.cells
        request.offloaded_tokens = 0
        if ids is None:
            # A simulated request without tokens is taken at its word on what it finds cached.
            request.computed = leaf.resident = max(match.cells, request.spec.cached_tokens)
            return urgent
        if self.needs_checkpoints and store.host_limit != 0:
            parting = match.common if match.common - match.cells >= _WORTH_A_WAIT else 0
            hold.stops = [parting, request.last_message_end, request.prompt_tokens - 1]
        for other in parent.claims:
            if self._would_follow(other, leaf):
                self.stale_claims[other] = None
        return urgent

    def _would_follow(self, waiting: ReplicaRequest, leaf: Node) -> bool:
        """Whether this new reader has enough of its prompt to be worth searching the tree again."""
        match = self._claims[waiting].match
        ids = waiting.token_ids
        reach = max(_least_awaited(waiting, match), match.awaited + 1, leaf.start + 1)
        return ids is not None and reach < waiting.tokens and leaf.agrees_up_to(ids, reach)

    def _pin(self, match: PrefixMatch) -> Node:
        """Hold the path up to the match's edge, and return its last node."""
        node = match.node
        while node.parent is not None and match.cells <= node.start:
            node = node.parent
        if match.edge < node.end:
            node = self._split(node, match.edge)
        for part in node.path():
            self._count_holder(part, 1)
        return node

    def _bring_back(self, node: Node, cells: int) -> Node:
        """Returns the node that ends at `cells`. The rest of its last page is let go again."""
        for part in reversed(node.path()):
            if part.pages:
                self.store.bring_back(part)
        if cells == node.end:
            return node
        upper = self._split(node, cells)
        self._count_holder(node, -1)
        return upper

    def _split(self, node: Node, at: int) -> Node:
        upper = self.store.split(node, at)
        for request in upper.claims:
            self._claims[request].nodes.append(upper)
        return upper

    def _count_holder(self, node: Node, change: int) -> None:
        was_held = node.ref_count > 0
        node.ref_count += change
        self.running_cells += ((node.ref_count > 0) - was_held) * (node.end - node.start)

    def _note_passed_over(self, parent: Node, request: ReplicaRequest) -> None:
        for child in parent.resident_children:
            if child.conversation == request.spec.conversation and not child.ref_count:
                tail = list(child.subtree())
                if max(node.end for node in tail) <= (1 + _PASSED_OVER_SHARE) * parent.end:
                    for node in tail:
                        node.passed_over = True

    def grow(self, request: ReplicaRequest, cells: int) -> None:
        leaf = self._holds[request].leaf
        if (more := cells - leaf.end) > 0:
            self.store.take(more, leaf.tenant)
            self.running_cells += more
            leaf.end = cells

    def keep_free(self, cells: int) -> None:
        """As far as idle prefixes can give them."""
        if self.store.free < cells:
            reserved = sum(self.protected_cells(self._holds).values())
            cells = max(0, min(cells, self.available - reserved))
            self.store.take(cells)
            self.store.free += cells

    def protected_cells(self, askers: Collection[ReplicaRequest]) -> dict[str, int]:
        """Returns the idle cells that these should leave alone, by tenant.

        They are other tenants' cells within their quotas, which host memory has no room for.
        """
        store = self.store
        limit = self.store.host_limit
        if limit is None or limit >= self.capacity or not store.quotas.are_contested:
            return {}
        idle = Counter[str]()
        for node in store.pooled_nodes():
            if not (node.ref_count or any(r.state is State.PAUSED for r in node.claims)):
                idle[node.tenant] += node.resident - node.start
        # The askers are taken to want all that there is, in the pool and in host memory.
        wanted = Counter({request.account.tenant: self.capacity for request in askers})
        used = store.pool_used() + wanted
        in_host = store.quotas.divide(limit, store.host_used + idle + wanted)
        return {
            tenant: max(0, idle[tenant] - max(0, used[tenant] - int(quota)))
            for tenant, (_, quota) in store.quotas.divide(self.capacity, used).items()
            if idle[tenant]
            and store.host_used[tenant] + store.sizes.page_size(idle[tenant]) > in_host[tenant][1]
        }

    def next_checkpoint(self, request: ReplicaRequest) -> int:
        """Where a step must end, since a state can be kept only between steps."""
        if not self.needs_checkpoints:
            return self.capacity + 1
        hold = self._holds[request]
        stops = (*hold.stops, *hold.leaf.claims.values())
        return min((stop for stop in stops if stop > request.computed), default=self.capacity + 1)

    def advance(self, request: ReplicaRequest, cells: int, tokens: Sequence[int]) -> None:
        """Its cells are now filled this far. Call it before the request's own count moves."""
        self.grow(request, cells)
        leaf = self._holds[request].leaf
        at_stop = cells == self.next_checkpoint(request)
        for other, reach in leaf.claims.items():
            if leaf.resident < reach <= cells:
                self.stale_claims[other] = None
        leaf.resident = cells
        if leaf.tokens is not None:
            leaf.tokens.extend(tokens)
        if at_stop:
            self.store.checkpoint(leaf, (WANTED, math.inf))

    def offload_size(self, request: ReplicaRequest) -> int:
        """The host memory that a pause of it takes, once the pool needs its cells."""
        size = self.store.sizes
        if (hold := self._holds.get(request)) is None:
            cells = request.computed
        else:
            cells = sum(n.resident - n.start for n in hold.leaf.path() if n.ref_count == 1)
        return size.page_size(cells) + self.needs_checkpoints * size.checkpoint_size(
            request.computed
        )

    def can_offload(self, request: ReplicaRequest) -> bool:
        if self.store.host_limit is None:
            return request.computed > 0
        return request.computed > 0 and self.has_host_room(request, self.offload_size(request))

    def has_host_room(self, request: ReplicaRequest, cells: int) -> bool:
        """For its pause, beside those that are paused already and others' cache within quota."""
        store = self.store
        promised = self.eviction.host_reservations
        if store.host_limit is None:
            return True
        left = store.host_limit - sum(promised.values()) - cells
        if left < 0 or left >= store.host_cells or not store.quotas.are_contested:
            return left >= 0
        own = request.account.tenant
        paused = Counter[str]()
        for other, size in promised.items():
            paused[other.account.tenant] += size
        used = store.host_used + Counter({own: store.host_limit})
        return left >= sum(
            max(0.0, min(used[tenant], quota) - paused[tenant])
            for tenant, (_, quota) in store.quotas.divide(store.host_limit, used).items()
            if tenant != own
        )

    def preempt(self, request: ReplicaRequest) -> None:
        """Its cells stay where they are until others need the room. It must `claim` them next."""
        if saved := self.can_offload(request):
            self.eviction.host_reservations[request] = self.offload_size(request)
        self._let_go(request, None, (PROMISED, 0.0) if saved else (WANTED, math.inf))

    def release(self, request: ReplicaRequest, kind: int) -> None:
        """It is leaving, after that `kind` of turn. Its cells stay, if another can use them."""
        self.eviction.host_reservations.pop(request, None)
        self._unclaim(request)
        if request in self._holds:
            self._let_go(request, kind, (WANTED, math.inf) if request.token_ids else None)
        root = self.root_of(request)
        if request.token_ids is None:
            self._clear(root)
        if not root.children and not root.claims:
            del self.roots[self._scope(request)]

    def discard(self, request: ReplicaRequest, doubted: bool) -> None:
        """Forget its own cells. Where the engine `doubted` them, every idle one goes too."""
        hold = self._holds.get(request)
        if hold is not None:
            self._let_go(request, None, None)
        if doubted:
            for root in self.roots.values():
                self._clear(root)
        elif hold is not None and hold.leaf.end > hold.leaf.start:
            self.store.cut(hold.leaf, hold.leaf.start)

    def _clear(self, root: Node) -> None:
        nodes = root.each_child()
        for node in nodes:
            if node.ref_count:
                nodes += node.each_child()
                for position in list(node.checkpoints):
                    self.store.drop_checkpoint(node, position)
            else:
                self.store.cut(node, node.start)

    def _let_go(self, request: ReplicaRequest, kind: int | None, state: CacheValue | None) -> None:
        """`state` is what a checkpoint of it is worth, if it is to have one."""
        store = self.store
        leaf = self._holds.pop(request).leaf
        store.quotas.mark_active(request, self.eviction.now)
        if self.needs_checkpoints:
            if state is not None and leaf.resident > leaf.start:
                store.checkpoint(leaf, state)
            store.ops.append(ClearState(leaf.seq_id))
        path = leaf.path()
        for node in path:
            self._count_holder(node, -1)
            node.used_s = self.eviction.now
            node.passed_over = False
            node.kind = node.kind if kind is None else kind
            if node.conversation != request.spec.conversation:
                node.conversation = SHARED
        store.free += leaf.end - leaf.resident
        leaf.writer = None
        leaf.end = leaf.resident
        store.cut(leaf, leaf.resident)
        if state is not None:
            self._tidy([node for node in path if node.end > node.start])

    def _tidy(self, path: list[Node]) -> None:
        """Join what no longer branches, and keep a few of its checkpoints: the first and last."""
        kept = path[:1]
        for node in path[1:]:
            below = kept[-1]
            alike = _USE(node) == _USE(below)
            if alike and len(node.children) == 1 and len(node.children[below.first]) == 1:
                self.store.merge(below)
                self.store.unsettle(below)
                for request in below.claims:
                    self._claims[request].nodes.append(below)
            else:
                kept.append(node)
        for node in kept:
            for position in sorted(node.checkpoints)[1 : 1 - _CHECKPOINTS_A_NODE]:
                self.store.drop_checkpoint(node, position)

    def _scope(self, request: ReplicaRequest) -> str | int:
        return request.id if request.token_ids is None else request.cache_scope

    def root_of(self, request: ReplicaRequest) -> Node:
        scope = self._scope(request)
        if scope not in self.roots:
            if len(self.roots) >= _SCOPES:
                self.roots = {name: r for name, r in self.roots.items() if r.children or r.claims}
            self.roots[scope] = Node(None)
        return self.roots[scope]

    def _unclaim(self, request: ReplicaRequest) -> None:
        self.stale_claims.pop(request, None)
        if (claim := self._claims.pop(request, None)) is not None:
            for node in claim.nodes:
                node.claims.pop(request, None)
