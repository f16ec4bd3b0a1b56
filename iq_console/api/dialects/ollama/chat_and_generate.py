"""Reads the bodies of `/api/chat` and `/api/generate`."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Iterator
from functools import partial
from operator import attrgetter
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct
from msgspec.structs import replace
from starlette.responses import Response

from iq_console.api.dialects.ollama.ndjson_response import ChatLines, GenerateLines, head
from iq_console.api.endpoint import Json, PreparedRequest, RequestContext
from iq_console.api.errors import invalid, json_response, unsupported
from iq_console.api.generation import GenerationRequest
from iq_console.api.http.json_decoding import (
    MAX_MESSAGES,
    MAX_TOOLS,
    JsonObject,
    convert_fields,
    decode_body,
    reject_if_far_too_long,
)
from iq_console.api.prompts.attachments import Attachments
from iq_console.api.prompts.chat_prompt import (
    ChatRequest,
    DialectNames,
    Function,
    build_chat_generation,
    find_chat_model,
    past_tool_call,
)
from iq_console.api.prompts.conversation_keys import strip_billing_line
from iq_console.api.prompts.images import MEDIA_MARKER
from iq_console.api.prompts.raw_prompt import (
    InfillInput,
    build_infill_prompt,
    build_raw_generation,
    tokenize_raw_prompts,
    tokenize_with_images,
)
from iq_console.api.prompts.sampling_params import SamplingFields, TopLogprobs, check_token_ids
from scheduler.models.chat.family_spec import REASONING_EFFORTS
from scheduler.models.chat.json_schema.resolver import Schema
from scheduler.serving.registry.catalog import ServedModel

_NAMES = DialectNames("ollama-", schema="format")
_Penalty = Annotated[float, Meta(ge=-10, le=10)]
_IMAGE_TAG = re.compile(r"\[img-\d+\]")
_BARE_TEMPLATE = re.compile(r"\{\{-? *\.Prompt *-?\}\}")


class _Options(SamplingFields, kw_only=True):
    temperature: Annotated[float, Meta(le=100)] | None = None
    frequency_penalty: _Penalty | None = None
    presence_penalty: _Penalty | None = None
    num_predict: int | None = None


class _Body(Struct, kw_only=True):
    refusals = SamplingFields.refusals

    model: Any = ""
    stream: bool = True
    options: JsonObject = {}
    format: Literal["", "json"] | JsonObject = ""
    think: bool | str | None = None
    truncate: bool = False
    logprobs: bool = False
    top_logprobs: TopLogprobs = 0

    @property
    def schema(self) -> Schema | None:
        if isinstance(self.format, dict):
            return self.format
        return {"type": "object"} if self.format else None

    def knobs(self) -> SamplingFields:
        given = dict(self.options)
        off = {"repeat_penalty": 1.0} if given.get("repeat_penalty") == 0 else {}
        options = convert_fields(given | off, _Options, "options")
        if options.num_predict is not None:
            options.max_tokens = options.num_predict if options.num_predict > 0 else -1
        return replace(options, n=1, n_cmpl=None, stream=self.stream)

    def chat(self, messages: list[Json], attachments: Attachments, **more: Any) -> ChatRequest:
        off = self.think in (False, "false", "none")
        return ChatRequest(
            names=more.pop("names", _NAMES),
            messages=messages,
            attachments=attachments,
            schema=self.schema,
            effort="none" if off else str(self.think) if self.think in REASONING_EFFORTS else None,
            budget_tokens=0 if off else None,
            truncates=self.truncate,
            top_logprobs=self.top_logprobs if self.logprobs else None,
            **more,
        )

    def loaded(self, served_model: ServedModel, nothing: Json) -> Response:
        """The answer to a request with no prompt. `keep_alive.py` does the loading."""
        return json_response(
            head(served_model.name) | nothing | {"done": True, "done_reason": "load"}
        )


class _FunctionCall(Struct):
    name: str
    arguments: JsonObject | str | None = None


class _ToolCall(Struct):
    function: _FunctionCall
    id: str | None = None


class _Message(Struct):
    role: str
    content: str | None = None
    thinking: str | None = None
    images: list[Any] | None = None
    tool_calls: list[_ToolCall] | None = None
    tool_name: str | None = None
    tool_call_id: str | None = None


class _Tool(Struct):
    function: Function


class _ChatBody(_Body, kw_only=True):
    messages: Annotated[list[_Message], Meta(max_length=MAX_MESSAGES)] = []
    tools: Annotated[list[_Tool], Meta(max_length=MAX_TOOLS)] = []


class _GenerateBody(_Body, kw_only=True):
    prompt: str = ""
    suffix: str = ""
    system: str = ""
    template: str = ""
    context: list[int] = []
    raw: bool = False
    images: list[Any] = []


def _messages(given: list[_Message], attachments: Attachments) -> Iterator[Json]:
    """A result may name only its tool, and then answers the first such call that has none."""
    unanswered: dict[str, list[str]] = {}
    for number, message in enumerate(given):
        role = message.role.lower()
        text = message.content or ""
        if role not in ("system", "user", "assistant", "tool"):
            raise invalid("messages", f"{role[:40]!r} is no role")
        text = "".join([*map(attachments.add_image, message.images or ()), text])
        fields: Json = {
            "role": role,
            "content": strip_billing_line(text) if role == "system" else text,
        }
        if role == "assistant":
            fields |= {"reasoning_content": message.thinking, "tool_calls": []}
            unanswered = {}
            for at, call in enumerate(message.tool_calls or ()):
                id = call.id or f"call_{number}_{at}"
                function = call.function
                fields["tool_calls"].append(past_tool_call(id, function.name, function.arguments))
                unanswered.setdefault(function.name, []).append(id)
        elif role == "tool":
            ids = unanswered.get(message.tool_name or "") or [""]
            fields["tool_call_id"] = message.tool_call_id or ids.pop(0)
        yield fields


def chat(asked: RequestContext) -> PreparedRequest | Response:
    body = decode_body(asked.body, _ChatBody)
    catalog = asked.service.catalog
    attachments = Attachments("images")
    if not body.messages:
        nothing = {"message": {"role": "assistant", "content": ""}}
        return body.loaded(catalog.find(body.model, None), nothing)
    tools = [tool.function for tool in body.tools]
    read = body.chat(list(_messages(body.messages, attachments)), attachments, tools=tools)
    served_model = find_chat_model(read, body.model, catalog)
    return PreparedRequest(
        build_chat_generation(read, body.knobs(), served_model, asked.caller), ChatLines
    )


def _after(
    context: list[int], truncates: bool, wanted: GenerationRequest, served_model: ServedModel
) -> GenerationRequest:
    """`context` is an earlier prompt and its answer, as tokens."""
    if truncates:  # a quarter at a time, so that the next turns find their prefix cached
        stride = max(1, served_model.context_tokens // 4)
        over = (
            len(context) + len(wanted.tasks[0].tokens) + stride // 2 - served_model.context_tokens
        )
        context = (
            [*served_model.codec.bos_tokens, *context[-(-over // stride) * stride :]]
            if over > 0
            else context
        )
    reject_if_far_too_long(len(context), served_model.context_tokens, "context")
    check_token_ids(context, served_model.codec, "context")
    [task], skipped = wanted.tasks, len(served_model.codec.bos_tokens)
    tokens = [*context, *task.tokens[skipped:]]
    settled = task.last_message_end + len(context) - skipped
    pictures = tuple(p._replace(start=p.start + len(context) - skipped) for p in task.images)
    task = replace(task, tokens=tokens, last_message_end=settled, images=pictures)
    return dataclasses.replace(wanted, tasks=[task])


def generate(asked: RequestContext) -> PreparedRequest | Response:
    body = decode_body(asked.body, _GenerateBody)
    catalog = asked.service.catalog
    if not (body.prompt or body.suffix or body.images):
        return body.loaded(catalog.find(body.model, None), {"response": ""})
    if body.suffix and body.images:
        raise invalid("images", "they cannot stand beside `suffix`")
    able = attrgetter("supports_images" if body.images else "fim" if body.suffix else "kind")
    served_model = catalog.find(body.model, supports=able)
    knobs = body.knobs()
    if body.template and not _BARE_TEMPLATE.fullmatch(body.template.strip()):
        raise unsupported("template", "apply it yourself, and send the prompt with `raw`.")
    if body.raw and (body.system or body.context):
        raise invalid("raw", "it cannot stand beside `system` or `context`")
    if not (body.raw or body.template or body.suffix):
        system = [{"role": "system", "content": body.system}] if body.system else []
        attachments = Attachments("images")
        text = "".join([*map(attachments.add_image, body.images), body.prompt])
        messages = [*system, {"role": "user", "content": text}]
        read = body.chat(
            messages, attachments, names=_NAMES._replace(messages="prompt"), opens=not body.context
        )
        wanted = build_chat_generation(read, knobs, served_model, asked.caller)
        wanted = (
            _after(body.context, body.truncate, wanted, served_model) if body.context else wanted
        )
        return PreparedRequest(wanted, partial(GenerateLines, gives_context=True))
    prompts = (
        [build_infill_prompt(InfillInput(body.prompt, body.suffix), served_model, "suffix")]
        if body.suffix
        else [
            tokenize_with_images(
                _IMAGE_TAG.sub(MEDIA_MARKER, body.prompt), body.images, served_model, "images"
            )
        ]
        if body.images
        else tokenize_raw_prompts([body.prompt], 1, served_model)
    )
    knobs.json_schema = body.schema
    sampling = knobs.sampling(served_model.codec, body.top_logprobs if body.logprobs else None)
    wanted = build_raw_generation(
        prompts, knobs, sampling, served_model, asked.caller, _NAMES.id_prefix, "format"
    )
    return PreparedRequest(wanted, GenerateLines)
