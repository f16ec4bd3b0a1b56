"""Formats the two chunks that InferQueue itself adds to an upstream's stream."""

from __future__ import annotations

from iq_console.api.http.json_encoding import Json, json_line, sse_event
from scheduler.upstream.routes import Route


def wait_notice_chunk(
    route: Route, notice: Json, model: str, request_id: str, is_codex: bool = False
) -> bytes:
    """Returns a chunk with the fields of `notice`, which no client takes for part of the answer."""
    if route.api == "ollama":  # Its clients parse every line as a part of the answer.
        empty: Json = {"message": {"role": "assistant", "content": ""}}
        output = empty if route.path == "/api/chat" else {"response": ""}
        return json_line({"model": model, **output, "done": False, **notice})
    if route.api == "anthropic":
        return _event("ping", notice)
    if route.api == "responses" and is_codex:
        # Codex times out on comments. Other clients fail on any event before `response.created`.
        return _event("response.in_progress", _response(request_id, "in_progress") | notice)
    return b": waiting %s\n" % json_line(notice) if notice else b": waiting\n\n"


def error_chunk(route: Route, body: Json, request_id: str, has_started: bool = True) -> bytes:
    """Returns the chunk that ends a stream with an error, which is `body` in the route's API."""
    if route.api == "ollama":
        return json_line(body)
    if route.api == "anthropic":
        return _event("error", body)
    if route.api == "responses":
        # OpenAI's client would hide the error behind its own, if the response was never created.
        created = _event("response.created", _response(request_id, "in_progress"))
        failed = _event("response.failed", _response(request_id, "failed", body["error"]))
        return failed if has_started else created + failed
    return sse_event(body)


def _response(id: str, status: str, error: object = None) -> Json:
    fields = {"id": id, "object": "response", "status": status, "output": [], "error": error}
    return {"sequence_number": 0, "response": fields}


def _event(name: str, fields: Json) -> bytes:
    return sse_event({"type": name, **fields}, name)
