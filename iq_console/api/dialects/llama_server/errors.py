"""Formats errors as llama-server does."""

from __future__ import annotations

from starlette.datastructures import Headers
from starlette.responses import Response

from iq_console.api.errors import ApiError
from iq_console.api.http.json_encoding import Json, json_response

_TYPE_BY_STATUS = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    429: "rate_limit_error",
    500: "server_error",
    503: "unavailable_error",
}


def error_response(error: ApiError, request_headers: Headers) -> Response:
    body = error_body(error)
    return json_response(body, body["error"]["code"], error.headers)


def error_body(error: ApiError) -> Json:
    status = 503 if error.is_overload else error.status
    fields: Json = {
        "code": status,
        "message": str(error),
        "type": _TYPE_BY_STATUS.get(status, "invalid_request_error"),
        "param": error.param,
    }
    if error.context_overflow:
        fields["type"] = "exceed_context_size_error"
        fields["n_prompt_tokens"] = error.context_overflow.prompt_tokens
        fields["n_ctx"] = error.context_overflow.context_tokens
    return {"error": fields}
