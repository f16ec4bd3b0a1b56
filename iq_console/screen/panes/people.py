"""Who uses the box, against what each is due."""

from __future__ import annotations

import math

from rich.text import Text

from iq_console.reports import formatting
from iq_console.screen.state.tenant_usage import TenantUsage
from iq_console.screen.state.ui_state import SortKeys, UiState
from iq_console.screen.widgets.pane_content import (
    Column,
    PaneContent,
    Table,
    fitting,
    paragraph,
    window_of,
)

_BLOCKS = "! others wait for them"
_ORDERS: SortKeys[TenantUsage] = {
    "": lambda p: (not p.blocks_others, -p.waiting, -p.share, p.name),
    "share": lambda p: -p.share,
    "wait": lambda p: -(p.recent.mean_wait_s or 0.0),
    "requests": lambda p: -p.recent.requests,
    "tokens": lambda p: -p.recent.tokens,
    "refusals": lambda p: -p.recent.rejected,
    "name": lambda p: p.name,
}


def listed_tenants(ui: UiState) -> list[TenantUsage]:
    """Each key, and under it its people. Rows stay as they were drawn, and new ones come last."""

    def in_order(persons: list[TenantUsage]) -> list[TenantUsage]:
        found = ui.sorted(persons, _ORDERS)
        return sorted(found, key=lambda one: ui.people_order.get(one.name, math.inf))

    keys = in_order(ui.dashboard.tenant_usage())
    everyone = (one for key in keys for one in (key, *in_order(key.people)))
    return [one for one in everyone if ui.matches_tenant(one.name)]


def limits(person: TenantUsage) -> list[Text]:
    """Each with what is used of it. A limit refills, so a minute can hold more than it."""
    if (grant := person.grant) is None:
        return []
    minute = person.last_minute
    used = (
        (minute.requests - minute.rejected, grant.requests_per_minute, "req/min"),
        (minute.tokens, grant.tokens_per_minute, "tok/min"),
        (person.running + person.waiting, grant.concurrency, "at once"),
    )
    return [
        Text(
            f"{formatting.short_count(min(now, most))}/{formatting.short_count(most)} {unit}",
            "yellow" if now >= 0.9 * most else "",
        )
        for now, most, unit in sorted(used, key=lambda limit: -limit[0] / (limit[1] or 1))
        if most
    ]


def _against_due(person: TenantUsage, width: int, style: str) -> Text:
    cells = ["█" if x < round(person.share * width) else " " for x in range(width)]
    bar = Text("".join(cells), style or "green")
    if person.fair_share is None:
        return bar
    at = min(width - 1, int(person.fair_share * width))
    return Text.assemble(bar[:at], ("│", "bold"), bar[at + 1 :])


def _table(everyone: list[TenantUsage], width: int) -> tuple[Table, int]:
    names = max(len(one.name.rpartition("/")[2]) + 2 * ("/" in one.name) for one in everyone)
    figures = (("run", 3, 0), ("queue", 5, 0), ("share", 5, 0), ("due", 4, 0))
    more = (("wait", 5, 1), ("worst", 5, 6), ("asked", 5, 3), ("tokens", 6, 4), ("refused", 7, 1))
    bar = 20 if width >= 130 else 10
    columns = (
        Column("who", max(6, min(names, width // (6 if any(map(limits, everyone)) else 4)))),
        Column(" ", 1),
        *(Column(*column, right=True) for column in figures),
        Column("", bar, 5),
        *(Column(*column, right=True) for column in more),
        Column("limits", 0, 0, least=14),
    )
    return Table(columns, width), bar


def people(ui: UiState, width: int, height: int) -> PaneContent:
    if ui.selected_tenant is None:  # Rows move only while nobody is selected.
        ui.people_order = {}
    everyone = listed_tenants(ui)
    ui.people_order = {one.name: place for place, one in enumerate(everyone)}
    title = f"People, last 5 minutes{ui.sorted_by(_ORDERS)}  {ui.dashboard.source_label}"
    if not everyone:
        return PaneContent(paragraph("Nobody has asked for anything lately.", width, "dim"), title)
    table, bar = _table(everyone, width)
    legend = "█ share of the slots' time  │ due, by weight" if table.has("") else ""
    picture = PaneContent(
        [table.heading], title, legend or "share: of the slots' time  due: by weight"
    )
    picture.legend_colours = {"█": "green", "!": "red"}
    if any(one.blocks_others for one in everyone):
        picture.footnote = fitting(width - 2, f"{_BLOCKS}  {picture.footnote}", _BLOCKS)
    position = next((i for i, one in enumerate(everyone) if one.name == ui.selected_tenant), None)
    page = window_of(len(everyone), position, height - 1)
    for one in (everyone[i] for i in page):
        over = "red" if one.blocks_others else ""
        name = f"  {one.name.partition('/')[2]}" if "/" in one.name else one.name
        state = [Text("HELD", "bold reverse")] * one.held
        line = table.row(
            Text(formatting.sanitize(name[:80]), over if one.recent.requests else "dim"),
            Text("!" if one.blocks_others else "", "bold red"),
            *(
                formatting.short_count(count) if count else "-"
                for count in (one.running, one.waiting)
            ),
            Text(formatting.percent(one.share if one.recent.requests else None), over),
            formatting.percent(one.fair_share),
            _against_due(one, bar, over),
            formatting.seconds(one.recent.mean_wait_s),
            formatting.seconds(one.recent.longest_wait_s or None),
            *map(formatting.short_count, (one.recent.requests, one.recent.tokens)),
            Text(
                formatting.short_count(one.recent.rejected), "yellow" if one.recent.rejected else ""
            ),
            Text(" ").join([*state, *limits(one)]),
        )
        picture.add_row(line, "person", one.name, one.name == ui.selected_tenant, width)
    if len(page) < len(everyone):
        count = f"{page.start + 1}-{page.stop} of {len(everyone)}"
        picture.footnote = fitting(width - 2, f"{picture.footnote}  {count}", count)
    return picture


def person(ui: UiState, width: int, height: int) -> PaneContent:
    """All that the selected row has no room for."""
    if (
        one := next((one for one in listed_tenants(ui) if one.name == ui.selected_tenant), None)
    ) is None:
        keys = " h holds them, and x cancels their work." * ui.controls_server
        return PaneContent(paragraph(f"↑/↓ selects someone.{keys}", width, "dim"), "Selected")
    lately = one.recent
    grant = one.grant
    facts = (
        "Held: what has begun goes on, and the rest waits. " * one.held
        + ("Others wait for its slots. " if one.blocks_others else "")
        + (f"Weight {grant.weight:g}, class {grant.service_class}. " if grant else "")
        + f"{lately.requests} requests, {lately.rejected} refused, {lately.tokens:,} tokens; "
        + f"the longest wait {formatting.seconds(lately.longest_wait_s)}. "
        + (f"Limits: {', '.join(own.plain for own in limits(one)) or 'none'}." if grant else "")
    )
    return PaneContent(paragraph(facts, width), formatting.sanitize(one.name[:120]))
