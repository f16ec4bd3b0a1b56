"""The reasoning parser and the tool parser, on each family's output, in any size of pieces."""
# ruff: noqa: E501  (The tables of cases are clearer with one case a line.)

import json
import random

import pytest
from helpers import user
from samples.family_samples import ARGUMENTS, SAMPLES, TEXT, THOUGHT, TOOL_SCHEMAS, TOOLS, format_of

from scheduler.models.chat.known_families import FAMILIES
from scheduler.models.chat.parse.output_deltas import ArgumentsDelta, TextDelta, ToolCallStart
from scheduler.models.chat.parse.output_parser import AnswerStage
from scheduler.models.chat.render_and_parse import ChatFormat, SpecialVocabulary
from scheduler.models.chat.special_token_placeholders import PLACEHOLDER

WEATHER = ("weather", ARGUMENTS)
CLOCK = ("clock", {})
QWEN = "Qwen-Qwen3-0.6B"
QWEN_CODER = "Qwen3-Coder"
GEMMA = "google-gemma-4-31B-it"
GPT_OSS = "openai-gpt-oss-120b"
LFM = "LFM2.5-8B-A1B"
MINIMAX_M3 = "MiniMax-M3"


def join_deltas(deltas):
    """Returns the reasoning, the content, and each tool call's name and argument text."""
    texts = {"reasoning": "", "content": ""}
    calls = []
    for delta in deltas:
        if isinstance(delta, TextDelta):
            texts[delta.kind] += delta.text
        elif isinstance(delta, ToolCallStart):
            calls.append([delta.name, ""])
        elif isinstance(delta, ArgumentsDelta):
            calls[-1][1] += delta.text
    return texts["reasoning"], texts["content"], [tuple(call) for call in calls]


def parse_raw(
    chat, text, tools=TOOL_SCHEMAS, stage=AnswerStage.START, cut=False, has_placeholders=False
):
    """Parses a text whole, by character and in random pieces, and checks that the results agree."""
    if not has_placeholders:
        text = chat.special_tokens.to_placeholders(text)
    results = []
    rng = random.Random(text.encode(errors="replace"))
    random_cuts = [sorted(rng.choices(range(len(text) + 1), k=count)) for count in (1, 9)]
    for cuts in ([], range(len(text)), *random_cuts):
        parser = chat.output_parser(tools, stage)
        pieces = [text[a:b] for a, b in zip([0, *cuts], [*cuts, len(text)], strict=True)]
        deltas = [delta for piece in pieces for delta in parser.feed(piece)]
        results.append(join_deltas(deltas + parser.feed("", last=True, cut=cut)))
    assert results.count(results[0]) == len(results), text
    assert not PLACEHOLDER.search(repr(results[0]).encode().decode("unicode_escape"))
    return results[0]


def parse(chat, text, **options):
    """Parses a text like `parse_raw`, and decodes the JSON of each tool call's arguments."""
    reasoning, content, calls = parse_raw(chat, text, **options)
    return reasoning, content, [(name, json.loads(arguments)) for name, arguments in calls]


def test_every_family_has_a_sample():
    assert {format_of(name).family.name for name in SAMPLES} == {f.name for f in FAMILIES}


@pytest.mark.parametrize("name", SAMPLES)
def test_output_is_split_into_reasoning_content_and_tool_calls(name):
    chat = format_of(name)
    sample = SAMPLES[name]
    assert sample.family in chat.family.name
    stage = chat.render(user("Hi"), TOOLS).stage
    prefix = sample.thinking()
    reasoning = THOUGHT if prefix else ""
    assert parse(chat, prefix + sample.text.format(TEXT), stage=stage) == (reasoning, TEXT, [])
    assert parse(chat, prefix + sample.one, stage=stage) == (reasoning, "", [WEATHER])
    if sample.two:
        output = prefix + sample.beside.format(TEXT) + sample.two
        assert parse(chat, output, stage=stage) == (reasoning, TEXT, [WEATHER, CLOCK])


@pytest.mark.parametrize("name", SAMPLES)
def test_a_tool_call_as_the_template_renders_it_is_parsed_back(name):
    """This checks each family's syntax against its real chat template, and not our own sample."""
    chat = format_of(name)
    arguments = {
        "text": 'a <b> & "c"\n\tit\'s 𝄞',
        "digits": "007",
        "word": "true",
        "ratio": -1.5,
        "on": True,
        "list": [1, 2],
        "rows": [{"k": "v", "n": 1}, {"k": "2", "n": 2}],
    }
    row = {"type": "object", "properties": {"k": {"type": "string"}, "n": {"type": "integer"}}}
    kinds = dict.fromkeys(("text", "digits", "word"), "string") | {
        "ratio": "number",
        "on": "boolean",
    }
    properties = {key: {"type": kind} for key, kind in kinds.items()}
    properties |= {"list": {"type": "array"}, "rows": {"type": "array", "items": row}}
    schema = {"type": "object", "properties": properties}
    call = {"id": "1", "function": {"name": "marker", "arguments": json.dumps(arguments)}}
    messages = [*user("QUESTION"), {"role": "assistant", "tool_calls": [call]}]
    messages.append({"role": "tool", "tool_call_id": "1", "content": "RESULT"})
    prompt = "".join(chat.render(messages).spans)
    turn = prompt[prompt.index("QUESTION") : prompt.index("RESULT")]
    opener = chat.family.call_syntaxes[0].opener.strip() or (
        "to=" if chat.family.has_channels else '{"name'
    )
    turn = turn[turn.index(opener) :].partition(SAMPLES[name].end)[0]
    assert parse(chat, turn, tools={"marker": schema})[2] == [("marker", arguments)]


@pytest.mark.parametrize("name", SAMPLES)
def test_arguments_stream_and_a_truncated_call_never_leaks_as_content(name):
    chat = format_of(name)
    sample = SAMPLES[name]
    stage = chat.render(user("Hi"), TOOLS).stage
    prefix = chat.special_tokens.to_placeholders(sample.thinking())
    call = chat.special_tokens.to_placeholders(sample.one)
    so_far = join_deltas(
        chat.output_parser(TOOL_SCHEMAS, stage).feed(prefix + call[: call.index("rich")])
    )
    assert so_far[2] == [("weather", '{"city": "Zü')]
    for end in range(call.index("weather") + 9, len(call), 3):
        _, content, calls = parse_raw(
            chat, prefix + call[:end], stage=stage, cut=True, has_placeholders=True
        )
        # With no opener, nothing shows that it is a call until its arguments begin.
        is_still_text = (
            not chat.family.call_syntaxes[0].opener and not chat.family.has_channels and not calls
        )
        assert len(calls) <= 1 and content == (call[:end] if is_still_text else ""), end


@pytest.mark.parametrize("name", SAMPLES)
def test_damaged_output_parses_the_same_in_any_pieces(name):
    chat = format_of(name)
    sample = SAMPLES[name]
    rng = random.Random(name)
    text = chat.special_tokens.to_placeholders(sample.thinking() + (sample.two or sample.one))
    for _ in range(12):
        a, b, c = (rng.randrange(len(text)) for _ in range(3))
        damaged = text[:a] + text[b : b + rng.randrange(9)] + text[max(a, c) :]
        parse_raw(
            chat,
            damaged,
            stage=rng.choice(list(AnswerStage)),
            cut=rng.random() < 0.3,
            has_placeholders=True,
        )


CLOCK_JSON = '{"name": "clock", "arguments": {}}'
UNKNOWN_FORMAT = ChatFormat(
    "{% for m in messages %}{{ m.content }}{% endfor %}", SpecialVocabulary()
)


@pytest.mark.parametrize(
    ("text", "reasoning", "content", "calls"),
    [
        (" Plain <b>text</b> <tool ", "", " Plain <b>text</b> <tool ", []),
        ("<think>\nSo.\n</think>\n\nYes.", "So.", "Yes.", []),
        ("<think>Cut off", "Cut off", "", []),
        ("Use <think> tags.", "", "Use <think> tags.", []),
        (f"Wait.\n<tool_call>\n{CLOCK_JSON}\n</tool_call>\n<tool_call>{CLOCK_JSON}</tool_call>", "", "Wait.", [CLOCK] * 2),
        (f"<tool_call>[{CLOCK_JSON}, {CLOCK_JSON}]</tool_call>", "", "", [CLOCK] * 2),
        ("<tool_call>[]</tool_call>", "", "", []),
        ('{"name": "clock", "parameters": {}}; ' + CLOCK_JSON, "", "", [CLOCK] * 2),
        ('{"type": "function", "arguments": {"days": "2"}, "name": "weather"}', "", "", [("weather", {"days": 2})]),
        ('<tool_call>{"name": "weather", "arguments": "{\\"days\\": 2}"}', "", "", [("weather", {"days": 2})]),
        ('<tool_call>{"name": "clock"}</tool_call>', "", "", [CLOCK]),
        ('<tool_call>{"name": "weather", "arguments": {"city": "a\nb\\d\\ud83d\\ude00\\ud83d",}</tool_call>', "", "", [("weather", {"city": "a\nb\\d😀\ufffd"})]),
        ("<tool_call>\n<function=weather>\n<parameter=city>\n12\n</parameter>\n<parameter=days>\n12\n</parameter>\n</function>\n</tool_call>", "", "", [("weather", {"city": "12", "days": 12})]),
        ('{"name": "Ada", "age": 36}', "", '{"name": "Ada", "age": 36}', []),
        ("<tool_call>{broken</tool_call>", "", "<tool_call>{broken</tool_call>", []),
        (f"<think>Say <tool_call>{CLOCK_JSON}</tool_call>?</think>No.", f"Say <tool_call>{CLOCK_JSON}</tool_call>?", "No.", []),
        (f"<think>So.\n<tool_call>{CLOCK_JSON}</tool_call>", "So.", "", [CLOCK]),
    ],
)  # fmt: skip
def test_an_unknown_family_is_parsed_with_the_common_syntaxes(text, reasoning, content, calls):
    assert parse(UNKNOWN_FORMAT, text) == (reasoning, content, calls)


def xml_call(value):
    return f"<tool_call>\n<function=f>\n<parameter=v>\n{value}\n</parameter>\n</function>\n</tool_call>"


@pytest.mark.parametrize(
    ("schema", "written", "value"),
    [
        ({"anyOf": [{"type": "string"}, {"type": "null"}]}, "90210", "90210"),
        ({"type": ["string", "null"]}, "None", None),
        ({"type": ["string", "null"]}, "nullable", "nullable"),
        ({"type": "string"}, "null", "null"),
        ({"type": ["string", "null"]}, "none", "none"),
        ({"anyOf": [{"enum": ["None", "low"]}, {"type": "null"}]}, "None", "None"),
        ({"type": "boolean"}, "TRUE", True),
        ({"type": "string"}, "  indented\n\n", "  indented\n\n"),
        ({"type": "string"}, "", ""),
        ({"type": "string"}, "a\n</parameter>\nb", "a\n</parameter>\nb"),
        ({"type": "string"}, "<tool_call>", "<tool_call>"),
        ({"type": "boolean"}, "False", False),
        ({"$ref": "#/$defs/zip"}, "1", "1"),
        ({"$ref": "#/$defs/loop"}, "1", 1),
        ({"enum": ["1", "2"]}, "1", "1"),
        ({"type": "number"}, "1e3", 1000),
        ({"type": "number"}, "NaN", "NaN"),
        ({"type": ["string", "array"]}, "['a', None]", ["a", None]),
        ({"type": ["string", "array"]}, "[see above]", "[see above]"),
        ({"type": "object"}, "{'a': True}", {"a": True}),
        ({"type": "array", "items": {"type": "string"}}, "[1]", ["1"]),
        (True, "12", 12),
    ],
)
def test_a_tagged_value_is_typed_by_its_schema(schema, written, value):
    defined = {"zip": {"type": "string"}, "loop": {"$ref": "#/$defs/loop"}}
    tools = {"f": {"properties": {"v": schema}, "$defs": defined}}
    [(_, arguments)] = parse(format_of(QWEN_CODER), xml_call(written), tools=tools)[2]
    assert (arguments["v"], type(arguments["v"]) is bool) == (value, type(value) is bool)


@pytest.mark.parametrize(
    ("name", "text", "content", "calls"),
    [
        (GPT_OSS, ' to=functions.clock<|channel|>commentary json<|message|>{}', "", [CLOCK]),
        (GPT_OSS, "<|channel|>analysis to=functions.clock code<|message|>{}", "", [CLOCK]),
        (GPT_OSS, '<|channel|>final <|constrain|>json<|message|>{"a": 1}', '{"a": 1}', []),
        (GPT_OSS, "<|channel|>commentary<|message|>A<|end|><|start|>assistant<|channel|>final<|message|>B", "A\n\nB", []),
        (QWEN_CODER, "<function=clock>\n</function>\n</tool_call>", "", [CLOCK]),
        (QWEN_CODER, "<tool_call>\n<function=weather>\n<parameter=days>\n2\n</function>\n</tool_call>", "", [("weather", {"days": 2})]),
        (QWEN, '<tool_call>{"name": "made_up", "arguments": {}}</tool_call>', "", [("made_up", {})]),
        (LFM, "<|tool_call_start|>[weather(city='it's', zip=None)]<|tool_call_end|>Done.", "Done.", [("weather", {"city": "it's", "zip": None})]),
        (GEMMA, '<|tool_call>call:weather{city:<|"|>a}\\n"<|"|>}<tool_call|>', "", [("weather", {"city": 'a}\\n"'})]),
        (GEMMA, "<|channel><|channel>thought\n<channel|>Hello<channel|>", "Hello", []),
        (QWEN_CODER, "<tool_call>\n<function=weather>\n<parameter=city>\nx\n</parameter>\n</tool_call>", "", [("weather", {"city": "x"})]),
        (QWEN, f"<tool_call>\n{CLOCK_JSON}}}\n</tool_call>", "", [CLOCK]),
        (QWEN, "<think><think></think>Yes.", "Yes.", []),
        ("Kimi-K2-Instruct", "<|tool_call_begin|>functions.clock:0<|tool_call_argument_begin|>{}", "", [CLOCK]),
        (MINIMAX_M3, "</mm:think>Yes.", "Yes.", []),
        ("ibm-granite-granite-3.3-2B-Instruct", "<think></think><response>Yes.</response>", "Yes.", []),
    ],
)  # fmt: skip
def test_known_mistakes_of_models_are_tolerated(name, text, content, calls):
    assert parse(format_of(name), text) == ("", content, calls)


def test_reasoning_after_content_or_a_call_is_still_reasoning():
    output = "Wait.<|channel>thought\nHm.<channel|>Done."
    assert parse_raw(format_of(GEMMA), output) == ("Hm.", "Wait.Done.", [])
    output = "<tool_call>clock</tool_call><think>Hm.</think><tool_call>clock</tool_call>"
    assert parse(format_of("GLM-4.7-Flash"), output) == ("Hm.", "", [CLOCK] * 2)
    for tool, offered in (("functions.clock", {}), ("python", TOOL_SCHEMAS)):
        output = f"<|channel|>commentary to={tool}<|message|>1"
        assert parse_raw(format_of(GPT_OSS), output, tools=offered) == ("1", "", [])


def test_reasoning_goes_on_streaming_after_it_quotes_a_tool_call():
    chat = format_of(QWEN)
    output = f"Say <tool_call>{CLOCK_JSON}</tool_call> or not"
    parser = chat.output_parser(TOOL_SCHEMAS, AnswerStage.IN_REASONING)
    reasoning, _, _ = join_deltas(parser.feed(chat.special_tokens.to_placeholders(output)))
    assert reasoning == output


def test_text_that_only_spells_a_special_token_is_content():
    output = f"Write <tool_call>{CLOCK_JSON}</tool_call>"
    assert parse_raw(format_of(QWEN), output, has_placeholders=True) == ("", output, [])


def test_broken_arguments_reach_the_client_as_they_were_written():
    output = '<tool_call>{"name": "weather", "arguments": {"city" "Oslo"}}</tool_call>Then.'
    assert parse_raw(format_of(QWEN), output) == ("", "Then.", [("weather", '{city "Oslo"}}')])
    deep = '<tool_call>{"name": "weather", "arguments": {"a": ' + "[" * 2000
    assert parse_raw(format_of(QWEN), deep)[2][0][1].count("[") == 2000
