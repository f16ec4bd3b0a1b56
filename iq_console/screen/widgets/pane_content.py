"""What a pane draws, and the pieces that panes share."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from textwrap import wrap
from typing import NamedTuple

from rich.cells import cell_len
from rich.text import Text

from iq_console.reports import formatting
from iq_console.reports.terminal_plots import COLOURS
from iq_console.screen.state.dashboard import DashboardState, sender_name
from iq_console.screen.state.model_status import short_names
from iq_console.screen.state.ui_state import UiState
from scheduler.core.events import RequestRecord
from scheduler.policies import LIVE

PHASES = {
    "waiting": ("░", "yellow"),
    "prefill": ("▓", "cyan"),
    "decode": ("█", "green"),
    "paused": ("─", "magenta"),
}
DRAFT_COLOUR = "cyan"
PHASE_INKS = dict(PHASES.values())
POLICY_KEYS = dict(zip("1234567890", LIVE, strict=False))
POLICY_RANGE = f"1-{list(POLICY_KEYS)[-1]}"
MOVES = {"up": -1, "down": 1, "pageup": -10, "pagedown": 10, "home": -(10**9), "end": 10**9}
_LEVELS = "▁▂▃▄▅▆▇█"


class ClickTarget(NamedTuple):
    """A stretch of a line that answers a click: `kind` says what it stands for."""

    y: int
    left: int
    right: int
    kind: str
    value: object


@dataclass
class PaneContent:
    lines: list[Text] = field(default_factory=list)
    title: str = ""
    footnote: str = ""  # on the lower border
    legend_colours: dict[str, str] = field(default_factory=dict)  # for the signs in the note
    click_targets: list[ClickTarget] = field(default_factory=list)

    def add_request(self, line: Text, record: RequestRecord, ui: UiState, width: int) -> None:
        self.add_row(
            line, "request", record.arrival.id, record.arrival.id == ui.selected_request, width
        )

    def add_row(self, line: Text, kind: str, value: object, selected: bool, width: int) -> None:
        self.click_targets.append(ClickTarget(len(self.lines), 0, width, kind, value))
        if selected:
            line = Text(line.plain, "reverse bold")
            line.truncate(width, overflow="ellipsis", pad=True)
        self.lines.append(line)


Painter = Callable[[UiState, int, int], PaneContent]


class RowDemand(NamedTuple):
    """Rows, inside a pane's border. What nobody needs goes to the highest `stretch`."""

    least: int
    fair: int
    most: int
    stretch: int = 0


class Column(NamedTuple):
    """A narrow pane drops the highest `need` first. A width of 0 takes what is left."""

    name: str
    width: int
    need: int = 0
    right: bool = False
    least: int = 8  # for one that takes what is left
    shown: bool = True


class Table:
    def __init__(self, columns: Sequence[Column], width: int) -> None:
        kept = [column for column in columns if column.shown]
        while len(kept) > 1 and sum((c.width or c.least) + 1 for c in kept) - 1 > width:
            kept.remove(max(reversed(kept), key=lambda column: column.need))
        spare = width - sum(column.width + 1 for column in kept) + 1
        self._columns = [c._replace(width=c.width or spare) if c in kept else None for c in columns]
        self.spare = spare
        self.heading = self.row(*(column.name for column in columns))
        self.heading.stylize("bold")

    def has(self, name: str) -> bool:
        return any(column and column.name == name for column in self._columns)

    def row(self, *cells: str | Text) -> Text:
        parts: list[str | Text] = []
        gap = 0  # Spaces are gathered, since each part of a line takes time to draw.
        for column, cell in zip(self._columns, cells, strict=True):
            if column is None:
                continue
            spare = column.width - cell_len(str(cell))
            if spare < 0:
                cell = Text.assemble(cell)
                spare = 0
                cell.truncate(max(1, column.width), overflow="ellipsis")
            before, after = (spare, 0) if column.right else (0, spare)
            parts += [" " * (gap + before), cell]
            gap = after + 1
        return Text.assemble(*parts, " " * (gap - 1))


def paragraph(text: str, width: int, style: str = "") -> list[Text]:
    return [Text(line, style) for line in wrap(formatting.sanitize(text), max(8, width))]


def answer_of(record: RequestRecord) -> Text:
    """On one line, with its accepted drafts in their own ink."""
    answer = record.answer
    text = Text()
    start = 0
    for first, end in record.drafted:
        text.append(formatting.sanitize(answer[start:first]))
        text.append(formatting.sanitize(answer[max(start, first) : end]), DRAFT_COLOUR)
        start = max(start, end)
    return text.append(formatting.sanitize(answer[start:]))


def answer_lines(record: RequestRecord, width: int) -> list[Text]:
    whole = answer_of(record)
    lines = []
    start = 0
    for line in wrap(whole.plain, max(8, width)):
        start = whole.plain.index(line, start)
        lines.append(whole[start : (start := start + len(line))])
    return lines


def fitting(width: int, *choices: str) -> str:
    """The first that fits, or else the last."""
    return next((choice for choice in choices if cell_len(choice) <= width), choices[-1])


def gauge(share: float, width: int, style: str = "green") -> Text:
    filled = round(min(1.0, max(0.0, share)) * width)
    return Text.assemble(("█" * filled, style), ("░" * (width - filled), "dim"))


def bar(share: float, width: int) -> str:
    """A bar from the left, to an eighth of a cell."""
    cells, eighths = divmod(round(8 * width * share), 8)
    return "█" * cells + " ▏▎▍▌▋▊▉"[eighths].strip()


def levels(values: Sequence[float], top: float, width: int) -> str:
    """A strip of bars, stretched or thinned to `width`."""
    if not values or width < 1:
        return ""
    picked = (values[i * len(values) // width] for i in range(width))
    return "".join(_LEVELS[min(7, round(7 * value / (top or 1)))] for value in picked)


def who(record: RequestRecord, width: int = 24) -> Text:
    """Where there is no room for both, a person is named and not their key."""
    name = sender_name(record)
    arrival = record.arrival
    if name != arrival.tenant:
        return Text(name, "italic")
    name = name.partition("/")[2] or name if len(name) > width else name
    return Text(formatting.sanitize(name[:80]) + "*" * (arrival.origin == "injected"))


def who_width(records: Iterable[RequestRecord], most: int) -> int:
    return max(3, min(most, max((who(record, most).cell_len for record in records), default=0)))


class ModelLabels:
    """The column that names a request's model. It is shown only where several are listed."""

    def __init__(self, dashboard: DashboardState, most: int, need: int = 0) -> None:
        names = [one.terms.name for one in dashboard.models()]
        self._labels = short_names(names, most)
        width = max([len("model"), *map(cell_len, self._labels.values())])
        self.column = Column("model", width, need, shown=len(names) > 1)

    def of(self, name: str) -> str:
        return formatting.sanitize(self._labels.get(name, name))


def prompt_of(record: RequestRecord) -> str:
    arrival = record.arrival
    missing = "(private)" if arrival.private else "(filler, forced length)"
    return formatting.sanitize(arrival.text[:240]) or missing


def key_of(policy: str) -> str:
    return next((key for key, name in POLICY_KEYS.items() if name == policy), " ")


def colour_of(policy: str) -> str:
    return COLOURS[list(LIVE).index(policy) % len(COLOURS)]


def policy_label(name: str) -> Text:
    if name not in LIVE:
        return Text(formatting.sanitize(name))
    return Text(f"{key_of(name)} {name}", colour_of(name))


def window_of(count: int, selected: int | None, height: int) -> range:
    """The rows to draw: a page that holds the selected one."""
    height = max(1, height)
    first = 0 if selected is None else max(0, min(selected - height // 2, count - height))
    return range(first, min(count, first + height))


def position_of(id: int | None, records: Sequence[RequestRecord]) -> int | None:
    if id is None:
        return None
    return next((i for i, record in enumerate(records) if record.arrival.id == id), None)
