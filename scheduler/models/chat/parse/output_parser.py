"""Splits a model's answer into thoughts, text and calls, as it streams."""

from __future__ import annotations

import re
from collections.abc import Mapping
from enum import Enum, auto
from functools import partial

from scheduler.models.chat.family_spec import ModelFamily, ToolCallSyntax
from scheduler.models.chat.json_schema.resolver import Schema
from scheduler.models.chat.parse.output_deltas import (
    ArgumentsDelta,
    OutputDelta,
    TextDelta,
    TextKind,
    ToolCallStart,
)
from scheduler.models.chat.parse.stream_cursor import Incremental, StreamCursor
from scheduler.models.chat.parse.tool_parser import ToolParser
from scheduler.models.chat.special_tokens import SpecialTokens

_RECIPIENT = re.compile(r"to=(functions\.)?([^\s<]+)")
_CHANNEL_CALL = ToolCallSyntax("", "", closer="<|end|>")


class AnswerStage(Enum):
    """Where the prompt leaves off."""

    START = auto()  # the model may begin a thought
    IN_REASONING = auto()
    AFTER_REASONING = auto()  # a thought has been closed
    IN_ANSWER_TAGS = auto()  # inside the family's `answer`
    IN_TEXT = auto()  # in the middle of the answer's text


class OutputParser:
    """However the text is cut into pieces, the parts add up to the same."""

    def __init__(
        self,
        family: ModelFamily,
        marks: SpecialTokens,
        tools: Mapping[str, Schema],
        stage: AnswerStage,
        spaced: bool,
        spells_controls: bool,
    ) -> None:
        self.in_reasoning = stage is AnswerStage.IN_REASONING
        # These are positions in all that has been fed. Before `settled`, whatever lies in none of
        # the `text_spans` is a thought, a call or markup. The rest cannot be told yet.
        self.content_spans: list[range] = []
        self.classified_chars = self._text_end = 0
        self._family = family
        self._marks = marks
        self._unmarked = marks.to_spellings if spells_controls else marks.to_visible_text
        self._cursor = StreamCursor(marks)
        self._calls = ToolParser(self._cursor, tools, self._add)
        self._drafts = ToolParser(self._cursor, tools, lambda _: None)
        self._tools = tools
        self._syntaxes = family.call_syntaxes if tools else ()
        self._openers = [calls.opener for calls in self._syntaxes if calls.opener]
        self._parts: list[OutputDelta] = []
        # Whitespace next to markup belongs to the markup.
        self._space = ""
        self._after_markup = stage not in (AnswerStage.START, AnswerStage.IN_TEXT)
        self._steps = self._channels(stage) if family.has_channels else self._turn(stage, spaced)

    def advance(self, text: str) -> None:
        """`text` has marks. Its parts come with the next `feed`."""
        self._cursor.text += text
        next(self._steps, None)

    def feed(self, text: str, last: bool = False, cut: bool = False) -> list[OutputDelta]:
        """`cut` says that the cap ended it, and not the model."""
        self.advance(text)
        if last:
            self._cursor.ended = True
            self._calls.truncated = cut
            next(self._steps, None)
        parts = self._parts
        self._parts = []
        return parts

    def close(self) -> None:
        """Break its reference cycles, so that its text is freed without a garbage collection."""
        self._steps.close()
        del self._calls

    def _add(self, part: OutputDelta) -> None:
        if isinstance(part, ToolCallStart):
            self._markup()
        elif not isinstance(part, TextDelta) or part.kind == "reasoning":
            self.classified_chars = self._cursor.position
        before = self._parts[-1] if self._parts else None
        if isinstance(part, ArgumentsDelta) and isinstance(before, ArgumentsDelta):
            self._parts[-1] = ArgumentsDelta(before.text + part.text)
        elif (
            isinstance(part, TextDelta)
            and isinstance(before, TextDelta)
            and before.kind == part.kind
        ):
            self._parts[-1] = TextDelta(part.kind, before.text + part.text)
        else:
            self._parts.append(part)

    def _markup(self) -> None:
        self._space = ""
        self._after_markup = True
        self.classified_chars = self._cursor.position

    def _extend_text_span(self, text: str, hold_space: bool) -> None:
        """`text` ends at the cursor. Whitespace that may belong to markup stays out of the span."""
        end = self._cursor.position
        text = text.lstrip() if self._after_markup else text
        start = end - len(text)
        if start != self._text_end or not self.content_spans:
            self.content_spans.append(range(start, start))
        self._text_end = end
        if not hold_space or text.strip():
            self.classified_chars = start + len(text.rstrip()) if hold_space else end
            self.content_spans[-1] = range(self.content_spans[-1].start, self.classified_chars)

    def _say(self, kind: TextKind, text: str, hold_space: bool = True) -> None:
        if kind == "content":
            self._extend_text_span(text, hold_space)
        text = self._space + self._unmarked(text)
        if self._after_markup:
            text = text.lstrip()
            self._after_markup = not text
        shown = text.rstrip() if hold_space else text
        self._space = text[len(shown) :]
        if shown:
            self._add(TextDelta(kind, shown))

    def _skip(self, form: str) -> Incremental[bool]:
        if found := (yield from self._cursor.skip_markup(form)):
            self._markup()
        return found

    def _turn(self, stage: AnswerStage, spaced: bool) -> Incremental[None]:
        family = self._family
        if stage is AnswerStage.IN_TEXT:
            yield from self._content([family.turn_suffix, *(family.answer_tags or ())[1:]])
            return
        if spaced:
            yield from self._cursor.skip_literal(" ")
        while True:
            if self.in_reasoning or (yield from self._skip(family.reasoning_tags.open)):
                yield from self._thought()
            elif not (yield from self._skip(family.reasoning_tags.close)):
                break
        closers = [family.turn_suffix]
        if family.answer_tags and (
            stage is AnswerStage.IN_ANSWER_TAGS or (yield from self._skip(family.answer_tags.open))
        ):
            closers.append(family.answer_tags.close)
        for calls in self._syntaxes:
            if not calls.opener and (yield from self._calls.parse_calls(calls)):
                break
        yield from self._content(closers)

    def _thought(self) -> Incremental[None]:
        cursor, (opener, closer) = self._cursor, self._family.reasoning_tags
        say = partial(self._say, "reasoning")
        self.in_reasoning = True
        yield from cursor.skip_markup(opener)  # a model may repeat the one that its template wrote
        while character := (
            yield from cursor.read_until(cursor.first_chars(closer, *self._openers), say)
        ):
            if (yield from self._skip(closer)):
                break
            if (yield from self._ends_in_calls()) and (yield from self._run_of_calls()):
                break
            cursor.position += 1
            say(character)
        self.in_reasoning = False
        self._markup()

    def _ends_in_calls(self) -> Incremental[bool]:
        """Some models go from a thought straight to their calls. Calls that more follows were a
        draft."""
        cursor = self._cursor
        start = self._cursor.position
        ends = False
        if not (yield from cursor.looking_at(*self._openers)):
            return False
        self.in_reasoning = False
        for calls in self._syntaxes:
            if calls.opener and (yield from self._drafts.parse_calls(calls)):
                ends = not (yield from cursor.skip_spaces()) and not self._calls.truncated
                break
        cursor.position = start
        cursor.hit_end = False
        self.in_reasoning = not ends
        return ends

    def _run_of_calls(self) -> Incremental[bool]:
        for calls in self._syntaxes:
            if calls.opener and (yield from self._calls.parse_calls(calls)):
                self._markup()
                return True
        return False

    def _content(self, closers: list[str]) -> Incremental[None]:
        cursor = self._cursor
        family = self._family
        opener = family.reasoning_tags.open
        if family.reasons_anywhere:  # then a stray half of a thought's markup is no text either
            closers = [*closers, family.reasoning_tags.close, opener[: opener.index(">") + 1]]
        starts = cursor.first_chars(*closers, *self._openers)
        say = partial(self._say, "content", hold_space=bool(starts))
        while character := (yield from cursor.read_until(starts, say)):
            if family.reasons_anywhere and (yield from self._skip(opener)):
                yield from self._thought()
                continue
            for closer in closers:
                if (yield from self._skip(closer)):
                    break
            else:
                if not (yield from self._run_of_calls()):
                    cursor.position += 1
                    say(character)
                elif (yield from self._skip(opener)):
                    yield from self._thought()
        self._say("content", "", hold_space=False)

    def _channels(self, stage: AnswerStage) -> Incremental[None]:
        """Each message has a header, which names its channel and perhaps a tool."""
        cursor = self._cursor
        spoken = set[TextKind]()
        if stage in (AnswerStage.IN_REASONING, AnswerStage.IN_TEXT):
            begun: TextKind = "reasoning" if self.in_reasoning else "content"
            spoken.add(begun)
            yield from self._message(begun)
        while (yield from cursor.skip_spaces()):
            header: list[str] = []
            if (yield from cursor.looking_at("<|start|>", "<|channel|>", "<|constrain|>", "to=")):
                yield from cursor.read_through("<|message|>", header.append)
            heading = self._marks.to_spellings("".join(header))
            recipient = _RECIPIENT.search(heading)
            name = recipient[2] if recipient else ""
            ours = name in self._tools or (self._tools and recipient and recipient[1])
            if ours and (yield from self._named(name)):
                continue
            # What it says to a tool that nobody offered is not for the user.
            aside = "<|channel|>analysis" in heading or name not in ("", "assistant", "user")
            kind: TextKind = "reasoning" if aside else "content"
            self.in_reasoning = kind == "reasoning" and not recipient
            self._space = "\n\n" * (kind in spoken)
            self._after_markup = False
            spoken.add(kind)
            yield from self._message(kind)

    def _message(self, kind: TextKind) -> Incremental[None]:
        if not (yield from self._cursor.read_through("<|end|>", partial(self._say, kind))):
            self._say(kind, "", hold_space=False)
        self.in_reasoning = False

    def _named(self, name: str) -> Incremental[bool]:
        cursor = self._cursor
        if not (yield from cursor.skip_spaces()):
            return False
        called = yield from self._calls.parse_named_call(name, _CHANNEL_CALL)
        yield from cursor.skip_markup("<|end|>")
        return called
