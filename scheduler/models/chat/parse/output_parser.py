"""The reasoning parser: splits a streamed answer into reasoning, content and tool calls.

There are two layouts. Most models write optional reasoning between tags, and then content that may
hold blocks of tool calls. gpt-oss writes OpenAI's Harmony format: a series of messages, each with a
header that names its channel.
"""

from __future__ import annotations

import re
from collections.abc import Mapping
from enum import Enum, auto
from functools import partial

from scheduler.models.chat.family_spec import ModelFamily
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
from scheduler.models.chat.special_token_placeholders import SpecialTokens

_HARMONY_HEADER_STARTS = ("<|start|>", "<|channel|>", "<|constrain|>", "to=")
_HARMONY_RECIPIENT = re.compile(r"to=(?P<namespace>functions\.)?(?P<name>[^\s<]+)")


class AnswerStage(Enum):
    """Where generation begins: before, inside or after the reasoning, by how the prompt ends."""

    START = auto()  # The prompt has written nothing, so the model may open its reasoning.
    IN_REASONING = auto()  # The prompt has opened the reasoning.
    AFTER_REASONING = auto()  # The prompt has closed the reasoning.
    IN_ANSWER_TAGS = auto()  # The prompt has opened the family's `answer_tags`.
    IN_TEXT = auto()  # The prompt ends in the middle of the answer's content.


class OutputParser:
    """Parses one answer as it streams, into deltas of reasoning, content and tool calls.

    The deltas add up to the same result however the text is cut into pieces. Text is held back only
    while it could still be a tag such as <think>. Whitespace next to a tag is dropped with the tag.
    """

    def __init__(
        self,
        family: ModelFamily,
        special_tokens: SpecialTokens,
        tools: Mapping[str, Schema],
        stage: AnswerStage,
        has_space_prefix: bool,
        keep_special_tokens: bool,
    ) -> None:
        self.in_reasoning = stage is AnswerStage.IN_REASONING
        # Stop strings apply only to content, so the detokenizer needs to know where that is. Of the
        # first `classified_chars` characters fed, those in `content_spans` are content, and the
        # others are reasoning, tool calls or markup. Later characters are still undecided.
        self.content_spans: list[range] = []
        self.classified_chars = 0
        self._content_end = 0  # The end of the latest content, with its trailing whitespace.

        self._family = family
        self._tools = tools
        self._call_syntaxes = family.call_syntaxes if tools else ()
        self._call_openers = [syntax.opener for syntax in self._call_syntaxes if syntax.opener]
        self._to_client_text = (
            special_tokens.to_spellings if keep_special_tokens else special_tokens.to_visible_text
        )
        self._cursor = StreamCursor(special_tokens)
        self._tool_parser = ToolParser(self._cursor, tools, self._add_delta)
        self._lookahead_tool_parser = ToolParser(self._cursor, tools, emit=lambda _: None)

        self._deltas: list[OutputDelta] = []
        self._held_space = ""  # Trailing whitespace, which is sent only if more text follows it.
        self._after_markup = stage not in (AnswerStage.START, AnswerStage.IN_TEXT)
        if family.has_channels:
            self._parsing = self._parse_harmony_answer(stage)
        else:
            self._parsing = self._parse_answer(stage, has_space_prefix)

    def advance(self, text: str) -> None:
        """Parses the next piece of output, and keeps its deltas for the next call of `feed`."""
        self._cursor.text += text
        next(self._parsing, None)

    def feed(self, text: str, last: bool = False, cut: bool = False) -> list[OutputDelta]:
        """Parses the next piece of output, and returns all the deltas that are ready.

        In `text`, each special token must appear as the one placeholder character that
        `SpecialTokens` assigns to it. `last` marks the end of the answer, and `cut` says that
        `max_tokens` ended it rather than the model.
        """
        self.advance(text)
        if last:
            self._cursor.ended = True
            self._tool_parser.truncated = cut
            next(self._parsing, None)
        deltas = self._deltas
        self._deltas = []
        return deltas

    def close(self) -> None:
        """Breaks the parser's reference cycles, so that it is freed without garbage collection."""
        self._parsing.close()
        del self._tool_parser

    # The usual layout: reasoning between tags, and then content and tool calls.

    def _parse_answer(self, stage: AnswerStage, has_space_prefix: bool) -> Incremental[None]:
        family = self._family
        in_answer_tags = stage in (AnswerStage.IN_ANSWER_TAGS, AnswerStage.IN_TEXT)
        if stage is not AnswerStage.IN_TEXT:
            if has_space_prefix:
                yield from self._cursor.skip_literal(" ")
            while True:
                if self.in_reasoning or (yield from self._drop_markup(family.reasoning_tags.open)):
                    yield from self._parse_reasoning()
                elif not (yield from self._drop_markup(family.reasoning_tags.close)):
                    break
            if family.answer_tags and not in_answer_tags:
                in_answer_tags = yield from self._drop_markup(family.answer_tags.open)
            # Tool calls that have no opener are recognized only here, before any content.
            for syntax in self._call_syntaxes:
                if not syntax.opener and (yield from self._tool_parser.parse_calls(syntax)):
                    break
        markups_to_drop = [family.turn_suffix]
        if family.answer_tags and in_answer_tags:
            markups_to_drop.append(family.answer_tags.close)
        yield from self._parse_content(markups_to_drop)

    def _parse_reasoning(self) -> Incremental[None]:
        """Emits the model's reasoning text, up to its closing tag.

        If the model omits that tag and ends its answer with tool calls, the reasoning ends at
        those.
        """
        cursor = self._cursor
        tags = self._family.reasoning_tags
        emit = partial(self._emit_text, "reasoning")
        stops = cursor.first_chars(tags.close, *self._call_openers)
        self.in_reasoning = True
        yield from cursor.skip_markup(tags.open)  # A model may repeat the tag that the prompt has.
        while character := (yield from cursor.read_until(stops, emit)):
            if (yield from self._drop_markup(tags.close)):
                break
            if (yield from self._only_calls_remain()) and (yield from self._parse_call_block()):
                break
            cursor.position += 1
            emit(character)
        self.in_reasoning = False
        self._note_markup()

    def _only_calls_remain(self) -> Incremental[bool]:
        """Looks ahead from inside reasoning, and returns whether tool calls end the answer here.

        Some models go straight from reasoning to their calls, without the closing tag. But if any
        text follows the calls, the model was only thinking about them, and they stay reasoning.
        """
        cursor = self._cursor
        start = cursor.position
        if not (yield from cursor.looking_at(*self._call_openers)):
            return False
        self.in_reasoning = False  # A reasoning budget must not interrupt what may be a real call.
        ends_answer = False
        for syntax in self._call_syntaxes:
            if syntax.opener and (yield from self._lookahead_tool_parser.parse_calls(syntax)):
                next_character = yield from cursor.skip_spaces()
                ends_answer = not next_character and not self._tool_parser.truncated
                break
        cursor.position = start
        cursor.hit_end = False
        self.in_reasoning = not ends_answer
        return ends_answer

    def _parse_content(self, markups_to_drop: list[str]) -> Incremental[None]:
        """Emits the rest of the answer as content, except for tool calls and later reasoning."""
        cursor = self._cursor
        family = self._family
        reasoning_start, reasoning_end = family.reasoning_tags
        if family.reasons_anywhere:
            # Such a model also leaves stray parts of its reasoning tags, which are not content.
            first_tag = reasoning_start[: reasoning_start.index(">") + 1]
            markups_to_drop = [*markups_to_drop, reasoning_end, first_tag]
        stops = cursor.first_chars(*markups_to_drop, *self._call_openers)
        emit = partial(self._emit_text, "content", hold_space=bool(stops))
        while character := (yield from cursor.read_until(stops, emit)):
            if family.reasons_anywhere and (yield from self._drop_markup(reasoning_start)):
                yield from self._parse_reasoning()
            elif (yield from self._drop_markup(*markups_to_drop)):
                continue
            elif (yield from self._parse_call_block()):
                if (yield from self._drop_markup(reasoning_start)):
                    yield from self._parse_reasoning()
            else:
                cursor.position += 1
                emit(character)
        self._flush_held_space("content")

    def _parse_call_block(self) -> Incremental[bool]:
        """Parses a block of tool calls if its opening tag comes next, and says whether it did."""
        for syntax in self._call_syntaxes:
            if syntax.opener and (yield from self._tool_parser.parse_calls(syntax)):
                self._note_markup()
                return True
        return False

    def _drop_markup(self, *markups: str) -> Incremental[bool]:
        """Skips whichever of the given tags comes next in the output, and says whether one did."""
        for markup in markups:
            if (yield from self._cursor.skip_markup(markup)):
                self._note_markup()
                return True
        return False

    # The Harmony layout of gpt-oss.

    def _parse_harmony_answer(self, stage: AnswerStage) -> Incremental[None]:
        """Parses gpt-oss's output: Harmony messages that each hold reasoning, content or a call."""
        kinds_seen: set[TextKind] = set()
        kind: TextKind
        if stage in (AnswerStage.IN_REASONING, AnswerStage.IN_TEXT):
            kind = "reasoning" if self.in_reasoning else "content"
            kinds_seen.add(kind)
            yield from self._parse_harmony_text(kind)
        while (yield from self._cursor.skip_spaces()):
            header = yield from self._read_harmony_header()
            recipient = _HARMONY_RECIPIENT.search(header)
            name = recipient["name"] if recipient else ""
            is_function = bool(self._tools and recipient and recipient["namespace"])
            if (is_function or name in self._tools) and (yield from self._parse_harmony_call(name)):
                continue
            # A message to a tool that the request did not offer is not meant for the user.
            is_for_user = "<|channel|>analysis" not in header and name in ("", "assistant", "user")
            kind = "content" if is_for_user else "reasoning"
            self.in_reasoning = kind == "reasoning" and not recipient
            self._held_space = "\n\n" if kind in kinds_seen else ""
            self._after_markup = False
            kinds_seen.add(kind)
            yield from self._parse_harmony_text(kind)

    def _read_harmony_header(self) -> Incremental[str]:
        """Consumes and returns a Harmony message's header, or "" if the model wrote none."""
        cursor = self._cursor
        pieces: list[str] = []
        if (yield from cursor.looking_at(*_HARMONY_HEADER_STARTS)):
            yield from cursor.read_through("<|message|>", pieces.append)
        return cursor.special_tokens.to_spellings("".join(pieces))

    def _parse_harmony_text(self, kind: TextKind) -> Incremental[None]:
        if not (yield from self._cursor.read_through("<|end|>", partial(self._emit_text, kind))):
            self._flush_held_space(kind)
        self.in_reasoning = False

    def _parse_harmony_call(self, name: str) -> Incremental[bool]:
        if not (yield from self._cursor.skip_spaces()):
            return False
        is_call = yield from self._tool_parser.parse_harmony_call(name)
        yield from self._cursor.skip_markup("<|end|>")
        return is_call

    # The output of both layouts.

    def _emit_text(self, kind: TextKind, text: str, hold_space: bool = True) -> None:
        """Queues the reasoning or content that was just read as a delta for the client.

        With `hold_space`, trailing whitespace is kept back, to be dropped if a tag follows it.
        """
        if kind == "content":
            self._extend_content_span(text, hold_space)
        text = self._held_space + self._to_client_text(text)
        if self._after_markup:
            text = text.lstrip()
            self._after_markup = not text
        ready = text.rstrip() if hold_space else text
        self._held_space = text[len(ready) :]
        if ready:
            self._add_delta(TextDelta(kind, ready))

    def _flush_held_space(self, kind: TextKind) -> None:
        self._emit_text(kind, "", hold_space=False)

    def _extend_content_span(self, text: str, hold_space: bool) -> None:
        """Records which characters of the raw output the content just read, `text`, occupies.

        Stop strings are matched only within content. With `hold_space`, trailing whitespace is left
        out for now, since it is dropped if a tag follows.
        """
        end = self._cursor.position
        if self._after_markup:
            text = text.lstrip()
        start = end - len(text)
        if start != self._content_end or not self.content_spans:
            self.content_spans.append(range(start, start))
        self._content_end = end
        if not hold_space or text.strip():
            self.classified_chars = start + len(text.rstrip()) if hold_space else end
            self.content_spans[-1] = range(self.content_spans[-1].start, self.classified_chars)

    def _note_markup(self) -> None:
        """Records that a tag has just been read, so that the whitespace around it is dropped."""
        self._held_space = ""
        self._after_markup = True
        self.classified_chars = self._cursor.position

    def _add_delta(self, delta: OutputDelta) -> None:
        """Queues a delta for `feed` to return, joined to the previous one if of the same kind."""
        if isinstance(delta, ToolCallStart):
            self._note_markup()
        elif not isinstance(delta, TextDelta) or delta.kind == "reasoning":
            self.classified_chars = self._cursor.position
        last = self._deltas[-1] if self._deltas else None
        if isinstance(delta, ArgumentsDelta) and isinstance(last, ArgumentsDelta):
            self._deltas[-1] = ArgumentsDelta(last.text + delta.text)
        elif (
            isinstance(delta, TextDelta) and isinstance(last, TextDelta) and last.kind == delta.kind
        ):
            self._deltas[-1] = TextDelta(delta.kind, last.text + delta.text)
        else:
            self._deltas.append(delta)
