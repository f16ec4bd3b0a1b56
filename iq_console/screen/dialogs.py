"""The small screens that open over the console."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import ClassVar, TypeVar

from rich.text import Text
from textual import events
from textual.app import ComposeResult
from textual.binding import BindingType
from textual.containers import Vertical, VerticalScroll
from textual.screen import ModalScreen
from textual.widgets import Input, OptionList, Static

from iq_console.reports.words import harmless
from iq_console.screen.canvas import Canvas
from iq_console.screen.desk import Desk
from iq_console.screen.guide import help_text
from iq_console.screen.panes.detail import detail
from scheduler.errors import InferQueueError

Choice = TypeVar("Choice")


class Dialog(ModalScreen[Choice]):
    BINDINGS: ClassVar[list[BindingType]] = [("escape", "dismiss")]


def _box(box: Vertical | VerticalScroll, title: str, note: str) -> Vertical | VerticalScroll:
    box.border_title, box.border_subtitle = title, note
    return box.add_class("box")


class Form(Dialog[None]):
    """`submit` gets the fields' text. If it raises, the form stays open with the message."""

    def __init__(self, title: str, fields: dict[str, str], submit: Callable[..., None]) -> None:
        super().__init__()
        self._heading, self._fields, self._submit = title, fields, submit

    def compose(self) -> ComposeResult:
        note = "enter accept  " + "tab next  " * (len(self._fields) > 1) + "esc close"
        with _box(Vertical(), self._heading, note):
            for label, value in self._fields.items():
                yield Static(Text(label))
                yield Input(value, compact=True)
            yield Static(id="problem")

    def on_input_changed(self, event: Input.Changed) -> None:
        if event.value != harmless(event.value):  # pasted control characters
            event.input.value = harmless(event.value)

    def on_input_submitted(self) -> None:
        try:
            self._submit(*(field.value.strip() for field in self.query(Input)))
        except InferQueueError as error:
            self.query_one("#problem", Static).update(Text(harmless(str(error)), "bold red"))
        else:
            self.dismiss()


class Menu(Dialog[int]):
    """Answers with the position of the choice. Each has a key, if `keys` is given."""

    def __init__(self, title: str, lead: str, choices: Sequence[str], keys: str = "") -> None:
        super().__init__()
        self._heading, self._lead, self._choices, self._keys = title, lead, choices, keys

    def compose(self) -> ComposeResult:
        with _box(Vertical(), self._heading, "enter choose  esc close"):
            yield Static(Text(self._lead))
            options = (
                Text.assemble((f"{self._keys[i : i + 1]:<2}", "bold"), harmless(choice))
                for i, choice in enumerate(self._choices)
            )
            yield OptionList(*options, compact=True)

    def on_option_list_option_selected(self, event: OptionList.OptionSelected) -> None:
        self.dismiss(event.option_index)

    def on_key(self, event: events.Key) -> None:
        if event.character and event.character in self._keys[: len(self._choices)]:
            event.stop()
            self.dismiss(self._keys.index(event.character))


class Help(Dialog[None]):
    BINDINGS: ClassVar[list[BindingType]] = [("q,question_mark", "dismiss")]

    def compose(self) -> ComposeResult:
        with _box(VerticalScroll(id="help"), "Help", "↑/↓ scroll  esc close"):
            yield Static()

    def on_resize(self, event: events.Resize) -> None:
        self.query_one(Static).update(help_text(min(event.size.width, 110) - 6))


class Detail(Dialog[None]):
    BINDINGS: ClassVar[list[BindingType]] = [("q,enter", "dismiss")]

    def __init__(self, desk: Desk, press: Callable[[str], bool]) -> None:
        super().__init__()
        self._desk, self._press = desk, press

    def compose(self) -> ComposeResult:
        yield Canvas(detail, self._desk, "detail", grows=True).add_class("box")

    def on_key(self, event: events.Key) -> None:
        if event.key in ("x", "f", "up", "down", "space"):
            self._press(event.key)
