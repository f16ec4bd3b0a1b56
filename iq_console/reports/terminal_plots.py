"""Draws line and scatter plots as text for a terminal, with plotext."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

from rich.text import Text

COLOURS = ("red", "yellow", "magenta", "blue", "green", "cyan")
# A logarithmic axis draws smaller values, such as 0, at this value.
_LOG_FLOOR = 1e-3


class Series(NamedTuple):
    """The points of one curve, and how to draw them."""

    x: tuple[float, ...]
    y: tuple[float, ...]
    marker: str = ""  # A scatter plot draws this character at every point; a line, as a label.
    colour: str | None = None
    joined: bool = True  # True draws a line through the points, and False a scatter plot.


@lru_cache(maxsize=32)
def plot(
    series: tuple[Series, ...], width: int, height: int, log_x: bool = False, log_y: bool = False
) -> list[Text]:
    """Returns the lines of a plot, or no lines if there are no points or too little space."""
    import plotext

    curves = [
        curve._replace(x=_on_axis(curve.x, log_x), y=_on_axis(curve.y, log_y))
        for curve in series
        if curve.x
    ]
    if not curves or width < 12 or height < 5:
        return []

    plotext.terminal.limit(False, False)
    figure = plotext.figure
    figure.clear()
    figure.plot_size(width, height)
    figure.theme("colorless")

    def signal(curve: Series, marker: str, points: slice) -> Any:
        pixel = plotext.pixel(foreground=curve.colour) if curve.colour else None
        x = list(curve.x[points])
        y = list(curve.y[points])
        return figure.signal(x, y, marker=plotext.marker(marker, pixel=pixel))

    for curve in curves:
        if curve.joined:
            figure.draw(signal(curve, "braille", slice(None)).lines())
    for index, curve in enumerate(curves):
        stride = max(1, len(curve.x) // 2) if curve.joined else 1
        # Each line's labels start at a different point, so that one label does not hide another.
        first = stride * (index + 1) // (len(curves) + 1)
        if curve.marker:
            figure.draw(signal(curve, curve.marker, slice(first, None, stride)))
    _set_axis(figure, "x", [x for curve in curves for x in curve.x], log_x, width // 12)
    _set_axis(figure, "y", [y for curve in curves for y in curve.y], log_y, height // 3)
    return list(Text.from_ansi(figure.build().string().rstrip("\n")).split("\n"))


def _on_axis(values: tuple[float, ...], log: bool) -> tuple[float, ...]:
    if not log:
        return values
    return tuple(math.log10(max(value, _LOG_FLOOR)) for value in values)


def _set_axis(figure: Any, axis: str, values: Sequence[float], log: bool, ticks: int) -> None:
    """Fits a plot's axis to its values, and labels it with two to five evenly spaced ticks."""
    ticks = max(2, min(5, ticks))
    low = min(values)
    high = max(values)
    if high <= low:
        low -= 0.5
        high += 0.5
    positions = [low + (high - low) * i / (ticks - 1) for i in range(ticks)]
    labels = [_tick_label(10**position if log else position) for position in positions]
    figure.ruler(axis).lim(low, high)
    figure.ruler(axis).ticks(positions, labels)


def _tick_label(value: float) -> str:
    if abs(value) >= 999.5:
        return f"{value / 1000:.3g}k"
    rounded = float(f"{value:.2g}")
    return f"{rounded:g}"
