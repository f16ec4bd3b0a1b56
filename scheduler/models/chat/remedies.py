"""Turns a conversation into the messages that one template can take."""

from __future__ import annotations

import json
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from scheduler.models.chat.families import UNKNOWN
from scheduler.models.chat.family import Calls, Family, Literal, Remedy
from scheduler.models.chat.history import PastCall, Turn, joined, quoted_result

Offered = dict[str, Any]  # a name, a description and parameters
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


def written(family: Family, calls: Sequence[PastCall]) -> str:
    """As the model itself would write them."""
    syntax: Calls = next(
        s for s in (*family.calls, *UNKNOWN.calls) if isinstance(s.arguments, Literal)
    )
    assert isinstance(syntax.arguments, Literal)
    each = (
        syntax.head.replace("$id", call.id).replace("$name", call.name)
        + syntax.arguments.write(call.arguments)
        + syntax.tail
        for call in calls
    )
    return syntax.opener + syntax.between.join(each) + syntax.closer


def arrange(
    turns: Sequence[Turn], tools: Sequence[Offered], family: Family, remedies: Remedy
) -> list[Turn]:
    """Changes nothing that it is given."""
    turns = _with_ids(turns, family)
    if Remedy.MERGE_SYSTEM in remedies:
        turns = _with_one_system(turns)
    if Remedy.DESCRIBE_TOOLS in remedies and tools:
        turns = _with_tools_described(turns, tools, family)
    turns = [new for turn in turns for new in _split(turn, family, remedies)]
    if Remedy.FOLD_SYSTEM in remedies and turns[0].role == "system":
        system, *turns = turns
        first = turns.pop(0) if turns and turns[0].role == "user" else Turn("user")
        turns.insert(0, replace(first, text=joined(system.text, first.text)))
    return _alternating(turns) if Remedy.ALTERNATE in remedies else turns


def _with_one_system(turns: list[Turn]) -> list[Turn]:
    """One that comes after an answer stays in its place, as the user's, so the prefix holds."""
    answered = next((i for i, turn in enumerate(turns) if turn.role == "assistant"), len(turns))
    early = [turn for turn in turns[:answered] if turn.role != "system"]
    if systems := [turn for turn in turns[:answered] if turn.role == "system"]:
        early.insert(0, replace(systems[0], text=joined(*(turn.text for turn in systems))))
    return early + [replace(t, role="user") if t.role == "system" else t for t in turns[answered:]]


def _with_ids(turns: Sequence[Turn], family: Family) -> list[Turn]:
    copies = [replace(turn, calls=[replace(call) for call in turn.calls]) for turn in turns]
    for number, call in enumerate(call for turn in copies for call in turn.calls):
        call.id = family.call_id(call.name, number) if family.call_id else call.id or str(number)
    return copies


def _with_tools_described(
    turns: list[Turn], tools: Sequence[Offered], family: Family
) -> list[Turn]:
    listed = [{"type": "function", "function": tool} for tool in tools]
    example = written(family, [PastCall("0", "tool_name", {"argument_name": "value"})])
    lead = _TOOL_PROMPT.format(tools=json.dumps(listed, ensure_ascii=False), example=example)
    system, *rest = turns if turns[0].role == "system" else [Turn("system"), *turns]
    return [replace(system, text=joined(system.text, lead)), *rest]


def _split(turn: Turn, family: Family, remedies: Remedy) -> Iterator[Turn]:
    if turn.calls and turn.text and Remedy.MOVE_ASIDE in remedies and not family.aside:
        yield replace(turn, calls=[])
        turn = replace(turn, text="", thought="")
    groups = [[call] for call in turn.calls] if Remedy.SPLIT_CALLS in remedies else []
    for number, calls in enumerate(groups or [turn.calls]):
        own = replace(turn, calls=calls) if number == 0 else Turn(turn.role, calls=calls)
        results = [call.result for call in calls if call.result is not None]
        if Remedy.QUOTE_RESULTS in remedies and results:
            yield replace(own, calls=[replace(call, result=None) for call in calls])
            yield Turn("user", "\n".join(map(quoted_result, results)))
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
            turn = replace(turn, text=joined(before.text, turn.text))
        elif turn.role != due:
            out.append(Turn(due, _FILLER))
        out.append(turn if turn.calls else replace(turn, text=turn.text or _FILLER))
        answered = any(call.result is not None for call in turn.calls)
        due = "assistant" if turn.role == "user" or answered else "user"
    return out if any(turn.role == "user" for turn in out) else [*out, Turn("user", _FILLER)]


def as_messages(turns: Sequence[Turn], family: Family, remedies: Remedy) -> list[dict[str, Any]]:
    """In OpenAI's shape, which templates expect."""
    messages: list[dict[str, Any]] = []
    for turn in turns:
        message: dict[str, Any] = {"role": turn.role, "content": turn.text}
        if turn.name:
            message["name"] = turn.name
        if turn.thought:
            message |= dict.fromkeys(("reasoning_content", "thinking"), turn.thought)
        elif turn.role == "assistant" and Remedy.EMPTY_THOUGHTS in remedies:
            message["reasoning_content"] = ""
        if turn.calls and Remedy.WRITE_CALLS in remedies:
            message["content"] = joined(turn.text, written(family, turn.calls))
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
