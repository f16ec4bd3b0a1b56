"""Reads a Messages request as the chat that it stands for."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct, field

from iq_console.api.endpoint import Json
from iq_console.api.errors import invalid, unsupported
from iq_console.api.http.json_decoding import (
    MAX_MESSAGES,
    MAX_TOOLS,
    JsonObject,
    convert_fields,
    decode_body,
)
from iq_console.api.prompts.attachments import Attachments, is_attachment
from iq_console.api.prompts.chat_prompt import ChatRequest, DialectNames, Function, past_tool_call
from iq_console.api.prompts.conversation_keys import strip_billing_line
from iq_console.api.prompts.reasoning_params import reasoning_text
from iq_console.api.prompts.sampling_params import SamplingFields
from scheduler.models.chat.family_spec import REASONING_EFFORTS
from scheduler.models.chat.render.normalize_messages import join_paragraphs

_NAMES = DialectNames("msg_", schema="output_config.format", call_prefix="toolu_")
_REFUSED = {
    "mcp_servers": "this server calls no tools itself. Offer them in `tools`.",
    "container": "this server runs no code.",
}


class _Block(Struct):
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
    content: str | list[_Block]


class _Tool(Struct):
    name: Annotated[str, Meta(min_length=1, max_length=128)] = "unnamed"
    type: str | None = None
    description: str | None = None
    input_schema: JsonObject | None = None
    strict: bool | None = None


class _ToolChoice(Struct):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool | None = None


class _Thinking(Struct):
    type: str = "disabled"
    budget_tokens: Annotated[int, Meta(ge=0)] | None = None


class _Format(Struct):
    type: Literal["json_schema"]
    schema: JsonObject


class _Output(Struct):
    effort: Any = None
    format: _Format | None = None


class MessagesBody(SamplingFields, kw_only=True):
    messages: Annotated[list[_Message], Meta(min_length=1, max_length=MAX_MESSAGES)]
    system: str | list[_Block] = ""
    tools: Annotated[list[_Tool], Meta(max_length=MAX_TOOLS)] = []
    tool_choice: _ToolChoice = field(default_factory=_ToolChoice)
    thinking: _Thinking = field(default_factory=_Thinking)
    output_config: _Output = field(default_factory=_Output)
    output_format: _Format | None = None
    chat_template_kwargs: dict[str, Any] = {}

    @property
    def thinks(self) -> bool:
        """Only when asked to: other clients take the first block for the text."""
        asked = self.chat_template_kwargs.get("enable_thinking")
        return self.thinking.type != "disabled" if asked is None else bool(asked)


def _blocks(content: Any) -> Sequence[_Block]:
    if not isinstance(content, str | list | None):
        raise invalid("messages", "a block's content must be text or a list of blocks")
    if content is None or isinstance(content, str):
        return [_Block("text", content or "")]
    return [b if isinstance(b, _Block) else convert_fields(b, _Block, "messages") for b in content]


def _text(block: _Block, attachments: Attachments) -> str:
    source = block.source if isinstance(block.source, dict) else {}
    if block.type == "text":
        return block.text or ""
    if block.type == "image" and source.get("type") != "file":
        return attachments.add_image(source.get("data") or source.get("url"))
    if block.type == "tool_reference":
        return f"The tool {block.tool_name} can be called."
    if block.type == "search_result":
        return join_paragraphs(block.title or "", _all_text(block.content, attachments))
    if block.type == "document" and source.get("type") in ("text", "content"):
        return join_paragraphs(
            block.title or "", _all_text(source.get("data") or source.get("content"), attachments)
        )
    of_a_hosted_tool = block.type.endswith(("_tool_use", "_tool_result"))
    if is_attachment(block.type) or of_a_hosted_tool:
        return attachments.add_file(block.type, block.title)
    raise unsupported("messages", f"a block of type {block.type[:40]!r}. Send text or images.")


def _all_text(content: Any, attachments: Attachments) -> str:
    return join_paragraphs(*(_text(block, attachments) for block in _blocks(content)))


def _system(content: Any, attachments: Attachments) -> Iterator[Json]:
    if text := join_paragraphs(
        *(strip_billing_line(_text(block, attachments)) for block in _blocks(content))
    ):
        yield {"role": "system", "content": text}


def _user(blocks: Sequence[_Block], attachments: Attachments) -> Iterator[Json]:
    """The results come first, as they must follow their calls."""
    for block in blocks:
        if block.type == "tool_result":
            text = _all_text(block.content, attachments)
            text = f"Error: {text}" if block.is_error and "error" not in text[:40].lower() else text
            yield {"role": "tool", "content": text, "tool_call_id": block.tool_use_id}
    if rest := [block for block in blocks if block.type != "tool_result"]:
        yield {"role": "user", "content": _all_text(rest, attachments)}


def _assistant(blocks: Sequence[_Block], attachments: Attachments) -> Iterator[Json]:
    others = ("thinking", "redacted_thinking", "tool_use")
    yield {
        "role": "assistant",
        "content": _all_text([block for block in blocks if block.type not in others], attachments),
        "reasoning_content": join_paragraphs(*(reasoning_text(block.thinking) for block in blocks)),
        "tool_calls": [
            past_tool_call(b.id, b.name, b.input) for b in blocks if b.type == "tool_use"
        ],
    }


def _function(tool: _Tool) -> Function:
    if tool.type not in (None, "custom"):
        raise unsupported("tools", f"{tool.type!r:.60} is one that only Anthropic's models know.")
    return Function(tool.name, tool.description, tool.input_schema, tool.strict)


def read_messages(raw: bytearray) -> tuple[MessagesBody, ChatRequest]:
    body = decode_body(raw, MessagesBody, _REFUSED)
    body.n = 1
    attachments = Attachments(_NAMES.messages)
    messages = list(_system(body.system, attachments))
    readers = {"system": _system, "user": _user, "assistant": _assistant}
    for role, run in groupby(body.messages, lambda message: message.role):  # a run is one turn
        turn = list(run)
        blocks = [block for message in turn for block in _blocks(message.content)]
        messages += readers[role](blocks, attachments)
        # A client may keep a message that was refused, and send the user's next one after it.
        if len(turn) > 1 and all(block.type == "text" for block in _blocks(turn[-1].content)):
            attachments.mark_old()
    if not messages:
        raise invalid("messages", "they hold no text")
    choice = body.tool_choice
    effort = body.output_config.effort
    form = body.output_config.format or body.output_format
    return body, ChatRequest(
        names=_NAMES,
        messages=messages,
        attachments=attachments,
        tools=[_function(tool) for tool in body.tools],
        allowed={"none": [], "tool": [choice.name]}.get(choice.type),
        forced=choice.type in ("any", "tool"),
        several=choice.type != "tool" and not choice.disable_parallel_tool_use,
        schema=dict(form.schema) if form else None,
        strict_schema=True,
        effort=(effort if effort in REASONING_EFFORTS else None) if body.thinks else "none",
        budget_tokens=body.thinking.budget_tokens if body.thinks else 0,
        variables=body.chat_template_kwargs,
    )
