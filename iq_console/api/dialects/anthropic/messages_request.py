"""Parses the body of Anthropic's POST /v1/messages into a `ChatRequest`."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import groupby
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct, field

from iq_console.api.errors import invalid_value, unsupported_parameter
from iq_console.api.http.json_decoding import (
    MAX_MESSAGES,
    MAX_TOOLS,
    JsonObject,
    convert_fields,
    decode_body,
)
from iq_console.api.http.json_encoding import Json
from iq_console.api.prompts.attachments import Attachments, is_attachment
from iq_console.api.prompts.chat_prompt import (
    ChatRequest,
    DialectNames,
    Function,
    ToolChoice,
    past_tool_call,
)
from iq_console.api.prompts.conversation_hints import strip_billing_line
from iq_console.api.prompts.reasoning_params import reasoning_text
from iq_console.api.prompts.sampling_params import SamplingFields
from scheduler.models.chat.family_spec import REASONING_EFFORTS
from scheduler.models.chat.render.normalize_messages import join_paragraphs

_NAMES = DialectNames("msg_", schema_param="output_config.format", tool_call_id_prefix="toolu_")
_UNSUPPORTED_FIELDS = {
    "mcp_servers": "this server calls no tools itself. Offer them in `tools`.",
    "container": "this server runs no code.",
}


class _ContentBlock(Struct):
    """One block of a message's content: text, image, thinking, tool use, tool result and so on.

    Each `type` uses only a few of the fields.
    """

    type: str
    text: str | None = None
    thinking: Any = None
    id: str = ""
    name: str = ""
    input: Any = None
    tool_use_id: str = ""
    tool_name: str = ""
    content: Any = None
    is_error: bool | None = None
    title: str | None = None
    source: Any = None


class _Message(Struct):
    role: Literal["user", "assistant", "system"]
    content: str | list[_ContentBlock]


class _Tool(Struct):
    name: Annotated[str, Meta(min_length=1, max_length=128)] = "unnamed"
    type: str | None = None
    description: str | None = None
    input_schema: JsonObject | None = None
    strict: bool | None = None


class _ToolChoiceField(Struct):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool | None = None


class _ThinkingConfig(Struct):
    type: str = "disabled"
    budget_tokens: Annotated[int, Meta(ge=0)] | None = None


class _OutputFormat(Struct):
    type: Literal["json_schema"]
    schema: JsonObject


class _OutputConfig(Struct):
    effort: Any = None
    format: _OutputFormat | None = None


class MessagesBody(SamplingFields, kw_only=True):
    """The JSON body of POST /v1/messages."""

    messages: Annotated[list[_Message], Meta(min_length=1, max_length=MAX_MESSAGES)]
    system: str | list[_ContentBlock] = ""
    tools: Annotated[list[_Tool], Meta(max_length=MAX_TOOLS)] = []
    tool_choice: _ToolChoiceField = field(default_factory=_ToolChoiceField)
    thinking: _ThinkingConfig = field(default_factory=_ThinkingConfig)
    output_config: _OutputConfig = field(default_factory=_OutputConfig)
    output_format: _OutputFormat | None = None
    chat_template_kwargs: dict[str, Any] = {}

    @property
    def wants_reasoning(self) -> bool:
        """Whether the request turns reasoning on.

        It is off by default, because a client that expects no thinking block would mistake that
        block for the answer.
        """
        enable_thinking = self.chat_template_kwargs.get("enable_thinking")
        if enable_thinking is not None:
            return bool(enable_thinking)
        return self.thinking.type != "disabled"


def parse_messages_request(raw_body: bytearray) -> tuple[MessagesBody, ChatRequest]:
    """Returns a /v1/messages body's validated fields, and the same chat as a `ChatRequest`.

    `ChatRequest` is the internal form to which every API's chat requests are converted.
    """
    body = decode_body(raw_body, MessagesBody, _UNSUPPORTED_FIELDS)
    body.n = 1  # A Messages response has room for only one answer.
    attachments = Attachments(_NAMES.messages_param)
    messages = _convert_messages(body, attachments)
    if not messages:
        raise invalid_value("messages", "they hold no text")

    effort: str | None = "none"
    budget: int | None = 0
    if body.wants_reasoning:
        requested_effort = body.output_config.effort
        effort = requested_effort if requested_effort in REASONING_EFFORTS else None
        budget = body.thinking.budget_tokens
    output_format = body.output_config.format or body.output_format
    return body, ChatRequest(
        names=_NAMES,
        messages=messages,
        attachments=attachments,
        tools=[_convert_tool(tool) for tool in body.tools],
        tool_choice=_convert_tool_choice(body.tool_choice),
        response_schema=dict(output_format.schema) if output_format else None,
        strict_schema=True,
        reasoning_effort=effort,
        reasoning_budget=budget,
        template_variables=body.chat_template_kwargs,
    )


def _convert_messages(body: MessagesBody, attachments: Attachments) -> list[Json]:
    """Converts Anthropic's messages to OpenAI's form, merging neighbours of the same role."""
    messages = _system_messages(_as_blocks(body.system), attachments)
    for role, group in groupby(body.messages, lambda message: message.role):
        turn = list(group)
        blocks = [block for message in turn for block in _as_blocks(message.content)]
        if role == "system":
            messages += _system_messages(blocks, attachments)
        elif role == "user":
            messages += _user_messages(blocks, attachments)
        else:
            messages.append(_assistant_message(blocks, attachments))
        # A client may keep a message whose attachment was rejected, and send the user's next
        # message after it. That attachment must not be rejected again.
        if len(turn) > 1 and all(block.type == "text" for block in _as_blocks(turn[-1].content)):
            attachments.mark_all_old()
    return messages


def _system_messages(blocks: Sequence[_ContentBlock], attachments: Attachments) -> list[Json]:
    texts = [strip_billing_line(_block_text(block, attachments)) for block in blocks]
    content = join_paragraphs(*texts)
    return [{"role": "system", "content": content}] if content else []


def _user_messages(blocks: Sequence[_ContentBlock], attachments: Attachments) -> list[Json]:
    """Converts a user's content blocks to a `tool` message for each result, then a `user` one.

    The results go first, because they must directly follow their calls.
    """
    messages = []
    for block in blocks:
        if block.type == "tool_result":
            text = _content_text(block.content, attachments)
            if block.is_error and "error" not in text[:40].lower():
                text = f"Error: {text}"
            messages.append({"role": "tool", "content": text, "tool_call_id": block.tool_use_id})
    other_blocks = [block for block in blocks if block.type != "tool_result"]
    if other_blocks:
        messages.append({"role": "user", "content": _content_text(other_blocks, attachments)})
    return messages


def _assistant_message(blocks: Sequence[_ContentBlock], attachments: Attachments) -> Json:
    not_content = ("thinking", "redacted_thinking", "tool_use")
    content_blocks = [block for block in blocks if block.type not in not_content]
    calls = [block for block in blocks if block.type == "tool_use"]
    return {
        "role": "assistant",
        "content": _content_text(content_blocks, attachments),
        "reasoning_content": join_paragraphs(*(reasoning_text(block.thinking) for block in blocks)),
        "tool_calls": [past_tool_call(call.id, call.name, call.input) for call in calls],
    }


def _as_blocks(content: Any) -> Sequence[_ContentBlock]:
    """Returns a `content` field as validated blocks. A string becomes one text block."""
    if content is None or isinstance(content, str):
        return [_ContentBlock("text", content or "")]
    if not isinstance(content, list):
        raise invalid_value("messages", "a block's content must be text or a list of blocks")
    blocks = []
    for block in content:
        is_converted = isinstance(block, _ContentBlock)
        blocks.append(block if is_converted else convert_fields(block, _ContentBlock, "messages"))
    return blocks


def _content_text(content: Any, attachments: Attachments) -> str:
    return join_paragraphs(*(_block_text(block, attachments) for block in _as_blocks(content)))


def _block_text(block: _ContentBlock, attachments: Attachments) -> str:
    """Returns a content block's text for the prompt, or a placeholder for an image or a file."""
    source = block.source if isinstance(block.source, dict) else {}
    if block.type == "text":
        return block.text or ""
    if block.type == "image" and source.get("type") != "file":
        return attachments.add_image(source.get("data") or source.get("url"))
    if block.type == "tool_reference":
        return f"The tool {block.tool_name} can be called."
    if block.type == "search_result":
        return join_paragraphs(block.title or "", _content_text(block.content, attachments))
    if block.type == "document" and source.get("type") in ("text", "content"):
        text = _content_text(source.get("data") or source.get("content"), attachments)
        return join_paragraphs(block.title or "", text)
    is_from_hosted_tool = block.type.endswith(("_tool_use", "_tool_result"))
    if is_attachment(block.type) or is_from_hosted_tool:
        return attachments.add_file(block.type, block.title)
    why = f"a block of type {block.type[:40]!r}. Send text or images."
    raise unsupported_parameter("messages", why)


def _convert_tool(tool: _Tool) -> Function:
    if tool.type not in (None, "custom"):
        why = f"{tool.type!r:.60} is one that only Anthropic's models know."
        raise unsupported_parameter("tools", why)
    return Function(tool.name, tool.description, tool.input_schema, tool.strict)


def _convert_tool_choice(choice: _ToolChoiceField) -> ToolChoice:
    if choice.type == "tool":
        return ToolChoice(allowed=[choice.name], required=True, parallel=False)
    return ToolChoice(
        allowed=[] if choice.type == "none" else None,
        required=choice.type == "any",
        parallel=not choice.disable_parallel_tool_use,
    )
