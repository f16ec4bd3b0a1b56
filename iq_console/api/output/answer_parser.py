"""Reads one answer as its request asked: as raw text, or as thoughts, text and checked calls."""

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
from scheduler.models.chat.chat_format import ChatFormat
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

# Where a thought goes: in a field of its own, in the text between <think> tags, or nowhere.
ReasoningFormat = Literal["separate", "inline", "hidden"]


@dataclass(frozen=True)
class ParseOptions:
    """How an answer's text is to be read."""

    stage: AnswerStage | None = None  # with none it is raw text, and no fields are picked out of it
    tools: dict[str, Schema] = field(default_factory=dict)
    strict: frozenset[str] = frozenset()
    one_call: bool = False
    echo: str = ""  # text that goes before it
    spells_controls: bool = False
    thoughts: ReasoningFormat = "separate"


def join_text(parts: Sequence[OutputDelta], kind: TextKind) -> str:
    return "".join(part.text for part in parts if isinstance(part, TextDelta) and part.kind == kind)


def parse_arguments(arguments: str) -> dict[str, Any]:
    """For protocols that carry a call's arguments parsed, though a model may garble them."""
    try:
        return decode_json_object(arguments.encode())
    except (msgspec.MsgspecError, RecursionError):
        return {"unparsed_arguments": arguments}


class AnswerParser:
    def __init__(self, expected: ParseOptions, chat: ChatFormat, call_ids: Iterator[str]) -> None:
        self.calls = self.thought_tokens = 0
        self._expected = expected
        self._call_ids = call_ids
        self._reader = expected.stage and chat.output_parser(
            expected.tools, expected.stage, expected.spells_controls
        )
        if self._reader is not None:
            weakref.finalize(self, self._reader.close)
        self._name = self._arguments = ""
        self._echo = expected.echo
        self._may_think = chat.supports_reasoning
        self._in_think_tags = False

    async def parts(self, texts: Sequence[str], reason: str | None) -> list[OutputDelta]:
        """`texts` has each token's. The last come with the `reason` why the answer ended."""
        parts: list[OutputDelta] = [TextDelta("content", self._echo)] if self._echo else []
        text = "".join(texts)
        self._echo = ""
        if self._reader is None:
            return [*parts, TextDelta("content", text)] if text else parts
        if self._may_think:
            for piece in texts:
                thought = self._reader.in_reasoning
                self._reader.advance(piece)
                self.thought_tokens += thought or self._reader.in_reasoning
            text = ""
        for part in self._reader.feed(text, last=reason is not None, cut=reason == "length"):
            if isinstance(part, ToolCallStart):
                self.calls += 1
                part = ToolCallStart(part.name, next(self._call_ids))
                self._name = part.name
                self._arguments = ""
            if self._expected.one_call and self.calls > 1 and not isinstance(part, TextDelta):
                continue
            if isinstance(part, ArgumentsDelta):
                self._arguments += part.text
            elif isinstance(part, ToolCallEnd) and self._name in self._expected.strict:
                await self._check()
            parts += self._formatted(part)
        if self._in_think_tags and reason == "stop":
            parts.append(TextDelta("content", THINK_TAGS.close))
        return parts

    def _formatted(self, part: OutputDelta) -> Iterator[OutputDelta]:
        """Yield what stands for a part, in the format that was asked for thoughts."""
        thoughts = self._expected.thoughts
        if not isinstance(part, TextDelta) or part.kind != "reasoning" or thoughts == "separate":
            if self._in_think_tags:
                yield TextDelta("content", THINK_TAGS.close)
            self._in_think_tags = False
            yield part
        elif thoughts == "inline":
            yield TextDelta(
                "content", part.text if self._in_think_tags else THINK_TAGS.open + part.text
            )
            self._in_think_tags = True

    async def _check(self) -> None:
        schema = self._expected.tools[self._name]
        if why := await anyio.to_thread.run_sync(find_violation, self._arguments, schema):
            message = f"The model's call of {self._name} breaks its strict schema: {why}."
            raise ApiError(500, message, "invalid_tool_call", "tools")
