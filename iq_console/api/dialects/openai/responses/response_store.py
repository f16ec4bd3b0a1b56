"""Keeps responses for `previous_response_id`: in memory, and each for its own tenant alone."""

from __future__ import annotations

import threading
import time
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

MAX_BYTES = 256 << 20
RETENTION_S = 24 * 3600
_OVERHEAD = 128  # of an item, beside its JSON


class StoredResponse(NamedTuple):
    response: bytes
    inputs: Sequence[bytes]  # the whole conversation before it, as items of JSON
    outputs: Sequence[bytes]

    @property
    def size(self) -> int:
        """Counted whole, though a chain shares its items: so none depends on another."""
        return sum(len(item) + _OVERHEAD for item in (self.response, *self.inputs, *self.outputs))


class ResponseStore:
    """When it is full, whoever holds most loses their oldest. Any thread may call it."""

    def __init__(self, max_bytes: int = MAX_BYTES) -> None:
        self._max_bytes = max_bytes
        self._shelves: dict[
            str, dict[str, tuple[StoredResponse, int]]
        ] = {}  # by tenant, oldest first
        self._expiries: dict[tuple[str, str], float] = {}  # soonest first
        self._keys = Counter[str]()
        self._people: dict[str, Counter[str]] = {}  # of each key
        self._lock = threading.Lock()

    def put(self, tenant: str, id: str, stored: StoredResponse) -> None:
        size = stored.size
        with self._lock:
            self._expire()
            self._shelves.setdefault(tenant, {})[id] = stored, size
            self._expiries[tenant, id] = time.monotonic() + RETENTION_S
            self._count(tenant, size)
            while self._keys.total() > self._max_bytes:
                [(key, _)] = self._keys.most_common(1)
                [(heaviest, _)] = self._people[key].most_common(1)
                self._remove(heaviest, next(iter(self._shelves[heaviest])))

    def get(self, tenant: str, id: str) -> StoredResponse | None:
        with self._lock:
            self._expire()
            found = self._shelves.get(tenant, {}).get(id)
            return found[0] if found else None

    def delete(self, tenant: str, id: str) -> bool:
        with self._lock:
            if found := (tenant, id) in self._expiries:
                self._remove(tenant, id)
            return found

    def _expire(self) -> None:
        while self._expiries and next(iter(self._expiries.values())) < time.monotonic():
            self._remove(*next(iter(self._expiries)))

    def _remove(self, tenant: str, id: str) -> None:
        del self._expiries[tenant, id]
        self._count(tenant, -self._shelves[tenant].pop(id)[1])
        if not self._shelves[tenant]:
            del self._shelves[tenant], self._people[tenant.partition("/")[0]][tenant]

    def _count(self, tenant: str, size: int) -> None:
        key = tenant.partition("/")[0]
        self._keys[key] += size
        self._people.setdefault(key, Counter())[tenant] += size
