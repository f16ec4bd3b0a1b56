"""Lays out text tables that drop columns to fit a narrow pane, and scroll to the selected row."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from rich.cells import cell_len
from rich.text import Text

FILL = 0  # A column of this width takes the space that the other columns leave.
# How many rows each key moves a selection by. Home and End overshoot any list.
SCROLL_KEYS = {"up": -1, "down": 1, "pageup": -10, "pagedown": 10, "home": -(10**9), "end": 10**9}


class Column(NamedTuple):
    """One column of a text `Table`: its heading, its width, and how soon a narrow pane drops it."""

    name: str
    width: int
    drop_order: int = 0  # A narrow table drops the column with the highest number first.
    align_right: bool = False
    min_width: int = 8  # This applies only to a column whose width is FILL.
    shown: bool = True


def number_column(name: str, width: int, drop_order: int = 0) -> Column:
    return Column(name, width, drop_order, align_right=True)


class Table:
    """Formats rows into as many of the given columns as fit a width, one space apart."""

    def __init__(self, columns: Sequence[Column], width: int) -> None:
        kept = [column for column in columns if column.shown]
        while len(kept) > 1 and _min_table_width(kept) > width:
            kept.remove(max(reversed(kept), key=lambda column: column.drop_order))
        self.fill_width = width - sum(column.width for column in kept) - (len(kept) - 1)
        # A dropped column leaves a None, so that callers pass the same cells at any width.
        self._columns = [
            column._replace(width=column.width or self.fill_width) if column in kept else None
            for column in columns
        ]
        self.heading = self.row(*(column.name for column in columns))
        self.heading.stylize("bold")

    def has_column(self, name: str) -> bool:
        return any(column and column.name == name for column in self._columns)

    def row(self, *cells: str | Text) -> Text:
        """Formats one row of the table as a line of text.

        Pass a cell for every column. The cells of columns that did not fit the width are ignored.
        """
        parts: list[str | Text] = []
        gap = 0  # Adjacent spaces become one part, since each part of a line takes time to draw.
        for column, cell in zip(self._columns, cells, strict=True):
            if column is None:
                continue
            padding = column.width - cell_len(str(cell))
            if padding < 0:
                cell = Text.assemble(cell)
                cell.truncate(max(1, column.width), overflow="ellipsis")
                padding = 0
            if column.align_right:
                parts += [" " * (gap + padding), cell]
                gap = 1
            else:
                parts += [" " * gap, cell]
                gap = padding + 1
        return Text.assemble(*parts, " " * (gap - 1))


def _min_table_width(columns: Sequence[Column]) -> int:
    return sum(column.width or column.min_width for column in columns) + len(columns) - 1


def index_of(selected: object, values: Iterable[object]) -> int | None:
    """Returns the index of the selected id among a table's row ids, or None if it is not there."""
    if selected is None:
        return None
    return next((index for index, value in enumerate(values) if value == selected), None)


def visible_rows(count: int, selected_index: int | None, height: int) -> range:
    """Returns the indices of the rows to draw: the first page, or one centred on the selection."""
    height = max(1, height)
    first = 0
    if selected_index is not None:
        first = max(0, min(selected_index - height // 2, count - height))
    return range(first, min(count, first + height))
