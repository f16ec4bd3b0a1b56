"""Plots as text, drawn by plotext."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

from rich.text import Text

COLOURS = ("red", "yellow", "magenta", "blue", "green", "cyan")


class Series(NamedTuple):
    """Its marker tells it from the others where there is no colour."""

    x: tuple[float, ...]
    y: tuple[float, ...]
    marker: str = "braille"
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
    low, high = min(values), max(values)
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
        signal = figure.signal(x, y, marker=plotext.marker(one.marker, pixel=pixel))
        figure.draw(signal.lines() if one.joined else signal)
    _scale(figure, "x", [v for x, _, _ in drawn for v in x], log_x, max(2, min(5, width // 12)))
    _scale(figure, "y", [v for _, y, _ in drawn for v in y], log_y, max(2, min(5, height // 3)))
    return list(Text.from_ansi(figure.build().string().rstrip("\n")).split("\n"))


@lru_cache(maxsize=128)
def sparkline(values: tuple[float, ...], top: float, width: int, height: int = 1) -> list[str]:
    """The last values that fit, two to a column, filled from 0 up on a scale that ends at `top`."""
    values = values[-2 * width :]
    if not values or width < 2:
        return [" " * width] * height
    figure = _figure(width, height)
    figure.axes(False)
    for axis, limit in (("x", max(1, len(values) - 1)), ("y", top or 1.0)):
        figure.ruler(axis).frequency(0)
        figure.ruler(axis).lim(0, limit)
        figure.ruler(axis).alignment(lim="edge")
    steps = [i * (len(values) - 1) / (2 * width - 1) for i in range(2 * width)]
    x = [i * max(1, len(values) - 1) / (2 * width - 1) for i in range(2 * width)]
    figure.draw(figure.signal(x, [values[round(i)] for i in steps], marker="braille").fillx())
    return Text.from_ansi(figure.build().string()).plain.split("\n")[:height]
