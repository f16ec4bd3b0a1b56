"""Ollama's API, through the real `ollama` package."""

import json

import ollama
import pytest
from helpers import http, user
from samples.family_samples import ARGUMENTS, THOUGHT, TOOLS
from tiny_models.scripted_qwen import ollama_of, padded_request

from iq_console.api.dialects.ollama.chat_and_generate import _ChatBody, _convert_messages
from iq_console.api.http.json_decoding import convert_fields
from iq_console.api.prompts.attachments import Attachments
from iq_console.api.prompts.sampling_params import SamplingFields
from scheduler.models.chat.family_spec import THINK_TAGS
from scheduler.models.chat.render.normalize_messages import normalize_messages

OFFERED = [{"type": "function", "function": tool} for tool in TOOLS]


@pytest.fixture(scope="module")
def ollama_client(scripted):
    return ollama_of(scripted)


def request_for(call, script, make):
    """Return arguments for `call` that are answered with `script`. `make` wraps the padding."""

    def count(request):
        return call(**request | {"options": {"num_predict": 1}}).prompt_eval_count

    return padded_request(script, lambda pad: {"model": "qwen3:8b", **make(pad)}, count)


def calls_of(messages):
    calls = (call.function for message in messages for call in message.tool_calls or ())
    return [(call.name, call.arguments) for call in calls]


def test_a_chat_reasons_calls_tools_and_takes_their_results(ollama_client):
    request = request_for(
        ollama_client.chat, "reasoning_calls", lambda p: {"messages": user(p), "tools": OFFERED}
    )
    whole = ollama_client.chat(**request)
    pieces = list(ollama_client.chat(**request, stream=True))
    for replies in ([whole], pieces):
        messages = [reply.message for reply in replies]
        assert "".join(message.thinking or "" for message in messages) == THOUGHT
        assert calls_of(messages) == [("weather", ARGUMENTS), ("clock", {})]
        assert [reply.done for reply in replies] == [False] * (len(replies) - 1) + [True]
        last = replies[-1]
        assert last.done_reason == "stop" and last.eval_count > 100
        assert last.total_duration >= last.prompt_eval_duration + last.eval_duration - 1e4
        assert min(last.prompt_eval_duration, last.eval_duration) > 0

    def with_results(pad):
        results = [("clock", pad), ("weather", "Warm")]
        answers = [{"role": "tool", "tool_name": name, "content": text} for name, text in results]
        return request | {"messages": [*request["messages"], whole.message, *answers]}

    assert (
        ollama_client.chat(
            **request_for(ollama_client.chat, "reasoning_answer", with_results)
        ).message.content
        == "Warm."
    )


def test_results_go_with_their_tools_by_name():

    calls = [{"function": {"name": name}} for name in "aba"]
    results = [{"role": "tool", "tool_name": n[0], "content": n} for n in ("b", "a1", "a2")]
    body = convert_fields(
        {"messages": [{"role": "assistant", "tool_calls": calls}, *results]}, _ChatBody
    )
    [turn] = normalize_messages(_convert_messages(body.messages, Attachments("images")), THINK_TAGS)
    assert [call.result for call in turn.calls] == ["a1", "b", "a2"]


def test_a_chat_streams_by_default(scripted):
    body = {"messages": user("Hi"), "options": {"num_predict": 2}}
    response = http(scripted, "POST", "/api/chat", content=json.dumps(body))
    assert response.headers["content-type"] == "application/x-ndjson"
    assert json.loads(response.text.splitlines()[-1])["done"] is True


def test_options_format_and_think(ollama_client):
    request = request_for(
        ollama_client.chat, "answer", lambda pad: {"messages": user(pad), "think": False}
    )
    reply = ollama_client.chat(**request, options={"stop": [" END"], "num_ctx": 2048, "seed": 1})
    assert (reply.message.content, reply.message.thinking) == ("It is warm.", None)
    reply = ollama_client.chat(**request, options={"num_predict": 5})
    assert (reply.message.content, reply.done_reason) == ("It is", "length")
    schema = {"type": "object", "properties": {"a": {"const": 7}}, "required": ["a"]}
    reply = ollama_client.chat(**request, format=schema | {"additionalProperties": False})
    assert json.loads(reply.message.content) == {"a": 7}


def test_generate_templated_raw_and_with_a_suffix(ollama_client):
    request = request_for(
        ollama_client.generate, "reasoning_answer", lambda p: {"prompt": p, "system": "Be"}
    )
    reply = ollama_client.generate(**request)
    assert (reply.thinking, reply.response) == (THOUGHT, "Warm.")
    assert len(reply.context) == reply.prompt_eval_count + reply.eval_count
    again = request_for(
        ollama_client.generate, "rest", lambda p: {"prompt": p, "context": reply.context}
    )
    assert "so on" in ollama_client.generate(**again).response
    for more in ({"raw": True}, {"suffix": "end"}):
        request = request_for(
            ollama_client.generate, "rest", lambda pad, more=more: {"prompt": pad, **more}
        )
        pieces = ollama_client.generate(**request, stream=True)
        assert "".join(piece.response for piece in pieces) == " and so on."
    assert ollama_client.generate(model="any").done_reason == "load"


def test_overflow_is_an_error_unless_truncation_is_asked_for(ollama_client, scripted):
    messages = [*user("x" * 3000), {"role": "assistant", "content": "y"}] * 4 + user("Hi")
    with pytest.raises(ollama.ResponseError, match="exceeds the context length") as caught:
        ollama_client.chat(model="any", messages=messages)
    assert caught.value.status_code == 400
    body = {"messages": messages, "truncate": True, "stream": False, "options": {"num_predict": 1}}
    assert 3000 < http(scripted, "POST", "/api/chat", json=body).json()["prompt_eval_count"] < 6900


def test_list_ps_and_show_describe_the_model(ollama_client, scripted):
    [listed] = ollama_client.list().models
    [running] = ollama_client.ps().models
    shown = ollama_client.show("any")
    assert listed.model == running.model == "scripted:latest" and listed.size > 1 << 20
    assert running.size > running.size_vram == 0 and running.expires_at.year > 2300
    assert shown.capabilities == ["completion", "tools", "thinking", "insert"]
    assert ".Suffix" in shown.template
    context = shown.modelinfo[f"{shown.details.family}.context_length"]
    assert context == running.context_length == scripted.service.catalog.find().context_tokens
    assert http(scripted, "GET", "/api/version").json()["version"].count(".") == 2


@pytest.mark.parametrize(
    ("act", "advice"),
    [
        (lambda client: client.pull("qwen3"), "iq-console pull"),
        (lambda client: client.create("mine", from_="qwen3"), "ollama create"),
        (lambda client: client.delete("qwen3"), "operator"),
        (lambda client: client.generate("any", "Hi", images=[b"PNG"]), "images"),
        (lambda client: client.generate("any", "Hi", template="{{ .System }}"), "`raw`"),
        (lambda client: client.generate("any", "Hi", options={"top_p": 7}), "top_p"),
    ],
)
def test_an_unsupported_feature_gets_advice(ollama_client, act, advice):
    with pytest.raises(ollama.ResponseError, match=advice):
        act(ollama_client)


def test_the_ollama_packages_sampling_options_are_all_known():
    names = list(ollama.Options.model_fields)
    sampling = {*names[names.index("seed") :]} - {"num_predict"}
    assert sampling <= {*SamplingFields.__struct_fields__, *SamplingFields.unsupported_fields}
