"""Holds what the operator has chosen to look at: the source, view, selection, filter and sort."""

from __future__ import annotations

import time
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, NamedTuple, TypeVar

from iq_console.screen.state.dashboard import DashboardState
from iq_console.screen.state.event_sources import LiveSource, ReplaySource
from scheduler.core.events import RequestRecord
from scheduler.core.request import matches_tenant
from scheduler.policies import LIVE
from scheduler.telemetry.stats.bottleneck_diagnosis import Diagnosis, diagnose
from workloads.analysis.queueing_theory import QueueingDemo
from workloads.simulate.policy_what_if import WhatIfResult

VIEWS = (
    "live",
    "people",
    "timeline",
    "compare",
    "predictor",
    "capacity",
    "cache",
    "models",
    "replicas",
    "log",
)
# A filter with this prefix matches exactly one tenant, together with the end users behind it.
TENANT_FILTER = "tenant:"
_DIAGNOSIS_WINDOW_S = 60.0
_NOTICE_SHOWN_S = 4.0
# Request ids are random text, so a shorter filter would match some by chance.
_MIN_REQUEST_ID_FILTER_CHARS = 9

# How the console was started: in the server's own process, by `attach`, or by `replay`.
LaunchMode = Literal["owner", "attached", "replay"]
Item = TypeVar("Item")
# A table's sort keys by name. The first is the table's default order, and is named "".
SortKeys = Mapping[str, Callable[[Item], Any]]


class SortChoice(NamedTuple):
    """How the operator has sorted the tables of one view."""

    key_number: int = 0  # This counts on through each table's sort keys, and wraps around.
    reverse: bool = False


@dataclass
class UiState:
    """All the state that the panes draw from, and that the operator's keys change."""

    launch_mode: LaunchMode
    live: LiveSource | None = None
    replay: ReplaySource | None = None  # While there is a replay, it is shown instead of `live`.
    read_only: bool = False
    recordings_dir: Path | None = None
    view: str = "live"
    filter: str = ""
    sorts: dict[str, SortChoice] = field(default_factory=dict)  # By view.

    selected_request: int | None = None
    selected_tenant: str | None = None
    selected_model: str | None = None
    selected_replica: str | None = None

    what_if: WhatIfResult | None = None
    what_if_error: str = ""
    compared_policy: str | None = None  # The policy whose what-if the operator has picked.

    # The row that each tenant was last drawn in, which it keeps while any row is selected.
    tenant_rows: dict[str, int] = field(default_factory=dict)
    timeline_span_s: float | None = None  # None fits the timeline to the recent requests.
    timeline_end_s: float | None = None  # None makes the timeline follow the present.
    timeline_side_by_side: bool = False
    log_scroll: int = 0  # The number of newer entries hidden below the Log view.
    lab: QueueingDemo = field(default_factory=QueueingDemo)
    lab_playing: bool = False
    lab_parameter: int = 0  # The index of the queue lab's selected parameter.

    _notice: str = ""
    _notice_expires_at: float = 0.0  # On the monotonic clock.
    _diagnosis: Diagnosis | None = None
    _diagnosis_key: object = None

    @property
    def dashboard(self) -> DashboardState:
        source = self.replay or self.live
        return source.dashboard if source else DashboardState()

    @property
    def views(self) -> list[str]:
        """The views that have a tab. The Replicas view needs a cluster or an upstream."""
        if self.dashboard.request_log.replicas or self.view == "replicas":
            return list(VIEWS)
        return [view for view in VIEWS if view != "replicas"]

    @property
    def can_control_server(self) -> bool:
        """Whether the console may control a server: it is connected, live, and not read-only."""
        is_live = self.live is not None and self.replay is None
        return is_live and not self.read_only and self.disconnected_s is None

    @property
    def disconnected_s(self) -> int | None:
        """How long the console has waited for a restarting server, or None if it is not waiting."""
        if self.live is None or self.live.disconnected_at is None:
            return None
        return int(time.monotonic() - self.live.disconnected_at)

    def forget_positions(self) -> None:
        """Clears the choices that refer to one run's request ids or times."""
        self.selected_request = self.timeline_end_s = None
        self.log_scroll = 0

    @property
    def policy_to_compare(self) -> str:
        """The scheduling policy whose simulation is shown beside the server's current one.

        It is the one that the operator picked. The default is the `boost` policy, which favors
        short requests, or `fifo` if the server already uses `boost`.
        """
        if self.compared_policy in LIVE:
            return self.compared_policy
        return "fifo" if self.dashboard.request_log.controls.policy == "boost" else "boost"

    @property
    def notice(self) -> str:
        """The message that `show_notice` put in the header, or "" once it has expired."""
        return self._notice if time.monotonic() < self._notice_expires_at else ""

    def show_notice(self, text: str) -> None:
        """Shows a message in the header for a few seconds. An empty text clears the last one."""
        self._notice = text
        self._notice_expires_at = time.monotonic() + _NOTICE_SHOWN_S

    def memoized(self, key: Hashable, compute: Callable[[], Item]) -> Item:
        """Returns `compute()`, cached under `key` until the data shown, filter or sort changes."""
        return self.dashboard.memoized((key, self.filter, self.sorts.get(self.view)), compute)

    @property
    def sort_choice(self) -> SortChoice:
        return self.sorts.get(self.view, SortChoice())

    def _sort_key_name(self, sort_keys: SortKeys[Any]) -> str:
        return list(sort_keys)[self.sort_choice.key_number % len(sort_keys)]

    def sorted(self, items: Sequence[Item], sort_keys: SortKeys[Item]) -> list[Item]:
        """Sorts a table's rows by whichever of its sort keys the operator has chosen."""
        rows = sorted(items, key=sort_keys[self._sort_key_name(sort_keys)])
        if self.sort_choice.reverse:
            rows.reverse()  # Unlike `sorted(reverse=True)`, this also reverses rows that tie.
        return rows

    def sort_suffix(self, sort_keys: SortKeys[Any]) -> str:
        """Describes the chosen sort for the end of a pane's title, as in ", by wait, reversed"."""
        name = self._sort_key_name(sort_keys)
        suffix = f", by {name}" if name else ""
        return f"{suffix}, reversed" if self.sort_choice.reverse else suffix

    def filter_matches_tenant(self, name: str) -> bool:
        if self.filter.startswith(TENANT_FILTER):
            return matches_tenant(name, [self.filter.removeprefix(TENANT_FILTER)])
        return self.filter.casefold() in name.casefold()

    def filter_requests(self, records: list[RequestRecord]) -> list[RequestRecord]:
        """Returns the requests that match the filter. With no filter, that is the same list."""
        if not self.filter:
            return records
        if self.filter.startswith(TENANT_FILTER):
            return [r for r in records if self.filter_matches_tenant(r.arrival.tenant)]
        wanted = self.filter.casefold()
        several_models = len(self.dashboard.models()) > 1

        def searchable_text(record: RequestRecord) -> str:
            arrival = record.arrival
            words = [f"#{arrival.id}", arrival.tenant, arrival.service_class, arrival.origin]
            if several_models:
                words.append(arrival.model)
            if len(wanted) >= _MIN_REQUEST_ID_FILTER_CHARS:
                words.append(arrival.request_id)
            state = record.end.outcome if record.end else record.phases[-1][1]
            return " ".join([*words, state, arrival.text]).casefold()

        return [record for record in records if wanted in searchable_text(record)]

    def diagnosis(self) -> Diagnosis:
        """Returns what limited the server's performance over the last minute.

        The result is cached until the server's next periodic report of metrics.
        """
        key = (id(self.dashboard), self.dashboard.last_sample.seq)
        if self._diagnosis is None or self._diagnosis_key != key:
            self._diagnosis = _diagnose_last_minute(self.dashboard)
            self._diagnosis_key = key
        return self._diagnosis


def _diagnose_last_minute(dashboard: DashboardState) -> Diagnosis:
    header = dashboard.request_log.header
    if header is None or not (dashboard.request_log.live or dashboard.last_sample.is_busy):
        return Diagnosis("idle", "nothing is in flight")
    now = dashboard.now
    records, samples = dashboard.recent_activity(_DIAGNOSIS_WINDOW_S)
    loads = [event for event in dashboard.model_events if event.t > now - _DIAGNOSIS_WINDOW_S]
    return diagnose(records, samples, header.settings, now, dashboard.controls_history, loads)
