"""The routes of Responses, and what one server remembers between them."""

from __future__ import annotations

import re
from collections.abc import Sequence
from functools import partial
from typing import Annotated, Any, Literal, NamedTuple

import msgspec
from msgspec import Meta, Struct, field
from starlette.responses import Response

from iq_console.api.dialects.openai.chat_request import ResponseFormat
from iq_console.api.dialects.openai.errors import is_codex
from iq_console.api.dialects.openai.responses import input_items
from iq_console.api.dialects.openai.responses.response_store import ResponseStore, StoredResponse
from iq_console.api.dialects.openai.responses.stream_events import ResponseWording
from iq_console.api.dialects.openai.responses.tool_definitions import ToolSet
from iq_console.api.endpoint import Endpoint, Json, PreparedRequest, RequestContext
from iq_console.api.errors import invalid, json_response, unsupported
from iq_console.api.generation import find_own_generation
from iq_console.api.http.json_decoding import MAX_MESSAGES, convert_fields, decode_body
from iq_console.api.prompts.attachments import Attachments
from iq_console.api.prompts.chat_prompt import (
    ChatRequest,
    DialectNames,
    build_chat_generation,
    count_tokens,
    find_chat_model,
)
from iq_console.api.prompts.reasoning_params import ReasoningFields
from iq_console.api.prompts.sampling_params import TopLogprobs
from scheduler.errors import ContextLengthError
from scheduler.models.chat.chat_format import PromptEnding

_NAMES = DialectNames("resp_", "input", "text.format")
_REFUSED = {
    "conversation": "use `previous_response_id`, or send the whole conversation in `input`.",
    "prompt": "stored prompts do not exist here; use `instructions`.",
    "background": "hold the connection open, or stream.",
}
_NOTED = 256


class _TextOptions(Struct):
    format: dict[str, Any] | None = None


class _Body(ReasoningFields, kw_only=True):
    input: str | Annotated[list[dict[str, Any]], Meta(max_length=MAX_MESSAGES)] = []
    instructions: str | None = None
    previous_response_id: str | None = None
    store: bool = True
    truncation: Literal["auto", "disabled"] = "disabled"
    tools: list[dict[str, Any]] = []
    tool_choice: Literal["none", "auto", "required"] | dict[str, Any] = "auto"
    parallel_tool_calls: bool = True
    text: _TextOptions = field(default_factory=_TextOptions)
    top_logprobs: TopLogprobs = 0
    include: list[str] = []
    metadata: Any = None


class _Read(NamedTuple):
    body: _Body
    chat: ChatRequest
    toolbox: ToolSet
    inputs: Sequence[bytes]


class Responses:
    def __init__(self) -> None:
        self._store = ResponseStore()
        self._noted: set[tuple[str, str]] = set()

    def endpoints(self) -> list[Endpoint]:
        return [
            Endpoint("POST", "/responses", self._create),
            Endpoint("POST", "/responses/input_tokens", self._count),
            Endpoint("POST", "/responses/compact", _compact),
            Endpoint("GET", "/responses/{id}", self._retrieve),
            Endpoint("GET", "/responses/{id}/input_items", self._input_items),
            Endpoint("DELETE", "/responses/{id}", self._delete, light=True),
            Endpoint("POST", "/responses/{id}/cancel", _cancel, light=True),
        ]

    def _inputs(self, body: _Body, asked: RequestContext) -> Sequence[bytes]:
        find = partial(self._store.get, asked.caller.tenant)
        earlier = list[bytes]()
        if id := body.previous_response_id:
            if (previous := find(id)) is None:
                what = f"Previous response with id {id[:80]!r}"
                raise input_items.not_stored(what, "previous_response_id", 400)
            earlier = [*previous.inputs, *previous.outputs]
        given = body.input
        given = [{"role": "user", "content": given}] if isinstance(given, str) else given
        kept = input_items.latest(whole := earlier + input_items.resolved(given, find))
        if len(kept) < len(whole) and body.truncation != "auto":
            context = asked.service.catalog.find(body.model).context_tokens
            raise ContextLengthError(sum(map(len, whole)) // 4, context, "input", exact=False)
        return kept

    def _read(self, asked: RequestContext) -> _Read:
        body = decode_body(asked.body, _Body, _REFUSED)
        body.n, inputs = 1, self._inputs(body, asked)
        read = input_items.read(inputs)
        attachments = Attachments(_NAMES.messages)
        toolbox = ToolSet([*body.tools, *(tool for item in read for tool in item.tools)])
        allowed, forced, several = toolbox.choice(body.tool_choice, body.parallel_tool_calls)
        form = convert_fields(body.text.format or {}, ResponseFormat, _NAMES.schema)
        unfinished = read and read[-1].status in ("incomplete", "in_progress")
        chat = ChatRequest(
            names=_NAMES,
            messages=input_items.messages_of(body.instructions, read, toolbox, attachments),
            attachments=attachments,
            tools=toolbox.functions,
            allowed=allowed,
            forced=forced,
            several=several,
            schema=form.answer_schema(_NAMES.schema),
            strict_schema=form.is_strict,
            effort=body.effort,
            budget_tokens=body.budget_tokens,
            variables=body.chat_template_kwargs,
            ending=None if unfinished else PromptEnding.NEW_ANSWER,
            truncates=body.truncation == "auto",
            top_logprobs=body.top_logprobs
            if body.top_logprobs or "message.output_text.logprobs" in body.include
            else None,
        )
        return _Read(body, chat, toolbox, inputs)

    def _create(self, asked: RequestContext) -> PreparedRequest:
        body, chat, toolbox, inputs = self._read(asked)
        wanted = build_chat_generation(
            chat, body, find_chat_model(chat, body.model, asked.service.catalog), asked.caller
        )
        self._note(toolbox, asked)
        settings = {
            "instructions": body.instructions,
            "max_output_tokens": body.cap,
            "metadata": body.metadata if isinstance(body.metadata, dict) else {},
            "parallel_tool_calls": body.parallel_tool_calls,
            "previous_response_id": body.previous_response_id,
            "store": body.store,
            "text": {"format": body.text.format or {"type": "text"}},
            "tool_choice": body.tool_choice,
            "tools": [
                {"parameters": None, "strict": None} | tool if tool["type"] == "function" else tool
                for tool in toolbox.offered
            ],
            "truncation": body.truncation,
        }
        tenant = asked.caller.tenant
        codex = is_codex(asked.request.headers)

        def keep(response: Json) -> None:
            if settings["store"]:
                outputs = list(map(msgspec.json.encode, response["output"]))
                stored = StoredResponse(msgspec.json.encode(response), inputs, outputs)
                self._store.put(tenant, response["id"], stored)

        return PreparedRequest(
            wanted, partial(ResponseWording, settings, toolbox.origins, keep, codex)
        )

    def _note(self, toolbox: ToolSet, asked: RequestContext) -> None:
        """Once for each key and kind."""
        key = asked.caller.tenant.partition("/")[0]
        for kind in sorted(toolbox.left_out)[:8]:
            shown = kind if re.fullmatch(r"[a-z0-9_]{1,40}", kind) else "unknown"
            if (key, shown) not in self._noted and len(self._noted) < _NOTED:
                self._noted.add((key, shown))
                text = f"{key} offers a hosted tool, {shown}. It cannot run here, and is left out."
                asked.service.bus.log("warning", text)

    def _count(self, asked: RequestContext) -> Response:
        body, chat, *_ = self._read(asked)
        tokens = count_tokens(chat, body, asked.service.catalog, asked.caller)
        return json_response({"object": "response.input_tokens", "input_tokens": tokens})

    def _stored(self, asked: RequestContext) -> StoredResponse:
        id = asked.request.path_params["id"]
        if (stored := self._store.get(asked.caller.tenant, id)) is None:
            raise input_items.not_stored(f"Response with id {id[:80]!r}", None)
        return stored

    def _retrieve(self, asked: RequestContext) -> Response:
        if asked.request.query_params.get("stream") == "true":
            raise unsupported("stream", "a stored response is given whole.")
        return Response(self._stored(asked).response, media_type="application/json")

    def _input_items(self, asked: RequestContext) -> Response:
        query = asked.request.query_params
        token = asked.request.path_params["id"].removeprefix(_NAMES.id_prefix)
        inputs = enumerate(map(msgspec.json.decode, self._stored(asked).inputs))
        listed = [_listed(item, f"in_{token}i{number}") for number, item in inputs]
        listed = listed[:: 1 if query.get("order") == "asc" else -1]
        if not re.fullmatch(r"[1-9][0-9]?|100", limit := query.get("limit", "20")):
            raise invalid("limit", "it must be from 1 to 100")
        after = (n + 1 for n, item in enumerate(listed) if item["id"] == query.get("after"))
        page = (rest := listed[max(after, default=0) :])[: int(limit)]
        ends = {"first_id": page[0]["id"], "last_id": page[-1]["id"]} if page else {}
        more = len(rest) > len(page)
        return json_response({"object": "list", "data": page, "has_more": more, **ends})

    def _delete(self, asked: RequestContext) -> Response:
        if not self._store.delete(asked.caller.tenant, id := asked.request.path_params["id"]):
            raise input_items.not_stored(f"Response with id {id[:80]!r}", None)
        return json_response({"id": id, "object": "response", "deleted": True})


def _listed(item: Json, id: str) -> Json:
    """With what a client may leave out of its own."""
    item = {"type": "message", "status": "completed"} | item | {"id": item.get("id") or id}
    if isinstance(text := item.get("content"), str):
        spoken = item.get("role") == "assistant"
        part = {"type": "output_text", "annotations": []} if spoken else {"type": "input_text"}
        item["content"] = [{**part, "text": text}]
    return item


def _cancel(asked: RequestContext) -> Response:
    id = asked.request.path_params["id"]
    (generation := find_own_generation(asked.active, id, asked.caller.tenant)).cancel("client")
    about = {"id": id, "object": "response", "created_at": generation.created}
    tools: Json = {"tools": [], "tool_choice": "auto", "parallel_tool_calls": True}
    return json_response(
        {**about, "model": generation.model, "status": "cancelled", "output": [], **tools}
    )


def _compact(asked: RequestContext) -> Response:
    raise unsupported("compact", 'ask the model for a summary, or send `truncation: "auto"`.')
