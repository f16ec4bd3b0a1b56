"""Tests which routes may be called, and the edits to a request that is forwarded."""

import json

import pytest

from scheduler.errors import InferQueueError
from scheduler.task import Caller, ForwardedRequest
from scheduler.upstream.request_body import build_body, limit_tokens
from scheduler.upstream.routes import find_route
from tests.scheduler.upstream.forwarded_requests import CHAT, encoded, forwarded


def sent(body, kind="vLLM", scope="ana", path=CHAT, request_id="id"):
    caller = Caller(cache_scope=scope)
    return json.loads(build_body(forwarded(path, body), kind, "theirs", caller, request_id))


def limited(path, body):
    fields = limit_tokens(find_route(path), encoded(body), 100)
    return {name: json.loads(value) for name, value in fields.items()}


def test_only_inference_routes_are_found():
    assert find_route("/chat/completions").path == CHAT
    assert find_route("/v2/rerank").path == "/v1/rerank"
    for path in ("/api/pull", "/api/delete", "/slots/0", "/props", "/v1/load_lora_adapter"):
        assert find_route(path) is None
    assert find_route("/v1/completions/../../api/pull") is None


def test_unknown_fields_go_on_byte_for_byte():
    fields = {"model": b'"ours"', "Odd": b'{ "b":1.50, "a":"\\u00e9", "a":1e999 }', "n": b"2"}
    body = build_body(ForwardedRequest(route=CHAT, fields=fields), "Ollama", "x", Caller(), "id")
    assert body == b'{"model":"x","Odd":{ "b":1.50, "a":"\\u00e9", "a":1e999 },"n":2}'


def test_a_name_in_another_case_cannot_choose_the_model():
    body = {"model": "ours", "MODEL": "other", "\u017ftream": True, "Messages": []}
    assert sent(body, "Ollama") == {
        "model": "theirs",
        "stream": True,
        "messages": [],
        "stream_options": {"include_usage": True},
    }


@pytest.mark.parametrize("stream", [True, 1, "yes"])
def test_a_client_cannot_turn_usage_off(stream):
    options = {"include_usage": True, "Include_Usage": False, "other": 1}
    asked = sent({"stream": stream, "stream_options": options})["stream_options"]
    assert list(asked.items())[-2:] == [("other", 1), ("include_usage", True)]
    assert sent({"stream": stream, "stream_options": 0})["stream_options"]["include_usage"]
    assert "stream_options" not in sent({"stream": False})  # vLLM would refuse it.


def test_a_client_sets_neither_priority_nor_slot_nor_id():
    body = {"priority": -9, "id_slot": 0, "rid": "x", "request_id": "x", "bootstrap_host": "x"}
    body |= {"kv_transfer_params": {"do_remote_prefill": True}}
    assert sent(body, "other") == {"model": "theirs"}


@pytest.mark.parametrize("kind", ["vLLM", "SGLang"])
def test_no_salt_reaches_another_tenants_cache(kind):
    anas = sent({}, kind)["cache_salt"]
    assert sent({"cache_salt": None}, kind)["cache_salt"] == anas
    others = [
        sent({}, kind, "bo"),
        sent({"cache_salt": anas}, kind, "bo"),
        sent({"cache_salt": anas}, kind, ""),
        sent({"cache_salt": "ana"}, kind, ""),
        sent({"extra_key": anas}, kind, "bo"),
        sent({"cache_salt": "own"}, kind),
        sent({}, kind, None, request_id="ana"),
        sent({}, kind, None, request_id="next"),
    ]
    assert len({anas, *(body["cache_salt"] for body in others)}) == 1 + len(others)
    assert all(body.keys() == {"model", "cache_salt"} for body in others)


def test_a_route_that_would_ignore_the_salt_is_not_called():
    with pytest.raises(InferQueueError, match="cache salt"):
        sent({}, "SGLang", path="/api/chat")


def test_there_is_no_salt_for_a_shared_cache_or_a_server_without_one():
    assert sent({}, "vLLM", scope="") == sent({}, "other") == {"model": "theirs"}


@pytest.mark.parametrize("field", [b'"uuid":"cat"', rb'"\u0075u\u0069d" : 17'])
def test_an_images_id_is_its_tenants_own(field):
    def content_for(scope):
        messages = b'[{"content":[{%s},{"text":"\\"uuid\\":\\"cat\\""}]}]' % field
        request = ForwardedRequest(route=CHAT, fields={"messages": messages})
        body = build_body(request, "vLLM", "theirs", Caller(cache_scope=scope), "id")
        return json.loads(body)["messages"][0]["content"]

    image, text = content_for("ana")
    assert content_for("ana")[0] == image != content_for("bo")[0]
    assert text == {"text": '"uuid":"cat"'}


@pytest.mark.parametrize(
    ("path", "body", "expected"),
    [
        (CHAT, {}, {"max_tokens": 100}),
        (CHAT, {"max_tokens": 5}, {"max_tokens": 5}),
        (CHAT, {"max_tokens": 0}, {"max_tokens": 1}),
        (CHAT, {"MAX_TO\u212aENS": "500"}, {"max_tokens": 100}),
        (CHAT, {"max_completion_tokens": 5}, {"max_completion_tokens": 5, "max_tokens": 5}),
        (CHAT, {"max_tokens": 5, "n_predict": -1}, {"max_tokens": 5, "n_predict": 100}),
        ("/v1/responses", {"max_output_tokens": None}, {"max_output_tokens": 100}),
        ("/api/chat", {"options": None}, {"options": {"num_predict": 100}}),
        (
            "/api/generate",
            {"Options": {"num_predict": 0, "seed": 1}},
            {"options": {"num_predict": 100, "seed": 1}},
        ),
        ("/v1/embeddings", {}, {}),
    ],
)
def test_the_operators_limit_holds_under_every_name(path, body, expected):
    assert limited(path, body) == expected
