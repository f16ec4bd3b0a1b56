"""The waiting requests in service order: by rank, as far as the shares allow."""

from __future__ import annotations

import heapq
from collections.abc import Collection, Iterator
from operator import attrgetter

from sortedcontainers import SortedKeyList

from scheduler.core.queueing.fair_shares import FairShares
from scheduler.core.request import Account, Request, State, Tier, matches_tenant

_RANK = attrgetter("rank")
_ARRIVAL = attrgetter("arrival_s", "id")
_LANES_FOR_A_PLACE = 16


class AccountQueue:
    """The waiting requests of one account."""

    def __init__(self) -> None:
        self.by_rank = SortedKeyList(key=_RANK)
        self.unpromoted = SortedKeyList(key=_ARRIVAL)
        self.work_s = 0.0

    def unpromoted_since(self, arrival_s: float) -> Iterator[Request]:
        """Those not promoted that arrived from then on, oldest first."""
        found: Iterator[Request] = self.unpromoted.irange_key(min_key=(arrival_s, -1))
        return found


class WaitingQueue:
    """A request's rank and promotion must not change while it is in here.

    A held tenant's requests that have not begun are `parked`, and count in nothing else. So
    are those on standby at a replica.
    """

    def __init__(self, shares: FairShares | None = None) -> None:
        self.by_account: dict[Account, AccountQueue] = {}
        self.shares = shares or FairShares()
        self.split = False  # by model; to be changed only while it is empty
        self._parts: dict[str, WaitingQueue] = {}
        self.work_s = 0.0
        self.held_tenants: Collection[str] = ()  # to be changed only while it is empty
        self.held: dict[int, Request] = {}
        self._sizes: dict[int, float] = {}

    def __len__(self) -> int:
        return len(self._sizes)

    def for_model(self, model: str) -> WaitingQueue:
        """Those that wait for one model, in the same order."""
        if self.split and model not in self._parts:
            self._parts[model] = WaitingQueue(self.shares)
        return self._parts[model] if self.split else self

    def size_s(self, request: Request) -> float:
        return self._sizes[request.id]

    def is_held(self, request: Request) -> bool:
        if request.state is not State.WAITING:
            return False
        if request.standby or not self.held_tenants or request.at_front:
            return request.standby
        return matches_tenant(request.account.tenant, self.held_tenants)

    def add(self, request: Request, size_s: float) -> None:
        if self.is_held(request):
            self.held[request.id] = request
            return
        lane = self.by_account.get(request.account)
        if lane is None:
            lane = self.by_account[request.account] = AccountQueue()
        lane.by_rank.add(request)
        if not request.promoted:
            lane.unpromoted.add(request)
        self._sizes[request.id] = size_s
        lane.work_s += size_s
        self.work_s += size_s
        if self.split:
            self.for_model(request.model).add(request, size_s)

    def remove(self, request: Request) -> None:
        if self.held.pop(request.id, None):
            return
        lane = self.by_account[request.account]
        size_s = self._sizes.pop(request.id)
        lane.by_rank.remove(request)
        if not request.promoted:
            lane.unpromoted.remove(request)
        if not lane.by_rank:
            del self.by_account[request.account]
        lane.work_s -= size_s
        self.work_s -= size_s
        if self.split:
            self._parts[request.model].remove(request)

    def clear(self) -> list[Request]:
        """Take out every request, leaving the shares as they are."""
        requests = [request for lane in self.by_account.values() for request in lane.by_rank]
        requests += self.held.values()
        self.held.clear()
        self.by_account.clear()
        self._parts.clear()
        self._sizes.clear()
        self.work_s = 0.0
        return requests

    def over_share(self) -> set[Account]:
        return self.shares.over_share(self.by_account)

    def head(self) -> Request | None:
        yielding = self.over_share()
        heads = (lane.by_rank[0] for lane in self.by_account.values())
        return min((r for r in heads if _may_go(r, yielding)), key=_RANK, default=None)

    def in_order(self) -> Iterator[Request]:
        """The order of service if nothing else arrived, charging a copy of the shares as it goes.

        Judging the shares costs by the number of lanes, so with many it is done less often.
        """
        if len(self.by_account) == 1:
            yield from next(iter(self.by_account.values())).by_rank
            return
        shares = FairShares.from_usage(self.shares.usage_of(self.by_account), self.shares.slack_s)
        rests = {account: iter(lane.by_rank) for account, lane in self.by_account.items()}
        heads: dict[Account, Request] = {account: next(rest) for account, rest in rests.items()}
        while heads:
            yielding = shares.over_share(heads)
            ready = (request for request in heads.values() if _may_go(request, yielding))
            for request in heapq.nsmallest(1 + len(heads) // _LANES_FOR_A_PLACE, ready, _RANK):
                yield request
                shares.charge(request, self._sizes[request.id])
                if (following := next(rests[request.account], None)) is None:
                    del heads[request.account]
                else:
                    heads[request.account] = following


def _may_go(request: Request, yielding: set[Account]) -> bool:
    return request.account not in yielding or request.rank[0] is Tier.FRONT
