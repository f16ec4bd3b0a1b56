"""Limits the number of open TCP connections, closing an idle one to accept a new one.

A connection is busy while it carries a request that fits its tenant's share of the connections.
Any other connection is idle. Only the event loop uses this module.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager

# At most this fraction of the connections may be busy. The rest is kept for idle ones, so that a
# new connection stays open until its request has arrived.
_MAX_BUSY_FRACTION = 0.75


class ConnectionTable:
    """Tracks the server's open TCP connections, so that an idle one can be closed for a new one."""

    def __init__(self, limit: int) -> None:
        self.open: set[Connection] = set()
        self.busy_left = int(limit * _MAX_BUSY_FRACTION)  # This many more may become busy.
        # The inner dicts serve as ordered sets, with the longest idle connection first.
        self.idle_by_owner: dict[str, dict[Connection, None]] = {}
        self._limit = limit

    def add(self, address: str, abort: Callable[[], None]) -> Connection:
        """Registers a new connection, with `abort` as the function that closes it at once.

        At the connection limit, the tenant or address that has the most idle connections first
        loses the one that has been idle longest.
        """
        if len(self.open) >= self._limit:
            most_idle = max(self.idle_by_owner.values(), key=len)
            oldest = next(iter(most_idle))
            oldest.remove()
            oldest.abort()
        return Connection(self, f"address {address}", abort)


class Connection:
    """One open TCP connection, with its owner and whether it is idle, for the connection limit.

    At the limit, the owner with the most idle connections loses one. The owner is the client's
    address at first, and then the tenant whose API key the connection last carried.
    """

    def __init__(self, table: ConnectionTable, owner: str, abort: Callable[[], None]) -> None:
        self.table = table
        self.abort = abort
        self._owner = owner
        # This is a count, because a pipelined request starts just before the previous one ends.
        self._active_requests = 0
        table.open.add(self)
        self._mark_idle()

    def assign_to_tenant(self, tenant: str) -> None:
        self._unmark_idle()
        self._owner = f"tenant {tenant}"
        self._mark_idle()

    @contextmanager
    def busy(self) -> Iterator[None]:
        """Protects the connection from being closed as idle, for the length of one request."""
        self._unmark_idle()
        self._active_requests += 1
        self.table.busy_left -= 1
        try:
            yield
        finally:
            self.table.busy_left += 1
            self._active_requests -= 1
            self._mark_idle()

    def remove(self) -> None:
        """Stops counting this connection against the connection limit. The socket is not closed."""
        self._unmark_idle()
        self.table.open.discard(self)

    def _mark_idle(self) -> None:
        if not self._active_requests and self in self.table.open:
            self.table.idle_by_owner.setdefault(self._owner, {})[self] = None

    def _unmark_idle(self) -> None:
        idle = self.table.idle_by_owner.get(self._owner, {})
        if self in idle:
            del idle[self]
            if not idle:
                del self.table.idle_by_owner[self._owner]
