"""Turns a conversation into the messages that one template can take."""

from __future__ import annotations

import json
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from scheduler.models.chat.family_spec import (
    LiteralArguments,
    ModelFamily,
    ToolCallSyntax,
    Workaround,
)
from scheduler.models.chat.known_families import UNKNOWN
from scheduler.models.chat.render.normalize_messages import (
    PastToolCall,
    Turn,
    join_paragraphs,
    wrap_tool_result,
)

ToolDefinition = dict[str, Any]  # a name, a description and parameters
_FILLER = " "  # some templates refuse a turn with no text at all
_TOOL_PROMPT = (
    "You have these tools:\n<tools>{tools}</tools>\n\n"
    "When one of them can help with the request, call it, by replying in this format and "
    "with nothing else:\n{example}\n\n"
    "Its result will be sent to you. Once you have it, answer the request in words."
)


class _Arguments(dict[str, Any]):
    """A template that prints them as they are gets JSON, and not Python."""

    def __str__(self) -> str:
        return json.dumps(self, ensure_ascii=False)


def render_tool_calls(family: ModelFamily, calls: Sequence[PastToolCall]) -> str:
    """As the model itself would write them."""
    syntax: ToolCallSyntax = next(
        s
        for s in (*family.call_syntaxes, *UNKNOWN.call_syntaxes)
        if isinstance(s.arguments, LiteralArguments)
    )
    assert isinstance(syntax.arguments, LiteralArguments)
    each = (
        syntax.head.replace("$id", call.id).replace("$name", call.name)
        + syntax.arguments.render(call.arguments)
        + syntax.tail
        for call in calls
    )
    return syntax.opener + syntax.separator.join(each) + syntax.closer


def apply_workarounds(
    turns: Sequence[Turn],
    tools: Sequence[ToolDefinition],
    family: ModelFamily,
    remedies: Workaround,
) -> list[Turn]:
    """Changes nothing that it is given."""
    turns = _with_ids(turns, family)
    if Workaround.MERGE_SYSTEM in remedies:
        turns = _with_one_system(turns)
    if Workaround.DESCRIBE_TOOLS in remedies and tools:
        turns = _with_tools_described(turns, tools, family)
    turns = [new for turn in turns for new in _split(turn, family, remedies)]
    if Workaround.SYSTEM_AS_USER in remedies and turns[0].role == "system":
        system, *turns = turns
        first = turns.pop(0) if turns and turns[0].role == "user" else Turn("user")
        turns.insert(0, replace(first, text=join_paragraphs(system.text, first.text)))
    return _alternating(turns) if Workaround.ALTERNATE_ROLES in remedies else turns


def _with_one_system(turns: list[Turn]) -> list[Turn]:
    """One that comes after an answer stays in its place, as the user's, so the prefix holds."""
    answered = next((i for i, turn in enumerate(turns) if turn.role == "assistant"), len(turns))
    early = [turn for turn in turns[:answered] if turn.role != "system"]
    if systems := [turn for turn in turns[:answered] if turn.role == "system"]:
        early.insert(0, replace(systems[0], text=join_paragraphs(*(turn.text for turn in systems))))
    return early + [replace(t, role="user") if t.role == "system" else t for t in turns[answered:]]


def _with_ids(turns: Sequence[Turn], family: ModelFamily) -> list[Turn]:
    copies = [replace(turn, calls=[replace(call) for call in turn.calls]) for turn in turns]
    for number, call in enumerate(call for turn in copies for call in turn.calls):
        call.id = (
            family.make_call_id(call.name, number)
            if family.make_call_id
            else call.id or str(number)
        )
    return copies


def _with_tools_described(
    turns: list[Turn], tools: Sequence[ToolDefinition], family: ModelFamily
) -> list[Turn]:
    listed = [{"type": "function", "function": tool} for tool in tools]
    example = render_tool_calls(
        family, [PastToolCall("0", "tool_name", {"argument_name": "value"})]
    )
    lead = _TOOL_PROMPT.format(tools=json.dumps(listed, ensure_ascii=False), example=example)
    system, *rest = turns if turns[0].role == "system" else [Turn("system"), *turns]
    return [replace(system, text=join_paragraphs(system.text, lead)), *rest]


def _split(turn: Turn, family: ModelFamily, remedies: Workaround) -> Iterator[Turn]:
    if turn.calls and turn.text and Workaround.MOVE_PREAMBLE in remedies and not family.preamble:
        yield replace(turn, calls=[])
        turn = replace(turn, text="", reasoning="")
    groups = [[call] for call in turn.calls] if Workaround.SPLIT_CALLS in remedies else []
    for number, calls in enumerate(groups or [turn.calls]):
        own = replace(turn, calls=calls) if number == 0 else Turn(turn.role, calls=calls)
        results = [call.result for call in calls if call.result is not None]
        if Workaround.RESULTS_AS_USER in remedies and results:
            yield replace(own, calls=[replace(call, result=None) for call in calls])
            yield Turn("user", "\n".join(map(wrap_tool_result, results)))
        else:
            yield own


def _alternating(turns: list[Turn]) -> list[Turn]:
    """Turns with calls that have results do not count, as in Mistral's templates."""
    out: list[Turn] = []
    due = "user"
    for turn in turns:
        if turn.role == "system":
            out.append(turn)
            continue
        if turn.role != due and out and out[-1].role == turn.role and not out[-1].calls:
            before = out.pop()
            turn = replace(turn, text=join_paragraphs(before.text, turn.text))
        elif turn.role != due:
            out.append(Turn(due, _FILLER))
        out.append(turn if turn.calls else replace(turn, text=turn.text or _FILLER))
        answered = any(call.result is not None for call in turn.calls)
        due = "assistant" if turn.role == "user" or answered else "user"
    return out if any(turn.role == "user" for turn in out) else [*out, Turn("user", _FILLER)]


def to_template_messages(
    turns: Sequence[Turn], family: ModelFamily, remedies: Workaround
) -> list[dict[str, Any]]:
    """In OpenAI's shape, which templates expect."""
    messages: list[dict[str, Any]] = []
    for turn in turns:
        message: dict[str, Any] = {"role": turn.role, "content": turn.text}
        if turn.name:
            message["name"] = turn.name
        if turn.reasoning:
            message |= dict.fromkeys(("reasoning_content", "thinking"), turn.reasoning)
        elif turn.role == "assistant" and Workaround.EMPTY_REASONING in remedies:
            message["reasoning_content"] = ""
        if turn.calls and Workaround.CALLS_AS_TEXT in remedies:
            message["content"] = join_paragraphs(turn.text, render_tool_calls(family, turn.calls))
        elif turn.calls:
            message["tool_calls"] = [
                {
                    "id": call.id,
                    "type": "function",
                    "function": {"name": call.name, "arguments": _Arguments(call.arguments)},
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
