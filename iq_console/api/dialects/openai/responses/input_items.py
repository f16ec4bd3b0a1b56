"""Reads the items of a Responses request as the chat that they stand for."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from typing import Any, Literal

import msgspec
from msgspec import Struct

from iq_console.api.access.tenant_workers import MAX_BODY_BYTES, weight
from iq_console.api.dialects.openai.chat_request import ContentPart, said, text_of, thought_of
from iq_console.api.dialects.openai.responses.response_store import StoredResponse
from iq_console.api.dialects.openai.responses.tool_definitions import ToolSet
from iq_console.api.endpoint import Json
from iq_console.api.errors import ApiError, invalid, unsupported
from iq_console.api.http.json_decoding import MAX_MESSAGES, convert_fields
from iq_console.api.prompts.attachments import Attachments
from iq_console.api.prompts.chat_prompt import past_tool_call

_ITEM_ID = re.compile(r"[a-z]+_([0-9a-f]{24})(\d{1,6})", re.ASCII)
MAX_CHAIN_BYTES = 2 * MAX_BODY_BYTES


class InputItem(Struct):
    type: str = "message"
    role: Literal["system", "developer", "user", "assistant"] = "user"
    status: str = ""
    content: str | list[ContentPart] | None = None
    call_id: str = ""
    name: str = ""
    namespace: str = ""
    arguments: Any = "{}"
    input: str = ""
    output: str | list[ContentPart] = ""
    summary: list[ContentPart | str] | str | None = None
    tools: list[dict[str, Any]] = []


def not_stored(what: str, param: str | None, status: int = 404) -> ApiError:
    message = (
        f"{what} not found. Responses are kept in memory, for a day at most and while there is "
        "room. Send the whole conversation in `input`."
    )
    code = "previous_response_not_found" if param == "previous_response_id" else "not_found"
    return ApiError(status, message, code, param)


def _size(item: bytes) -> int:
    return weight(item) if b'"input_image"' in item or b'"input_file"' in item else len(item)


def resolved(given: Sequence[Json], find: Callable[[str], StoredResponse | None]) -> list[bytes]:
    """Each item as JSON, with a stored one in the place of each reference."""
    items = []
    size = 0
    for fields in given:
        untyped = fields.get("type") is None and "id" in fields and "content" not in fields
        if untyped or fields.get("type") == "item_reference":
            named = _ITEM_ID.fullmatch(id := str(fields.get("id")))
            stored = find(f"resp_{named[1]}") if named else None
            if not (named and stored and int(named[2]) < len(stored.outputs)):
                raise not_stored(f"Item with id {id[:80]!r}", "input")
            items.append(stored.outputs[int(named[2])])
        else:
            items.append(msgspec.json.encode(fields))
        if (size := size + _size(items[-1])) > MAX_CHAIN_BYTES:
            raise invalid("input", f"its items come to over {MAX_CHAIN_BYTES >> 20} MiB")
    return items


def latest(items: Sequence[bytes]) -> Sequence[bytes]:
    """As many as a conversation may hold."""
    size = 0
    for count, item in enumerate(reversed(items)):
        if (size := size + _size(item)) > MAX_CHAIN_BYTES or count == MAX_MESSAGES:
            return items[-count:]
    return items


def read(items: Sequence[bytes]) -> list[InputItem]:
    return [convert_fields(msgspec.json.decode(item), InputItem, "input") for item in items]


def messages_of(
    instructions: str | None, items: Sequence[InputItem], toolbox: ToolSet, attachments: Attachments
) -> list[Json]:
    messages = [said("system", instructions)] if instructions else []

    def assistant() -> Json:
        """A turn's thought, text and calls come as separate items."""
        if not messages or messages[-1]["role"] != "assistant":
            messages.append({"role": "assistant"})
        return messages[-1]

    for item in items:
        if item.type == "message":
            text = text_of(item.content, "input", attachments)
            if item.role == "assistant" and "content" not in assistant():
                assistant()["content"] = text
                assistant().setdefault("reasoning_content", thought_of(item.content))
            else:
                messages.append(said(item.role, text))
        elif item.type in ("function_call", "custom_tool_call"):
            arguments = item.arguments if item.type == "function_call" else {"input": item.input}
            call = past_tool_call(
                item.call_id, toolbox.name_of(item.name, item.namespace), arguments
            )
            assistant().setdefault("tool_calls", []).append(call)
        elif item.type in ("function_call_output", "custom_tool_call_output"):
            messages.append(said("tool", text_of(item.output, "input", attachments)))
            messages[-1]["tool_call_id"] = item.call_id
        elif item.type == "tool_search_call":
            call = past_tool_call(item.call_id, "tool_search", item.arguments)
            assistant().setdefault("tool_calls", []).append(call)
        elif item.type == "tool_search_output":
            found = ", ".join(tool.name for tool in ToolSet(item.tools).functions)
            messages.append(said("tool", f"These tools can now be called: {found or 'none'}."))
            messages[-1]["tool_call_id"] = item.call_id
        elif item.type == "image_generation_call":
            messages.append(said("assistant", attachments.add_file(item.type)))
        elif item.type not in ("reasoning", "additional_tools", "web_search_call"):
            raise unsupported("input", f"an item of type {item.type[:40]!r}.")
        elif item.type == "reasoning" and (thought := item.content or item.summary):
            parts = [thought] if isinstance(thought, str) else thought
            text = "\n".join(part if isinstance(part, str) else part.text or "" for part in parts)
            assistant()["reasoning_content"] = assistant().get("reasoning_content", "") + text
    # A thought that led to nothing, as when the cap cut it short, is no turn.
    messages = [m for m in messages if "content" in m or "tool_calls" in m]
    if not messages:
        raise invalid("input", "it holds no message")
    return messages
