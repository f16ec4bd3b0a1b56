"""A tool call that no grammar constrained is validated against its tool's strict schema."""

import json

import pytest
from helpers import CHAT, http, user
from tiny_models.scripted_qwen import padded_request

from iq_console.api.output.strict_tool_calls import find_violation


@pytest.mark.parametrize(
    ("pattern", "value", "fits"),
    [
        ("^[0-9]{5}$", "90210", True),
        ("^[0-9]{5}$", "9021", False),
        ("^[0-9]{5}$", 9, True),
        ("b", 'x\n"\\é\x1f\x7f/😀b.', True),
        ("^(a+)+$", "a" * 80 + "b", False),  # Python's own matcher would never finish.
    ],
)
def test_patterns_are_checked(pattern, value, fits):
    schema = {"properties": {"a": {"pattern": pattern}}}
    assert (find_violation(json.dumps({"a": value}), schema) is None) == fits


KEYED = {
    "properties": {"name": {"type": "string"}},
    "patternProperties": {"^x-": {"type": "integer"}, "^(a+)+$": {}},
}
CLOSED = KEYED | {"additionalProperties": False}
PAIR = {"items": [{"type": "string"}, {"type": "integer"}], "additionalItems": False}


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        (KEYED, {"x-a": 1, "y": "b"}, {"x-a": "b"}),
        (KEYED, {"name": "a"}, {"name": 1}),
        (CLOSED, {"name": "a", "x-é": 1, "aa": None}, {"ax-": 1}),
        (CLOSED, [], {"a" * 80 + "b": 1}),
        (KEYED | {"additionalProperties": {"type": "null"}}, {"x-": 1, "y": None}, {"y": 1}),
        ({"properties": {"patternProperties": {"type": "null"}}}, {}, {"patternProperties": 1}),
        ({"dependencies": {"a": ["b"]}}, {"a": 1, "b": 1}, {"a": 1}),
        ({"format": "date"}, "2024-02-29", "tomorrow"),
        ({"format": "colour", "maxLength": 3}, "red", "green"),
        (PAIR, ["a", 1], ["a", "b"]),
        (PAIR, ["a"], ["a", 1, 2]),
    ],
)
def test_every_keyword_is_checked(schema, good, bad):
    old = schema | {"$schema": "http://json-schema.org/draft-07/schema#"}
    for given in (schema, {"allOf": [old]}):
        assert find_violation(json.dumps(good), given) is None
        assert "cannot be applied" not in find_violation(json.dumps(bad), given)


def body_with_tool(path, schema, strict=True, text="Hi"):
    tool = {"name": "weather", "strict": strict}
    function = tool | {"parameters": schema}
    tools = {
        "/v1/responses": {"type": "function", **function},
        "/v1/messages": tool | {"input_schema": schema},
    }
    offered = tools.get(path, {"type": "function", "function": function})
    body = {"messages": user(text), "input": text, "tools": [offered], "stream": False}
    return body | {"thinking": {"type": "adaptive"}, "temperature": 0}


@pytest.mark.model
@pytest.mark.parametrize("path", [CHAT, "/v1/responses", "/v1/messages", "/api/chat"])
def test_a_strict_tool_is_enforced_or_refused_when_the_model_may_choose(scripted, path):
    def post(body):
        return http(scripted, "POST", path, json=body)

    def count(body):
        counted = http(scripted, "POST", "/v1/responses/input_tokens", json=body)
        return counted.json()["input_tokens"]

    for kind, status in (("string", 200), ("integer", 500)):
        schema = {"type": "object", "patternProperties": {"^ci": {"type": kind}}}
        text = padded_request(
            "calls", str, lambda t, s=schema: count(body_with_tool("/v1/responses", s, text=t))
        )
        reply = post(body_with_tool(path, schema, text=text))
        assert reply.status_code == status and "weather" in reply.text, reply.text

    short = {"max_tokens": 1, "options": {"num_predict": 1}}
    for schema, named in (
        ({"properties": {"city": {"pattern": "^(?!-)"}}}, "(?!-)"),
        ({"patternProperties": {"^(?=c)": {}}}, "(?=c)"),
        (KEYED | {"unevaluatedProperties": False}, "unevaluatedProperties"),
    ):
        reply = post(body_with_tool(path, schema) | short)
        assert reply.status_code == 400 and named in reply.text
        assert post(body_with_tool(path, schema, strict=False) | short).is_success
