"""What the cache holds for whom, how often it is hit, and why it was last missed."""

from __future__ import annotations

from rich.text import Text

from iq_console.reports import formatting, reason_text
from iq_console.screen.state.dashboard import DashboardState
from iq_console.screen.state.ui_state import SortKeys, UiState
from iq_console.screen.widgets.pane_content import (
    Column,
    PaneContent,
    Table,
    gauge,
    paragraph,
    position_of,
    who,
    who_width,
    window_of,
)
from scheduler.core.events import ConversationCells, RequestRecord
from scheduler.core.kvcache.tiered_store import DEFAULT_HOST_LIMIT_FACTOR

_SPAN_S = 300.0
_HOLDINGS: SortKeys[ConversationCells] = {
    "": lambda _: 0,
    "pool": lambda one: -one.pool,
    "host": lambda one: -one.host,
    "age": lambda one: one.conversation,
}
_MISSES: SortKeys[RequestRecord] = {
    "": lambda _: 0,
    "read": lambda r: r.cached_tokens - r.arrival.prompt_tokens,
    "tenant": lambda r: r.arrival.tenant,
    "reason": lambda r: r.miss,
}


def _started(dashboard: DashboardState) -> list[RequestRecord]:
    """Oldest first."""
    records = (*dashboard.request_log.ended, *dashboard.request_log.live.values())
    return sorted((r for r in records if r.started_s is not None), key=lambda r: r.started_s or 0)


def _bar(parts: list[tuple[float, str, str]], whole: float, width: int) -> Text:
    bar = Text()
    so_far = 0.0
    for cells, char, style in parts:
        so_far += cells
        bar.append(char * (min(width, round(so_far / whole * width)) - len(bar)), style)
    return bar


def totals(ui: UiState, width: int, height: int) -> PaneContent:
    dashboard = ui.dashboard
    picture = PaneContent(
        title=f"Cache  {dashboard.source_label}", footnote="█ running  ▓ idle  ▒ in host memory"
    )
    picture.legend_colours = {"█": "green", "▓": "cyan", "▒": "blue"}
    if (header := dashboard.request_log.header) is None:
        return picture
    reuses = header.settings.cached_prefixes or len(dashboard.models()) > 1
    if (use := dashboard.cache) is None or not reuses:
        why = "Prefixes are not reused." if use else "This run says nothing of its cache."
        picture.lines = paragraph(why, width, "dim")
        return picture
    settings = header.settings
    sample = dashboard.last_sample
    room = max(4, min(40, width - 52))

    def meter(label: str, parts: list[tuple[float, str, str]], whole: int, shared: int) -> Text:
        used = sum(part[0] for part in parts)
        bar = _bar([*parts, (whole, "░", "dim")], max(1, whole), room)
        counts = f" {formatting.short_count(used)} of {formatting.short_count(whole)} tokens"
        return Text.assemble(
            f"{label:<6}", bar, f"{counts}, {formatting.short_count(shared)} shared"
        )

    lately = [r for r in _started(dashboard) if (r.started_s or 0) >= dashboard.now - _SPAN_S]
    sent = sum(record.arrival.prompt_tokens for record in lately)
    hit = sum(record.cached_tokens for record in lately) / (sent or 1)
    back = sum(record.restored_tokens for record in lately) / (sent or 1)
    rate = f" {hit:.0%} of {formatting.short_count(sent)} in 5 min, {back:.0%} from host"
    pooled = [(sample.kv_running * 1.0, "█", "green"), (sample.kv_idle, "▓", "cyan")]
    limit = settings.host_tokens and settings.host_tokens * dashboard.request_log.serving_replicas
    limit = (
        max(use.host, DEFAULT_HOST_LIMIT_FACTOR * dashboard.kv_tokens) if limit is None else limit
    )
    host = meter("host", [(use.host, "▒", "blue")], limit, use.shared_host)
    if most := sample.host_limit_bytes:  # All the models share it, and their tokens differ in size.
        bar = _bar([(sample.host_bytes, "▒", "blue"), (most, "░", "dim")], most, room)
        sizes = f" {formatting.byte_size(sample.host_bytes)} of {formatting.byte_size(most)}"
        host = Text.assemble("host  ", bar, f"{sizes}, {formatting.short_count(use.host)} tokens")
    picture.lines = [
        meter("pool", pooled, dashboard.kv_tokens, use.shared_pool),
        host,
        Text.assemble("hits  ", gauge(hit, room), rate if sent else " no prompts lately"),
    ]
    return picture


def conversations(ui: UiState, width: int, height: int) -> PaneContent:
    dashboard = ui.dashboard
    table = Table(
        (
            Column("began", 6, 1),
            Column("who", 9),
            Column("pool", 5, 0, True),
            Column("host", 5, 0, True),
            Column("now", 11, 2),
            Column("", 0, 3),
        ),
        width,
    )
    picture = PaneContent([table.heading], f"By conversation{ui.sorted_by(_HOLDINGS)}")
    if (use := dashboard.cache) is None:
        return picture
    records = sorted(
        (*dashboard.request_log.ended, *dashboard.request_log.live.values()),
        key=lambda r: r.arrival.id,
    )
    latest = {r.arrival.conversation or r.arrival.id: r for r in records}
    most = max((one.pool + one.host for one in use.largest), default=0)
    most = max(1, most, use.shared_pool + use.shared_host)

    def add(name: str, tenant: Text, pool: int, host: int, now: str, running: bool) -> None:
        parts = [(pool * 1.0, *(("█", "green") if running else ("▓", "cyan"))), (host, "▒", "blue")]
        bar = _bar(parts, most, max(0, table.spare))
        picture.lines.append(
            table.row(
                name, tenant, formatting.short_count(pool), formatting.short_count(host), now, bar
            )
        )

    if use.shared_pool or use.shared_host:
        add("shared", Text("several", "italic"), use.shared_pool, use.shared_host, "", False)
    shown = 0
    for one in ui.sorted(use.largest, _HOLDINGS):
        record = latest.get(one.conversation)
        if len(picture.lines) >= height or (ui.filter and not (record and ui.matching([record]))):
            continue
        now = "idle"
        if record is not None and record.end is None:
            now = record.phases[-1][1]
        elif record is not None and record.end is not None:
            now = f"{'tool' if record.end.called else now} "
            now += formatting.seconds(dashboard.now - record.end.t)
        tenant = who(record, 9) if record else Text("-")
        add(f"#{one.conversation}", tenant, one.pool, one.host, now, one.running)
        shown += 1
    picture.footnote = f"{shown} of {use.conversations}; tokens that are its alone"
    return picture


def missed(ui: UiState) -> list[RequestRecord]:
    newest_first = [record for record in reversed(_started(ui.dashboard)) if record.miss]
    return ui.sorted(ui.matching(newest_first), _MISSES)


def misses(ui: UiState, width: int, height: int) -> PaneContent:
    records = missed(ui)
    names = who_width(records[:200], max(8, width // 5))
    table = Table(
        (
            Column("#", 5, 2),
            Column("ago", 5, 3, True),
            Column("who", names),
            Column("read", 5, 1, True),
            Column("why", 0, least=min(22, width - 10)),
        ),
        width,
    )
    picture = PaneContent([table.heading], f"Last misses{ui.sorted_by(_MISSES)}")
    picture.footnote = "read: tokens not cached" * table.has("read")
    for position in window_of(len(records), position_of(ui.selected_request, records), height - 1):
        record = records[position]
        line = table.row(
            str(record.arrival.id),
            formatting.seconds(ui.dashboard.now - (record.started_s or 0)),
            who(record, names),
            formatting.short_count(record.arrival.prompt_tokens - record.cached_tokens),
            Text(
                reason_text.cache_miss_label(record.miss, record.changed_at),
                "" if record.miss == "new" else "yellow",
            ),
        )
        picture.add_request(line, record, ui, width)
    return picture
