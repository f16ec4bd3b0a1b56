"""Builds a response event by event. The unstreamed form is where the events end up."""

from __future__ import annotations

import itertools
from collections.abc import AsyncIterator, Callable, Iterator, Mapping

from iq_console.api.dialects.openai.errors import failure
from iq_console.api.dialects.openai.responses.tool_definitions import ToolOrigin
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

# For each kind of text: its item's type and id prefix, and its part's type.
_KINDS = {
    "content": ("message", "msg", "output_text"),
    "reasoning": ("reasoning", "rs", "reasoning_text"),
}
_CALLS: dict[str, tuple[str, str, Json]] = {
    "function": ("function_call", "fc", {"arguments": ""}),
    "custom": ("custom_tool_call", "ctc", {"input": ""}),
    "tool_search": ("tool_search_call", "tsc", {"arguments": {}, "execution": "client"}),
}


class ResponseWording(ResponseFormatter):
    def __init__(
        self,
        settings: Json,
        origins: Mapping[str, ToolOrigin],
        keep: Callable[[Json], None],
        for_codex: bool,
        generation: Generation,
    ) -> None:
        self._generation = generation
        self._origins = origins
        self._keep = keep
        self._for_codex = for_codex
        self._output: list[Json] = []
        self._open: str | None = None  # a kind of call or of text, while the last grows
        self._arguments = ""  # of a call that is sent whole
        self._logprobs: list[Json] = []
        self._numbers = itertools.count()
        self._response: Json = {
            "id": generation.id,
            "object": "response",
            "created_at": generation.created,
            "model": generation.model,
            "status": "in_progress",
            "output": self._output,
            **dict.fromkeys(("error", "incomplete_details", "usage")),
            "temperature": generation.tasks[0].sampling.temperature,
            "top_p": generation.tasks[0].sampling.top_p,
            **settings,
        }

    async def whole(self) -> Json:
        async for _ in self._events():
            pass
        return self._response

    def _line(self, kind: str, fields: Json) -> bytes:
        kind = f"response.{kind}"
        return sse({"type": kind, "sequence_number": next(self._numbers), **fields}, kind)

    def ping(self) -> bytes:
        """Codex counts only events. An agent's instructions and tools are too long to repeat."""
        brief: Json = {"instructions": None, "tools": [], "output": [], "metadata": {}, "text": {}}
        return self._line("in_progress", {"response": self._response | brief})

    async def stream(self) -> AsyncIterator[bytes]:
        try:
            async for kind, fields in self._events():
                yield self._line(kind, fields)
        except ApiError as error:
            yield b"".join(self._line(*event) for event in self._broken_off(error))

    def _leave_incomplete(self) -> None:
        """The last item is not said to be done, or an agent would act on half a call."""
        if self._open is None:
            return
        item = self._output[-1]
        item["status"] = "incomplete"
        if self._open == "custom":
            item["input"] = self._arguments
        elif self._open == "tool_search":
            item["arguments"] = parse_arguments(self._arguments)
        self._open = None

    def _broken_off(self, error: ApiError) -> Iterator[tuple[str, Json]]:
        response = self._response
        cancelled = error.code == "cancelled"
        self._leave_incomplete()
        if cancelled and not self._for_codex:
            response["status"] = "cancelled"
            self._keep(response)
            yield "incomplete", {"response": response}
            return
        # Codex asks again after any ending but this one.
        final = {"code": "invalid_prompt"} if cancelled else {}
        yield (
            "failed",
            {"response": response | {"status": "failed", "error": failure(error) | final}},
        )

    async def _events(self) -> AsyncIterator[tuple[str, Json]]:
        generation = self._generation
        response = self._response
        yield "created", {"response": response}
        yield "in_progress", {"response": response}
        status = "completed"
        async for delta in generation.deltas():
            self._logprobs += generation.token_logprobs(delta.logprobs)
            status = "incomplete" if delta.finish == "length" else status
            empty = delta.finish and not delta.parts and not self._output
            for part in [TextDelta("content", "")] if empty else delta.parts:
                for event in self._part(part):
                    yield event
        if self._open in _CALLS:  # A whole call has been closed by now.
            self._leave_incomplete()
        for event in self._close(status):
            yield event
        prompt, cached, output = generation.counts()
        response["usage"] = {
            "input_tokens": prompt,
            "input_tokens_details": {"cached_tokens": cached, "cache_write_tokens": 0},
            "output_tokens": output,
            "output_tokens_details": {"reasoning_tokens": generation.thought_tokens},
            "total_tokens": prompt + output,
        }
        response |= {"status": status, "inferqueue": generation.timing()}
        if status == "incomplete":
            response["incomplete_details"] = {"reason": "max_output_tokens"}
        self._keep(response)
        yield status, {"response": response, "timings": generation.speeds()}

    def _add(self, kind: str, prefix: str, fields: Json) -> Iterator[tuple[str, Json]]:
        yield from self._close("completed")
        id = f"{prefix}_{self._generation.token}{len(self._output)}"
        self._output.append({"id": id, "type": kind, "status": "in_progress", **fields})
        yield "output_item.added", self._item()

    def _item(self) -> Json:
        return {"output_index": len(self._output) - 1, "item": self._output[-1]}

    def _place(self) -> Json:
        return {"output_index": len(self._output) - 1, "item_id": self._output[-1]["id"]}

    def _part(self, part: OutputDelta) -> Iterator[tuple[str, Json]]:
        if isinstance(part, TextDelta):
            yield from self._text(part)
        elif isinstance(part, ToolCallStart):
            name, namespace, kind = self._origins.get(part.name) or ToolOrigin(part.name)
            item_type, prefix, empty = _CALLS[kind]
            fields = {"call_id": part.id, "name": name, **empty}
            yield from self._add(
                item_type, prefix, fields | ({"namespace": namespace} if namespace else {})
            )
            self._open = kind
            self._arguments = ""
        elif isinstance(part, ArgumentsDelta) and self._open != "function":
            self._arguments += part.text
        elif isinstance(part, ArgumentsDelta):
            self._output[-1]["arguments"] += part.text
            yield "function_call_arguments.delta", self._place() | {"delta": part.text}
        else:
            yield from self._close("completed")

    def _text(self, text: TextDelta) -> Iterator[tuple[str, Json]]:
        item_type, prefix, part_type = _KINDS[text.kind]
        spoken = text.kind == "content"
        if self._open != text.kind:
            fields: Json = {"role": "assistant"} if spoken else {"summary": []}
            yield from self._add(item_type, prefix, fields | {"content": []})
            self._open = text.kind
            part: Json = {"type": part_type, "text": ""}
            part |= {"annotations": [], "logprobs": []} if spoken else {}
            self._output[-1]["content"].append(part)
            yield "content_part.added", self._place() | {"content_index": 0, "part": part}
        part = self._output[-1]["content"][0]
        part["text"] += text.text
        logprobs = self._logprobs
        self._logprobs = []
        part.get("logprobs", []).extend(logprobs)
        delta = {"content_index": 0, "delta": text.text} | (
            {"logprobs": logprobs} if spoken else {}
        )
        yield f"{part_type}.delta", self._place() | delta

    def _close(self, status: str) -> Iterator[tuple[str, Json]]:
        if self._open is None:
            return
        item = self._output[-1]
        if self._open == "function":
            done = {name: item[name] for name in ("name", "arguments")}
            yield "function_call_arguments.done", self._place() | done
        elif self._open == "tool_search":
            item["arguments"] = parse_arguments(self._arguments)
        elif self._open == "custom":
            values = list(parse_arguments(self._arguments).values())  # a model may misname the one
            lone = len(values) == 1 and isinstance(values[0], str)
            text = item["input"] = values[0] if lone else self._arguments
            yield "custom_tool_call_input.delta", self._place() | {"delta": text}
            yield "custom_tool_call_input.done", self._place() | {"input": text}
        else:
            part = item["content"][0]
            place = self._place() | {"content_index": 0}
            done = {name: part[name] for name in ("text", "logprobs") if name in part}
            yield f"{part['type']}.done", place | done
            yield "content_part.done", place | {"part": part}
        self._open = None
        item["status"] = status
        yield "output_item.done", self._item()
