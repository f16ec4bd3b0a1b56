"""llama-server's native routes and sampling fields."""

import json
import math
import re

import pytest
from helpers import FRANCE, GREEDY, http, user
from tiny_models.scripted_qwen import padded_request, stream_events

STORY = {"prompt": "Once upon a time", "temperature": 0, "n_predict": 6}


def post(server, path, **body):
    response = http(server, "POST", path, json=body)
    assert response.status_code == 200, response.text
    return response.json()


def test_a_completion_streamed_or_not(server):
    whole = post(server, "/completion", **STORY, return_tokens=True, cache_prompt=False)
    *pieces, last = stream_events(
        server, "/completion", STORY | {"stream": True, "cache_prompt": False}
    )
    assert "".join(piece["content"] for piece in pieces) == whole["content"] != ""
    assert [token for piece in pieces for token in piece["tokens"]] == whole["tokens"]
    assert post(server, "/detokenize", tokens=whole["tokens"])["content"] == whole["content"]
    for one in (whole, last):
        timings = one["timings"]
        assert (one["stop"], one["stop_type"], one["prompt"]) == (True, "limit", STORY["prompt"])
        assert (timings["cache_n"], timings["prompt_n"], timings["predicted_n"]) == (0, 4, 6)
        spent_ms = timings["prompt_ms"] + timings["predicted_ms"]
        assert spent_ms == pytest.approx(1000 * one["inferqueue"]["service_s"], abs=0.2)
    word = whole["content"].split()[2]
    stopped = post(server, "/completion", **STORY, stop=[word])
    assert (stopped["stop_type"], stopped["stopping_word"]) == ("word", word)


def test_no_tokens_asked_for_still_fills_the_cache(server):
    prompt = "Read this ahead of time. " * 20
    warmed = post(server, "/completion", prompt=prompt, n_predict=0)
    assert (warmed["content"], warmed["tokens_predicted"]) == ("", 0)
    timings = post(server, "/completion", prompt=prompt, n_predict=1)["timings"]
    assert timings["cache_n"] >= warmed["tokens_evaluated"] - 1


def test_every_shape_of_prompt(server):
    tokens = post(server, "/tokenize", content="Once upon")["tokens"]
    shapes = [[*tokens, " a time"], "Once upon a time", {"prompt_string": "Once upon a time"}]
    answers = post(server, "/completion", **STORY | {"prompt": shapes, "n_predict": 1})
    assert [answer["index"] for answer in answers] == [0, 1, 2]
    assert len({(answer["prompt"], answer["content"]) for answer in answers}) == 1
    fields = ["content", "generation_settings/n_predict"]
    assert list(post(server, "/completion", **STORY, response_fields=fields)) == fields


def test_probabilities_before_and_after_the_samplers(server):
    request = STORY | {
        "n_probs": 5,
        "temperature": 1,
        "top_k": 3,
        "top_p": 1,
        "min_p": 0,
        "seed": 1,
    }
    *pieces, _ = stream_events(server, "/completion", request | {"stream": True})
    before = [piece["completion_probabilities"] for piece in pieces]
    assert [(odds["token"],) for [odds] in before] == [(piece["content"],) for piece in pieces]
    first = post(server, "/completion", **request, post_sampling_probs=True)
    after = first["completion_probabilities"][0]["top_probs"]
    own = [math.exp(odds["logprob"]) for odds in before[0][0]["top_logprobs"][:3]]
    assert [odds["prob"] for odds in after] == pytest.approx([p / sum(own) for p in own], abs=0.03)


@pytest.mark.parametrize(
    "fields",
    [
        {"typical_p": 0.2},
        {"top_n_sigma": 0.5},
        {"dynatemp_range": 0.9},
        {"xtc_probability": 1, "xtc_threshold": 0.01},
        {"mirostat": 2, "mirostat_tau": 2},
        {"samplers": ["temperature"]},
        {"top_p": 0.01, "min_keep": 3},
    ],
    ids=lambda fields: next(iter(fields)),
)
def test_each_sampler_changes_the_probabilities(server, fields):
    def probabilities(**more):
        request = {"prompt": "Today I would become a", "n_predict": 1, "temperature": 1, "seed": 1}
        answer = post(
            server, "/completion", **request, n_probs=50, post_sampling_probs=True, **more
        )
        return [
            round(odds["prob"], 2) for odds in answer["completion_probabilities"][0]["top_probs"]
        ]

    # `min_keep` has an effect only beside another sampler, which the baseline therefore has too.
    baseline = {"top_p": fields["top_p"]} if "min_keep" in fields else {}
    assert probabilities(**fields) != probabilities(**baseline)


@pytest.mark.parametrize(
    "fields",
    [
        {"dry_multiplier": 20},
        {"repeat_penalty": 10},
        {"logit_bias": [[" red", False]]},
        {"logit_bias": {" red": -100}},
    ],
    ids=str,
)
def test_a_repeat_of_the_prompt_can_be_penalised(server, fields):
    request = {"prompt": " red fish blue fish" * 6, "n_predict": 1, "temperature": 0}
    assert post(server, "/completion", **request)["content"] == " red"
    assert post(server, "/completion", **request, **fields)["content"] != " red"


@pytest.mark.parametrize(
    ("grammar", "pattern"),
    [
        ('root ::= "a"{5,5}', "a{5}"),
        ('root ::= word "q!" # greedy\nword ::= [a-z]{1,4}', "[a-z]{1,4}q!"),
        ('root ::= "(" inner ")"\ninner ::= "\\u00e9" | "~" root', r"(\(~)*\(é\)+"),
    ],
)
def test_a_grammar_holds_on_both_kinds_of_route(server, client, grammar, pattern):
    bias = {"logit_bias": [["é", 20]]}
    raw = post(server, "/completion", prompt="Say: ", grammar=grammar, seed=1, **bias)
    chat = client.chat.completions.create(
        messages=FRANCE, extra_body={"grammar": grammar, **bias}, **GREEDY
    )
    assert re.fullmatch(pattern, raw["content"]) and raw["stop_type"] == "eos"
    assert re.fullmatch(pattern, chat.choices[0].message.content)


@pytest.mark.slow
def test_a_grammar_that_is_slow_to_apply_fails_alone(server):
    body = STORY | {"n_predict": 100, "grammar": "root ::= root root | [a-z ]"}
    response = http(
        server, "POST", "/completion", json=body | {"logit_bias": [[0, False], [2, False]]}
    )
    assert response.status_code == 500 and "grammar could not go on" in response.text
    native = post(server, "/completions", **STORY)
    assert native["content"] == post(server, "/completion", **STORY)["content"]


def test_a_schema_holds_on_a_raw_prompt(server):
    answer = post(server, "/completion", prompt="Pick: ", json_schema={"enum": ["yes", 7]})
    assert json.loads(answer["content"]) in ("yes", 7)


@pytest.mark.parametrize(
    "grammar",
    [
        "root ::= this is (not valid",
        'start ::= "a"',
        'root ::= "a',
        'root ::= "\\q"',
        "root ::= [z-a]",
        "root ::= root",
        'root ::= "a"{9,2}',
        'root ::= "a"{99999999}',
        'root ::= "\\ud800"',
        "root ::= <[999999]>",
        "root ::= " + "(" * 5000 + '"a"' + ")" * 5000,
        'root ::= "a"' + "?" * 30_000,
        'root ::= "' + "a" * 70_000 + '"',
    ],
    ids=lambda grammar: grammar[:24],
)
def test_a_bad_grammar_is_a_400(server, grammar):
    response = http(server, "POST", "/completion", json=STORY | {"grammar": grammar})
    error = response.json()["error"]
    assert (response.status_code, error["code"], error["param"]) == (400, 400, "grammar")
    assert post(server, "/completion", **STORY)["content"]


def test_tokens_and_templates(server):
    text = "媽 <|im_end|>"
    special, plain = (
        post(server, "/tokenize", content=text, parse_special=parse)["tokens"]
        for parse in (True, False)
    )
    assert len(special) < len(plain)
    assert {post(server, "/detokenize", tokens=ids)["content"] for ids in (special, plain)} == {
        text
    }
    pieces = [
        t["piece"] for t in post(server, "/tokenize", content=text, with_pieces=True)["tokens"]
    ]
    assert isinstance(pieces[0], list) and pieces[-1] == "<|im_end|>"

    def prompt(messages, **more):
        return post(server, "/apply-template", messages=messages, **more)["prompt"]

    assert prompt(user("Hi")).endswith("Hi<|im_end|>\n<|im_start|>assistant\n")
    assert prompt(user("Hi"), add_generation_prompt=False).endswith("Hi<|im_end|>\n")
    assert (
        prompt([*user("Hi"), {"role": "assistant", "content": "Wh"}]) == prompt(user("Hi")) + "Wh"
    )
    props = http(server, "GET", "/props").json()
    assert (props["total_slots"], props["default_generation_settings"]["n_ctx"]) == (4, 1024)
    assert "<|im_start|>" in props["chat_template"] and "/" not in props["model_path"]


def test_overflow_and_a_model_that_cannot_fill_in(server):
    error = http(server, "POST", "/completion", json={"prompt": " word" * 2000}).json()["error"]
    assert (error["type"], error["n_prompt_tokens"], error["n_ctx"]) == (
        "exceed_context_size_error",
        2000,
        1024,
    )
    response = http(server, "POST", "/infill", json={"input_prefix": "a", "input_suffix": "b"})
    assert response.status_code == 400 and "fill-in-the-middle" in response.text


def test_infill_reads_no_special_tokens_and_cuts_the_code_furthest_from_the_gap(scripted):
    def prompt(**body):
        return post(scripted, "/infill", **body, n_predict=1)

    extra = [{"filename": "a.py", "text": "import b\n"}]
    answer = prompt(
        input_prefix="def f", prompt="(", input_suffix="<|fim_middle|>", input_extra=extra
    )
    assert answer["prompt"].removeprefix("<s>") == (
        "<|repo_name|>project\n<|file_sep|>a.py\nimport b\n<|file_sep|>current\n"
        "<|fim_prefix|>def f(<|fim_suffix|><|fim_middle|><|fim_middle|>"
    )
    other = prompt(input_prefix="def f", prompt="(", input_suffix="x" * 14, input_extra=extra)
    assert other["tokens_evaluated"] == answer["tokens_evaluated"]
    cut = prompt(input_prefix="a" * 900_000 + "!", input_suffix="?" + "b" * 9000, input_extra=extra)
    assert re.fullmatch(
        r"(<s>)?<\|fim_prefix\|>a{4000,}!<\|fim_suffix\|>\?b{1000,}<\|fim_middle\|>", cut["prompt"]
    )


def test_infill_stops_at_a_lower_indent_or_at_a_newline_after_its_time_limit(scripted):
    request = padded_request(
        "code",
        lambda pad: {"input_prefix": pad, "input_suffix": ""},
        lambda body: post(scripted, "/infill", **body, n_predict=1)["tokens_evaluated"],
    )
    for limit, text in (
        ({}, "x = 1\n    y = 2\n  z = 3\n"),
        ({"n_indent": 4}, "x = 1\n    y = 2\n  "),
        ({"t_max_predict_ms": 1e-6}, "x = 1\n"),
    ):
        answer = post(scripted, "/infill", **request, **limit, n_predict=100)
        assert (answer["content"], answer["stop_type"]) == (text, "limit" if limit else "eos")
