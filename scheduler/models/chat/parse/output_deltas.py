"""What a model's answer is made of, in the order in which it is written."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

TextKind = Literal["content", "reasoning"]


@dataclass(frozen=True)
class TextDelta:
    kind: TextKind
    text: str


@dataclass(frozen=True)
class ToolCallStart:
    name: str
    id: str = ""  # given by whoever sends it on


@dataclass(frozen=True)
class ArgumentsDelta:
    """The next piece of the open call's JSON."""

    text: str


@dataclass(frozen=True)
class ToolCallEnd:
    """It never comes for a call that the cap cut short."""


OutputDelta = TextDelta | ToolCallStart | ArgumentsDelta | ToolCallEnd
