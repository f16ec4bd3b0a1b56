"""Formats errors as OpenAI's API does, and in the special form on which Codex retries."""

from __future__ import annotations

from starlette.datastructures import Headers
from starlette.responses import Response

from iq_console.api.dialect_interface import is_codex
from iq_console.api.errors import ApiError
from iq_console.api.http.json_encoding import EVENT_STREAM, Json, json_response, sse_event

_TYPE_BY_STATUS = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}


def error_response(error: ApiError, request_headers: Headers) -> Response:
    """Returns an error as OpenAI's JSON or, if Codex could recover from it, as a failed stream.

    Some releases of the Codex CLI give up on any 400 or 429, but all of them act on the error in a
    `response.failed` event.
    """
    is_worth_retrying = "retry-after" in error.headers and not error.is_over_budget
    is_recoverable = error.context_overflow or is_worth_retrying
    accepts_stream = "text/event-stream" in request_headers.get("accept", "")
    if not (is_recoverable and accepts_stream and is_codex(request_headers)):
        return json_response(error_body(error), error.status, error.headers)
    response = {
        "id": error.headers.get("x-request-id", ""),
        "object": "response",
        "output": [],
        "status": "failed",
        "error": failed_response_error(error),
    }
    event = {"type": "response.failed", "sequence_number": 0, "response": response}
    return Response(sse_event(event, "response.failed"), 200, error.headers, EVENT_STREAM)


def error_body(error: ApiError) -> Json:
    default_type = "server_error" if error.status >= 500 else "invalid_request_error"
    fields: Json = {
        "message": str(error),
        "type": _TYPE_BY_STATUS.get(error.status, default_type),
        "param": error.param,
        "code": error.code,
    }
    if error.context_overflow:  # llama-server's clients read these two fields.
        fields["n_prompt_tokens"] = error.context_overflow.prompt_tokens
        fields["n_ctx"] = error.context_overflow.context_tokens
    return {"error": fields}


def failed_response_error(error: ApiError) -> Json:
    """Returns the `error` field of a failed response in the Responses API.

    Codex retries a `rate_limit_exceeded` after the seconds in its message, so every error that is
    worth retrying takes that form.
    """
    message = str(error)
    if error.context_overflow or error.is_over_budget:
        return {"code": error.code, "message": message}
    retry_after = error.headers.get("retry-after")
    if retry_after is None:
        return {"code": "server_error", "message": message}
    if "Try again in" not in message:
        message += f" Try again in {retry_after} s."
    return {"code": "rate_limit_exceeded", "message": message}
