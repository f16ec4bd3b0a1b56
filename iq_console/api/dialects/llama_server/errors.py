"""Errors in llama-server's shape."""

from __future__ import annotations

from starlette.datastructures import Headers
from starlette.responses import Response

from iq_console.api.endpoint import Json
from iq_console.api.errors import ApiError, json_response

_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    429: "rate_limit_error",
    500: "server_error",
    503: "unavailable_error",
}


def error_body(error: ApiError) -> Json:
    status = 503 if error.overloaded else error.status
    kind = _TYPES.get(status, "invalid_request_error")
    fields: Json = {"code": status, "message": str(error), "type": kind, "param": error.param}
    if error.overflow:
        fields["type"] = "exceed_context_size_error"
        fields["n_prompt_tokens"], fields["n_ctx"] = error.overflow
    return {"error": fields}


def refuse(error: ApiError, _: Headers) -> Response:
    body = error_body(error)
    return json_response(body, body["error"]["code"], error.headers)
