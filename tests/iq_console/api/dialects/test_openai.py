"""Chat and completions, where clients and the specification ask for more than the plain case."""

import pytest
from family_samples import TOOLS
from helpers import CHAT, FRANCE, GREEDY, client_of, http, user
from scripted import cued

OFFERED = [{"type": "function", "function": tool} for tool in TOOLS]


def test_a_last_message_of_the_assistants_is_continued(client):
    begun = [*FRANCE, {"role": "assistant", "content": "The capital of France is"}]

    def answer(messages, **extra):
        reply = client.chat.completions.create(
            messages=messages, max_tokens=2, extra_body=extra, **GREEDY
        )
        return reply.choices[0].message.content

    assert answer(begun).startswith(" Paris")
    assert answer(begun, echo=True).startswith("The capital of France is Paris")
    assert not answer(begun, continue_final_message=False).startswith(" Paris")
    assert answer([*FRANCE, {"role": "assistant", "content": ""}]) == answer(FRANCE)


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
def test_caps_in_every_spelling(server, fields, tokens):
    reply = http(
        server, "POST", CHAT, json={"messages": FRANCE, "ignore_eos": True} | fields
    ).json()
    assert reply["usage"]["completion_tokens"] == reply["timings"]["predicted_n"] == tokens
    assert reply["choices"][0]["finish_reason"] == "length"


def test_no_tokens_and_no_alternatives(client):
    [echoed] = client.completions.create(prompt="Hi", max_tokens=0, echo=True, **GREEDY).choices
    assert echoed.text == "Hi"
    [choice] = client.completions.create(prompt="Hi", max_tokens=2, logprobs=0, **GREEDY).choices
    sampled = zip(choice.logprobs.tokens, choice.logprobs.token_logprobs, strict=True)
    assert choice.logprobs.top_logprobs == [{token: logprob} for token, logprob in sampled]


def test_half_an_emoji_becomes_the_replacement_character(server):
    body = rb'{"messages": [{"role": "user", "content": "a\ud83d b\ude00 \ud83d\ude00 \\ud83d"}]}'
    prompt = http(server, "POST", "/apply-template", content=body).json()["prompt"]
    assert "a\ufffd b\ufffd \U0001f600 \\ud83d" in prompt


def test_a_tool_without_parameters_takes_none(client):
    tools = [{"type": "function", "function": {"name": "now"}}]
    choice = {"type": "function", "function": {"name": "now"}}
    reply = client.chat.completions.create(
        messages=FRANCE, tools=tools, tool_choice=choice, **GREEDY
    )
    assert reply.choices[0].message.tool_calls[0].function.arguments == "{}"


def test_allowed_tools_and_thought_tokens(scripted):
    def asking(script, **more):
        request = cued(
            script,
            lambda pad: {"model": "any", "messages": user(pad), **more},
            lambda body: http(scripted, "POST", f"{CHAT}/input_tokens", json=body).json()[
                "input_tokens"
            ],
        )
        return client_of(scripted).chat.completions.create(**request)

    def only(mode):
        allowed = {"mode": mode, "tools": [{"type": "function", "function": {"name": "clock"}}]}
        return {
            "tools": OFFERED,
            "tool_choice": {"type": "allowed_tools", "allowed_tools": allowed},
        }

    calls = (
        asking("calls", **only("required"), parallel_tool_calls=False).choices[0].message.tool_calls
    )
    assert [call.function.name for call in calls] == ["clock"]
    body = {"messages": FRANCE, **only("auto")}
    prompt = http(scripted, "POST", "/apply-template", json=body).json()["prompt"]
    assert "clock" in prompt and "weather" not in prompt
    usage = asking("thought_answer").usage
    assert (
        usage.completion_tokens - usage.completion_tokens_details.reasoning_tokens
        == len("\n\nWarm.") + 1
    )


def test_a_suffix_fills_in_the_middle(scripted):
    create = client_of(scripted).completions.create
    request = cued(
        "rest",
        lambda pad: {"model": "any", "prompt": pad, "suffix": "the end"},
        lambda body: create(**body, max_tokens=0).usage.prompt_tokens,
    )
    reply = create(**request)
    assert reply.choices[0].text == " and so on."
    assert reply.usage.prompt_tokens - len(request["prompt"]) - len("the end") in (3, 4)
