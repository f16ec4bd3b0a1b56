"""Fits text to the width of a pane, by wrapping it or by choosing a shorter wording."""

from __future__ import annotations

from textwrap import wrap

from rich.cells import cell_len
from rich.text import Text

from iq_console.reports.formatting import sanitize

MIN_WRAP_WIDTH = 8


def paragraph(text: str, width: int, style: str = "") -> list[Text]:
    """Wraps text into lines. Control characters are made harmless, so it may be a client's text."""
    return [Text(line, style) for line in wrap(sanitize(text), max(MIN_WRAP_WIDTH, width))]


def first_that_fits(width: int, *variants: str) -> str:
    """Returns the first of the variants that fits the width, or the last if none does."""
    return next((variant for variant in variants if cell_len(variant) <= width), variants[-1])
