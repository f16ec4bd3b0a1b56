"""The reciting model that the tests of every dialect share, and the clients that talk to it.

The model has Qwen 3's chat format, and Qwen's tokens for fill-in-the-middle.
"""

import json
from dataclasses import replace

from helpers import http, url_of
from llama_cpp_files import template
from samples.family_samples import SAMPLES
from tiny_models.reciting_model import padding_for, special_tokens, write_reciter

_NAME = "Qwen-Qwen3-0.6B"
_SAMPLE = SAMPLES[_NAME]
_FIM_TOKENS = "<|fim_prefix|> <|fim_suffix|> <|fim_middle|> <|repo_name|> <|file_sep|>"
# The first script starts here, past the longest prompt that a test needs before its padding.
_FIRST_SCRIPT_AT = 2400

PATCH = '*** Begin Patch\n+"é"\n*** End Patch'
_PATCH_CALL = json.dumps({"name": "apply_patch", "arguments": {"input": PATCH}})
SCRIPTS = {
    "calls": _SAMPLE.two,
    "reasoning_calls": _SAMPLE.thinking() + _SAMPLE.two,
    "answer": "It is warm. END Really.",
    "reasoning_answer": _SAMPLE.thinking() + "Warm.",
    "patch": f"<tool_call>\n{_PATCH_CALL}\n</tool_call>",
    "garbled": '<tool_call>\n{"name": "weather", "arguments": {"city": Zürich}}\n</tool_call>',
    "rest": " and so on.",
    "json": '{"warm": true}',
    "code": "x = 1\n    y = 2\n  z = 3\n",
}


def write_scripted(path):
    vocabulary = special_tokens(replace(_SAMPLE, controls=f"{_SAMPLE.controls} {_FIM_TOKENS}"))
    return write_reciter(path, vocabulary, template(_NAME), SCRIPTS.values(), _FIRST_SCRIPT_AT)


def padded_request(script, make_request, count_tokens):
    """Return a request that the model answers with one of `SCRIPTS`.

    `make_request` builds a request around some padding, and `count_tokens` measures its prompt.
    """
    prompt_tokens = count_tokens(make_request("x"))
    return make_request("x" + padding_for(script, SCRIPTS, _FIRST_SCRIPT_AT, prompt_tokens))


def stream_events(server, path, body):
    """POST a request, and return the server-sent events of its response as dicts."""
    response = http(server, "POST", path, json=body)
    assert response.status_code == 200, response.text
    return parse_events(response.text.splitlines())


def parse_events(lines):
    return [json.loads(line.removeprefix("data: ")) for line in lines if line.startswith("data: {")]


def anthropic_of(server, key="none", **options):
    """Return Anthropic's own client for a server. It validates each response against its types."""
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
    """Return Ollama's own client for a server."""
    import ollama

    return ollama.Client(url_of(server), trust_env=False, **options)
