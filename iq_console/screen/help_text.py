"""The footer and the help text, both made from the declared actions."""

from __future__ import annotations

from functools import lru_cache

from rich.text import Text

from iq_console.reports.reason_text import WAIT_REASONS
from iq_console.screen.keys.registry import ACTIONS, available
from iq_console.screen.state.ui_state import VIEWS, UiState
from iq_console.screen.widgets.pane_content import POLICY_RANGE, ClickTarget, PaneContent, paragraph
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
    "2.4/step": (
        "Tokens that an answer gains in a step. Above 1, drafts are being accepted: they stand "
        "out in the running text."
    ),
    "KV": "The share of the pool that running requests hold.",
    "cached": "The share of the last five minutes' prompt tokens that did not have to be read.",
    "backlog": "How long the last in the queue is expected to wait.",
    "CPU, mem": "Of the whole box that the server runs on.",
    "load": "Work offered, over what the box can do. Above 1, the queue grows.",
    "share, due": (
        "A tenant's part of the last five minutes' time in slots, and its part by weight among "
        "those who asked. It may use more than is due while nobody else waits."
    ),
    "!": (
        "In red, in the People view: they hold more than their due of the slots now, while "
        "someone who holds less is waiting."
    ),
    "outcomes": (
        "done, rej, canc, t/o and fail: completed, rejected, cancelled, timed out and failed."
    ),
    "window": "Under boost, nothing that arrives this much later than a request can pass it.",
    "what-if": (
        "The last ten minutes (400 requests at most) under each policy, played until the last "
        "ends, with the predictions made at the time. Unfinished requests get lengths drawn from "
        "their predictions. The bar is the mean wait, and p99 is of the latency. A switch is "
        "suggested only for a gain over 15% and three times the simulation's error, at little "
        "cost to the p99."
    ),
    "misses": (
        "new: a conversation's first turn. evicted: its cells had left both the pool and host "
        "memory. changed: its prompt differs from its last turn's, from that token on."
    ),
    "tool 4s": "In the Cache view: its last answer called a tool that long ago.",
    "starved": "Still passed by later arrivals after waiting 20 mean service times.",
}


def footer(ui: UiState, width: int) -> PaneContent:
    """One line. Help and the palette have what it has no room for."""
    back = ui.player is not None and ui.live is not None
    entries = [(one, "back" if back and one.shown == "q" else one.label) for one in available(ui)]
    while (
        len(entries) > 1 and sum(len(one.shown + label) + 3 for one, label in entries) > width + 2
    ):
        entries.remove(max(reversed(entries), key=lambda entry: entry[0].need))
    picture = PaneContent([line := Text()])
    for one, label in entries:
        entry = Text.assemble((one.shown, "bold cyan"), " ", label)
        several = len(one.shown) > 1 and "/" in one.shown
        keys = list(one.keys)[: one.shown.count("/") + 1 if several else 1]
        for i, key in enumerate(keys if one.shown != POLICY_RANGE else ()):
            left = line.cell_len + 2 * i
            right = line.cell_len + entry.cell_len if i == len(keys) - 1 else left + 2
            picture.click_targets.append(ClickTarget(0, left, right, "key", key))
        line.append_text(entry).append("  ")
    line.rstrip()
    return picture


@lru_cache(maxsize=4)
def help_lines(width: int) -> list[Text]:
    def section(title: str, entries: list[tuple[str, str]]) -> list[Text]:
        lines = [Text(title, "bold underline")]
        for name, text in entries:
            for i, line in enumerate(paragraph(text, width - 14)):
                lines.append(Text.assemble((f"{name * (not i):<14}", "bold cyan"), line))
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
    mouse = ("mouse", "Selects, opens, scrolls and seeks.")
    why = [(brief, f"{text[0].upper()}{text[1:]}.") for brief, text in WAIT_REASONS.values()]
    return [
        *section("Policies", policies),
        *section("Keys while serving", keys("live")),
        *section("Keys everywhere", [*keys("always"), *keys("private"), mouse]),
        *section("Keys in a replay", keys("replay")),
        *section("Figures", list(_FIGURES.items())),
        *section("Why a request waits", why),
    ]
