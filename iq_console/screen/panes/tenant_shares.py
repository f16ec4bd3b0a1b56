"""Draws the People view: each tenant's use of the server, against its fair share and its limits."""

from __future__ import annotations

import math

from rich.text import Text

from iq_console.reports import formatting as fmt
from iq_console.screen.state.tenant_usage import TenantUsage
from iq_console.screen.state.ui_state import SortKeys, UiState
from iq_console.screen.widgets.pane_interface import PaneContent
from iq_console.screen.widgets.table import (
    FILL,
    Column,
    Table,
    index_of,
    number_column,
    visible_rows,
)
from iq_console.screen.widgets.text_fitting import first_that_fits, paragraph

_BLOCKER_LEGEND = "! others wait for them"
_NEARLY_SPENT = 0.9  # A limit is shown in yellow once this fraction of it is used.
_SORT_KEYS: SortKeys[TenantUsage] = {
    "": lambda tenant: (not tenant.blocks_others, -tenant.waiting, -tenant.share, tenant.name),
    "share": lambda tenant: -tenant.share,
    "wait": lambda tenant: -(tenant.recent.mean_wait_s or 0.0),
    "requests": lambda tenant: -tenant.recent.requests,
    "tokens": lambda tenant: -tenant.recent.tokens,
    "rejections": lambda tenant: -tenant.recent.rejected,
    "name": lambda tenant: tenant.name,
}


def listed_tenants(ui: UiState) -> list[TenantUsage]:
    """Returns the People view's rows: each API key, followed by the end users behind it.

    Rows that the filter hides are left out. While a row is selected, the rows already drawn keep
    their order, and new ones come after them.
    """

    def in_order(tenants: list[TenantUsage]) -> list[TenantUsage]:
        by_sort_key = ui.sorted(tenants, _SORT_KEYS)
        return sorted(by_sort_key, key=lambda tenant: ui.tenant_rows.get(tenant.name, math.inf))

    rows = []
    for key in in_order(ui.dashboard.tenant_usage()):
        rows += [key, *in_order(key.people)]
    return [tenant for tenant in rows if ui.filter_matches_tenant(tenant.name)]


def selected_tenant(ui: UiState) -> TenantUsage | None:
    """Returns the selected tenant, unless the filter hides it."""
    return next((row for row in listed_tenants(ui) if row.name == ui.selected_tenant), None)


def draw_table(ui: UiState, width: int, height: int) -> PaneContent:
    """Draws a row for each tenant. The rows stay in place while one is selected."""
    if ui.selected_tenant is None:
        ui.tenant_rows = {}
    tenants = listed_tenants(ui)
    ui.tenant_rows = {tenant.name: row for row, tenant in enumerate(tenants)}
    title = f"People, last 5 minutes{ui.sort_suffix(_SORT_KEYS)}  {ui.dashboard.source_label}"
    if not tenants:
        return PaneContent(paragraph("Nobody has sent a request lately.", width, "dim"), title)

    bar_width = 20 if width >= 130 else 10
    table = Table(_columns(tenants, width, bar_width), width)
    content = PaneContent([table.heading], title, legend_colours={"█": "green", "!": "red"})
    selected = index_of(ui.selected_tenant, (tenant.name for tenant in tenants))
    page = visible_rows(len(tenants), selected, height - 1)
    for index in page:
        tenant = tenants[index]
        line = _tenant_row(table, tenant, bar_width)
        content.add_selectable_row(line, width, "tenant", tenant.name, ui.selected_tenant)

    if table.has_column(""):
        footnote = "█ share of slot time  │ fair share, by weight"
    else:
        footnote = "share: of slot time  fair: by weight"
    if any(tenant.blocks_others for tenant in tenants):
        footnote = first_that_fits(width - 2, f"{_BLOCKER_LEGEND}  {footnote}", _BLOCKER_LEGEND)
    if len(page) < len(tenants):
        paging = f"{page.start + 1}-{page.stop} of {len(tenants)}"
        footnote = first_that_fits(width - 2, f"{footnote}  {paging}", paging)
    content.footnote = footnote
    return content


def _row_name(tenant: TenantUsage) -> str:
    """Returns an API key's name, or an end user's name indented to go under that key."""
    return f"  {tenant.name.partition('/')[2]}" if tenant.is_person else tenant.name


def _columns(tenants: list[TenantUsage], width: int, bar_width: int) -> tuple[Column, ...]:
    longest_name = max(len(_row_name(tenant)) for tenant in tenants)
    any_limits = any(_limit_labels(tenant) for tenant in tenants)
    max_name_width = width // 6 if any_limits else width // 4
    return (
        Column("tenant", max(6, min(longest_name, max_name_width))),
        Column(" ", 1),  # This holds the "!" of a tenant that others wait for.
        number_column("run", 3),
        number_column("queue", 5),
        number_column("share", 5),
        number_column("fair", 4),
        Column("", bar_width, drop_order=5),
        number_column("wait", 5, drop_order=1),
        number_column("worst", 5, drop_order=6),
        number_column("reqs", 4, drop_order=3),
        number_column("tokens", 6, drop_order=4),
        number_column("rejected", 8, drop_order=1),
        Column("limits", FILL, min_width=14),
    )


def _tenant_row(table: Table, tenant: TenantUsage, bar_width: int) -> Text:
    recent = tenant.recent
    style = "red" if tenant.blocks_others else ""
    limits = _limit_labels(tenant)
    if tenant.held:
        limits.insert(0, Text("HELD", "bold reverse"))
    return table.row(
        Text(fmt.sanitize(_row_name(tenant)[:80]), style if recent.requests else "dim"),
        Text("!" if tenant.blocks_others else "", "bold red"),
        fmt.short_count(tenant.running) if tenant.running else "-",
        fmt.short_count(tenant.waiting) if tenant.waiting else "-",
        Text(fmt.percent(tenant.share if recent.requests else None), style),
        fmt.percent(tenant.fair_share),
        _share_bar(tenant, bar_width, style or "green"),
        fmt.seconds(recent.mean_wait_s),
        fmt.seconds(recent.longest_wait_s or None),
        fmt.short_count(recent.requests),
        fmt.short_count(recent.tokens),
        Text(fmt.short_count(recent.rejected), "yellow" if recent.rejected else ""),
        Text(" ").join(limits),
    )


def _share_bar(tenant: TenantUsage, width: int, style: str) -> Text:
    """Draws a tenant's share of recent service time as a bar, with a tick at its fair share."""
    bar = Text(("█" * round(tenant.share * width)).ljust(width), style)
    if tenant.fair_share is None:
        return bar
    tick = min(width - 1, int(tenant.fair_share * width))
    return Text.assemble(bar[:tick], ("│", "bold"), bar[tick + 1 :])


def _limit_labels(tenant: TenantUsage) -> list[Text]:
    """Returns a label such as "3/10 req/min" for each of an API key's limits, the fullest first."""
    limits = tenant.limits
    if limits is None:
        return []
    candidates = (
        (tenant.last_minute.admitted, limits.requests_per_minute, "req/min"),
        (tenant.last_minute.tokens, limits.tokens_per_minute, "tok/min"),
        (tenant.running + tenant.waiting, limits.concurrency, "at once"),
    )
    in_force = [(used, limit, unit) for used, limit, unit in candidates if limit]
    labels = []
    for used, limit, unit in sorted(in_force, key=lambda entry: -entry[0] / entry[1]):
        # A rate limit refills as it is used, so a minute's use can exceed it.
        text = f"{fmt.short_count(min(used, limit))}/{fmt.short_count(limit)} {unit}"
        labels.append(Text(text, "yellow" if used >= _NEARLY_SPENT * limit else ""))
    return labels


def draw_selected(ui: UiState, width: int, height: int) -> PaneContent:
    """Describes the selected tenant's weight, priority class, recent usage and rate limits."""
    tenant = selected_tenant(ui)
    if tenant is None:
        hint = "↑/↓ selects a tenant."
        if ui.can_control_server:
            hint += " h holds it, and x cancels its requests."
        return PaneContent(paragraph(hint, width, "dim"), "Selected")
    recent = tenant.recent
    sentences = []
    if tenant.held:
        sentences.append("Held: its started requests go on, and the rest wait.")
    if tenant.blocks_others:
        sentences.append("Others wait for its slots.")
    if tenant.limits:
        sentences.append(f"Weight {tenant.limits.weight:g}, class {tenant.limits.service_class}.")
    sentences.append(
        f"{recent.requests} requests, {recent.rejected} rejected, {recent.tokens:,} tokens; "
        f"longest wait {fmt.seconds(recent.longest_wait_s)}."
    )
    if tenant.limits:
        limits = ", ".join(label.plain for label in _limit_labels(tenant))
        sentences.append(f"Limits: {limits or 'none'}.")
    return PaneContent(paragraph(" ".join(sentences), width), fmt.sanitize(tenant.name[:120]))
