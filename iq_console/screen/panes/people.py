"""Who uses the box, against what each is due."""

from __future__ import annotations

import math

from rich.text import Text

from iq_console.reports import words
from iq_console.screen.desk import Desk, Orders
from iq_console.screen.drawing import Column, Picture, Table, fitting, paragraph, window_of
from iq_console.screen.people import Person

_BLOCKS = "! others wait for them"
_ORDERS: Orders[Person] = {
    "": lambda p: (not p.blocks_others, -p.waiting, -p.share, p.name),
    "share": lambda p: -p.share,
    "wait": lambda p: -(p.lately.mean_wait_s or 0.0),
    "requests": lambda p: -p.lately.asked,
    "tokens": lambda p: -p.lately.tokens,
    "refusals": lambda p: -p.lately.refused,
    "name": lambda p: p.name,
}


def rows(desk: Desk) -> list[Person]:
    """Each key, and under it its people. Rows stay as they were drawn, and new ones come last."""

    def in_order(persons: list[Person]) -> list[Person]:
        found = desk.sorted(persons, _ORDERS)
        return sorted(found, key=lambda one: desk.people_order.get(one.name, math.inf))

    keys = in_order(desk.board.people())
    everyone = (one for key in keys for one in (key, *in_order(key.people)))
    return [one for one in everyone if desk.matches_tenant(one.name)]


def limits(person: Person) -> list[Text]:
    """Each with what is used of it. A limit refills, so a minute can hold more than it."""
    if (grant := person.grant) is None:
        return []
    minute = person.minute
    used = (
        (minute.asked - minute.refused, grant.requests_per_minute, "req/min"),
        (minute.tokens, grant.tokens_per_minute, "tok/min"),
        (person.running + person.waiting, grant.concurrency, "at once"),
    )
    return [
        Text(
            f"{words.count(min(now, most))}/{words.count(most)} {unit}",
            "yellow" if now >= 0.9 * most else "",
        )
        for now, most, unit in sorted(used, key=lambda limit: -limit[0] / (limit[1] or 1))
        if most
    ]


def _against_due(person: Person, width: int, style: str) -> Text:
    cells = ["█" if x < round(person.share * width) else " " for x in range(width)]
    bar = Text("".join(cells), style or "green")
    if person.due is None:
        return bar
    at = min(width - 1, int(person.due * width))
    return Text.assemble(bar[:at], ("│", "bold"), bar[at + 1 :])


def _table(everyone: list[Person], width: int) -> tuple[Table, int]:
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


def people(desk: Desk, width: int, height: int) -> Picture:
    if desk.person is None:  # Rows move only while nobody is selected.
        desk.people_order = {}
    everyone = rows(desk)
    desk.people_order = {one.name: place for place, one in enumerate(everyone)}
    title = f"People, last 5 minutes{desk.sorted_by(_ORDERS)}  {desk.board.source}"
    if not everyone:
        return Picture(paragraph("Nobody has asked for anything lately.", width, "dim"), title)
    table, bar = _table(everyone, width)
    legend = "█ share of the slots' time  │ due, by weight" if table.has("") else ""
    picture = Picture([table.heading], title, legend or "share: of the slots' time  due: by weight")
    picture.inks = {"█": "green", "!": "red"}
    if any(one.blocks_others for one in everyone):
        picture.note = fitting(width - 2, f"{_BLOCKS}  {picture.note}", _BLOCKS)
    position = next((i for i, one in enumerate(everyone) if one.name == desk.person), None)
    page = window_of(len(everyone), position, height - 1)
    for one in (everyone[i] for i in page):
        over = "red" if one.blocks_others else ""
        name = f"  {one.name.partition('/')[2]}" if "/" in one.name else one.name
        state = [Text("HELD", "bold reverse")] * one.held
        line = table.row(
            Text(words.harmless(name[:80]), over if one.lately.asked else "dim"),
            Text("!" if one.blocks_others else "", "bold red"),
            *(words.count(count) if count else "-" for count in (one.running, one.waiting)),
            Text(words.share(one.share if one.lately.asked else None), over),
            words.share(one.due),
            _against_due(one, bar, over),
            words.seconds(one.lately.mean_wait_s),
            words.seconds(one.lately.longest_wait_s or None),
            *map(words.count, (one.lately.asked, one.lately.tokens)),
            Text(words.count(one.lately.refused), "yellow" if one.lately.refused else ""),
            Text(" ").join([*state, *limits(one)]),
        )
        picture.add_row(line, "person", one.name, one.name == desk.person, width)
    if len(page) < len(everyone):
        count = f"{page.start + 1}-{page.stop} of {len(everyone)}"
        picture.note = fitting(width - 2, f"{picture.note}  {count}", count)
    return picture


def person(desk: Desk, width: int, height: int) -> Picture:
    """All that the selected row has no room for."""
    if (one := next((one for one in rows(desk) if one.name == desk.person), None)) is None:
        keys = " h holds them, and x cancels their work." * desk.steers
        return Picture(paragraph(f"↑/↓ selects someone.{keys}", width, "dim"), "Selected")
    lately, grant = one.lately, one.grant
    facts = (
        "Held: what has begun goes on, and the rest waits. " * one.held
        + ("Others wait for its slots. " if one.blocks_others else "")
        + (f"Weight {grant.weight:g}, class {grant.service_class}. " if grant else "")
        + f"{lately.asked} requests, {lately.refused} refused, {lately.tokens:,} tokens; "
        + f"the longest wait {words.seconds(lately.longest_wait_s)}. "
        + (f"Limits: {', '.join(own.plain for own in limits(one)) or 'none'}." if grant else "")
    )
    return Picture(paragraph(facts, width), words.harmless(one.name[:120]))
