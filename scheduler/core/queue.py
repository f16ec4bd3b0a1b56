"""The waiting requests in service order, with fair shares between tenants (after VTC)."""

from __future__ import annotations

import heapq
from collections.abc import Collection, Iterator
from operator import attrgetter

from sortedcontainers import SortedKeyList

from scheduler.core.request import Account, Request, Tier

_RANK = attrgetter("rank")
_ARRIVAL = attrgetter("arrival_s", "id")
_MAX_ACCOUNTS = 4096


class Lane:
    """The waiting requests of one tenant and class."""

    def __init__(self) -> None:
        self.by_rank = SortedKeyList(key=_RANK)
        self.unpromoted = SortedKeyList(key=_ARRIVAL)

    def since(self, arrival_s: float) -> Iterator[Request]:
        """Those not promoted that arrived from then on, oldest first."""
        found: Iterator[Request] = self.unpromoted.irange_key(min_key=(arrival_s, -1))
        return found


class Queue:
    """A request's rank and promotion must not change while it is in here."""

    def __init__(self) -> None:
        self.lanes: dict[Account, Lane] = {}
        self.slack_s = 0.0  # how far ahead of the least served an account may get
        self.work_s = 0.0
        self._sizes: dict[int, float] = {}
        self._served: dict[Account, float] = {}

    def __len__(self) -> int:
        return len(self._sizes)

    def size_s(self, request: Request) -> float:
        return self._sizes[request.id]

    def add(self, request: Request, size_s: float) -> None:
        lane = self.lanes.get(request.account)
        if lane is None:
            lane = self.lanes[request.account] = Lane()
        lane.by_rank.add(request)
        if not request.promoted:
            lane.unpromoted.add(request)
        self._sizes[request.id] = size_s
        self.work_s += size_s

    def remove(self, request: Request) -> None:
        lane = self.lanes[request.account]
        lane.by_rank.remove(request)
        if not request.promoted:
            lane.unpromoted.remove(request)
        if not lane.by_rank:
            del self.lanes[request.account]
        self.work_s -= self._sizes.pop(request.id)

    def clear(self) -> list[Request]:
        """Take out every request, leaving the accounts as they are."""
        requests = [request for lane in self.lanes.values() for request in lane.by_rank]
        self.lanes.clear()
        self._sizes.clear()
        self.work_s = 0.0
        return requests

    def join(self, account: Account, running: Collection[Request]) -> None:
        """Lift a returning account to the others, so that time away earns no credit."""
        if account in self.lanes:
            return
        if not self.lanes or len(self._served) > _MAX_ACCOUNTS:
            active = {*self.lanes, *(request.account for request in running)}
            # With nobody waiting nobody is owed anything, so the accounts start level again.
            self._served = {key: self._served[key] if self.lanes else 0.0 for key in active}
        self._served[account] = max(self._served.get(account, 0.0), self._least())

    def charge(self, request: Request, work_s: float) -> None:
        self._served[request.account] += work_s / request.weight

    def lead_s(self, account: Account, over: Account) -> float:
        return self._served[account] - self._served[over]

    def _least(self) -> float:
        return min((self._served[account] for account in self.lanes), default=0.0)

    def far_ahead(self) -> set[Account]:
        """The waiting accounts that must yield."""
        if len(self.lanes) < 2:
            return set()
        limit = self._least() + self.slack_s
        return {account for account in self.lanes if self._served[account] > limit}

    def head(self) -> Request | None:
        yielding = self.far_ahead()
        heads = (lane.by_rank[0] for lane in self.lanes.values())
        return min(
            (r for r in heads if r.account not in yielding or r.rank[0] is Tier.FRONT),
            key=_RANK,
            default=None,
        )

    def in_order(self) -> Iterator[Request]:
        """The order of service if nothing else arrived, charging accounts as it goes."""
        if len(self.lanes) == 1:
            yield from next(iter(self.lanes.values())).by_rank
            return
        served = {account: self._served[account] for account in self.lanes}
        rests = {account: iter(lane.by_rank) for account, lane in self.lanes.items()}
        ready = [(head.rank, head) for head in map(next, rests.values())]
        heapq.heapify(ready)
        yielding: list[Request] = []
        while served:
            limit = min(served.values()) + self.slack_s
            for request in [r for r in yielding if served[r.account] <= limit]:
                yielding.remove(request)
                heapq.heappush(ready, (request.rank, request))
            while (request := heapq.heappop(ready)[1]).rank[0] is not Tier.FRONT:
                if served[request.account] <= limit:
                    break
                yielding.append(request)
            yield request
            served[request.account] += self._sizes[request.id] / request.weight
            if (following := next(rests[request.account], None)) is None:
                del served[request.account]
            else:
                heapq.heappush(ready, (following.rank, following))
