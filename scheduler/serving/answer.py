"""Turns tokens into text that never holds half a character or any part of a stop string."""

from __future__ import annotations

import codecs
from collections.abc import Sequence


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
    def __init__(self, stops: Sequence[str]) -> None:
        self.stopped = False
        self._stops = [stop for stop in stops if stop]
        self._cut = b""  # the start of a character
        self._held = ""

    def add(self, piece: bytes, mark: str = "") -> str:
        """Returns the text that is now safe to send. A special token comes as its `mark`."""
        data = self._cut + (b"" if mark else piece)
        text, used = codecs.utf_8_decode(data, "replace", bool(mark))
        text, self._cut = self._held + text + mark, data[used:]
        if not self._stops:
            return text
        if found := [at for stop in self._stops if (at := text.find(stop)) >= 0]:
            self.stopped, self._held = True, ""
            return text[: min(found)]
        safe = len(text) - _held_back(text, self._stops)
        self._held = text[safe:]
        return text[:safe]

    def finish(self) -> str:
        """What was held back for a stop string that never came. A cut character is dropped."""
        text, self._held = self._held, ""
        return text
