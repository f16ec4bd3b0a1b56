"""A chat request's messages and tools, made into the prompt and the grammar."""

from __future__ import annotations

import json
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from iq_console.api.bodies import MAX_MESSAGES, Common, TopLogprobs
from iq_console.api.errors import ApiError, unsupported
from iq_console.api.grammar import Schema, check_schema, compile_answer
from scheduler.backends.engine import Codec, Sampling
from scheduler.predictors.cues import Question

_MAX_TOOLS = 128
_CHARS_A_TOKEN_AT_MOST = 16
_ALWAYS_TOKENIZED = 500_000
_TOOL_PROMPT = (
    "You can call these functions:\n{tools}\n\nTo call one, reply with "
    '<tool_call>{{"name": "...", "arguments": {{...}}}}</tool_call>'
)


class ContentPart(Struct):
    type: str
    text: str = ""
    refusal: str = ""


class FunctionCall(Struct):
    name: str
    arguments: str | dict[str, Any] = "{}"


class ToolCall(Struct):
    function: FunctionCall
    id: str = ""


class ChatMessage(Struct):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[ContentPart] | None = None
    name: str | None = None
    tool_calls: list[ToolCall] | None = None
    tool_call_id: str | None = None
    reasoning_content: str | None = None


class Function(Struct):
    name: Annotated[str, Meta(min_length=1, max_length=128)]
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None


class Tool(Struct):
    type: Literal["function"]
    function: Function


class JsonSchema(Struct):
    schema: dict[str, Any] = {}


class ResponseFormat(Struct):
    type: Literal["text", "json_object", "json_schema"] = "text"
    json_schema: JsonSchema | None = None
    schema: dict[str, Any] | None = None  # llama-server's spelling, and the Responses API's


class ChatBody(Common, kw_only=True):
    messages: Annotated[list[ChatMessage], Meta(min_length=1, max_length=MAX_MESSAGES)]
    tools: Annotated[list[Tool], Meta(max_length=_MAX_TOOLS)] = []
    tool_choice: Literal["none", "auto", "required"] | Tool = "auto"
    parallel_tool_calls: bool = True
    response_format: ResponseFormat | None = None
    logprobs: bool = False
    top_logprobs: TopLogprobs = 0
    modalities: list[Literal["text"]] = []
    chat_template_kwargs: dict[str, bool | str] = {}


@dataclass(frozen=True)
class Prompt:
    """What one answer is generated from, and how its text is to be read."""

    tokens: list[int]
    question: Question
    sampling: Sampling
    markup: bool = False  # whether reasoning and calls are picked out of it
    thinking: bool = False  # the template has already opened a <think>
    tools: dict[str, Schema] = field(default_factory=dict)
    strict: frozenset[str] = frozenset()
    one_call: bool = False


def refuse_if_vast(chars: int, context: int, param: str) -> None:
    """Tokenizing megabytes only to refuse them would take seconds."""
    if chars > max(_ALWAYS_TOKENIZED, _CHARS_A_TOKEN_AT_MOST * context):
        message = f"The prompt has about {chars // 4} tokens, and the context holds {context}."
        raise ApiError(400, message, "context_length_exceeded", param)


def _text(content: str | list[ContentPart] | None) -> str:
    if not isinstance(content, list):
        return content or ""
    for part in content:
        if part.type not in ("text", "input_text", "output_text", "refusal"):
            raise unsupported("messages", f"a content part of type {part.type[:40]!r}. Send text.")
    return "\n".join(part.text or part.refusal for part in content)


def _arguments(call: FunctionCall) -> Any:
    """Templates expect an object, where the API carries its JSON."""
    try:
        return json.loads(call.arguments) if isinstance(call.arguments, str) else call.arguments
    except (ValueError, RecursionError):
        return call.arguments


def _message(message: ChatMessage, native_tools: bool) -> dict[str, Any]:
    role = "system" if message.role == "developer" else message.role
    turn: dict[str, Any] = {"role": role, "content": _text(message.content)}
    calls = [
        (call.id, {"name": call.function.name, "arguments": _arguments(call.function)})
        for call in message.tool_calls or ()
    ]
    if not native_tools:
        turn["content"] += "".join(f"<tool_call>{json.dumps(c)}</tool_call>" for _, c in calls)
        if role == "tool":
            return {"role": "user", "content": f"<tool_response>{turn['content']}</tool_response>"}
    elif calls:
        turn["tool_calls"] = [{"id": id, "type": "function", "function": c} for id, c in calls]
    extras = ("name", "tool_call_id", "reasoning_content")
    return turn | {name: value for name in extras if (value := getattr(message, name))}


def _one_call_a_turn(messages: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Llama 3's template refuses a turn with several calls, though the model can write one."""
    return [
        {**message, "tool_calls": [call]} if call else message
        for message in messages
        for call in message.get("tool_calls", [None])
    ]


def _offered(body: ChatBody) -> list[Function]:
    functions = [tool.function for tool in body.tools]
    for function in functions:
        check_schema(function.parameters or {}, "tools")
    if isinstance(body.tool_choice, Tool):
        functions = [f for f in functions if f.name == body.tool_choice.function.name]
    if not functions and body.tool_choice not in ("none", "auto"):
        raise ApiError(
            400, "`tool_choice` asks for a tool that `tools` lacks.", None, "tool_choice"
        )
    return [] if body.tool_choice == "none" else functions


def _answer_schema(form: ResponseFormat | None, param: str) -> Schema | None:
    if form is None or form.type == "text":
        return None
    schema = form.json_schema.schema if form.json_schema else form.schema
    if schema is None and form.type == "json_schema":
        raise ApiError(
            400, f"`{param}` of type json_schema needs a schema.", "invalid_schema", param
        )
    check_schema(schema or {}, param)
    return {"type": "object"} if schema is None else schema


def chat_prompt(body: ChatBody, codec: Codec, context: int, format_param: str) -> Prompt:
    functions = _offered(body)
    tools = {function.name: function.parameters or {} for function in functions}
    native_tools = "tools" in codec.template
    messages = [_message(message, native_tools) for message in body.messages]
    variables: dict[str, Any] = dict(body.chat_template_kwargs)
    described = [
        {"name": f.name, "description": f.description or "", "parameters": tools[f.name]}
        for f in functions
    ]
    refuse_if_vast(len(str(messages)) + len(str(described)), context, "messages")
    forced = bool(functions) and body.tool_choice != "auto"
    schema = None if forced else _answer_schema(body.response_format, format_param)
    question = Question.of(messages, max_tokens=body.cap, structured=forced or schema is not None)
    if described and native_tools:
        variables["tools"] = [{"type": "function", "function": tool} for tool in described]
    elif described:
        lead = _TOOL_PROMPT.format(tools="\n".join(map(json.dumps, described)))
        own = f"{messages.pop(0)['content']}\n\n" if messages[0]["role"] == "system" else ""
        messages.insert(0, {"role": "system", "content": own + lead})
    if "<|start_header_id|>" in codec.template:
        messages = _one_call_a_turn(messages)

    grammar = None
    if question.structured:
        grammar = compile_answer(codec, schema, tools, "tools" if forced else format_param)
        variables["enable_thinking"] = False
    tokens = codec.encode_chat(messages, variables)
    ending = b"".join(codec.pieces[token] for token in tokens[-6:]).rstrip()
    top_logprobs = body.top_logprobs if body.logprobs else None
    return Prompt(
        tokens,
        question,
        body.sampling(len(codec.pieces), top_logprobs, grammar),
        markup=True,
        thinking=grammar is None and ending.endswith(b"<think>"),
        tools=tools,
        strict=frozenset(f.name for f in functions if f.strict and grammar is None),
        one_call=not body.parallel_tool_calls,
    )
