"""A sample of each model family's output: its reasoning, its text and its tool calls.

The samples are model-written, in the formats of the real chat templates.
"""
# ruff: noqa: E501  (A model's output is clearer on one line.)

from dataclasses import dataclass, replace
from functools import cache

from llama_cpp_files import template

from scheduler.models.chat.render_and_parse import ChatFormat, SpecialVocabulary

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
TOOL_SCHEMAS = {tool["name"]: tool["parameters"] for tool in TOOLS}
ARGUMENTS = {"city": "Zürich", "days": 3, "hourly": False, "zip": "90210"}
_ARGUMENTS_JSON = '{"city": "Zürich", "days": 3, "hourly": false, "zip": "90210"}'
_WEATHER_CALL = f'{{"name": "weather", "arguments": {_ARGUMENTS_JSON}}}'
_CLOCK_CALL = '{"name": "clock", "arguments": {}}'


@dataclass(frozen=True)
class Sample:
    """The special tokens of one model, and the output that the tests expect it to write."""

    family: str  # A part of the name of its model family.
    end: str  # The token that ends a turn.
    controls: str  # Its control tokens, separated by spaces.
    one: str  # A call of `weather` with `ARGUMENTS`.
    two: str | None  # That call and then one of `clock`, if the model makes parallel calls.
    defined: str = ""  # Its user-defined tokens, separated by spaces.
    # These three are format strings, in which {} stands for the reasoning or the text.
    thought: str | None = None  # All that the model writes before its text, if it reasons.
    text: str = "{}"  # An answer without tool calls.
    beside: str = "{}\n"  # The text that precedes tool calls.

    def vocabulary(self):
        spellings = [self.end, "<s>", *self.controls.split(), *self.defined.split()]
        ids = {spelling: id for id, spelling in enumerate(dict.fromkeys(spellings))}
        defined = {spelling: ids.pop(spelling) for spelling in self.defined.split()}
        return SpecialVocabulary(ids, defined, "<s>", self.end, [0])

    def thinking(self):
        """Returns the model's reasoning with its markup, or "" if the model does not reason."""
        return self.thought.format(THOUGHT) if self.thought else ""


def _tagged_arguments(markup, kinds=("string", "number", "boolean", "string")):
    """Writes each of `ARGUMENTS` in a format string that has {key}, {value} and perhaps {kind}."""
    values = ("Zürich", "3", "false", "90210")
    rows = zip(ARGUMENTS, values, kinds, strict=True)
    return "".join(markup.format(key=key, value=value, kind=kind) for key, value, kind in rows)


def _call_blocks(opener, first, between, second, closer):
    """Returns a sample's `one` and `two`: a block of the first tool call, and a block of both."""
    return {"one": opener + first + closer, "two": opener + first + between + second + closer}


_THINK_TAGS = "<think> </think>"
_REASONING_WITH_BOTH_TAGS = "<think>\n{}\n</think>\n\n"
_REASONING_OPENED_BY_PROMPT = "{}\n</think>\n\n"
_HERMES = Sample(
    "Hermes",
    "<|im_end|>",
    "<|im_start|>",
    defined="<tool_call> </tool_call>",
    **_call_blocks(
        "<tool_call>\n",
        _WEATHER_CALL,
        "\n</tool_call>\n<tool_call>\n",
        _CLOCK_CALL,
        "\n</tool_call>",
    ),
)
_XML = replace(
    _HERMES,
    family="Qwen Coder",
    **_call_blocks(
        "<tool_call>\n<function=",
        "weather>\n" + _tagged_arguments("<parameter={key}>\n{value}\n</parameter>\n"),
        "</function>\n</tool_call>\n<tool_call>\n<function=",
        "clock>\n",
        "</function>\n</tool_call>",
    ),
)
_XML_THINKING = replace(
    _XML, defined=f"{_XML.defined} {_THINK_TAGS}", thought=_REASONING_OPENED_BY_PROMPT
)
_LLAMA = Sample(
    "Llama 3",
    "<|eot_id|>",
    "<|start_header_id|> <|end_header_id|> <|python_tag|>",
    _WEATHER_CALL.replace("arguments", "parameters"),
    None,
    beside="",
)
_MISTRAL = Sample(
    "Mistral",
    "</s>",
    "[INST] [/INST] [TOOL_CALLS] [ARGS] [CALL_ID] [TOOL_RESULTS] [/TOOL_RESULTS]",
    beside="{}",
    **_call_blocks(
        "[TOOL_CALLS]", f"weather[ARGS]{_ARGUMENTS_JSON}", "[TOOL_CALLS]", "clock[ARGS]{}", ""
    ),
)
_GLM_TAGS = f"{_THINK_TAGS} <tool_call> </tool_call> <arg_key> </arg_key> <arg_value> </arg_value>"
_DEEPSEEK_CALL = "<｜tool▁call▁begin｜>{}<｜tool▁call▁end｜>".format
_DEEPSEEK = Sample(
    "DeepSeek V3.1",
    "<｜end▁of▁sentence｜>",
    "<｜User｜> <｜Assistant｜>",
    thought="{}</think>",
    defined=f"{_THINK_TAGS} <｜tool▁calls▁begin｜> <｜tool▁calls▁end｜> <｜tool▁call▁begin｜> <｜tool▁call▁end｜> <｜tool▁sep｜> ｜DSML｜",
    **_call_blocks(
        "<｜tool▁calls▁begin｜>",
        _DEEPSEEK_CALL(f"weather<｜tool▁sep｜>{_ARGUMENTS_JSON}"),
        "",
        _DEEPSEEK_CALL("clock<｜tool▁sep｜>{}"),
        "<｜tool▁calls▁end｜>",
    ),
)
_KIMI = Sample(
    "Kimi K2",
    "<|im_end|>",
    "<|im_system|> <|im_user|> <|im_assistant|> <|im_middle|> <|tool_calls_section_begin|> <|tool_calls_section_end|> <|tool_call_begin|> <|tool_call_argument_begin|> <|tool_call_end|>",
    **_call_blocks(
        "<|tool_calls_section_begin|><|tool_call_begin|>functions.",
        f"weather:0<|tool_call_argument_begin|>{_ARGUMENTS_JSON}",
        "<|tool_call_end|><|tool_call_begin|>functions.",
        "clock:1<|tool_call_argument_begin|>{}",
        "<|tool_call_end|><|tool_calls_section_end|>",
    ),
)
_LFM = Sample(
    "LFM 2",
    "<|im_end|>",
    "<|im_start|> <|tool_call_start|> <|tool_call_end|>",
    **_call_blocks(
        "<|tool_call_start|>[",
        'weather(city="Zürich", days=3, hourly=False, zip="90210")',
        ", ",
        "clock()",
        "]<|tool_call_end|>",
    ),
)
_M3 = "]<]minimax[>["


def _dsml(name, block):
    parameters = _tagged_arguments(
        '<｜DSML｜parameter name="{key}" string="{kind}">{value}</｜DSML｜parameter>\n',
        ("true", "false", "false", "true"),
    )
    return replace(
        _DEEPSEEK,
        family=name,
        **_call_blocks(
            f'<｜DSML｜{block}>\n<｜DSML｜invoke name="',
            f'weather">\n{parameters}',
            '</｜DSML｜invoke>\n<｜DSML｜invoke name="',
            'clock">\n',
            f"</｜DSML｜invoke>\n</｜DSML｜{block}>",
        ),
    )


def _glm(name, gap, thought):
    pairs = _tagged_arguments(
        f"<arg_key>{{key}}</arg_key>{gap}<arg_value>{{value}}</arg_value>{gap}"
    )
    calls = _call_blocks(
        "<tool_call>",
        f"weather{gap}{pairs}",
        f"</tool_call>{gap}<tool_call>",
        f"clock{gap}",
        "</tool_call>",
    )
    roles = "<|system|> <|user|> <|assistant|>"
    return Sample(name, "<|observation|>", roles, defined=_GLM_TAGS, thought=thought, **calls)


# Each key is the name of a chat template in llama.cpp's source.
SAMPLES = {
    "meta-llama-Llama-3.1-8B-Instruct": _LLAMA,
    "Qwen-Qwen2.5-7B-Instruct": _HERMES,
    "Qwen-Qwen3-0.6B": replace(
        _HERMES, defined=_XML_THINKING.defined, thought=_REASONING_WITH_BOTH_TAGS
    ),
    "Qwen3-Coder": _XML,
    "Qwen3.5-4B": _XML_THINKING,
    "NousResearch-Hermes-3-Llama-3.1-8B-tool_use": replace(_HERMES, defined=""),
    "openai-gpt-oss-120b": Sample(
        "gpt-oss",
        "<|call|>",
        "<|return|>",
        f"<|channel|>commentary to=functions.weather <|constrain|>json<|message|>{_ARGUMENTS_JSON}",
        None,
        defined="<|start|> <|channel|> <|message|> <|constrain|> <|end|>",
        thought="<|channel|>analysis<|message|>{}<|end|><|start|>assistant",
        text="<|channel|>final<|message|>{}",
        beside="<|channel|>commentary<|message|>{}<|end|><|start|>assistant",
    ),
    "google-gemma-4-31B-it": Sample(
        "Gemma 4",
        "<|tool_response>",
        "<|turn> <turn|>",
        thought="<|channel>thought\n{}<channel|>",
        defined='<|tool_call> <tool_call|> <|channel> <channel|> <|"|>',
        **_call_blocks(
            "<|tool_call>call:",
            'weather{city:<|"|>Zürich<|"|>,days:3,hourly:false,zip:<|"|>90210<|"|>}',
            "<tool_call|><|tool_call>call:",
            "clock{}",
            "<tool_call|>",
        ),
    ),
    "mistralai-Mistral-Nemo-Instruct-2407": replace(
        _MISTRAL,
        family="Mistral Nemo",
        **_call_blocks("[TOOL_CALLS][", _WEATHER_CALL, ", ", _CLOCK_CALL, "]"),
    ),
    "Mistral-Small-3.2-24B-Instruct-2506": replace(
        _MISTRAL,
        family="Mistral Small 3.2",
        **_call_blocks(
            "[TOOL_CALLS]",
            f"weather[CALL_ID]a1B2c3D4e[ARGS]{_ARGUMENTS_JSON}",
            "[TOOL_CALLS]",
            "clock[CALL_ID]123456789[ARGS]{}",
            "",
        ),
    ),
    "unsloth-mistral-Devstral-Small-2507": _MISTRAL,
    "mistralai-Ministral-3-14B-Reasoning-2512": replace(
        _MISTRAL, controls=f"{_MISTRAL.controls} [THINK] [/THINK]", thought="[THINK]{}[/THINK]"
    ),
    "GLM-4.6": _glm("GLM 4.5 and 4.6", "\n", "\n<think>{}</think>\n"),
    "GLM-4.7-Flash": _glm("GLM 4.7", "", "{}</think>"),
    "deepseek-ai-DeepSeek-R1-Distill-Qwen-32B": replace(
        _DEEPSEEK,
        family="DeepSeek R1",
        thought=_REASONING_OPENED_BY_PROMPT,
        defined=_THINK_TAGS,
        **_call_blocks(
            "<｜tool▁calls▁begin｜>",
            _DEEPSEEK_CALL(f"function<｜tool▁sep｜>weather\n```json\n{_ARGUMENTS_JSON}\n```"),
            "\n",
            _DEEPSEEK_CALL("function<｜tool▁sep｜>clock\n```json\n{}\n```"),
            "<｜tool▁calls▁end｜>",
        ),
    ),
    "deepseek-ai-DeepSeek-V3.1": _DEEPSEEK,
    "deepseek-ai-DeepSeek-V3.2": _dsml("DeepSeek V3.2", "function_calls"),
    "deepseek-ai-DeepSeek-V4": _dsml("DeepSeek V4", "tool_calls"),
    "Kimi-K2-Instruct": _KIMI,
    "Kimi-K2-Thinking": replace(_KIMI, defined=_THINK_TAGS, thought="<think>{}</think>"),
    "Kimi-K3": Sample(
        "Kimi K3",
        "<|end_of_msg|>",
        "<|open|> <|close|> <|sep|>",
        thought="{}<|close|>think<|sep|><|open|>response<|sep|>",
        beside="{}",
        **_call_blocks(
            '<|close|>response<|sep|><|open|>tools<|sep|><|open|>call tool="',
            'weather" index="1"<|sep|>'
            + _tagged_arguments(
                '<|open|>argument key="{key}" type="{kind}"<|sep|>{value}<|close|>argument<|sep|>'
            ),
            '<|close|>call<|sep|><|open|>call tool="',
            'clock" index="2"<|sep|>',
            "<|close|>call<|sep|><|close|>tools<|sep|><|close|>message<|sep|>",
        ),
    ),
    "MiniMax-M1": Sample(
        "MiniMax M1",
        "<end_of_sentence>",
        "<beginning_of_sentence>",
        thought=_REASONING_WITH_BOTH_TAGS,
        **_call_blocks("<tool_calls>\n", _WEATHER_CALL, "\n", _CLOCK_CALL, "\n</tool_calls>"),
    ),
    "MiniMax-M2": Sample(
        "MiniMax M2",
        "[e~[",
        "]~!b[ ]~b]",
        defined=f"{_THINK_TAGS} <minimax:tool_call> </minimax:tool_call>",
        thought=_REASONING_OPENED_BY_PROMPT,
        **_call_blocks(
            '<minimax:tool_call>\n<invoke name="',
            'weather">\n' + _tagged_arguments('<parameter name="{key}">{value}</parameter>\n'),
            '</invoke>\n<invoke name="',
            'clock">\n',
            "</invoke>\n</minimax:tool_call>",
        ),
    ),
    "MiniMax-M3": Sample(
        "MiniMax M3",
        "[e~[",
        f"]~!b[ ]~b] {_M3}",
        defined="<mm:think> </mm:think> <tool_call> </tool_call>",
        thought="<mm:think>{}</mm:think>",
        **_call_blocks(
            f'{_M3}<tool_call>\n{_M3}<invoke name="',
            'weather">' + _tagged_arguments(f"{_M3}<{{key}}>{{value}}{_M3}</{{key}}>"),
            f'{_M3}</invoke>\n{_M3}<invoke name="',
            'clock">',
            f"{_M3}</invoke>\n{_M3}</tool_call>",
        ),
    ),
    "ibm-granite-granite-3.3-2B-Instruct": Sample(
        "Granite 3",
        "<|end_of_text|>",
        "<|start_of_role|> <|end_of_role|> <|tool_call|>",
        thought="<think>{}</think>",
        **_call_blocks("<|tool_call|>[", _WEATHER_CALL, ", ", _CLOCK_CALL, "]"),
    ),
    "ibm-granite-granite-4.0": replace(
        _HERMES, end="<|end_of_text|>", controls="<|start_of_role|> <|end_of_role|>"
    ),
    "NVIDIA-Nemotron-Nano-v2": Sample(
        "Nemotron Nano 2",
        "<SPECIAL_12>",
        "<SPECIAL_10> <SPECIAL_11>",
        thought=_REASONING_OPENED_BY_PROMPT,
        **_call_blocks("<TOOLCALL>[", _WEATHER_CALL, ", ", _CLOCK_CALL, "]</TOOLCALL>"),
    ),
    "NVIDIA-Nemotron-3-Nano-30B-A3B-BF16": _XML_THINKING,
    "LFM2-8B-A1B": _LFM,
    "LFM2.5-8B-A1B": replace(_LFM, defined=_THINK_TAGS, thought="<think>{}</think>"),
    "LFM3": _XML_THINKING,
}


@cache
def format_of(name):
    """Returns the chat format of a sample. Tests share the object, so they must not change it."""
    return ChatFormat(template(name), SAMPLES[name].vocabulary())
