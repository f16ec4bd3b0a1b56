"""Reads a `/v1/responses` request as the chat that it stands for."""

from __future__ import annotations

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct, field

from iq_console.api.bodies import MAX_MESSAGES, convert
from iq_console.api.dialects.openai.common import TopLogprobs
from iq_console.api.dialects.openai.conversation import (
    ChatBody,
    ChatMessage,
    ContentPart,
    Function,
    FunctionCall,
    ResponseFormat,
    Tool,
    ToolCall,
)
from iq_console.api.dialects.openai.thinking import Thinking
from iq_console.api.errors import ApiError, unsupported

_STATELESS = "nothing is stored here, so send the whole conversation in `input`."
REFUSED = {
    "previous_response_id": _STATELESS,
    "conversation": _STATELESS,
    "prompt": "stored prompts do not exist here; use `instructions`.",
    "background": "hold the connection open, or stream.",
}


class _Item(Struct):
    type: str = "message"
    role: Literal["system", "developer", "user", "assistant"] = "user"
    content: str | list[ContentPart] | None = None
    call_id: str = ""
    name: str | None = None
    arguments: str = "{}"
    output: str | list[ContentPart] = ""
    summary: list[ContentPart | str] | str | None = None


class _TextOptions(Struct):
    format: dict[str, Any] | None = None


class ResponsesBody(Thinking, kw_only=True):
    input: str | Annotated[list[_Item], Meta(min_length=1, max_length=MAX_MESSAGES)]
    instructions: str | None = None
    tools: Annotated[list[dict[str, Any]], Meta(max_length=128)] = []
    tool_choice: Literal["none", "auto", "required"] | dict[str, Any] = "auto"
    parallel_tool_calls: bool = True
    text: _TextOptions = field(default_factory=_TextOptions)
    top_logprobs: TopLogprobs = 0
    include: list[str] = []
    metadata: Any = None


def _tool(fields: dict[str, Any], param: str) -> Tool:
    if fields.get("type") != "function":
        raise unsupported(param, "only tools of type function are.")
    return Tool("function", convert(fields, Function, param))


def _messages(body: ResponsesBody) -> list[ChatMessage]:
    messages = [ChatMessage("system", body.instructions)] if body.instructions else []

    def assistant() -> ChatMessage:
        """A turn's thought, text and calls come as separate items."""
        if not messages or messages[-1].role != "assistant":
            messages.append(ChatMessage("assistant"))
        return messages[-1]

    for item in [_Item(content=body.input)] if isinstance(body.input, str) else body.input:
        if item.type == "message":
            if item.role == "assistant" and assistant().content is None:
                assistant().content = item.content
            else:
                messages.append(ChatMessage(item.role, item.content))
        elif item.type == "function_call":
            call = ToolCall(FunctionCall(item.name or "", item.arguments), item.call_id)
            assistant().tool_calls = [*(assistant().tool_calls or ()), call]
        elif item.type == "function_call_output":
            messages.append(ChatMessage("tool", item.output, tool_call_id=item.call_id))
        elif item.type != "reasoning":
            raise unsupported("input", f"an item of type {item.type[:40]!r}.")
        elif thought := item.content or item.summary:
            parts = [thought] if isinstance(thought, str) else thought
            text = "\n".join(part if isinstance(part, str) else part.text for part in parts)
            assistant().reasoning_content = (assistant().reasoning_content or "") + text
    # A thought that led to nothing, as when the cap cut it short, is no turn.
    messages = [m for m in messages if not m.reasoning_content or m.content or m.tool_calls]
    if not messages:
        raise ApiError(400, "`input` holds no message.", "invalid_value", "input")
    return messages


def as_chat(body: ResponsesBody) -> ChatBody:
    choice, form = body.tool_choice, body.text.format
    common: dict[str, Any] = {name: getattr(body, name) for name in Thinking.__struct_fields__}
    common["n"] = 1
    return ChatBody(
        **common,
        messages=_messages(body),
        tools=[_tool(tool, "tools") for tool in body.tools],
        tool_choice=_tool(choice, "tool_choice") if isinstance(choice, dict) else choice,
        parallel_tool_calls=body.parallel_tool_calls,
        response_format=convert(form, ResponseFormat, "text.format") if form else None,
        logprobs=bool(body.top_logprobs) or "message.output_text.logprobs" in body.include,
        top_logprobs=body.top_logprobs,
    )
