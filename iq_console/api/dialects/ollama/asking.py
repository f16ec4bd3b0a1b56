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

from iq_console.api.bodies import (
    MAX_MESSAGES,
    MAX_TOOLS,
    JsonObject,
    convert,
    decode,
    refuse_if_vast,
)
from iq_console.api.dialect import Asked, Json, Parsed
from iq_console.api.dialects.ollama.lines import ChatLines, GenerateLines, head
from iq_console.api.errors import invalid, json_response, unsupported
from iq_console.api.generation import Wanted
from iq_console.api.prompts.attachments import Attachments
from iq_console.api.prompts.chat import Chat, Function, Names, chat_wanted, listing_for, past_call
from iq_console.api.prompts.knobs import Knobs, TopLogprobs, check_tokens
from iq_console.api.prompts.pictures import MEDIA
from iq_console.api.prompts.raw import (
    Hole,
    illustrated,
    infill,
    raw_prompts,
    raw_wanted,
)
from iq_console.api.threads import without_boilerplate
from scheduler.models.chat.family import EFFORTS
from scheduler.models.chat.schemas import Schema
from scheduler.serving.catalog import Listing

_NAMES = Names("ollama-", schema="format")
_Penalty = Annotated[float, Meta(ge=-10, le=10)]
_IMAGE_TAG = re.compile(r"\[img-\d+\]")
_BARE_TEMPLATE = re.compile(r"\{\{-? *\.Prompt *-?\}\}")


class _Options(Knobs, kw_only=True):
    temperature: Annotated[float, Meta(le=100)] | None = None
    frequency_penalty: _Penalty | None = None
    presence_penalty: _Penalty | None = None
    num_predict: int | None = None


class _Body(Struct, kw_only=True):
    refusals = Knobs.refusals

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

    def knobs(self) -> Knobs:
        given = dict(self.options)
        off = {"repeat_penalty": 1.0} if given.get("repeat_penalty") == 0 else {}
        options = convert(given | off, _Options, "options")
        if options.num_predict is not None:
            options.max_tokens = options.num_predict if options.num_predict > 0 else -1
        return replace(options, n=1, n_cmpl=None, stream=self.stream)

    def chat(self, messages: list[Json], attachments: Attachments, **more: Any) -> Chat:
        off = self.think in (False, "false", "none")
        return Chat(
            names=more.pop("names", _NAMES),
            messages=messages,
            attachments=attachments,
            schema=self.schema,
            effort="none" if off else str(self.think) if self.think in EFFORTS else None,
            budget_tokens=0 if off else None,
            truncates=self.truncate,
            top_logprobs=self.top_logprobs if self.logprobs else None,
            **more,
        )

    def loaded(self, listing: Listing, nothing: Json) -> Response:
        """The answer to a request with no prompt. `keep_alive.py` does the loading."""
        return json_response(head(listing.name) | nothing | {"done": True, "done_reason": "load"})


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
        role, text = message.role.lower(), message.content or ""
        if role not in ("system", "user", "assistant", "tool"):
            raise invalid("messages", f"{role[:40]!r} is no role")
        text = "".join([*map(attachments.add_image, message.images or ()), text])
        fields: Json = {
            "role": role,
            "content": without_boilerplate(text) if role == "system" else text,
        }
        if role == "assistant":
            fields |= {"reasoning_content": message.thinking, "tool_calls": []}
            unanswered = {}
            for at, call in enumerate(message.tool_calls or ()):
                id, function = call.id or f"call_{number}_{at}", call.function
                fields["tool_calls"].append(past_call(id, function.name, function.arguments))
                unanswered.setdefault(function.name, []).append(id)
        elif role == "tool":
            ids = unanswered.get(message.tool_name or "") or [""]
            fields["tool_call_id"] = message.tool_call_id or ids.pop(0)
        yield fields


def chat(asked: Asked) -> Parsed | Response:
    body = decode(asked.body, _ChatBody)
    catalog, attachments = asked.service.catalog, Attachments("images")
    if not body.messages:
        nothing = {"message": {"role": "assistant", "content": ""}}
        return body.loaded(catalog.find(body.model, None), nothing)
    tools = [tool.function for tool in body.tools]
    read = body.chat(list(_messages(body.messages, attachments)), attachments, tools=tools)
    listing = listing_for(read, body.model, catalog)
    return Parsed(chat_wanted(read, body.knobs(), listing, asked.caller), ChatLines)


def _after(context: list[int], truncates: bool, wanted: Wanted, listing: Listing) -> Wanted:
    """`context` is an earlier prompt and its answer, as tokens."""
    if truncates:  # a quarter at a time, so that the next turns find their prefix cached
        stride = max(1, listing.context_tokens // 4)
        over = len(context) + len(wanted.tasks[0].tokens) + stride // 2 - listing.context_tokens
        context = (
            [*listing.codec.start, *context[-(-over // stride) * stride :]] if over > 0 else context
        )
    refuse_if_vast(len(context), listing.context_tokens, "context")
    check_tokens(context, listing.codec, "context")
    [task], skipped = wanted.tasks, len(listing.codec.start)
    tokens, settled = [*context, *task.tokens[skipped:]], task.settled + len(context) - skipped
    pictures = tuple(p._replace(start=p.start + len(context) - skipped) for p in task.pictures)
    task = replace(task, tokens=tokens, settled=settled, pictures=pictures)
    return dataclasses.replace(wanted, tasks=[task])


def generate(asked: Asked) -> Parsed | Response:
    body, catalog = decode(asked.body, _GenerateBody), asked.service.catalog
    if not (body.prompt or body.suffix or body.images):
        return body.loaded(catalog.find(body.model, None), {"response": ""})
    if body.suffix and body.images:
        raise invalid("images", "they cannot stand beside `suffix`")
    able = attrgetter("sees" if body.images else "fim" if body.suffix else "kind")
    listing, knobs = catalog.find(body.model, able=able), body.knobs()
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
        wanted = chat_wanted(read, knobs, listing, asked.caller)
        wanted = _after(body.context, body.truncate, wanted, listing) if body.context else wanted
        return Parsed(wanted, partial(GenerateLines, gives_context=True))
    prompts = (
        [infill(Hole(body.prompt, body.suffix), listing, "suffix")]
        if body.suffix
        else [illustrated(_IMAGE_TAG.sub(MEDIA, body.prompt), body.images, listing, "images")]
        if body.images
        else raw_prompts([body.prompt], 1, listing)
    )
    knobs.json_schema = body.schema
    sampling = knobs.sampling(listing.codec, body.top_logprobs if body.logprobs else None)
    wanted = raw_wanted(prompts, knobs, sampling, listing, asked.caller, _NAMES.id_prefix, "format")
    return Parsed(wanted, GenerateLines)
