"""The less common fields of OpenAI's chat and text completions, on tiny models."""

import pytest
from helpers import CHAT, FRANCE, client_of, http, user
from samples.family_samples import TOOLS
from tiny_models.scripted_qwen import padded_request

OFFERED = [{"type": "function", "function": tool} for tool in TOOLS]


@pytest.mark.parametrize(
    ("fields", "tokens"),
    [
        ({"max_completion_tokens": -1}, 120),
        ({"n_predict": 3.0, "samplers": "edskypmxt", "lora": [{"id": 0, "scale": 0}]}, 3),
        (
            {
                "n_predict": 3,
                "grammar": {},
                "json_schema": "",
                "mirostat": False,
                "cache_prompt": 1,
            },
            3,
        ),
        ({"max_tokens": 0}, 0),
        ({"max_tokens": 2, "chat_template_kwargs": {"budget": 5}}, 2),
    ],
    ids=str,
)
@pytest.mark.model
def test_max_tokens_under_every_name(tiny_server, fields, tokens):
    reply = http(
        tiny_server, "POST", CHAT, json={"messages": FRANCE, "ignore_eos": True} | fields
    ).json()
    assert reply["usage"]["completion_tokens"] == reply["timings"]["predicted_n"] == tokens
    assert reply["choices"][0]["finish_reason"] == "length"


@pytest.mark.model
def test_half_an_emoji_becomes_the_replacement_character(tiny_server):
    body = rb'{"messages": [{"role": "user", "content": "a\ud83d b\ude00 \ud83d\ude00 \\ud83d"}]}'
    prompt = http(tiny_server, "POST", "/apply-template", content=body).json()["prompt"]
    assert "a\ufffd b\ufffd \U0001f600 \\ud83d" in prompt


def test_allowed_tools_and_reasoning_tokens(scripted):
    def count_tokens(body):
        return http(scripted, "POST", f"{CHAT}/input_tokens", json=body).json()["input_tokens"]

    def complete(script, **more):
        request = padded_request(
            script, lambda pad: {"model": "any", "messages": user(pad), **more}, count_tokens
        )
        return client_of(scripted).chat.completions.create(**request)

    def only(mode):
        allowed = {"mode": mode, "tools": [{"type": "function", "function": {"name": "clock"}}]}
        return {
            "tools": OFFERED,
            "tool_choice": {"type": "allowed_tools", "allowed_tools": allowed},
        }

    calls = (
        complete("calls", **only("required"), parallel_tool_calls=False)
        .choices[0]
        .message.tool_calls
    )
    assert [call.function.name for call in calls] == ["clock"]
    body = {"messages": FRANCE, **only("auto")}
    prompt = http(scripted, "POST", "/apply-template", json=body).json()["prompt"]
    assert "clock" in prompt and "weather" not in prompt
    usage = complete("reasoning_answer").usage
    assert (
        usage.completion_tokens - usage.completion_tokens_details.reasoning_tokens
        == len("\n\nWarm.") + 1
    )


def test_a_suffix_fills_in_the_middle(scripted):
    create = client_of(scripted).completions.create
    request = padded_request(
        "rest",
        lambda pad: {"model": "any", "prompt": pad, "suffix": "the end"},
        lambda body: create(**body, max_tokens=0).usage.prompt_tokens,
    )
    reply = create(**request)
    assert reply.choices[0].text == " and so on."
    assert reply.usage.prompt_tokens - len(request["prompt"]) - len("the end") in (3, 4)
