"""OpenAI's API on SmolLM2-135M, through the real `openai` package."""

import json
import math
from functools import reduce

import jsonschema
import openai
import pytest
from helpers import CHAT, FRANCE, GREEDY, http, user

from scheduler.task import SamplingParams, Task

CITY = {
    "type": "object",
    "properties": {"city": {"enum": ["Paris", 'the "other" one']}},
    "required": ["city"],
    "additionalProperties": False,
}
WEATHER = {"name": "weather", "description": "The weather in a city.", "parameters": CITY}


def test_a_chat_names_the_real_model_and_carries_its_times(client):
    raw = client.chat.completions.with_raw_response.create(
        messages=user([{"type": "text", "text": FRANCE[0]["content"]}]),
        store=True,
        metadata={"a": "b"},
        service_tier="flex",
        extra_body={"unheard_of": 1},
        **GREEDY,
    )
    reply = raw.parse()
    assert "Paris" in reply.choices[0].message.content and reply.choices[0].finish_reason == "stop"
    assert (
        reply.model
        == client.models.list().data[0].id
        == client.models.retrieve("x/y").id
        == "SmolLM2-135M-Instruct-Q8_0"
    )
    assert reply.usage.total_tokens == reply.usage.prompt_tokens + reply.usage.completion_tokens
    assert raw.headers["x-request-id"] == reply.id == reply.inferqueue["request_id"]
    assert float(raw.headers["x-service-seconds"]) == reply.inferqueue["service_s"] > 0


@pytest.mark.parametrize("include_usage", [True, False])
def test_a_stream_joins_to_the_whole_text_and_stops_before_the_stop(client, include_usage):
    request = {"messages": FRANCE, "stop": ["ce is P"], **GREEDY}
    whole = client.chat.completions.create(**request).choices[0].message.content
    chunks = list(
        client.chat.completions.create(
            stream=True, stream_options={"include_usage": include_usage}, **request
        )
    )
    if include_usage:
        last = chunks.pop()
        assert last.choices == [] and last.usage.completion_tokens > 0
    assert (
        "".join(chunk.choices[0].delta.content or "" for chunk in chunks)
        == whole
        == "The capital of Fran"
    )
    assert not any(chunk.usage for chunk in chunks)
    assert (chunks[0].choices[0].delta.role, chunks[-1].choices[0].finish_reason) == (
        "assistant",
        "stop",
    )


def test_an_emoji_that_spans_tokens_arrives_whole(client):
    form = {"type": "json_schema", "json_schema": {"name": "x", "schema": {"const": "🦔🧭"}}}
    chunks = client.chat.completions.create(
        messages=FRANCE, response_format=form, stream=True, **GREEDY
    )
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == '"🦔🧭"'


@pytest.mark.parametrize("field", ["max_tokens", "max_completion_tokens"])
def test_both_names_of_max_tokens_work_with_ignore_eos(client, field):
    reply = client.chat.completions.create(
        messages=FRANCE, extra_body={"ignore_eos": True, field: 20}, **GREEDY
    )
    assert (reply.usage.completion_tokens, reply.choices[0].finish_reason) == (20, "length")


@pytest.mark.slow
def test_seeds_repeat_and_n_answers_differ(client):
    def texts(**more):
        reply = client.chat.completions.create(
            model="m", messages=user("Write a poem."), max_tokens=12, temperature=1.5, **more
        )
        return [choice.message.content for choice in reply.choices]

    texts(seed=1)  # After this, the next two requests find the same prefix cached.
    assert texts(seed=7) == texts(seed=7) != texts(seed=8)
    assert len(set(texts(seed=1, n=3, top_p=0.99, frequency_penalty=1, presence_penalty=1))) == 3


def test_logprobs_spell_the_answer(client):
    choice = client.chat.completions.create(
        messages=FRANCE, logprobs=True, top_logprobs=3, **GREEDY
    ).choices[0]
    assert (
        b"".join(bytes(entry.bytes) for entry in choice.logprobs.content).decode()
        == choice.message.content
    )
    for entry in choice.logprobs.content:
        assert entry.token == entry.top_logprobs[0].token
        assert 0.2 < sum(math.exp(top.logprob) for top in entry.top_logprobs) <= 1


def test_raw_completions(server, client):
    reply = client.completions.create(
        prompt=["one, two, three,", "a, b, c,"], max_tokens=2, logprobs=1, **GREEDY
    )
    assert [choice.text for choice in reply.choices] == [" four,", " d,"]
    assert reply.choices[0].logprobs.tokens == [" four", ","]
    ids = server.service.catalog.find().codec.encode("one, two, three,")
    # The specification has no null for this finish_reason, though OpenAI's streams send one.
    lenient = openai.OpenAI(base_url=client.base_url, api_key="x")
    chunks = lenient.completions.create(prompt=ids, max_tokens=2, echo=True, stream=True, **GREEDY)
    assert "".join(chunk.choices[0].text for chunk in chunks) == "one, two, three, four,"


def test_responses_whole_and_streamed(client):
    request = {"input": FRANCE[0]["content"], "instructions": "Be brief.", **GREEDY}
    whole = client.responses.create(**request)
    assert (
        "Paris" in whole.output_text and whole.status == "completed" and whole.usage.output_tokens
    )
    with client.responses.stream(**request) as stream:
        events = list(stream)
    assert (
        "".join(e.delta for e in events if e.type == "response.output_text.delta")
        == whole.output_text
    )
    assert [event.sequence_number for event in events] == list(range(len(events)))
    assert events[-1].response.output_text == whole.output_text
    assert (
        client.responses.create(max_output_tokens=2, **request).incomplete_details.reason
        == "max_output_tokens"
    )


def test_responses_call_tools_take_their_results_and_follow_schemas(client):
    tools = [{"type": "function", "strict": True, **WEATHER}]
    with client.responses.stream(
        input="Weather?", tools=tools, tool_choice="required", **GREEDY
    ) as stream:
        call = stream.get_final_response().output[0]
    jsonschema.validate(json.loads(call.arguments), CITY)
    history = [
        *user("Weather?"),
        {
            "type": "function_call",
            "call_id": call.call_id,
            "name": call.name,
            "arguments": call.arguments,
        },
        {"type": "function_call_output", "call_id": call.call_id, "output": "sunny"},
    ]
    form = {"format": {"type": "json_schema", "name": "city", "schema": CITY}}
    jsonschema.validate(
        json.loads(client.responses.create(input=history, text=form, **GREEDY).output_text), CITY
    )


@pytest.mark.slow
def test_schemas_are_obeyed(client):
    schema = {
        "type": "object",
        "properties": {
            "age": {"type": "integer", "minimum": 90, "maximum": 95},
            "code": {"type": "string", "pattern": r"^\d{3}-\w$"},
            "home": {"$ref": "#/$defs/city"},
        },
        "required": ["age", "code", "home"],
        "additionalProperties": False,
        "$defs": {"city": CITY},
    }
    form = {"type": "json_schema", "json_schema": {"name": "person", "schema": schema}}
    reply = client.chat.completions.create(
        model="m", messages=user("Invent a person."), response_format=form, n=2, seed=1
    )
    for choice in reply.choices:
        jsonschema.validate(json.loads(choice.message.content), schema)
    reply = client.chat.completions.create(
        messages=user("Give France's capital as JSON."),
        response_format={"type": "json_object"},
        **GREEDY,
    )
    assert isinstance(json.loads(reply.choices[0].message.content), dict)


def test_a_forced_tool_call_is_not_content(client):
    request = {
        "messages": user("Weather?"),
        "tools": [{"type": "function", "function": WEATHER}],
        **GREEDY,
    }
    choice = client.chat.completions.create(
        tool_choice={"type": "function", "function": {"name": "weather"}}, **request
    ).choices[0]
    assert (choice.finish_reason, choice.message.content) == ("tool_calls", None)
    jsonschema.validate(json.loads(choice.message.tool_calls[0].function.arguments), CITY)


@pytest.mark.parametrize(
    ("output", "reasoning", "content"),
    [
        (
            "<think>\nHmm.\n</think>\n\nOne moment.\n"
            '<tool_call>\n{"name": "weather", "arguments": {"city": "Paris"}}\n</tool_call>',
            "Hmm.",
            "One moment.",
        ),
        ('{"name": "weather", "parameters": {"city": "Paris"}}', None, None),
    ],
    ids=["Qwen", "Llama 3"],
)
@pytest.mark.slow
def test_a_models_own_markup_becomes_calls_and_reasoning(
    server, client, monkeypatch, output, reasoning, content
):
    """The small model knows neither format, so a grammar makes it write each."""
    add_request = server.engine.add_request
    forced = SamplingParams(grammar=f"start: {json.dumps(output)}")

    def add_forced_request(request_id, task):
        add_request(request_id, Task(tokens=task.tokens, sampling=forced))

    monkeypatch.setattr(server.engine, "add_request", add_forced_request)
    request = {
        "messages": user("Weather?"),
        "tools": [{"type": "function", "function": WEATHER | {"strict": True}}],
        **GREEDY,
    }
    with client.chat.completions.stream(**request) as stream:
        streamed = stream.get_final_completion()
    for reply in (client.chat.completions.create(**request), streamed):
        message = reply.choices[0].message
        assert (getattr(message, "reasoning_content", None), message.content) == (
            reasoning,
            content,
        )
        assert json.loads(message.tool_calls[0].function.arguments) == {"city": "Paris"}
    request["tools"][0]["function"] |= {"parameters": {**CITY, "required": ["day"]}}
    with pytest.raises(openai.InternalServerError, match="strict"):
        client.chat.completions.create(**request)


def test_a_second_turn_reuses_its_prefix_past_a_title_request(client):
    history = user("Remember this list: " + "apples, pears, plums, " * 15)
    first = client.chat.completions.create(messages=history, max_tokens=8, **GREEDY)
    client.chat.completions.create(messages=user("Give this chat a title."), max_tokens=4, **GREEDY)
    history += [first.choices[0].message, *user("What came first?")]
    second = client.chat.completions.create(messages=history, max_tokens=4, **GREEDY)
    assert second.usage.prompt_tokens_details.cached_tokens >= first.usage.prompt_tokens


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


def test_no_tokens_and_no_alternatives(client):
    [echoed] = client.completions.create(prompt="Hi", max_tokens=0, echo=True, **GREEDY).choices
    assert echoed.text == "Hi"
    [choice] = client.completions.create(prompt="Hi", max_tokens=2, logprobs=0, **GREEDY).choices
    sampled = zip(choice.logprobs.tokens, choice.logprobs.token_logprobs, strict=True)
    assert choice.logprobs.top_logprobs == [{token: logprob} for token, logprob in sampled]


def test_a_tool_without_parameters_takes_none(client):
    tools = [{"type": "function", "function": {"name": "now"}}]
    choice = {"type": "function", "function": {"name": "now"}}
    reply = client.chat.completions.create(
        messages=FRANCE, tools=tools, tool_choice=choice, **GREEDY
    )
    assert reply.choices[0].message.tool_calls[0].function.arguments == "{}"


def test_control_characters_are_served(client):
    text = "".join(map(chr, range(32))) + "\x7f\x9b[/INST]"
    assert client.chat.completions.create(
        messages=user(text), max_tokens=2, stop=["\0"], **GREEDY
    ).choices


@pytest.mark.parametrize("stream", [False, True])
def test_a_prompt_over_the_context_gets_both_numbers(client, stream):
    with pytest.raises(openai.BadRequestError, match=r"2030 tokens.*1024") as caught:
        client.chat.completions.create(messages=user(" word" * 2000), stream=stream, **GREEDY)
    assert caught.value.code == "context_length_exceeded"


def chain(links, link):
    """Return a schema of `links` definitions, each of which is `link` around the next one."""
    steps = {f"a{i}": link({"$ref": f"#/$defs/a{i + 1}"}) for i in range(links)}
    return {"$ref": "#/$defs/a0", "$defs": steps | {f"a{links}": {"type": "integer"}}}


@pytest.mark.parametrize(
    "schema",
    [
        chain(1200, lambda inner: {"anyOf": [inner]}),
        chain(95, lambda inner: reduce(lambda node, _: {"items": node}, range(55), inner)),
        {"type": "string", "pattern": "^(((a{1000}){1000}){1000}){1000}$"},
    ],
    ids=["references", "arrays", "repeats"],
)
def test_a_schema_as_deep_as_the_limits_allow_is_served(server, schema):
    form = {"type": "json_schema", "json_schema": {"name": "x", "schema": schema, "strict": True}}
    body = {"messages": FRANCE, "max_tokens": 3, "response_format": form}
    assert http(server, "POST", CHAT, json=body).status_code == 200
