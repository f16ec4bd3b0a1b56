"""Handles the routes of the Responses API: creating, retrieving, deleting and cancelling."""

from __future__ import annotations

import re
import time
from collections.abc import Sequence
from functools import partial
from typing import Annotated, Any, Literal, NamedTuple

import msgspec
from msgspec import Meta, Struct, field
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from iq_console.api.dialect_interface import Endpoint, PreparedRequest, RequestContext, is_codex
from iq_console.api.dialects.openai.chat_request import ResponseFormat
from iq_console.api.dialects.openai.responses.input_items import (
    decode_items,
    items_to_messages,
    newest_items_within_limits,
    not_stored_error,
    resolve_references,
)
from iq_console.api.dialects.openai.responses.stream_events import ResponsesFormatter
from iq_console.api.dialects.openai.responses.tool_definitions import ToolSet
from iq_console.api.errors import invalid_value, unsupported_parameter
from iq_console.api.http.json_decoding import MAX_MESSAGES, convert_fields, decode_body
from iq_console.api.http.json_encoding import Json, json_response
from iq_console.api.prompts.attachments import Attachments
from iq_console.api.prompts.chat_prompt import (
    ChatRequest,
    DialectNames,
    build_chat_generation,
    count_prompt_tokens,
    find_chat_model,
)
from iq_console.api.prompts.reasoning_params import ReasoningFields
from iq_console.api.prompts.sampling_params import TopLogprobs
from iq_console.api.stored_responses.store import RETENTION_S, ResponseStore, StoredResponse
from iq_console.api.submit_and_receive import find_own_generation
from scheduler.errors import ContextLengthError
from scheduler.models.chat.render_and_parse import PromptEnding

_NAMES = DialectNames("resp_", messages_param="input", schema_param="text.format")
_UNSUPPORTED_FIELDS = {
    "conversation": "use `previous_response_id`, or send the whole conversation in `input`.",
    "prompt": "stored prompts do not exist here; use `instructions`.",
    "background": "hold the connection open, or stream.",
}
# These two limits keep clients from flooding the log with warnings about hosted tools.
_MAX_WARNINGS = 256
_MAX_WARNINGS_PER_REQUEST = 8


class _TextOptions(Struct):
    format: dict[str, Any] | None = None


class _ResponsesBody(ReasoningFields, kw_only=True):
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


class _ParsedRequest(NamedTuple):
    body: _ResponsesBody
    chat: ChatRequest
    tools: ToolSet
    input_items: Sequence[bytes]  # These include the items of the previous response.
    inherited_items: int  # So many of them are the previous response's.


class _DeletedResponse(Response):
    """The answer to a DELETE, which is sent once a crash could not bring the response back."""

    def __init__(self, response_id: str, responses: ResponseStore) -> None:
        body = {"id": response_id, "object": "response", "deleted": True}
        super().__init__(msgspec.json.encode(body), media_type="application/json")
        self._responses = responses

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self._responses.wait_until_saved()
        await super().__call__(scope, receive, send)


class ResponsesApi:
    """The endpoints of the Responses API on one server, with the warnings that it has logged."""

    def __init__(self) -> None:
        self._warned: set[tuple[str, str]] = set()  # These are pairs of a tenant and a tool type.

    def endpoints(self) -> list[Endpoint]:
        return [
            Endpoint("POST", "/responses", self._create),
            Endpoint("POST", "/responses/input_tokens", self._count_input_tokens),
            Endpoint("POST", "/responses/compact", _compact),
            Endpoint("GET", "/responses/{id}", self._retrieve),
            Endpoint("GET", "/responses/{id}/input_items", self._list_input_items),
            Endpoint("DELETE", "/responses/{id}", self._delete, lightweight=True),
            Endpoint("POST", "/responses/{id}/cancel", _cancel, lightweight=True),
        ]

    def _create(self, ctx: RequestContext) -> PreparedRequest:
        """Handles POST /v1/responses: tokenizes the chat, and arranges to store the response."""
        body, chat, tools, input_items, inherited_items = self._parse(ctx)
        served_model = find_chat_model(chat, body.model, ctx.catalog)
        request = build_chat_generation(chat, body, served_model, ctx.caller)
        self._warn_of_hosted_tools(tools, ctx)
        # The closure takes these values, so that it keeps neither `ctx` nor `body` in memory.
        tenant = ctx.caller.tenant
        responses = ctx.responses
        is_stored = body.store
        previous_id = body.previous_response_id or ""

        async def store(response: Json) -> None:
            if is_stored:
                stored = StoredResponse(
                    msgspec.json.encode(response),
                    input_items,
                    [msgspec.json.encode(item) for item in response["output"]],
                    time.time() + RETENTION_S,
                    previous_id,
                    inherited_items,
                )
                responses.put(tenant, response["id"], stored)
                await responses.wait_until_saved()

        make_formatter = partial(
            ResponsesFormatter,
            echoed_fields=_echoed_fields(body, tools),
            client_tools=tools.client_tools,
            store=store,
            is_for_codex=is_codex(ctx.request.headers),
        )
        return PreparedRequest(request, make_formatter)

    def _count_input_tokens(self, ctx: RequestContext) -> Response:
        parsed = self._parse(ctx)
        tokens = count_prompt_tokens(parsed.chat, parsed.body, ctx.catalog, ctx.caller)
        return json_response({"object": "response.input_tokens", "input_tokens": tokens})

    def _parse(self, ctx: RequestContext) -> _ParsedRequest:
        """Converts a Responses request, and the conversation that it continues, into a chat."""
        body = decode_body(ctx.body, _ResponsesBody, _UNSUPPORTED_FIELDS)
        body.n = 1  # A response has room for only one answer.
        input_items, inherited_items = self._conversation_items(body, ctx)
        items = decode_items(input_items)
        tools = ToolSet([*body.tools, *(tool for item in items for tool in item.tools)])
        tool_choice = tools.convert_tool_choice(body.tool_choice, body.parallel_tool_calls)
        text_format = convert_fields(body.text.format or {}, ResponseFormat, _NAMES.schema_param)
        last_is_unfinished = items and items[-1].status in ("incomplete", "in_progress")
        wants_logprobs = body.top_logprobs or "message.output_text.logprobs" in body.include
        attachments = Attachments(_NAMES.messages_param)
        chat = ChatRequest(
            names=_NAMES,
            messages=items_to_messages(body.instructions, items, tools, attachments),
            attachments=attachments,
            tools=tools.functions,
            tool_choice=tool_choice,
            response_schema=text_format.to_schema(_NAMES.schema_param),
            strict_schema=text_format.is_strict,
            reasoning_effort=body.effort,
            reasoning_budget=body.budget_for_effort,
            template_variables=body.chat_template_kwargs,
            ending=None if last_is_unfinished else PromptEnding.NEW_ANSWER,
            truncate=body.truncation == "auto",
            top_logprobs=body.top_logprobs if wants_logprobs else None,
        )
        return _ParsedRequest(body, chat, tools, input_items, inherited_items)

    def _conversation_items(
        self, body: _ResponsesBody, ctx: RequestContext
    ) -> tuple[Sequence[bytes], int]:
        """Returns the stored conversation of any `previous_response_id`, then the new `input`.

        The second value is how many of those items are from the stored conversation.
        """
        find_response = partial(ctx.responses.get, ctx.caller.tenant)
        items: list[bytes] = []
        if body.previous_response_id:
            previous = find_response(body.previous_response_id)
            if previous is None:
                subject = f"Previous response with id {body.previous_response_id[:80]!r}"
                raise not_stored_error(subject, "previous_response_id", 400)
            items = [*previous.input_items, *previous.output_items]
        stored_count = len(items)
        if isinstance(body.input, str):
            items += resolve_references([{"role": "user", "content": body.input}], find_response)
        else:
            items += resolve_references(body.input, find_response)

        kept = newest_items_within_limits(items)
        if len(kept) < len(items) and body.truncation != "auto":
            context = ctx.catalog.find(body.model).context_tokens
            raise ContextLengthError(sum(map(len, items)) // 4, context, "input", exact=False)
        dropped_count = len(items) - len(kept)
        return kept, max(0, stored_count - dropped_count)

    def _warn_of_hosted_tools(self, tools: ToolSet, ctx: RequestContext) -> None:
        """Logs that a tool which only OpenAI can run, such as web search, was left out.

        It does so once for each tenant and type of tool.
        """
        tenant = ctx.caller.tenant.partition("/")[0]
        for tool_type in sorted(tools.hosted_types)[:_MAX_WARNINGS_PER_REQUEST]:
            # The type is a client's text, so only a plain identifier is written to the log.
            name = tool_type if re.fullmatch(r"[a-z0-9_]{1,40}", tool_type) else "unknown"
            if (tenant, name) not in self._warned and len(self._warned) < _MAX_WARNINGS:
                self._warned.add((tenant, name))
                text = (
                    f"{tenant} offers a hosted tool, {name}. It cannot run here, and is left out."
                )
                ctx.service.bus.log("warning", text)

    def _retrieve(self, ctx: RequestContext) -> Response:
        if ctx.request.query_params.get("stream") == "true":
            raise unsupported_parameter("stream", "a stored response is given whole.")
        return Response(self._find_stored(ctx).response, media_type="application/json")

    def _list_input_items(self, ctx: RequestContext) -> Response:
        """Returns one page of a stored response's input items, by default the newest first."""
        query = ctx.request.query_params
        id_suffix = ctx.request.path_params["id"].removeprefix(_NAMES.id_prefix)
        items = [
            _with_item_defaults(msgspec.json.decode(item), f"in_{id_suffix}i{index}")
            for index, item in enumerate(self._find_stored(ctx).input_items)
        ]
        if query.get("order") != "asc":
            items.reverse()
        limit = query.get("limit", "20")
        if not re.fullmatch(r"[1-9][0-9]?|100", limit):
            raise invalid_value("limit", "it must be from 1 to 100")

        start = 0
        for index, item in enumerate(items):
            if item["id"] == query.get("after"):
                start = index + 1
        end = start + int(limit)
        page = items[start:end]
        body = {"object": "list", "data": page, "has_more": end < len(items)}
        if page:
            body["first_id"] = page[0]["id"]
            body["last_id"] = page[-1]["id"]
        return json_response(body)

    def _delete(self, ctx: RequestContext) -> Response:
        response_id = ctx.request.path_params["id"]
        if not ctx.responses.delete(ctx.caller.tenant, response_id):
            raise not_stored_error(f"Response with id {response_id[:80]!r}", None)
        return _DeletedResponse(response_id, ctx.responses)

    def _find_stored(self, ctx: RequestContext) -> StoredResponse:
        response_id = ctx.request.path_params["id"]
        stored = ctx.responses.get(ctx.caller.tenant, response_id)
        if stored is None or not _is_of_allowed_model(stored, ctx):
            raise not_stored_error(f"Response with id {response_id[:80]!r}", None)
        return stored


def _is_of_allowed_model(stored: StoredResponse, ctx: RequestContext) -> bool:
    """Whether the API key may see a response, which another of its tenant's keys may have made."""
    if ctx.allowed_models is None:
        return True
    return ctx.catalog.has_model(msgspec.json.decode(stored.response)["model"])


def _cancel(ctx: RequestContext) -> Response:
    response_id = ctx.request.path_params["id"]
    generation = find_own_generation(ctx.active_generations, response_id, ctx.caller.tenant)
    generation.cancel("client")
    return json_response(
        {
            "id": response_id,
            "object": "response",
            "created_at": generation.created,
            "model": generation.model,
            "status": "cancelled",
            "output": [],
            "tools": [],
            "tool_choice": "auto",
            "parallel_tool_calls": True,
        }
    )


def _compact(ctx: RequestContext) -> Response:
    advice = 'ask the model for a summary, or send `truncation: "auto"`.'
    raise unsupported_parameter("compact", advice)


def _echoed_fields(body: _ResponsesBody, tools: ToolSet) -> Json:
    """Returns the request's fields, such as `tools`, that its response must repeat."""
    function_defaults = {"parameters": None, "strict": None}
    return {
        "instructions": body.instructions,
        "max_output_tokens": body.output_limit,
        "metadata": body.metadata if isinstance(body.metadata, dict) else {},
        "parallel_tool_calls": body.parallel_tool_calls,
        "previous_response_id": body.previous_response_id,
        "store": body.store,
        "text": {"format": body.text.format or {"type": "text"}},
        "tool_choice": body.tool_choice,
        "tools": [
            function_defaults | tool if tool["type"] == "function" else tool
            for tool in tools.definitions
        ],
        "truncation": body.truncation,
    }


def _with_item_defaults(item: Json, default_id: str) -> Json:
    """Fills in the fields that a client may omit from an input item, but expects in a listing."""
    item = {"type": "message", "status": "completed", **item, "id": item.get("id") or default_id}
    text = item.get("content")
    if isinstance(text, str):
        if item.get("role") == "assistant":
            item["content"] = [{"type": "output_text", "annotations": [], "text": text}]
        else:
            item["content"] = [{"type": "input_text", "text": text}]
    return item
