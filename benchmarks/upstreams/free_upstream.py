"""An OpenAI-compatible stand-in that computes nothing, and runs in a process of its own.

A request gets its first token at once, and then one at each step, until its `max_tokens`. The text
of a token is the time at which it was sent, on the clock that all processes of a machine share.
"""

from __future__ import annotations

import asyncio
import json
import multiprocessing
import re
import socket
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass

TOKENS_PER_S = 100
MODEL = "stand-in"
_STREAM_HEAD = (
    b"HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\ntransfer-encoding: chunked\r\n\r\n"
)


def _http_chunk(data: str) -> bytes:
    return f"{len(data):x}\r\n{data}\r\n".encode()


def _event(**fields: object) -> bytes:
    head = {"id": "chatcmpl-0", "object": "chat.completion.chunk", "created": 0, "model": MODEL}
    return _http_chunk(f"data: {json.dumps(head | fields, separators=(',', ':'))}\n\n")


def _token() -> bytes:
    delta = {"content": f" {time.monotonic():.4f}"}
    return _event(choices=[{"index": 0, "delta": delta, "finish_reason": None}])


@dataclass(eq=False)
class _Stream:
    writer: asyncio.StreamWriter
    tokens: int
    closes: bool  # The client has asked for the connection to end with the response.
    sent: int = 0

    def send(self, token: bytes) -> bool:
        """Send a token, and the end after the last one. Return whether more are to come."""
        if self.writer.is_closing():
            return False
        self.sent += 1
        if self.sent == self.tokens:
            token += _event(choices=[{"index": 0, "delta": {}, "finish_reason": "length"}])
            token += _event(choices=[], usage={"prompt_tokens": 9, "completion_tokens": self.sent})
            token += _http_chunk("data: [DONE]\n\n") + _http_chunk("")
        self.writer.write(token)
        if self.sent == self.tokens and self.closes:
            self.writer.close()
        return self.sent < self.tokens


async def _serve(listener: socket.socket) -> None:
    streams: list[_Stream] = []

    async def handle(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        writer.get_extra_info("socket").setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        with suppress(asyncio.IncompleteReadError, ConnectionError):
            while True:
                head = await reader.readuntil(b"\r\n\r\n")
                length = re.search(rb"(?i)content-length: *(\d+)", head)
                body = await reader.readexactly(int(length[1]) if length else 0)
                if head.startswith(b"POST /v1/chat/completions "):
                    closes = b"connection: close" in head.lower()
                    stream = _Stream(writer, json.loads(body)["max_tokens"], closes)
                    if stream.send(_STREAM_HEAD + _token()):
                        streams.append(stream)
                else:
                    writer.write(_plain_reply(head))
        writer.close()

    await asyncio.start_server(handle, sock=listener, backlog=1024)
    due_s = time.monotonic()
    while True:
        due_s += 1 / TOKENS_PER_S
        await asyncio.sleep(due_s - time.monotonic())
        token = _token()
        streams[:] = [stream for stream in streams if stream.send(token)]


def _plain_reply(head: bytes) -> bytes:
    if head.startswith(b"GET /v1/models "):
        status = "200 OK"
        body = json.dumps({"object": "list", "data": [{"id": MODEL}]})
    else:
        status = "404 Not Found"
        body = "{}"
    headers = f"content-type: application/json\r\ncontent-length: {len(body)}"
    return f"HTTP/1.1 {status}\r\n{headers}\r\n\r\n{body}".encode()


@contextmanager
def run_free_upstream() -> Iterator[str]:
    """Run the stand-in on the cores that this process may use now, and yield its URL."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        context = multiprocessing.get_context("fork")
        process = context.Process(target=lambda: asyncio.run(_serve(listener)))
        process.start()
        try:
            yield f"http://127.0.0.1:{listener.getsockname()[1]}"
        finally:
            process.kill()
            process.join()
