"""The tool parser: turns a block of tool calls, in any model family's syntax, into deltas."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping

from scheduler.models.chat.family_spec import JSON_ARGUMENTS, TaggedArguments, ToolCallSyntax
from scheduler.models.chat.json_schema.resolver import ANY_SCHEMA, Schema, SchemaResolver
from scheduler.models.chat.json_schema.value_coercion import coerce_to_json
from scheduler.models.chat.parse.json_arguments import JsonArgumentParser
from scheduler.models.chat.parse.output_deltas import (
    ArgumentsDelta,
    OutputDelta,
    ToolCallEnd,
    ToolCallStart,
)
from scheduler.models.chat.parse.stream_cursor import Incremental, ParseError, StreamCursor
from scheduler.models.chat.parse.tagged_arguments import TaggedArgumentParser
from scheduler.models.chat.special_token_placeholders import PLACEHOLDER

_TOOL_NAME = re.compile(r"[\w.:/-]+")
_STRAY_SEPARATORS = re.compile(r"[\s;,]*")
_ARGUMENTS_KEYS = ("arguments", "parameters")
_HARMONY_CALL = ToolCallSyntax(opener="", head="", closer="<|end|>")
# If an answer is truncated within this many characters of an opener, those are kept as text.
_AMBIGUOUS_OPENER_CHARS = 2


class ToolParser:
    """Parses tool calls from a model's output, and emits their names and JSON arguments.

    Nothing is emitted until a call has a valid name, so until then the parser can backtrack and
    leave the text as content. After the name it is a tool call, whatever follows. Malformed
    arguments are emitted as the model wrote them, so that the client can tell the model.

    A name is valid if the request offers that tool. After an opening tag that is a special token,
    the model surely means a call, so any well-formed name is valid (`any_name`).
    """

    def __init__(
        self, cursor: StreamCursor, tools: Mapping[str, Schema], emit: Callable[[OutputDelta], None]
    ) -> None:
        self.truncated = False  # Whether `max_tokens` ended the answer.
        self._cursor = cursor
        self._tools = tools
        self._emit = emit
        self._in_call = False
        self._has_arguments = False  # Whether the current call has emitted any argument text.

    def parse_calls(self, syntax: ToolCallSyntax) -> Incremental[bool]:
        """Consumes a block of tool calls if one comes next, and returns whether it did."""
        cursor = self._cursor
        start = cursor.position
        opened = (yield from cursor.match_markup(syntax.opener)) is not None
        any_name = bool(PLACEHOLDER.search(cursor.text, start, cursor.position))
        if opened and (yield from self._parse_call(syntax, any_name)):
            yield from self._parse_rest_of_block(syntax, any_name)
        elif (
            opened
            and syntax.opener.endswith("[")
            and (yield from cursor.skip_markup(syntax.closer))
        ):
            pass  # The block is an empty list of calls.
        elif not self._is_truncated_block(syntax, start, opened):
            cursor.position = start
            return False
        if self._truncated_here:
            cursor.position = len(cursor.text)  # Half-written markup must not leak as text.
        return True

    def parse_harmony_call(self, name: str) -> Incremental[bool]:
        """Parses the arguments of a gpt-oss tool call, whose name was in its message's header.

        Returns False, and consumes nothing, if the name is malformed.
        """
        try:
            self._start_call(name, any_name=True)
            yield from self._parse_arguments(name, _HARMONY_CALL)
        except ParseError:
            if not self._in_call:
                return False
            yield from self._emit_malformed_arguments(_HARMONY_CALL)
        self._end_call()
        return True

    @property
    def _truncated_here(self) -> bool:
        """Whether `max_tokens` ended the answer in the middle of what is being parsed."""
        return self.truncated and self._cursor.hit_end

    def _is_truncated_block(self, syntax: ToolCallSyntax, start: int, opened: bool) -> bool:
        """Returns whether `max_tokens` cut a tool call off before its name was complete."""
        if not syntax.opener or not self._truncated_here:
            return False
        return opened or len(self._cursor.text) - start > _AMBIGUOUS_OPENER_CHARS

    def _parse_rest_of_block(self, syntax: ToolCallSyntax, any_name: bool) -> Incremental[None]:
        """Parses any parallel tool calls after the first, and then the tag that closes them."""
        cursor = self._cursor
        while True:
            end_of_call = cursor.position
            yield from cursor.skip_markup(syntax.separator)
            yield from cursor.read_while(_STRAY_SEPARATORS)
            if not (yield from self._parse_call(syntax, any_name)):
                break
        cursor.position = end_of_call
        if syntax.closer and not (yield from cursor.skip_markup(syntax.closer)):
            yield from cursor.skip_markup("} " + syntax.closer)  # Models often add a brace.

    def _parse_call(self, syntax: ToolCallSyntax, any_name: bool) -> Incremental[bool]:
        """Consumes one tool call if one comes next, and returns whether it did."""
        cursor = self._cursor
        start = cursor.position
        try:
            if syntax.is_json_object:
                yield from self._parse_json_object_call(syntax, any_name)
            elif fields := (yield from cursor.match_markup(syntax.head)):
                name = fields["name"]
                self._check_name(name, any_name)
                if (yield from self._arguments_follow(syntax)):
                    self._start_call(name, any_name)
                    yield from self._parse_arguments(name, syntax)
                    yield from cursor.skip_markup(syntax.tail)
        except ParseError:
            if self._in_call:
                yield from self._emit_malformed_arguments(syntax)
        if not self._in_call:
            cursor.position = start
            return False
        self._end_call()
        return True

    def _arguments_follow(self, syntax: ToolCallSyntax) -> Incremental[bool]:
        if isinstance(syntax.arguments, TaggedArguments):
            call_end = syntax.tail or syntax.closer
            return (yield from self._cursor.looking_at(syntax.arguments.head, call_end))
        return (yield from self._cursor.looking_at(syntax.arguments.brackets[0], '"'))

    def _parse_json_object_call(self, syntax: ToolCallSyntax, any_name: bool) -> Incremental[None]:
        """Parses a tool call of the form {"name": ..., "arguments": ...}, in any order of keys.

        Arguments that follow the name are streamed. Arguments that precede it are skipped, and
        parsed again once the name has identified their schema.
        """
        cursor = self._cursor
        skipper = JsonArgumentParser(cursor, SchemaResolver(ANY_SCHEMA), emit=lambda _: None)
        closer = yield from skipper.open_bracket("{")
        name = ""
        arguments_position = None
        while (yield from skipper.has_next_item(closer)):
            key = yield from skipper.parse_key()
            if key == "name":
                name = (yield from skipper.parse_string()) or ""
                self._check_name(name, any_name)
            elif key in _ARGUMENTS_KEYS and name:
                self._start_call(name, any_name)
                yield from self._parse_arguments(name, syntax)
                yield from self._skip_rest_of_object(skipper)
                return
            elif key in _ARGUMENTS_KEYS:
                arguments_position = cursor.position
                yield from skipper.parse_value(ANY_SCHEMA)
            elif key in ("type", "id") or any_name:
                yield from skipper.parse_value(ANY_SCHEMA)
            else:
                raise ParseError  # This is ordinary JSON in the answer's text.
        self._start_call(name, any_name)
        if arguments_position is None:
            self._emit_arguments("{}")
            return
        end = cursor.position
        cursor.position = arguments_position
        yield from self._parse_arguments(name, syntax)
        cursor.position = end

    def _skip_rest_of_object(self, skipper: JsonArgumentParser) -> Incremental[None]:
        """Consumes the keys after a call's arguments. A missing closing brace is tolerated."""
        start = self._cursor.position
        try:
            while (yield from skipper.has_next_item("}")):
                yield from skipper.parse_key()
                yield from skipper.parse_value(ANY_SCHEMA)
        except ParseError:
            self._cursor.position = start

    def _parse_arguments(self, name: str, syntax: ToolCallSyntax) -> Incremental[None]:
        cursor = self._cursor
        schema = self._tools.get(name, ANY_SCHEMA)
        resolver = SchemaResolver(schema)
        notation = syntax.arguments
        if isinstance(notation, TaggedArguments):
            tagged = TaggedArgumentParser(cursor, resolver, self._emit_arguments, syntax, notation)
            yield from tagged.parse_object(schema)
            return
        parser = JsonArgumentParser(cursor, resolver, self._emit_arguments, notation.quote)
        if notation == JSON_ARGUMENTS:
            # Some models put the JSON inside a string, as OpenAI's API does.
            text = yield from parser.parse_string()
            if text is not None:
                self._emit_arguments(coerce_to_json(text or "{}", {"object"}))
                return
        if (yield from cursor.skip_markup("null")):
            self._emit_arguments("{}")
        else:
            yield from parser.parse_object(schema)

    def _emit_malformed_arguments(self, syntax: ToolCallSyntax) -> Incremental[None]:
        """Emits the rest of a tool call verbatim, after its arguments have failed to parse."""
        cursor = self._cursor
        if self._truncated_here:
            cursor.position = len(cursor.text)
            return
        end = syntax.closer.lstrip("]") if syntax.is_json_object else syntax.tail or syntax.closer
        end = end or syntax.separator
        while character := (yield from cursor.read_until(cursor.first_chars(end), self._emit_raw)):
            if (yield from cursor.looking_at(end)):
                if end != syntax.separator:  # A separator is left for the next call to consume.
                    yield from cursor.skip_markup(end)
                return
            cursor.position += 1
            self._emit_raw(character)

    def _check_name(self, name: str, any_name: bool) -> None:
        if name not in self._tools and not (any_name and _TOOL_NAME.fullmatch(name)):
            raise ParseError

    def _start_call(self, name: str, any_name: bool) -> None:
        self._check_name(name, any_name)
        self._in_call = True
        self._has_arguments = False
        self._emit(ToolCallStart(name))

    def _end_call(self) -> None:
        self._in_call = False
        if not self._has_arguments:
            # The call broke off before its arguments. Clients would take an empty string for a
            # valid call with no arguments, so they get invalid JSON instead.
            self._emit_arguments("{")
        if not self._truncated_here:
            self._emit(ToolCallEnd())

    def _emit_arguments(self, text: str) -> None:
        if text:
            self._has_arguments = True
            self._emit(ArgumentsDelta(text))

    def _emit_raw(self, text: str) -> None:
        self._emit_arguments(self._cursor.special_tokens.to_visible_text(text))
