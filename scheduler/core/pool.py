"""Counts the KV cells of running, paused and idle requests, and finds prefixes to reuse."""

from __future__ import annotations

from array import array
from collections.abc import Iterable

import numpy as np

from scheduler.core.plan import Drop, Op, Restore, Save, Share
from scheduler.core.request import Request
from scheduler.core.settings import Settings

_MIN_PREFIX = 8


def _common(a: array[int], b: array[int], limit: int) -> int:
    if limit < _MIN_PREFIX or a[:_MIN_PREFIX] != b[:_MIN_PREFIX]:
        return 0
    differs = np.frombuffer(a, np.intc, limit) != np.frombuffer(b, np.intc, limit)
    first = int(differs.argmax())
    return first if differs[first] else limit


class KvPool:
    """A cell that two requests share is counted twice, so the count never runs under the truth."""

    def __init__(self, settings: Settings) -> None:
        self.capacity = self.free = settings.kv_tokens
        self.idle_cells = self.host_cells = 0
        self.shortest_prefixes: dict[int, int] = {}  # as the backend last reported them
        self._settings = settings
        self._held: dict[int, int] = {}
        self._idle: dict[int, Request] = {}  # least recently used first
        self._host: dict[int, int] = {}
        self._ops: list[Op] = []

    @property
    def available(self) -> int:
        return self.free + self.idle_cells

    @property
    def idle_prefixes(self) -> int:
        return len(self._idle)

    def held_by(self, request: Request) -> int:
        return self._held[request.id]

    def take_ops(self) -> list[Op]:
        ops, self._ops = self._ops, []
        return ops

    def hold(self, request: Request, cells: int) -> None:
        """Set a running request's cells. Idle prefixes give way."""
        more = cells - self._held.get(request.id, 0)
        while more > self.free and self._idle:
            self._evict(next(iter(self._idle)))
        if more > self.free:
            raise AssertionError(f"request {request.id} needs {more} cells; {self.free} are free")
        self._held[request.id] = cells
        self.free -= more

    def best_prefix(self, request: Request, running: Iterable[Request]) -> tuple[int, int]:
        """The id and length of the longest prefix that this request may reuse."""
        best = (0, 0)
        if request.token_ids is not None:
            for other in (*self._idle.values(), *running):
                if other.token_ids is not None and other.cache_scope == request.cache_scope:
                    # The last token is always computed, for its logits.
                    limit = min(other.computed, request.tokens - 1)
                    if limit > best[1]:
                        cells = _common(request.token_ids, other.token_ids, limit)
                        if cells > best[1] and cells >= self.shortest_prefixes.get(other.id, 0):
                            best = (other.id, cells)
        return best

    def admit(self, request: Request, running: Iterable[Request]) -> None:
        """Reserve a request's cells, and fill what host memory or a prefix can fill."""
        if request.id in self._host:
            self.hold(request, request.tokens)
            cells = self._host.pop(request.id)
            self.host_cells -= cells
            self._ops.append(Restore(request.id, cells))
            return
        if request.token_ids is not None:
            source, request.reusable = self.best_prefix(request, running)
            if request.reusable:
                # Sharing takes no new cell, so it can come before its source is evicted.
                self._ops.append(Share(request.id, source, request.reusable))
                if source in self._idle:
                    self._idle[source] = self._idle.pop(source)
        request.computed = request.reusable
        self.hold(request, request.tokens)

    def saved_cells(self, request: Request) -> int:
        """The cells' worth of host memory that a pause of it takes."""
        size = self._settings.pause
        return size.cells_worth(request.computed) if size else request.computed

    def can_save(self, request: Request) -> bool:
        budget = self._settings.host_tokens
        return request.computed > 0 and (
            budget is None or self.host_cells + self.saved_cells(request) <= budget
        )

    def save(self, request: Request) -> None:
        self.free += self._held.pop(request.id)
        cells = self._host[request.id] = self.saved_cells(request)
        self.host_cells += cells
        self._ops.append(Save(request.id, cells))

    def drop(self, request: Request) -> None:
        if request.id in self._held or request.id in self._host:
            self.free += self._held.pop(request.id, 0)
            self.host_cells -= self._host.pop(request.id, 0)
            self._ops.append(Drop(request.id))
        request.computed = 0

    def retire(self, request: Request) -> None:
        """Keep a finished request's cells as an idle prefix, if prefixes are reused."""
        ids = request.token_ids
        if ids is None or not self._settings.cached_prefixes:
            self.drop(request)
            return
        for old in list(self._idle.values()):
            if old.token_ids is not None and old.cache_scope == request.cache_scope:
                shared = _common(ids, old.token_ids, min(old.computed, request.computed))
                if shared == old.computed:
                    self._evict(old.id)
        if len(self._idle) >= self._settings.cached_prefixes:
            self._evict(self._least_useful())
        self.free += self._held.pop(request.id) - request.computed
        self.idle_cells += request.computed
        self._idle[request.id] = request

    def _least_useful(self) -> int:
        """The smallest of the older half, so that a flurry of small requests spares a long chat."""
        older = list(self._idle.values())[: len(self._idle) // 2 + 1]
        return min(older, key=lambda request: request.computed).id

    def _evict(self, id: int) -> None:
        cells = self._idle.pop(id).computed
        self.free += cells
        self.idle_cells -= cells
        self._ops.append(Drop(id))

    def check(self) -> None:
        held = sum(self._held.values())
        idle = sum(request.computed for request in self._idle.values())
        if self.free < 0 or idle != self.idle_cells or self.free + held + idle != self.capacity:
            raise AssertionError(
                f"{self.free} free + {held} held + {idle} idle cells (counted {self.idle_cells}) "
                f"is not {self.capacity}"
            )
