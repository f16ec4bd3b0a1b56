"""The terms in which a family of models is declared.

A form is text as the model writes it, with holes: `$name` for a tool, `$key` and `$type` for an
argument, `$id` for a label that is not kept. Reading is lax about a form's whitespace, and a
grammar holds to it exactly.
"""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from enum import Flag, auto
from typing import Any, NamedTuple

EFFORTS = ("minimal", "low", "medium", "high", "xhigh", "max")


class Pair(NamedTuple):
    open: str
    close: str


THINK = Pair("<think>", "</think>")


@dataclass(frozen=True)
class Literal:
    """Arguments written as one value, in JSON or something like it."""

    brackets: str = "{}"
    assign: str = ": "
    comma: str = ", "
    quote: str = '"'  # any other encloses raw text, with no escapes

    def write(self, arguments: Mapping[str, Any]) -> str:
        if self != PYTHON:
            return json.dumps(arguments, ensure_ascii=False)
        values = {
            key: repr(value)
            if value is None or type(value) is bool
            else json.dumps(value, ensure_ascii=False)
            for key, value in arguments.items()
        }
        return f"({', '.join(f'{key}={value}' for key, value in values.items())})"


JSON = Literal()
PYTHON = Literal("()", "=")


@dataclass(frozen=True)
class Tagged:
    """Each argument stands between tags: a string as raw text, and anything else as JSON."""

    head: str
    tail: str
    types: Mapping[str, str] = field(default_factory=dict)  # `$type`, for each of JSON's types
    nested: bool = False  # lists and objects are tags too, with "item" for a list's key


@dataclass(frozen=True)
class Calls:
    """A run of calls: opener, head, arguments, tail, between, head, ... tail, closer."""

    opener: str  # with none, calls stand only at the start of an answer
    head: str
    arguments: Literal | Tagged = JSON
    tail: str = ""
    between: str = ""
    closer: str = ""

    @property
    def enveloped(self) -> bool:
        """Whether a call is one JSON object, whose keys may come in any order."""
        return self.head.startswith("{")


class Remedy(Flag):
    """A change to a conversation, for a template that would refuse it or drop a part."""

    MERGE_SYSTEM = auto()  # later system messages join the first, or become the user's
    ALTERNATE = auto()  # user and assistant take turns
    EMPTY_THOUGHTS = auto()  # every assistant's turn has a thought
    MOVE_ASIDE = auto()  # text beside calls goes before them
    SPLIT_CALLS = auto()  # one call a turn, each followed by its result
    FOLD_SYSTEM = auto()  # the system message opens the first user's turn
    DESCRIBE_TOOLS = auto()  # the system message lists the tools
    WRITE_CALLS = auto()  # past calls are the assistant's text
    QUOTE_RESULTS = auto()  # results are the user's text


@dataclass(frozen=True)
class Family:
    name: str
    signs: tuple[str, ...]  # all of them are in its templates
    calls: tuple[Calls, ...]  # each is read; the first is written and enforced
    lacks: str | None = None  # what only another family's templates have
    parallel: bool = True  # whether a forced answer may hold several calls

    thought: Pair = THINK
    answer: Pair | None = None  # around the text
    ending: str = ""  # before the token that ends a turn
    thinks_anywhere: bool = False  # and not only before its text, or between calls
    channels: bool = False  # each part of an answer has a header, as in OpenAI's Harmony

    thinks: bool = False  # even though its template shows no thought
    switch: tuple[str, Any, Any] | None = None  # a variable beside enable_thinking: off, and on
    effort: str = "reasoning_effort"  # the variable
    efforts: tuple[str, ...] = EFFORTS  # its values

    remedies: Remedy = field(default=Remedy(0))  # beyond those that trying the template finds
    call_id: Callable[[str, int], str] | None = None  # from a tool's name and a call's number
    aside: Pair | None = None  # the form of `$text` beside calls, and what it goes before
    inline_thoughts: bool = False  # a past thought belongs in the message's text
    schema_levels: int | None = None  # of objects, where it shows tools in a notation of its own
    repairs: Mapping[str, str] = field(default_factory=dict)  # of the template, by pattern
