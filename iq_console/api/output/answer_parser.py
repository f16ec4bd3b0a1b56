"""Parses one answer's streamed text into content, reasoning and tool calls, as its request asks.

The model family's own syntax is handled by the parser in `scheduler/models/chat`. This module adds
what the request decides: ids for tool calls, strict schemas, and where reasoning is shown.
"""

from __future__ import annotations

import weakref
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import anyio
import msgspec

from iq_console.api.errors import ApiError
from iq_console.api.http.json_decoding import decode_json_object
from iq_console.api.output.strict_tool_calls import find_violation
from scheduler.models.chat.family_spec import THINK_TAGS
from scheduler.models.chat.json_schema.resolver import Schema
from scheduler.models.chat.parse.output_deltas import (
    ArgumentsDelta,
    OutputDelta,
    TextDelta,
    TextKind,
    ToolCallEnd,
    ToolCallStart,
)
from scheduler.models.chat.parse.output_parser import AnswerStage
from scheduler.models.chat.render_and_parse import ChatFormat

# Reasoning is returned in a field of its own, in the content between <think> tags, or not at all.
ReasoningFormat = Literal["separate", "inline", "hidden"]


@dataclass(frozen=True)
class ParseOptions:
    """Says how a request's output is split into content, reasoning and tool calls.

    By default it is all plain text.
    """

    # This is where in the chat format the prompt leaves off. With None, nothing is parsed.
    stage: AnswerStage | None = None
    tools: dict[str, Schema] = field(default_factory=dict)  # These are the callable tools.
    strict_tools: frozenset[str] = frozenset()  # Their calls are validated against their schemas.
    single_tool_call: bool = False  # Any tool call after the first is dropped.
    echo: str = ""  # This text is returned in front of the answer.
    keep_special_tokens: bool = False
    reasoning_format: ReasoningFormat = "separate"


class AnswerParser:
    """Splits one answer's text into content, reasoning and tool calls, as its tokens arrive."""

    def __init__(
        self, options: ParseOptions, chat_format: ChatFormat, call_ids: Iterator[str]
    ) -> None:
        self.tool_call_count = 0
        self.reasoning_tokens = 0
        self._options = options
        self._call_ids = call_ids
        self._unsent_echo = options.echo
        self._supports_reasoning = chat_format.supports_reasoning
        self._in_think_tags = False
        self._call_name = ""
        self._call_arguments = ""
        self._parser = None
        if options.stage is not None:
            self._parser = chat_format.output_parser(
                options.tools, options.stage, options.keep_special_tokens
            )
            # The parser is in a reference cycle with its generator until it is closed.
            weakref.finalize(self, self._parser.close)

    async def parse(
        self, token_texts: Sequence[str], finish_reason: str | None
    ) -> list[OutputDelta]:
        """Returns the content, reasoning and pieces of tool calls in an answer's next tokens.

        `finish_reason` is None until the last tokens. A tool call that breaks its strict schema
        raises a 500.
        """
        parts: list[OutputDelta] = []
        if self._unsent_echo:
            parts.append(TextDelta("content", self._unsent_echo))
            self._unsent_echo = ""
        text = "".join(token_texts)
        parser = self._parser
        if parser is None:
            if text:
                parts.append(TextDelta("content", text))
            return parts

        if self._supports_reasoning:
            # The tokens are fed one by one, to count those that are reasoning or its tags.
            for token_text in token_texts:
                was_reasoning = parser.in_reasoning
                parser.advance(token_text)
                if was_reasoning or parser.in_reasoning:
                    self.reasoning_tokens += 1
            text = ""

        options = self._options
        is_last = finish_reason is not None
        for part in parser.feed(text, last=is_last, cut=finish_reason == "length"):
            if isinstance(part, ToolCallStart):
                part = ToolCallStart(part.name, next(self._call_ids))
                self.tool_call_count += 1
                self._call_name = part.name
                self._call_arguments = ""
            is_extra_call = options.single_tool_call and self.tool_call_count > 1
            if is_extra_call and not isinstance(part, TextDelta):
                continue
            if isinstance(part, ArgumentsDelta):
                self._call_arguments += part.text
            elif isinstance(part, ToolCallEnd) and self._call_name in options.strict_tools:
                await self._validate_strict_call()
            parts += self._apply_reasoning_format(part)
        if self._in_think_tags and finish_reason == "stop":
            parts.append(TextDelta("content", THINK_TAGS.close))
        return parts

    def _apply_reasoning_format(self, part: OutputDelta) -> Iterator[OutputDelta]:
        """Yields parsed output, with reasoning hidden or in <think> tags if the request asks."""
        reasoning_format = self._options.reasoning_format
        if isinstance(part, TextDelta) and part.kind == "reasoning":
            if reasoning_format == "hidden":
                return
            if reasoning_format == "inline":
                opening_tag = "" if self._in_think_tags else THINK_TAGS.open
                self._in_think_tags = True
                yield TextDelta("content", opening_tag + part.text)
                return
        if self._in_think_tags:
            self._in_think_tags = False
            yield TextDelta("content", THINK_TAGS.close)
        yield part

    async def _validate_strict_call(self) -> None:
        name = self._call_name
        schema = self._options.tools[name]
        violation = await anyio.to_thread.run_sync(find_violation, self._call_arguments, schema)
        if violation:
            message = f"The model's call of {name} breaks its strict schema: {violation}."
            raise ApiError(500, message, "invalid_tool_call", "tools")


def join_text(parts: Sequence[OutputDelta], kind: TextKind) -> str:
    """Concatenates the content, or the reasoning, among an answer's parsed parts."""
    return "".join(part.text for part in parts if isinstance(part, TextDelta) and part.kind == kind)


def parse_arguments(arguments: str) -> dict[str, Any]:
    """Parses a tool call's JSON arguments, for the APIs that return an object and not a string.

    If the model wrote invalid JSON, the object holds that text under "unparsed_arguments".
    """
    try:
        return decode_json_object(arguments.encode())
    except (msgspec.MsgspecError, RecursionError):
        return {"unparsed_arguments": arguments}
