"""Tests the reader of answers on the real llama-server and Ollama, on stand-ins, and on faults."""

import json
import re

import pytest

from scheduler.core.events import UpstreamUsage
from scheduler.errors import InferQueueError
from scheduler.upstream import answer_reader
from scheduler.upstream.answer_reader import without_key
from tests.scheduler.upstream.forwarded_requests import CHAT, forward, reader_for

MESSAGES = [{"role": "user", "content": "say 20"}]
BODIES = {
    CHAT: {"messages": MESSAGES, "max_tokens": 6},
    "/v1/completions": {"prompt": "say 20", "max_tokens": 6},
    "/v1/responses": {"input": MESSAGES, "max_output_tokens": 6},
    "/v1/messages": {"messages": MESSAGES, "max_tokens": 6},
}


def sse(*objects):
    return b"".join(b"data: %s\n\n" % json.dumps(value).encode() for value in objects)


def chunk(text="", finish_reason=None, **delta):
    choice = {"index": 0, "delta": {"content": text, **delta}, "finish_reason": finish_reason}
    return {"id": "theirs-1", "model": "tiny", "choices": [choice]}


def check_routes(server, kind, bodies):
    """Checks that each answer is counted exactly, and is changed only in its name and its id."""
    for path, body in bodies.items():
        for streams in (True, False):
            asked = body | {"stream": streams, "temperature": 0}
            if streams and path.endswith("completions"):
                asked["stream_options"] = {"include_usage": True}
            response, passed, reader = forward(server, kind, path, asked)
            expected = response.content.replace(b'"tiny"', b'"ours"')
            if ids := re.findall(rb'"id": ?("[^"]+")', expected):
                their_id = next((id for id in ids if id.startswith(b'"resp')), ids[0])
                expected = expected.replace(their_id, b'"our-id"')
            assert passed == expected
            assert (reader.is_complete, reader.finish_reason) == (True, "length"), path
            assert (reader.output_tokens, reader.usage.is_output_estimated) == (6, False), path
            assert reader.usage.prompt_tokens and len(reader.take_text()) >= 6


def check_usage_is_hidden(server, kind):
    response, passed, reader = forward(server, kind, CHAT, BODIES[CHAT] | {"stream": True})
    whole = forward(server, kind, CHAT, BODIES[CHAT])[0].json()["usage"]
    assert (reader.usage.prompt_tokens, reader.output_tokens) == (whole["prompt_tokens"], 6)
    assert b"prompt_tokens" not in passed and passed.endswith(b"data: [DONE]\n\n")
    assert passed.count(b'"timings"') == response.content.count(b'"timings"')


def test_llama_server(llama_server):
    native = {"/completion": {"prompt": "say 20", "n_predict": 6}}
    check_routes(llama_server, "llama-server", BODIES | native)
    check_usage_is_hidden(llama_server, "llama-server")


@pytest.mark.parametrize("streams", [True, False])
def test_llama_servers_separate_counts_are_added_up(llama_server, streams):
    def read(path, **body):
        return forward(llama_server, "llama-server", path, body | {"stream": streams})[1:]

    prompts = ["a", "a longer one"]
    alone = [read("/completion", prompt=text, n_predict=1)[1].usage for text in prompts]
    hiding = {"n_cmpl": 2, "n_predict": 6, "response_fields": ["content"]}
    passed, reader = read("/completion", prompt=prompts, **hiding)
    assert reader.usage.prompt_tokens == sum(usage.prompt_tokens for usage in alone)
    assert (reader.output_tokens, reader.usage.is_output_estimated) == (24, False)
    assert b"stop_type" not in passed

    # Some releases report only the first answer's tokens in a response that is not streamed.
    _, reader = read(CHAT, messages=MESSAGES, max_tokens=6, n=2)
    assert reader.output_tokens == 12 or (not streams and reader.usage.is_output_estimated)


def test_ollama(ollama_server):
    options = {"num_predict": 6}
    native = {
        "/api/chat": {"messages": MESSAGES, "options": options},
        "/api/generate": {"prompt": "say 20", "options": options},
    }
    check_routes(ollama_server, "Ollama", BODIES | native)
    check_usage_is_hidden(ollama_server, "Ollama")
    # Once it is asked for `usage`, Ollama puts an empty one in each chunk of a text completion.
    body = BODIES["/v1/completions"] | {"stream": True}
    assert b"usage" not in forward(ollama_server, "Ollama", "/v1/completions", body)[1]


@pytest.mark.parametrize("kind", ["vLLM", "SGLang"])
def test_stand_ins(stand_ins, kind):
    server = stand_ins(kind)
    check_routes(server, kind, BODIES)
    check_usage_is_hidden(server, kind)


@pytest.mark.parametrize("newline", [b"\n", b"\r\n"])
def test_an_event_is_passed_on_with_its_last_byte(newline):
    events = [b": ping\n\n", sse(chunk("é")), sse(chunk("b", "stop")), b"data: [DONE]\n\n"]
    reader = reader_for(CHAT, {"stream": True}, "other", "application/octet-stream")
    for event in events:
        event = event.replace(b"\n", newline)
        *early, last = [reader.feed(bytes([byte])) for byte in event]
        assert not any(early)
        assert last == event.replace(b"theirs-1", b"our-id").replace(b"tiny", b"ours")
    assert (reader.take_text(), reader.is_complete, reader.finish_reason) == ("éb", True, "stop")
    assert (reader.output_tokens, reader.usage) == (2, UpstreamUsage(is_output_estimated=True))


def test_an_answer_that_names_the_model_is_not_changed():
    call = {"function": {"name": "load", "arguments": {"model": "tiny"}}}
    line = {"message": {"content": "tiny", "tool_calls": [call]}, "model": "tiny", "done": False}
    reader = reader_for("/api/chat", {}, "Ollama", "application/x-ndjson")
    passed = reader.feed(json.dumps(line).encode() + b"\n")
    assert json.loads(passed) == line | {"model": "ours"} and passed.endswith(b"}\n")
    assert reader.called_tool


def test_a_cut_stream_is_estimated_and_its_half_event_is_left_out():
    reader = reader_for(CHAT, {"stream": True, "n": 2}, "vLLM")
    running_usage = {"usage": {"prompt_tokens": 9, "completion_tokens": 1}}
    reader.feed(sse(chunk("a") | running_usage, chunk("b" * 40, "stop")) + sse(chunk("c"))[:-9])
    assert (reader.finish(), reader.is_complete) == (b"", False)
    assert (reader.output_tokens, reader.usage) == (11, UpstreamUsage(9, None, True))


@pytest.mark.parametrize(
    ("path", "event"),
    [
        (CHAT, sse({"error": {"message": "Bad sk-secret"}}) + b"data: [DONE]\n\n"),
        (CHAT, sse({"object": "error", "message": "Bad sk-secret"}) + b"data: [DONE]\n\n"),
        ("/v1/messages", b"event: error\n" + sse({"code": 500, "message": "Bad sk-secret"})),
        ("/v1/responses", sse({"type": "error", "message": "Bad sk-secret"})),
        (
            "/v1/responses",
            sse({"type": "response.failed", "response": {"error": {"message": "Bad sk-secret"}}}),
        ),
    ],
)
def test_an_error_in_a_stream_is_passed_on_without_the_key(path, event):
    reader = reader_for(path, {"stream": True}, "other")
    assert reader.feed(event) == event.replace(b"sk-secret", b"***")
    assert (reader.error, reader.is_complete) == ("Bad ***", False)


@pytest.mark.parametrize(("text", "logprob"), [("a", float("-inf")), ("\ud83d", 0)])
def test_what_only_python_takes_for_json_is_read_too(text, logprob):
    usage = {"prompt_tokens": 9, "completion_tokens": 7}
    event = sse(chunk(text, "stop") | {"usage": usage, "logprob": logprob})
    reader = reader_for(CHAT, {"stream": True}, "other")
    assert reader.feed(event) == event.replace(b"theirs-1", b"our-id").replace(b"tiny", b"ours")
    assert (reader.is_complete, reader.output_tokens) == (True, 7)


def test_an_answer_loses_the_key_unless_that_could_be_a_word():
    assert without_key(b"a sk-0123456789", "sk-0123456789", is_error=False) == b"a ***"
    assert without_key(b"run ollama", "ollama", is_error=False) == b"run ollama"


def test_an_aborted_answer_is_not_complete():
    reader = reader_for(CHAT, {"stream": True}, "SGLang")
    reader.feed(sse(chunk("a", "abort")) + b"data: [DONE]\n\n")
    assert reader.error and not reader.is_complete


@pytest.mark.parametrize("body", [b"", b"<html></html>", b'{"choices": [{"message"'])
def test_a_body_that_is_not_an_answer_is_not_complete(body):
    reader = reader_for(CHAT, {}, "other", "application/json")
    assert (reader.feed(body), reader.finish(), reader.is_complete) == (b"", b"", False)


def test_an_endless_event_is_an_error(monkeypatch):
    monkeypatch.setattr(answer_reader, "MAX_HELD_MIB", 1)
    with pytest.raises(InferQueueError, match="over 1 MiB"):
        reader_for(CHAT, {}, "other").feed(b"data: " + b"a" * 2**20)
