"""Keeps waiting and preempted requests in service order: by rank, as far as fair shares allow."""

from __future__ import annotations

import heapq
from collections.abc import Iterable, Iterator
from itertools import filterfalse
from operator import attrgetter
from typing import Generic, TypeVar

from sortedcontainers import SortedKeyList

from scheduler.core.queueing.fair_shares import FairShares, ShareUsage
from scheduler.core.request import Account, PriorityBand, Request, State, matches_tenant

RequestT = TypeVar("RequestT", bound=Request)

_RANK = attrgetter("rank")
_ARRIVAL = attrgetter("arrival_s", "id")
# Judging the fair shares takes time for each tenant. So for each this many tenants, `in_order`
# yields one more request before it judges them again.
_ACCOUNTS_PER_EXTRA_REQUEST = 16


class AccountQueue:
    """The queued requests of one tenant in one priority class, sorted by rank and by arrival."""

    def __init__(self) -> None:
        self.by_rank = SortedKeyList(key=_RANK)
        self.unpromoted = SortedKeyList(key=_ARRIVAL)  # The oldest is first.
        self.work_s = 0.0  # The expected work of all its requests.

    def add(self, request: Request, size_s: float) -> None:
        self.by_rank.add(request)
        if not request.promoted:
            self.unpromoted.add(request)
        self.work_s += size_s

    def remove(self, request: Request, size_s: float) -> None:
        self.by_rank.remove(request)
        if not request.promoted:
            self.unpromoted.remove(request)
        self.work_s -= size_s

    def unpromoted_since(self, arrival_s: float) -> Iterator[Request]:
        """Yields the requests that arrived at or after `arrival_s`, oldest first.

        It skips those that the policy has already promoted ahead of the rest of the queue.
        """
        found: Iterator[Request] = self.unpromoted.irange_key(min_key=(arrival_s, -1))
        return found


class WaitingQueue(Generic[RequestT]):
    """The requests that wait to start or to resume, in one sorted queue for each tenant.

    The next request is the best ranked one among the tenants that are within their fair share. A
    request's rank and promotion must not change while it is queued: remove it, and add it again.

    A request that may not start yet, as when its tenant is on hold, is kept apart in `held`. It
    counts in neither the queue's length, its work nor its order.
    """

    def __init__(self, shares: FairShares | None = None) -> None:
        self.shares = shares or FairShares()
        self.by_account: dict[Account, AccountQueue] = {}
        self.work_s = 0.0  # The expected work of all the requests.
        self.held: dict[int, RequestT] = {}
        self.held_tenants: frozenset[str] = frozenset()
        self.is_split_by_model = False
        self._by_model: dict[str, WaitingQueue[RequestT]] = {}
        self._sizes_s: dict[int, float] = {}

    def __len__(self) -> int:
        return len(self._sizes_s)

    def add(self, request: RequestT, size_s: float, standby: bool = False) -> None:
        """Queues a ranked request that is expected to take `size_s` seconds of work.

        It is kept apart if it is on `standby` (not yet allowed to start) or its tenant is on hold.
        """
        if standby or self.is_held(request):
            self.held[request.id] = request
            return
        account_queue = self.by_account.get(request.account)
        if account_queue is None:
            account_queue = self.by_account[request.account] = AccountQueue()
        account_queue.add(request, size_s)
        self._sizes_s[request.id] = size_s
        self.work_s += size_s
        if self.is_split_by_model:
            self.for_model(request.model).add(request, size_s)

    def remove(self, request: RequestT) -> None:
        """Takes a request out of the queue, whether or not it was allowed to start."""
        if self.held.pop(request.id, None):
            return
        size_s = self._sizes_s.pop(request.id)
        account_queue = self.by_account[request.account]
        account_queue.remove(request, size_s)
        if not account_queue.by_rank:
            del self.by_account[request.account]
        self.work_s -= size_s
        if self.is_split_by_model:
            self._by_model[request.model].remove(request)

    def clear(self) -> list[RequestT]:
        """Removes and returns every request, including those that are not allowed to start yet.

        The tenants' fair-share usage counters are kept.
        """
        requests = [*self.unordered(), *self.held.values()]
        self.held.clear()
        self.by_account.clear()
        self._by_model.clear()
        self._sizes_s.clear()
        self.work_s = 0.0
        return requests

    def head(self) -> RequestT | None:
        """Returns the request that should start next, or None if the queue is empty."""
        if not self.by_account:
            return None
        if len(self.by_account) == 1:
            (only_queue,) = self.by_account.values()
            first: RequestT = only_queue.by_rank[0]
            return first
        over_share = self.over_share()
        heads: list[RequestT] = [queue.by_rank[0] for queue in self.by_account.values()]
        return min(_ready(heads, over_share), key=_RANK, default=None)

    def unordered(self) -> Iterator[RequestT]:
        """Yields the requests tenant by tenant, which is quicker than `in_order`."""
        for queue in self.by_account.values():
            yield from queue.by_rank

    def in_order(self) -> Iterator[RequestT]:
        """Yields the requests in the order in which they would start if no other arrived.

        It simulates fair sharing among tenants: each yielded request's expected work counts against
        its tenant, in a copy of the usage counters. The queue itself is not changed.
        """
        if len(self.by_account) <= 1:
            yield from self.unordered()
            return
        shares = FairShares.from_usage(self.shares.usage_of(self.by_account), self.shares.slack_s)
        rests = {account: iter(queue.by_rank) for account, queue in self.by_account.items()}
        heads: dict[Account, RequestT] = {account: next(rest) for account, rest in rests.items()}
        while heads:
            ready = _ready(heads.values(), shares.over_share(heads))
            count = 1 + len(heads) // _ACCOUNTS_PER_EXTRA_REQUEST
            for request in heapq.nsmallest(count, ready, _RANK):
                yield request
                shares.charge(request, self._sizes_s[request.id])
                following = next(rests[request.account], None)
                if following is None:
                    del heads[request.account]
                else:
                    heads[request.account] = following

    def newcomers_first(self, running: Iterable[Request]) -> Iterator[RequestT]:
        """Yields the requests in the order for an upstream, which cannot preempt for a fair share.

        That is `in_order`, after the first request of each tenant that has none of `running`. Such
        a tenant must be within its share, and weigh as much as the one that would be next.
        """
        head = self.head()
        newcomers: list[RequestT] = []
        if head is not None and len(self.by_account) > 1 and not head.at_front:
            others = self.over_share() | {request.account for request in running}
            firsts = (own.by_rank[0] for each, own in self.by_account.items() if each not in others)
            newcomers = sorted((each for each in firsts if each.weight >= head.weight), key=_RANK)
        yield from newcomers
        yield from filterfalse(set(newcomers).__contains__, self.in_order())

    def over_share(self) -> set[Account]:
        """Returns the queued tenants that are over their fair share, and so must go last."""
        return self.shares.over_share(self.by_account)

    def size_s(self, request: Request) -> float:
        """Returns the seconds of work that a request was expected to take when it was queued."""
        return self._sizes_s[request.id]

    def is_held(self, request: Request) -> bool:
        """Returns whether a request may not start because the operator put its tenant on hold."""
        if not self.held_tenants or request.state is not State.WAITING or request.at_front:
            return False
        return matches_tenant(request.account.tenant, self.held_tenants)

    def set_held_tenants(self, tenants: frozenset[str]) -> None:
        """Sets the tenants whose requests the operator has forbidden to start.

        Requests already in the queue are unaffected until the caller removes and adds them again.
        """
        self.held_tenants = tenants

    def replace_shares(self, usage: Iterable[ShareUsage], slack_s: float) -> None:
        """Overwrites the tenants' fair-share usage counters in a replica's queue.

        `usage` comes from the dispatcher, which sees the work of all the replicas.
        """
        self.shares = FairShares.from_usage(usage, slack_s)

    def split_by_model(self) -> None:
        """Makes an empty queue keep a sub-queue for each model, which `for_model` then returns."""
        self.is_split_by_model = True

    def for_model(self, model: str) -> WaitingQueue[RequestT]:
        """Returns the part of the queue that waits for one model. The caller must only read it."""
        if not self.is_split_by_model:
            return self
        if model not in self._by_model:
            self._by_model[model] = WaitingQueue(self.shares)
        return self._by_model[model]


def _ready(heads: Iterable[RequestT], over_share: set[Account]) -> list[RequestT]:
    """Returns the requests that fair shares let go next."""
    front = PriorityBand.FRONT
    return [head for head in heads if head.account not in over_share or head.rank[0] is front]
