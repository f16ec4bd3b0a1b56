"""The boxes that open over the console.

Each takes its keys at once and in order, so a fast run of them does what slow typing would.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Protocol

from rich.cells import cell_len
from rich.text import Text

from iq_console.reports.formatting import sanitize
from iq_console.screen.panes.request_detail import detail
from iq_console.screen.state.ui_state import UiState
from iq_console.screen.widgets.pane_content import (
    MOVES,
    ClickTarget,
    PaneContent,
    paragraph,
    window_of,
)
from scheduler.errors import InferQueueError

_MOST_CHARS = 100_000


class Dialog(Protocol):
    width: int

    def press(self, key: str, text: str) -> bool:
        """`text` is what was typed or pasted, if anything. False closes it, as escape does."""

    def paint(self, ui: UiState, width: int, height: int) -> PaneContent: ...


class _Field:
    def __init__(self, text: str) -> None:
        self.text = text
        self._at = len(text)

    def press(self, key: str, text: str) -> None:
        before = self.text[: self._at]
        after = self.text[self._at :]
        match key:
            case "backspace":
                before = before[:-1]
            case "delete":
                after = after[1:]
            case "ctrl+w":
                before = before[: before.rstrip().rfind(" ") + 1]
            case "ctrl+u":
                before = ""
            case "left":
                before, after = before[:-1], before[-1:] + after
            case "right":
                before = before + after[:1]
                after = after[1:]
            case "home" | "ctrl+a":
                before = ""
                after = self.text
            case "end" | "ctrl+e":
                before = self.text
                after = ""
            case _:
                before += sanitize(text)[: _MOST_CHARS - len(self.text)]
        self.text = before + after
        self._at = len(before)

    def line(self, width: int, focused: bool) -> Text:
        before = self.text[: self._at][-width:]
        while before and cell_len(before) >= width:
            before = before[1:]
        after = self.text[self._at :][:width].ljust(width)
        line = Text.assemble(before, (after[:1], "reverse" * focused), after[1:], style="underline")
        line.truncate(width)
        return line


class Form:
    """`submit` gets the fields' text. If it raises, the form stays open with the message."""

    width = 76

    def __init__(self, title: str, fields: dict[str, str], submit: Callable[..., None]) -> None:
        self._title = title
        self._labels = list(fields)
        self._submit = submit
        self._fields = [_Field(text) for text in fields.values()]
        self._focus = 0
        self._problem = ""
        self._untouched = True

    def press(self, key: str, text: str) -> bool:
        field = self._fields[self._focus]
        if key == "enter":
            try:
                self._submit(*(field.text.strip() for field in self._fields))
            except InferQueueError as error:
                self._problem = str(error)
                return True
            return False
        if step := {"tab": 1, "down": 1, "shift+tab": -1, "up": -1}.get(key):
            self._focus = (self._focus + step) % len(self._fields)
            self._untouched = True
            return True
        if self._untouched and (text or key == "backspace"):  # it takes the suggestion's place
            field.press("end", "")
            field.press("ctrl+u", "")
        self._untouched = False
        field.press(key, text)
        return True

    def paint(self, ui: UiState, width: int, height: int) -> PaneContent:
        lines = []
        for i, (label, field) in enumerate(zip(self._labels, self._fields, strict=True)):
            lines += [Text(label), field.line(width, i == self._focus)]
        note = "enter accept  " + "tab next  " * (len(self._fields) > 1) + "esc close"
        return PaneContent(lines + paragraph(self._problem, width, "bold red"), self._title, note)


Choice = tuple[str, str, Callable[[], object]]  # its key, its words, and what it does


class Menu:
    """Without a `lead`, typing narrows the choices, and their keys are only shown."""

    width = 76

    def __init__(self, title: str, lead: str, choices: Sequence[Choice]) -> None:
        self._title = title
        self._lead = lead
        self._choices = choices
        self._search = _Field("")
        self._position = 0

    def _shown(self) -> list[Choice]:
        words = self._search.text.casefold().split()
        return [c for c in self._choices if all(word in c[1].casefold() for word in words)]

    def press(self, key: str, text: str) -> bool:
        shown = self._shown()
        chosen = [choice for choice in shown if self._lead and text and choice[0] == text]
        if key in ("enter", "click"):
            chosen = shown[int(text) if key == "click" else self._position :]
        if chosen:
            chosen[0][2]()
            return False
        if key in MOVES:
            self._position = max(0, min(len(shown) - 1, self._position + MOVES[key]))
        elif not self._lead:
            self._search.press(key, text)
            self._position = 0
        return True

    def paint(self, ui: UiState, width: int, height: int) -> PaneContent:
        top = paragraph(self._lead, width) or [self._search.line(width, True)]
        picture = PaneContent([*top, Text()], self._title, "enter choose  esc close")
        shown = self._shown()
        room = max((len(key) for key, _, _ in self._choices), default=0) + 1
        for i in window_of(len(shown), self._position, min(16, height - len(picture.lines))):
            line = Text.assemble((shown[i][0].ljust(room), "bold"), sanitize(shown[i][1]))
            line.stylize("reverse" * (i == self._position))
            picture.click_targets.append(ClickTarget(len(picture.lines), 0, width, "choice", i))
            picture.lines.append(line)
        return picture


def confirming(title: str, question: str, act: Callable[[], object]) -> Menu:
    return Menu(title, question, [("n", "No", lambda: None), ("y", "Yes", act)])


class Pager:
    width = 110

    def __init__(self, title: str, lines: Callable[[int], list[Text]]) -> None:
        self._title = title
        self._lines = lines
        self._top = 0

    def press(self, key: str, text: str) -> bool:
        self._top = max(0, self._top + MOVES.get(key, 0))
        return text not in ("q", "?")

    def paint(self, ui: UiState, width: int, height: int) -> PaneContent:
        lines = self._lines(width)
        top = self._top = max(0, min(self._top, len(lines) - height))
        note = f"↑/↓ scroll  esc close  {min(len(lines), top + height)}/{len(lines)}"
        return PaneContent(lines[top : top + height], self._title, note)


class Detail:
    width = 100

    def __init__(self, press: Callable[[str], object]) -> None:
        self._press = press

    def press(self, key: str, text: str) -> bool:
        if key in ("x", "f", "up", "down", "space"):
            self._press(key)
        return key not in ("q", "enter")

    def paint(self, ui: UiState, width: int, height: int) -> PaneContent:
        return detail(ui, width, height)
