"""`/v1/chat/completions`."""

from __future__ import annotations

from collections import Counter
from functools import partial

from starlette.responses import Response

from iq_console.api.dialects.openai.chat_request import ChatBody, read_chat
from iq_console.api.dialects.openai.choices import Choices
from iq_console.api.endpoint import Json, PreparedRequest, RequestContext
from iq_console.api.errors import json_response, unsupported
from iq_console.api.generation import Delta, Generation
from iq_console.api.output.answer_parser import join_text
from iq_console.api.prompts.chat_prompt import build_chat_generation, count_tokens, find_chat_model
from scheduler.models.chat.parse.output_deltas import ArgumentsDelta, ToolCallStart


def create(asked: RequestContext) -> PreparedRequest:
    body, chat = read_chat(asked.body)
    if body.add_generation_prompt is False and not body.continue_final_message:
        advice = "false needs `continue_final_message: true`. Or else use /v1/completions."
        raise unsupported("add_generation_prompt", advice)
    wanted = build_chat_generation(
        chat, body, find_chat_model(chat, body.model, asked.service.catalog), asked.caller
    )
    if body.return_token_ids and wanted.tasks[0].images:
        raise unsupported("return_token_ids", "an image has no token ids. Leave the field out.")
    return PreparedRequest(wanted, partial(_Chat, body))


def count(asked: RequestContext) -> Response:
    body, chat = read_chat(asked.body)
    tokens = count_tokens(chat, body, asked.service.catalog, asked.caller)
    return json_response({"object": "response.input_tokens", "input_tokens": tokens})


class _Chat(Choices):
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def __init__(self, body: ChatBody, generation: Generation) -> None:
        super().__init__(body, generation)
        self._logprobs = body.logprobs or bool(body.n_probs)
        self._begun: set[int] = set()
        self._calls: Counter[int] = Counter()

    def envelope(self, kind: str, choices: list[Json]) -> Json:
        """All the answers of a chat have one prompt, so its ids stand beside the choices."""
        fields = super().envelope(kind, choices)
        for choice in choices:
            if "prompt_token_ids" in choice:
                fields["prompt_token_ids"] = choice.pop("prompt_token_ids")
        return fields

    def _calls_of(self, delta: Delta, streamed: bool) -> list[Json]:
        """In a stream, only a call's first piece has its id and name."""
        calls: list[Json] = []
        for part in delta.parts:
            if isinstance(part, ToolCallStart):
                position = {"index": self._calls[delta.index]} if streamed else {}
                function = {"name": part.name, "arguments": ""}
                calls.append(position | {"id": part.id, "type": "function", "function": function})
                self._calls[delta.index] += 1
            elif isinstance(part, ArgumentsDelta):
                if not calls:
                    index = self._calls[delta.index] - 1
                    calls.append({"index": index, "function": {"arguments": ""}})
                calls[-1]["function"]["arguments"] += part.text
        return calls

    def choice(self, delta: Delta, streamed: bool) -> Json:
        calls = self._calls_of(delta, streamed)
        fields = {
            "content": join_text(delta.parts, "content"),
            "reasoning_content": join_text(delta.parts, "reasoning"),
            "tool_calls": calls,
        }
        message: Json = {name: value for name, value in fields.items() if value}
        if delta.index not in self._begun:
            self._begun.add(delta.index)
            message = {
                "role": "assistant",
                "content": None if calls else "",
                "refusal": None,
            } | message
        logprobs = None
        if self._logprobs and (delta.logprobs or not streamed):
            content = self.generation.token_logprobs(
                delta.logprobs, self.shows_every_token, self.names_by_id
            )
            logprobs = {"content": content, "refusal": None}
        return {
            "index": delta.index,
            "delta" if streamed else "message": message,
            "logprobs": logprobs,
            "finish_reason": delta.finish,
            **self.token_ids(delta.index),
        }
