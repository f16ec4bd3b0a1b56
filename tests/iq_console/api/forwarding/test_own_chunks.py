"""OpenAI's own client reads the notices and errors that are added to an upstream's stream."""

import httpx
import openai
import pytest
from helpers import CHAT, user

from iq_console.api.forwarding.own_chunks import error_chunk, wait_notice_chunk
from scheduler.upstream.routes import find_route

ERROR = {"error": {"code": "server_error", "message": "It was lost."}}


def client_that_gets(stream):
    transport = httpx.MockTransport(lambda _: httpx.Response(200, content=stream))
    return openai.OpenAI(api_key="none", http_client=httpx.Client(transport=transport))


def test_a_notice_is_skipped_and_an_error_is_raised():
    route = find_route(CHAT)
    stream = wait_notice_chunk(route, {"position": 2}, "ours", "our-id")
    stream += b'data: {"choices": [{"delta": {"content": "a"}}]}\n\n'
    client = client_that_gets(stream + error_chunk(route, ERROR, "our-id"))
    chunks = client.chat.completions.create(model="ours", messages=user("Hi"), stream=True)
    assert next(chunks).choices[0].delta.content == "a"
    with pytest.raises(openai.APIError, match="It was lost"):
        next(chunks)


def test_the_error_of_a_response_that_never_started_is_seen():
    stream = error_chunk(find_route("/v1/responses"), ERROR, "our-id", has_started=False)
    with client_that_gets(stream).responses.stream(model="ours", input="Hi") as events:
        assert list(events)[-1].response.error.message == "It was lost."
