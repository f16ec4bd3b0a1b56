"""What each family writes. The samples are model-written, in the formats of the real templates."""

from dataclasses import dataclass, replace

from llama_cpp_files import template

from scheduler.models.chat.chat_format import ChatFormat, SpecialVocabulary

THOUGHT = "They want the weather."
TEXT = "One moment."
WEATHER = {
    "name": "weather",
    "description": "The forecast",
    "parameters": {
        "type": "object",
        "properties": {
            "city": {"type": "string"},
            "days": {"type": "integer"},
            "hourly": {"type": "boolean"},
            "zip": {"anyOf": [{"type": "string"}, {"type": "null"}]},
        },
        "required": ["city"],
    },
}
CLOCK = {
    "name": "clock",
    "description": "The time",
    "parameters": {"type": "object", "properties": {}},
}
TOOLS = [WEATHER, CLOCK]
ARGUMENTS = {"city": "Zürich", "days": 3, "hourly": False, "zip": "90210"}
_JSON = '{"city": "Zürich", "days": 3, "hourly": false, "zip": "90210"}'
_OBJECT = f'{{"name": "weather", "arguments": {_JSON}}}'
_EMPTY = '{"name": "clock", "arguments": {}}'


@dataclass(frozen=True)
class Sample:
    family: str  # part of its name
    end: str  # the token that ends a turn
    controls: str
    one: str  # a call of `weather` with `ARGUMENTS`
    two: str | None  # and then one of `clock`
    defined: str = ""  # user-defined tokens
    thought: str | None = None  # what follows the prompt, up to the text
    text: str = "{}"
    beside: str = "{}\n"  # text before calls

    def vocabulary(self):
        spellings = [self.end, "<s>", *self.controls.split(), *self.defined.split()]
        ids = {spelling: id for id, spelling in enumerate(dict.fromkeys(spellings))}
        defined = {spelling: ids.pop(spelling) for spelling in self.defined.split()}
        return SpecialVocabulary(ids, defined, "<s>", self.end, [0])

    def thinking(self):
        return self.thought.format(THOUGHT) if self.thought else ""


def _each(form, words=("false", "string", "number", "boolean", "string")):
    no, *kinds = words
    values = ("Zürich", "3", no, "90210")
    rows = zip(ARGUMENTS, values, kinds, strict=True)
    return "".join(form.format(key=key, value=value, kind=kind) for key, value, kind in rows)


def _wrapped(opener, first, between, second, closer):
    return {"one": opener + first + closer, "two": opener + first + between + second + closer}


_THINK_TAGS = "<think> </think>"
_WHOLE_THOUGHT = "<think>\n{}\n</think>\n\n"
_OPENED_THOUGHT = "{}\n</think>\n\n"
_HERMES = Sample(
    "Hermes", "<|im_end|>", "<|im_start|>", defined="<tool_call> </tool_call>",
    **_wrapped("<tool_call>\n", _OBJECT, "\n</tool_call>\n<tool_call>\n", _EMPTY, "\n</tool_call>"),
)  # fmt: skip
_XML = replace(
    _HERMES,
    family="Qwen Coder",
    **_wrapped(
        "<tool_call>\n<function=",
        "weather>\n" + _each("<parameter={key}>\n{value}\n</parameter>\n"),
        "</function>\n</tool_call>\n<tool_call>\n<function=",
        "clock>\n",
        "</function>\n</tool_call>",
    ),
)
_XML_THINKING = replace(_XML, defined=f"{_XML.defined} {_THINK_TAGS}", thought=_OPENED_THOUGHT)
_LLAMA = Sample(
    "Llama 3", "<|eot_id|>", "<|start_header_id|> <|end_header_id|> <|python_tag|>",
    _OBJECT.replace("arguments", "parameters"), None, beside="",
)  # fmt: skip
_MISTRAL = Sample(
    "Mistral", "</s>", "[INST] [/INST] [TOOL_CALLS] [ARGS] [CALL_ID] [TOOL_RESULTS] [/TOOL_RESULTS]",
    beside="{}",
    **_wrapped("[TOOL_CALLS]", f"weather[ARGS]{_JSON}", "[TOOL_CALLS]", "clock[ARGS]{}", ""),
)  # fmt: skip
_GLM_TAGS = f"{_THINK_TAGS} <tool_call> </tool_call> <arg_key> </arg_key> <arg_value> </arg_value>"
_DEEPSEEK_CALL = "<｜tool▁call▁begin｜>{}<｜tool▁call▁end｜>".format
_DEEPSEEK = Sample(
    "DeepSeek V3.1", "<｜end▁of▁sentence｜>", "<｜User｜> <｜Assistant｜>", thought="{}</think>",
    defined=f"{_THINK_TAGS} <｜tool▁calls▁begin｜> <｜tool▁calls▁end｜> <｜tool▁call▁begin｜> <｜tool▁call▁end｜> <｜tool▁sep｜> ｜DSML｜",
    **_wrapped("<｜tool▁calls▁begin｜>", _DEEPSEEK_CALL(f"weather<｜tool▁sep｜>{_JSON}"), "", _DEEPSEEK_CALL("clock<｜tool▁sep｜>{}"), "<｜tool▁calls▁end｜>"),
)  # fmt: skip
_KIMI = Sample(
    "Kimi K2", "<|im_end|>", "<|im_system|> <|im_user|> <|im_assistant|> <|im_middle|> <|tool_calls_section_begin|> <|tool_calls_section_end|> <|tool_call_begin|> <|tool_call_argument_begin|> <|tool_call_end|>",
    **_wrapped("<|tool_calls_section_begin|><|tool_call_begin|>functions.", f"weather:0<|tool_call_argument_begin|>{_JSON}", "<|tool_call_end|><|tool_call_begin|>functions.", "clock:1<|tool_call_argument_begin|>{}", "<|tool_call_end|><|tool_calls_section_end|>"),
)  # fmt: skip
_LFM = Sample(
    "LFM 2", "<|im_end|>", "<|im_start|> <|tool_call_start|> <|tool_call_end|>",
    **_wrapped("<|tool_call_start|>[", 'weather(city="Zürich", days=3, hourly=False, zip="90210")', ", ", "clock()", "]<|tool_call_end|>"),
)  # fmt: skip
_M3 = "]<]minimax[>["


def _dsml(name, block):
    parameters = _each(
        '<｜DSML｜parameter name="{key}" string="{kind}">{value}</｜DSML｜parameter>\n',
        ("false", "true", "false", "false", "true"),
    )
    return replace(
        _DEEPSEEK, family=name,
        **_wrapped(f'<｜DSML｜{block}>\n<｜DSML｜invoke name="', f'weather">\n{parameters}', '</｜DSML｜invoke>\n<｜DSML｜invoke name="', 'clock">\n', f"</｜DSML｜invoke>\n</｜DSML｜{block}>"),
    )  # fmt: skip


def _glm(name, gap, thought):
    pairs = _each(f"<arg_key>{{key}}</arg_key>{gap}<arg_value>{{value}}</arg_value>{gap}")
    calls = _wrapped("<tool_call>", f"weather{gap}{pairs}", f"</tool_call>{gap}<tool_call>", f"clock{gap}", "</tool_call>")  # fmt: skip
    roles = "<|system|> <|user|> <|assistant|>"
    return Sample(name, "<|observation|>", roles, defined=_GLM_TAGS, thought=thought, **calls)


# By the name of the template.
# fmt: off
SAMPLES = {
    "meta-llama-Llama-3.1-8B-Instruct": _LLAMA,
    "Qwen-Qwen2.5-7B-Instruct": _HERMES,
    "Qwen-Qwen3-0.6B": replace(_HERMES, defined=_XML_THINKING.defined, thought=_WHOLE_THOUGHT),
    "Qwen3-Coder": _XML,
    "Qwen3.5-4B": _XML_THINKING,
    "NousResearch-Hermes-3-Llama-3.1-8B-tool_use": replace(_HERMES, defined=""),
    "openai-gpt-oss-120b": Sample(
        "gpt-oss", "<|call|>", "<|return|>", f"<|channel|>commentary to=functions.weather <|constrain|>json<|message|>{_JSON}", None,
        defined="<|start|> <|channel|> <|message|> <|constrain|> <|end|>",
        thought="<|channel|>analysis<|message|>{}<|end|><|start|>assistant",
        text="<|channel|>final<|message|>{}", beside="<|channel|>commentary<|message|>{}<|end|><|start|>assistant",
    ),
    "google-gemma-4-31B-it": Sample(
        "Gemma 4", "<|tool_response>", "<|turn> <turn|>", thought="<|channel>thought\n{}<channel|>",
        defined='<|tool_call> <tool_call|> <|channel> <channel|> <|"|>',
        **_wrapped("<|tool_call>call:", 'weather{city:<|"|>Zürich<|"|>,days:3,hourly:false,zip:<|"|>90210<|"|>}', "<tool_call|><|tool_call>call:", "clock{}", "<tool_call|>"),
    ),
    "mistralai-Mistral-Nemo-Instruct-2407": replace(_MISTRAL, family="Mistral Nemo", **_wrapped("[TOOL_CALLS][", _OBJECT, ", ", _EMPTY, "]")),
    "Mistral-Small-3.2-24B-Instruct-2506": replace(
        _MISTRAL, family="Mistral Small 3.2",
        **_wrapped("[TOOL_CALLS]", f"weather[CALL_ID]a1B2c3D4e[ARGS]{_JSON}", "[TOOL_CALLS]", "clock[CALL_ID]123456789[ARGS]{}", ""),
    ),
    "unsloth-mistral-Devstral-Small-2507": _MISTRAL,
    "mistralai-Ministral-3-14B-Reasoning-2512": replace(_MISTRAL, controls=f"{_MISTRAL.controls} [THINK] [/THINK]", thought="[THINK]{}[/THINK]"),
    "GLM-4.6": _glm("GLM 4.5 and 4.6", "\n", "\n<think>{}</think>\n"),
    "GLM-4.7-Flash": _glm("GLM 4.7", "", "{}</think>"),
    "deepseek-ai-DeepSeek-R1-Distill-Qwen-32B": replace(
        _DEEPSEEK, family="DeepSeek R1", thought=_OPENED_THOUGHT, defined=_THINK_TAGS,
        **_wrapped("<｜tool▁calls▁begin｜>", _DEEPSEEK_CALL(f"function<｜tool▁sep｜>weather\n```json\n{_JSON}\n```"), "\n", _DEEPSEEK_CALL("function<｜tool▁sep｜>clock\n```json\n{}\n```"), "<｜tool▁calls▁end｜>"),
    ),
    "deepseek-ai-DeepSeek-V3.1": _DEEPSEEK,
    "deepseek-ai-DeepSeek-V3.2": _dsml("DeepSeek V3.2", "function_calls"),
    "deepseek-ai-DeepSeek-V4": _dsml("DeepSeek V4", "tool_calls"),
    "Kimi-K2-Instruct": _KIMI,
    "Kimi-K2-Thinking": replace(_KIMI, defined=_THINK_TAGS, thought="<think>{}</think>"),
    "Kimi-K3": Sample(
        "Kimi K3", "<|end_of_msg|>", "<|open|> <|close|> <|sep|>",
        thought="{}<|close|>think<|sep|><|open|>response<|sep|>", beside="{}",
        **_wrapped(
            '<|close|>response<|sep|><|open|>tools<|sep|><|open|>call tool="',
            'weather" index="1"<|sep|>' + _each('<|open|>argument key="{key}" type="{kind}"<|sep|>{value}<|close|>argument<|sep|>'),
            '<|close|>call<|sep|><|open|>call tool="', 'clock" index="2"<|sep|>',
            "<|close|>call<|sep|><|close|>tools<|sep|><|close|>message<|sep|>",
        ),
    ),
    "MiniMax-M1": Sample("MiniMax M1", "<end_of_sentence>", "<beginning_of_sentence>", thought=_WHOLE_THOUGHT, **_wrapped("<tool_calls>\n", _OBJECT, "\n", _EMPTY, "\n</tool_calls>")),
    "MiniMax-M2": Sample(
        "MiniMax M2", "[e~[", "]~!b[ ]~b]", defined=f"{_THINK_TAGS} <minimax:tool_call> </minimax:tool_call>", thought=_OPENED_THOUGHT,
        **_wrapped('<minimax:tool_call>\n<invoke name="', 'weather">\n' + _each('<parameter name="{key}">{value}</parameter>\n'), '</invoke>\n<invoke name="', 'clock">\n', "</invoke>\n</minimax:tool_call>"),
    ),
    "MiniMax-M3": Sample(
        "MiniMax M3", "[e~[", f"]~!b[ ]~b] {_M3}", defined="<mm:think> </mm:think> <tool_call> </tool_call>", thought="<mm:think>{}</mm:think>",
        **_wrapped(f'{_M3}<tool_call>\n{_M3}<invoke name="', 'weather">' + _each(f"{_M3}<{{key}}>{{value}}{_M3}</{{key}}>"), f'{_M3}</invoke>\n{_M3}<invoke name="', 'clock">', f"{_M3}</invoke>\n{_M3}</tool_call>"),
    ),
    "ibm-granite-granite-3.3-2B-Instruct": Sample("Granite 3", "<|end_of_text|>", "<|start_of_role|> <|end_of_role|> <|tool_call|>", thought="<think>{}</think>", **_wrapped("<|tool_call|>[", _OBJECT, ", ", _EMPTY, "]")),
    "ibm-granite-granite-4.0": replace(_HERMES, end="<|end_of_text|>", controls="<|start_of_role|> <|end_of_role|>"),
    "NVIDIA-Nemotron-Nano-v2": Sample("Nemotron Nano 2", "<SPECIAL_12>", "<SPECIAL_10> <SPECIAL_11>", thought=_OPENED_THOUGHT, **_wrapped("<TOOLCALL>[", _OBJECT, ", ", _EMPTY, "]</TOOLCALL>")),
    "NVIDIA-Nemotron-3-Nano-30B-A3B-BF16": _XML_THINKING,
    "LFM2-8B-A1B": _LFM,
    "LFM2.5-8B-A1B": replace(_LFM, defined=_THINK_TAGS, thought="<think>{}</think>"),
    "LFM3": _XML_THINKING,
}
# fmt: on


def format_of(name):
    return ChatFormat(template(name), SAMPLES[name].vocabulary())
