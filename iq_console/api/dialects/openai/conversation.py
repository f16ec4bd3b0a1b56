"""A chat request's messages and tools, made into tasks."""

from __future__ import annotations

import math
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct
from msgspec.structs import replace

from iq_console.api.answers import Expected
from iq_console.api.bodies import MAX_MESSAGES, refuse_if_vast
from iq_console.api.dialects.openai.common import TopLogprobs
from iq_console.api.dialects.openai.thinking import Thinking
from iq_console.api.errors import ApiError, unsupported
from iq_console.api.generation import Wanted
from iq_console.api.schemas import check_schema
from iq_console.api.threads import conversation_of, without_boilerplate
from scheduler.errors import RequestError
from scheduler.models.chat.enforcing import answer_grammar
from scheduler.models.chat.family import JSON
from scheduler.models.chat.schemas import Schema
from scheduler.predictors.cues import Question
from scheduler.serving.catalog import Catalog
from scheduler.task import Budget, Caller, Task

_MAX_TOOLS = 128
_NO_PARAMETERS = {"type": "object", "properties": {}}


class ContentPart(Struct):
    type: str
    text: str = ""
    refusal: str = ""


class FunctionCall(Struct):
    name: str
    arguments: str | dict[str, Any] | None = None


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
    reasoning: Any = None  # the same, as vLLM, Ollama and OpenRouter name it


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


class ChatBody(Thinking, kw_only=True):
    messages: Annotated[list[ChatMessage], Meta(min_length=1, max_length=MAX_MESSAGES)]
    tools: Annotated[list[Tool], Meta(max_length=_MAX_TOOLS)] = []
    tool_choice: Literal["none", "auto", "required"] | Tool = "auto"
    parallel_tool_calls: bool = True
    response_format: ResponseFormat | None = None
    logprobs: bool = False
    top_logprobs: TopLogprobs = 0
    modalities: list[Literal["text"]] = []


def _text(content: str | list[ContentPart] | None) -> str:
    if not isinstance(content, list):
        return content or ""
    for part in content:
        if part.type not in ("text", "input_text", "output_text", "refusal"):
            raise unsupported("messages", f"a content part of type {part.type[:40]!r}. Send text.")
    return "\n".join(part.text or part.refusal for part in content)


def _message(message: ChatMessage) -> dict[str, Any]:
    fields: dict[str, Any] = msgspec.to_builtins(message)
    thought = message.reasoning_content or message.reasoning
    role, text = "system" if message.role == "developer" else message.role, _text(message.content)
    return fields | {
        "role": role,
        "content": without_boilerplate(text) if role == "system" else text,
        "reasoning_content": thought if isinstance(thought, str) else None,
    }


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


def _described(function: Function) -> dict[str, Any]:
    return {
        "name": function.name,
        "description": function.description or "",
        "parameters": function.parameters or _NO_PARAMETERS,
    }


def chat_tasks(
    body: ChatBody, catalog: Catalog, caller: Caller, id_prefix: str, format_param: str
) -> Wanted:
    listing = catalog.find(body.model)
    codec, context, grammar = listing.codec, listing.context_tokens, None
    functions = _offered(body)
    tools = {function.name: function.parameters or {} for function in functions}
    messages = [_message(message) for message in body.messages]
    # The model is shown every tool even when one is forced, so that the prompt's start stays.
    described = [_described(tool.function) for tool in body.tools] if functions else []
    said = [[value for value in message.values() if value] for message in messages]
    refuse_if_vast(len(str(said)) + len(str(described)), context, "messages")
    forced = bool(functions) and body.tool_choice != "auto"
    schema = None if forced else _answer_schema(body.response_format, format_param)
    question = Question.of(messages, max_tokens=body.cap, structured=forced or schema is not None)

    strict = frozenset(function.name for function in functions if function.strict)
    written = codec.chat.write(messages, described, body.chat_template_kwargs, body.effort)
    sampling = body.sampling(codec, body.top_logprobs if body.logprobs else None)
    if (budget := body.budget_tokens) is not None:
        sampling = replace(sampling, budget=Budget(budget, written.stage, tuple(tools)))
    if question.structured:
        param = "tools" if forced else format_param
        several = body.parallel_tool_calls and not isinstance(body.tool_choice, Tool)
        try:
            lark = answer_grammar(codec.chat, written.stage, schema, tools, several, strict)
            sampling, grammar = replace(sampling, grammar=lark), codec.compile(lark)
        except RequestError as error:
            raise ApiError(400, f"Invalid `{param}`. {error}", "invalid_schema", param) from None
    elif body.tools and not functions:
        banned = dict.fromkeys(codec.chat.call_tokens(), -math.inf)
        sampling = replace(sampling, logit_bias={**sampling.logit_bias, **banned})
    enforced = question.structured and codec.chat.family.calls[0].arguments == JSON
    tokens = codec.encode_spans(written.spans, caller.cache_scope)
    task = Task(
        model=listing.name,
        caller=caller,
        tokens=tokens,
        question=question.asked(len(tokens), caller.tenant),
        sampling=sampling,
        marked=True,
        has_tools=bool(tools),
        settled=max(0, len(tokens) - len(codec.encode_spans([written.tail]))),
        conversation=conversation_of(messages, body.prompt_cache_key),
    )
    checked = frozenset() if enforced else strict
    expected = Expected(written.stage, tools, checked, one_call=not body.parallel_tool_calls)
    return Wanted(body.answers(task), id_prefix, body.n, expected, grammar)
