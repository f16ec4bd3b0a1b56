"""Invalid and oversized requests get a 4xx that names the field, and leave the server running."""

import openai
import pytest
from helpers import FRANCE, GREEDY, client_of, http, user

from scheduler.backends.llama.tokenizer.codec import LlamaCodec
from scheduler.models.chat.render_and_parse import ChatFormat, SpecialVocabulary

pytestmark = pytest.mark.model


def test_a_chat_templates_error_reaches_the_client(tiny_server, monkeypatch):
    chat = ChatFormat("{{ raise_exception('Roles must alternate') }}", SpecialVocabulary())
    monkeypatch.setattr(tiny_server.service.catalog.find().codec, "chat", chat)
    with pytest.raises(openai.BadRequestError, match="Roles must alternate"):
        client_of(tiny_server).chat.completions.create(messages=FRANCE * 2, **GREEDY)


def with_schema(schema):
    named = {"name": "x", "schema": schema, "strict": True}
    return {"response_format": {"type": "json_schema", "json_schema": named}}


@pytest.mark.parametrize(
    ("path", "fields", "param"),
    [
        ("chat/completions", with_schema({"type": "banana"}), "response_format"),
        ("chat/completions", with_schema({"$ref": "http://127.0.0.1:1/schema"}), "response_format"),
        ("chat/completions", with_schema({"$ref": "#/$defs/missing"}), "response_format"),
        (
            "chat/completions",
            with_schema({"type": "string", "pattern": "(?=a)("}),
            "response_format",
        ),
        (
            "chat/completions",
            with_schema({"type": "integer", "minimum": 2, "maximum": 1}),
            "response_format",
        ),
        (
            "chat/completions",
            with_schema({"type": "array", "uniqueItems": True}),
            "response_format",
        ),
        ("chat/completions", with_schema({"description": "x" * 70_000}), "response_format"),
        (
            "chat/completions",
            {"messages": user([{"type": "image_url", "image_url": {}}])},
            "messages",
        ),
        ("chat/completions", {"messages": []}, "messages"),
        ("chat/completions", {"messages": FRANCE * 2001}, "messages"),
        ("chat/completions", {"messages": user("x" * 3_000_000)}, "messages"),
        ("chat/completions", {"temperature": 9}, "temperature"),
        ("chat/completions", {"max_tokens": -3}, "max_tokens"),
        ("chat/completions", {"n": 1000}, "n"),
        ("chat/completions", {"logit_bias": {"999999": 1}}, "logit_bias"),
        ("chat/completions", {"modalities": ["audio"]}, "modalities"),
        ("chat/completions", {"tool_choice": "required"}, "tool_choice"),
        ("chat/completions", {"grammar": "root ::= x"}, "grammar"),
        ("completions", {"prompt": [10**9]}, "prompt"),
        ("completions", {"prompt": ""}, "prompt"),
        ("completions", {"suffix": "end"}, "suffix"),
        ("responses", {"previous_response_id": "resp_1"}, "previous_response_id"),
        ("responses", {"tool_choice": {"type": "web_search"}}, "tool_choice"),
        ("responses", {"input": " word" * 2000}, "input"),
        ("responses", {"input": user([{"type": "input_image"}])}, "input"),
        ("responses", {"text": {"format": {"type": "json_schema"}}}, "text.format"),
        ("responses", {"max_output_tokens": "many"}, "max_output_tokens"),
        ("completions", {"prompt": " word" * 2000}, "prompt"),
        ("completions", {"lora": [{"id": 0, "scale": 1}]}, "lora"),
        ("completions", {"guided_regex": "a+"}, "guided_regex"),
    ],
)
def test_an_invalid_field_gets_a_400_that_names_it(tiny_server, path, fields, param):
    valid = {"messages": FRANCE, "input": "Hi", "prompt": "Hi" if path == "completions" else ""}
    response = http(tiny_server, "POST", f"/v1/{path}", json=valid | fields)
    error = response.json()["error"]
    assert response.status_code == 400
    assert (error["param"], error["type"]) == (param, "invalid_request_error")


def test_no_body_can_end_the_process(tiny_server):
    for data in (
        b"",
        b"[]",
        b"\xff\xfe",
        b'{"messages": "\\ud800"}',
        b'{"a":' * 100_000,
        b'{"a":' + b"[" * 70 + b"1" + b"]" * 70 + b"}",
    ):
        assert http(tiny_server, "POST", "/v1/chat/completions", content=data).status_code == 400
    assert http(tiny_server, "POST", "/v1/completions", content=b" " * (5 << 20)).status_code == 413
    assert http(tiny_server, "GET", "/v1/nothing").json()["error"]["code"] == "unknown_url"
    assert not tiny_server.service.failure


@pytest.mark.slow
def test_one_huge_word_cannot_overflow_the_tokenizers_stack(gguf, tmp_path):
    """The model is patched to split words as Mistral's do, with the recursive std::regex."""
    data = gguf.read_bytes()
    at = data.index(b"smollm", data.index(b"tokenizer.ggml.pre"))
    (tmp_path / "m.gguf").write_bytes(data[:at] + b"tekken" + data[at + 6 :])
    codec = LlamaCodec(tmp_path / "m.gguf")
    assert b"".join(codec.pieces[id] for id in codec.encode("a" * 200_000)) == b"a" * 200_000
