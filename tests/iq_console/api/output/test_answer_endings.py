"""How an answer ends in each dialect: limits, stop strings, stop tokens and finish reasons."""

import json
from dataclasses import dataclass
from typing import NamedTuple

import pytest
from helpers import client_of, http, start_server, stop_server, user
from llama_cpp_files import template
from samples.family_samples import SAMPLES
from tiny_models.reciting_model import SCRIPT_TOKENS, padding_for, special_tokens, write_reciter
from tiny_models.scripted_qwen import anthropic_of, ollama_of, stream_events

pytestmark = pytest.mark.model

NAME = "Qwen-Qwen3-0.6B"
FIRST_SCRIPT_AT = 700
REASONING = "One.\n\nTwo END."
FILE = {"text": "a END b\n\nc"}
CALL = f"<tool_call>\n{json.dumps({'name': 'write', 'arguments': FILE})}\n</tool_call>"
BREAKS = "a\u2028b\u2029c\u0085d"
SCRIPTS = {
    "text": f"<think>\n{REASONING}\n</think>\n\nFirst.\n\nSecond.",
    "call": f"<think>\n{REASONING}\n</think>\n\nWriting.\n\n{CALL}",
    "breaks": BREAKS,
    "plain": "one; two; three<|im_start|>!\nfour\nfive",
    **dict.fromkeys("vwxyz", ""),  # These only lengthen the context, to over 4,096 tokens.
}
CONTEXT = FIRST_SCRIPT_AT + SCRIPT_TOKENS * (len(SCRIPTS) + 1)
TOOL = {"name": "write", "parameters": {"type": "object"}}
FUNCTIONS = [{"type": "function", "function": TOOL}]


class Answer(NamedTuple):
    """The parts of a streamed response that every dialect has."""

    reasoning: str
    text: str
    arguments: list
    reason: str
    prompt_tokens: int


def ask_chat(server, text, max_tokens, **fields):
    request = {"model": "m", "messages": user(text), "tools": FUNCTIONS, "max_tokens": max_tokens}
    *chunks, last = client_of(server).chat.completions.create(
        **request, stream=True, stream_options={"include_usage": True}, extra_body=fields
    )
    deltas = [chunk.choices[0].delta for chunk in chunks]
    arguments = "".join(c.function.arguments for delta in deltas for c in delta.tool_calls or ())
    return Answer(
        "".join(getattr(delta, "reasoning_content", "") for delta in deltas),
        "".join(delta.content or "" for delta in deltas),
        [arguments] if arguments else [],
        chunks[-1].choices[0].finish_reason,
        last.usage.prompt_tokens,
    )


def ask_responses(server, text, max_tokens, **fields):
    request = {"model": "m", "input": text, "tools": [{"type": "function", **TOOL}]}
    *_, last = client_of(server).responses.create(
        **request, max_output_tokens=max_tokens, stream=True, extra_body=fields
    )
    response = last.response
    items = response.output
    return Answer(
        "".join(item.content[0].text for item in items if item.type == "reasoning"),
        response.output_text,
        [item.arguments for item in items if item.type == "function_call"],
        response.status,
        response.usage.input_tokens,
    )


def messages_body(text, max_tokens):
    tools = [{"name": "write", "input_schema": TOOL["parameters"]}]
    body = {"model": "m", "messages": user(text), "tools": tools, "max_tokens": max_tokens}
    return body | {"thinking": {"type": "adaptive"}}


def ask_anthropic(server, text, max_tokens, stop=(), **fields):
    body = messages_body(text, max_tokens) | {"stop_sequences": stop, "extra_body": fields}
    with anthropic_of(server).messages.stream(**body) as stream:
        message = stream.get_final_message()
    return Answer(
        "".join(block.thinking for block in message.content if block.type == "thinking"),
        "".join(block.text for block in message.content if block.type == "text"),
        [json.dumps(block.input) for block in message.content if block.type == "tool_use"],
        message.stop_reason,
        message.usage.input_tokens + message.usage.cache_read_input_tokens,
    )


def ask_ollama(server, text, max_tokens, **fields):
    options = {"num_predict": max_tokens, **fields}
    chunks = list(
        ollama_of(server).chat("m", user(text), tools=FUNCTIONS, options=options, stream=True)
    )
    messages = [chunk.message for chunk in chunks]
    return Answer(
        "".join(message.thinking or "" for message in messages),
        "".join(message.content for message in messages),
        [
            json.dumps(c.function.arguments)
            for message in messages
            for c in message.tool_calls or ()
        ],
        chunks[-1].done_reason,
        chunks[-1].prompt_eval_count,
    )


@dataclass
class ScriptAsker:
    """Asks the reciting model for one of `SCRIPTS`, through one dialect's client."""

    server: object
    ask: object
    prompt_tokens: int  # This is the prompt's length when the question is one token.

    def question(self, script):
        return "x" + padding_for(script, SCRIPTS, FIRST_SCRIPT_AT, self.prompt_tokens)

    def __call__(self, script, max_tokens=32_000, **fields):
        return self.ask(self.server, self.question(script), max_tokens, temperature=0, **fields)


@pytest.fixture(scope="module")
def reciter(tmp_path_factory):
    folder = tmp_path_factory.mktemp("endings")
    vocabulary = special_tokens(SAMPLES[NAME])
    model = write_reciter(
        folder / "m.gguf", vocabulary, template(NAME), SCRIPTS.values(), FIRST_SCRIPT_AT
    )
    server = start_server(model=str(model), slots=1, threads=1, state_dir=folder / "state")
    yield server
    stop_server(server)


def asker_for(server, ask):
    return ScriptAsker(server, ask, ask(server, "x", 1).prompt_tokens)


@pytest.fixture(scope="module", params=[ask_chat, ask_responses, ask_anthropic, ask_ollama])
def ask_in_dialect(request, reciter):
    return asker_for(reciter, request.param)


CUT_SHORT_REASONS = {"length", "incomplete", "max_tokens"}


def complete(server, script, path="/completion", **fields):
    prompt = [70] * (FIRST_SCRIPT_AT + SCRIPT_TOKENS * list(SCRIPTS).index(script))
    body = {"prompt": prompt, "temperature": 0, **fields}
    return http(server, "POST", path, json=body)


def test_stop_strings_apply_to_the_text_alone(ask_in_dialect):
    stop = ["\n\n", " END", "</think>", "write"]
    assert ask_in_dialect("text", stop=stop)[:3] == (REASONING, "First.", [])
    assert ask_in_dialect("call", stop=stop)[:3] == (REASONING, "Writing.", [json.dumps(FILE)])


def test_a_stop_string_just_before_the_limit_is_no_cut(ask_in_dialect):
    # The text before a call ends in whitespace, so the parser holds it back until it knows more.
    tokens = len(SCRIPTS["plain"].partition("two")[0])
    answer = ask_in_dialect("plain", tokens, stop=["; "])
    assert answer.text == "one" and answer.reason not in CUT_SHORT_REASONS


def test_reasoning_is_hidden_or_inlined_or_cut_short_as_asked(ask_in_dialect):
    text = "First.\n\nSecond."
    tagged = f"<think>{REASONING}</think>"
    assert ask_in_dialect("text", include_reasoning=False)[:2] == ("", text)
    assert ask_in_dialect("text", reasoning_format="hidden")[:2] == ("", text)
    assert ask_in_dialect("text", separate_reasoning=False)[:2] == ("", tagged + text)
    answer = ask_in_dialect("call", reasoning_format="none")
    assert answer[:3] == ("", f"{tagged}Writing.", [json.dumps(FILE)])
    assert ask_in_dialect("text", 9, thinking_token_budget=4).reasoning == "One"


def test_openrouters_exclude_hides_reasoning(reciter):
    for ask in (ask_chat, ask_responses):
        assert asker_for(reciter, ask)("call", reasoning={"exclude": True})[:2] == ("", "Writing.")


def test_unicodes_line_breaks_do_not_break_a_stream(ask_in_dialect):
    assert ask_in_dialect("breaks").text == BREAKS


@pytest.mark.parametrize("path", ["/completion", "/v1/completions"])
def test_no_line_of_a_raw_stream_holds_a_line_break(reciter, path):
    response = complete(reciter, "breaks", path, stream=True, n_probs=1)
    assert response.text.splitlines() == response.text.split("\n")[:-1]
    assert r"\u2028" in response.text


def test_vllms_fields_end_an_answer(ask_in_dialect):
    semicolon = 3 + ord(";")
    assert ask_in_dialect("plain", stop_token_ids=[semicolon]).text == "one"
    assert ask_in_dialect("plain", stop=[";"], min_tokens=5).text == "one; two"
    assert ask_in_dialect("plain", stop=["; t"], include_stop_str_in_output=True).text == "one; t"
    assert ask_in_dialect("plain", stop=["!"], skip_special_tokens=False).text.endswith(
        "<|im_start|>"
    )


def test_min_tokens_bars_end_tokens_and_stop_tokens(reciter):
    fields = {"stop_token_ids": [3 + ord(";")], "return_tokens": True}
    tokens = complete(reciter, "plain", min_tokens=4, **fields).json()["tokens"]
    assert len(tokens) == 9 and tokens.count(3 + ord(";")) == 1
    assert complete(reciter, "breaks", min_tokens=30).json()["tokens_predicted"] == 31
    assert complete(reciter, "breaks", min_tokens=30, grammar='root ::= "ab"').json()["stop"]
    assert "min_tokens" in complete(reciter, "breaks", min_tokens=3, max_tokens=2).text


def test_an_answer_that_a_limit_cuts_says_so(ask_in_dialect):
    assert ask_in_dialect("plain").reason not in CUT_SHORT_REASONS
    short = ask_in_dialect("plain", max_tokens=3)
    assert short.text == "one" and short.reason in CUT_SHORT_REASONS
    late = ask_in_dialect("plain", t_max_predict_ms=1e-6)
    assert late.reason in CUT_SHORT_REASONS and late.text.endswith("!\n")


def test_an_answer_runs_to_the_context_and_that_is_reported(reciter):
    reply = complete(reciter, "text", "/v1/completions", max_tokens=10**30, ignore_eos=True).json()
    assert reply["usage"]["completion_tokens"] == CONTEXT - FIRST_SCRIPT_AT > 4096
    assert reply["choices"][0]["finish_reason"] == "length"
    settings = http(reciter, "GET", "/props").json()["default_generation_settings"]
    assert (settings["n_ctx"], settings["params"]["n_predict"]) == (CONTEXT, -1)
    assert anthropic_of(reciter).models.list().data[0].max_tokens == CONTEXT


def tokens_until(text):
    """Count the "call" script's tokens up to the end of `text`: one for each tag or other byte."""
    start = SCRIPTS["call"].partition(text)[0] + text
    return len(start) - sum(len(tag) - 1 for tag in ("<think>", "</think>", "<tool_call>"))


@pytest.mark.parametrize("written", ['"arguments": ', '{"text": "a E'])
def test_a_cut_call_never_looks_whole(reciter, written):
    max_tokens = tokens_until(written)
    for ask in (ask_chat, ask_responses):
        answer = asker_for(reciter, ask)("call", max_tokens)
        [arguments] = answer.arguments
        assert (
            answer.reason in CUT_SHORT_REASONS
            and arguments.startswith("{")
            and not arguments.endswith("}")
        )
    assert asker_for(reciter, ask_ollama)("call", max_tokens)[2:4] == ([], "length")

    question = asker_for(reciter, ask_anthropic).question("call")
    body = messages_body(question, max_tokens) | {"temperature": 0}
    message = http(reciter, "POST", "/v1/messages", json=body).json()
    assert message["stop_reason"] == "max_tokens"
    assert message["content"][-1]["input"] == {"unparsed_arguments": arguments}
    kinds = [
        event["type"] for event in stream_events(reciter, "/v1/messages", body | {"stream": True})
    ]
    assert kinds[-3:] == ["content_block_delta", "message_delta", "message_stop"]

    body = {
        "input": question,
        "tools": [{"type": "function", **TOOL}],
        "max_output_tokens": max_tokens,
    }
    *_, delta, last = stream_events(
        reciter, "/v1/responses", body | {"temperature": 0, "stream": True}
    )
    assert delta["type"] == "response.function_call_arguments.delta"
    assert last["response"]["output"][-1]["status"] == "incomplete"
