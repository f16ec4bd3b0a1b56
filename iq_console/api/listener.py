"""Binds the port and runs uvicorn on a thread of its own, apart from the screen's event loop."""

from __future__ import annotations

import asyncio
import errno
import logging
import math
import resource
import socket
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any
from weakref import WeakKeyDictionary

import httptools
import uvicorn
from starlette.types import ASGIApp
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from scheduler.errors import InferQueueError
from scheduler.files import explain

STALL_S = 60.0
_MAX_CONNECTIONS = 4096
_CROWDED = 0.9
_MAX_HEAD_BYTES = 64 << 10
_spares: WeakKeyDictionary[object, dict[_Impatient, None]] = WeakKeyDictionary()  # by server


def bind(host: str, port: int) -> socket.socket:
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
        cause = explain(error) if isinstance(error, OSError) else error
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


def address_of(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


class _Impatient(HttpToolsProtocol):
    """Drops a client that never finishes its headers, or that stops reading.

    Near the limit on connections, the oldest that has no request in hand gives way. So those that
    were refused, or that only sit there, shut nobody out.
    """

    _timer: asyncio.TimerHandle | None = None
    _head_bytes: int | None = 0  # None while a body is being read

    def _watch(self, on: bool) -> None:
        if self._timer is not None:
            self._timer.cancel()
        self._timer = self.loop.call_later(STALL_S, self.transport.abort) if on else None

    def connection_made(self, transport: Any) -> None:
        super().connection_made(transport)
        self._watch(True)
        spare = self._spare
        if spare and len(self.connections) > _CROWDED * (self.limit_concurrency or math.inf):
            del spare[oldest := next(iter(spare))]
            self.connections.discard(oldest)
            oldest.transport.abort()
        spare[self] = None

    @property
    def _spare(self) -> dict[_Impatient, None]:
        return _spares.setdefault(self.server_state, {})

    def on_response_complete(self) -> None:
        if not self.pipeline and not self.transport.is_closing():
            self._spare[self] = None
        super().on_response_complete()

    def data_received(self, data: bytes) -> None:
        self._unset_keepalive_if_required()
        self._parse(data)
        if self._head_bytes is not None and self._timer is not None:
            self._head_bytes += len(data)
            if self._head_bytes > _MAX_HEAD_BYTES:
                self.transport.abort()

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
                method, version = self.parser.get_method(), self.parser.get_http_version()
                kept = [b"%s: %s\r\n" % pair for pair in self.headers if pair[0] != b"upgrade"]
                if len(kept) == len(self.headers):
                    break
                line = b"%s %s HTTP/%s\r\n" % (method, self.url, version.encode())
                data = b"".join((line, *kept, b"\r\n", data[upgrade.args[0] :]))
                self.parser = httptools.HttpRequestParser(self)
                self.parser.set_dangerous_leniencies(lenient_data_after_close=True)
        self.send_400_response("Invalid HTTP request received.")

    def on_message_complete(self) -> None:
        if not self.parser.should_upgrade():
            super().on_message_complete()

    def on_message_begin(self) -> None:
        super().on_message_begin()
        self._head_bytes = 0
        self._watch(True)

    def on_headers_complete(self) -> None:
        if self.parser.should_upgrade():
            return
        self._head_bytes = None
        self._watch(False)
        self._spare.pop(self, None)
        super().on_headers_complete()

    def pause_writing(self) -> None:
        super().pause_writing()
        self._watch(True)

    def resume_writing(self) -> None:
        super().resume_writing()
        self._watch(False)

    def connection_lost(self, exc: Exception | None) -> None:
        self._watch(False)
        self._spare.pop(self, None)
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
            logger.handlers, logger.propagate = [_Errors(log)], False
        config = uvicorn.Config(
            app,
            http=_Impatient,
            loop="asyncio",
            ws="none",
            lifespan="off",
            log_config=None,
            access_log=False,
            proxy_headers=False,
            headers=[("server", "inferqueue")],
            limit_concurrency=min(_MAX_CONNECTIONS, soft - 128),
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
