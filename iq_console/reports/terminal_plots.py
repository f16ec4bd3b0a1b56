"""Plots as text, drawn by plotext."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

from rich.text import Text

COLOURS = ("red", "yellow", "magenta", "blue", "green", "cyan")


class Series(NamedTuple):
    """A `joined` one is a line, and its marker then stands on it here and there, as a label."""

    x: tuple[float, ...]
    y: tuple[float, ...]
    marker: str = ""
    colour: str | None = None
    joined: bool = True


def _figure(width: int, height: int) -> Any:
    import plotext

    plotext.terminal.limit(False, False)
    figure = plotext.figure
    figure.clear()
    figure.plot_size(width, height)
    figure.theme("colorless")
    return figure


def _short(value: float) -> str:
    return f"{value / 1000:.3g}k" if abs(value) >= 999.5 else f"{float(f'{value:.2g}'):g}"


def _scale(figure: Any, axis: str, values: Sequence[float], log: bool, ticks: int) -> None:
    low = min(values)
    high = max(values)
    low, high = (low, high) if high > low else (low - 0.5, high + 0.5)
    places = [low + (high - low) * i / (ticks - 1) for i in range(ticks)]
    figure.ruler(axis).lim(low, high)
    figure.ruler(axis).ticks(places, [_short(10**p if log else p) for p in places])


@lru_cache(maxsize=32)
def plot(
    series: tuple[Series, ...], width: int, height: int, log_x: bool = False, log_y: bool = False
) -> list[Text]:
    import plotext

    def scaled(values: Sequence[float], log: bool) -> list[float]:
        return [math.log10(max(value, 1e-3)) if log else value for value in values]

    drawn = [(scaled(s.x, log_x), scaled(s.y, log_y), s) for s in series if s.x]
    if not drawn or width < 12 or height < 5:
        return []
    figure = _figure(width, height)
    for x, y, one in drawn:
        pixel = plotext.pixel(foreground=one.colour) if one.colour else None
        if one.joined:
            figure.draw(figure.signal(x, y, marker=plotext.marker("braille", pixel=pixel)).lines())
    for i, (x, y, one) in enumerate(drawn):
        pixel = plotext.pixel(foreground=one.colour) if one.colour else None
        stride = max(1, len(x) // 2) if one.joined else 1
        # Each line's labels stand at other places, so that none hides another.
        at = slice(stride * (i + 1) // (len(drawn) + 1), None, stride)
        if one.marker:
            figure.draw(figure.signal(x[at], y[at], marker=plotext.marker(one.marker, pixel=pixel)))
    _scale(figure, "x", [v for x, _, _ in drawn for v in x], log_x, max(2, min(5, width // 12)))
    _scale(figure, "y", [v for _, y, _ in drawn for v in y], log_y, max(2, min(5, height // 3)))
    return list(Text.from_ansi(figure.build().string().rstrip("\n")).split("\n"))
