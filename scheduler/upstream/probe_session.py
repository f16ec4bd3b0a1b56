"""Opens the HTTP session for an upstream, and reads the replies in which it describes itself.

No message here quotes what an upstream has sent, since a reply may repeat the upstream's API key.
"""

from __future__ import annotations

import os
import secrets
from typing import Any, Literal, TypeVar

import aiohttp
import msgspec

from scheduler.errors import InferQueueError
from scheduler.upstream.address import UpstreamAddress

# This is the `Via` header of all that this process sends, so that it can refuse its own requests.
OWN_VIA = f"1.1 inferqueue-{secrets.token_hex(8)}"
_REPLY_TIMEOUT_S = 5.0
_MAX_REPLY_BYTES = 16 << 20
# llama-server and uvicorn close a connection after five idle seconds. Closing it sooner avoids
# sending a request into a connection that is being closed.
_KEEP_ALIVE_S = 2.0

# "silent" accepts connections, but does not reply. "unknown" is not a server that can be used.
UpstreamFault = Literal["down", "silent", "loading", "key", "unknown"]
_Reply = TypeVar("_Reply")


class UpstreamError(InferQueueError):
    """An upstream cannot be used now. `cause` is the message without the URL and the fix."""

    def __init__(
        self, address: UpstreamAddress, fault: UpstreamFault, cause: str, fix: str
    ) -> None:
        super().__init__(f"The upstream {address.url} {cause}. {fix}")
        self.fault = fault
        self.cause = cause


def open_session(address: UpstreamAddress, keeps_alive: bool = True) -> aiohttp.ClientSession:
    """Returns a session that sends an upstream's key, keeps no cookies and uses no proxy.

    Each call must pass `allow_redirects=False`. Only connecting has a time limit. Without
    `keeps_alive`, each call has a new connection, which cannot have gone stale.
    """
    headers = {"Accept-Encoding": "identity", "User-Agent": "inferqueue", "Via": OWN_VIA}
    if address.key:
        headers["Authorization"] = f"Bearer {address.key}"
    return aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(
            limit=0,
            force_close=not keeps_alive,
            keepalive_timeout=_KEEP_ALIVE_S if keeps_alive else None,
        ),
        cookie_jar=aiohttp.DummyCookieJar(),
        headers=headers,
        timeout=aiohttp.ClientTimeout(sock_connect=_REPLY_TIMEOUT_S),
    )


async def fetch(
    session: aiohttp.ClientSession, address: UpstreamAddress, path: str, body: Any = None
) -> tuple[int, bytes]:
    """Returns the status and the bytes of an upstream's reply to a GET, or to a POST of `body`."""
    try:
        async with session.request(
            "GET" if body is None else "POST",
            address.url + path,
            json=body,
            allow_redirects=False,
            timeout=aiohttp.ClientTimeout(total=_REPLY_TIMEOUT_S),
        ) as response:
            reply = bytearray()
            async for part in response.content.iter_any():
                reply += part
                if len(reply) > _MAX_REPLY_BYTES:
                    cause = f"sends over {_MAX_REPLY_BYTES >> 20} MiB for {path}"
                    raise UpstreamError(address, "unknown", cause, "Check the URL.")
            return response.status, bytes(reply)
    except (aiohttp.ClientError, TimeoutError, ValueError) as error:
        raise connection_error(address, error) from None


async def fetch_json(
    session: aiohttp.ClientSession,
    address: UpstreamAddress,
    path: str,
    shape: type[_Reply],
    body: Any = None,
) -> _Reply | None:
    """Returns an upstream's JSON reply, or None if it is an error or has another shape."""
    status, reply = await fetch(session, address, path, body)
    return decode_reply(reply, shape) if status == 200 else None


def decode_reply(reply: bytes, shape: type[_Reply]) -> _Reply | None:
    """Returns the JSON in a reply, or None if it is not JSON of this shape."""
    try:
        return msgspec.json.decode(reply, type=shape)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
        return None


def connection_error(address: UpstreamAddress, error: Exception) -> UpstreamError:
    """Returns the error for an exception that aiohttp has raised in calling an upstream."""
    if isinstance(error, TimeoutError):
        fix = "Check that it is running, that no firewall is in the way, and whether it uses TLS."
        return UpstreamError(address, "silent", "does not reply", fix)
    if isinstance(error, aiohttp.ClientConnectorCertificateError):
        fix = "Use the name in its certificate, and set SSL_CERT_FILE to its authority's file."
        return UpstreamError(address, "unknown", "has a certificate that is not trusted", fix)
    if isinstance(error, aiohttp.ClientSSLError):
        return UpstreamError(address, "unknown", "does not speak TLS", "Try http:// in its URL.")
    if isinstance(error, ValueError):
        cause = "has a URL or an API key that cannot be sent"
        return UpstreamError(address, "unknown", cause, "Check them for stray characters.")
    if isinstance(error, aiohttp.ClientResponseError):
        return UpstreamError(address, "unknown", "does not speak HTTP", "Check the URL.")
    if isinstance(error, aiohttp.ClientConnectorDNSError):
        return UpstreamError(address, "down", "has an unknown host name", "Check the URL.")
    if isinstance(error, aiohttp.ClientConnectorError):
        # There is no one number if a name's addresses have failed in different ways.
        reason = f" ({os.strerror(error.errno).lower()})" if error.errno else ""
        cause = f"cannot be reached{reason}"
        return UpstreamError(address, "down", cause, "Start it, or check the URL.")
    fix = "Check its log, and whether its URL needs https://."
    return UpstreamError(address, "down", "closed the connection", fix)


def status_error(address: UpstreamAddress, status: int) -> UpstreamError:
    """Returns the error for an HTTP status with which an upstream refuses to describe itself."""
    if status in (401, 403):
        cause = "refuses the API key" if address.key else "wants an API key"
        fix = "Give its key in INFERQUEUE_UPSTREAM_KEY, with --upstream-key-file, or in the config."
        return UpstreamError(address, "key", f"{cause} (HTTP {status})", fix)
    if status in (429, 503):
        cause = f"is loading or busy (HTTP {status})"
        return UpstreamError(address, "loading", cause, "Wait until it is ready.")
    if status == 508:
        fix = "Give the URL of the server that runs the model, or use another --port."
        return UpstreamError(address, "unknown", "is this InferQueue itself", fix)
    if status >= 500:
        return UpstreamError(address, "down", f"fails (HTTP {status})", "Check its log.")
    if 300 <= status < 400:
        fix = "Redirects are not followed, so give the URL that it redirects to."
        return UpstreamError(address, "unknown", f"redirects (HTTP {status})", fix)
    cause = f"has no list of models at /v1/models (HTTP {status})"
    fix = "Give the URL of llama-server, Ollama, vLLM, SGLang or an OpenAI-compatible server."
    return UpstreamError(address, "unknown", cause, fix)
