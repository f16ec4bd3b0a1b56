"""What a model's answer is made of, in the order in which it is written."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

Kind = Literal["content", "reasoning"]


@dataclass(frozen=True)
class Text:
    kind: Kind
    text: str


@dataclass(frozen=True)
class CallStart:
    name: str
    id: str = ""  # given by whoever sends it on


@dataclass(frozen=True)
class Arguments:
    """The next piece of the open call's JSON."""

    text: str


@dataclass(frozen=True)
class CallEnd:
    """It never comes for a call that the cap cut short."""


Part = Text | CallStart | Arguments | CallEnd
