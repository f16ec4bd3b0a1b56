"""Binds the port and runs uvicorn on a thread of its own, apart from the screen's event loop."""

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

CLIENT_STALL_TIMEOUT_S = 60.0
_MAX_CONNECTIONS = 4096
_MAX_HEAD_BYTES = 64 << 10
_LINGER_S = 30.0


def bind_socket(host: str, port: int) -> socket.socket:
    try:
        family, kind, protocol, _, address = socket.getaddrinfo(
            host, port, type=socket.SOCK_STREAM
        )[0]
        listener = socket.socket(family, kind, protocol)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        try:
            listener.bind(address)
            listener.listen()  # two may bind one port, and only this shuts the second out
        except OSError:
            listener.close()
            raise
    except (OSError, UnicodeError) as error:
        if getattr(error, "errno", None) == errno.EADDRINUSE:
            raise InferQueueError(_occupant(host, port)) from None
        cause = describe_os_error(error) if isinstance(error, OSError) else error
        raise InferQueueError(f"Cannot listen on {host}:{port}: {cause}. Check --host.") from None
    return listener


def _occupant(host: str, port: int) -> str:
    """Our own server names itself in a header."""
    ours = False
    local = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    with suppress(OSError), socket.create_connection((local, port), timeout=1) as connection:
        connection.sendall(b"GET /health HTTP/1.0\r\n\r\n")
        ours = b"server: inferqueue" in connection.recv(4096)
    if ours:
        return (
            f"InferQueue is already serving on port {port}. Watch it with `iq-console attach`, "
            "giving the --state-dir that it was started with, or choose another --port."
        )
    return f"Another program is using port {port}. Stop it, or choose another --port."


def socket_address(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


class _LingeringTransport:
    """A transport that closes without a reset, even while its client is still sending.

    Closing a socket that has unread data resets it, and the client then loses the refusal that it
    was sent. So this closes only its own half, and the rest of the request is read and discarded.
    """

    def __init__(self, transport: asyncio.Transport) -> None:
        self._transport = transport
        self.write = transport.write
        self.mid_request = self._lingering = False

    def __getattr__(self, name: str) -> Any:
        return getattr(self._transport, name)

    def is_closing(self) -> bool:
        return self._lingering or self._transport.is_closing()

    def close(self) -> None:
        if not self.mid_request:
            self._transport.close()
        elif not self.is_closing():
            self._lingering = True
            self._transport.resume_reading()
            asyncio.get_running_loop().call_later(_LINGER_S, self._transport.abort)
            with suppress(OSError):  # The client has gone already.
                self._transport.write_eof()


class _Impatient(HttpToolsProtocol):
    """Drops a client that never finishes its headers, or that stops reading.

    Each request's scope has its `Connection`, as `scope["state"]["connection"]`.
    """

    transport: Any
    _timer: asyncio.TimerHandle | None = None
    _head_bytes: int | None = None  # It is None unless a request's headers are being read.

    def __init__(self, table: ConnectionTable, **arguments: Any) -> None:
        super().__init__(**arguments)
        self._table = table

    def _watch(self, on: bool) -> None:
        if self._timer is not None:
            self._timer.cancel()
        self._timer = (
            self.loop.call_later(CLIENT_STALL_TIMEOUT_S, self.transport.abort) if on else None
        )

    def connection_made(self, transport: Any) -> None:
        lingering: Any = _LingeringTransport(transport)
        super().connection_made(lingering)
        self._watch(True)
        self._connection = self._table.add(self.client[0] if self.client else "", transport.abort)

    def data_received(self, data: bytes) -> None:
        if self.transport.is_closing():
            return
        super().data_received(b"")  # This stops uvicorn's keep-alive timer.
        if self._head_bytes is not None:
            self._head_bytes += len(data)
        self._parse(data)
        if (self._head_bytes or 0) > _MAX_HEAD_BYTES:
            self._refuse_large_head()

    def _refuse_large_head(self) -> None:
        if self.transport.is_closing():
            return
        if self.cycle is not None and not self.cycle.response_complete:
            self.transport.abort()  # A refusal would break into the response before it.
            return
        message = f"The request's URL and headers are over {_MAX_HEAD_BYTES >> 10} KiB. Send less."
        error = ApiError(431, message, "headers_too_large", headers={"connection": "close"})
        path = self.url[:_MAX_HEAD_BYTES].partition(b"?")[0].decode("latin-1")
        response = error_response_for_path(path, Headers(raw=self.headers), error)
        status = HTTPStatus(response.status_code)
        headers = (*self.server_state.default_headers, *response.raw_headers)
        lines = (b"HTTP/1.1 %d %s" % (status, status.phrase.encode()), *map(b": ".join, headers))
        self.transport.write(b"\r\n".join((*lines, b"", response.body)))
        self.transport.close()

    def _parse(self, data: bytes) -> None:
        """The parser drops the body of a request that offers an upgrade, as Java's all do.

        So such a request is parsed again without its offer.
        """
        while True:
            try:
                self.parser.feed_data(data)
                return
            except httptools.HttpParserError:
                break
            except httptools.HttpParserUpgrade as upgrade:
                method = self.parser.get_method()
                version = self.parser.get_http_version()
                kept = [b"%s: %s\r\n" % pair for pair in self.headers if pair[0] != b"upgrade"]
                if len(kept) == len(self.headers):
                    break
                line = b"%s %s HTTP/%s\r\n" % (method, self.url, version.encode())
                data = b"".join((line, *kept, b"\r\n", data[upgrade.args[0] :]))
                self.parser = httptools.HttpRequestParser(self)
                self.parser.set_dangerous_leniencies(lenient_data_after_close=True)
        if not self.transport.is_closing():
            self.send_400_response("Invalid HTTP request received.")

    def on_message_begin(self) -> None:
        super().on_message_begin()
        self.scope["state"]["connection"] = self._connection
        self.transport.mid_request = True
        self._head_bytes = 0
        self._watch(True)

    def on_headers_complete(self) -> None:
        if (
            len(self.url) + sum(len(b": \r\n".join(pair)) for pair in self.headers)
            > _MAX_HEAD_BYTES
        ):
            self._refuse_large_head()
        if self._is_wanted:
            self._head_bytes = None
            self._watch(False)
            super().on_headers_complete()

    def on_body(self, body: bytes) -> None:
        if self._is_wanted:
            super().on_body(body)

    def on_message_complete(self) -> None:
        if self._is_wanted:
            self.transport.mid_request = False
            super().on_message_complete()

    @property
    def _is_wanted(self) -> bool:
        """Whether the request that is being parsed goes to the application."""
        return not (self.parser.should_upgrade() or self.transport.is_closing())

    def pause_writing(self) -> None:
        super().pause_writing()
        self._watch(True)

    def resume_writing(self) -> None:
        super().resume_writing()
        self._watch(False)

    def connection_lost(self, exc: Exception | None) -> None:
        self._watch(False)
        self._connection.forget()
        super().connection_lost(exc)


class _Errors(logging.Handler):
    """Only the kind of an error and its place are logged: its text could quote a client."""

    def __init__(self, log: Callable[[str], None]) -> None:
        super().__init__(logging.ERROR)
        self._log = log

    def emit(self, record: logging.LogRecord) -> None:
        if record.exc_info and (trace := record.exc_info[2]):
            while trace.tb_next:
                trace = trace.tb_next
            place = f"{trace.tb_frame.f_globals.get('__name__')}:{trace.tb_lineno}"
            self._log(f"HTTP: {type(record.exc_info[1]).__name__} at {place}")


class HttpServer:
    def __init__(self, app: ASGIApp, listener: socket.socket, log: Callable[[str], None]) -> None:
        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        with suppress(ValueError, OSError):
            soft = max(soft, min(hard, 2 * _MAX_CONNECTIONS))
            resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))
        for name in ("uvicorn", "asyncio"):
            logger = logging.getLogger(name)
            logger.handlers = [_Errors(log)]
            logger.propagate = False
        connections = ConnectionTable(min(_MAX_CONNECTIONS, soft - 128))
        protocol: Any = partial(_Impatient, connections)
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
