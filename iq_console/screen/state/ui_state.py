"""What the operator is looking at: the source, the view, the selection and the filter."""

from __future__ import annotations

import time
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, TypeVar

from iq_console.screen.state.dashboard import DashboardState
from iq_console.screen.state.event_sources import LiveSource, ReplaySource
from scheduler.core.events import RequestRecord
from scheduler.core.request import matches_tenant
from scheduler.policies import LIVE
from scheduler.telemetry.stats.bottleneck_diagnosis import Diagnosis, diagnose
from workloads.analysis.queueing_theory import QueueLab
from workloads.simulate.what_if import WhatIfResult

VIEWS = (
    *("live", "people", "timeline", "compare", "predictor"),
    *("capacity", "cache", "models", "replicas", "log"),
)
RECENT_S = 60.0
TENANT_FILTER = "tenant:"  # A filter that begins so names one tenant exactly, with its people.
Role = Literal["owner", "attached", "replay"]
_NOTICE_S = 4.0
Item = TypeVar("Item")
SortKeys = Mapping[str, Callable[[Item], Any]]  # a table's ways to sort; the first is its own


@dataclass
class UiState:
    role: Role  # how the console was started
    live: LiveSource | None = None
    player: ReplaySource | None = None  # shown in place of the live run while there is one
    read_only: bool = False
    recordings_dir: Path | None = None
    view: str = "live"
    selected_tenant: str | None = None  # selected in the People view
    people_order: dict[str, int] = field(default_factory=dict)  # each row's place, as last drawn
    selected_model: str | None = None  # and in the Models view
    selected_replica: str | None = None  # and in the Replicas view
    sorts: dict[str, tuple[int, bool]] = field(default_factory=dict)  # by view: turns, reversed
    selected_request: int | None = None
    filter: str = ""
    what_if: WhatIfResult | None = None
    what_if_error: str = ""
    compared_policy: str | None = None  # the policy whose what-if is picked out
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
    def dashboard(self) -> DashboardState:
        source = self.player or self.live
        return source.dashboard if source else DashboardState()

    @property
    def policy_to_compare(self) -> str:
        in_force = self.dashboard.request_log.controls.policy
        return (
            self.compared_policy
            if self.compared_policy in LIVE
            else "fifo"
            if in_force == "boost"
            else "boost"
        )

    @property
    def views(self) -> list[str]:
        shown = self.dashboard.request_log.replicas or self.view == "replicas"
        return [view for view in VIEWS if shown or view != "replicas"]

    @property
    def controls_server(self) -> bool:
        return self.live is not None and self.player is None and not self.read_only

    def show_notice(self, text: str) -> None:
        self.notice = (text, time.monotonic() + _NOTICE_S)

    def memoized(self, key: Hashable, compute: Callable[[], Item]) -> Item:
        """As the board's, for what also depends on the view's filter and sort order."""
        return self.dashboard.memoized((key, self.filter, self.sorts.get(self.view)), compute)

    def _order(self, orders: SortKeys[Any]) -> tuple[str, bool]:
        turns, reverse = self.sorts.get(self.view, (0, False))
        return list(orders)[turns % len(orders)], reverse

    def sorted(self, items: Sequence[Item], orders: SortKeys[Item]) -> list[Item]:
        name, reverse = self._order(orders)
        return sorted(items, key=orders[name])[:: -1 if reverse else 1]

    def sorted_by(self, orders: SortKeys[Any]) -> str:
        """For a title."""
        name, reverse = self._order(orders)
        return f", by {name}" * bool(name) + ", reversed" * reverse

    def matches_tenant(self, name: str) -> bool:
        if self.filter.startswith(TENANT_FILTER):
            return matches_tenant(name, [self.filter.removeprefix(TENANT_FILTER)])
        return self.filter.casefold() in name.casefold()

    def matching(self, records: list[RequestRecord]) -> list[RequestRecord]:
        if not self.filter:
            return records
        if self.filter.startswith(TENANT_FILTER):
            return [record for record in records if self.matches_tenant(record.arrival.tenant)]
        wanted = self.filter.casefold()

        def words(record: RequestRecord) -> str:
            arrival = record.arrival
            state = record.end.outcome if record.end else record.phases[-1][1]
            about = f"#{arrival.id} {arrival.tenant} {arrival.service_class} {arrival.origin}"
            about += f" {arrival.model}" * (len(self.dashboard.models()) > 1)
            about += f" {arrival.request_id}" * (len(wanted) > 8)
            return f"{about} {state} {arrival.text}".casefold()

        return [record for record in records if wanted in words(record)]

    def diagnosis(self) -> Diagnosis:
        """Of the last minute, worked out once for each sample."""
        dashboard = self.dashboard
        key = (id(dashboard), dashboard.last_sample.seq)
        if self._diagnosed is None or self._diagnosed[0] != key:
            records, samples = dashboard.recent_activity(RECENT_S)
            found = Diagnosis("idle", "nothing is in flight")
            if dashboard.request_log.header and (
                dashboard.request_log.live or dashboard.last_sample.steps
            ):
                settings = dashboard.request_log.header.settings
                moves = [
                    move for move in dashboard.model_events if move.t > dashboard.now - RECENT_S
                ]
                found = diagnose(
                    records, samples, settings, dashboard.now, dashboard.controls_history, moves
                )
            self._diagnosed = (key, found)
        return self._diagnosed[1]
