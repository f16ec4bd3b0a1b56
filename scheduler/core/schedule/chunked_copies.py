"""Spreads the copies that a start needs over several steps, so that the other streams go on.

The store's books change at once, and only the engine is behind. It has the cells for the streams
to grow meanwhile, because those were freed before the start and are not used by it.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable

from scheduler.core.step_plan import CacheOp, CopyOp


class ChunkedCopy:
    def __init__(self, id: int, urgent: list[CacheOp], spare_cells: int) -> None:
        """The `urgent` operations come before the start's, and free the `spare_cells`."""
        self.id = id  # of the request that is starting
        self._urgent = urgent
        self._later = deque[CacheOp]()
        self._spare_cells = spare_cells

    @property
    def is_done(self) -> bool:
        return not self._later

    def take(self, new: Iterable[CacheOp], streams: int, copied_cells: float) -> list[CacheOp]:
        """For one step: so many cells of copies, or all of them once the streams have no room."""
        self._later += new
        self._spare_cells -= streams
        if not streams or self._spare_cells < 0:
            return self.take_all(())
        ops = self._urgent
        self._urgent = []
        left = copied_cells - sum(op.size for op in ops if isinstance(op, CopyOp))
        copied = bool(ops)
        while self._later:
            if isinstance(op := self._later[0], CopyOp):
                if copied and op.size > left:
                    break
                left = left - op.size
                copied = True
            ops.append(self._later.popleft())
        return ops

    def take_all(self, new: Iterable[CacheOp]) -> list[CacheOp]:
        ops = [*self._urgent, *self._later, *new]
        self._urgent = []
        self._later = deque()
        return ops
