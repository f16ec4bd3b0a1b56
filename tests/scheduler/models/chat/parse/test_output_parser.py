"""Thoughts, text and calls in each family's output, however it is cut into pieces."""

import json
import random
from functools import cache

import pytest
from family_samples import ARGUMENTS, SAMPLES, TEXT, THOUGHT, TOOLS, format_of
from helpers import user

from scheduler.models.chat.chat_format import ChatFormat, SpecialVocabulary
from scheduler.models.chat.known_families import FAMILIES
from scheduler.models.chat.parse.output_deltas import ArgumentsDelta, TextDelta, ToolCallStart
from scheduler.models.chat.parse.output_parser import AnswerStage
from scheduler.models.chat.special_tokens import PLACEHOLDER

format_of = cache(format_of)
SCHEMAS = {tool["name"]: tool["parameters"] for tool in TOOLS}
WEATHER = ("weather", ARGUMENTS)
CLOCK = ("clock", {})
QWEN = "Qwen-Qwen3-0.6B"
XML = "Qwen3-Coder"
GEMMA = "google-gemma-4-31B-it"
OSS = "openai-gpt-oss-120b"
LFM = "LFM2.5-8B-A1B"
M3 = "MiniMax-M3"


def summed(parts):
    texts = {"reasoning": "", "content": ""}
    calls = []
    for part in parts:
        if isinstance(part, TextDelta):
            texts[part.kind] += part.text
        elif isinstance(part, ToolCallStart):
            calls.append([part.name, ""])
        elif isinstance(part, ArgumentsDelta):
            calls[-1][1] += part.text
    return texts["reasoning"], texts["content"], [tuple(call) for call in calls]


def read(chat, text, tools=SCHEMAS, stage=AnswerStage.START, cut=False, marked=False):
    """The same whole, a character at a time, and in random pieces."""
    text = text if marked else chat.special_tokens.to_placeholders(text)
    results = []
    draw = random.Random(text.encode(errors="replace"))
    for cuts in ([], range(len(text)), *(draw.choices(range(len(text) + 1), k=k) for k in (1, 9))):
        reader = chat.output_parser(tools, stage)
        cuts = sorted(cuts)
        pieces = [text[a:b] for a, b in zip([0, *cuts], [*cuts, len(text)], strict=True)]
        parts = [part for piece in pieces for part in reader.feed(piece)]
        results.append(summed(parts + reader.feed("", last=True, cut=cut)))
    assert results.count(results[0]) == len(results), text
    assert not PLACEHOLDER.search(repr(results[0]).encode().decode("unicode_escape"))
    return results[0]


def parsed(chat, text, **options):
    thought, content, calls = read(chat, text, **options)
    return thought, content, [(name, json.loads(arguments)) for name, arguments in calls]


def test_every_family_has_a_sample():
    assert {format_of(name).family.name for name in SAMPLES} == {f.name for f in FAMILIES}


@pytest.mark.parametrize("name", SAMPLES)
def test_a_familys_output_becomes_fields(name):
    chat = format_of(name)
    sample = SAMPLES[name]
    assert sample.family in chat.family.name
    stage = chat.render(user("Hi"), TOOLS).stage
    lead = sample.thinking()
    thought = THOUGHT if lead else ""
    assert parsed(chat, lead + sample.text.format(TEXT), stage=stage) == (thought, TEXT, [])
    assert parsed(chat, lead + sample.one, stage=stage) == (thought, "", [WEATHER])
    if sample.two:
        said = lead + sample.beside.format(TEXT) + sample.two
        assert parsed(chat, said, stage=stage) == (thought, TEXT, [WEATHER, CLOCK])


@pytest.mark.parametrize("name", SAMPLES)
def test_a_call_as_the_template_writes_it_is_read_back(name):
    """Here the family's own template is the witness of its syntax, and not our sample."""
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
    assert parsed(chat, turn, tools={"marker": schema})[2] == [("marker", arguments)]


@pytest.mark.parametrize("name", SAMPLES)
def test_arguments_stream_and_a_cut_never_leaks_a_call_as_text(name):
    chat = format_of(name)
    sample = SAMPLES[name]
    stage = chat.render(user("Hi"), TOOLS).stage
    lead = chat.special_tokens.to_placeholders(sample.thinking())
    call = chat.special_tokens.to_placeholders(sample.one)
    so_far = summed(chat.output_parser(SCHEMAS, stage).feed(lead + call[: call.index("rich")]))
    assert so_far[2] == [("weather", '{"city": "Zü')]
    for end in range(call.index("weather") + 9, len(call), 3):
        _, content, calls = read(chat, lead + call[:end], stage=stage, cut=True, marked=True)
        # With no opener, nothing shows that it is a call until its arguments begin.
        unmarked = (
            not chat.family.call_syntaxes[0].opener and not chat.family.has_channels and not calls
        )
        assert len(calls) <= 1 and content == (call[:end] if unmarked else ""), end


@pytest.mark.parametrize("name", SAMPLES)
def test_damaged_output_is_read_the_same_in_any_pieces(name):
    chat = format_of(name)
    sample = SAMPLES[name]
    draw = random.Random(name)
    text = chat.special_tokens.to_placeholders(sample.thinking() + (sample.two or sample.one))
    for _ in range(12):
        a, b, c = (draw.randrange(len(text)) for _ in range(3))
        damaged = text[:a] + text[b : b + draw.randrange(9)] + text[max(a, c) :]
        read(
            chat,
            damaged,
            stage=draw.choice(list(AnswerStage)),
            cut=draw.random() < 0.3,
            marked=True,
        )


CALL = '{"name": "clock", "arguments": {}}'
PLAIN = ChatFormat("{% for m in messages %}{{ m.content }}{% endfor %}", SpecialVocabulary())


@pytest.mark.parametrize(
    ("text", "thought", "content", "calls"),
    [
        (" Plain <b>text</b> <tool ", "", " Plain <b>text</b> <tool ", []),
        ("<think>\nSo.\n</think>\n\nYes.", "So.", "Yes.", []),
        ("<think>Cut off", "Cut off", "", []),
        ("Use <think> tags.", "", "Use <think> tags.", []),
        (f"Wait.\n<tool_call>\n{CALL}\n</tool_call>\n<tool_call>{CALL}</tool_call>", "", "Wait.", [CLOCK] * 2),
        (f"<tool_call>[{CALL}, {CALL}]</tool_call>", "", "", [CLOCK] * 2),
        ("<tool_call>[]</tool_call>", "", "", []),
        ('{"name": "clock", "parameters": {}}; ' + CALL, "", "", [CLOCK] * 2),
        ('{"type": "function", "arguments": {"days": "2"}, "name": "weather"}', "", "", [("weather", {"days": 2})]),
        ('<tool_call>{"name": "weather", "arguments": "{\\"days\\": 2}"}', "", "", [("weather", {"days": 2})]),
        ('<tool_call>{"name": "clock"}</tool_call>', "", "", [CLOCK]),
        ('<tool_call>{"name": "weather", "arguments": {"city": "a\nb\\d\\ud83d\\ude00\\ud83d",}</tool_call>', "", "", [("weather", {"city": "a\nb\\d😀\ufffd"})]),
        ("<tool_call>\n<function=weather>\n<parameter=city>\n12\n</parameter>\n<parameter=days>\n12\n</parameter>\n</function>\n</tool_call>", "", "", [("weather", {"city": "12", "days": 12})]),
        ('{"name": "Ada", "age": 36}', "", '{"name": "Ada", "age": 36}', []),
        ("<tool_call>{broken</tool_call>", "", "<tool_call>{broken</tool_call>", []),
        (f"<think>Say <tool_call>{CALL}</tool_call>?</think>No.", f"Say <tool_call>{CALL}</tool_call>?", "No.", []),
        (f"<think>So.\n<tool_call>{CALL}</tool_call>", "So.", "", [CLOCK]),
    ],
)  # fmt: skip
def test_a_model_of_no_known_family(text, thought, content, calls):
    assert parsed(PLAIN, text) == (thought, content, calls)


def xml(value, key="v"):
    return f"<tool_call>\n<function=f>\n<parameter={key}>\n{value}\n</parameter>\n</function>\n</tool_call>"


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
    [(_, arguments)] = parsed(format_of(XML), xml(written), tools=tools)[2]
    assert (arguments["v"], type(arguments["v"]) is bool) == (value, type(value) is bool)


@pytest.mark.parametrize(
    ("name", "text", "content", "calls"),
    [
        (OSS, ' to=functions.clock<|channel|>commentary json<|message|>{}', "", [CLOCK]),
        (OSS, "<|channel|>analysis to=functions.clock code<|message|>{}", "", [CLOCK]),
        (OSS, '<|channel|>final <|constrain|>json<|message|>{"a": 1}', '{"a": 1}', []),
        (OSS, "<|channel|>commentary<|message|>A<|end|><|start|>assistant<|channel|>final<|message|>B", "A\n\nB", []),
        (XML, "<function=clock>\n</function>\n</tool_call>", "", [CLOCK]),
        (XML, "<tool_call>\n<function=weather>\n<parameter=days>\n2\n</function>\n</tool_call>", "", [("weather", {"days": 2})]),
        (QWEN, '<tool_call>{"name": "made_up", "arguments": {}}</tool_call>', "", [("made_up", {})]),
        (LFM, "<|tool_call_start|>[weather(city='it's', zip=None)]<|tool_call_end|>Done.", "Done.", [("weather", {"city": "it's", "zip": None})]),
        (GEMMA, '<|tool_call>call:weather{city:<|"|>a}\\n"<|"|>}<tool_call|>', "", [("weather", {"city": 'a}\\n"'})]),
        (GEMMA, "<|channel><|channel>thought\n<channel|>Hello<channel|>", "Hello", []),
        (XML, "<tool_call>\n<function=weather>\n<parameter=city>\nx\n</parameter>\n</tool_call>", "", [("weather", {"city": "x"})]),
        (QWEN, f"<tool_call>\n{CALL}}}\n</tool_call>", "", [CLOCK]),
        (QWEN, "<think><think></think>Yes.", "Yes.", []),
        ("Kimi-K2-Instruct", "<|tool_call_begin|>functions.clock:0<|tool_call_argument_begin|>{}", "", [CLOCK]),
        (M3, "</mm:think>Yes.", "Yes.", []),
        ("ibm-granite-granite-3.3-2B-Instruct", "<think></think><response>Yes.</response>", "Yes.", []),
    ],
)  # fmt: skip
def test_what_models_are_known_to_do(name, text, content, calls):
    assert parsed(format_of(name), text) == ("", content, calls)


def test_a_later_thought_is_still_a_thought():
    said = "Wait.<|channel>thought\nHm.<channel|>Done."
    assert read(format_of(GEMMA), said) == ("Hm.", "Wait.Done.", [])
    said = "<tool_call>clock</tool_call><think>Hm.</think><tool_call>clock</tool_call>"
    assert parsed(format_of("GLM-4.7-Flash"), said) == ("Hm.", "", [CLOCK] * 2)
    for tool, offered in (("functions.clock", {}), ("python", SCHEMAS)):
        said = f"<|channel|>commentary to={tool}<|message|>1"
        assert read(format_of(OSS), said, tools=offered) == ("1", "", [])


def test_a_thought_goes_on_streaming_after_it_drafts_a_call():
    chat = format_of(QWEN)
    said = f"Say <tool_call>{CALL}</tool_call> or not"
    assert (
        summed(
            chat.output_parser(SCHEMAS, AnswerStage.IN_REASONING).feed(
                chat.special_tokens.to_placeholders(said)
            )
        )[0]
        == said
    )


def test_text_that_only_spells_a_token_is_text():
    said = f"Write <tool_call>{CALL}</tool_call>"
    assert read(format_of(QWEN), said, marked=True) == ("", said, [])


def test_broken_arguments_reach_the_client_as_they_were_written():
    said = '<tool_call>{"name": "weather", "arguments": {"city" "Oslo"}}</tool_call>Then.'
    assert read(format_of(QWEN), said) == ("", "Then.", [("weather", '{city "Oslo"}}')])
    deep = '<tool_call>{"name": "weather", "arguments": {"a": ' + "[" * 2000
    assert read(format_of(QWEN), deep)[2][0][1].count("[") == 2000
