"""Keeps the open connections within a limit, so that a new one always finds room.

A connection is busy while it carries a request that its key's share has admitted. Any other is
idle, and may be closed to make room. Only the event loop uses this module.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager

# The rest is left to idle connections, so that a new one stays open until its request has arrived.
_BUSY_FRACTION = 0.75


class ConnectionTable:
    def __init__(self, limit: int) -> None:
        self.open: set[Connection] = set()
        self.free = int(limit * _BUSY_FRACTION)  # How many more may become busy.
        self.idle: dict[str, dict[Connection, None]] = {}  # By owner, the oldest first.
        self._limit = limit

    def add(self, address: str, abort: Callable[[], None]) -> Connection:
        """At the limit, the owner with the most idle connections loses its oldest."""
        if len(self.open) >= self._limit:
            most = max(self.idle.values(), key=len)
            oldest = next(iter(most))
            oldest.forget()
            oldest.abort()
        return Connection(self, f"address {address}", abort)


class Connection:
    """Its owner is the client's address at first, and then the tenant whose key it last carried."""

    def __init__(self, table: ConnectionTable, owner: str, abort: Callable[[], None]) -> None:
        self.table = table
        self.abort = abort
        self._owner = owner
        self._requests = 0  # A pipelined request begins just before the previous one has ended.
        table.open.add(self)
        self._mark_idle()

    def assign(self, tenant: str) -> None:
        self._unmark_idle()
        self._owner = f"tenant {tenant}"
        self._mark_idle()

    @contextmanager
    def busy(self) -> Iterator[None]:
        self._unmark_idle()
        self._requests += 1
        self.table.free -= 1
        try:
            yield
        finally:
            self.table.free += 1
            self._requests -= 1
            self._mark_idle()

    def forget(self) -> None:
        self._unmark_idle()
        self.table.open.discard(self)

    def _mark_idle(self) -> None:
        if not self._requests and self in self.table.open:
            self.table.idle.setdefault(self._owner, {})[self] = None

    def _unmark_idle(self) -> None:
        if self in (idle := self.table.idle.get(self._owner, {})):
            del idle[self]
            if not idle:
                del self.table.idle[self._owner]
