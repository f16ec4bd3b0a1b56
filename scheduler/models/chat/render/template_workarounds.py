"""Rewrites a conversation for a chat template that lacks system messages, tools or the like.

`Workaround` lists the rewrites, and `prompt_renderer` decides which of them a template needs.
"""

from __future__ import annotations

import json
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from scheduler.models.chat.family_spec import LiteralArguments, ModelFamily, Workaround
from scheduler.models.chat.known_families import UNKNOWN
from scheduler.models.chat.render.normalize_messages import (
    PastToolCall,
    Turn,
    join_paragraphs,
    wrap_tool_result,
)

# A tool's "name", "description" and "parameters".
ToolDefinition = dict[str, Any]
# Some templates reject a turn that has no text at all.
_FILLER_TEXT = " "
_TOOL_PROMPT = (
    "You have these tools:\n<tools>{tools}</tools>\n\n"
    "When one of them can help with the request, call it, by replying in this format and "
    "with nothing else:\n{example}\n\n"
    "Its result will be sent to you. Once you have it, answer the request in words."
)


def apply_workarounds(
    turns: Sequence[Turn],
    tools: Sequence[ToolDefinition],
    family: ModelFamily,
    workarounds: Workaround,
) -> list[Turn]:
    """Returns a copy of a chat, with messages added, merged or split as its template requires."""
    turns = _copy_with_call_ids(turns, family)
    if Workaround.MERGE_SYSTEM in workarounds:
        turns = _merge_system_turns(turns)
    if Workaround.DESCRIBE_TOOLS in workarounds and tools:
        turns = _describe_tools(turns, tools, family)
    turns = [part for turn in turns for part in _split_turn(turn, family, workarounds)]
    if Workaround.SYSTEM_AS_USER in workarounds and turns[0].role == "system":
        turns = _system_as_user(turns)
    if Workaround.ALTERNATE_ROLES in workarounds:
        turns = _alternate_roles(turns)
    return turns


def to_template_messages(
    turns: Sequence[Turn], family: ModelFamily, workarounds: Workaround
) -> list[dict[str, Any]]:
    """Converts a normalized chat back to messages in OpenAI's format, which templates expect."""
    messages: list[dict[str, Any]] = []
    for turn in turns:
        message: dict[str, Any] = {"role": turn.role, "content": turn.text}
        if turn.name:
            message["name"] = turn.name
        if turn.reasoning:  # Templates differ in which of these two keys they read.
            message["reasoning_content"] = turn.reasoning
            message["thinking"] = turn.reasoning
        elif turn.role == "assistant" and Workaround.EMPTY_REASONING in workarounds:
            message["reasoning_content"] = ""
        if turn.calls and Workaround.CALLS_AS_TEXT in workarounds:
            message["content"] = join_paragraphs(turn.text, _render_tool_calls(family, turn.calls))
        elif turn.calls:
            message["tool_calls"] = [
                {
                    "id": call.id,
                    "type": "function",
                    "function": {"name": call.name, "arguments": _JsonDict(call.arguments)},
                }
                for call in turn.calls
            ]
        messages.append(message)
        messages += [
            {"role": "tool", "content": call.result, "tool_call_id": call.id, "name": call.name}
            for call in turn.calls
            if call.result is not None
        ]
    return messages


class _JsonDict(dict[str, Any]):
    """A dict that prints as JSON, for templates that print a call's arguments without `tojson`."""

    def __str__(self) -> str:
        return json.dumps(self, ensure_ascii=False)


def _render_tool_calls(family: ModelFamily, calls: Sequence[PastToolCall]) -> str:
    """Writes past tool calls as plain text, for a chat template that cannot render them.

    It uses the model family's first call syntax whose arguments are one JSON-like or Python
    literal. If the family has no such syntax, it uses the Hermes format.
    """
    syntax, notation = next(
        (syntax, syntax.arguments)
        for syntax in (*family.call_syntaxes, *UNKNOWN.call_syntaxes)
        if isinstance(syntax.arguments, LiteralArguments)
    )
    rendered = []
    for call in calls:
        head = syntax.head.replace("$id", call.id).replace("$name", call.name)
        rendered.append(head + notation.render(call.arguments) + syntax.tail)
    return syntax.opener + syntax.separator.join(rendered) + syntax.closer


def _copy_with_call_ids(turns: Sequence[Turn], family: ModelFamily) -> list[Turn]:
    """Copies a chat, and gives each tool call an id in a form that the template accepts."""
    copies = [replace(turn, calls=[replace(call) for call in turn.calls]) for turn in turns]
    for index, call in enumerate(call for turn in copies for call in turn.calls):
        if family.make_call_id:
            call.id = family.make_call_id(call.name, index)
        elif not call.id:
            call.id = str(index)
    return copies


def _merge_system_turns(turns: list[Turn]) -> list[Turn]:
    """Merges the system messages that precede the first answer into one, at the start.

    A later system message stays in place as a user message. Moving it would change the start of
    the prompt, and so miss the prefix cache.
    """
    roles = [turn.role for turn in turns]
    first_answer = roles.index("assistant") if "assistant" in roles else len(turns)
    system_turns = [turn for turn in turns[:first_answer] if turn.role == "system"]
    merged = []
    if system_turns:
        text = join_paragraphs(*(turn.text for turn in system_turns))
        merged.append(replace(system_turns[0], text=text))
    merged += [turn for turn in turns[:first_answer] if turn.role != "system"]
    for turn in turns[first_answer:]:
        merged.append(replace(turn, role="user") if turn.role == "system" else turn)
    return merged


def _describe_tools(
    turns: list[Turn], tools: Sequence[ToolDefinition], family: ModelFamily
) -> list[Turn]:
    """Adds the list of tools, and an example of a call, to the system message."""
    listed = [{"type": "function", "function": tool} for tool in tools]
    example_call = PastToolCall("0", "tool_name", {"argument_name": "value"})
    instructions = _TOOL_PROMPT.format(
        tools=json.dumps(listed, ensure_ascii=False),
        example=_render_tool_calls(family, [example_call]),
    )
    if turns[0].role != "system":
        turns = [Turn("system"), *turns]
    system, *rest = turns
    return [replace(system, text=join_paragraphs(system.text, instructions)), *rest]


def _split_turn(turn: Turn, family: ModelFamily, workarounds: Workaround) -> Iterator[Turn]:
    """Yields an assistant message as several, for a template that cannot render it as one.

    Depending on `workarounds`, the text before its tool calls becomes a separate message, each call
    becomes a separate message, and the calls' results become a user message.
    """
    # If the family has markup for a preamble, the renderer inserts that into the prompt instead.
    if turn.calls and turn.text and Workaround.MOVE_PREAMBLE in workarounds and not family.preamble:
        yield replace(turn, calls=[])
        turn = replace(turn, text="", reasoning="")
    parts = [turn]
    if turn.calls and Workaround.SPLIT_CALLS in workarounds:
        parts = [replace(turn, calls=turn.calls[:1])]
        parts += [Turn(turn.role, calls=[call]) for call in turn.calls[1:]]
    for part in parts:
        results = [call.result for call in part.calls if call.result is not None]
        if results and Workaround.RESULTS_AS_USER in workarounds:
            yield replace(part, calls=[replace(call, result=None) for call in part.calls])
            yield Turn("user", "\n".join(map(wrap_tool_result, results)))
        else:
            yield part


def _system_as_user(turns: list[Turn]) -> list[Turn]:
    system, *rest = turns
    if not rest or rest[0].role != "user":
        rest.insert(0, Turn("user"))
    rest[0] = replace(rest[0], text=join_paragraphs(system.text, rest[0].text))
    return rest


def _alternate_roles(turns: list[Turn]) -> list[Turn]:
    """Makes user and assistant messages alternate, by merging them or inserting filler ones.

    After a tool's result it is the assistant's turn again, as Mistral's templates require.
    """
    result: list[Turn] = []
    expected_role = "user"
    for turn in turns:
        if turn.role == "system":
            result.append(turn)
            continue
        if turn.role != expected_role:
            if result and result[-1].role == turn.role and not result[-1].calls:
                turn = replace(turn, text=join_paragraphs(result.pop().text, turn.text))
            else:
                result.append(Turn(expected_role, _FILLER_TEXT))
        if not turn.calls and not turn.text:
            turn = replace(turn, text=_FILLER_TEXT)
        result.append(turn)
        has_results = any(call.result is not None for call in turn.calls)
        expected_role = "assistant" if turn.role == "user" or has_results else "user"
    if not any(turn.role == "user" for turn in result):
        result.append(Turn("user", _FILLER_TEXT))
    return result
