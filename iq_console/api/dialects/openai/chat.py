"""`/v1/chat/completions`."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from functools import partial

from iq_console.api.bodies import decode
from iq_console.api.dialects.openai.choices import Choices, joined
from iq_console.api.dialects.openai.conversation import ChatBody, chat_tasks
from iq_console.api.generation import Delta, Generation
from iq_console.api.reply import Json, Parsed
from scheduler.core.plan import Logprob
from scheduler.models.chat.parts import Arguments, CallStart
from scheduler.serving.catalog import Catalog
from scheduler.task import Caller

_REFUSED = {
    "audio": "only text is generated.",
    "functions": "use `tools`.",
    "function_call": "use `tool_choice`.",
    "web_search_options": "this server does not search the web.",
}


def parse(raw: bytearray, catalog: Catalog, caller: Caller) -> Parsed:
    body = decode(raw, ChatBody, _REFUSED)
    return chat_tasks(body, catalog, caller, "chatcmpl-", "response_format"), partial(_Chat, body)


def token_logprobs(logprobs: Sequence[Logprob], pieces: Sequence[bytes]) -> list[Json]:
    """The token that ends an answer has no text, and is left out."""

    def entry(token: int, logprob: float) -> Json:
        piece = pieces[token]
        return {"token": piece.decode(errors="replace"), "logprob": logprob, "bytes": list(piece)}

    return [
        entry(token, logprob) | {"top_logprobs": [entry(*other) for other in top]}
        for token, logprob, top in logprobs
        if pieces[token]
    ]


class _Chat(Choices):
    whole_object, chunk_object = "chat.completion", "chat.completion.chunk"

    def __init__(self, body: ChatBody, generation: Generation) -> None:
        super().__init__(body, generation)
        self._logprobs = body.logprobs
        self._begun: set[int] = set()
        self._calls: Counter[int] = Counter()

    def _calls_of(self, delta: Delta, streamed: bool) -> list[Json]:
        """In a stream, only a call's first piece has its id and name."""
        calls: list[Json] = []
        for part in delta.parts:
            if isinstance(part, CallStart):
                position = {"index": self._calls[delta.index]} if streamed else {}
                function = {"name": part.name, "arguments": ""}
                calls.append(position | {"id": part.id, "type": "function", "function": function})
                self._calls[delta.index] += 1
            elif isinstance(part, Arguments):
                if not calls:
                    index = self._calls[delta.index] - 1
                    calls.append({"index": index, "function": {"arguments": ""}})
                calls[-1]["function"]["arguments"] += part.text
        return calls

    def choice(self, delta: Delta, streamed: bool) -> Json:
        calls = self._calls_of(delta, streamed)
        fields = {
            "content": joined(delta.parts, "content"),
            "reasoning_content": joined(delta.parts, "reasoning"),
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
            content = token_logprobs(delta.logprobs, self.generation.pieces)
            logprobs = {"content": content, "refusal": None}
        return {
            "index": delta.index,
            "delta" if streamed else "message": message,
            "logprobs": logprobs,
            "finish_reason": delta.finish,
        }
