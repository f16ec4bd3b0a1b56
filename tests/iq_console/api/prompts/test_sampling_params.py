"""Other servers' sampling fields are applied or rejected by name, and none causes a 500."""

import json
import random
import re

import httpx
import pytest
from helpers import CHAT, http, start_server, stop_server, totals, url_of, user
from tiny_models.scripted_qwen import parse_events

from benchmarks.synthetic_models.architectures import full_attention, write_random_model

pytestmark = pytest.mark.model

BODIES = {
    CHAT: {"messages": user("Hi")},
    "/v1/completions": {"prompt": "Hi"},
    "/v1/responses": {"input": "Hi"},
    "/v1/messages": {"messages": user("Hi")},
    "/completion": {"prompt": "Hi"},
    "/api/chat": {"messages": user("Hi"), "stream": False},
    "/api/generate": {"prompt": "Hi", "stream": False},
}
# Each unsupported field has a value that has no effect, and a value that must be rejected.
REFUSED = {
    "use_beam_search": (False, True),
    "length_penalty": (1.0, 0),
    "best_of": (1, 3),
    "allowed_token_ids": ([], [5]),
    "bad_words": ([], ["a"]),
    "prompt_logprobs": (None, 0),
    "truncate_prompt_tokens": (None, -1),
    "logits_processors": ([], ["a.b"]),
    "structured_outputs": ({}, {"choice": ["a"]}),
    "regex": ("", "a+"),
    "ebnf": (None, 'root ::= "a"'),
    "stop_regex": (None, "a"),
    "lora_path": (None, "a"),
    "tfs_z": (1, 0.9),
    "reasoning_budget_message": ("", "Enough."),
    "reasoning_format": ("auto", "deepseek-legacy"),
    "return_hidden_states": (False, True),
    "samplers": ("kfypmt", ["top_k", "top_q"]),
    "stop_token_ids": ([], [10**6]),
}


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sampling")
    model = write_random_model(folder / "m.gguf", full_attention())
    server = start_server(model=str(model), threads=1, state_dir=folder / "state")
    with httpx.Client(base_url=url_of(server), trust_env=False, timeout=60) as server.client:
        yield server
    stop_server(server)


def post(server, path, **fields):
    fields = {"max_tokens": 2, **fields}
    more = {"options": fields} if path.startswith("/api") else fields
    return server.client.post(path, json=BODIES[path] | more)


def tokens(server, **fields):
    fields = {"temperature": 0, "max_tokens": 20, "return_tokens": True, **fields}
    return post(server, "/completion", **fields).json()["tokens"]


@pytest.mark.parametrize("path", BODIES)
def test_an_unsupported_field_is_rejected_unless_its_value_is_neutral(tiny, path):
    neutral = {name: values[0] for name, values in REFUSED.items()}
    assert post(tiny, path, **neutral).status_code == 200
    for name, (_, asking) in REFUSED.items():
        response = post(tiny, path, **{name: asking})
        assert response.status_code == 400 and f"`{name}`" in response.text, name


def test_repetition_penalty_looks_at_the_whole_prompt(tiny):
    prompt = [*range(3, 200), *[250] * 70]
    penalized = tokens(tiny, prompt=prompt, repetition_penalty=10)
    assert penalized == tokens(tiny, prompt=prompt, repeat_penalty=10, repeat_last_n=-1)
    assert penalized != tokens(tiny, prompt=prompt, repeat_penalty=10)


def test_sglangs_names_are_obeyed(tiny):
    ends_at_once = {"logit_bias": {"2": 100}}
    assert len(tokens(tiny, max_tokens=None, max_new_tokens=3, ignore_eos=True)) == 3
    assert len(tokens(tiny, min_new_tokens=3, **ends_at_once)) == 4
    assert tokens(tiny, temperature=2, sampling_seed=5) == tokens(tiny, temperature=2, seed=5)


def test_tgis_names_are_obeyed(tiny):
    hot = {"temperature": 2, "seed": 5}
    sampled = tokens(tiny, **hot)
    assert tokens(tiny, do_sample=False, **hot) == tokens(tiny) != sampled
    assert tokens(tiny, do_sample=True, **hot) == sampled
    assert tokens(tiny, typical=0.2, **hot) == tokens(tiny, typical_p=0.2, **hot) != sampled


def test_a_chat_without_a_generation_prompt_is_refused_unless_it_continues(tiny):
    begun = {"messages": [*user("Hi"), {"role": "assistant", "content": "Wh"}]}
    for messages in ({}, begun):
        response = post(tiny, CHAT, add_generation_prompt=False, **messages)
        assert response.status_code == 400 and "`add_generation_prompt`" in response.text
    continued = post(tiny, CHAT, add_generation_prompt=False, continue_final_message=True, **begun)
    assert continued.is_success and post(tiny, CHAT, add_generation_prompt=True).is_success


def test_llama_cpp_pythons_name_for_mirostat_is_obeyed(tiny):
    fields = {"temperature": 2, "seed": 5, "mirostat_tau": 1}
    obeyed = tokens(tiny, mirostat_mode=2, **fields)
    assert obeyed == tokens(tiny, mirostat=2, **fields) != tokens(tiny, **fields)


@pytest.mark.parametrize("path", ["/completion", "/v1/completions"])
def test_a_raw_prompt_refuses_a_response_format(tiny, path):
    assert "`response_format`" in post(tiny, path, response_format={"type": "json_object"}).text
    assert post(tiny, path, response_format={"type": "text"}).is_success


def test_a_salt_keeps_a_prompt_from_the_cache_of_other_salts(tiny):
    replies = [
        post(tiny, "/completion", prompt="salt " * 30, cache_salt=salt).json() for salt in "aba"
    ]
    assert [reply["timings"]["cache_n"] > 0 for reply in replies] == [False, False, True]


def test_the_start_token_can_be_left_out(tiny):
    replies = [post(tiny, "/v1/completions", add_special_tokens=adds) for adds in (True, False)]
    assert [reply.json()["usage"]["prompt_tokens"] for reply in replies] == [3, 2]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("path", [CHAT, "/v1/completions"])
def test_token_ids_are_returned_with_a_logprob_for_each(tiny, path, stream):
    is_chat = path == CHAT
    sampling = {"temperature": 0, "max_tokens": 9, "min_tokens": 5, "logit_bias": {"2": 100}}
    fields = {"n": 2, "n_probs": 1, "return_token_ids": True, "return_tokens_as_token_ids": True}
    reply = post(tiny, path, stream=stream, **sampling, **fields)
    chunks = parse_events(reply.text.splitlines()) if stream else [reply.json()]
    for index in range(2):
        own = [
            choice for chunk in chunks for choice in chunk["choices"] if choice["index"] == index
        ]
        prompt = (chunks[0] if is_chat else own[0])["prompt_token_ids"]
        ids = [id for choice in own for id in choice["token_ids"]]
        assert ids == tokens(tiny, prompt=prompt, **sampling) and ids[5:] == [2]
        logprobs = [choice["logprobs"] for choice in own if choice["logprobs"]]
        if is_chat:
            names = [entry["token"] for one in logprobs for entry in one["content"]]
        else:
            names = [name for one in logprobs for name in one["tokens"]]
        assert names == [f"token_id:{id}" for id in ids]
    assert "token_id" not in post(tiny, path, stream=stream, n_probs=1).text


@pytest.mark.parametrize("path", sorted({*BODIES} - {CHAT, "/v1/completions"}))
def test_token_ids_are_refused_where_the_reply_has_no_place_for_them(tiny, path):
    for name in ("return_token_ids", "return_tokens_as_token_ids"):
        assert post(tiny, path, **{name: False}).is_success
        assert f"`{name}` is not supported" in post(tiny, path, **{name: True}).text


def test_a_raw_prompt_cannot_limit_or_hide_a_reasoning_models_reasoning(tiny, scripted):
    asking = {"reasoning_budget_tokens": 5, "thinking_budget_tokens": 0, "thinking_token_budget": 5}
    asking |= {"include_reasoning": False, "reasoning_format": "hidden"}
    neutral = {"thinking_token_budget": -1, "include_reasoning": True, "reasoning_format": "none"}

    def raw(server, path, fields):
        fields = {"max_tokens": 1, **fields}
        body = BODIES[path] | fields | {"raw": True, "options": fields}
        return http(server, "POST", path, json=body)

    for path in ("/completion", "/v1/completions", "/api/generate"):
        assert raw(tiny, path, asking).is_success and raw(scripted, path, neutral).is_success
        for name, value in asking.items():
            assert f"`{name}` is not supported" in raw(scripted, path, {name: value}).text


def test_the_infill_sampler_is_run_or_refused(tiny, scripted):
    assert "`infill`" in post(tiny, "/completion", samplers=["infill"]).text
    # With the model's own choice banned, no token is likely, and this sampler then ends the answer.
    body = {"prompt": "a", "max_tokens": 1, "logit_bias": [[2, False]], "seed": 1}
    ends = []
    for samplers in (["temperature"], ["temperature", "infill"]):
        fields = {"samplers": samplers, "temperature": 50}
        ends.append(http(scripted, "POST", "/completion", json=body | fields).json()["stop_type"])
    assert ends == ["limit", "eos"]


TINY = 1e-320
EXTREMES = {
    "temperature": [0, TINY, 0.0011, 100],
    "top_k": [0, 1, 10**30],
    "top_p": [0, TINY, 1],
    "min_p": [0, TINY, 1],
    "typical_p": [0, 0.5, 100],
    "top_n_sigma": [TINY, 100],
    "min_keep": [0, 10**30],
    "frequency_penalty": [-2, 2],
    "repetition_penalty": [0.01, 10],
    "dynatemp_range": [TINY, 100],
    "dynatemp_exponent": [0, 100],
    "xtc_probability": [1, 100],
    "xtc_threshold": [0, TINY, 100],
    "mirostat": [0, 1, 2],
    "mirostat_tau": [0, 100],
    "mirostat_eta": [0, 100],
    "dry_multiplier": [TINY, 100],
    "dry_base": [0, 100],
    "dry_allowed_length": [0, 1 << 20],
    "samplers": [[], ["xtc", "typ_p"], ["typ_p"], ["temperature"] * 32, ["top_k", "xtc"]],
    "min_tokens": [1, 4],
    "ignore_eos": [True],
    "n_probs": [100],
    "post_sampling_probs": [True],
}


def test_extreme_settings_keep_to_a_grammar(tiny):
    draw = random.Random(0)
    # These leave the choice to samplers that would pick a token which the grammar has barred.
    cases = [
        {"samplers": ["typ_p"], "typical_p": 0},
        {"samplers": ["top_k", "typ_p"], "typical_p": 0, "repetition_penalty": 2},
        {"samplers": ["xtc"], "xtc_probability": 1, "xtc_threshold": 0},
    ]
    for _ in range(60):
        cases.append({key: draw.choice(EXTREMES[key]) for key in draw.sample(list(EXTREMES), 12)})
    for seed, fields in enumerate(cases):
        fields |= {"seed": seed, "max_tokens": 4, "grammar": "root ::= [a-c]+"}
        response = post(tiny, "/completion", **fields)
        assert response.status_code == 200, (fields, response.text)
        assert re.fullmatch("[a-c]+", response.json()["content"]), fields
        assert "null" not in json.dumps(response.json().get("completion_probabilities", []))
    assert not totals(tiny)["failed"]


def test_xtc_never_picks_a_banned_token(tiny):
    banned = [[token, False] for token in range(100, 260)]
    fields = {"samplers": ["xtc"], "xtc_probability": 1, "xtc_threshold": 0, "temperature": 1}
    assert not {*tokens(tiny, logit_bias=banned, **fields)} & {*range(100, 260)}


def test_a_grammar_may_nest_to_the_limit_which_is_named(tiny):
    def nested(depth):
        grammar = "root ::= " + '("a" ' * depth + ")+" * depth
        return post(tiny, "/completion", grammar=grammar)

    assert nested(64).json()["content"] == "aa"
    assert nested(65).status_code == 400 and "limit of 64 levels" in nested(65).text
