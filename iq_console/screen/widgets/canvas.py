"""The one widget that every pane is: it repaints only the lines that changed."""

from __future__ import annotations

from itertools import zip_longest

from rich.cells import cell_len
from rich.segment import Segment
from rich.style import StyleType
from rich.text import Span, Text
from textual import events
from textual.color import Color
from textual.content import Content
from textual.filter import LineFilter
from textual.geometry import Region
from textual.message import Message
from textual.strip import Strip
from textual.widget import Widget

from iq_console.screen.widgets.pane_content import ClickTarget, PaneContent

Look = tuple[str, StyleType, tuple[Span, ...]]  # all that decides how a line is drawn
_STAND_INS = {
    "-": "─▄",
    "=": "━▅",
    "|": "│┃",
    "+": "╭╮╰╯┌┐└┘├┤┬┴┼▓",
    "#": "█▇",
    "*": "●▆",
    ":": "▒",
    "o": "○",
    ".": "░▃·",
    "_": "▁▂",
    "^": "↑▲",
    "v": "↓▼",
    "<": "←◀",
    ">": "→▶",
    "~": "…",
}
_ASCII = {ord(char): plain for plain, chars in _STAND_INS.items() for char in chars}


def to_ascii(text: str) -> str:
    """Each character keeps its width."""

    def plain(char: str) -> str:
        if "\u2800" <= char <= "\u28ff":
            return " ..:::###"[(ord(char) & 0xFF).bit_count()]
        return char if char.isascii() else " " if "▀" <= char <= "▟" else "?" * cell_len(char)

    text = text.translate(_ASCII)
    return text if text.isascii() else "".join(map(plain, text))


class AsciiFilter(LineFilter):
    def apply(self, segments: list[Segment], background: Color) -> list[Segment]:
        return [Segment(to_ascii(text), style, control) for text, style, control in segments]


class Canvas(Widget):
    ALLOW_SELECT = False

    class Clicked(Message):
        def __init__(self, spot: ClickTarget, x: int) -> None:
            super().__init__()
            self.spot = spot
            self.x = x

    class Wheeled(Message):
        def __init__(self, key: str) -> None:
            super().__init__()
            self.key = key

    def __init__(self, id: str | None = None) -> None:
        super().__init__(id=id)
        self.picture = PaneContent()
        self._region = Region()
        self._looks: list[Look] = []
        self._strips: dict[Look | None, Strip] = {}  # A line that scrolls keeps its strip.

    def show(self, new: PaneContent, region: Region) -> None:
        """An empty region hides it."""
        if region != self._region:
            self._region = region
            self.display = bool(region)
            self.styles.offset = region.offset
            self.styles.width, self.styles.height = region.size
        old = self.picture
        self.picture = new
        width = region.width
        if (new.title, new.footnote) != (old.title, old.footnote):
            signs = (f"{word} " for word in new.footnote.split(" "))
            note = Content.assemble(
                *((s, f"ansi_{new.legend_colours.get(s[:-1], 'default')}") for s in signs)
            )
            self.border_title = Content(new.title)
            self.border_subtitle = note.rstrip()
        if new is not old:
            looks = [(line.plain, line.style, tuple(line.spans)) for line in new.lines]
            pairs = enumerate(zip_longest(looks, self._looks))
            if changed := [Region(0, y, width, 1) for y, (now, was) in pairs if now != was]:
                self.refresh(*changed)
            self._looks = looks
            self._strips = {look: self._strips[look] for look in self._strips.keys() & looks}

    def render_line(self, y: int) -> Strip:
        look = self._looks[y] if y < len(self._looks) else None
        if look not in self._strips:
            line = Text.assemble(*self.picture.lines[y : y + 1], end="")
            line.truncate(self.content_size.width, overflow="ellipsis", pad=True)
            self._strips[look] = Strip(line.render(self.app.console)).apply_style(self.rich_style)
        return self._strips[look]

    def on_resize(self) -> None:
        self._strips.clear()

    def on_click(self, event: events.Click) -> None:
        if (at := event.get_content_offset(self)) is not None:
            for spot in self.picture.click_targets:
                if spot.y == at.y and spot.left <= at.x < spot.right:
                    self.post_message(self.Clicked(spot, at.x))

    def on_mouse_scroll_down(self) -> None:
        self.post_message(self.Wheeled("down"))

    def on_mouse_scroll_up(self) -> None:
        self.post_message(self.Wheeled("up"))
