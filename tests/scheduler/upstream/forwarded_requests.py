"""Forwards a request as a replica does, but with no queue, to test the edits and the reader."""

import json

import httpx

from scheduler.task import Caller, ForwardedRequest
from scheduler.upstream.answer_reader import AnswerReader
from scheduler.upstream.request_body import build_body, normalize_names

CHAT = "/v1/chat/completions"
_client = httpx.Client(trust_env=False, timeout=60, verify=False)


def encoded(body):
    return normalize_names({name: json.dumps(value).encode() for name, value in body.items()})


def forwarded(path, body):
    return ForwardedRequest(route=path, fields=encoded(body))


def reader_for(path, body, kind, content_type="text/event-stream"):
    return AnswerReader(forwarded(path, body), kind, "ours", "our-id", content_type, "sk-secret")


def forward(server, kind, path, body):
    """Returns the upstream's response, the bytes that the client would get, and the reader."""
    content = build_body(forwarded(path, body), kind, "tiny", Caller(cache_scope="ana"), "our-id")
    # llama-server closes the connection after a stream, and does not announce that.
    headers = {"content-type": "application/json", "connection": "close"}
    response = _client.post(server.url + path, content=content, headers=headers)
    assert response.status_code == 200, response.text
    reader = reader_for(path, body, kind, response.headers["content-type"])
    return response, reader.feed(response.content) + reader.finish(), reader
