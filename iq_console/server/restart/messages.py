"""The messages between the old and the new server of a restart.

The two may be of different releases. So these names, and those of every type inside them, must
stay, and a new field needs a default. Any other change needs a new `FORMAT`.
"""

from __future__ import annotations

from msgspec import Struct

from iq_console.api.access.rate_limits import KeyUsage
from iq_console.api.http.json_encoding import Json
from iq_console.api.stored_responses.transfer import ResponseChange
from iq_console.server.operator_command_types import Command
from scheduler.serving.requests.handed_over_requests import (
    CancelContinued,
    ContinuedOutput,
    ContinueRequest,
)
from scheduler.serving.requests.upstream_call import CallProgress

FORMAT = 1


class _Message(Struct, frozen=True, tag=True):
    """The base of the messages, which tags each with its class name."""


# From the old server


class Hello(_Message, frozen=True):
    """The first message, with what the new server must know to check that it can take over."""

    format: int
    state_dir: bytes
    host: str
    port: int | None
    working_models: tuple[str, ...]
    default_source: bytes  # The model that was chosen for this machine, if none was named.
    models_in_use: tuple[str, ...] = ()  # These are loaded, or have requests.
    wants_wait_notices: bool = False  # A server that does not ask could not decode `WaitNotices`.


class Load(_Message, frozen=True):
    """Says that the old server's models are out of memory."""


class Holds(_Message, frozen=True):
    """Whose waiting requests the operator has forbidden to start: everyone's, or some tenants'."""

    held: bool
    held_tenants: tuple[str, ...]


class RateLimitUsage(_Message, frozen=True):
    """What each API key has recently used of its rate limits."""

    usage_by_key: dict[str, KeyUsage]


class Response(_Message, frozen=True):
    """A response that has been stored or deleted."""

    change: ResponseChange
    wants_reply: bool = False  # It is to be answered by `ResponseApplied`.


class Connection(_Message, frozen=True):
    """A client's connection, whose descriptor is attached. See `DetachedConnection`."""

    held_bytes: bytes
    held_s: float
    tls_client: tuple[str, int] | None = None


class TakeOver(_Message, frozen=True):
    """Says that the new server may serve. More requests and connections can still follow."""


class OperatorCommand(_Message, frozen=True):
    """A command that reached the old server too late."""

    command: Command


class RunClosed(_Message, frozen=True):
    """Says that the old run has ended, and that its predictor has saved what it had learned."""


# From the new server


class Progress(_Message, frozen=True):
    """A line of the new server's start-up, for the operator."""

    text: str


class Checked(_Message, frozen=True):
    """Says that the config and the models' files are in order."""

    content_ids: dict[str, str]  # Each model's `ServedModel.content_id`, by name.


class Loaded(_Message, frozen=True):
    """Says that the new server has started, and only waits for the old one's requests."""

    context_tokens: dict[str, int] = {}  # Each model's context, by name.


class Serving(_Message, frozen=True):
    """Answers `TakeOver`, once the new server accepts connections."""


class ResponseApplied(_Message, frozen=True):
    """Answers one `Response`."""


class WaitNotices(_Message, frozen=True):
    """Where the old server's requests now stand in the queue, for it to tell their clients."""

    by_request_id: dict[str, Json]


ToNewServer = (
    Hello
    | Load
    | Holds
    | ContinueRequest
    | CancelContinued
    | CallProgress
    | RateLimitUsage
    | Response
    | Connection
    | TakeOver
    | OperatorCommand
    | RunClosed
)
ToOldServer = (
    Progress | Checked | Loaded | Serving | ResponseApplied | ContinuedOutput | WaitNotices
)
