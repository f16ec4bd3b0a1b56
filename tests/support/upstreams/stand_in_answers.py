"""The replies of a stand-in, in the format of each route that generates.

Each class gives the events that open a stream, those for a token and those that end it, or else
the whole reply. An event is a dict, or the text `[DONE]`.
"""

import json
import time
import uuid

_ARGUMENTS = '{"city": "Paris"}'


class Answer:
    """What the formats share. With `tools` and a forced `tool_choice`, chat answers with a call."""

    id_prefix = ""
    names_events = False

    def __init__(self, server, body, sequences):
        self.server = server
        self.body = body
        self.sequences = sequences
        self.id = server.answer_id(self.id_prefix, body, uuid.uuid4().hex)
        self.model = server.answer_model(body)
        self.created = int(time.time())

    @property
    def prompt_tokens(self):
        return sum(len(one.prompt) for one in self.sequences[:: self.body.get("n") or 1])

    @property
    def output_tokens(self):
        return sum(one.generated for one in self.sequences)

    @property
    def cached_tokens(self):
        return self.sequences[0].cached_tokens if self.server.tells_cached_tokens else None

    def encode(self, event):
        if isinstance(event, str):
            return f"data: {event}\n\n".encode()
        name = f"event: {event['type']}\n" if self.names_events else ""
        return f"{name}data: {json.dumps(event, separators=(',', ':'))}\n\n".encode()

    def opening(self):
        return []


def text_of(sequence):
    return "".join(f" w{number}" for number in range(sequence.generated))


class Completion(Answer):
    id_prefix = "cmpl-"
    whole_object = chunk_object = "text_completion"

    def _reply(self, kind, choices, **more):
        head = {"id": self.id, "object": kind, "created": self.created, "model": self.model}
        return head | {"choices": choices, **more}

    def _chunk(self, sequence, content, finish_reason=None):
        choice = {"index": sequence.index, **content, "logprobs": None}
        choice |= {"finish_reason": finish_reason, **self.server.choice_fields}
        chunk = self._reply(self.chunk_object, [choice], **self.server.chunk_fields)
        if self._stream_option("continuous_usage_stats") and self._stream_option("include_usage"):
            chunk["usage"] = self._usage()
        return chunk

    def _stream_option(self, name):
        return (self.body.get("stream_options") or {}).get(name)

    def _usage(self):
        usage = {
            "prompt_tokens": self.prompt_tokens,
            "total_tokens": self.prompt_tokens + self.output_tokens,
            "completion_tokens": self.output_tokens,
        }
        if self.cached_tokens is not None:
            usage["prompt_tokens_details"] = {"cached_tokens": self.cached_tokens}
        return usage

    def _piece(self, text, is_last=False):
        return {"text": text}

    def _whole_content(self, sequence):
        return {"text": text_of(sequence)}

    def _finish_reason(self, sequence):
        return sequence.finish_reason

    def token(self, sequence, text, is_last):
        reason = self._finish_reason(sequence) if is_last else None
        piece = self._piece(text, is_last)
        if is_last and self.server.finishes_in_own_chunk:
            return [self._chunk(sequence, piece), self._chunk(sequence, self._piece(""), reason)]
        return [self._chunk(sequence, piece, reason)]

    def ending(self):
        if self._stream_option("include_usage") and self.server.tells_usage:
            return [self._reply(self.chunk_object, [], usage=self._usage()), "[DONE]"]
        return ["[DONE]"]

    def error(self, message):
        error = {"message": message, "type": "InternalServerError", "param": None, "code": 500}
        return [{"error": error}, "[DONE]"]

    def whole(self):
        choices = [
            {"index": one.index, **self._whole_content(one), "logprobs": None}
            | {"finish_reason": self._finish_reason(one), **self.server.choice_fields}
            for one in self.sequences
        ]
        usage = {"usage": self._usage()} if self.server.tells_usage else {}
        return self._reply(self.whole_object, choices, **usage)


class Chat(Completion):
    id_prefix = "chatcmpl-"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    @property
    def _calls(self):
        if not self.body.get("tools") or self.body.get("tool_choice") in (None, "auto", "none"):
            return []
        function = {"name": self.body["tools"][0]["function"]["name"], "arguments": _ARGUMENTS}
        return [{"id": "call_0", "type": "function", "index": 0, "function": function}]

    def _piece(self, text, is_last=False):
        if self._calls:
            return {"delta": {"tool_calls": self._calls} if is_last else {}}
        return {"delta": {"content": text} if text else {}}

    def _whole_content(self, sequence):
        content = None if self._calls else text_of(sequence)
        return {"message": {"role": "assistant", "content": content, "tool_calls": self._calls}}

    def _finish_reason(self, sequence):
        return "tool_calls" if self._calls else sequence.finish_reason

    def opening(self):
        delta = {"delta": {"role": "assistant", "content": ""}}
        return [self._chunk(one, delta) for one in self.sequences]


class Message(Answer):
    """Anthropic's /v1/messages."""

    id_prefix = "msg_"
    names_events = True

    def _usage(self, output_tokens):
        usage = {"input_tokens": self.prompt_tokens, "output_tokens": output_tokens}
        if self.cached_tokens:
            usage["input_tokens"] -= self.cached_tokens
            usage["cache_read_input_tokens"] = self.cached_tokens
        return usage

    def _message(self, content, stop_reason, output_tokens):
        head = {"id": self.id, "type": "message", "role": "assistant", "model": self.model}
        usage = self._usage(output_tokens)
        return head | {"content": content, "stop_reason": stop_reason, "usage": usage}

    @property
    def _stop_reason(self):
        return "end_turn" if self.sequences[0].finish_reason == "stop" else "max_tokens"

    def opening(self):
        block = {"type": "text", "text": ""}
        return [
            {"type": "message_start", "message": self._message([], None, 0)},
            {"type": "content_block_start", "index": 0, "content_block": block},
        ]

    def token(self, sequence, text, is_last):
        delta = {"type": "text_delta", "text": text}
        return [{"type": "content_block_delta", "index": 0, "delta": delta}]

    def ending(self):
        delta = {"stop_reason": self._stop_reason}
        return [
            {"type": "content_block_stop", "index": 0},
            {"type": "message_delta", "delta": delta, "usage": self._usage(self.output_tokens)},
            {"type": "message_stop"},
        ]

    def error(self, message):
        return [{"type": "error", "error": {"type": "internal_error", "message": message}}]

    def whole(self):
        content = [{"type": "text", "text": text_of(self.sequences[0])}]
        return self._message(content, self._stop_reason, self.output_tokens)


class Response(Answer):
    """OpenAI's /v1/responses."""

    id_prefix = "resp_"
    names_events = True
    _PLACE = (("item_id", "msg_0"), ("output_index", 0), ("content_index", 0))
    _events_sent = 0

    def _event(self, kind, **fields):
        self._events_sent += 1
        return {"type": f"response.{kind}", "sequence_number": self._events_sent - 1, **fields}

    def _item(self, status, content):
        head = {"id": "msg_0", "type": "message", "role": "assistant"}
        return head | {"status": status, "content": content}

    def _part(self, text):
        return {"type": "output_text", "text": text, "annotations": []}

    def _response(self, status, output=(), **more):
        head = {"id": self.id, "object": "response", "created_at": self.created}
        tools = {"tools": [], "tool_choice": "auto", "parallel_tool_calls": True}
        return head | {"model": self.model, "status": status, "output": [*output], **tools, **more}

    def opening(self):
        return [
            self._event("created", response=self._response("in_progress")),
            self._event("in_progress", response=self._response("in_progress")),
            self._event("output_item.added", output_index=0, item=self._item("in_progress", [])),
            self._event("content_part.added", **dict(self._PLACE), part=self._part("")),
        ]

    def token(self, sequence, text, is_last):
        return [self._event("output_text.delta", **dict(self._PLACE), delta=text, logprobs=[])]

    def ending(self):
        text = text_of(self.sequences[0])
        response = self.whole()
        return [
            self._event("output_text.done", **dict(self._PLACE), text=text, logprobs=[]),
            self._event("content_part.done", **dict(self._PLACE), part=self._part(text)),
            self._event("output_item.done", output_index=0, item=response["output"][0]),
            self._event("completed", response=response),
        ]

    def error(self, message):
        error = {"code": "server_error", "message": message}
        return [self._event("failed", response=self._response("failed", error=error))]

    def whole(self):
        item = self._item("completed", [self._part(text_of(self.sequences[0]))])
        usage = {
            "input_tokens": self.prompt_tokens,
            "input_tokens_details": {"cached_tokens": self.cached_tokens or 0},
            "output_tokens": self.output_tokens,
            "output_tokens_details": {"reasoning_tokens": 0},
            "total_tokens": self.prompt_tokens + self.output_tokens,
        }
        if self.sequences[0].finish_reason == "stop":
            return self._response("completed", [item], usage=usage)
        details = {"reason": "max_output_tokens"}
        return self._response("incomplete", [item], usage=usage, incomplete_details=details)


FORMATS = {
    "/v1/chat/completions": Chat,
    "/v1/completions": Completion,
    "/v1/messages": Message,
    "/v1/responses": Response,
}
