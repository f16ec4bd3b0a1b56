"""Reads an upstream's answer on its way to the client, to count its tokens and see how it ends.

The bytes go on as they came, but for the model's name, the id, and counts that only we asked for.
"""

from __future__ import annotations

import re
from typing import Any

import msgspec

from scheduler.core.events import UpstreamUsage
from scheduler.errors import InferQueueError
from scheduler.task import ForwardedRequest
from scheduler.upstream import request_body
from scheduler.upstream.answer_parts import Part
from scheduler.upstream.request_facts import count_answers
from scheduler.upstream.routes import find_route
from scheduler.upstream.server_info import UpstreamKind
from scheduler.upstream.token_counts import TokenCounts

# This bounds one event, or an answer that is not streamed. Embeddings can come close to it.
MAX_HELD_MIB = 256
_EVENT_END = re.compile(rb"\n\r?\n")
_LINE_END = re.compile(rb"\n")
_DATA_LINE = re.compile(rb"^data:(.*)", re.MULTILINE)
_LENGTH_REASONS = ("length", "limit", "max_tokens", "incomplete", "model_context_window_exceeded")
_LAST_EVENTS = ("message_stop", "response.completed", "response.incomplete")
_CALL_TYPES = ("tool_use", "function_call", "custom_tool_call")

# Servers in Python write these, as for a log-probability, though JSON has no such values.
_NOT_JSON = re.compile(r"-?Infinity|NaN|\\ud[89a-f]")
# A shorter key, such as "ollama", may be an ordinary word of an answer.
_MIN_UNMISTAKABLE_KEY_CHARS = 12

_decode_strictly = msgspec.json.Decoder(Part | list[Part], strict=False).decode
_decode_fields = msgspec.json.Decoder(dict[str, msgspec.Raw] | list[msgspec.Raw]).decode


def _decode(data: bytes) -> Any:
    try:
        return _decode_strictly(data)
    except ValueError:
        return _decode_strictly(_NOT_JSON.sub("0", data.decode(errors="replace")))


def without_key(data: bytes, key: str, is_error: bool) -> bytes:
    """Masks an upstream's API key in some of its response."""
    if len(key) >= (1 if is_error else _MIN_UNMISTAKABLE_KEY_CHARS):
        return data.replace(key.encode(), b"***")
    return data


class AnswerReader:
    """Follows one response with status 200: server-sent events, lines of JSON, or one JSON value.

    `model` and `request_id` are what the client is to see. `secret` is the upstream's API key.
    """

    def __init__(
        self,
        forwarded: ForwardedRequest,
        kind: UpstreamKind,
        model: str,
        request_id: str,
        content_type: str,
        secret: str = "",
    ) -> None:
        route = find_route(forwarded.route)
        assert route is not None
        fields = forwarded.fields
        self.called_tool = False
        self.error = ""  # The message of an error that the upstream has sent in the answer.
        self._route = route
        self._kind = kind
        self._secret = secret
        self._own_values = {"model": msgspec.json.encode(model)}
        if request_id:
            self._own_values["id"] = msgspec.json.encode(request_id)
        self._drops_usage = request_body.adds_usage_chunk(route, fields, kind)
        self._unasked_names = request_body.added_response_fields(route, fields)
        self._limit = request_body.read_count(fields, "max_output_tokens")

        # Small servers send their events under any content type, and OpenAI's clients accept that.
        is_whole = content_type.startswith(("application/json", "text/html"))
        streams = route.api != "ollama" and request_body.read_flag(fields, "stream")
        self._is_sse = "event-stream" in content_type or (streams and not is_whole)
        self._end = _EVENT_END if self._is_sse else _LINE_END if "ndjson" in content_type else None
        # With vLLM's `stream_interval`, even a short chunk has several tokens.
        self._has_token_chunks = self._end is not None and "stream_interval" not in fields
        inputs, self._unfinished_answers = count_answers(route, fields, kind)
        self._counts = TokenCounts(route, kind, inputs, self._unfinished_answers)
        self._held = bytearray()
        self._texts: list[str] = []
        self._index = 0  # The answer that the latest chunk belongs to.
        self._has_ended = False
        self._reached_limit = False

    def feed(self, data: bytes) -> bytes:
        """Takes the response's next bytes, and returns the whole events that are now ready."""
        held = self._held
        searched = len(held) - 2
        held += data
        start = 0
        ready = b""
        while self._end and (match := self._end.search(held, max(start, searched))):
            ready += self._pass_event(bytes(held[start : match.end()]))
            start = match.end()
        del held[:start]
        if len(held) > MAX_HELD_MIB << 20:
            raise InferQueueError(f"The upstream sent over {MAX_HELD_MIB} MiB in one piece.")
        return ready

    def finish(self) -> bytes:
        """Returns what is left at the response's end, unless the answer was cut off there."""
        rest = self._pass_event(bytes(self._held)) if self._held else b""
        self._held.clear()
        return rest if self._has_ended or self.error else b""

    def take_text(self) -> str:
        """Returns the first answer's text since the previous call."""
        text = "".join(self._texts)
        self._texts.clear()
        return text

    @property
    def is_complete(self) -> bool:
        """Whether the answer has reached its proper end, with no error."""
        return self._has_ended and not self.error

    @property
    def finish_reason(self) -> str:
        """Is "length" if any answer was cut at a limit, and otherwise "stop"."""
        # llama-server and Ollama call a response "completed" even then.
        is_cut = self._route.api == "responses" and 0 < (self._limit or 0) <= self.output_tokens
        return "length" if self._reached_limit or is_cut else "stop"

    @property
    def output_tokens(self) -> int:
        """The tokens of all answers so far, which is an estimate unless `usage` says otherwise."""
        return self._counts.output_tokens(self.is_complete)

    @property
    def usage(self) -> UpstreamUsage:
        """The upstream's counts of the prompt, and whether `output_tokens` is its count too."""
        return self._counts.usage(self.is_complete)

    def _pass_event(self, event: bytes) -> bytes:
        """Reads one event, line or whole answer, and returns it as the client is to get it."""
        data = (b"\n".join(_DATA_LINE.findall(event)) if self._is_sse else event).strip()
        try:
            value = _decode(data)
            if isinstance(value, Part):
                event = self._pass_object(event, data, value)
            elif self._end is None:  # llama-server answers several prompts with a list.
                for index, part in enumerate(value):
                    self._index = index
                    self._read(part)
                self._has_ended = True
                if value and (value[0].model or self._unasked_names):
                    event = self._rewrite(data)
        except (ValueError, RecursionError):
            self._read_unknown(data)
        return without_key(event, self._secret, bool(self.error))

    def _pass_object(self, event: bytes, data: bytes, part: Part) -> bytes:
        named = self._read(part)
        if self._end is None:
            self._has_ended = True
        elif event.startswith(b"event: error"):  # llama-server marks it in no other way.
            self._note_error(part)

        if self._drops_usage and part.usage and self._is_sse:
            if not part.choices:
                return b""
            if self._kind != "other":  # An unknown server may send `usage` without being asked.
                return event.replace(data, self._rewrite(data, "usage"))
        if self._unasked_names and part.stop:
            return event.replace(data, self._rewrite(data))
        edited = event
        for name, ours in self._own_values.items():
            theirs = bytes(getattr(named, name))
            if theirs and theirs != ours:
                if edited.count(theirs) > 1:  # The answer itself has the same string.
                    return event.replace(data, self._rewrite(data))
                edited = edited.replace(theirs, ours)
        return edited

    def _rewrite(self, data: bytes, unwanted_name: str = "") -> bytes:
        """Encodes an object again with our name and id, and without what only we asked for."""
        value = _decode_fields(data)
        if isinstance(value, list):
            return b"[%s]" % b",".join(self._rewrite(bytes(item)) for item in value)
        unwanted = (unwanted_name, *self._unasked_names)
        fields = {name: bytes(value[name]) for name in value if name not in unwanted}
        fields |= {name: ours for name, ours in self._own_values.items() if name in fields}
        for name in ("message", "response"):
            if "type" in fields and fields.get(name, b"").startswith(b"{"):
                fields[name] = self._rewrite(fields[name])
        return request_body.encode_object(fields)

    def _read_unknown(self, data: bytes) -> None:
        """Takes note of data that is not an API's usual JSON, such as the end of a stream."""
        if data == b"[DONE]":
            self._has_ended = True
        elif data.endswith((b"}", b"]")):
            self._has_ended |= self._end is None
            if self._route.kind == "generates":
                self._counts.add_text(b"." if self._end else data, self._has_token_chunks)

    def _read(self, part: Part) -> Part:
        """Takes note of a chunk or an answer, and returns the object with its model and its id."""
        api = self._route.api
        named = part
        if api == "openai":
            for choice in part.choices or ():
                self._index = choice.index or 0
                self._add_text(self._text_of(choice.delta or choice.message or choice))
                if choice.finish_reason:
                    self._end_answer(choice.finish_reason)
        elif api == "ollama":
            self._add_text(self._text_of(part) + self._text_of(part.message or part.response))
            if part.done:
                self._end_answer(part.done_reason)
        elif api == "llama-server":
            self._index = part.index or 0
            self._add_text(self._text_of(part))
            if part.stop:
                self._end_answer(part.stop_type)
        else:
            named = self._read_typed_event(part)
        if named.error or part.type in ("error", "response.failed") or part.object == "error":
            self._note_error(named)
        if named.usage or part.timings or part.meta_info or part.prompt_eval_count or part.done:
            self._counts.read(part, named.usage, self._index)
        return named

    def _read_typed_event(self, event: Part) -> Part:
        """Does the work of `_read` for Anthropic's API and the Responses API."""
        inner = event.message or event.response
        named = inner if isinstance(inner, Part) else event
        if self._end is None:
            self._add_text(self._text_of(event))
            self._end_answer(event.stop_reason or event.status)
        elif event.type in _LAST_EVENTS:
            self._end_answer(named.status)
            self._has_ended = True
        elif opened := event.content_block or event.item:
            self.called_tool |= opened.type in _CALL_TYPES
        elif event.type == "message_delta" and isinstance(event.delta, Part):
            self._reached_limit = event.delta.stop_reason in _LENGTH_REASONS
        else:
            self._add_text(self._text_of(event.delta))
        return named

    def _text_of(self, part: Part | str | None) -> str:
        """Returns all that the model has generated in a part, and takes note of any tool call."""
        if not isinstance(part, Part):
            return part or ""
        text = ""
        reasoning = part.reasoning_content or part.reasoning or part.thinking
        for piece in (reasoning, part.content, part.output, part.text, part.tool_calls):
            if isinstance(piece, str):
                text += piece
            elif isinstance(piece, list):
                text += "".join([self._text_of(item) for item in piece if isinstance(item, Part)])
        if part.tool_calls or part.type in _CALL_TYPES:
            self.called_tool = True
        arguments = (part.function or part).arguments or part.partial_json
        return f"{text}{arguments}" if arguments else text

    def _add_text(self, text: str) -> None:
        if text and self._route.kind == "generates":
            self._counts.add_text(text, self._has_token_chunks)
            if self._index == 0:
                self._texts.append(text)

    def _end_answer(self, reason: Any) -> None:
        self._reached_limit |= reason in _LENGTH_REASONS
        if reason in ("abort", "error"):  # vLLM and SGLang say this of a request that they gave up.
            self.error = self.error or "The upstream aborted the answer."
        self._unfinished_answers -= 1
        self._has_ended |= self._unfinished_answers <= 0

    def _note_error(self, part: Part) -> None:
        error = part.error or part.message
        message = error.get("message") if isinstance(error, dict) else error
        if not message or not isinstance(message, str):
            message = "The upstream reported an error."
        self.error = without_key(message.encode(), self._secret, is_error=True).decode()
