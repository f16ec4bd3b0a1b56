"""Errors, before a dialect has given them its shape."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import msgspec
from starlette.responses import Response

from scheduler.serving.requests.request_state import RequestResult


def json_response(
    body: Any, status: int = 200, headers: Mapping[str, str] | None = None
) -> Response:
    return Response(msgspec.json.encode(body), status, headers, "application/json")


def retry_after(seconds: float) -> dict[str, str]:
    return {"retry-after": str(max(1, math.ceil(seconds)))}


class ApiError(Exception):
    def __init__(
        self,
        status: int,
        message: str,
        code: str | None = None,
        param: str | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> None:
        super().__init__(message)
        self.status = status
        self.code = code
        self.param = param
        self.headers = dict(headers or {})
        self.overflow: tuple[int, int] | None = None  # the prompt's tokens, and the context's

    @property
    def overloaded(self) -> bool:
        """The server cannot take it now, through no fault of its key's."""
        return self.code == "queue_full" or self.status == 503


def invalid(param: str, problem: str) -> ApiError:
    return ApiError(400, f"Invalid `{param}`: {problem}.", "invalid_value", param)


def unsupported(param: str, why: str) -> ApiError:
    return ApiError(400, f"`{param}` is not supported: {why}", "unsupported_parameter", param)


def error_from_result(result: RequestResult, model: str) -> ApiError:
    """For a request that did not complete."""
    if result.reason in ("draining", "shutdown"):
        return ApiError(503, "The server is stopping.", "shutting_down", headers=retry_after(10))
    if result.reason == "unlisted":
        return ApiError(404, f"The operator has removed {model}.", "model_not_found", "model")
    if result.reason == "model":
        cause = "cannot be loaded, or its files have just been replaced"
        message = f"The model {model} {cause}. The server's log says why."
        return ApiError(500, message, "model_failed", "model")
    headers = retry_after(result.retry_after_s) if result.retry_after_s else {}
    match result.outcome:
        case "rejected":
            full = (
                "The operator holds your requests"
                if result.reason == "held"
                else "The queue is full"
            )
            when = f"in {headers['retry-after']} s" if headers else "later"
            return ApiError(429, f"{full}. Try again {when}.", "queue_full", headers=headers)
        case "timed_out":
            message = f"The request waited {result.wait_s:.0f} s without starting, and expired."
            return ApiError(503, message, "queue_timeout", headers=headers)
        case "cancelled":
            # Not a status that clients retry.
            return ApiError(410, f"The request was cancelled by the {result.reason}.", "cancelled")
    return ApiError(500, f"The request failed: {result.reason}", "server_error")
