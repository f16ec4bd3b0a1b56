"""Each model family's reasoning and tool calls, from a reciting model to the `openai` client."""

import json
from contextlib import contextmanager
from dataclasses import dataclass

import openai
import pytest
from helpers import cli, client_of, start_server, stop_server, user
from llama_cpp_files import template
from samples.family_samples import ARGUMENTS, SAMPLES, TEXT, THOUGHT, TOOLS, WEATHER, format_of
from tiny_models.reciting_model import SCRIPT_TOKENS, padding_for, special_tokens, write_reciter

from benchmarks.synthetic_models.gguf_writer import CHATML
from scheduler.backends.engine_factory import EngineOptions, open_engine

pytestmark = [pytest.mark.model, pytest.mark.usefixtures("no_predictor")]

OFFERED = [{"type": "function", "function": tool} for tool in TOOLS]
QUESTION = user("Weather in Zürich?")
SCHEMA = {"type": "object", "properties": {"warm": {"type": "boolean"}}, "required": ["warm"]}
SCHEMA |= {"additionalProperties": False}
AS_JSON = {"type": "json_schema", "json_schema": {"name": "a", "schema": SCHEMA}}
LONG_THOUGHT = "é" * 150


@dataclass
class PromptPadder:
    """Pads prompts so that the reciting model answers them with a chosen script."""

    client: openai.OpenAI
    scripts: dict
    first: int

    def padding(self, script, prompt_tokens):
        return padding_for(script, self.scripts, self.first, prompt_tokens)

    def request(self, script, messages, **request):
        """Return the arguments of a chat completion whose first message has been padded."""
        request |= {"model": "any", "temperature": 0}
        body = request | request.get("extra_body", {}) | {"messages": messages}
        count = self.client.post("/chat/completions/input_tokens", cast_to=object, body=body)
        content = messages[0]["content"] + self.padding(script, count["input_tokens"])
        return request | {"messages": [messages[0] | {"content": content}, *messages[1:]]}


@contextmanager
def reciting(folder, name, scripts, first, keys=None, source=None):
    """Serve a model that recites `scripts` in a family's format. Yield a client and a padder."""
    sample = SAMPLES[name]
    path = folder / "model.gguf"
    source = source or template(name)
    write_reciter(path, special_tokens(sample), source, scripts.values(), first, keys)
    server = start_server(model=str(path), slots=1, threads=1, state_dir=folder / "state")
    try:
        client = client_of(server)
        yield client, PromptPadder(client, scripts, first)
    finally:
        stop_server(server)


def answer_fields(reply):
    """Return a completion's reasoning, content, tool calls and finish reason."""
    choice = reply.choices[0]
    message = choice.message
    calls = [(c.function.name, json.loads(c.function.arguments)) for c in message.tool_calls or ()]
    thought = getattr(message, "reasoning_content", None)
    return thought or "", message.content or "", calls, choice.finish_reason


def streamed(client, request):
    with client.chat.completions.stream(**request) as stream:
        return stream.get_final_completion()


@pytest.mark.parametrize("name", SAMPLES)
def test_a_family_reasons_calls_tools_and_takes_their_results(name, tmp_path):
    sample = SAMPLES[name]
    lead = sample.thinking()
    thought = THOUGHT if sample.thought else ""
    calls = [("weather", ARGUMENTS)]
    if sample.two:
        calls.append(("clock", {}))
    beside = sample.beside.format(TEXT)
    # After a result, these templates continue without reasoning.
    again = "" if "DeepSeek-R1" in name or "V3.1" in name else lead
    scripts = {
        "json": lead + sample.text.replace("{}", '{"warm": true}'),
        "long": (sample.thought or "{}").format(LONG_THOUGHT),
        "calls": lead + beside + (sample.two or sample.one),
        "forced": lead + (sample.two or sample.one),
        "answer": again + sample.text.format("Warm."),
    }
    # Attention over the padding takes most time, so each script starts soon after its prompt. The
    # first two are asked for without tools, and so with a shorter prompt.
    plain_bytes, with_tools_bytes = (
        len("".join(format_of(name).render(QUESTION, tools).spans).encode())
        for tools in ([], TOOLS)
    )
    first = 400 + max(plain_bytes, with_tools_bytes - 2 * SCRIPT_TOKENS)
    with reciting(tmp_path, name, scripts, first) as (client, padder):
        create = client.chat.completions.create
        request = padder.request("calls", QUESTION, tools=OFFERED)
        reply = create(**request)
        assert answer_fields(reply) == (thought, TEXT if beside else "", calls, "tool_calls")
        assert answer_fields(streamed(client, request)) == answer_fields(reply)

        message = reply.choices[0].message
        results = [
            {"role": "tool", "tool_call_id": call.id, "content": "21"}
            for call in message.tool_calls
        ]
        history = [*QUESTION, message.to_dict(), *results]
        reply = create(**padder.request("answer", history, tools=OFFERED))
        assert answer_fields(reply) == (thought if again else "", "Warm.", [], "stop")
        history += [reply.choices[0].message, *user("Thanks.")]
        assert create(model="any", messages=history, tools=OFFERED, max_tokens=1).choices

        # The grammar lets through what the model wants to write, where that is allowed...
        reply = create(**padder.request("forced", QUESTION, tools=OFFERED, tool_choice="required"))
        assert answer_fields(reply) == (thought, "", calls, "tool_calls")
        reply = create(**padder.request("json", QUESTION, response_format=AS_JSON))
        assert answer_fields(reply) == (thought, '{"warm": true}', [], "stop")
        # ...and where it is not, the reasoning is still unconstrained.
        clock = {"type": "function", "function": {"name": "clock"}}
        tools = [
            OFFERED[0],
            {"type": "function", "function": {"name": "clock", "parameters": SCHEMA}},
        ]
        request = padder.request("calls", QUESTION, tools=tools, tool_choice=clock)
        got, content, [(called, arguments)], _ = answer_fields(create(**request))
        assert (got, content, called, list(arguments)) == (thought, "", "clock", ["warm"])

        if sample.thought:
            options = {"extra_body": {"thinking_budget_tokens": 21}, "response_format": AS_JSON}
            got, content, *_ = answer_fields(create(**padder.request("long", QUESTION, **options)))
            assert got in ("é" * 10, "é" * 11) and list(json.loads(content)) == ["warm"]
            request = padder.request("long", QUESTION, reasoning_effort="none", max_tokens=40)
            assert answer_fields(create(**request))[0] == ""


def test_responses_streams_a_call_and_takes_its_own_output_back(tmp_path):
    name = "Qwen3.5-4B"
    sample = SAMPLES[name]
    scripts = {"calls": sample.thinking() + sample.beside.format(TEXT) + sample.two}
    with reciting(tmp_path, name, scripts, 3000) as (client, padder):
        request = {"model": "any", "tools": [{"type": "function", **tool} for tool in TOOLS]}
        tokens = client.responses.create(input="Hi", max_output_tokens=1, **request).usage
        asked = user("Hi" + padder.padding("calls", tokens.input_tokens))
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
    with reciting(tmp_path, name, scripts, first=1500) as (client, padder):
        create = client.chat.completions.create
        for choice in ("auto", "required"):
            request = padder.request("two", QUESTION, tools=OFFERED, tool_choice=choice)
            assert len(answer_fields(create(**request, parallel_tool_calls=False))[2]) == 1
        request = padder.request("two", QUESTION, tools=OFFERED, tool_choice="none")
        _, content, calls, _ = answer_fields(create(**request))
        assert "<tool_call>" not in content and not calls

        cut = create(**padder.request("two", QUESTION, tools=OFFERED, max_tokens=47)).choices[0]
        assert (cut.finish_reason, cut.message.content) == ("length", None)
        assert cut.message.tool_calls[0].function.arguments == '{"city": "Z'
        history = [*QUESTION, cut.message, *user("Go on.")]
        assert create(model="any", messages=history, tools=OFFERED, max_tokens=1).choices

        strict = WEATHER | {"strict": True, "parameters": SCHEMA}
        request = padder.request("two", QUESTION, tools=[{"type": "function", "function": strict}])
        with pytest.raises(openai.InternalServerError, match="strict"):
            create(**request)


def test_a_budget_does_not_cut_a_call_and_any_word_for_effort_is_taken(tmp_path):
    name = "Qwen3.5-4B"
    with reciting(tmp_path, name, {"call": f"Hm.\n{SAMPLES[name].one}"}, 3000) as (client, padder):
        for more in (
            {"thinking_budget_tokens": 30},
            {"reasoning_effort": "High"},
            {"reasoning": 5},
        ):
            request = padder.request("call", QUESTION, tools=OFFERED, extra_body=more)
            reply = answer_fields(client.chat.completions.create(**request))
            assert reply == ("Hm.", "", [("weather", ARGUMENTS)], "tool_calls")


def test_a_special_token_can_be_a_stop_string(tmp_path):
    name = "Qwen-Qwen3-0.6B"
    scripts = {"a": "One<|im_start|>Two <tool_call>Three"}
    with reciting(tmp_path, name, scripts, first=200) as (client, padder):
        for stop, text in (
            ("<|im_start|>", "One"),
            (" <tool_call>", "OneTwo"),
            ("im_start", "OneTwo <tool_call>Three"),
        ):
            reply = client.chat.completions.create(**padder.request("a", QUESTION, stop=stop))
            assert answer_fields(reply)[1] == text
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
    own = "".join(format_of(name).render(user("Hi"), TOOLS).spans)
    tags = own.count("<|im_start|>") * 11 + own.count("<|im_end|>") * 9 + own.count("<s>") * 2
    assert plain < 30 and with_tools == len(own.encode()) - tags


def test_a_ggufs_own_sampling_is_the_default(tmp_path):
    name = "Qwen-Qwen3-0.6B"
    scripts = {"a": "abcdefgh"}
    b = 3 + ord("b")
    keys = {"general.sampling.temp": 50.0, "general.sampling.top_k": 0}
    keys |= {"general.sampling.sequence": "temp;top-k", "tokenizer.ggml.suppress_tokens": [b]}
    with reciting(tmp_path, name, scripts, 200, keys) as (client, padder):
        greedy = padder.request("a", QUESTION, seed=1, max_tokens=8)
        text = answer_fields(client.chat.completions.create(**greedy))[1]
        assert text[0] == "a" and text.endswith("cdefgh") and "b" not in text
        del greedy["temperature"]
        assert "cdef" not in answer_fields(client.chat.completions.create(**greedy))[1]
        assert (
            client.responses.create(model="any", input="Hi", max_output_tokens=1).temperature == 50
        )


def test_an_unknown_chat_format_is_reported_and_a_template_can_be_given(tmp_path):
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
