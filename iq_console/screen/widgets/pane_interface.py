"""Defines what a pane's drawing function returns, and how a pane asks for rows of the screen."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from rich.text import Text

ClickKind = Literal[
    "request", "tenant", "model", "replica", "policy", "view", "key", "choice", "seek_bar"
]


class ClickTarget(NamedTuple):
    """A stretch of one line that responds to the mouse, such as a table row or a tab."""

    y: int
    left: int
    right: int  # The first column past the target.
    kind: ClickKind
    value: object  # The id or name of the thing that was clicked.


@dataclass
class PaneContent:
    """Everything that one pane or dialog shows, as plain data."""

    lines: list[Text] = field(default_factory=list)
    title: str = ""
    footnote: str = ""  # This is drawn on the lower border, and is often a legend.
    legend_colours: dict[str, str] = field(default_factory=dict)  # By symbol in the footnote.
    click_targets: list[ClickTarget] = field(default_factory=list)

    def add_click_target(self, left: int, right: int, kind: ClickKind, value: object) -> None:
        """Makes some columns of the line that will be appended next respond to a click."""
        self.click_targets.append(ClickTarget(len(self.lines), left, right, kind, value))

    def add_selectable_row(
        self, line: Text, width: int, kind: ClickKind, value: object, selected: object
    ) -> None:
        """Appends a clickable table row whose id is `value`, highlighted if it is `selected`."""
        self.add_click_target(0, width, kind, value)
        if value == selected:
            line = Text(line.plain, "reverse bold")
            line.truncate(width, overflow="ellipsis", pad=True)
        self.lines.append(line)


class RowDemand(NamedTuple):
    """The number of rows that a pane asks the layout for, not counting its border."""

    minimum: int
    preferred: int
    maximum: int
    stretch: int = 0  # Rows that no pane asks for go to the pane with the highest stretch.

    @classmethod
    def exactly(cls, rows: int) -> RowDemand:
        return cls(rows, rows, rows)

    @classmethod
    def for_table(cls, rows: int, minimum: int, preferred: int, stretch: int = 0) -> RowDemand:
        """Returns a pane's request for screen rows, capped at its table's length, `rows`."""
        return cls(min(rows, minimum), min(rows, preferred), rows, stretch)
