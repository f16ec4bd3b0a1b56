"""Fair shares (after VTC): between keys, and between the people behind one key."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable
from typing import NamedTuple

from scheduler.core.request import Account, Request

_MAX_ACCOUNTS = 4096


class ShareUsage(NamedTuple):
    """What a replica must know of an account, to judge as the dispatcher would."""

    account: Account
    account_s: float
    key_s: float
    people: float


class FairShares:
    """Work is charged twice, over its weight: to the person's account, and to the key's.

    So a new name changes nothing between keys. A key weighs as much as its people with requests
    in flight, up to its `crowd`.
    """

    def __init__(self) -> None:
        self.slack_s = 0.0  # how far ahead of the least served an account may get
        self.in_flight: Counter[Account] = Counter()
        self._own: defaultdict[Account, float] = defaultdict(float)
        self._keys: defaultdict[Account, float] = defaultdict(float)
        self._people: Counter[Account] = Counter()
        self._heads: dict[Account, float] = {}

    def people_counted(self, account: Account) -> float:
        """How many times its weight the account's key counts now."""
        return self._heads.get(account.key_account, 1.0)

    def add_request(self, request: Request, waiting: Collection[Account]) -> None:
        self.catch_up(request.account, waiting)
        self._count(request, 1)

    def catch_up(self, account: Account, waiting: Collection[Account]) -> None:
        """Lift a returning account to those that wait, so that time away earns no credit."""
        key = account.key_account
        if not waiting:  # nobody is owed anything, so the accounts start level again
            self._own.clear()
            self._keys.clear()
        elif account not in waiting:
            if len(self._own) > _MAX_ACCOUNTS:
                self._own = defaultdict(float, {a: self._own[a] for a in self.in_flight})
            if fellows := [self._own[other] for other in waiting if other.key_account == key]:
                self._own[account] = max(self._own[account], min(fellows))
            else:
                self._keys[key] = max(
                    self._keys[key], min(self._keys[a.key_account] for a in waiting)
                )
                busy = (self._own[other] for other in self.in_flight if other.key_account == key)
                self._own[account] = max(self._own[account], min(busy, default=0.0))

    def remove_request(self, request: Request) -> None:
        self._count(request, -1)

    def _count(self, request: Request, change: int) -> None:
        account = request.account
        key = request.account.key_account
        before = self.in_flight[account]
        self.in_flight[account] += change
        self._people[key] += bool(before + change) - bool(before)
        self._heads[key] = min(self._people[key], request.max_people)
        if not self.in_flight[account]:
            del self.in_flight[account]
        if not self._people[key]:
            del self._people[key], self._heads[key]

    def charge(self, request: Request, work_s: float) -> None:
        account = request.account
        self._own[account] += work_s / request.weight
        self._keys[account.key_account] += work_s / (request.weight * self.people_counted(account))
        if request.key_share:  # or asking for a lower class would add a share to the key's own
            key, weight = request.key_share
            self._keys[key] += work_s / (
                weight * max(self.people_counted(key), self.people_counted(account))
            )

    def lead_s(self, account: Account, over: Account) -> float:
        """In the leader's own work, so that a crowd may get no further ahead than one person."""
        if account.key_account == over.key_account:
            return self._own[account] - self._own[over]
        lead_s = self._keys[account.key_account] - self._keys[over.key_account]
        return lead_s * self.people_counted(account if lead_s > 0 else over)

    def over_share(self, waiting: Collection[Account]) -> set[Account]:
        """Those of them that must yield. One at least need not."""
        if len(waiting) < 2:
            return set()
        least: dict[Account, float] = {}
        for account in waiting:
            least[account.key_account] = min(
                self._own[account], least.get(account.key_account, float("inf"))
            )
        neediest_s = min(self._keys[key] for key in least)
        return {
            account
            for account in waiting
            if (self._keys[account.key_account] - neediest_s) * self.people_counted(account)
            > self.slack_s
            or self._own[account] > least[account.key_account] + self.slack_s
        }

    def least_served(self, waiting: Iterable[Account]) -> Account:
        return min(
            waiting, key=lambda account: (self._keys[account.key_account], self._own[account])
        )

    def usage_of(self, accounts: Iterable[Account]) -> list[ShareUsage]:
        return [
            ShareUsage(a, self._own[a], self._keys[a.key_account], self.people_counted(a))
            for a in accounts
        ]

    @classmethod
    def from_usage(cls, standings: Iterable[ShareUsage], slack_s: float) -> FairShares:
        shares = cls()
        shares.slack_s = slack_s
        for account, own_s, key_s, heads in standings:
            shares._own[account] = own_s
            shares._keys[account.key_account] = key_s
            shares._heads[account.key_account] = heads
        return shares
