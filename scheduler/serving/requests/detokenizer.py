"""Turns an answer's tokens into text, one token at a time, and finds its stop conditions.

The text that is released never holds half a UTF-8 character or any part of a stop string. Text
that could be the start of a stop string is held back until later tokens settle the question.

In a chat, a stop string counts only in the answer's content, and not in its reasoning or its tool
calls. The chat format's output parser tells these apart, so a match also waits for that parser.
"""

from __future__ import annotations

import codecs
import weakref
from collections.abc import Iterator, Sequence

from scheduler.backends.interface import Codec
from scheduler.task import Task

# This much earlier text is searched again for a tool call's marker, which may span several tokens.
_TOOL_MARKER_WINDOW_CHARS = 64


class Detokenizer:
    """The incremental detokenizer of one answer.

    The service has one for each request, to make its text. A replica has another for each request
    that has stop conditions, so that it can end the answer at the very step that meets one.
    """

    def __init__(self, task: Task, codec: Codec) -> None:
        sampling = task.sampling
        self.stopped = False
        self.stop_string = ""  # The stop string that ended the answer, if one did.
        self.called_tool = False  # This is a guess from markers. Only the output parser is sure.
        self._sampling = sampling
        self._token_bytes = codec.pieces
        self._token_count = 0
        self._partial_character = b""

        self._special = codec.chat.special_tokens if task.is_chat else codec.chat.control_tokens
        # This function removes the special tokens' placeholders from a text, or spells them out.
        if sampling.keep_special_tokens:
            self.to_visible_text = self._special.to_spellings
        else:
            self.to_visible_text = self._special.to_visible_text

        self._tool_markers = codec.chat.tool_call_markers if task.tools else ()
        self._recent_text = ""

        self._indent: int | None = None  # This counts a new line's blanks until its first word.
        self._at_line_limit = False

        # A stop string matches whether a special token in it was generated or only spelled out.
        stops = {*sampling.stop, *map(self._special.to_placeholders, sampling.stop)}
        self._stops = list(stops - {""})
        self._held = ""
        self._released_chars = 0
        self._undecided_at: int | None = None  # A match is held until the parser gets past this.
        self._parser = None
        if self._stops and task.stage is not None:
            self._parser = codec.chat.output_parser({name: {} for name in task.tools}, task.stage)
            weakref.finalize(self, self._parser.close)

    @property
    def ended_by_line_limit(self) -> bool:
        """Whether a code completion's limit on indentation or on time cut the answer short."""
        return self._at_line_limit and not self.stop_string

    def add(self, tokens: Sequence[int]) -> str:
        """Detokenizes new tokens, and returns the text that cannot be part of a stop string.

        A special token appears in it as a placeholder character, which `to_visible_text` removes.
        """
        text = "".join(self._add_token(token) for token in tokens if not self.stopped)
        if self._tool_markers and not self.called_tool:
            self._recent_text = self._recent_text[-_TOOL_MARKER_WINDOW_CHARS:] + text
            self.called_tool = any(marker in self._recent_text for marker in self._tool_markers)
        return text

    def finish(self) -> str:
        """Returns the text that was held back as a possible stop string, once the answer ends.

        An incomplete UTF-8 character is dropped.
        """
        text = ""
        if self._parser is not None and self._held:
            self._parser.feed("", last=True)
            text = self._release()
        text += self._held
        self._held = ""
        return text

    def _add_token(self, token: int) -> str:
        sampling = self._sampling
        self._token_count += 1
        if token in sampling.stop_tokens:
            self.stopped = True
            self._at_line_limit = False
            if not sampling.include_stop:
                return ""
        placeholder = self._special.placeholder_by_token.get(token, "")
        data = self._partial_character + (b"" if placeholder else self._token_bytes[token])
        # A special token cannot continue a character, so it flushes any incomplete one.
        text, used_bytes = codecs.utf_8_decode(data, "replace", bool(placeholder))
        self._partial_character = data[used_bytes:]
        self._at_line_limit = bool(sampling.last_line_s) and "\n" in text and not self.stopped
        if sampling.min_indent:
            text = self._cut_at_dedent(text)
        text += placeholder
        if not self._stops:
            return text
        self._held += text
        if self._parser is not None:
            self._parser.feed(text)
        return self._release()

    def _release(self) -> str:
        """Removes and returns the buffered text that is safe to send to the client.

        Text that may begin a stop string stays buffered. A whole stop string ends the answer.
        """
        held = self._held
        parser = self._parser
        if parser is not None and parser.classified_chars == self._undecided_at:
            return ""
        safe_chars = len(held) - _possible_stop_chars(held, self._stops)
        if self._token_count > self._sampling.min_tokens:
            first_match = min(self._stop_matches(), default=None)
            if first_match:
                at, stop = first_match
                self.stopped = True
                self.stop_string = self._special.to_spellings(stop)
                self._held = ""
                return held[: at + len(stop)] if self._sampling.include_stop else held[:at]
            if parser is not None:
                # A match that ends in text that is not yet classified may turn out to be content.
                classified_chars = parser.classified_chars - self._released_chars
                for stop in self._stops:
                    at = held.find(stop, max(0, classified_chars - len(stop) + 1))
                    if at >= 0:
                        safe_chars = min(safe_chars, at)
                        self._undecided_at = parser.classified_chars
        self._held = held[safe_chars:]
        self._released_chars += safe_chars
        return held[:safe_chars]

    def _stop_matches(self) -> Iterator[tuple[int, str]]:
        """Yields (offset, stop string) for the matches in the buffered text.

        Matches in a chat's reasoning or tool calls do not count.
        """
        offset = self._released_chars
        if self._parser is None:
            content_spans = [range(offset, offset + len(self._held))]
        else:
            content_spans = self._parser.content_spans
        for span in reversed(content_spans):
            if span.stop <= offset:
                return
            for stop in self._stops:
                at = self._held.find(stop, max(0, span.start - offset), span.stop - offset)
                if at >= 0:
                    yield at, stop

    def _cut_at_dedent(self, text: str) -> str:
        """Stops the answer at the first line that is indented by less than `min_indent`."""
        for at, character in enumerate(text):
            if self._indent is not None and character in " \t":
                self._indent += 1
            elif self._indent is not None and self._indent < self._sampling.min_indent:
                self.stopped = True
                self._at_line_limit = True
                return text[:at]
            else:
                self._indent = 0 if character == "\n" else None
        return text


def _possible_stop_chars(text: str, stops: Sequence[str]) -> int:
    """Returns how many characters at the end of `text` could be the start of a stop string."""
    longest = 0
    for stop in stops:
        start = text.find(stop[0], max(0, len(text) - len(stop) + 1))
        while start >= 0 and not stop.startswith(text[start:]):
            start = text.find(stop[0], start + 1)
        if start >= 0:
            longest = max(longest, len(text) - start)
    return longest
