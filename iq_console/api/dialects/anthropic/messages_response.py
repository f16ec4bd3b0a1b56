"""Builds a message event by event. The unstreamed form is where the events end up."""

from __future__ import annotations

from collections.abc import AsyncIterator, Iterator

from iq_console.api.dialects.anthropic.errors import error_body
from iq_console.api.endpoint import Json, ResponseFormatter, sse
from iq_console.api.errors import ApiError
from iq_console.api.generation import Generation
from iq_console.api.output.answer_parser import parse_arguments
from scheduler.models.chat.parse.output_deltas import (
    ArgumentsDelta,
    OutputDelta,
    TextDelta,
    ToolCallStart,
)


class MessageWording(ResponseFormatter):
    def __init__(self, shows_thoughts: bool, generation: Generation) -> None:
        self._generation = generation
        self._shows_thoughts = shows_thoughts
        self._content: list[Json] = []
        self._open = self._started = False
        self._arguments = ""
        self._message: Json = {
            "id": generation.id,
            "type": "message",
            "role": "assistant",
            "model": generation.model,
            **dict.fromkeys(("stop_reason", "stop_sequence")),
        }

    async def whole(self) -> Json:
        async for _ in self._events():
            pass
        extras = {"usage": self._usage(), "inferqueue": self._generation.timing()}
        return self._message | {"content": self._content, **extras}

    async def stream(self) -> AsyncIterator[bytes]:
        try:
            async for event in self._events():
                yield self._start() + sse(event, event["type"])
        except ApiError as error:
            yield sse(error_body(error), "error")

    def ping(self) -> bytes:
        return self._start() + sse({"type": "ping"}, "ping")

    def _start(self) -> bytes:
        """It is held back until something must be sent, by when the cached tokens may be known."""
        if self._started:
            return b""
        self._started = True
        nothing_yet: Json = {"content": [], "stop_reason": None, "stop_sequence": None}
        message = self._message | nothing_yet | {"usage": self._usage() | {"output_tokens": 0}}
        return sse({"type": "message_start", "message": message}, "message_start")

    def _usage(self) -> Json:
        gains = self._generation.gains[0]
        prompt = len(self._generation.tasks[0].tokens)
        return {
            "input_tokens": prompt - gains.cached_tokens,
            "cache_read_input_tokens": gains.cached_tokens,
            "cache_creation_input_tokens": 0,
            "output_tokens": len(gains.tokens),
        }

    async def _events(self) -> AsyncIterator[Json]:
        generation = self._generation
        finish = None
        async for delta in generation.deltas():
            finish = delta.finish
            for part in delta.parts:
                for event in self._part(part):
                    yield event
        for event in () if self._content else self._text(TextDelta("content", "")):
            yield event
        for event in self._close(cut=finish == "length"):
            yield event
        ending = self._ending(finish)
        self._message |= ending
        figures = {"usage": self._usage(), "inferqueue": generation.timing()}
        yield {"type": "message_delta", "delta": ending, **figures}
        yield {"type": "message_stop"}

    def _ending(self, finish: str | None) -> Json:
        generation = self._generation
        result, (prompt, _, output) = generation.results[0], generation.counts()
        if finish == "length":
            full = prompt + output >= generation.context_tokens
            reason = "model_context_window_exceeded" if full else "max_tokens"
        elif finish == "tool_calls":
            reason = "tool_use"
        else:
            reason = "stop_sequence" if result.stop_string else "end_turn"
        stop = result.stop_string if reason == "stop_sequence" else None
        return {"stop_reason": reason, "stop_sequence": stop}

    def _event(self, kind: str, **fields: Json) -> Json:
        return {"type": f"content_block_{kind}", "index": len(self._content) - 1, **fields}

    def _begin(self, block: Json) -> Iterator[Json]:
        yield from self._close()
        self._content.append(block)
        self._open = True
        self._arguments = ""
        yield self._event("start", content_block=block)

    def _part(self, part: OutputDelta) -> Iterator[Json]:
        if isinstance(part, TextDelta):
            if part.kind == "content" or self._shows_thoughts:
                yield from self._text(part)
        elif isinstance(part, ToolCallStart):
            yield from self._begin(
                {"type": "tool_use", "id": part.id, "name": part.name, "input": {}}
            )
        elif isinstance(part, ArgumentsDelta):
            self._arguments += part.text
            yield self._event(
                "delta", delta={"type": "input_json_delta", "partial_json": part.text}
            )
        else:
            yield from self._close()

    def _text(self, part: TextDelta) -> Iterator[Json]:
        kind = "text" if part.kind == "content" else "thinking"
        if not (self._open and self._content[-1]["type"] == kind):
            unsigned = {"signature": ""} if kind == "thinking" else {}
            yield from self._begin({"type": kind, kind: "", **unsigned})
        self._content[-1][kind] += part.text
        yield self._event("delta", delta={"type": f"{kind}_delta", kind: part.text})

    def _close(self, cut: bool = False) -> Iterator[Json]:
        if not self._open:
            return
        block = self._content[-1]
        self._open = False
        if block["type"] == "tool_use":
            block["input"] = parse_arguments(self._arguments)
            if cut:  # As in Anthropic's own streams, the block gets no stop, at which agents act.
                return
        elif block["type"] == "thinking":
            # It vouches for nothing, but clients drop a thought that has none.
            signature = block["signature"] = self._generation.token
            yield self._event("delta", delta={"type": "signature_delta", "signature": signature})
        yield self._event("stop")
