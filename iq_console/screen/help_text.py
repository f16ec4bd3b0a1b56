"""Builds the help page that `?` opens: the policies, keys, figures and wait reasons."""

from __future__ import annotations

from collections.abc import Iterable
from functools import lru_cache

from rich.text import Text

from iq_console.reports.reason_code_text import WAIT_REASONS
from iq_console.screen.key_bindings.action_types import Availability
from iq_console.screen.key_bindings.registry import ACTIONS
from iq_console.screen.state.ui_state import VIEWS
from iq_console.screen.widgets.text_fitting import paragraph
from scheduler.policies import LIVE

_TERM_WIDTH = 18
_MAX_KEYS_LISTED = 3  # An action with more keys gets one entry, with its first and last.
_FIGURES = {
    "REAL": (
        "llama.cpp or an upstream produced these figures. MOCK is a cost model with filler text, "
        "SIMULATED is a cost model on a virtual clock, and REPLAY is a recording."
    ),
    "predicted": (
        "The predicted median of the output tokens, and the range that 80% of answers should fall "
        "in. (prior) means that the predictor has not answered yet."
    ),
    "ETA": "The estimated time until the request starts, as a range that holds 80% of the time.",
    "↑ ↓": "The request has just changed places with another in the queue.",
    "tenant": (
        "The name of the request's API key. Traffic made from this screen shows as injected or "
        "typed, and a * marks a tenant whose request was injected."
    ),
    "212/~340": (
        "Output tokens so far, against the predicted median. During prefill: prompt tokens "
        "processed, against the whole prompt."
    ),
    "sent, ~": (
        "sent: an upstream has the request, and has returned no token yet. ~ before a count of "
        "tokens marks an estimate, which the upstream's own count replaces if it tells one."
    ),
    "ratio": "Time spent waiting or paused, divided by time being served. Above 10 it is red.",
    "2.4/step": (
        "The tokens that a request gains in each step. Above 1, speculative decoding is having "
        "drafts accepted, and they are coloured in the running text."
    ),
    "KV": "The fraction of the KV cache that running requests hold, or the fullest upstream's.",
    "cached": "The prefix cache's hit rate, over the last five minutes' prompt tokens.",
    "backlog": "How long the last request in the queue is expected to wait.",
    "CPU, mem": "These are for the whole machine that the server runs on.",
    "load": "The work that arrives, divided by what the server can do. Above 1, the queue grows.",
    "share, fair": (
        "A tenant's share of the last five minutes' slot time, and its fair share by weight among "
        "the active tenants. It may use more than its fair share while nobody else waits."
    ),
    "!": (
        "In the People view, in red: the tenant holds more than its fair share of the slots now, "
        "while one that holds less is waiting."
    ),
    "outcomes": (
        "done, rej, canc, t/o and fail stand for completed, rejected, cancelled, timed out and "
        "failed."
    ),
    "window": "Under boost, a request cannot be overtaken by one that arrives this much later.",
    "what-if": (
        "A simulation of the last ten minutes (400 requests at most) under each policy, with the "
        "predictions made at the time. It runs until the last request ends, and unfinished "
        "requests get lengths drawn from their predictions. The bar is the mean wait, and p99 is "
        "of the latency. A switch is suggested only for a gain above both 15% and three times the "
        "simulation's error, at little cost to the p99."
    ),
    "cache misses": (
        "new: the first turn of a conversation. evicted: its prefix had left both the KV cache and "
        "host memory. changed: its prompt differs from its last turn's, from that token on."
    ),
    "tool 4s": "In the Cache view: the conversation's last answer called a tool that long ago.",
    "starved": "Requests still being overtaken after waiting 20 times the mean service time.",
}


@lru_cache(maxsize=4)
def help_lines(width: int) -> list[Text]:
    """Returns the lines of the console's help page, wrapped to a width."""
    policies = [
        (f"{number} {name}", policy.promise)
        for number, (name, policy) in enumerate(LIVE.items(), start=1)
    ]
    everywhere = [
        *_key_entries("always"),
        *_key_entries("not_read_only"),
        ("mouse", "Selects, opens, scrolls and seeks."),
    ]
    wait_reasons = [
        (label, f"{explanation[0].upper()}{explanation[1:]}.")
        for label, explanation in WAIT_REASONS.values()
    ]
    return [
        *_section("Policies", policies, width),
        *_section("Keys while serving", _key_entries("live"), width),
        *_section("Keys everywhere", everywhere, width),
        *_section("Keys in a replay", _key_entries("replay"), width),
        *_section("Figures", _FIGURES.items(), width),
        *_section("Why a request waits", wait_reasons, width),
    ]


def _section(title: str, entries: Iterable[tuple[str, str]], width: int) -> list[Text]:
    """Lays out pairs of a term and its explanation in two columns, under a title."""
    lines = [Text(title, "bold underline")]
    for term, explanation in entries:
        for number, line in enumerate(paragraph(explanation, width - _TERM_WIDTH)):
            margin = term if number == 0 else ""
            lines.append(Text.assemble((margin.ljust(_TERM_WIDTH), "bold cyan"), line))
    return [*lines, Text()]


def _key_entries(availability: Availability) -> list[tuple[str, str]]:
    entries = []
    for action in ACTIONS:
        if action.availability != availability:
            continue
        views = "" if action.views == VIEWS else f" ({', '.join(action.views)})"
        if len(action.keys) > _MAX_KEYS_LISTED:
            first, *_, last = (key.description for key in action.keys)
            entries.append((action.key_hint, f"{first} ... {last.lower()}{views}"))
        else:
            entries += [(key.name, key.description + views) for key in action.keys]
    return entries
