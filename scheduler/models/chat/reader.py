"""Splits a model's answer into thoughts, text and calls, as it streams."""

from __future__ import annotations

import re
from collections.abc import Mapping
from enum import Enum, auto
from functools import partial

from scheduler.models.chat.calls import CallReader
from scheduler.models.chat.cursor import Cursor, Waiting
from scheduler.models.chat.family import Calls, Family
from scheduler.models.chat.marks import Marks
from scheduler.models.chat.parts import Arguments, CallStart, Kind, Part, Text
from scheduler.models.chat.schemas import Schema

_RECIPIENT = re.compile(r"to=(functions\.)?([^\s<]+)")
_CHANNEL_CALL = Calls("", "", closer="<|end|>")


class Stage(Enum):
    """Where the prompt leaves off."""

    OPEN = auto()  # the model may begin a thought
    THINKING = auto()
    THOUGHT = auto()  # a thought has been closed
    ANSWERING = auto()  # inside the family's `answer`
    CONTINUING = auto()  # in the middle of the answer's text


class Reader:
    """However the text is cut into pieces, the parts add up to the same."""

    def __init__(
        self,
        family: Family,
        marks: Marks,
        tools: Mapping[str, Schema],
        stage: Stage,
        spaced: bool,
        spells_controls: bool,
    ) -> None:
        self.thinking = stage is Stage.THINKING
        # These are positions in all that has been fed. Before `settled`, whatever lies in none of
        # the `text_spans` is a thought, a call or markup. The rest cannot be told yet.
        self.text_spans: list[range] = []
        self.settled = self._text_end = 0
        self._family, self._marks = family, marks
        self._unmarked = marks.spelled if spells_controls else marks.plain
        self._cursor = Cursor(marks)
        self._calls = CallReader(self._cursor, tools, self._add)
        self._drafts = CallReader(self._cursor, tools, lambda _: None)
        self._tools = tools
        self._syntaxes = family.calls if tools else ()
        self._openers = [calls.opener for calls in self._syntaxes if calls.opener]
        self._parts: list[Part] = []
        # Whitespace next to markup belongs to the markup.
        self._space, self._after_markup = "", stage not in (Stage.OPEN, Stage.CONTINUING)
        self._steps = self._channels(stage) if family.channels else self._turn(stage, spaced)

    def advance(self, text: str) -> None:
        """`text` has marks. Its parts come with the next `feed`."""
        self._cursor.text += text
        next(self._steps, None)

    def feed(self, text: str, last: bool = False, cut: bool = False) -> list[Part]:
        """`cut` says that the cap ended it, and not the model."""
        self.advance(text)
        if last:
            self._cursor.ended, self._calls.cut = True, cut
            next(self._steps, None)
        parts, self._parts = self._parts, []
        return parts

    def close(self) -> None:
        """Break its reference cycles, so that its text is freed without a garbage collection."""
        self._steps.close()
        del self._calls

    def _add(self, part: Part) -> None:
        if isinstance(part, CallStart):
            self._markup()
        elif not isinstance(part, Text) or part.kind == "reasoning":
            self.settled = self._cursor.at
        before = self._parts[-1] if self._parts else None
        if isinstance(part, Arguments) and isinstance(before, Arguments):
            self._parts[-1] = Arguments(before.text + part.text)
        elif isinstance(part, Text) and isinstance(before, Text) and before.kind == part.kind:
            self._parts[-1] = Text(part.kind, before.text + part.text)
        else:
            self._parts.append(part)

    def _markup(self) -> None:
        self._space, self._after_markup, self.settled = "", True, self._cursor.at

    def _extend_text_span(self, text: str, hold_space: bool) -> None:
        """`text` ends at the cursor. Whitespace that may belong to markup stays out of the span."""
        end = self._cursor.at
        text = text.lstrip() if self._after_markup else text
        start = end - len(text)
        if start != self._text_end or not self.text_spans:
            self.text_spans.append(range(start, start))
        self._text_end = end
        if not hold_space or text.strip():
            self.settled = start + len(text.rstrip()) if hold_space else end
            self.text_spans[-1] = range(self.text_spans[-1].start, self.settled)

    def _say(self, kind: Kind, text: str, hold_space: bool = True) -> None:
        if kind == "content":
            self._extend_text_span(text, hold_space)
        text = self._space + self._unmarked(text)
        if self._after_markup:
            text = text.lstrip()
            self._after_markup = not text
        shown = text.rstrip() if hold_space else text
        self._space = text[len(shown) :]
        if shown:
            self._add(Text(kind, shown))

    def _skip(self, form: str) -> Waiting[bool]:
        if found := (yield from self._cursor.skip(form)):
            self._markup()
        return found

    def _turn(self, stage: Stage, spaced: bool) -> Waiting[None]:
        family = self._family
        if stage is Stage.CONTINUING:
            yield from self._content([family.ending, *(family.answer or ())[1:]])
            return
        if spaced:
            yield from self._cursor.take(" ")
        while True:
            if self.thinking or (yield from self._skip(family.thought.open)):
                yield from self._thought()
            elif not (yield from self._skip(family.thought.close)):
                break
        closers = [family.ending]
        if family.answer and (
            stage is Stage.ANSWERING or (yield from self._skip(family.answer.open))
        ):
            closers.append(family.answer.close)
        for calls in self._syntaxes:
            if not calls.opener and (yield from self._calls.run(calls)):
                break
        yield from self._content(closers)

    def _thought(self) -> Waiting[None]:
        cursor, (opener, closer) = self._cursor, self._family.thought
        say = partial(self._say, "reasoning")
        self.thinking = True
        yield from cursor.skip(opener)  # a model may repeat the one that its template wrote
        while character := (yield from cursor.until(cursor.first(closer, *self._openers), say)):
            if (yield from self._skip(closer)):
                break
            if (yield from self._ends_in_calls()) and (yield from self._run_of_calls()):
                break
            cursor.at += 1
            say(character)
        self.thinking = False
        self._markup()

    def _ends_in_calls(self) -> Waiting[bool]:
        """Some models go from a thought straight to their calls. Calls that more follows were a
        draft."""
        cursor, start, ends = self._cursor, self._cursor.at, False
        if not (yield from cursor.sees(*self._openers)):
            return False
        self.thinking = False
        for calls in self._syntaxes:
            if calls.opener and (yield from self._drafts.run(calls)):
                ends = not (yield from cursor.spaces()) and not self._calls.cut
                break
        cursor.at, cursor.ran_out, self.thinking = start, False, not ends
        return ends

    def _run_of_calls(self) -> Waiting[bool]:
        for calls in self._syntaxes:
            if calls.opener and (yield from self._calls.run(calls)):
                self._markup()
                return True
        return False

    def _content(self, closers: list[str]) -> Waiting[None]:
        cursor, family = self._cursor, self._family
        opener = family.thought.open
        if family.thinks_anywhere:  # then a stray half of a thought's markup is no text either
            closers = [*closers, family.thought.close, opener[: opener.index(">") + 1]]
        starts = cursor.first(*closers, *self._openers)
        say = partial(self._say, "content", hold_space=bool(starts))
        while character := (yield from cursor.until(starts, say)):
            if family.thinks_anywhere and (yield from self._skip(opener)):
                yield from self._thought()
                continue
            for closer in closers:
                if (yield from self._skip(closer)):
                    break
            else:
                if not (yield from self._run_of_calls()):
                    cursor.at += 1
                    say(character)
                elif (yield from self._skip(opener)):
                    yield from self._thought()
        self._say("content", "", hold_space=False)

    def _channels(self, stage: Stage) -> Waiting[None]:
        """Each message has a header, which names its channel and perhaps a tool."""
        cursor, spoken = self._cursor, set[Kind]()
        if stage in (Stage.THINKING, Stage.CONTINUING):
            begun: Kind = "reasoning" if self.thinking else "content"
            spoken.add(begun)
            yield from self._message(begun)
        while (yield from cursor.spaces()):
            header: list[str] = []
            if (yield from cursor.sees("<|start|>", "<|channel|>", "<|constrain|>", "to=")):
                yield from cursor.through("<|message|>", header.append)
            heading = self._marks.spelled("".join(header))
            recipient = _RECIPIENT.search(heading)
            name = recipient[2] if recipient else ""
            ours = name in self._tools or (self._tools and recipient and recipient[1])
            if ours and (yield from self._named(name)):
                continue
            # What it says to a tool that nobody offered is not for the user.
            aside = "<|channel|>analysis" in heading or name not in ("", "assistant", "user")
            kind: Kind = "reasoning" if aside else "content"
            self.thinking = kind == "reasoning" and not recipient
            self._space, self._after_markup = "\n\n" * (kind in spoken), False
            spoken.add(kind)
            yield from self._message(kind)

    def _message(self, kind: Kind) -> Waiting[None]:
        if not (yield from self._cursor.through("<|end|>", partial(self._say, kind))):
            self._say(kind, "", hold_space=False)
        self.thinking = False

    def _named(self, name: str) -> Waiting[bool]:
        cursor = self._cursor
        if not (yield from cursor.spaces()):
            return False
        called = yield from self._calls.named(name, _CHANNEL_CALL)
        yield from cursor.skip("<|end|>")
        return called
