"""One reciting model for the tests of every dialect: Qwen 3's format, and Qwen's FIM tokens."""

import json
from dataclasses import replace

from family_samples import SAMPLES
from helpers import http, url_of
from llama_cpp_files import template
from reciting import Cues, special_tokens, write_reciter

_NAME = "Qwen-Qwen3-0.6B"
_SAMPLE = SAMPLES[_NAME]
_FIM = "<|fim_prefix|> <|fim_suffix|> <|fim_middle|> <|repo_name|> <|file_sep|>"
PATCH = '*** Begin Patch\n+"é"\n*** End Patch'
FIRST = 2400
SCRIPTS = {
    "calls": _SAMPLE.two,
    "thought_calls": _SAMPLE.thinking() + _SAMPLE.two,
    "answer": "It is warm. END Really.",
    "thought_answer": _SAMPLE.thinking() + "Warm.",
    "patch": "<tool_call>\n"
    + json.dumps({"name": "apply_patch", "arguments": {"input": PATCH}})
    + "\n</tool_call>",
    "garbled": '<tool_call>\n{"name": "weather", "arguments": {"city": Zürich}}\n</tool_call>',
    "rest": " and so on.",
    "json": '{"warm": true}',
    "code": "x = 1\n    y = 2\n  z = 3\n",
}


def write_scripted(path):
    vocabulary = special_tokens(replace(_SAMPLE, controls=f"{_SAMPLE.controls} {_FIM}"))
    return write_reciter(path, vocabulary, template(_NAME), SCRIPTS.values(), FIRST)


def padding(script, tokens):
    """What makes a prompt of so many tokens end where the script begins."""
    return Cues(None, SCRIPTS, FIRST).padding(script, tokens)


def cued(script, make, count):
    """`make` builds a request around a padding, and `count` gives a request's prompt tokens."""
    return make("x" + padding(script, count(make("x"))))


def events(server, path, body, **options):
    response = http(server, "POST", path, json=body, **options)
    assert response.status_code == 200, response.text
    return parsed(response.text.splitlines())


def parsed(lines):
    return [json.loads(line[6:]) for line in lines if line.startswith("data: {")]


def anthropic_of(server, key="none", **options):
    import anthropic

    return anthropic.Anthropic(
        base_url=url_of(server),
        api_key=key,
        max_retries=0,
        http_client=anthropic.DefaultHttpxClient(trust_env=False),
        _strict_response_validation=True,
        **options,
    )


def ollama_of(server, **options):
    import ollama

    return ollama.Client(url_of(server), trust_env=False, **options)
