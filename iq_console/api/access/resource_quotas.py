"""Counts what a tenant's requests hold at once: connections, and bytes of memory.

Only the event loop uses this module.
"""

from __future__ import annotations

import math
from collections import Counter

MAX_REQUEST_BYTES = 256 << 20
MAX_RESPONSE_BYTES = 512 << 20
PERSON_DIVISOR = 4  # One person behind a trusted key gets a quarter of the key's limit.


class Quota:
    def __init__(self, limit: float = math.inf) -> None:
        self.limit = limit
        self.total = 0
        self.by_caller: Counter[str] = Counter()


class QuotaClaim:
    """One request's part of a quota. It is given back by resizing it to nothing."""

    def __init__(self, quota: Quota, caller: str) -> None:
        self.quota = quota
        self._caller = caller
        self.size = 0

    def fits(self, size: int) -> bool:
        """Whether it may have this size, beside what the other requests hold."""
        quota = self.quota
        more = size - self.size
        is_person = "/" in self._caller
        if is_person and quota.by_caller[self._caller] + more > quota.limit / PERSON_DIVISOR:
            return False
        return quota.total + more <= quota.limit

    def resize(self, size: int) -> None:
        quota = self.quota
        more = size - self.size
        self.size = size
        quota.total += more
        quota.by_caller[self._caller] += more
        if not quota.by_caller[self._caller]:
            del quota.by_caller[self._caller]


class TenantQuotas:
    """All of one tenant's."""

    def __init__(self) -> None:
        self.connections = Quota()  # Its limit follows the number that are free.
        self.request_bytes = Quota(MAX_REQUEST_BYTES)
        self.response_bytes = Quota(MAX_RESPONSE_BYTES)
