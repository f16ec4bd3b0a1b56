"""Defines `ApiError`, the HTTP error that each API formats in its own way, and its causes."""

from __future__ import annotations

import math
import time
import traceback
from collections.abc import Mapping
from typing import NamedTuple

from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from scheduler.core.events import LimitReached
from scheduler.errors import ContextLengthError, ModelError, RequestError
from scheduler.serving.registry.model_replacement import MODEL_CHANGED
from scheduler.serving.requests.request_state import RequestResult


class ContextOverflow(NamedTuple):
    """The length of a prompt that is too long and the model's context size, for an error's body."""

    prompt_tokens: int
    context_tokens: int


class ApiError(Exception):
    """An HTTP error, before it is put in the format of OpenAI's, Anthropic's or another API.

    `code` and `param` follow OpenAI's errors: a name for the kind of error that programs can match
    on, and the request field that is at fault. `limit` is for the recording, and so for `explain`.
    """

    def __init__(
        self,
        status: int,
        message: str,
        code: str | None = None,
        param: str | None = None,
        headers: Mapping[str, str] | None = None,
        limit: LimitReached | None = None,
    ) -> None:
        super().__init__(message)
        self.status = status
        self.code = code
        self.param = param
        self.headers = dict(headers or {})
        self.limit = limit
        self.context_overflow: ContextOverflow | None = None

    @property
    def is_over_budget(self) -> bool:
        """Whether a budget of tokens refuses the request, so that no early retry can succeed."""
        return self.code == "insufficient_quota"

    @property
    def is_overload(self) -> bool:
        """Whether the whole server is busy or unavailable, as opposed to one key being limited."""
        return self.code == "queue_full" or self.status == 503


def retry_after_header(seconds: float) -> dict[str, str]:
    """Returns a Retry-After header, rounded up to a whole number of seconds and at least 1."""
    return {"retry-after": str(max(1, math.ceil(seconds)))}


def local_time(unix_s: float) -> str:
    """Formats a time in this machine's zone, which it names, since the reader's may be another."""
    return time.strftime("%Y-%m-%d %H:%M %Z", time.localtime(unix_s))


def rate_limit_error(limit: LimitReached, retry_after_s: float = 1) -> ApiError:
    """Returns the 429 for a limit that lifts soon, which client libraries retry by themselves."""
    headers = retry_after_header(retry_after_s)
    retry = f"Try again in {headers['retry-after']} s."
    message = f"Rate limit exceeded: this key may use {limit.text}. {retry}"
    return ApiError(429, message, "rate_limit_exceeded", headers=headers, limit=limit)


def budget_error(limit: LimitReached, problem: str) -> ApiError:
    """Returns the 429 for a budget of tokens. `problem` completes a sentence about the budget."""
    message = f"Budget exceeded: {limit.text} {problem}."
    # Without this header, Anthropic's client would sleep for the whole Retry-After.
    headers = {"x-should-retry": "false"}
    if limit.lifts_at is not None:
        message += f" It resets at {local_time(limit.lifts_at)}."
        headers |= retry_after_header(limit.lifts_at - time.time())
    return ApiError(429, message, "insufficient_quota", headers=headers, limit=limit)


def invalid_value(param: str, problem: str) -> ApiError:
    """Returns the 400 error for a request field whose value is wrong."""
    return ApiError(400, f"Invalid `{param}`: {problem}.", "invalid_value", param)


def unsupported_parameter(param: str, advice: str) -> ApiError:
    """Returns the 400 error for a request field that asks for a feature which this server lacks."""
    return ApiError(400, f"`{param}` is not supported: {advice}", "unsupported_parameter", param)


def invalid_grammar(param: str, error: RequestError) -> ApiError:
    """Returns the 400 error for a schema or grammar that could not be compiled."""
    return ApiError(400, f"Invalid `{param}`. {error}", "invalid_schema", param)


def error_from_result(result: RequestResult, model: str) -> ApiError:
    """Returns the HTTP error for a request that the scheduler ended without completing it."""
    if result.reason in ("draining", "shutdown"):
        headers = retry_after_header(10)
        return ApiError(503, "The server is stopping.", "shutting_down", headers=headers)
    if result.limit is not None:
        return budget_error(result.limit, "was used up before this request could finish")
    if result.reason == "unlisted":
        return ApiError(404, f"The operator has removed {model}.", "model_not_found", "model")
    if result.reason == MODEL_CHANGED:
        message = f"The model {model} was changed while it answered. Send the request again."
        return ApiError(503, message, "loading", headers=retry_after_header(1))
    if result.reason == "crash":
        message = (
            f"The engine of {model} kept crashing on this request, even when it ran alone. "
            "Do not send it again unchanged. The server's log has the cause."
        )
        # OpenAI's and Anthropic's clients obey this header. A retry would crash the engine again.
        return ApiError(500, message, "engine_crashed", headers={"x-should-retry": "false"})
    if result.reason in ("upstream_lost", "upstream_refused"):
        return ApiError(502, result.error, result.reason)
    if result.reason == "model":
        cause = "cannot be loaded, or its files have just been replaced"
        message = f"The model {model} {cause}. The server's log says why."
        return ApiError(500, message, "model_failed", "model")

    headers = retry_after_header(result.retry_after_s) if result.retry_after_s else {}
    match result.outcome:
        case "rejected":
            is_held = result.reason == "held"
            cause = "The operator holds your requests" if is_held else "The queue is full"
            when = f"in {headers['retry-after']} s" if headers else "later"
            return ApiError(429, f"{cause}. Try again {when}.", "queue_full", headers=headers)
        case "timed_out":
            message = f"The request waited {result.wait_s:.0f} s without starting, and expired."
            return ApiError(503, message, "queue_timeout", headers=headers)
        case "cancelled":
            # Client libraries do not retry a 410, so a cancelled request stays cancelled.
            return ApiError(410, f"The request was cancelled by the {result.reason}.", "cancelled")
    return ApiError(500, f"The request failed: {result.reason}", "server_error")


def error_from_exception(error: Exception, unknown_route_hint: str) -> ApiError:
    """Returns the HTTP error for any exception that was raised while a request was handled.

    An unexpected exception becomes a 500 with a fixed message, so no internals reach the client.
    """
    if isinstance(error, ApiError):
        return error
    if isinstance(error, ModelError):
        headers = retry_after_header(5) if error.status == 503 else {}
        return ApiError(error.status, str(error), error.code, error.param, headers)
    if isinstance(error, RequestError):
        api_error = ApiError(400, str(error), error.code, error.param)
        if isinstance(error, ContextLengthError):
            api_error.context_overflow = ContextOverflow(error.tokens, error.context)
        return api_error
    if isinstance(error, HTTPException):
        message = f"{error.detail}. {unknown_route_hint}"
        return ApiError(error.status_code, message, "unknown_url", headers=error.headers)
    if isinstance(error, ClientDisconnect):
        return ApiError(400, "The body was cut short.")
    return ApiError(500, "The server met an error of its own. Its log has the cause.")


def release_frames(error: BaseException | None) -> None:
    """Frees the local variables in the tracebacks of an exception and of its causes.

    An exception that came from a thread is in a reference cycle with its future. Its frames hold
    the request's body, which would otherwise stay in memory until a full garbage collection.
    """
    while error is not None:
        traceback.clear_frames(error.__traceback__)
        error = error.__context__
