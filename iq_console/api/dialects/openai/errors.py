"""Errors in OpenAI's shape."""

from __future__ import annotations

from starlette.datastructures import Headers
from starlette.responses import Response

from iq_console.api.endpoint import EVENT_STREAM, Json, sse
from iq_console.api.errors import ApiError, json_response

_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}


def error_body(error: ApiError) -> Json:
    usual = "server_error" if error.status >= 500 else "invalid_request_error"
    fields: Json = {"message": str(error), "type": _TYPES.get(error.status, usual)}
    fields |= {"param": error.param, "code": error.code}
    if error.overflow:  # llama-server's
        fields["n_prompt_tokens"], fields["n_ctx"] = error.overflow
    return {"error": fields}


def is_codex(headers: Headers) -> bool:
    return headers.get("originator", "").lower().startswith("codex")


def failure(error: ApiError) -> Json:
    """Of a response. Codex retries after the seconds that a `rate_limit_exceeded` names."""
    if error.overflow:
        return {"code": error.code, "message": str(error)}
    if (seconds := error.headers.get("retry-after")) is None:
        return {"code": "server_error", "message": str(error)}
    advice = "" if "Try again in" in str(error) else f" Try again in {seconds} s."
    return {"code": "rate_limit_exceeded", "message": f"{error}{advice}"}


def refuse(error: ApiError, headers: Headers) -> Response:
    """Some releases of Codex take any 400 or 429 as final, but all read a stream that fails."""
    recovers = error.overflow or "retry-after" in error.headers
    if not (recovers and is_codex(headers) and "text/event-stream" in headers.get("accept", "")):
        return json_response(error_body(error), error.status, error.headers)
    response = {"id": error.headers.get("x-request-id", ""), "object": "response", "output": []}
    failed = response | {"status": "failed", "error": failure(error)}
    event = {"type": "response.failed", "sequence_number": 0, "response": failed}
    return Response(sse(event, "response.failed"), 200, error.headers, EVENT_STREAM)
