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

REASONING_EFFORTS = ("minimal", "low", "medium", "high", "xhigh", "max")


class Delimiters(NamedTuple):
    open: str
    close: str


THINK_TAGS = Delimiters("<think>", "</think>")


@dataclass(frozen=True)
class LiteralArguments:
    """Arguments written as one value, in JSON or something like it."""

    brackets: str = "{}"
    assign: str = ": "
    comma: str = ", "
    quote: str = '"'  # any other encloses raw text, with no escapes

    def render(self, arguments: Mapping[str, Any]) -> str:
        if self != PYTHON_ARGUMENTS:
            return json.dumps(arguments, ensure_ascii=False)
        values = {
            key: repr(value)
            if value is None or type(value) is bool
            else json.dumps(value, ensure_ascii=False)
            for key, value in arguments.items()
        }
        return f"({', '.join(f'{key}={value}' for key, value in values.items())})"


JSON_ARGUMENTS = LiteralArguments()
PYTHON_ARGUMENTS = LiteralArguments("()", "=")


@dataclass(frozen=True)
class TaggedArguments:
    """Each argument stands between tags: a string as raw text, and anything else as JSON."""

    head: str
    tail: str
    types: Mapping[str, str] = field(default_factory=dict)  # `$type`, for each of JSON's types
    nested: bool = False  # lists and objects are tags too, with "item" for a list's key


@dataclass(frozen=True)
class ToolCallSyntax:
    """A run of calls: opener, head, arguments, tail, between, head, ... tail, closer."""

    opener: str  # with none, calls stand only at the start of an answer
    head: str
    arguments: LiteralArguments | TaggedArguments = JSON_ARGUMENTS
    tail: str = ""
    separator: str = ""
    closer: str = ""

    @property
    def is_json_object(self) -> bool:
        """Whether a call is one JSON object, whose keys may come in any order."""
        return self.head.startswith("{")


class Workaround(Flag):
    """A change to a conversation, for a template that would refuse it or drop a part."""

    MERGE_SYSTEM = auto()  # later system messages join the first, or become the user's
    ALTERNATE_ROLES = auto()  # user and assistant take turns
    EMPTY_REASONING = auto()  # every assistant's turn has a thought
    MOVE_PREAMBLE = auto()  # text beside calls goes before them
    SPLIT_CALLS = auto()  # one call a turn, each followed by its result
    SYSTEM_AS_USER = auto()  # the system message opens the first user's turn
    DESCRIBE_TOOLS = auto()  # the system message lists the tools
    CALLS_AS_TEXT = auto()  # past calls are the assistant's text
    RESULTS_AS_USER = auto()  # results are the user's text


@dataclass(frozen=True)
class ModelFamily:
    name: str
    template_markers: tuple[str, ...]  # all of them are in its templates
    call_syntaxes: tuple[ToolCallSyntax, ...]  # each is read; the first is written and enforced
    excluded_marker: str | None = None  # what only another family's templates have
    parallel_calls: bool = True  # whether a forced answer may hold several calls

    reasoning_tags: Delimiters = THINK_TAGS
    answer_tags: Delimiters | None = None  # around the text
    turn_suffix: str = ""  # before the token that ends a turn
    reasons_anywhere: bool = False  # and not only before its text, or between calls
    has_channels: bool = False  # each part of an answer has a header, as in OpenAI's Harmony

    always_reasons: bool = False  # even though its template shows no thought
    reasoning_switch: tuple[str, Any, Any] | None = (
        None  # a variable beside enable_thinking: off, and on
    )
    effort_variable: str = "reasoning_effort"  # the variable
    efforts: tuple[str, ...] = REASONING_EFFORTS  # its values

    workarounds: Workaround = field(
        default=Workaround(0)
    )  # beyond those that trying the template finds
    make_call_id: Callable[[str, int], str] | None = None  # from a tool's name and a call's number
    preamble: Delimiters | None = None  # the form of `$text` beside calls, and what it goes before
    inline_reasoning: bool = False  # a past thought belongs in the message's text
    schema_depth: int | None = None  # of objects, where it shows tools in a notation of its own
    template_patches: Mapping[str, str] = field(default_factory=dict)  # of the template, by pattern
