"""Draws the Cache view: how full the prefix cache is, whose tokens it holds, and recent misses."""

from __future__ import annotations

from collections.abc import Iterable

from rich.text import Text

from iq_console.reports import formatting as fmt
from iq_console.reports.reason_code_text import cache_miss_label
from iq_console.screen.state import server_limits
from iq_console.screen.state.dashboard import DashboardState
from iq_console.screen.state.ui_state import SortKeys, UiState
from iq_console.screen.widgets.bars import Symbol, gauge, stacked_bar
from iq_console.screen.widgets.pane_interface import PaneContent, RowDemand
from iq_console.screen.widgets.request_labels import (
    add_request_row,
    selected_index,
    sender_column,
    sender_label,
)
from iq_console.screen.widgets.table import FILL, Column, Table, number_column, visible_rows
from iq_console.screen.widgets.text_fitting import paragraph
from scheduler.core.events import CacheUsage, ConversationCells, DiskUsage, RequestRecord
from scheduler.core.kvcache.host_memory import DEFAULT_HOST_LIMIT_FACTOR
from scheduler.core.settings import Settings
from scheduler.telemetry.request_log import estimated_counts

_HIT_RATE_WINDOW_S = 300.0
_UPSTREAM_CACHES = "Each upstream has its own cache, and does not report whose tokens it holds."
_RUNNING = Symbol("█", "green")
_IDLE = Symbol("▓", "cyan")
_ON_HOST = Symbol("▒", "blue")
_FREE = Symbol("░", "dim")

# The two tables share the view's sort choice, so each press of `s` moves both to their next key.
_CONVERSATION_SORT_KEYS: SortKeys[ConversationCells] = {
    "": lambda _: 0,
    "KV": lambda cells: -cells.pool,
    "host": lambda cells: -cells.host,
    "age": lambda cells: cells.conversation,
}
_MISS_SORT_KEYS: SortKeys[RequestRecord] = {
    "": lambda _: 0,
    "size": lambda record: -_uncached_tokens(record),
    "tenant": lambda record: record.arrival.tenant,
    "reason": lambda record: record.miss,
}


def _uncached_tokens(record: RequestRecord) -> int:
    return record.arrival.prompt_tokens - record.cached_tokens


def _is_hit_estimated(record: RequestRecord) -> bool:
    return "cached" in estimated_counts(record.arrival, record.end)


def hit_rate(records: Iterable[RequestRecord]) -> tuple[float, str] | None:
    """Returns the fraction of prompt tokens that were cached, as a number and as a percentage.

    A request that an upstream is still running is left out, since its end may tell its true hit.
    """
    counted = [r for r in records if r.started_s is not None and (r.end or not r.arrival.forwarded)]
    prompt_tokens = sum(record.arrival.prompt_tokens for record in counted)
    if not prompt_tokens:
        return None
    rate = sum(record.cached_tokens for record in counted) / prompt_tokens
    return rate, fmt.about(fmt.percent(rate), any(map(_is_hit_estimated, counted)))


def _started_requests(dashboard: DashboardState) -> list[RequestRecord]:
    """Returns the requests that have started, in the order that they did."""
    started = (record for record in dashboard.all_requests() if record.started_s is not None)
    return sorted(started, key=lambda record: record.started_s or 0)


def meter_rows(ui: UiState) -> RowDemand:
    return RowDemand.exactly(4 if ui.dashboard.disk_usage else 3)


def draw_meters(ui: UiState, width: int, height: int) -> PaneContent:
    """Draws the use of the KV cache, of host memory and of any disk cache, and the hit rate."""
    dashboard = ui.dashboard
    content = PaneContent(
        title=f"Cache  {dashboard.source_label}",
        footnote="█ running  ▓ idle  ▒ in host memory",
        legend_colours={symbol.char: symbol.style for symbol in (_RUNNING, _IDLE, _ON_HOST)},
    )
    header = dashboard.request_log.header
    usage = dashboard.cache_usage
    if header is None:
        return content
    bar_width = max(4, min(40, width - 52))
    if dashboard.request_log.has_only_upstreams:
        content.footnote = "~ estimated"
        content.lines = [_upstream_meter(dashboard, bar_width), _hit_meter(dashboard, bar_width)]
    elif usage is None:
        content.lines = paragraph("This run has no figures for its cache.", width, "dim")
    elif not header.settings.cached_prefixes and len(dashboard.models()) <= 1:
        content.lines = paragraph("Prefix caching is off.", width, "dim")
    else:
        sample = dashboard.last_sample
        in_kv_cache = [(sample.kv_running, _RUNNING), (sample.kv_idle, _IDLE)]
        kv_tokens = server_limits.total_kv_tokens(dashboard)
        content.lines = [
            _token_meter("KV", in_kv_cache, kv_tokens, usage.shared_pool, bar_width),
            _host_meter(dashboard, header.settings, usage, bar_width),
            _hit_meter(dashboard, bar_width),
        ]
        if dashboard.disk_usage is not None:
            content.lines.insert(2, _disk_meter(dashboard, dashboard.disk_usage, bar_width))
    return content


def _upstream_meter(dashboard: DashboardState, bar_width: int) -> Text:
    used = server_limits.kv_used_fraction(dashboard)
    if used is None:
        return Text.assemble("KV    ", ("no upstream reports how full its KV cache is", "dim"))
    return Text.assemble("KV    ", gauge(used, bar_width), f" {used:.0%} in the fullest upstream")


def _token_meter(
    label: str, parts: list[tuple[int, Symbol]], capacity: int, shared: int, bar_width: int
) -> Text:
    used = sum(tokens for tokens, _ in parts)
    return Text.assemble(
        f"{label:<6}",
        stacked_bar([*parts, (capacity, _FREE)], max(1, capacity), bar_width),
        f" {fmt.short_count(used)} of {fmt.short_count(capacity)} tokens, "
        f"{fmt.short_count(shared)} shared",
    )


def _host_meter(
    dashboard: DashboardState, settings: Settings, usage: CacheUsage, bar_width: int
) -> Text:
    sample = dashboard.last_sample
    limit_bytes = sample.host_limit_bytes
    if limit_bytes:  # All the models share this limit, and their tokens differ in size.
        parts = [(sample.host_bytes, _ON_HOST), (limit_bytes, _FREE)]
        return Text.assemble(
            "host  ",
            stacked_bar(parts, limit_bytes, bar_width),
            f" {fmt.byte_size(sample.host_bytes)} of {fmt.byte_size(limit_bytes)}, "
            f"{fmt.short_count(usage.host)} tokens",
        )
    if settings.host_tokens is None:
        limit = max(
            usage.host, DEFAULT_HOST_LIMIT_FACTOR * server_limits.total_kv_tokens(dashboard)
        )
    else:
        limit = settings.host_tokens * dashboard.request_log.serving_replicas
    return _token_meter("host", [(usage.host, _ON_HOST)], limit, usage.shared_host, bar_width)


def _disk_meter(dashboard: DashboardState, disk: DiskUsage, bar_width: int) -> Text:
    parts = [(disk.used_bytes, _ON_HOST), (disk.limit_bytes, _FREE)]
    tokens_read = sum(record.disk_tokens for record in _recently_started(dashboard))
    activity = f"{fmt.short_count(tokens_read)} tokens read in 5 min"
    return Text.assemble(
        "disk  ",
        stacked_bar(parts, max(1, disk.limit_bytes), bar_width),
        f" {fmt.byte_size(disk.used_bytes)} of {fmt.byte_size(disk.limit_bytes)}, ",
        (fmt.sanitize(disk.problem), "red") if disk.problem else activity,
    )


def _recently_started(dashboard: DashboardState) -> list[RequestRecord]:
    since_s = dashboard.now - _HIT_RATE_WINDOW_S
    return [r for r in _started_requests(dashboard) if (r.started_s or 0) >= since_s]


def _hit_meter(dashboard: DashboardState, bar_width: int) -> Text:
    recent = _recently_started(dashboard)
    hits = hit_rate(recent)
    if hits is None:
        return Text.assemble("hits  ", gauge(0, bar_width), " no prompts lately")
    rate, percentage = hits
    prompt_tokens = sum(record.arrival.prompt_tokens for record in recent)
    text = f" {percentage} of {fmt.short_count(prompt_tokens)} in 5 min"
    if not dashboard.request_log.has_only_upstreams:
        from_host = sum(record.restored_tokens for record in recent) / prompt_tokens
        text += f", {from_host:.0%} from host"
    return Text.assemble("hits  ", gauge(rate, bar_width), text)


def draw_conversations(ui: UiState, width: int, height: int) -> PaneContent:
    """Lists the conversations with the most cached tokens, each under its first request's id."""
    dashboard = ui.dashboard
    columns = (
        Column("first", 6, drop_order=1),
        Column("tenant", 9),
        number_column("KV", 5),
        number_column("host", 5),
        Column("state", 11, drop_order=2),
        Column("", FILL, drop_order=3),
    )
    table = Table(columns, width)
    title = f"By conversation{ui.sort_suffix(_CONVERSATION_SORT_KEYS)}"
    content = PaneContent([table.heading], title)
    usage = dashboard.cache_usage
    if dashboard.request_log.has_only_upstreams:
        content.lines = paragraph(_UPSTREAM_CACHES, width, "dim")
    if usage is None:
        return content
    shared = usage.shared_pool + usage.shared_host
    largest = max(1, shared, *(cells.pool + cells.host for cells in usage.largest))

    def add_row(name: str, tenant: Text, state: str, cells: ConversationCells) -> None:
        parts = [(cells.pool, _RUNNING if cells.running else _IDLE), (cells.host, _ON_HOST)]
        bar = stacked_bar(parts, largest, max(0, table.fill_width))
        counts = (fmt.short_count(cells.pool), fmt.short_count(cells.host))
        content.lines.append(table.row(name, tenant, *counts, state, bar))

    if shared:
        shared_cells = ConversationCells(0, usage.shared_pool, usage.shared_host, running=False)
        add_row("shared", Text("several", "italic"), "", shared_cells)

    records = sorted(dashboard.all_requests(), key=lambda record: record.arrival.id)
    latest_turns = {r.arrival.conversation or r.arrival.id: r for r in records}
    shown = 0
    for cells in ui.sorted(usage.largest, _CONVERSATION_SORT_KEYS):
        if len(content.lines) >= height:
            break
        turn = latest_turns.get(cells.conversation)
        if ui.filter and not (turn and ui.filter_requests([turn])):
            continue
        tenant = sender_label(turn, 9) if turn else Text("-")
        add_row(f"#{cells.conversation}", tenant, _conversation_state(turn, dashboard.now), cells)
        shown += 1
    content.footnote = f"{shown} of {usage.conversations}; unshared tokens only"
    return content


def _conversation_state(latest_turn: RequestRecord | None, now: float) -> str:
    """Returns a conversation's status, such as "decode", "idle 8s" or "tool 4s".

    That is the phase of its latest request, or else the time since that request ended, marked
    "tool" if it ended in a tool call.
    """
    if latest_turn is None:
        return "idle"
    end = latest_turn.end
    if end is None:
        return latest_turn.phases[-1][1]
    return f"{'tool' if end.called else 'idle'} {fmt.seconds(now - end.t)}"


def listed_misses(ui: UiState) -> list[RequestRecord]:
    newest_first = [record for record in reversed(_started_requests(ui.dashboard)) if record.miss]
    return ui.sorted(ui.filter_requests(newest_first), _MISS_SORT_KEYS)


def draw_misses(ui: UiState, width: int, height: int) -> PaneContent:
    """Lists the latest requests that missed the prefix cache, each with the cause."""
    records = listed_misses(ui)
    senders = sender_column(records[:200], width)
    columns = (
        Column("#", 5, drop_order=2),
        number_column("ago", 5, drop_order=3),
        senders,
        number_column("miss", 5 if ui.dashboard.request_log.upstreams else 4, drop_order=1),
        Column("reason", FILL, min_width=min(22, width - 10)),
    )
    table = Table(columns, width)
    content = PaneContent([table.heading], f"Cache misses{ui.sort_suffix(_MISS_SORT_KEYS)}")
    if table.has_column("miss"):
        content.footnote = "miss: tokens not cached"
    for index in visible_rows(len(records), selected_index(ui, records), height - 1):
        record = records[index]
        reason = cache_miss_label(record.miss, record.changed_at)
        line = table.row(
            str(record.arrival.id),
            fmt.seconds(ui.dashboard.now - (record.started_s or 0)),
            sender_label(record, senders.width),
            fmt.about(fmt.short_count(_uncached_tokens(record)), _is_hit_estimated(record)),
            Text(reason, "" if record.miss == "new" else "yellow"),
        )
        add_request_row(content, line, record, ui, width)
    return content
