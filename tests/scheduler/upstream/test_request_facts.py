"""Tests what is read from a forwarded request for the queue."""

import contextlib
import json
import random

import pytest

from scheduler.errors import RequestError
from scheduler.task import Caller
from scheduler.upstream.request_body import PROMPT_NAMES, build_body, limit_tokens
from scheduler.upstream.request_facts import MEDIA_TOKENS, describe
from scheduler.upstream.routes import ROUTES, find_route
from tests.scheduler.upstream.forwarded_requests import CHAT, encoded, forwarded, reader_for


def facts(path, kind="other", **body):
    return describe(find_route(path), encoded(body), kind)


def test_an_agents_next_turn_starts_with_its_last_prompt():
    def turn(number, messages):
        billing = {"type": "text", "text": f"x-anthropic-billing-header: cch={number};"}
        system = [billing, {"type": "text", "text": "Be brief."}]
        return facts("/v1/messages", messages=messages, system=system, tools=[{"name": "ls"}])

    marked = {"type": "text", "text": "List it.", "cache_control": {"type": "ephemeral"}}
    first = turn(1, [{"role": "user", "content": [marked]}])
    second = turn(
        2,
        [
            {"content": "List it.", "role": "user"},
            {"role": "assistant", "content": [{"type": "tool_use", "input": {"path": "src"}}]},
            {"role": "user", "content": [{"type": "tool_result", "content": "a.py"}]},
        ],
    )
    assert second.prompt.startswith(first.prompt) and "a.py" in second.prompt
    assert [tuple(message.values()) for message in second.messages] == [
        ("system", "Be brief."),
        ("user", "List it."),
        ("assistant", "src"),
        ("tool", "a.py"),
    ]


def test_the_items_of_a_response_have_roles():
    items = [
        {"role": "developer", "content": "Be brief."},
        {"type": "message", "role": "user", "content": [{"type": "input_text", "text": "Hi"}]},
        {"type": "function_call", "name": "ls", "arguments": "{}"},
        {"type": "function_call_output", "output": "a.py"},
    ]
    messages = facts("/v1/responses", input=items).messages
    assert [message["role"] for message in messages] == ["system", "user", "assistant", "tool"]
    assert facts("/v1/responses", input="Hi").messages == [{"role": "user", "content": "Hi"}]


def test_images_and_token_ids_count_as_their_tokens():
    def with_image(data):
        image = {"type": "image_url", "image_url": {"url": data * 100_000}}
        return facts(CHAT, messages=[{"role": "user", "content": [image]}])

    assert with_image("A") == with_image("A") != with_image("B")
    assert len(with_image("A").prompt) // 4 == pytest.approx(MEDIA_TOKENS, abs=8)
    assert len(facts("/v1/completions", prompt=[7, 70_000, 9]).prompt) == 4 * 3
    raw = facts("/api/generate", prompt="What is it?", images=["A" * 100_000])
    assert raw.messages == [{"role": "user", "content": "What is it?[image]"}]


@pytest.mark.parametrize(
    ("path", "kind", "body", "expected"),
    [
        ("/v1/completions", "vLLM", {"prompt": ["a", "b"], "n": "3", "n_cmpl": 1}, (2, 6)),
        ("/v1/completions", "vLLM", {"prompt": [1, 2, 3]}, (1, 1)),
        ("/completion", "llama-server", {"prompt": [[1], [2]], "n_cmpl": 2, "n": 1}, (2, 4)),
        (CHAT, "llama-server", {"prompt": ["a", "b"]}, (1, 1)),
        (CHAT, "Ollama", {"n": 4}, (1, 1)),
        (CHAT, "other", {"n": 2, "n_cmpl": 4}, (1, 4)),
        ("/v1/rerank", "vLLM", {"query": "q", "documents": ["a", "b", "c"]}, (3, 1)),
    ],
)
def test_inputs_and_answers_are_counted(path, kind, body, expected):
    described = facts(path, kind, **body)
    assert (described.inputs, described.answers) == expected


@pytest.mark.parametrize(
    ("kind", "body", "expected"),
    [
        ("vLLM", {"max_completion_tokens": 5}, 5),
        ("Ollama", {"max_completion_tokens": 5}, None),
        ("Ollama", {"max_tokens": 0}, None),
        ("vLLM", {"n_predict": 5}, None),
        ("llama-server", {"n_predict": 5}, 5),
        ("llama-server", {"max_tokens": 5, "n_predict": -1}, None),
        ("other", {"max_tokens": 5, "max_completion_tokens": 900}, 900),
    ],
)
def test_only_a_limit_that_the_upstream_obeys_is_believed(kind, body, expected):
    assert facts(CHAT, kind, **body).max_tokens == expected


def test_ollamas_routes_stream_by_default():
    assert facts("/api/chat").streams and not facts("/api/chat", stream=False).streams
    assert not facts(CHAT).streams and not facts("/api/embed").streams


@pytest.mark.parametrize("name", ["lora_path", "session_params", "previous_response_id"])
def test_a_field_that_reaches_past_the_tenant_is_refused(name):
    facts("/v1/responses", **{name: None})
    with pytest.raises(RequestError, match=f"`{name}` is not supported"):
        facts("/v1/responses", **{name: "x"})


def test_no_shape_of_a_request_or_an_answer_raises():
    rng = random.Random(0)
    names = [*PROMPT_NAMES, "role", "type", "n", "n_cmpl", "max_tokens", "options", "stream"]
    names += ["stream_options", "response_fields", "response_format", "cache_salt", "num_predict"]
    answer_names = ["id", "model", "choices", "delta", "message", "response", "usage", "error"]
    answer_names += ["content", "type", "stop", "done", "timings", "finish_reason", "prompt_tokens"]

    def value(keys, depth):
        shape = rng.randrange(4) if depth else 0
        if shape == 0:
            return rng.choice(
                [None, True, -1, 2, 0.5, 10**400, float("nan"), "", "image", "\ud800"]
            )
        if shape == 1:
            return [value(keys, depth - 1) for _ in range(rng.randrange(3))]
        return {name: value(keys, depth - 1) for name in rng.sample(keys, 2)}

    for _ in range(1000):
        route = rng.choice(ROUTES)
        kind = rng.choice(["llama-server", "Ollama", "vLLM"])
        body = {name: value(names, 3) for name in rng.sample(names, 5)}
        assert describe(route, limit_tokens(route, encoded(body), 9), kind).answers >= 1
        request = forwarded(route.path, body)
        assert json.loads(build_body(request, kind, "x", Caller(), "id"))["model"] == "x"
        reader = reader_for(route.path, body, kind)
        reader.feed(b"data: %s\n\n" % json.dumps(value(answer_names, 3)).encode())
        assert reader.output_tokens >= 0 and (reader.usage.prompt_tokens or 0) >= 0

    for depth in (400, 900, 100_000):
        with contextlib.suppress(RequestError):
            describe(find_route(CHAT), {"messages": b"[" * depth + b"]" * depth})
