"""`/v1/responses`."""

from __future__ import annotations

import itertools
from collections.abc import AsyncIterator, Iterator
from functools import partial

from iq_console.api.bodies import decode
from iq_console.api.dialects.openai.chat import token_logprobs
from iq_console.api.dialects.openai.conversation import chat_tasks
from iq_console.api.dialects.openai.responses_input import REFUSED, ResponsesBody, as_chat
from iq_console.api.errors import ApiError
from iq_console.api.generation import Generation
from iq_console.api.reply import Json, Parsed, sse
from scheduler.models.chat.parts import Arguments, CallStart, Part, Text
from scheduler.serving.catalog import Catalog
from scheduler.task import Caller

# For each kind of text: its item's type and id prefix, and its part's type.
_KINDS = {
    "content": ("message", "msg", "output_text"),
    "reasoning": ("reasoning", "rs", "reasoning_text"),
}


def parse(raw: bytearray, catalog: Catalog, caller: Caller) -> Parsed:
    body = decode(raw, ResponsesBody, REFUSED)
    wanted = chat_tasks(as_chat(body), catalog, caller, "resp_", "text.format")
    return wanted, partial(_Responses, body)


class _Responses:
    """Builds the response event by event. The unstreamed form is where the events end up."""

    def __init__(self, body: ResponsesBody, generation: Generation) -> None:
        self._generation = generation
        self._output: list[Json] = []
        self._open: str | None = None  # "call", or a kind of text, while the last item grows
        self._logprobs: list[Json] = []
        self._response: Json = {
            "id": generation.id,
            "object": "response",
            "created_at": generation.created,
            "model": generation.model,
            "status": "in_progress",
            "output": self._output,
            **dict.fromkeys(("error", "incomplete_details", "usage")),
            "instructions": body.instructions,
            "max_output_tokens": body.cap,
            "metadata": body.metadata if isinstance(body.metadata, dict) else {},
            "parallel_tool_calls": body.parallel_tool_calls,
            "temperature": generation.tasks[0].sampling.temperature,
            "top_p": generation.tasks[0].sampling.top_p,
            "text": {"format": body.text.format or {"type": "text"}},
            "tool_choice": body.tool_choice,
            "tools": [{"parameters": None, "strict": None} | tool for tool in body.tools],
        }

    async def whole(self) -> Json:
        async for _ in self._events():
            pass
        return self._response

    async def stream(self) -> AsyncIterator[bytes]:
        numbers = itertools.count()

        def line(kind: str, fields: Json) -> bytes:
            kind = f"response.{kind}"
            return sse({"type": kind, "sequence_number": next(numbers), **fields}, kind)

        try:
            async for kind, fields in self._events():
                yield line(kind, fields)
        except ApiError as error:
            failure = {"status": "failed", "error": {"code": "server_error", "message": str(error)}}
            yield line("failed", {"response": self._response | failure})

    async def _events(self) -> AsyncIterator[tuple[str, Json]]:
        generation, response = self._generation, self._response
        yield "created", {"response": response}
        yield "in_progress", {"response": response}
        status = "completed"
        async for delta in generation.deltas():
            self._logprobs += token_logprobs(delta.logprobs, generation.pieces)
            status = "incomplete" if delta.finish == "length" else status
            empty = delta.finish and not delta.parts and not self._output
            for part in [Text("content", "")] if empty else delta.parts:
                for event in self._part(part):
                    yield event
        for event in self._close(status):
            yield event
        prompt, cached, output = generation.counts()
        response["usage"] = {
            "input_tokens": prompt,
            "input_tokens_details": {"cached_tokens": cached, "cache_write_tokens": 0},
            "output_tokens": output,
            "output_tokens_details": {"reasoning_tokens": 0},
            "total_tokens": prompt + output,
        }
        response |= {"status": status, "inferqueue": generation.timing()}
        if status == "incomplete":
            response["incomplete_details"] = {"reason": "max_output_tokens"}
        yield status, {"response": response}

    def _add(self, kind: str, prefix: str, fields: Json) -> Iterator[tuple[str, Json]]:
        yield from self._close("completed")
        id = f"{prefix}_{self._generation.token}{len(self._output)}"
        self._output.append({"id": id, "type": kind, "status": "in_progress", **fields})
        yield "output_item.added", self._item()

    def _item(self) -> Json:
        return {"output_index": len(self._output) - 1, "item": self._output[-1]}

    def _place(self) -> Json:
        return {"output_index": len(self._output) - 1, "item_id": self._output[-1]["id"]}

    def _part(self, part: Part) -> Iterator[tuple[str, Json]]:
        if isinstance(part, Text):
            yield from self._text(part)
        elif isinstance(part, CallStart):
            fields = {"call_id": part.id, "name": part.name, "arguments": ""}
            yield from self._add("function_call", "fc", fields)
            self._open = "call"
        elif isinstance(part, Arguments):
            self._output[-1]["arguments"] += part.text
            yield "function_call_arguments.delta", self._place() | {"delta": part.text}
        else:
            yield from self._close("completed")

    def _text(self, text: Text) -> Iterator[tuple[str, Json]]:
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
        logprobs, self._logprobs = self._logprobs, []
        part.get("logprobs", []).extend(logprobs)
        delta = {"content_index": 0, "delta": text.text} | (
            {"logprobs": logprobs} if spoken else {}
        )
        yield f"{part_type}.delta", self._place() | delta

    def _close(self, status: str) -> Iterator[tuple[str, Json]]:
        if self._open is None:
            return
        item = self._output[-1]
        if self._open == "call":
            done = {name: item[name] for name in ("name", "arguments")}
            yield "function_call_arguments.done", self._place() | done
        else:
            part = item["content"][0]
            place = self._place() | {"content_index": 0}
            done = {name: part[name] for name in ("text", "logprobs") if name in part}
            yield f"{part['type']}.done", place | done
            yield "content_part.done", place | {"part": part}
        self._open, item["status"] = None, status
        yield "output_item.done", self._item()
