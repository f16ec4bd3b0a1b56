"""Ollama's answers: a line of JSON for each piece, and the figures in the last."""

from __future__ import annotations

import time
from collections.abc import AsyncIterator, Sequence

from iq_console.api.endpoint import Json, ResponseFormatter, json_line, timestamp
from iq_console.api.errors import ApiError
from iq_console.api.generation import Delta, Generation
from iq_console.api.output.answer_parser import join_text, parse_arguments
from scheduler.models.chat.parse.output_deltas import (
    ArgumentsDelta,
    OutputDelta,
    ToolCallEnd,
    ToolCallStart,
)


def head(model: str) -> Json:
    return {"model": model, "created_at": timestamp(time.time())}


def error_body(error: ApiError) -> Json:
    lead = "the input length exceeds the context length. " if error.overflow else ""
    return {"error": f"{lead}{error}"}


class _Lines(ResponseFormatter):
    stream_type = "application/x-ndjson"

    def __init__(self, generation: Generation) -> None:
        self.generation = generation

    def said(self, parts: Sequence[OutputDelta]) -> Json:
        raise NotImplementedError

    def _piece(self, delta: Delta) -> Json:
        logprobs = self.generation.token_logprobs(delta.logprobs)
        fields = head(self.generation.model) | self.said(delta.parts) | {"done": False}
        return fields | ({"logprobs": logprobs} if logprobs else {})

    def ending(self) -> Json:
        """The wait counts in the total alone."""
        generation = self.generation
        gains = self.generation.gains[0]
        result, (prompt, cached, output) = generation.results[0], generation.counts()
        seconds = {
            "total": result.wait_s + result.service_s,
            "load": 0.0,
            "prompt_eval": gains.prompt_s,
            "eval": gains.answer_s,
        }
        return {
            "done": True,
            "done_reason": result.reason,
            **{f"{name}_duration": int(1e9 * spent) for name, spent in seconds.items()},
            "prompt_eval_count": prompt,
            "prompt_eval_cached_count": cached,
            "eval_count": output,
            "inferqueue": generation.timing(),
        }

    async def whole(self) -> Json:
        [delta] = await self.generation.wholes()
        return self._piece(delta) | self.ending()

    def ping(self) -> bytes:
        """Its clients parse every line, so this is a piece with no text."""
        return json_line(self._piece(Delta(0, (), (), None)))

    async def stream(self) -> AsyncIterator[bytes]:
        try:
            async for delta in self.generation.deltas():
                if delta.parts or delta.logprobs:
                    yield json_line(self._piece(delta))
        except ApiError as error:
            yield json_line(error_body(error))
            return
        yield json_line(self._piece(Delta(0, (), (), None)) | self.ending())


def _thinking(parts: Sequence[OutputDelta]) -> Json:
    return {"thinking": thought} if (thought := join_text(parts, "reasoning")) else {}


class ChatLines(_Lines):
    """A call is sent whole, so one that the cap cut short is not sent."""

    def __init__(self, generation: Generation) -> None:
        super().__init__(generation)
        self._call = ToolCallStart("")
        self._arguments = ""
        self._calls = 0

    def said(self, parts: Sequence[OutputDelta]) -> Json:
        calls = []
        for part in parts:
            if isinstance(part, ToolCallStart):
                self._call = part
                self._arguments = ""
            elif isinstance(part, ArgumentsDelta):
                self._arguments += part.text
            elif isinstance(part, ToolCallEnd):
                function = {"name": self._call.name, "arguments": parse_arguments(self._arguments)}
                calls.append({"id": self._call.id, "function": {"index": self._calls, **function}})
                self._calls += 1
        message = {"role": "assistant", "content": join_text(parts, "content"), **_thinking(parts)}
        return {"message": message | ({"tool_calls": calls} if calls else {})}


class GenerateLines(_Lines):
    def __init__(self, generation: Generation, gives_context: bool = False) -> None:
        super().__init__(generation)
        self._gives_context = gives_context

    def said(self, parts: Sequence[OutputDelta]) -> Json:
        return {"response": join_text(parts, "content"), **_thinking(parts)}

    def ending(self) -> Json:
        if not self._gives_context:
            return super().ending()
        tokens = [*self.generation.tasks[0].tokens, *self.generation.gains[0].tokens]
        return super().ending() | {"context": [token for token in tokens if token >= 0]}
