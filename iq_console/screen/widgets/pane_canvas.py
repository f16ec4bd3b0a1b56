"""The Textual widget that puts a pane's content on the screen, and reports clicks on it."""

from __future__ import annotations

from itertools import zip_longest

from rich.style import StyleType
from rich.text import Span, Text
from textual import events
from textual.content import Content
from textual.geometry import Region
from textual.message import Message
from textual.strip import Strip
from textual.widget import Widget

from iq_console.screen.widgets.pane_interface import ClickTarget, PaneContent

# A line's text and styles in a hashable form. Lines with equal keys look the same.
_LineKey = tuple[str, StyleType, tuple[Span, ...]]


class Canvas(Widget):
    """Shows a `PaneContent` in a region of the screen.

    It repaints only the lines that changed, which keeps the console quick over SSH.
    """

    ALLOW_SELECT = False

    class Clicked(Message):
        """The mouse was clicked on one of the content's click targets, in column `x`."""

        def __init__(self, target: ClickTarget, x: int) -> None:
            super().__init__()
            self.target = target
            self.x = x

    class Scrolled(Message):
        """The mouse wheel was turned. `key` names the arrow key that does the same."""

        def __init__(self, key: str) -> None:
            super().__init__()
            self.key = key

    def __init__(self, id: str | None = None) -> None:
        super().__init__(id=id)
        self.pane_content = PaneContent()
        self._region = Region()
        self._line_keys: list[_LineKey] = []
        # Rendered lines are cached by content, so a line that only scrolls is not rendered again.
        # The key None is for the blank lines below the content.
        self._rendered: dict[_LineKey | None, Strip] = {}

    def show(self, content: PaneContent, region: Region) -> None:
        """Moves the canvas to a region of the screen, and draws new content there."""
        if region != self._region:
            self._region = region
            self.display = bool(region)
            self.styles.offset = region.offset
            self.styles.width, self.styles.height = region.size
        old = self.pane_content
        self.pane_content = content
        if (content.title, content.footnote) != (old.title, old.footnote):
            self.border_title = Content(content.title)
            self.border_subtitle = _coloured_footnote(content)
        if content is not old:
            self._refresh_changed_lines()

    def hide(self) -> None:
        self.show(PaneContent(), Region())

    def _refresh_changed_lines(self) -> None:
        keys = [(line.plain, line.style, tuple(line.spans)) for line in self.pane_content.lines]
        changed = [
            Region(0, y, self._region.width, 1)
            for y, (new, old) in enumerate(zip_longest(keys, self._line_keys))
            if new != old
        ]
        if changed:
            self.refresh(*changed)
        self._line_keys = keys
        self._rendered = {key: self._rendered[key] for key in self._rendered.keys() & keys}

    def render_line(self, y: int) -> Strip:
        key = self._line_keys[y] if y < len(self._line_keys) else None
        if key not in self._rendered:
            line = Text.assemble(*self.pane_content.lines[y : y + 1], end="")
            line.truncate(self.content_size.width, overflow="ellipsis", pad=True)
            self._rendered[key] = Strip(line.render(self.app.console)).apply_style(self.rich_style)
        return self._rendered[key]

    def on_resize(self) -> None:
        self._rendered.clear()

    def on_click(self, event: events.Click) -> None:
        offset = event.get_content_offset(self)
        if offset is None:
            return
        for target in self.pane_content.click_targets:
            if target.y == offset.y and target.left <= offset.x < target.right:
                self.post_message(self.Clicked(target, offset.x))

    def on_mouse_scroll_down(self) -> None:
        self.post_message(self.Scrolled("down"))

    def on_mouse_scroll_up(self) -> None:
        self.post_message(self.Scrolled("up"))


def _coloured_footnote(content: PaneContent) -> Content:
    words = (
        (f"{word} ", f"ansi_{content.legend_colours.get(word, 'default')}")
        for word in content.footnote.split(" ")
    )
    return Content.assemble(*words).rstrip()
