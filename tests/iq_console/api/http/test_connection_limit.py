"""Each key gets a share of the connections, and an error reaches its client without a TCP reset."""

import json
import socket
from collections import Counter
from contextlib import ExitStack, closing
from http.client import HTTPConnection

import pytest
from helpers import CHAT, SHORT, http, live, raw_request, totals, until

from iq_console.api import http_server


def connect(server):
    connection = HTTPConnection(server.service.bus.header.address, timeout=60)
    connection.connect()
    return closing(connection)


def post(connection, body, headers, path=CHAT):
    connection.request("POST", path, body, headers)
    response = connection.getresponse()
    return response.status, response.read().decode()


@pytest.mark.slow
def test_a_key_that_opens_every_connection_leaves_the_others_theirs(
    keyed, no_predictor, monkeypatch
):
    monkeypatch.setattr(http_server, "_MAX_CONNECTIONS", 80)
    server, ann, bob = keyed([("ann",), ("bob",)], settings={"max_queue": 500})
    server.service.set_controls(held=True)
    with ExitStack() as held:
        silent = [held.enter_context(connect(server)) for _ in range(10)]
        for count in range(1, 151):
            last = held.enter_context(raw_request(server, SHORT, ann))
            until(lambda count=count: totals(server)["offered"] == count)
        assert b" 429 " in last.recv(100) and len(live(server)) == 30
        for connection in silent:
            connection.request("POST", CHAT, json.dumps(SHORT), {"authorization": f"Bearer {bob}"})
        until(lambda: len(live(server)) == 40)
        for path in (CHAT, "/v1/messages", "/api/chat", "/completion"):
            refusal = http(server, "POST", path, ann, json=SHORT)
            assert refusal.status_code == 429 and "connections" in refusal.text
            assert "retry-after" in refusal.headers
        assert http(server, "GET", "/health", ann).is_success
        server.service.set_controls(held=False)
        assert Counter(connection.getresponse().status for connection in silent) == {200: 10}
    until(lambda: http(server, "POST", CHAT, ann, json=SHORT).is_success)


@pytest.mark.parametrize(
    ("path", "headers"),
    [
        (CHAT, {"cookie": "x" * 70_000}),
        (CHAT, {f"x-{number}": "x" * 1000 for number in range(300)}),
        ("/v1/messages", {"cookie": "x" * 300_000}),
        ("/api/chat", {"cookie": "x" * 3_000_000}),
        ("/completion?" + "x" * 1_000_000, {}),
    ],
    ids=["one read", "many headers", "anthropic", "ollama", "long url"],
)
def test_headers_over_the_limit_get_431(mock_server, path, headers):
    with connect(mock_server) as connection:
        status, text = post(connection, json.dumps(SHORT), headers, path)
    error = json.loads(text)["error"]
    assert status == 431 and "64 KiB" in (error if path == "/api/chat" else error["message"])


def test_headers_within_the_limit_are_read_even_right_behind_a_large_body(mock_server):
    body = json.dumps(SHORT | {"padding": "x" * 100_000})
    head = f"POST {CHAT} HTTP/1.1\r\nHost: localhost\r\nCookie: {'x' * 60_000}\r\n"
    request = f"{head}Content-Length: {len(body)}\r\n\r\n{body}"
    host, port = mock_server.service.bus.header.address.split(":")
    with socket.create_connection((host, int(port)), timeout=60) as connection:
        connection.sendall(
            (request + request.replace("Host", "Connection: close\r\nHost")).encode()
        )
        assert connection.makefile("rb").read().count(b"HTTP/1.1 200") == 2


@pytest.mark.parametrize("headers", [{"connection": "close"}, {"bad name": "x"}])
def test_an_error_reaches_a_client_that_is_still_sending(mock_server, headers):
    with connect(mock_server) as connection:
        status, _ = post(connection, b" " * (40 << 20), headers)
    assert status == (413 if "connection" in headers else 400)
