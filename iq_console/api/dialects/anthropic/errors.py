"""Errors in Anthropic's shape."""

from __future__ import annotations

from starlette.datastructures import Headers
from starlette.responses import Response

from iq_console.api.endpoint import Json
from iq_console.api.errors import ApiError, json_response

_OVERLOADED = 529
_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    500: "api_error",
    _OVERLOADED: "overloaded_error",
}


def _status(error: ApiError) -> int:
    return _OVERLOADED if error.overloaded else error.status


def error_body(error: ApiError) -> Json:
    message = str(error)
    if error.overflow:  # Claude Code reads both numbers from these words, and compacts
        message = "prompt is too long: {} tokens > {} maximum".format(*error.overflow)
    elif error.status == 401:
        message = "Send a valid API key as `x-api-key: KEY` or `Authorization: Bearer KEY`."
    kind = _TYPES.get(_status(error), "invalid_request_error")
    return {"type": "error", "error": {"type": kind, "message": message}}


def refuse(error: ApiError, _: Headers) -> Response:
    id = error.headers.get("x-request-id")
    headers = error.headers | ({"request-id": id} if id else {})
    return json_response(error_body(error) | {"request_id": id}, _status(error), headers)
