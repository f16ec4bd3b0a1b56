"""Binds the API's port, and runs uvicorn on a thread of its own, apart from the terminal UI.

The HTTP protocol here extends uvicorn's with defences against slow and oversized requests. Each
request goes on to `StartupGuard`, and then to `_Api.handle_request`, both in `app.py`.
"""

from __future__ import annotations

import asyncio
import errno
import logging
import resource
import socket
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from http import HTTPStatus
from typing import Any

import httptools
import uvicorn
from starlette.datastructures import Headers
from starlette.types import ASGIApp
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from iq_console.api.app import error_response_for_path
from iq_console.api.errors import ApiError
from iq_console.api.http.connection_limit import ConnectionTable
from scheduler.errors import InferQueueError
from scheduler.file_utils import describe_os_error

# A client is disconnected if its headers take this long, or if it reads nothing for this long.
CLIENT_STALL_TIMEOUT_S = 60.0
_MAX_CONNECTIONS = 4096
# So many file descriptors are never used for connections, so models and recordings can be opened.
_RESERVED_FILE_DESCRIPTORS = 128
# A request's head, which is its URL and headers, may be this large.
_MAX_HEAD_BYTES = 64 << 10
# After an early error response, the rest of the request is read and discarded for this long.
_LINGER_S = 30.0


class HttpServer:
    """Serves an ASGI application on a bound socket, from its construction until `close`."""

    def __init__(self, app: ASGIApp, listener: socket.socket, log: Callable[[str], None]) -> None:
        for name in ("uvicorn", "asyncio"):
            logger = logging.getLogger(name)
            logger.handlers = [_RedactingLogHandler(log)]
            logger.propagate = False
        available = _raise_open_file_limit() - _RESERVED_FILE_DESCRIPTORS
        connections = ConnectionTable(min(_MAX_CONNECTIONS, available))
        protocol: Any = partial(_GuardedHttpProtocol, connections)
        config = uvicorn.Config(
            app,
            http=protocol,
            loop="asyncio",
            ws="none",
            lifespan="off",
            log_config=None,
            access_log=False,
            proxy_headers=False,
            headers=[("server", "inferqueue")],
            timeout_keep_alive=75,
            timeout_graceful_shutdown=2,
        )
        listener.listen(config.backlog)
        self._server = uvicorn.Server(config)
        self._thread = threading.Thread(
            target=self._server.run, args=([listener],), name="http", daemon=True
        )
        self._thread.start()

    def close(self) -> None:
        self._server.should_exit = True
        self._thread.join(5)


def _raise_open_file_limit() -> int:
    """Raises the process's soft limit on open files as far as is useful, and returns the limit."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    soft = max(soft, min(hard, 2 * _MAX_CONNECTIONS))
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))
    return soft


def bind_socket(host: str, port: int) -> socket.socket:
    """Returns a listening socket, or raises an error that tells the operator what to change."""
    try:
        addresses = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
        family, socket_type, protocol, _, address = addresses[0]
        listener = socket.socket(family, socket_type, protocol)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        try:
            listener.bind(address)
            # With SO_REUSEADDR two sockets can bind one port. Only listening excludes the second.
            listener.listen()
        except OSError:
            listener.close()
            raise
    except (OSError, UnicodeError) as error:
        if getattr(error, "errno", None) == errno.EADDRINUSE:
            raise InferQueueError(_port_in_use_message(host, port)) from None
        cause = describe_os_error(error) if isinstance(error, OSError) else error
        raise InferQueueError(f"Cannot listen on {host}:{port}: {cause}. Check --host.") from None
    return listener


def _port_in_use_message(host: str, port: int) -> str:
    """Says whether InferQueue or another program holds a port, going by its Server header."""
    is_inferqueue = False
    local_host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    with suppress(OSError), socket.create_connection((local_host, port), timeout=1) as connection:
        connection.sendall(b"GET /health HTTP/1.0\r\n\r\n")
        is_inferqueue = b"server: inferqueue" in connection.recv(4096)
    if is_inferqueue:
        return (
            f"InferQueue is already serving on port {port}. Watch it with `iq-console attach`, "
            "giving the --state-dir that it was started with, or choose another --port."
        )
    return f"Another program is using port {port}. Stop it, or choose another --port."


def socket_address(listener: socket.socket) -> str:
    """Returns a socket's "host:port" as it is written in a URL, with IPv6 hosts in brackets."""
    host, port = listener.getsockname()[:2]
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


class _GuardedHttpProtocol(HttpToolsProtocol):
    """uvicorn's HTTP/1.1 protocol, with limits on slow clients, header size and open connections.

    It puts each request's `Connection` in the ASGI scope, as `scope["state"]["connection"]`.
    """

    transport: Any
    _stall_timer: asyncio.TimerHandle | None = None
    _head_bytes: int | None = None  # It is None unless a request's head is being read.

    def __init__(self, connections: ConnectionTable, **arguments: Any) -> None:
        super().__init__(**arguments)
        self._connection_table = connections

    def connection_made(self, transport: Any) -> None:
        lingering: Any = _LingeringTransport(transport)
        super().connection_made(lingering)
        self._restart_stall_timer()
        address = self.client[0] if self.client else ""
        self._connection = self._connection_table.add(address, transport.abort)

    def connection_lost(self, exc: Exception | None) -> None:
        self._stop_stall_timer()
        self._connection.remove()
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        if self.transport.is_closing():
            return
        super().data_received(b"")  # This stops uvicorn's keep-alive timer, and parses nothing.
        if self._head_bytes is not None:
            self._head_bytes += len(data)
        self._parse(data)
        if self._head_bytes is not None and self._head_bytes > _MAX_HEAD_BYTES:
            self._reject_large_head()

    def _parse(self, data: bytes) -> None:
        """Feeds bytes to the HTTP parser, and declines any offer to upgrade the protocol.

        Java's client offers HTTP/2 in every request, and httptools drops the body of a request
        with such an offer. So the request is parsed again, without its Upgrade header.
        """
        while True:
            try:
                self.parser.feed_data(data)
                return
            except httptools.HttpParserError:
                break
            except httptools.HttpParserUpgrade as upgrade:
                headers = [b"%s: %s\r\n" % pair for pair in self.headers if pair[0] != b"upgrade"]
                if len(headers) == len(self.headers):
                    break
                method = self.parser.get_method()
                version = self.parser.get_http_version().encode()
                request_line = b"%s %s HTTP/%s\r\n" % (method, self.url, version)
                body_start = upgrade.args[0]
                data = b"".join((request_line, *headers, b"\r\n", data[body_start:]))
                self.parser = httptools.HttpRequestParser(self)
                self.parser.set_dangerous_leniencies(lenient_data_after_close=True)
        if not self.transport.is_closing():
            self.send_400_response("Invalid HTTP request received.")

    def on_message_begin(self) -> None:
        super().on_message_begin()
        self.scope["state"]["connection"] = self._connection
        self.transport.is_mid_request = True
        self._head_bytes = 0
        self._restart_stall_timer()

    def on_headers_complete(self) -> None:
        header_bytes = sum(len(b": \r\n".join(pair)) for pair in self.headers)
        if len(self.url) + header_bytes > _MAX_HEAD_BYTES:
            self._reject_large_head()
        if self._goes_to_app:
            self._head_bytes = None
            self._stop_stall_timer()
            super().on_headers_complete()

    def on_body(self, body: bytes) -> None:
        if self._goes_to_app:
            super().on_body(body)

    def on_message_complete(self) -> None:
        if self._goes_to_app:
            self.transport.is_mid_request = False
            super().on_message_complete()

    @property
    def _goes_to_app(self) -> bool:
        """Whether the request being parsed should reach the ASGI application.

        It should not if it was rejected, or is about to be parsed again without its Upgrade header.
        """
        return not (self.parser.should_upgrade() or self.transport.is_closing())

    def _reject_large_head(self) -> None:
        """Sends a 431 for a URL and headers that are too large, and closes the connection."""
        if self.transport.is_closing():
            return
        if self.cycle is not None and not self.cycle.response_complete:
            self.transport.abort()  # An error would land in the middle of the previous response.
            return
        message = f"The request's URL and headers are over {_MAX_HEAD_BYTES >> 10} KiB. Send less."
        error = ApiError(431, message, "headers_too_large", headers={"connection": "close"})
        path = self.url[:_MAX_HEAD_BYTES].partition(b"?")[0].decode("latin-1")
        response = error_response_for_path(path, Headers(raw=self.headers), error)

        status = HTTPStatus(response.status_code)
        lines = [b"HTTP/1.1 %d %s" % (status, status.phrase.encode())]
        for name, value in (*self.server_state.default_headers, *response.raw_headers):
            lines.append(name + b": " + value)
        self.transport.write(b"\r\n".join((*lines, b"", response.body)))
        self.transport.close()

    def pause_writing(self) -> None:
        super().pause_writing()
        self._restart_stall_timer()

    def resume_writing(self) -> None:
        super().resume_writing()
        self._stop_stall_timer()

    def _restart_stall_timer(self) -> None:
        self._stop_stall_timer()
        self._stall_timer = self.loop.call_later(CLIENT_STALL_TIMEOUT_S, self.transport.abort)

    def _stop_stall_timer(self) -> None:
        if self._stall_timer is not None:
            self._stall_timer.cancel()
            self._stall_timer = None


class _LingeringTransport:
    """Wraps a transport so that it closes without a TCP reset, even if the client is still sending.

    Closing a socket that has unread data resets the connection, and the client then loses the error
    that it was sent. So only the sending half is closed, and the rest of the request is discarded.
    """

    def __init__(self, transport: asyncio.Transport) -> None:
        self._transport = transport
        self.write = transport.write  # Every chunk is written, so this call avoids `__getattr__`.
        self.is_mid_request = False
        self._is_lingering = False

    def __getattr__(self, name: str) -> Any:
        return getattr(self._transport, name)

    def is_closing(self) -> bool:
        return self._is_lingering or self._transport.is_closing()

    def close(self) -> None:
        if not self.is_mid_request:
            self._transport.close()
        elif not self.is_closing():
            self._is_lingering = True
            self._transport.resume_reading()
            asyncio.get_running_loop().call_later(_LINGER_S, self._transport.abort)
            with suppress(OSError):  # The client may have disconnected already.
                self._transport.write_eof()


class _RedactingLogHandler(logging.Handler):
    """Logs only an exception's type and line, because its message could quote a client's prompt."""

    def __init__(self, log: Callable[[str], None]) -> None:
        super().__init__(logging.ERROR)
        self._log = log

    def emit(self, record: logging.LogRecord) -> None:
        if not record.exc_info:
            return
        _, error, trace = record.exc_info
        if trace is None:
            return
        while trace.tb_next:
            trace = trace.tb_next
        module = trace.tb_frame.f_globals.get("__name__")
        self._log(f"HTTP: {type(error).__name__} at {module}:{trace.tb_lineno}")
