"""Conversations are rendered whole by each of the chat templates that come with llama.cpp."""
# ruff: noqa: E501  (The table of chats is clearer with one chat a line.)

import json
import re

import pytest
from helpers import user
from llama_cpp_files import template, template_names
from samples.family_samples import SAMPLES, TOOLS, WEATHER, format_of

from scheduler.errors import InferQueueError, RequestError
from scheduler.models.chat.parse.output_parser import AnswerStage
from scheduler.models.chat.render.jinja_template import read_template_file
from scheduler.models.chat.render_and_parse import ChatFormat, PromptEnding, SpecialVocabulary

# These templates are for speech, take no text as a message, or read tools from a variable of their own.
NOT_FOR_CHAT = re.compile("tts|translategemma|firefunction")


def message(role, text, **fields):
    return {"role": role, "content": text, **fields}


def tool_calls_message(text, *cities, **fields):
    """Returns an assistant message that calls `weather` once for each city."""
    calls = []
    for city in cities:
        function = {"name": "weather", "arguments": json.dumps({"city": city})}
        calls.append({"id": f"call_{city}_0123456789", "function": function})
    return message("assistant", text, tool_calls=calls, **fields)


def tool_result(city, text):
    return message("tool", text, tool_call_id=f"call_{city}_0123456789")


def render(chat, messages, tools=(), **options):
    """Renders a prompt with a `ChatFormat`, or with the format of the sample of that name."""
    if isinstance(chat, str):
        chat = format_of(chat)
    return "".join(chat.render(messages, tools, **options).spans)


# Each word that starts with W must reach the model.
CHATS = {
    "a tool loop": [message("system", "Wsystem"), *user("Wask"), tool_calls_message(None, "Wa"), tool_result("Wa", "Wsun")],
    "parallel calls beside text, and then more": [
        *user("Wask"),
        tool_calls_message("Waside", "Wa", "Wb", reasoning_content="Hm."),
        tool_result("Wb", "Wrain"),
        tool_result("Wa", "Wsun"),
        message("assistant", "Wanswer", reasoning_content="Hm."),
        *user("Wthanks"),
    ],
    "two system messages": [message("system", "Wone"), message("developer", "Wtwo"), *user("Wask")],
    "a late system message": [message("system", "Wone"), *user("Wask"), message("assistant", "Wanswer"), message("system", "Wtwo"), *user("Wmore")],
    "two users in a row": [*user("Wone"), *user("Wtwo")],
    "a greeting first": [message("assistant", "Whello"), *user("Wask")],
    "only a system message": [message("system", "Wsystem")],
    "a user after a result": [*user("Wask"), tool_calls_message("", "Wa"), tool_result("Wa", "Wsun"), *user("Wmore")],
    "a call never answered": [*user("Wask"), tool_calls_message("", "Wa"), *user("Wmore")],
    "a result whose call is gone": [message("system", "Wsystem"), tool_result("Wgone", "Wsun"), *user("Wask")],
    "an empty answer": [*user("Wask"), message("assistant", "", reasoning_content="Cut"), *user("Wmore")],
}  # fmt: skip


def test_all_82_templates_are_tested():
    assert len(template_names()) == 82


@pytest.mark.parametrize("name", template_names())
def test_a_template_drops_nothing_or_says_why(name):
    chat = ChatFormat(template(name), SpecialVocabulary(bos_token="<s>", eos_token="</s>"))
    if NOT_FOR_CHAT.search(name):
        assert "--chat-template" in chat.template_error
        with pytest.raises(RequestError, match=r"refused these messages: \S+.* \w+"):
            chat.render(CHATS["a tool loop"], TOOLS)
        return
    for title, messages in CHATS.items():
        words = {word for m in messages for word in re.findall(r"\bW[a-z]+", json.dumps(m))}
        for tools in (TOOLS, []):
            text = render(chat, messages, tools)
            assert [word for word in words if word not in text] == [], title
            assert not tools or "The forecast" in text, title


def test_a_message_that_no_workaround_saves_is_named():
    chat = ChatFormat("{{ messages[-1].content }}", SpecialVocabulary())
    with pytest.raises(RequestError, match="leave out the text of a message from the user"):
        chat.render([*user("a"), message("assistant", "b"), *user("c")])


@pytest.mark.parametrize("name", SAMPLES)
def test_any_arguments_and_any_schema_can_be_sent(name):
    unusual_properties = {
        "a": {"enum": [1, 2], "default": 1},
        "b": {"type": ["string", "null"]},
        "c": True,
    }
    unusual_properties |= {"description": {"type": "string", "description": "Wnamed"}}
    tool = WEATHER | {"parameters": {"type": "object", "properties": unusual_properties}}
    for arguments, shown in (
        ("", ""),
        (None, ""),
        ('{"city": "Wcut', "Wcut"),
        ("[7]", "7"),
        ('{"a":' * 500 + "7" + "}" * 500, "7"),
    ):
        call = {"id": "", "function": {"name": "weather", "arguments": arguments}}
        messages = [
            *user("Hi"),
            message("assistant", None, tool_calls=[call]),
            message("tool", "Wsun"),
        ]
        text = render(name, messages, [tool])
        assert shown in text and "Wsun" in text and "Wnamed" in text


@pytest.mark.parametrize("name", SAMPLES)
def test_the_model_is_shown_all_of_a_nested_schema(name):
    item = {"type": "object", "properties": {"Wsku": {"type": "string", "description": "Wcode"}}}
    item["properties"]["part"] = {"$ref": "#/$defs/Item"}
    properties = {
        "items": {"type": "array", "items": {"$ref": "#/$defs/Item"}},
        "mode": {"anyOf": [{"type": "string", "enum": ["Wair"]}, {"type": "null"}]},
        "size": {"anyOf": [{"const": "Wbig"}, {"type": "integer", "maximum": 4711}]},
    }
    tool = WEATHER | {
        "parameters": {"type": "object", "properties": properties, "$defs": {"Item": item}}
    }
    text = render(name, user("Hi"), [tool])
    assert [word for word in ("Wsku", "Wcode", "Wair", "Wbig", "4711") if word not in text] == []


def test_only_an_unknown_format_gets_a_warning():
    names = ("unsloth-Apriel-1.5", "llama-cpp-rwkv-world", "google-gemma-2-2b-it", "Qwen3-Coder")
    warns = [bool(ChatFormat(template(name), SpecialVocabulary()).warning) for name in names]
    assert warns == [True, True, False, False]


def test_each_family_gets_its_own_call_ids_and_its_results_in_order():
    messages = CHATS["parallel calls beside text, and then more"]
    text = render("Mistral-Small-3.2-24B-Instruct-2506", messages, TOOLS)
    ids = re.findall(r"\[CALL_ID\](\w{9})\[", text)
    assert re.findall(r"\[TOOL_RESULTS\](\w+)\[TOOL_CONTENT\](\w+)", text) == [
        (ids[0], "Wsun"),
        (ids[1], "Wrain"),
    ]
    assert "Waside[TOOL_CALLS]weather[" in text
    for name in ("moonshotai-Kimi-K2", "Kimi-K2-Instruct"):
        chat = ChatFormat(template(name), SpecialVocabulary())
        text = render(chat, [*messages, tool_calls_message("", "Wc"), tool_result("Wc", "")], TOOLS)
        assert re.findall(r"functions\.weather:(\d)", text) == list("010122")


def test_gpt_oss_keeps_reasoning_and_text_in_separate_channels():
    messages = [
        *user("Hi"),
        tool_calls_message("Waside", "Wa", reasoning_content="Hm."),
        tool_result("Wa", "Sun"),
    ]
    assert (
        "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>commentary<|message|>"
        "Waside<|end|><|start|>assistant to=functions.weather<|channel|>"
    ) in render("openai-gpt-oss-120b", messages, TOOLS)


def test_past_calls_are_written_where_a_template_has_no_place_for_them():
    messages = CHATS["a tool loop"]
    assert '<|tool_call_start|>[weather(city="Wa")]' in render("LFM2-8B-A1B", messages, TOOLS)
    text = render("ibm-granite-granite-3.3-2B-Instruct", messages, TOOLS)
    assert '<|tool_call|>[{"name": "weather", "arguments": {"city": "Wa"}}]' in text
    gemma = ChatFormat(template("google-gemma-2-2b-it"), SpecialVocabulary())
    assert render(gemma, messages, TOOLS).startswith("<start_of_turn>user\nWsystem\n\nYou have")


@pytest.mark.parametrize("name", ["Qwen3.5-4B", "mistralai-Ministral-3-14B-Reasoning-2512", "LFM2.5-8B-A1B"])  # fmt: skip
def test_past_reasoning_renders_the_same_from_a_field_or_from_think_tags(name):
    texts = {
        render(name, [*user("Hi"), turn, tool_result("Wa", "Sun")], TOOLS)
        for turn in (
            tool_calls_message("Wait.", "Wa", reasoning_content="Wthought"),
            tool_calls_message("<think>Wthought</think>\nWait.", "Wa"),
        )
    }
    assert len(texts) == 1 and "Wthought" in texts.pop()


@pytest.mark.parametrize(
    ("name", "effort", "marker"),
    [
        ("openai-gpt-oss-120b", "high", "Reasoning: high"),
        ("openai-gpt-oss-120b", "xhigh", "Reasoning: high"),
        ("openai-gpt-oss-120b", "none", "Reasoning: low"),
        ("Kimi-K3", "minimal", "thinking_effort=low"),
        ("Kimi-K3", "medium", "thinking_effort=high"),
        ("MiniMax-M3", "low", "mode: enabled"),
        ("MiniMax-M3", "none", "mode: disabled"),
        ("deepseek-ai-DeepSeek-V4", "max", "Absolute maximum"),
        ("ibm-granite-granite-3.3-2B-Instruct", "medium", "Write your thoughts"),
        ("GLM-4.6", "none", "/nothink"),
    ],
)
def test_reasoning_effort_is_passed_in_each_familys_way(name, effort, marker):
    assert marker in render(name, user("Hi"), effort=effort)
    assert marker not in render(name, user("Hi"))


def test_the_prompt_says_where_the_answer_begins():
    stages = {
        name: [format_of(name).render(user("Hi"), effort=effort).stage for effort in (None, "none")]
        for name in ("Qwen3.5-4B", "google-gemma-4-31B-it", "Kimi-K3")
    }
    assert list(stages.values()) == [
        [AnswerStage.IN_REASONING, AnswerStage.AFTER_REASONING],
        [AnswerStage.START, AnswerStage.AFTER_REASONING],
        [AnswerStage.IN_REASONING, AnswerStage.IN_ANSWER_TAGS],
    ]


@pytest.mark.parametrize(
    "source",
    ["messages.__class__.__mro__[1].__subclasses__()", "raise_exception.__globals__['json'].x"],
)
def test_a_template_cannot_leave_its_sandbox(source):
    with pytest.raises(RequestError, match="unsafe"):
        ChatFormat(f"{{{{ {source} }}}}", SpecialVocabulary()).render(user("hi"))


def test_a_template_that_changes_its_lists_changes_only_its_own():
    source = "{% set _ = tools[0].function.parameters.clear() if tools %}{{ tools }}{{ messages }}"
    tool = WEATHER | {"parameters": {"type": "object"}}
    render(ChatFormat(source, SpecialVocabulary()), user("Hi"), [tool])
    assert tool["parameters"] == {"type": "object"}


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("{% for m in messages %}\n{{ m", "line 2"),
        ('{"chat_template": "{{ messages }}"}', "is JSON"),
        ("chatml", "never reads"),
        ("{{ messages }}" * 80_000, "over 1,048,576"),
        ("{{ " + "(" * 5000 + "messages }}", "nests|line 1"),
    ],
    ids=lambda text: text[:12],
)
def test_a_bad_template_file_is_explained(tmp_path, text, cause):
    (tmp_path / "t.jinja").write_text(text)
    with pytest.raises(InferQueueError, match=cause):
        read_template_file(tmp_path / "t.jinja")


def test_a_late_system_message_leaves_the_earlier_turns_as_they_were():
    chat = CHATS["a late system message"]
    for name in ("Qwen3.5-4B", "google-gemma-2-2b-it"):
        chat_format = ChatFormat(template(name), SpecialVocabulary())
        before = render(chat_format, chat[:2])
        after = render(chat_format, chat)
        assert after.startswith(before[: before.index("Wask")]) and "Wtwo" in after


@pytest.mark.parametrize("name", SAMPLES)
def test_a_partial_answer_is_continued_where_it_stops(name):
    chat = format_of(name)
    sample = SAMPLES[name]

    def continue_answer(last, text):
        rendered = chat.render([*user("Wask"), last], ending=PromptEnding.CONTINUE_FINAL_MESSAGE)
        deltas = chat.output_parser({}, rendered.stage).feed(
            chat.special_tokens.to_placeholders(text), last=True
        )
        return "".join(rendered.spans), [(delta.kind, delta.text) for delta in deltas]

    rendered, deltas = continue_answer(message("assistant", "Wso far "), " and on")
    assert rendered.endswith("Wso far ") and "Wask" in rendered
    assert deltas == [("content", " and on")]
    if sample.thought:
        rest = "on" + sample.thought.partition("{}")[2] + sample.text.format("Warm.")
        rendered, deltas = continue_answer(
            message("assistant", "", reasoning_content="Wthinking "), rest
        )
        assert rendered.endswith("Wthinking ")
        assert deltas == [("reasoning", "on"), ("content", "Warm.")]
