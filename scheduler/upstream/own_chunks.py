"""Formats the two chunks that InferQueue itself adds to an upstream's stream."""

from __future__ import annotations

import json
from collections.abc import Mapping
from typing import Any

from scheduler.upstream.routes import Route


def wait_notice_chunk(
    route: Route, notice: Mapping[str, Any], model: str, request_id: str, is_codex: bool = False
) -> bytes:
    """Returns a chunk with the fields of `notice`, which no client takes for part of the answer."""
    if route.api == "ollama":  # Its clients parse every line as a part of the answer.
        empty = {"message": {"role": "assistant", "content": ""}}
        output: Mapping[str, Any] = empty if route.path == "/api/chat" else {"response": ""}
        return f"{json.dumps({'model': model, **output, 'done': False, **notice})}\n".encode()
    if route.api == "anthropic":
        return _event("ping", notice)
    if route.api == "responses" and is_codex:
        # Codex times out on comments. Other clients fail on any event before `response.created`.
        return _event("response.in_progress", {**_response(request_id, "in_progress"), **notice})
    return f": waiting {json.dumps(notice)}\n\n".encode() if notice else b": waiting\n\n"


def error_chunk(
    route: Route, body: Mapping[str, Any], request_id: str, has_started: bool = True
) -> bytes:
    """Returns the chunk that ends a stream with an error, which is `body` in the route's API."""
    if route.api == "ollama":
        return f"{json.dumps(body)}\n".encode()
    if route.api == "anthropic":
        return _event("error", body)
    if route.api == "responses":
        # OpenAI's client would hide the error behind its own, if the response was never created.
        created = _event("response.created", _response(request_id, "in_progress"))
        failed = _event("response.failed", _response(request_id, "failed", body["error"]))
        return failed if has_started else created + failed
    return f"data: {json.dumps(body)}\n\n".encode()


def _response(request_id: str, status: str, error: Any = None) -> dict[str, Any]:
    fields = {
        "id": request_id,
        "object": "response",
        "status": status,
        "output": [],
        "error": error,
    }
    return {"sequence_number": 0, "response": fields}


def _event(name: str, fields: Mapping[str, Any]) -> bytes:
    return f"event: {name}\ndata: {json.dumps({'type': name, **fields})}\n\n".encode()
