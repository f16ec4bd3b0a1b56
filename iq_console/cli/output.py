"""Prints tables, plots and JSON. Messages go to standard error, so that JSON stands alone."""

from __future__ import annotations

import shutil
import sys
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress

import msgspec
from rich.cells import cell_len
from rich.console import Console
from rich.text import Text

from iq_console.reports import formatting
from iq_console.reports.terminal_plots import COLOURS, Series, plot

Cells = Sequence[str]


def print_message(text: str) -> None:
    with suppress(OSError):  # a closed terminal or pipe must not end a server
        print(formatting.sanitize(text), file=sys.stderr, flush=True)


def print_json(value: object) -> None:
    data = msgspec.json.format(msgspec.json.encode(value))
    sys.stdout.buffer.write(data + b"\n")
    sys.stdout.flush()


def print_line(line: str | Text = "", style: str = "") -> None:
    text = Text(formatting.sanitize(line), style) if isinstance(line, str) else line
    if (sys.stdout.encoding or "").lower() != "utf-8":
        from iq_console.screen.widgets.canvas import to_ascii

        text = Text(to_ascii(text.plain))
    Console(highlight=False).print(text, soft_wrap=True)


def print_table(title: str, heading: Cells, rows: Iterable[Cells]) -> None:
    """Never cut to the terminal's width: a figure that is missing misleads."""
    lines = [[formatting.sanitize(cell)[:48] for cell in row] for row in (heading, *rows)]
    widths = [max(map(cell_len, column)) for column in zip(*lines, strict=True)]
    print_line()
    print_line(title, "bold")
    for y, line in enumerate(lines):
        gaps = [" " * (width - cell_len(cell)) for cell, width in zip(line, widths, strict=True)]
        cells = [
            line[0] + gaps[0],
            *(gap + cell for cell, gap in zip(line[1:], gaps[1:], strict=True)),
        ]
        print_line("  ".join(cells), "" if y else "underline")


def print_chart(
    title: str, curves: Mapping[str, tuple[Sequence[float], Sequence[float]]], **how: bool
) -> None:
    """Each curve is labelled with its number."""
    joined = how.pop("joined", True)
    series = tuple(
        Series(tuple(x), tuple(y), str((i + 1) % 10), COLOURS[i % len(COLOURS)], joined)
        for i, (x, y) in enumerate(curves.values())
    )
    print_line()
    print_line(title, "bold")
    for line in plot(series, min(100, shutil.get_terminal_size().columns), 16, **how):
        print_line(line)
    print_line("  ".join(f"{one.marker} {name}" for name, one in zip(curves, series, strict=True)))
