"""Converts a request's chat messages to one canonical form, whichever client sent them."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from scheduler.models.chat.family_spec import THINK_TAGS, Delimiters
from scheduler.models.chat.parse.json_arguments import MAX_DEPTH

# A chat message in OpenAI's format.
Message = Mapping[str, Any]


@dataclass
class PastToolCall:
    """A tool call from earlier in a conversation, together with its result if it has one."""

    id: str
    name: str
    arguments: dict[str, Any]
    result: str | None = None


@dataclass
class Turn:
    """One system, user or assistant message. A tool's result is stored with its call."""

    role: str
    text: str = ""
    reasoning: str = ""
    name: str = ""  # The participant's name, which OpenAI's format allows on a message.
    calls: list[PastToolCall] = field(default_factory=list)


def normalize_messages(messages: Sequence[Message], reasoning_tags: Delimiters) -> list[Turn]:
    """Converts OpenAI's chat messages to `Turn`s, in which each tool call holds its own result.

    The leading system messages are merged. A tool result whose call is not in the chat, as after
    truncation, becomes a user message.
    """
    turns: list[Turn] = []
    unanswered: list[PastToolCall] = []
    for message in messages:
        role = "system" if message["role"] == "developer" else message["role"]
        text = message.get("content") or ""
        if role == "tool":
            last_calls = turns[-1].calls if turns else []
            call = _find_call(message.get("tool_call_id"), last_calls, unanswered)
            if call is None:
                turns.append(Turn("user", wrap_tool_result(text)))
            else:
                call.result = text
                unanswered = [call for call in unanswered if call.result is None]
        elif role == "system" and len(turns) == 1 and turns[0].role == "system":
            turns[0].text = join_paragraphs(turns[0].text, text)
        else:
            turn = Turn(role, text, name=message.get("name") or "")
            if role == "assistant":
                _add_reasoning_and_calls(turn, message, reasoning_tags)
            turns.append(turn)
            unanswered += turn.calls
    return turns


def wrap_tool_result(text: str) -> str:
    """Wraps a tool's result in tags, so that it can be given to the model as a user message."""
    return f"<tool_response>\n{text}\n</tool_response>"


def join_paragraphs(*texts: str) -> str:
    """Joins the texts that are not empty, with a blank line between them."""
    return "\n\n".join(filter(None, texts))


def _find_call(
    call_id: str | None, last_calls: list[PastToolCall], unanswered: list[PastToolCall]
) -> PastToolCall | None:
    """Returns the past tool call that a tool result answers, or None if there is none.

    It goes by the call's id, or else takes the latest message's first call that has no result yet.
    """
    open_calls = [call for call in last_calls if call.result is None]
    for call in (*open_calls, *unanswered):
        if call.id == call_id:
            return call
    return open_calls[0] if open_calls else None


def _add_reasoning_and_calls(turn: Turn, message: Message, reasoning_tags: Delimiters) -> None:
    turn.reasoning = message.get("reasoning_content") or ""
    content = turn.text.lstrip()
    for tags in (reasoning_tags, THINK_TAGS):  # Some clients leave the reasoning in the content.
        before, closing_tag, after = content.partition(tags.close)
        if closing_tag and before.startswith(tags.open):
            turn.text = after.lstrip()
            turn.reasoning = turn.reasoning or before.removeprefix(tags.open).strip()
    for call in message.get("tool_calls") or ():
        function = call["function"]
        arguments = _arguments_as_dict(function.get("arguments"))
        turn.calls.append(PastToolCall(call.get("id") or "", function["name"], arguments))


def _arguments_as_dict(arguments: Any) -> dict[str, Any]:
    """Returns a past call's arguments as the dict that chat templates expect.

    The API carries them as JSON text, which the model may have written wrongly.
    """
    try:
        value = json.loads(arguments) if isinstance(arguments, str) else arguments
    except (ValueError, RecursionError):
        value = arguments.strip() or None
    if isinstance(value, dict) and _is_within_max_depth(value):
        return value
    return {} if value in (None, []) else {"unparsed_arguments": arguments}


def _is_within_max_depth(value: dict[str, Any]) -> bool:
    level: list[Any] = [value]
    for _ in range(MAX_DEPTH + 1):
        children: list[Any] = []
        for node in level:
            children += node.values() if isinstance(node, dict) else node
        level = [child for child in children if isinstance(child, dict | list)]
    return not level
