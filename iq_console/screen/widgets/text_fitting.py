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


def first_that_fits(width: int, *wordings: str) -> str:
    """Returns the first of the wordings that fits the width, or the last if none does."""
    return next((wording for wording in wordings if cell_len(wording) <= width), wordings[-1])
