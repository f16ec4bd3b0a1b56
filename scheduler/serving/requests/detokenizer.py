"""Turns tokens into text that never holds half a character or any part of a stop string.

In a chat, a stop string counts only in the answer's text, and not in a thought or a tool call.
"""

from __future__ import annotations

import codecs
import weakref
from collections.abc import Iterator, Sequence

from scheduler.backends.interface import Codec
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


class Detokenizer:
    def __init__(self, task: Task, codec: Codec) -> None:
        self.stopped = False
        self.stop_string = ""  # the stop string that ended it
        self._sampling = sampling = task.sampling
        self._min_indent = sampling.min_indent
        self._indent: int | None = None  # of a later line, while it has only spaces
        self.called_tool = False  # it seems to call a tool; only the reader can say for sure
        self._call_signs = codec.chat.tool_call_markers if task.has_tools else ()
        self._recent = ""
        self._pieces = codec.pieces
        self._marks = codec.chat.special_tokens if task.is_chat else codec.chat.control_tokens
        self.plain = (
            self._marks.to_spellings if sampling.spells_controls else self._marks.to_visible_text
        )
        stops = sampling.stop
        self._stops = [*{*stops, *map(self._marks.to_placeholders, stops)} - {""}]
        self._cut = b""  # the start of a character
        self._held = ""
        self._tokens = self._released_chars = 0
        self._at_line_limit = False
        self._undecided_at: int | None = None  # A match is held until the reader gets past this.
        self._reader = None
        if self._stops and task.stage is not None:
            self._reader = codec.chat.output_parser({name: {} for name in task.tools}, task.stage)
            weakref.finalize(self, self._reader.close)

    @property
    def ended_by_line_limit(self) -> bool:
        """For an answer that has ended: whether `min_indent` or `last_line_s` cut it short."""
        return self._at_line_limit and not self.stop_string

    def add(self, tokens: Sequence[int]) -> str:
        """Returns the text that is now safe to send. A special token comes as its mark."""
        text = "".join(self._add(token) for token in tokens if not self.stopped)
        if self._call_signs and not self.called_tool:
            self._recent = self._recent[-_SIGN_CHARS:] + text
            self.called_tool = any(sign in self._recent for sign in self._call_signs)
        return text

    def _add(self, token: int) -> str:
        self._tokens += 1
        if token in self._sampling.stop_tokens:
            self.stopped = True
            self._at_line_limit = False
            if not self._sampling.include_stop:
                return ""
        mark = self._marks.placeholder_by_token.get(token, "")
        data = self._cut + (b"" if mark else self._pieces[token])
        text, used = codecs.utf_8_decode(data, "replace", bool(mark))
        self._cut = data[used:]
        self._at_line_limit = bool(self._sampling.last_line_s) and "\n" in text and not self.stopped
        if self._min_indent:
            text = self._while_indented(text)
        if not self._stops:
            return text + mark
        self._held += text + mark
        if self._reader is not None:
            self._reader.feed(text + mark)
        return self._release()

    def _release(self) -> str:
        """Give up the held text that comes before any stop string, be it found or possible."""
        held = self._held
        base = self._released_chars
        reader = self._reader
        if reader is not None and reader.classified_chars == self._undecided_at:
            return ""
        safe = len(held) - _held_back(held, self._stops)
        if self._tokens > self._sampling.min_tokens:
            if found := min(self._matches(), default=None):
                at, stop = found
                self.stopped = True
                self.stop_string = self._marks.to_spellings(stop)
                self._held = ""
                return held[: at + len(stop)] if self._sampling.include_stop else held[:at]
            if reader is not None:
                # A match that ends past what the reader has settled may yet be in the text.
                for stop in self._stops:
                    if (
                        at := held.find(
                            stop, max(0, reader.classified_chars - base - len(stop) + 1)
                        )
                    ) >= 0:
                        safe = min(safe, at)
                        self._undecided_at = reader.classified_chars
        self._held = held[safe:]
        self._released_chars = base + safe
        return held[:safe]

    def _matches(self) -> Iterator[tuple[int, str]]:
        """The stop strings that count in the held text, each with its place."""
        base = self._released_chars
        whole = [range(base, base + len(self._held))]
        for span in reversed(whole if self._reader is None else self._reader.content_spans):
            if span.stop <= base:
                return
            for stop in self._stops:
                if (at := self._held.find(stop, max(0, span.start - base), span.stop - base)) >= 0:
                    yield at, stop

    def _while_indented(self, text: str) -> str:
        for at, character in enumerate(text):
            if self._indent is not None and character in " \t":
                self._indent += 1
            elif self._indent is not None and self._indent < self._min_indent:
                self.stopped = self._at_line_limit = True
                return text[:at]
            else:
                self._indent = 0 if character == "\n" else None
        return text

    def finish(self) -> str:
        """What was held back for a stop string that never came. A cut character is dropped."""
        text = ""
        if self._reader is not None and self._held:
            self._reader.feed("", last=True)
            text = self._release()
        text = text + self._held
        self._held = ""
        return text
