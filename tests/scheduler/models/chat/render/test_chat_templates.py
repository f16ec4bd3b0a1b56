"""Conversations through each of llama.cpp's chat templates."""

import json
import re
from functools import cache

import pytest
from family_samples import SAMPLES, TOOLS, WEATHER, format_of
from helpers import user
from llama_cpp_files import template, template_names

from scheduler.errors import InferQueueError, RequestError
from scheduler.models.chat.chat_format import ChatFormat, PromptEnding, SpecialVocabulary
from scheduler.models.chat.parse.output_parser import AnswerStage
from scheduler.models.chat.render.jinja_template import read_template_file

format_of = cache(format_of)
# They are for speech, take no text as a message, or read tools from a variable of their own.
NOT_FOR_CHAT = re.compile("tts|translategemma|firefunction")


def said(role, text, **fields):
    return {"role": role, "content": text, **fields}


def calling(text, *cities, **fields):
    functions = [{"name": "weather", "arguments": json.dumps({"city": city})} for city in cities]
    calls = [{"id": f"call_{c}_0123456789", "function": f} for c, f in zip(cities, functions, strict=True)]  # fmt: skip
    return said("assistant", text, tool_calls=calls, **fields)


def result(city, text):
    return said("tool", text, tool_call_id=f"call_{city}_0123456789")


def prompt(chat, messages, tools=(), **options):
    chat = format_of(chat) if isinstance(chat, str) else chat
    return "".join(chat.render(messages, tools, **options).spans)


# Each word that starts with W must reach the model.
CHATS = {
    "a tool loop": [said("system", "Wsystem"), *user("Wask"), calling(None, "Wa"), result("Wa", "Wsun")],
    "parallel calls beside text, and then more": [
        *user("Wask"),
        calling("Waside", "Wa", "Wb", reasoning_content="Hm."),
        *(result("Wb", "Wrain"), result("Wa", "Wsun")),
        said("assistant", "Wanswer", reasoning_content="Hm."),
        *user("Wthanks"),
    ],
    "two system messages": [said("system", "Wone"), said("developer", "Wtwo"), *user("Wask")],
    "a late system message": [said("system", "Wone"), *user("Wask"), said("assistant", "Wanswer"), said("system", "Wtwo"), *user("Wmore")],
    "two users in a row": [*user("Wone"), *user("Wtwo")],
    "a greeting first": [said("assistant", "Whello"), *user("Wask")],
    "only a system message": [said("system", "Wsystem")],
    "a user after a result": [*user("Wask"), calling("", "Wa"), result("Wa", "Wsun"), *user("Wmore")],
    "a call never answered": [*user("Wask"), calling("", "Wa"), *user("Wmore")],
    "a result whose call is gone": [said("system", "Wsystem"), result("Wgone", "Wsun"), *user("Wask")],
    "an empty answer": [*user("Wask"), said("assistant", "", reasoning_content="Cut"), *user("Wmore")],
}  # fmt: skip


def test_all_82_are_there():
    assert len(template_names()) == 82


@pytest.mark.slow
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
            text = prompt(chat, messages, tools)
            assert [word for word in words if word not in text] == [], title
            assert not tools or "The forecast" in text, title


def test_a_part_that_no_remedy_saves_is_named():
    chat = ChatFormat("{{ messages[-1].content }}", SpecialVocabulary())
    with pytest.raises(RequestError, match="leave out the text of a message from the user"):
        chat.render([*user("a"), said("assistant", "b"), *user("c")])


@pytest.mark.parametrize("name", SAMPLES)
def test_any_arguments_and_any_schema_can_be_sent(name):
    odd = {"a": {"enum": [1, 2], "default": 1}, "b": {"type": ["string", "null"]}, "c": True}
    odd |= {"description": {"type": "string", "description": "Wnamed"}}
    tool = WEATHER | {"parameters": {"type": "object", "properties": odd}}
    for arguments, shown in (
        ("", ""),
        (None, ""),
        ('{"city": "Wcut', "Wcut"),
        ("[7]", "7"),
        ('{"a":' * 500 + "7" + "}" * 500, "7"),
    ):
        call = {"id": "", "function": {"name": "weather", "arguments": arguments}}
        messages = [*user("Hi"), said("assistant", None, tool_calls=[call]), said("tool", "Wsun")]
        text = prompt(name, messages, [tool])
        assert shown in text and "Wsun" in text and "Wnamed" in text


@pytest.mark.parametrize("name", SAMPLES)
def test_the_model_is_shown_all_of_a_nested_schema(name):
    item = {"type": "object", "properties": {"Wsku": {"type": "string", "description": "Wcode"}}}
    item["properties"]["part"] = {"$ref": "#/$defs/Item"}
    named = {
        "items": {"type": "array", "items": {"$ref": "#/$defs/Item"}},
        "mode": {"anyOf": [{"type": "string", "enum": ["Wair"]}, {"type": "null"}]},
        "size": {"anyOf": [{"const": "Wbig"}, {"type": "integer", "maximum": 4711}]},
    }
    tool = WEATHER | {
        "parameters": {"type": "object", "properties": named, "$defs": {"Item": item}}
    }
    text = prompt(name, user("Hi"), [tool])
    assert [word for word in ("Wsku", "Wcode", "Wair", "Wbig", "4711") if word not in text] == []


def test_only_a_format_that_is_not_known_is_said_to_be():
    names = ("unsloth-Apriel-1.5", "llama-cpp-rwkv-world", "google-gemma-2-2b-it", "Qwen3-Coder")
    notices = [bool(ChatFormat(template(name), SpecialVocabulary()).warning) for name in names]
    assert notices == [True, True, False, False]


def test_each_family_gets_its_own_ids_and_its_results_in_order():
    messages = CHATS["parallel calls beside text, and then more"]
    text = prompt("Mistral-Small-3.2-24B-Instruct-2506", messages, TOOLS)
    ids = re.findall(r"\[CALL_ID\](\w{9})\[", text)
    assert re.findall(r"\[TOOL_RESULTS\](\w+)\[TOOL_CONTENT\](\w+)", text) == [
        (ids[0], "Wsun"),
        (ids[1], "Wrain"),
    ]
    assert "Waside[TOOL_CALLS]weather[" in text
    for name in ("moonshotai-Kimi-K2", "Kimi-K2-Instruct"):
        chat = ChatFormat(template(name), SpecialVocabulary())
        text = prompt(chat, [*messages, calling("", "Wc"), result("Wc", "")], TOOLS)
        assert re.findall(r"functions\.weather:(\d)", text) == list("010122")


def test_gpt_oss_keeps_its_thought_and_its_words_apart():
    messages = [*user("Hi"), calling("Waside", "Wa", reasoning_content="Hm."), result("Wa", "Sun")]
    assert (
        "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>commentary<|message|>"
        "Waside<|end|><|start|>assistant to=functions.weather<|channel|>"
    ) in prompt("openai-gpt-oss-120b", messages, TOOLS)


def test_past_calls_are_written_where_a_template_has_no_place_for_them():
    messages = CHATS["a tool loop"]
    assert '<|tool_call_start|>[weather(city="Wa")]' in prompt("LFM2-8B-A1B", messages, TOOLS)
    text = prompt("ibm-granite-granite-3.3-2B-Instruct", messages, TOOLS)
    assert '<|tool_call|>[{"name": "weather", "arguments": {"city": "Wa"}}]' in text
    gemma = ChatFormat(template("google-gemma-2-2b-it"), SpecialVocabulary())
    assert prompt(gemma, messages, TOOLS).startswith("<start_of_turn>user\nWsystem\n\nYou have")


@pytest.mark.parametrize("name", ["Qwen3.5-4B", "mistralai-Ministral-3-14B-Reasoning-2512", "LFM2.5-8B-A1B"])  # fmt: skip
def test_the_thought_before_a_call_goes_back_in_either_form(name):
    texts = {
        prompt(name, [*user("Hi"), turn, result("Wa", "Sun")], TOOLS)
        for turn in (
            calling("Wait.", "Wa", reasoning_content="Wthought"),
            calling("<think>Wthought</think>\nWait.", "Wa"),
        )
    }
    assert len(texts) == 1 and "Wthought" in texts.pop()


@pytest.mark.parametrize(
    ("name", "effort", "sign"),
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
def test_effort_is_passed_on_in_each_familys_way(name, effort, sign):
    assert sign in prompt(name, user("Hi"), effort=effort)
    assert sign not in prompt(name, user("Hi"))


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
    prompt(ChatFormat(source, SpecialVocabulary()), user("Hi"), [tool])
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
        writer = ChatFormat(template(name), SpecialVocabulary())
        before = prompt(writer, chat[:2])
        after = prompt(writer, chat)
        assert after.startswith(before[: before.index("Wask")]) and "Wtwo" in after


@pytest.mark.parametrize("name", SAMPLES)
def test_a_begun_answer_is_taken_up_where_it_breaks_off(name):
    chat = format_of(name)
    sample = SAMPLES[name]

    def going_on(last, text):
        written = chat.render([*user("Wask"), last], ending=PromptEnding.CONTINUE_FINAL_MESSAGE)
        parts = chat.output_parser({}, written.stage).feed(
            chat.special_tokens.to_placeholders(text), last=True
        )
        return "".join(written.spans), [(part.kind, part.text) for part in parts]

    written, parts = going_on(said("assistant", "Wso far "), " and on")
    assert written.endswith("Wso far ") and "Wask" in written
    assert parts == [("content", " and on")]
    if sample.thought:
        rest = "on" + sample.thought.partition("{}")[2] + sample.text.format("Warm.")
        written, parts = going_on(said("assistant", "", reasoning_content="Wthinking "), rest)
        assert written.endswith("Wthinking ")
        assert parts == [("reasoning", "on"), ("content", "Warm.")]
