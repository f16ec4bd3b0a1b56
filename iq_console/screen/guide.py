"""The footer and the help text, both made from the declared actions."""

from __future__ import annotations

from rich.text import Text

from iq_console.screen.actions import ACTIONS, available
from iq_console.screen.desk import VIEWS, Desk
from iq_console.screen.drawing import Picture, Spot, paragraph
from iq_console.screen.panes.detail import REASONS
from scheduler.policies import LIVE

_FIGURES = {
    "REAL": (
        "llama.cpp ran. MOCK is a cost model with filler text, SIMULATED a cost model on a "
        "virtual clock, and REPLAY a recording."
    ),
    "predicted": (
        "The median length in tokens, and the range that 80% of answers should fall in. (prior) "
        "means that the predictor has not answered yet."
    ),
    "starts": "When it should get a slot, as a range that should hold 80% of the time.",
    "↑ ↓": "The request has just changed places with another.",
    "who": "The tenant; or injected or typed, for traffic made here. A * marks an injected tenant.",
    "212/~340": "Tokens generated, against the predicted median. In prefill: prompt tokens read.",
    "ratio": "Time waiting or paused, over time served. Above 10, the wait dwarfs the job.",
    "KV": "The share of the pool that running requests hold.",
    "load": "Work offered in the last minute, over what the box can do. Above 1, the queue grows.",
    "outcomes": (
        "done, rej, canc, t/o and fail: completed, rejected, cancelled, timed out and failed."
    ),
    "window": "Under boost, nothing that arrives this much later than a request can pass it.",
    "what-if": (
        "The last ten minutes (400 requests at most) under each policy, with the predictions "
        "made at the time. Unfinished requests count with their time so far, and are given "
        "their predicted median length. A switch is suggested only for a gain over 15% and "
        "three times the simulation's error, at little cost to the p99."
    ),
    "misses": (
        "new: a conversation's first turn. evicted: its cells had left both the pool and host "
        "memory. changed: its prompt differs from its last turn's, from that token on."
    ),
    "tool 4s": "In the Cache view: its last answer called a tool that long ago.",
    "starved": "Still passed by later arrivals after waiting 20 mean service times.",
}


def footer(desk: Desk, width: int, height: int) -> Picture:
    """As many lines as its actions need. A low screen gets only the way to the rest."""
    actions = available(desk)
    picture = Picture([Text()])
    for one in actions if height >= 20 else actions[-3:]:
        back = one.shown == "q" and desk.player is not None and desk.live is not None
        entry = Text.assemble((one.shown, "bold cyan"), " ", "back" if back else one.label)
        if picture.lines[-1].cell_len + entry.cell_len > width:
            picture.lines.append(Text())
        line = picture.lines[-1]
        keys = list(one.keys)[: 1 if len(one.shown) == 1 or one.shown.isalpha() else 3]
        for i, key in enumerate(keys):
            left = line.cell_len + (2 * i if "/" in one.shown else 0)
            right = line.cell_len + entry.cell_len if i == len(keys) - 1 else left + 2
            if "/" in one.shown or len(keys) == 1:
                picture.spots.append(Spot(len(picture.lines) - 1, left, right, "key", key))
        line.append_text(entry).append(" " if width < 100 else "  ")
    for line in picture.lines:
        line.rstrip()
    return picture


def help_text(width: int) -> Text:
    def section(title: str, entries: list[tuple[str, str]]) -> list[Text]:
        lines = [Text(title, "bold underline")]
        for name, text in entries:
            for i, line in enumerate(paragraph(text, width - 12)):
                lines.append(Text.assemble((f"{name * (not i):<12}", "bold cyan"), line))
        return [*lines, Text()]

    def keys(when: str) -> list[tuple[str, str]]:
        entries = []
        for one in (one for one in ACTIONS if one.when == when):
            where = f" ({', '.join(one.views)})" * (one.views != VIEWS)
            if len(one.keys) > 3:
                first, *_, last = one.keys.values()
                entries.append((one.shown, f"{first} ... {last.lower()}{where}"))
            else:
                entries += [(key, text + where) for key, text in one.keys.items()]
        return entries

    policies = [(f"{key} {name}", p.promise) for key, (name, p) in enumerate(LIVE.items(), start=1)]
    palette = ("ctrl+p", "Find any action by name. The mouse selects, opens, scrolls and seeks.")
    return Text("\n").join(
        [
            *section("Policies", policies),
            *section("Keys while serving", keys("live")),
            *section("Keys everywhere", [*keys("always"), palette]),
            *section("Keys in a replay", keys("replay")),
            *section("Figures", list(_FIGURES.items())),
            *section(
                "Why a request waits", [(k, f"{v[0].upper()}{v[1:]}.") for k, v in REASONS.items()]
            ),
        ]
    )
