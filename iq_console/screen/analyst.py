"""Keeps the what-if simulation of a board's recent traffic up to date, from another process."""

from __future__ import annotations

import copy
import os
import time

from iq_console.screen.board import Board
from scheduler.sidecar import Sidecar
from workloads.whatif import WhatIf, Window, recent

_MIN_PAUSE_S = 2.0
_RESTART_S = 5.0
# The pause after a simulation, in multiples of its processor time. A small box has no spare core.
_REST = 25 if (os.cpu_count() or 1) <= 4 else 4


class Analyst:
    def __init__(self) -> None:
        self.result: WhatIf | None = None
        self.trouble = ""
        self._sidecar: Sidecar | None = None
        self._board: Board | None = None
        self._asked: tuple[object, ...] = ()
        self._pending: Board | None = None
        self._due = 0.0

    def update(self, board: Board) -> bool:
        """Returns whether there is something new to show."""
        if board is not self._board:
            self._board, self.result, self._asked, self._due = board, None, (), 0.0
        if self._pending is not None:
            return self._collect()
        ledger = board.ledger
        state = (
            sum(ledger.totals.values()),
            ledger.controls,
            int(board.now) if ledger.live else None,
        )
        if time.monotonic() < self._due or state == self._asked:
            return False
        self._asked = state
        self._sidecar = self._sidecar or Sidecar("workloads.whatif")
        records = recent(ledger.records(), board.now)
        if len(records) > 1 and ledger.header is not None and board.cost is not None:
            # They are sent from another thread, while this one goes on folding events into them.
            records = [record if record.end else copy.copy(record) for record in records]
            samples = (sample for sample in board.samples if sample.t >= records[0].arrival.t)
            steps = [row for sample in samples for row in sample.steps if row.seconds]
            settings, controls = ledger.header.settings, list(board.controls)
            self._sidecar.send(Window(records, settings, controls, board.cost, steps, board.now))
            self._pending = board
        return False

    def _collect(self) -> bool:
        assert self._sidecar is not None
        replies = self._sidecar.receive(1, timeout_s=0)
        if replies is None:
            self.trouble = f"The simulation ended ({self._sidecar.close(0)}); restarting it."
            self._sidecar, self._asked, self._due = None, (), time.monotonic() + _RESTART_S
            self.result = None
        elif not replies:
            return False
        elif self._pending is self._board:
            self.result, spent_s = replies[0]
            self.trouble, self._due = "", time.monotonic() + max(_MIN_PAUSE_S, _REST * spent_s)
        self._pending = None
        return True

    def close(self) -> None:
        if self._sidecar is not None:
            self._sidecar.close(0)
