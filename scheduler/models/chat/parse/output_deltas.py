"""The pieces that the output parser splits a streamed answer into: text, reasoning, tool calls."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

TextKind = Literal["content", "reasoning"]


@dataclass(frozen=True)
class TextDelta:
    """The next piece of an answer's content, or of its reasoning."""

    kind: TextKind
    text: str


@dataclass(frozen=True)
class ToolCallStart:
    """The start of a tool call, which is sent as soon as the tool's name is known."""

    name: str
    id: str = ""  # The parser leaves this empty, and the API layer fills it in.


@dataclass(frozen=True)
class ArgumentsDelta:
    """The next piece of the current tool call's arguments, as JSON text."""

    text: str


@dataclass(frozen=True)
class ToolCallEnd:
    """The end of a tool call. A call that `max_tokens` cuts short never gets one."""


OutputDelta = TextDelta | ToolCallStart | ArgumentsDelta | ToolCallEnd
