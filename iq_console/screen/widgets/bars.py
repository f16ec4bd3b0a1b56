"""Draws one-line charts with block characters: gauges, bars, sparklines and request timelines."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Sequence
from itertools import groupby
from typing import NamedTuple

from rich.text import Text

from workloads.simulate.policy_what_if import RequestTimeline


class Symbol(NamedTuple):
    """A character that stands for a state, and the Rich style to draw it in."""

    char: str
    style: str


PHASE_SYMBOLS = {
    "waiting": Symbol("░", "yellow"),
    "prefill": Symbol("▓", "cyan"),
    "decode": Symbol("█", "green"),
    "paused": Symbol("─", "magenta"),
}
PHASE_LEGEND_COLOURS = {symbol.char: symbol.style for symbol in PHASE_SYMBOLS.values()}
_EIGHTHS_WIDE = ("", "▏", "▎", "▍", "▌", "▋", "▊", "▉")
_EIGHTHS_HIGH = "▁▂▃▄▅▆▇█"


def gauge(fraction: float, width: int, style: str = "green") -> Text:
    """Draws a meter that is always `width` wide, with a fraction of it filled."""
    filled = round(min(1.0, max(0.0, fraction)) * width)
    return Text.assemble(("█" * filled, style), ("░" * (width - filled), "dim"))


def bar(fraction: float, width: int) -> str:
    """Draws a bar that is a fraction of `width` long, to the nearest eighth of a character."""
    whole, eighths = divmod(round(8 * width * fraction), 8)
    return "█" * whole + _EIGHTHS_WIDE[eighths]


def stacked_bar(parts: Sequence[tuple[float, Symbol]], total: float, width: int) -> Text:
    """Draws amounts end to end, on a scale where `total` is `width` long. Any excess is cut off."""
    text = Text()
    so_far = 0.0
    for amount, symbol in parts:
        so_far += amount
        end = min(width, round(so_far / total * width))
        text.append(symbol.char * (end - len(text)), symbol.style)
    return text


def sparkline(values: Sequence[float], top: float, width: int) -> str:
    """Draws values from zero to `top` as bar heights, stretched or thinned to fill `width`."""
    if not values or width < 1:
        return ""
    picked = (values[x * len(values) // width] for x in range(width))
    return "".join(_EIGHTHS_HIGH[min(7, round(7 * value / (top or 1)))] for value in picked)


def phase_strip(
    timeline: RequestTimeline, start_s: float, end_s: float, now: float, width: int
) -> Text:
    """Draws a request's phases (waiting, prefill, decode, paused) from `start_s` to `end_s`."""
    phases, ended_s = timeline
    phase_starts = [t for t, _ in phases]
    last_s = now if ended_s is None else ended_s
    column_s = max(end_s - start_s, 1e-9) / max(1, width)

    def symbol_at(x: int) -> Symbol:
        left_s = start_s + x * column_s
        right_s = left_s + column_s
        if right_s <= phase_starts[0] or last_s < left_s:
            return Symbol(" ", "")
        # The last column shows the last phase, so that even the briefest service is seen.
        at_s = last_s if last_s < right_s else left_s + column_s / 2
        _, phase = phases[max(0, bisect_right(phase_starts, at_s) - 1)]
        return PHASE_SYMBOLS[phase]

    strip = Text()
    for symbol, run in groupby(map(symbol_at, range(width))):
        strip.append(symbol.char * len(list(run)), symbol.style)
    return strip
