"""Reads an upstream's answer on its way to the client, to count its tokens and see how it ends.

The bytes go on as they came, but for the model's name, the id, and counts that only we asked for.
"""

from __future__ import annotations

import re
from typing import Any

import msgspec
from msgspec import Raw, Struct

from scheduler.core.events import UpstreamUsage
from scheduler.errors import InferQueueError
from scheduler.task import ForwardedRequest
from scheduler.upstream import request_body
from scheduler.upstream.request_facts import count_answers
from scheduler.upstream.routes import find_route
from scheduler.upstream.server_info import UpstreamKind

# One event, or an answer that is not streamed, may have this size. Embeddings come close to it.
MAX_HELD_BYTES = 256 << 20
_EVENT_END = re.compile(rb"\n\r?\n")
_LINE_END = re.compile(rb"\n")
_DATA_LINE = re.compile(rb"^data:(.*)", re.MULTILINE)
_CHARS_PER_TOKEN = 4
# A chunk is taken to be one token if its text is no longer than this.
_MAX_TOKEN_CHARS = 16
_LENGTH_REASONS = ("length", "limit", "max_tokens", "incomplete", "model_context_window_exceeded")
_CALL_TYPES = ("tool_use", "function_call", "custom_tool_call")


class _Counts(Struct, gc=False):
    """Has the fields of any API's `usage`, and of llama-server's `timings`."""

    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    total_tokens: int | None = None
    input_tokens: int | None = None
    output_tokens: int | None = None
    cache_read_input_tokens: int | None = None
    cache_creation_input_tokens: int | None = None
    prompt_tokens_details: _Counts | None = None
    input_tokens_details: _Counts | None = None
    cached_tokens: int | None = None
    prompt_n: int | None = None
    cache_n: int | None = None
    predicted_n: int | None = None


class _Part(Struct, gc=False):
    """Has the fields that we read of any API's answer, chunk, choice, message or content block."""

    id: Raw = Raw()
    model: Raw = Raw()
    type: Any = None
    index: int | None = None
    error: Any = None
    choices: list[_Part] | None = None
    delta: _Part | str | None = None
    message: _Part | str | None = None
    response: _Part | str | None = None
    content: list[_Part] | str | None = None
    output: list[_Part] | str | None = None
    content_block: _Part | None = None
    item: _Part | None = None
    tool_calls: list[_Part] | None = None
    function: _Part | None = None
    text: Any = None
    thinking: Any = None
    reasoning: Any = None
    reasoning_content: Any = None
    partial_json: Any = None
    arguments: Any = None
    finish_reason: Any = None
    stop_reason: Any = None
    done_reason: Any = None
    stop_type: Any = None
    status: Any = None
    done: Any = None
    stop: Any = None
    usage: _Counts | None = None
    meta_info: _Counts | None = None
    timings: _Counts | None = None
    prompt_eval_count: int | None = None
    eval_count: int | None = None
    tokens_evaluated: int | None = None
    tokens_predicted: int | None = None


_decode = msgspec.json.Decoder(_Part | list[_Part], strict=False).decode
_decode_fields = msgspec.json.Decoder(dict[str, Raw] | list[Raw]).decode


class AnswerReader:
    """Follows one response with status 200: server-sent events, lines of JSON, or one JSON value.

    `model` and `request_id` are what the client is to see. `secret` is the upstream's API key,
    which is removed from any error.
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
        fields = request_body.normalize_names(forwarded.fields)
        self.finish_reason = "stop"  # This becomes "length" if any answer reaches its limit.
        self.called_tool = False
        self.is_complete = False  # The answer has reached its proper end.
        self.error = ""  # The message of an error that the upstream has sent in the answer.
        self._route = route
        self._own_values = {"model": msgspec.json.encode(model)}
        if request_id:
            self._own_values["id"] = msgspec.json.encode(request_id)
        self._secret = secret
        self._is_sse = "event-stream" in content_type
        self._end = _EVENT_END if self._is_sse else _LINE_END if "ndjson" in content_type else None
        self._drops_usage = request_body.adds_usage_chunk(route, fields, kind)
        self._unasked_names = request_body.added_response_fields(route, fields)
        self._inputs, self._answers = count_answers(route, fields)
        self._counts_each_answer = kind == "llama-server"
        # With vLLM's `stream_interval`, even a short chunk has several tokens.
        self._token_chars = 0 if "stream_interval" in fields or not self._end else _MAX_TOKEN_CHARS
        self._held = bytearray()
        self._texts: list[str] = []
        self._estimated_tokens = 0
        self._finished_answers = 0
        self._index = 0  # The answer that the latest chunk belongs to.
        # These are the upstream's counts, by answer if it counts each answer apart.
        self._prompt_counts: dict[int, int] = {}
        self._cached_counts: dict[int, int] = {}
        self._output_counts: dict[int, int] = {}

    def feed(self, data: bytes) -> bytes:
        """Takes the response's next bytes, and returns the whole events that are now ready."""
        held = self._held
        searched = max(0, len(held) - 2)
        held += data
        start = 0
        ready = b""
        while self._end and (match := self._end.search(held, max(start, searched))):
            ready += self._pass_event(bytes(held[start : match.end()]))
            start = match.end()
        del held[:start]
        if len(held) > MAX_HELD_BYTES:
            raise InferQueueError(
                f"The upstream sent over {MAX_HELD_BYTES >> 20} MiB in one piece."
            )
        return ready

    def finish(self) -> bytes:
        """Returns what is left at the response's end. An event that was cut off is left out."""
        rest = bytes(self._held)
        self._held.clear()
        if self._end is None:
            return self._pass_event(rest)
        was_complete = self.is_complete
        passed = self._pass_event(rest) if rest else b""
        if passed and self.error:
            return passed + (b"\n\n" if self._is_sse else b"\n")
        return passed if was_complete or self.is_complete else b""

    def take_text(self) -> str:
        """Returns the first answer's text since the previous call."""
        text = "".join(self._texts)
        self._texts.clear()
        return text

    @property
    def output_tokens(self) -> int:
        """The tokens of all answers so far, which is an estimate unless `usage` says otherwise."""
        if not self._output_counts:
            return self._estimated_tokens
        counted = sum(self._output_counts.values())
        return counted if self._is_output_counted() else max(counted, self._estimated_tokens)

    @property
    def usage(self) -> UpstreamUsage:
        """The upstream's counts of the prompt, and whether `output_tokens` is its count too."""
        is_estimated = self._route.kind == "generates" and not self._is_output_counted()
        prompts = self._prompt_counts
        if self._counts_each_answer and self._route.kind == "generates":
            # The answers to one prompt are numbered in a row, and each repeats that prompt's count.
            firsts = range(0, self._answers, self._answers // self._inputs)
            prompts = {i: prompts[i] for i in firsts} if all(i in prompts for i in firsts) else {}
        cached = [self._cached_counts[i] for i in prompts if i in self._cached_counts]
        total = sum(prompts.values())
        return UpstreamUsage(
            total or None, min(total, sum(cached)) if cached else None, is_estimated
        )

    def _is_output_counted(self) -> bool:
        expected = self._answers if self._counts_each_answer and self._end else 1
        return self.is_complete and len(self._output_counts) >= expected

    def _pass_event(self, event: bytes) -> bytes:
        """Reads one event, line or whole answer, and returns it as the client is to get it."""
        data = (b"\n".join(_DATA_LINE.findall(event)) if self._is_sse else event).strip()
        try:
            value = _decode(data)
        except (ValueError, RecursionError):
            self._read_unknown(data)
            return self._without_secret(event)
        if isinstance(value, list):  # llama-server answers several prompts with a list.
            for self._index, part in enumerate(value):
                self._read(part)
            self.is_complete = True
            has_names = bool(value and (value[0].model or self._unasked_names))
            return self._rewrite(data) if has_names else event

        named = self._read(value)
        if self.error or (self._is_sse and event.startswith(b"event: error")):
            self.error = self.error or self._message_of(value)
            self.is_complete = False
            return self._without_secret(event)
        if self._end is None:
            self.is_complete = True
        elif self._drops_usage and value.usage and not value.choices:
            return b""
        return self._with_own_names(event, data, named)

    def _read_unknown(self, data: bytes) -> None:
        """Takes note of data that is not an API's usual JSON, such as the end of a stream."""
        if data == b"[DONE]":
            self.is_complete = not self.error
        elif self._end is None:
            self.is_complete = data.endswith((b"}", b"]"))
            if self._route.kind == "generates":
                self._estimated_tokens = len(data) // _CHARS_PER_TOKEN
        elif data.endswith(b"}"):
            self._estimated_tokens += 1

    def _read(self, part: _Part) -> _Part:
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
            self._add_text(self._text_of(part.message or part.response) or self._text_of(part))
            if part.done:
                self._end_answer(part.done_reason)
        elif api == "llama-server":
            self._index = part.index or self._index if self._end is None else part.index or 0
            self._add_text(self._text_of(part))
            if part.stop:
                self._end_answer(part.stop_type)
        else:
            named = self._read_typed_event(part)
        if part.error or named.error or part.type == "error":
            self.error = self._message_of(named)
        if named.usage or part.timings or part.meta_info or part.prompt_eval_count or part.done:
            self._read_counts(named, part)
        return named

    def _read_typed_event(self, event: _Part) -> _Part:
        """Does the work of `_read` for Anthropic's API and the Responses API."""
        inner = event.message or event.response
        named = inner if isinstance(inner, _Part) else event
        if self._end is None:
            self._add_text(self._text_of(event))
            self._end_answer(event.stop_reason or event.status)
        elif event.type == "message_delta":
            if isinstance(event.delta, _Part) and event.delta.stop_reason in _LENGTH_REASONS:
                self.finish_reason = "length"
        elif event.type in ("message_stop", "response.completed", "response.incomplete"):
            self._end_answer(named.status)
        elif event.type == "response.failed":
            self.error = self._message_of(named)
        elif opened := event.content_block or event.item:
            self.called_tool |= opened.type in _CALL_TYPES
        else:
            self._add_text(self._text_of(event.delta))
        return named

    def _text_of(self, part: _Part | str | None) -> str:
        """Returns all that the model has generated in a part, and takes note of any tool call."""
        if not isinstance(part, _Part):
            return part or ""
        text = ""
        reasoning = part.reasoning_content or part.reasoning or part.thinking
        for piece in (reasoning, part.content, part.text, part.partial_json):
            if isinstance(piece, str):
                text += piece
        if part.tool_calls or part.type in _CALL_TYPES:
            self.called_tool = True
        if part.arguments:
            text += str(part.arguments)
        for children in (part.content, part.output, part.tool_calls):
            if isinstance(children, list):
                text += "".join([self._text_of(child.function or child) for child in children])
        return text

    def _add_text(self, text: str) -> None:
        if text:
            is_one_token = len(text) <= self._token_chars
            self._estimated_tokens += 1 if is_one_token else -(-len(text) // _CHARS_PER_TOKEN)
            if self._index == 0:
                self._texts.append(text)

    def _end_answer(self, reason: Any) -> None:
        if reason in _LENGTH_REASONS:
            self.finish_reason = "length"
        elif reason in ("abort", "error"):  # vLLM and SGLang end a request that they gave up so.
            self.error = "The upstream aborted the answer."
        self._finished_answers += 1
        self.is_complete = self._finished_answers >= self._answers or self._route.api != "openai"
        if self._route.api == "llama-server":
            self.is_complete = self._finished_answers >= self._answers

    def _read_counts(self, named: _Part, part: _Part) -> None:
        """Keeps the latest counts. Some servers send 0 for a count that they do not know."""
        usage = named.usage or part.meta_info or _Counts()
        timings = part.timings or _Counts()
        details = usage.prompt_tokens_details or usage.input_tokens_details or _Counts()
        prompt = usage.prompt_tokens or usage.input_tokens or 0
        if self._route.api == "anthropic" and usage.input_tokens is not None:
            prompt += (usage.cache_read_input_tokens or 0) + (
                usage.cache_creation_input_tokens or 0
            )
        elif self._route.kind != "generates":
            prompt = prompt or usage.total_tokens or 0
        if not prompt and timings.cache_n is not None:
            prompt = timings.cache_n + (timings.prompt_n or 0)
        prompt = part.prompt_eval_count or part.tokens_evaluated or prompt
        output = usage.completion_tokens or usage.output_tokens or part.eval_count
        output = output or part.tokens_predicted or timings.predicted_n or 0

        key = self._index if self._counts_each_answer or part.meta_info else 0
        if self._end is None and part.choices:
            key = 0
        if 0 < prompt < 2**31:
            self._prompt_counts[key] = prompt
        if 0 < output < 2**31 and part.type != "message_start":
            self._output_counts[key] = output
        for cached in (timings.cache_n, details.cached_tokens, usage.cache_read_input_tokens):
            if cached is not None and cached >= 0:
                self._cached_counts[key] = cached

    def _with_own_names(self, event: bytes, data: bytes, named: _Part) -> bytes:
        """Puts our name for the model and our id in place of the upstream's."""
        if self._unasked_names and named.stop:
            return event.replace(data, self._rewrite(data))
        edited = event
        for name, ours in self._own_values.items():
            theirs = bytes(getattr(named, name))
            if theirs and theirs != ours:
                if edited.count(theirs) > 1:  # The answer's own text has the same string.
                    return event.replace(data, self._rewrite(data))
                edited = edited.replace(theirs, ours)
        return edited

    def _rewrite(self, data: bytes, is_nested: bool = False) -> bytes:
        """Does the work of `_with_own_names` by encoding the outer object again."""
        value = _decode_fields(data)
        if isinstance(value, list):
            return b"[%s]" % b",".join(self._rewrite(bytes(item)) for item in value)
        fields = {name: bytes(value[name]) for name in value if name not in self._unasked_names}
        fields |= {name: ours for name, ours in self._own_values.items() if name in fields}
        for name in ("message", "response"):
            if "type" in fields and not is_nested and fields.get(name, b"").startswith(b"{"):
                fields[name] = self._rewrite(fields[name], is_nested=True)
        return request_body.encode_object(fields)

    def _message_of(self, part: _Part) -> str:
        error = part.error or part.message
        message = error.get("message") if isinstance(error, dict) else error
        if not message or not isinstance(message, str):
            return "The upstream reported an error."
        return self._without_secret(message.encode()).decode()

    def _without_secret(self, data: bytes) -> bytes:
        return data.replace(self._secret.encode(), b"***") if self._secret else data
