"""Allocates the KV cache to requests, reusing cached prefixes. This is the scheduler's interface.

A cell is the KV cache of one token, and one that several requests share is counted once. A waiting
request *claims* its cache hit, which makes the hit late to be evicted. A running request pins its
whole path in the prefix tree, and writes to a leaf of its own. When it ends or is preempted, its
cells stay as an *idle* prefix until they are evicted.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field

from scheduler.core.cost_model import CostModel
from scheduler.core.kvcache.eviction_policy import (
    IN_USE_VALUE,
    RESERVED_VALUE,
    CacheValue,
    EvictionPolicy,
)
from scheduler.core.kvcache.prefix_lookup import MIN_SHARED_TOKENS, PrefixClaims
from scheduler.core.kvcache.prefix_pinning import PinnedPrefixes
from scheduler.core.kvcache.prefix_tree import PrefixMatch, PrefixNode
from scheduler.core.kvcache.quota_protection import protected_host_cells, protected_idle_cells
from scheduler.core.kvcache.reuse_prediction import ReuseForecast
from scheduler.core.kvcache.tiered_store import TieredStore
from scheduler.core.request import Rank, ReplicaRequest
from scheduler.core.settings import Settings
from scheduler.core.step_plan import CacheOp, ClearState


@dataclass(slots=True)
class _Allocation:
    """A running request's place in the prefix tree."""

    leaf: PrefixNode
    checkpoint_positions: list[int] = field(default_factory=list)


class KVCacheManager:
    """The KV cache of one model on one replica, as its scheduler sees it.

    Any change may invalidate the prefix cache hits of waiting requests. Those requests are listed
    in `stale_claims`, and each must be looked up again by `claim` before any request is allocated.
    """

    def __init__(self, settings: Settings, cost: CostModel) -> None:
        self.capacity = settings.kv_tokens
        # A recurrent or sliding-window model can continue a prefix only from a saved state.
        self.needs_checkpoints = settings.pause is not None and settings.pause.checkpoints
        # This is the host memory that each preempted request has been promised for its cells.
        self.host_reservations: dict[ReplicaRequest, int] = {}
        self.eviction = EvictionPolicy(cost, self.needs_checkpoints, self.host_reservations)
        self.store = TieredStore(settings, self.eviction)
        self.claims = PrefixClaims(self.store, self.needs_checkpoints)
        self.stale_claims: Collection[ReplicaRequest] = self.store.stale_claims
        self._paths = PinnedPrefixes(self.store, self.claims)
        self._allocations: dict[ReplicaRequest, _Allocation] = {}
        # Sliding-window layers have a second cache of the same capacity, in which nothing is
        # shared. A request takes at most this many cells there: its window, and one step's tokens.
        self._max_window_cells = 0
        if self.needs_checkpoints and self.store.sizes.window_tokens:
            step_tokens = settings.step_tokens or self.capacity
            self._max_window_cells = self.store.sizes.window_tokens + step_tokens

    def set_conditions(self, now: float, cost: CostModel, lru: bool) -> None:
        """Gives the eviction policy the time, the cost model, and whether to use plain LRU."""
        self.eviction.now = now
        self.eviction.cost = cost
        self.eviction.lru = lru

    def set_reuse_forecast(self, forecast: ReuseForecast) -> None:
        self.eviction.reuse = forecast

    def set_host_limit(self, cells: int) -> None:
        self.store.set_host_limit(cells)

    @property
    def has_pending_work(self) -> bool:
        """Whether KV cache operations are queued, or a waiting request's cache hit is stale."""
        return self.store.has_ops or bool(self.stale_claims)

    def take_ops(self) -> list[CacheOp]:
        """Returns the cache operations that the engine has yet to carry out, in order."""
        return self.store.take_ops()

    # How the cells are used.

    @property
    def running_cells(self) -> int:
        return self._paths.cells

    @property
    def available(self) -> int:
        """The tokens of KV cache that no running request uses, being either free or evictable."""
        if self._max_window_cells:
            return self.capacity - max(self._paths.cells, self._window_cells())
        return self.capacity - self._paths.cells

    @property
    def free(self) -> int:
        """The tokens of KV cache that can be allocated without evicting anything."""
        if self._max_window_cells:
            return min(self.store.free, self.available)
        return self.store.free

    @property
    def used(self) -> int:
        return self.capacity - self.store.free

    @property
    def idle_cells(self) -> int:
        """The tokens of KV cache that hold cached prefixes which no running request uses."""
        return self.capacity - self._paths.cells - self.store.free

    @property
    def host_cells(self) -> int:
        return self.store.host.cells

    @property
    def reserved_host_cells(self) -> int:
        """The host memory promised to preempted requests, in tokens, whether or not it is used."""
        return sum(self.host_reservations.values())

    def cells_left_after(
        self, request: ReplicaRequest, without: Sequence[ReplicaRequest] = ()
    ) -> int:
        """Returns how many tokens of KV cache would be free or evictable if `request` started.

        The running requests in `without` are taken to be preempted first. A negative result means
        that the request would not fit.
        """
        running_cells = self._paths.cells
        leaving = None
        if without:
            leaving = Counter(node for r in without for node in self._allocations[r].leaf.path())
            freed = (node for node, count in leaving.items() if count == node.ref_count)
            running_cells -= sum(node.end - node.start for node in freed)
        match = self.claims.match_of(request)
        running_cells += max(request.tokens, match.page_end if match else 0)
        running_cells -= self.shared_with_running(request, leaving)
        window_cells = self._window_cells(without) + min(request.tokens, self._max_window_cells)
        return self.capacity - max(running_cells, window_cells)

    def protected_cells(self, takers: Collection[ReplicaRequest]) -> dict[str, int]:
        """Returns, by tenant, how many unused cached tokens `takers` should not evict.

        `takers` are the requests that need the space. Tokens are protected if they are within their
        tenant's quota of the KV cache, and its quota of host memory could not hold them.
        """
        return protected_idle_cells(self.store, self.capacity, takers)

    def _window_cells(self, without: Sequence[ReplicaRequest] = ()) -> int:
        if not self._max_window_cells:
            return 0
        return sum(
            min(allocation.leaf.end, self._max_window_cells)
            for request, allocation in self._allocations.items()
            if request not in without
        )

    # Waiting requests.

    def claim(self, request: ReplicaRequest) -> None:
        """Looks up a waiting request in the prefix cache, and delays the eviction of its hit."""
        self.claims.claim(request, self.eviction.cost)

    def awaits_prefix(self, request: ReplicaRequest) -> bool:
        """Returns whether a request should wait for another to prefill a prefix that they share."""
        match = self.claims.match_of(request)
        return match is not None and match.pending_node is not None

    def common_tokens(self, request: ReplicaRequest) -> int:
        """Returns how many tokens a waiting request has in common with any cached prompt."""
        match = self.claims.match_of(request)
        return match.common if match else 0

    def shared_with_running(
        self, request: ReplicaRequest, leaving: Counter[PrefixNode] | None = None
    ) -> int:
        """Returns how many tokens of a waiting request's prefix cache hit are in running requests.

        Those tokens need no new space. To ask what would hold after a preemption, pass `leaving`:
        for each prefix-tree node, how many of the requests that use it would be preempted.
        """
        match = self.claims.match_of(request)
        if match is None:
            return 0
        return sum(
            max(0, min(match.cells, node.end) - node.start)
            for node in match.node.path()
            if node.ref_count > (leaving[node] if leaving else 0)
        )

    # Starting a request.

    def allocate(
        self, request: ReplicaRequest, offload_idle: bool = False, spare_cells: int = 0
    ) -> list[CacheOp]:
        """Allocates the KV cache for a request that is starting, and pins its prefix cache hit.

        Any offloaded part of the hit is restored from host memory. With `offload_idle`, unused
        prefixes are moved to host memory too. Before all that, `spare_cells` tokens are freed for
        the running requests to grow into. Only the engine operations which free those tokens are
        returned. The others stay queued for `take_ops`.
        """
        assert request not in self.stale_claims
        store = self.store
        root = self.claims.root_of(request)
        match = self.claims.match_of(request) or PrefixMatch(root, 0, 0, 0)
        store.quotas.mark_active(request, self.eviction.now)
        parent = self._paths.pin(match)
        # The checkpoint is taken out of the tree until it is loaded, so that it cannot be evicted.
        checkpoint = parent.checkpoints.pop(match.cells, None)
        store.take_cells(spare_cells, request.account.tenant)
        spare_ops = store.take_ops() if spare_cells else []
        if offload_idle:
            store.offload_idle()
        parent = self._paths.restore(parent, match.cells)
        self.claims.unclaim(request)
        leaf = self._paths.add_leaf(request, parent, spare_cells)
        if checkpoint is not None:
            store.load_checkpoint(parent, checkpoint, leaf.seq_id)

        allocation = _Allocation(leaf)
        self._allocations[request] = allocation
        self.host_reservations.pop(request, None)
        request.offloaded_tokens = 0
        if request.token_ids is None:
            # A simulated request without token ids is believed about what it finds cached.
            leaf.resident = max(match.cells, request.spec.cached_tokens)
        else:
            if self.needs_checkpoints and store.host.limit != 0:
                allocation.checkpoint_positions = _checkpoint_positions(request, match)
            self.claims.note_new_prefill(parent, leaf)
        request.computed = leaf.resident
        return spare_ops

    # Running requests.

    def grow_for_next_token(self, requests: Iterable[ReplicaRequest]) -> None:
        """Extends running requests' KV cache to all their tokens, evicting prefixes if need be."""
        for request in requests:
            leaf = self._allocations[request].leaf
            cells = request.prompt_tokens + request.generated
            if cells > leaf.end:
                self._paths.grow(leaf, cells)

    def keep_free(self, cells: int) -> None:
        """Evicts unused prefixes until `cells` tokens of KV cache are free.

        It frees fewer rather than evict prefixes that a tenant's cache quota protects.
        """
        if self.store.free < cells:
            protected = sum(self.protected_cells(self._allocations).values())
            cells = max(0, min(cells, self.available - protected))
            self.store.take_cells(cells)
            self.store.return_cells(cells)

    def advance(self, request: ReplicaRequest, cells: int, new_tokens: Sequence[int]) -> None:
        """Records that a step has filled a running request's KV cache up to position `cells`.

        Call it before updating `request.computed`.
        """
        leaf = self._allocations[request].leaf
        if cells > leaf.end:
            self._paths.grow(leaf, cells)
        is_at_checkpoint = self.needs_checkpoints and cells == self.next_checkpoint(request)
        if leaf.claims:
            self.claims.note_prefill_progress(leaf, cells)
        leaf.resident = cells
        if leaf.tokens is not None:
            leaf.tokens.extend(new_tokens)
        if is_at_checkpoint:
            self.store.save_checkpoint(leaf, IN_USE_VALUE)

    def next_checkpoint(self, request: ReplicaRequest) -> int:
        """Returns the next position at which to save a recurrent or sliding-window model's state.

        A prefill chunk must end there, since a state can be saved only between steps. If none is to
        be saved, the position is beyond the cache's end.
        """
        if not self.needs_checkpoints:
            return self.capacity + 1
        allocation = self._allocations[request]
        positions = (*allocation.checkpoint_positions, *allocation.leaf.claims.values())
        return min((at for at in positions if at > request.computed), default=self.capacity + 1)

    def prefill_rank(self, request: ReplicaRequest) -> Rank:
        """Returns the priority of a running request's prefill, where the lowest rank goes first.

        The request inherits the rank of any more urgent request that is waiting to reuse the prefix
        being prefilled.
        """
        leaf = self._allocations[request].leaf
        waiting = (other.rank for other, wanted in leaf.claims.items() if wanted > leaf.resident)
        return min((request.rank, *waiting))

    # Preempting and ending a request.

    def offload_size(self, request: ReplicaRequest) -> int:
        """Returns the host memory that a request's unshared KV cache would take if offloaded."""
        sizes = self.store.sizes
        cells = request.computed
        if request in self._allocations:
            path = self._allocations[request].leaf.path()
            cells = sum(node.resident - node.start for node in path if node.ref_count == 1)
        if self.needs_checkpoints:
            return sizes.page_size(cells) + sizes.checkpoint_size(request.computed)
        return sizes.page_size(cells)

    def can_offload(self, request: ReplicaRequest) -> bool:
        """Returns whether a request's KV cache would fit in host memory if it were preempted."""
        if not request.computed:
            return False
        return self.store.host.limit is None or self.can_reserve_host_memory(
            request, self.offload_size(request)
        )

    def can_reserve_host_memory(self, request: ReplicaRequest, cells: int) -> bool:
        """Returns whether `cells` tokens of host memory can be reserved for a preempted request.

        The reservation may displace cached prefixes, but not other reservations, and not the
        prefixes that other tenants' cache quotas protect.
        """
        host = self.store.host
        if host.limit is None:
            return True
        left = host.limit - self.reserved_host_cells - cells
        if left < 0:
            return False
        if left >= host.cells or not self.store.quotas.has_several_tenants:
            return True
        tenant = request.account.tenant
        return left >= protected_host_cells(self.store, host.limit, tenant, self.host_reservations)

    def preempt(self, request: ReplicaRequest) -> None:
        """Unpins a preempted request's KV cache, and reserves host memory for it if possible.

        Nothing is copied yet: the tokens stay in the KV cache until another request needs the
        space. The caller must call `claim` for the request next.
        """
        if self.can_offload(request):
            self.host_reservations[request] = self.offload_size(request)
            self._unpin(request, RESERVED_VALUE)
        else:
            self._unpin(request, IN_USE_VALUE)

    def release(self, request: ReplicaRequest, turn_kind: int = 0) -> None:
        """Frees an ended or migrated request. Its tokens stay cached if others can reuse them."""
        self.host_reservations.pop(request, None)
        self.claims.unclaim(request)
        if request in self._allocations:
            self._unpin(request, IN_USE_VALUE if request.token_ids else None, turn_kind)
        if request.token_ids is None:
            self.store.drop_idle(self.claims.root_of(request))
        self.claims.forget_root_if_empty(request)

    def discard(self, request: ReplicaRequest, all_idle: bool) -> None:
        """Drops a running request's unshared KV cache, instead of keeping it for reuse.

        With `all_idle`, every cached prefix that no other running request uses is dropped too.
        """
        leaf = self._allocations[request].leaf
        self._unpin(request, None)
        if all_idle:
            for root in self.claims.roots.values():
                self.store.drop_idle(root)
        elif leaf.end > leaf.start:
            self.store.truncate(leaf, leaf.start)

    def evict_all(self) -> None:
        """Empties the KV cache before a model is unloaded, offloading what may be reused."""
        self.store.evict_all()

    # Adding prefixes that no request has computed here.

    def split(self, node: PrefixNode, at: int) -> PrefixNode:
        """Splits a prefix-tree node at a position, and returns the new node for its first part."""
        return self._paths.split(node, at)

    def restore_unused(self, last: PrefixNode) -> None:
        """Moves the path to `last` from host memory to the KV cache, where it must fit."""
        self._paths.restore_unused(last)

    def _unpin(
        self, request: ReplicaRequest, value: CacheValue | None, turn_kind: int | None = None
    ) -> None:
        """Turns a running request's KV cache into an unused prefix, which may then be evicted.

        For a recurrent or sliding-window model, the final state is also saved to host memory, with
        `value` as its eviction priority. None means that the prefix will not be reused, so no state
        is saved.
        """
        store = self.store
        leaf = self._allocations.pop(request).leaf
        store.quotas.mark_active(request, self.eviction.now)
        if self.needs_checkpoints:
            if value is not None and leaf.resident > leaf.start:
                store.save_checkpoint(leaf, value)
            store.add_op(ClearState(leaf.seq_id))
        conversation = request.spec.conversation
        self._paths.unpin(
            leaf, conversation, self.eviction.now, turn_kind, compact=value is not None
        )


def _checkpoint_positions(request: ReplicaRequest, match: PrefixMatch) -> list[int]:
    """Returns where to save a recurrent model's state, so that later prompts can reuse this one."""
    positions = [request.last_message_end, request.prompt_tokens - 1]
    if match.common - match.cells >= MIN_SHARED_TOKENS:
        positions.append(match.common)  # Here the prompt parts from another that is cached.
    return positions
