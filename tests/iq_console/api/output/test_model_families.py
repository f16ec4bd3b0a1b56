"""Each family through the real server and the real client, on a model that recites its output."""

import json
from contextlib import contextmanager

import openai
import pytest
from family_samples import ARGUMENTS, SAMPLES, TEXT, THOUGHT, TOOLS, WEATHER, format_of
from helpers import cli, client_of, start_server, stop_server, user
from llama_cpp_files import template
from reciting import Cues, special_tokens, write_reciter

from benchmarks.synthetic_models.gguf_writer import CHATML
from scheduler.backends.engine_factory import EngineOptions, open_engine

pytestmark = pytest.mark.model

OFFERED = [{"type": "function", "function": tool} for tool in TOOLS]
QUESTION = user("Weather in Zürich?")
SCHEMA = {"type": "object", "properties": {"warm": {"type": "boolean"}}, "required": ["warm"]}
SCHEMA |= {"additionalProperties": False}
AS_JSON = {"type": "json_schema", "json_schema": {"name": "a", "schema": SCHEMA}}
LONG_THOUGHT = "é" * 150


@contextmanager
def reciting(folder, name, scripts, first, keys=None, source=None):
    sample = SAMPLES[name]
    path = folder / "model.gguf"
    source = source or template(name)
    write_reciter(path, special_tokens(sample), source, scripts.values(), first, keys)
    server = start_server(model=str(path), slots=1, threads=1, state_dir=folder / "state")
    try:
        client = client_of(server)
        yield client, Cues(client, scripts, first)
    finally:
        stop_server(server)


def fields(reply):
    choice = reply.choices[0]
    message = choice.message
    calls = [(c.function.name, json.loads(c.function.arguments)) for c in message.tool_calls or ()]
    thought = getattr(message, "reasoning_content", None)
    return thought or "", message.content or "", calls, choice.finish_reason


def streamed(client, request):
    with client.chat.completions.stream(**request) as stream:
        return stream.get_final_completion()


@pytest.mark.parametrize("name", SAMPLES)
def test_a_family_thinks_calls_and_goes_on(name, tmp_path):
    sample = SAMPLES[name]
    lead = sample.thinking()
    thought = THOUGHT if sample.thought else ""
    calls = [("weather", ARGUMENTS), ("clock", {})][: 2 if sample.two else 1]
    beside = sample.beside.format(TEXT)
    # After a result, these templates go on without opening a thought.
    again = "" if "DeepSeek-R1" in name or "V3.1" in name else lead
    scripts = {
        "calls": lead + beside + (sample.two or sample.one),
        "forced": lead + (sample.two or sample.one),
        "answer": again + sample.text.format("Warm."),
        "json": lead + sample.text.replace("{}", '{"warm": true}'),
        "long": (sample.thought or "{}").format(LONG_THOUGHT),
    }
    # The scripts begin soon after the prompt, since attention over the padding takes most time.
    first = 400 + len("".join(format_of(name).write(QUESTION, TOOLS).spans).encode())
    with reciting(tmp_path, name, scripts, first) as (client, cue):
        create = client.chat.completions.create
        request = cue("calls", QUESTION, tools=OFFERED)
        reply = create(**request)
        assert fields(reply) == (thought, TEXT if beside else "", calls, "tool_calls")
        assert fields(streamed(client, request)) == fields(reply)

        message = reply.choices[0].message
        results = [
            {"role": "tool", "tool_call_id": call.id, "content": "21"}
            for call in message.tool_calls
        ]
        history = [*QUESTION, message, *results]
        reply = create(**cue("answer", history, tools=OFFERED))
        assert fields(reply) == (thought if again else "", "Warm.", [], "stop")
        history += [reply.choices[0].message, *user("Thanks.")]
        assert create(model="any", messages=history, tools=OFFERED, max_tokens=1).choices

        # The grammar lets through what the model wants to write, where that is allowed...
        reply = create(**cue("forced", QUESTION, tools=OFFERED, tool_choice="required"))
        assert fields(reply) == (thought, "", calls, "tool_calls")
        reply = create(**cue("json", QUESTION, response_format=AS_JSON))
        assert fields(reply) == (thought, '{"warm": true}', [], "stop")
        # ...and where it is not, the thought is still free.
        clock = {"type": "function", "function": {"name": "clock"}}
        tools = [
            OFFERED[0],
            {"type": "function", "function": {"name": "clock", "parameters": SCHEMA}},
        ]
        request = cue("calls", QUESTION, tools=tools, tool_choice=clock)
        got, content, [(called, arguments)], _ = fields(create(**request))
        assert (got, content, called, list(arguments)) == (thought, "", "clock", ["warm"])

        if sample.thought:
            options = {"extra_body": {"thinking_budget_tokens": 21}, "response_format": AS_JSON}
            got, content, *_ = fields(create(**cue("long", QUESTION, **options)))
            assert got in ("é" * 10, "é" * 11) and list(json.loads(content)) == ["warm"]
            request = cue("long", QUESTION, reasoning_effort="none", max_tokens=40)
            assert fields(create(**request))[0] == ""


def test_responses_streams_a_call_and_takes_its_own_output_back(tmp_path):
    name = "Qwen3.5-4B"
    sample = SAMPLES[name]
    scripts = {"calls": sample.thinking() + sample.beside.format(TEXT) + sample.two}
    with reciting(tmp_path, name, scripts, 3000) as (client, cue):
        request = {"model": "any", "tools": [{"type": "function", **tool} for tool in TOOLS]}
        tokens = client.responses.create(input="Hi", max_output_tokens=1, **request).usage
        asked = user("Hi" + cue.padding("calls", tokens.input_tokens))
        with client.responses.stream(input=asked, **request) as stream:
            kinds = [event.type.removeprefix("response.") for event in stream]
            output = stream.get_final_response().output
        assert [item.type for item in output] == ["reasoning", "message", *["function_call"] * 2]
        assert (output[0].content[0].text, json.loads(output[2].arguments)) == (THOUGHT, ARGUMENTS)
        assert kinds.count("function_call_arguments.done") == 2
        assert kinds.count("output_item.added") == kinds.count("output_item.done") == 4

        results = [
            {"type": "function_call_output", "call_id": item.call_id, "output": "21"}
            for item in output[2:]
        ]
        request |= {"max_output_tokens": 1, "instructions": "Be brief."}
        rules = [{"role": "developer", "content": "Use tools."}]
        sizes = [
            client.responses.create(input=[*rules, *asked[:1], *items, *results], **request).usage
            for items in (output, output[1:])
        ]
        assert sizes[0].input_tokens - sizes[1].input_tokens == len(THOUGHT)


def test_the_limits_that_a_request_puts_on_calls(tmp_path):
    name = "Qwen-Qwen3-0.6B"
    scripts = {"two": SAMPLES[name].two}
    with reciting(tmp_path, name, scripts, first=1500) as (client, cue):
        create = client.chat.completions.create
        for choice in ("auto", "required"):
            request = cue("two", QUESTION, tools=OFFERED, tool_choice=choice)
            assert len(fields(create(**request, parallel_tool_calls=False))[2]) == 1
        content, calls = fields(create(**cue("two", QUESTION, tools=OFFERED, tool_choice="none")))[
            1:3
        ]
        assert "<tool_call>" not in content and not calls

        cut = create(**cue("two", QUESTION, tools=OFFERED, max_tokens=47)).choices[0]
        assert (cut.finish_reason, cut.message.content) == ("length", None)
        assert cut.message.tool_calls[0].function.arguments == '{"city": "Z'
        history = [*QUESTION, cut.message, *user("Go on.")]
        assert create(model="any", messages=history, tools=OFFERED, max_tokens=1).choices

        strict = WEATHER | {"strict": True, "parameters": SCHEMA}
        request = cue("two", QUESTION, tools=[{"type": "function", "function": strict}])
        with pytest.raises(openai.InternalServerError, match="strict"):
            create(**request)


def test_a_budget_does_not_cut_a_call_and_any_word_for_effort_is_taken(tmp_path):
    name = "Qwen3.5-4B"
    with reciting(tmp_path, name, {"call": f"Hm.\n{SAMPLES[name].one}"}, 3000) as (client, cue):
        for more in (
            {"thinking_budget_tokens": 30},
            {"reasoning_effort": "High"},
            {"reasoning": 5},
        ):
            request = cue("call", QUESTION, tools=OFFERED, extra_body=more)
            reply = fields(client.chat.completions.create(**request))
            assert reply == ("Hm.", "", [("weather", ARGUMENTS)], "tool_calls")


def test_a_special_token_can_be_a_stop_string(tmp_path):
    name = "Qwen-Qwen3-0.6B"
    scripts = {"a": "One<|im_start|>Two <tool_call>Three"}
    with reciting(tmp_path, name, scripts, first=200) as (client, cue):
        for stop, text in (
            ("<|im_start|>", "One"),
            (" <tool_call>", "OneTwo"),
            ("im_start", "OneTwo <tool_call>Three"),
        ):
            reply = client.chat.completions.create(**cue("a", QUESTION, stop=stop))
            assert fields(reply)[1] == text
            raw = client.post(
                "/completions", cast_to=object, body={"prompt": [70] * 200, "stop": stop}
            )
            assert raw["choices"][0]["text"] == text


def test_a_gguf_may_keep_a_second_template_for_tools(tmp_path):
    name = "NousResearch-Hermes-3-Llama-3.1-8B-tool_use"
    keys = {"tokenizer.chat_template.tool_use": template(name)}
    with reciting(tmp_path, name, {"a": ""}, 3000, keys, source=CHATML) as (client, _):
        request = {"model": "any", "messages": user("Hi"), "max_tokens": 1}
        plain = client.chat.completions.create(**request).usage.prompt_tokens
        with_tools = client.chat.completions.create(**request, tools=OFFERED).usage.prompt_tokens
    own = "".join(format_of(name).write(user("Hi"), TOOLS).spans)
    tags = own.count("<|im_start|>") * 11 + own.count("<|im_end|>") * 9 + own.count("<s>") * 2
    assert plain < 30 and with_tools == len(own.encode()) - tags


def test_a_ggufs_own_sampling_is_the_default(tmp_path):
    name = "Qwen-Qwen3-0.6B"
    scripts = {"a": "abcdefgh"}
    b = 3 + ord("b")
    keys = {"general.sampling.temp": 50.0, "general.sampling.top_k": 0}
    keys |= {"general.sampling.sequence": "temp;top-k", "tokenizer.ggml.suppress_tokens": [b]}
    with reciting(tmp_path, name, scripts, 200, keys) as (client, cue):
        greedy = cue("a", QUESTION, seed=1, max_tokens=8)
        text = fields(client.chat.completions.create(**greedy))[1]
        assert text[0] == "a" and text.endswith("cdefgh") and "b" not in text
        del greedy["temperature"]
        assert "cdef" not in fields(client.chat.completions.create(**greedy))[1]
        assert (
            client.responses.create(model="any", input="Hi", max_output_tokens=1).temperature == 50
        )


def test_an_unknown_format_is_said_and_a_template_can_be_given(tmp_path):
    name = "Qwen-Qwen3-0.6B"
    model = write_reciter(
        tmp_path / "m.gguf", special_tokens(SAMPLES[name]), template("ByteDance-Seed-OSS")
    )
    given = tmp_path / "qwen.jinja"
    given.write_text(template(name))

    def format_check(*flags):
        return json.loads(cli("doctor", "--json", "--model", model, *flags).out)["checks"]["format"]

    assert "calls may not be read" in format_check()["text"]
    assert format_check("--chat-template", given) == {
        "ok": True,
        "text": format_of(name).family.name,
    }
    for template_path, notices in ((None, 1), (given, 0)):
        engine, _ = open_engine(
            EngineOptions(model=str(model), threads=1, chat_template=template_path)
        )
        assert sum("calls may not be read" in notice for notice in engine.info.notices) == notices
        engine.close()
    given.write_text("{{ raise_exception('No.') if messages }}")
    ran = cli(
        "serve",
        "--model",
        model,
        "--chat-template",
        given,
        "--no-api",
        "--predictor",
        "prompt-length",
    )
    assert ran.status == 1 and "cannot write a chat: No." in ran.err
