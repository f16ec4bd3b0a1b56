"""The data types that declare a model family's syntax for reasoning and for tool calls.

Most fields hold markup: text exactly as the model writes it, with `$` fields for the parts that
vary. `$name` is a tool's name, `$key` and `$type` are an argument's name and type, and `$id` is a
call id, which is discarded. The parsers accept any whitespace inside markup, whereas a grammar
enforces the markup exactly as it is declared.
"""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from enum import Flag, auto
from typing import Any, NamedTuple

# The values of `reasoning_effort`, from least to most.
REASONING_EFFORTS = ("minimal", "low", "medium", "high", "xhigh", "max")


class Delimiters(NamedTuple):
    """The opening and closing tags around a part of an answer, such as <think> and </think>."""

    open: str
    close: str


THINK_TAGS = Delimiters("<think>", "</think>")


@dataclass(frozen=True)
class LiteralArguments:
    """A syntax that writes all of a tool call's arguments as one JSON-like or Python literal."""

    brackets: str = "{}"
    assign: str = ": "  # This stands between a key and its value.
    comma: str = ", "
    quote: str = '"'  # Any other quote encloses raw text, which has no escapes.

    def render(self, arguments: Mapping[str, Any]) -> str:
        """Writes the arguments as keyword arguments if this syntax is Python's, or else as JSON."""
        if self != PYTHON_ARGUMENTS:
            return json.dumps(arguments, ensure_ascii=False)
        keywords = (f"{key}={_python_value(value)}" for key, value in arguments.items())
        return f"({', '.join(keywords)})"


def _python_value(value: Any) -> str:
    if value is None or isinstance(value, bool):
        return repr(value)
    return json.dumps(value, ensure_ascii=False)


JSON_ARGUMENTS = LiteralArguments()
PYTHON_ARGUMENTS = LiteralArguments(brackets="()", assign="=")


@dataclass(frozen=True)
class TaggedArguments:
    """A syntax that puts each argument of a tool call between XML-like tags, as Qwen Coder does.

    A string value is written as raw text, and any other value as JSON.
    """

    head: str  # The markup before a value, such as "<parameter=$key>".
    tail: str  # The markup after a value.
    types: Mapping[str, str] = field(default_factory=dict)  # What `$type` is for each JSON type.
    nested: bool = False  # Whether lists and objects are tags too. A list's items are "item".


@dataclass(frozen=True)
class ToolCallSyntax:
    """The text that a model writes around and between its tool calls, such as "<tool_call>".

    A block of calls is: opener, call, separator, call, ..., closer. A call is: head, arguments,
    tail.
    """

    opener: str  # If this is empty, calls are recognized only at the start of an answer.
    head: str
    arguments: LiteralArguments | TaggedArguments = JSON_ARGUMENTS
    tail: str = ""
    separator: str = ""
    closer: str = ""

    @property
    def is_json_object(self) -> bool:
        """Whether a call is one JSON object, in which the name and arguments have any order."""
        return self.head.startswith("{")


class Workaround(Flag):
    """A rewrite of a conversation, for a chat template that would reject it or drop a part of it.

    The renderer prefers the members that are listed first, since they change the least.
    """

    MERGE_SYSTEM = auto()  # Later system messages join the first, or become user messages.
    ALTERNATE_ROLES = auto()  # User and assistant turns are merged or padded until they alternate.
    EMPTY_REASONING = auto()  # Every assistant turn has `reasoning_content`, even if it is empty.
    MOVE_PREAMBLE = auto()  # Text in the same turn as tool calls is moved in front of them.
    SPLIT_CALLS = auto()  # Each tool call gets its own turn, which its result follows.
    SYSTEM_AS_USER = auto()  # The system message becomes the start of the first user turn.
    DESCRIBE_TOOLS = auto()  # The system message lists the tools.
    CALLS_AS_TEXT = auto()  # Past tool calls are written into the assistant's text.
    RESULTS_AS_USER = auto()  # Tool results become user messages.


NO_WORKAROUNDS = Workaround(0)
ALL_WORKAROUNDS = ~NO_WORKAROUNDS


@dataclass(frozen=True)
class ModelFamily:
    """Describes models that share an output syntax: how to detect, parse and prompt them."""

    name: str
    # A chat template belongs to this family if it contains all of these strings.
    template_markers: tuple[str, ...]
    # The parser accepts all of these syntaxes. Grammars enforce the first.
    call_syntaxes: tuple[ToolCallSyntax, ...]
    # A chat template that contains this string belongs to another family.
    excluded_marker: str | None = None
    # Whether a grammar that forces a tool call may allow several calls.
    parallel_calls: bool = True

    # The layout of the model's output.

    reasoning_tags: Delimiters = THINK_TAGS
    # The markup around the answer's text, for the few families that have any.
    answer_tags: Delimiters | None = None
    # The markup that the model writes just before its end-of-turn token.
    turn_suffix: str = ""
    # Whether reasoning may interrupt the text. Otherwise it precedes the text or follows a call.
    reasons_anywhere: bool = False
    # Whether each part of the output has a header that names its channel, as in OpenAI's Harmony.
    has_channels: bool = False

    # The control of reasoning.

    # Whether the model reasons even though its chat template never mentions reasoning tags.
    always_reasons: bool = False
    # A template variable to set along with `enable_thinking`: its name, off value and on value.
    reasoning_switch: tuple[str, Any, Any] | None = None
    # The template variable that takes the reasoning effort, and the values that it accepts.
    effort_variable: str = "reasoning_effort"
    efforts: tuple[str, ...] = REASONING_EFFORTS

    # The quirks of the chat template.

    # The workarounds that chats with tools need, beyond those that probing the template finds.
    workarounds: Workaround = NO_WORKAROUNDS
    # Makes the id that the template expects, from a tool's name and the call's index in the chat.
    make_call_id: Callable[[str, int], str] | None = None
    # How to render text that precedes tool calls: its markup, with a `$text` field, and the
    # string in the rendered prompt to insert that markup before.
    preamble: tuple[str, str] | None = None
    # Whether the template expects past reasoning inside the message's content.
    inline_reasoning: bool = False
    # For a template that prints tool schemas in its own notation: how many levels of nested
    # objects it prints.
    schema_depth: int | None = None
    # Fixes for bugs in the template's source, as regular expressions and their replacements.
    template_patches: Mapping[str, str] = field(default_factory=dict)
