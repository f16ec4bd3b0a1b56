"""A conversation in one tidy form, whichever way its client wrote it."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from scheduler.models.chat.family_spec import THINK_TAGS, Delimiters
from scheduler.models.chat.parse.json_arguments import MAX_DEPTH

Message = Mapping[str, Any]


@dataclass
class PastToolCall:
    id: str
    name: str
    arguments: dict[str, Any]
    result: str | None = None


@dataclass
class Turn:
    role: str  # system, user or assistant
    text: str = ""
    reasoning: str = ""
    name: str = ""
    calls: list[PastToolCall] = field(default_factory=list)


def wrap_tool_result(text: str) -> str:
    return f"<tool_response>\n{text}\n</tool_response>"


def join_paragraphs(*texts: str) -> str:
    return "\n\n".join(filter(None, texts))


def _is_shallow(value: Any) -> bool:
    level = [value]
    for _ in range(MAX_DEPTH + 1):
        inner = (c for node in level for c in (node.values() if isinstance(node, dict) else node))
        level = [child for child in inner if isinstance(child, dict | list)]
    return not level


def _arguments(given: Any) -> dict[str, Any]:
    """Templates expect an object, where the API carries JSON that a model may have broken."""
    try:
        value = json.loads(given) if isinstance(given, str) else given
    except (ValueError, RecursionError):
        value = given.strip() or None
    if isinstance(value, dict) and _is_shallow(value):
        return value
    return {} if value in (None, []) else {"unparsed_arguments": given}


def _assistant(message: Message, text: str, thought: Delimiters) -> Turn:
    turn = Turn("assistant", text, message.get("reasoning_content") or "")
    for pair in (thought, THINK_TAGS):  # some clients keep a thought inside the text
        inside, closed, after = text.lstrip().partition(pair.close)
        if closed and inside.startswith(pair.open):
            turn.text = after.lstrip()
            turn.reasoning = turn.reasoning or inside.removeprefix(pair.open).strip()
    for call in message.get("tool_calls") or ():
        function = call["function"]
        arguments = _arguments(function.get("arguments"))
        turn.calls.append(PastToolCall(call.get("id") or "", function["name"], arguments))
    return turn


def normalize_messages(messages: Sequence[Message], thought: Delimiters) -> list[Turn]:
    """System messages at the start become one, and each result goes with its call."""
    turns: list[Turn] = []
    unanswered: list[PastToolCall] = []
    for message in messages:
        role = message["role"]
        text = message.get("content") or ""
        if role == "tool":
            id = message.get("tool_call_id")
            latest = [call for call in turns[-1].calls if call.result is None] if turns else []
            candidates = [call for call in (*latest, *unanswered) if call.id == id] or latest
            if candidates := [call for call in candidates if call.result is None]:
                candidates[0].result = text
            else:  # its call has been trimmed from the chat
                turns.append(Turn("user", wrap_tool_result(text)))
            unanswered = [call for call in unanswered if call.result is None]
            continue
        role = "system" if role == "developer" else role
        if role == "system" and len(turns) == 1 and turns[0].role == role:
            turns[0].text = join_paragraphs(turns[0].text, text)
            continue
        turn = _assistant(message, text, thought) if role == "assistant" else Turn(role, text)
        turn.name = message.get("name") or ""
        turns.append(turn)
        unanswered += turn.calls
    return turns
