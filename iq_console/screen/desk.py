"""What the operator is looking at: the source, the view, the selection and the filter."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Literal

from iq_console.screen.board import Board
from iq_console.screen.sources import Live, Player
from scheduler.core.events import Record
from scheduler.policies import LIVE
from scheduler.telemetry.diagnosis import Diagnosis, diagnose, slowdown
from workloads.analysis.theory import QueueLab
from workloads.analysis.whatif import WhatIf

VIEWS = ("live", "timeline", "compare", "predictor", "capacity", "cache", "log")
RECENT_S = 60.0
Role = Literal["owner", "attached", "replay"]


@dataclass
class Desk:
    role: Role  # how the console was started
    live: Live | None = None
    player: Player | None = None  # shown in place of the live run while there is one
    view: str = "live"
    selected: int | None = None
    filter: str = ""
    what_if: WhatIf | None = None
    what_if_trouble: str = ""
    rival: str | None = None  # the policy whose what-if is picked out
    timeline_span_s: float | None = None  # None: fit what there is
    timeline_end_s: float | None = None  # None: follow the present
    side_by_side: bool = False
    log_back: int = 0
    lab: QueueLab = field(default_factory=QueueLab)
    lab_playing: bool = False
    lab_knob: int = 0
    notice: tuple[str, float] = ("", 0.0)  # and until when, on the monotonic clock
    _diagnosed: tuple[object, Diagnosis] | None = None

    @property
    def board(self) -> Board:
        source = self.player or self.live
        return source.board if source else Board()

    @property
    def rival_policy(self) -> str:
        in_force = self.board.ledger.controls.policy
        return self.rival if self.rival in LIVE else "fifo" if in_force == "boost" else "boost"

    def matching(self, records: list[Record]) -> list[Record]:
        if not self.filter:
            return records
        wanted = self.filter.casefold()

        def words(record: Record) -> str:
            arrival = record.arrival
            state = record.end.outcome if record.end else record.phases[-1][1]
            about = f"#{arrival.id} {arrival.tenant} {arrival.service_class} {arrival.origin}"
            return f"{about} {state} {arrival.text}".casefold()

        return [record for record in records if wanted in words(record)]

    def diagnosis(self) -> Diagnosis:
        """Of the last minute, worked out once for each sample."""
        board = self.board
        key = (id(board), board.sample.seq)
        if self._diagnosed is None or self._diagnosed[0] != key:
            records, samples = board.since(RECENT_S)
            found = Diagnosis("idle", "nothing is in flight")
            if board.ledger.header and (board.ledger.live or board.sample.steps):
                settings = board.ledger.header.settings
                found = slowdown(samples) or diagnose(records, samples, settings, board.now)
            if board.ledger.controls.held:
                found = Diagnosis("held", "nothing starts until admission is released with h")
            self._diagnosed = (key, found)
        return self._diagnosed[1]
