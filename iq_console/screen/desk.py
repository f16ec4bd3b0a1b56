"""What the operator is looking at: the source, the view, the selection and the filter."""

from __future__ import annotations

import time
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, TypeVar

from iq_console.screen.board import Board
from iq_console.screen.sources import Live, Player
from scheduler.core.events import Record
from scheduler.core.request import is_among
from scheduler.policies import LIVE
from scheduler.telemetry.diagnosis import Diagnosis, diagnose
from workloads.analysis.theory import QueueLab
from workloads.analysis.whatif import WhatIf

VIEWS = (
    *("live", "people", "timeline", "compare", "predictor"),
    *("capacity", "cache", "models", "replicas", "log"),
)
RECENT_S = 60.0
TENANT_FILTER = "tenant:"  # A filter that begins so names one tenant exactly, with its people.
Role = Literal["owner", "attached", "replay"]
_NOTICE_S = 4.0
Item = TypeVar("Item")
Orders = Mapping[str, Callable[[Item], Any]]  # a table's ways to sort; the first is its own


@dataclass
class Desk:
    role: Role  # how the console was started
    live: Live | None = None
    player: Player | None = None  # shown in place of the live run while there is one
    read_only: bool = False
    recordings_dir: Path | None = None
    view: str = "live"
    person: str | None = None  # selected in the People view
    people_order: dict[str, int] = field(default_factory=dict)  # each row's place, as last drawn
    model: str | None = None  # and in the Models view
    replica: str | None = None  # and in the Replicas view
    sorts: dict[str, tuple[int, bool]] = field(default_factory=dict)  # by view: turns, reversed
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

    @property
    def views(self) -> list[str]:
        shown = self.board.ledger.replicas or self.view == "replicas"
        return [view for view in VIEWS if shown or view != "replicas"]

    @property
    def steers(self) -> bool:
        return self.live is not None and self.player is None and not self.read_only

    def say(self, text: str) -> None:
        self.notice = (text, time.monotonic() + _NOTICE_S)

    def cached(self, key: Hashable, compute: Callable[[], Item]) -> Item:
        """As the board's, for what also depends on the view's filter and sort order."""
        return self.board.cached((key, self.filter, self.sorts.get(self.view)), compute)

    def _order(self, orders: Orders[Any]) -> tuple[str, bool]:
        turns, reverse = self.sorts.get(self.view, (0, False))
        return list(orders)[turns % len(orders)], reverse

    def sorted(self, items: Sequence[Item], orders: Orders[Item]) -> list[Item]:
        name, reverse = self._order(orders)
        return sorted(items, key=orders[name])[:: -1 if reverse else 1]

    def sorted_by(self, orders: Orders[Any]) -> str:
        """For a title."""
        name, reverse = self._order(orders)
        return f", by {name}" * bool(name) + ", reversed" * reverse

    def matches_tenant(self, name: str) -> bool:
        if self.filter.startswith(TENANT_FILTER):
            return is_among(name, [self.filter.removeprefix(TENANT_FILTER)])
        return self.filter.casefold() in name.casefold()

    def matching(self, records: list[Record]) -> list[Record]:
        if not self.filter:
            return records
        if self.filter.startswith(TENANT_FILTER):
            return [record for record in records if self.matches_tenant(record.arrival.tenant)]
        wanted = self.filter.casefold()

        def words(record: Record) -> str:
            arrival = record.arrival
            state = record.end.outcome if record.end else record.phases[-1][1]
            about = f"#{arrival.id} {arrival.tenant} {arrival.service_class} {arrival.origin}"
            about += f" {arrival.model}" * (len(self.board.models()) > 1)
            about += f" {arrival.request_id}" * (len(wanted) > 8)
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
                moves = [move for move in board.moves if move.t > board.now - RECENT_S]
                found = diagnose(records, samples, settings, board.now, board.controls, moves)
            self._diagnosed = (key, found)
        return self._diagnosed[1]
