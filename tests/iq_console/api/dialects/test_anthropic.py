"""The Messages API, through the real `anthropic` package."""

import anthropic
import pytest
from helpers import http, user
from samples.family_samples import ARGUMENTS, THOUGHT, TOOLS
from tiny_models.scripted_qwen import anthropic_of, padded_request, stream_events

ANTHROPIC_TOOLS = [
    {"name": t["name"], "description": t["description"], "input_schema": t["parameters"]}
    for t in TOOLS
]
THINKING = {"thinking": {"type": "enabled", "budget_tokens": 1024}}


@pytest.fixture(scope="module")
def claude(scripted):
    return anthropic_of(scripted)


def request_for(claude, script, messages=user, **more):
    """Return a request that is answered with `script`. `messages` wraps the padding."""
    request = padded_request(
        script,
        lambda pad: {"model": "claude-any", "messages": messages(pad), **more},
        lambda request: claude.messages.count_tokens(**request).input_tokens,
    )
    return request | {"max_tokens": 400}


def streamed(claude, request):
    with claude.messages.stream(**request) as stream:
        return stream.get_final_message()


def blocks(message):
    shown = {"text": "text", "thinking": "thinking", "tool_use": "input"}
    return [(block.type, getattr(block, shown[block.type])) for block in message.content]


def test_reasoning_and_two_calls_are_the_same_streamed_or_not(claude):
    request = request_for(claude, "reasoning_calls", tools=ANTHROPIC_TOOLS, **THINKING)
    for message in (claude.messages.create(**request), streamed(claude, request)):
        assert blocks(message) == [("thinking", THOUGHT), ("tool_use", ARGUMENTS), ("tool_use", {})]
        assert message.stop_reason == "tool_use" and message.content[0].signature
        assert [block.name for block in message.content[1:]] == ["weather", "clock"]
        assert len({block.id for block in message.content[1:]}) == 2


def test_reasoning_is_returned_only_when_it_is_asked_for(claude, scripted):
    message = claude.messages.create(**request_for(claude, "reasoning_answer"))
    assert [block.type for block in message.content] == ["text"]
    request = request_for(claude, "reasoning_answer", thinking={"type": "adaptive"})
    assert blocks(claude.messages.create(**request)) == [("thinking", THOUGHT), ("text", "Warm.")]


def test_two_turns_in_claude_codes_shape_share_their_cache(claude):
    def turn(script, billed, messages):
        billing = f"x-anthropic-billing-header: cc_version=2.1.7; cc_entrypoint=cli; cch={billed};"
        system = [
            {"type": "text", "text": billing},
            {"type": "text", "text": "You are an agent.", "cache_control": {"type": "ephemeral"}},
        ]
        request = request_for(
            claude, script, messages, system=system, tools=ANTHROPIC_TOOLS, **THINKING
        )
        more = {"metadata": {"user_id": "u"}, "extra_query": {"beta": "true"}}
        more["extra_headers"] = {"x-claude-code-session-id": "one"}
        more["extra_body"] = {"context_management": {"edits": []}}
        return request["messages"], streamed(claude, request | more)

    sent, first = turn("reasoning_calls", "1a2b3", lambda pad: user(f"Agent's task. {pad}"))
    prompt = first.usage.input_tokens + first.usage.cache_read_input_tokens

    def with_results(pad):
        ids = [block.id for block in first.content[1:]]
        results = [
            {"type": "tool_result", "tool_use_id": ids[0], "content": "Warm"},
            {
                "type": "tool_result",
                "tool_use_id": ids[1],
                "content": [{"type": "text", "text": pad}],
            },
        ]
        return [*sent, {"role": "assistant", "content": first.content}, *user(results)]

    _, second = turn("reasoning_answer", "ffff0", with_results)
    assert (blocks(second)[-1], second.stop_reason) == (("text", "Warm."), "end_turn")
    assert second.usage.cache_read_input_tokens >= prompt > second.usage.input_tokens


def test_a_stop_sequence_is_named(claude):
    request = request_for(claude, "answer") | {"stop_sequences": ["never", " END"]}
    for message in (claude.messages.create(**request), streamed(claude, request)):
        assert blocks(message) == [("text", "It is warm.")]
        assert (message.stop_reason, message.stop_sequence) == ("stop_sequence", " END")


def test_an_assistant_message_is_continued_up_to_max_tokens(claude):
    request = request_for(
        claude, "rest", lambda pad: [*user(pad), {"role": "assistant", "content": "A"}]
    )
    assert blocks(claude.messages.create(**request)) == [("text", " and so on.")]
    for cap in (0, 4):
        message = claude.messages.create(**request | {"max_tokens": cap})
        assert blocks(message) == [("text", " and"[:cap])]
        assert (message.stop_reason, message.usage.output_tokens) == ("max_tokens", cap)


def test_a_tool_is_forced_or_forbidden(claude):
    request = request_for(
        claude, "answer", tools=ANTHROPIC_TOOLS, tool_choice={"type": "tool", "name": "clock"}
    )
    assert [block.name for block in claude.messages.create(**request).content] == ["clock"]
    request = request_for(claude, "calls", tools=ANTHROPIC_TOOLS, tool_choice={"type": "none"})
    assert [block.type for block in claude.messages.create(**request).content] == ["text"]
    one = {"type": "auto", "disable_parallel_tool_use": True}
    request = request_for(claude, "calls", tools=ANTHROPIC_TOOLS, tool_choice=one)
    assert blocks(claude.messages.create(**request)) == [("tool_use", ARGUMENTS)]


def test_garbled_arguments_are_still_an_object(claude):
    [(kind, arguments)] = blocks(
        claude.messages.create(**request_for(claude, "garbled", tools=ANTHROPIC_TOOLS))
    )
    assert kind == "tool_use" and "Zürich" in str(arguments)


def test_the_events_come_in_the_specified_order(claude, scripted):
    request = request_for(claude, "reasoning_answer", **THINKING) | {"stream": True}
    kinds = [event["type"] for event in stream_events(scripted, "/v1/messages", request)]
    kinds = [kind for kind in kinds if kind not in ("content_block_delta", "ping")]
    block = ["content_block_start", "content_block_stop"]
    assert kinds == ["message_start", *block, *block, "message_delta", "message_stop"]


def test_overflow_is_worded_as_claude_code_expects(claude):
    with pytest.raises(
        anthropic.BadRequestError, match=r"prompt is too long: \d+ tokens > \d+ max"
    ):
        claude.messages.create(model="any", max_tokens=5, messages=user("x" * 9000))
    assert claude.messages.count_tokens(model="any", messages=user("x" * 9000)).input_tokens > 9000


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"messages": user([{"type": "image", "source": {}}])}, "image"),
        ({"tools": [{"type": "web_search_20250305", "name": "web_search"}]}, "web_search"),
        ({"mcp_servers": [{}]}, "mcp_servers"),
        ({"tool_choice": {"type": "tool", "name": "none such"}}, "tool_choice"),
        ({"messages": []}, "messages"),
    ],
)
def test_an_unsupported_field_is_named_in_the_error(scripted, fields, named):
    response = http(scripted, "POST", "/v1/messages", json={"messages": user("Hi")} | fields)
    body = response.json()
    assert (response.status_code, body["type"]) == (400, "error")
    assert body["error"]["type"] == "invalid_request_error" and named in body["error"]["message"]
    assert body["request_id"] == response.headers["request-id"]


def test_models_are_listed(claude):
    assert [model.id for model in claude.models.list()] == ["scripted"]
