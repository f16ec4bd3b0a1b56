"""Turns tokens into text that never holds half a character or any part of a stop string."""

from __future__ import annotations

import codecs
from collections.abc import Sequence

from scheduler.backends.engine import Codec
from scheduler.task import Task

_SIGN_CHARS = 64


def _held_back(text: str, markers: Sequence[str]) -> int:
    """How many characters at the end of `text` could be the start of a marker."""
    longest = 0
    for marker in markers:
        start = text.find(marker[0], max(0, len(text) - len(marker) + 1))
        while start >= 0 and not marker.startswith(text[start:]):
            start = text.find(marker[0], start + 1)
        if start >= 0:
            longest = max(longest, len(text) - start)
    return longest


class Answer:
    def __init__(self, task: Task, codec: Codec) -> None:
        self.stopped = False
        self.stop = ""  # the stop string that ended it
        self._min_indent = task.sampling.min_indent
        self._indent: int | None = None  # of a later line, while it has only spaces
        self.called = False  # it seems to call a tool; only the reader can say for sure
        self._call_signs = codec.chat.call_signs if task.has_tools else ()
        self._recent = ""
        self._pieces = codec.pieces
        self._marks = codec.chat.marks if task.marked else codec.chat.controls
        self.plain = self._marks.plain
        stops = task.sampling.stop
        self._stops = [*{*stops, *map(self._marks.mark, stops)} - {""}]
        self._cut = b""  # the start of a character
        self._held = ""

    def add(self, tokens: Sequence[int]) -> str:
        """Returns the text that is now safe to send. A special token comes as its mark."""
        text = "".join(self._add(token) for token in tokens if not self.stopped)
        if self._call_signs and not self.called:
            self._recent = self._recent[-_SIGN_CHARS:] + text
            self.called = any(sign in self._recent for sign in self._call_signs)
        return text

    def _add(self, token: int) -> str:
        mark = self._marks.of_token.get(token, "")
        data = self._cut + (b"" if mark else self._pieces[token])
        text, used = codecs.utf_8_decode(data, "replace", bool(mark))
        if self._min_indent:
            text = self._while_indented(text)
        text, self._cut = self._held + text + mark, data[used:]
        if not self._stops:
            return text
        if found := [(at, stop) for stop in self._stops if (at := text.find(stop)) >= 0]:
            at, stop = min(found)
            self.stopped, self.stop, self._held = True, self._marks.spelled(stop), ""
            return text[:at]
        safe = len(text) - _held_back(text, self._stops)
        self._held = text[safe:]
        return text[:safe]

    def _while_indented(self, text: str) -> str:
        for at, character in enumerate(text):
            if self._indent is not None and character in " \t":
                self._indent += 1
            elif self._indent is not None and self._indent < self._min_indent:
                self.stopped = True
                return text[:at]
            else:
                self._indent = 0 if character == "\n" else None
        return text

    def finish(self) -> str:
        """What was held back for a stop string that never came. A cut character is dropped."""
        text, self._held = self._held, ""
        return text
