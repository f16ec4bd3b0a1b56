"""Every family of models that is known: what its template needs, and how its output is read.

To add one, declare it in `FAMILIES`, and give it a line in tests/support/family_samples.py.
"""

from __future__ import annotations

import hashlib
from dataclasses import replace

from scheduler.models.chat.family_spec import (
    JSON_ARGUMENTS,
    PYTHON_ARGUMENTS,
    Delimiters,
    LiteralArguments,
    ModelFamily,
    TaggedArguments,
    ToolCallSyntax,
    Workaround,
)

_TYPES = ("string", "integer", "number", "boolean", "null", "array", "object")


def _json_calls(
    opener: str, between: str, closer: str = "", key: str = "arguments"
) -> ToolCallSyntax:
    return ToolCallSyntax(
        opener, f'{{"name": "$name", "{key}": ', JSON_ARGUMENTS, "}", between, closer
    )


def _each(
    opener: str, head: str, arguments: LiteralArguments | TaggedArguments, tail: str, closer: str
) -> ToolCallSyntax:
    """Every call has the opener and the closer to itself."""
    return ToolCallSyntax(opener, head, arguments, tail, f"{closer}\n{opener}", closer)


def _nine_characters(name: str, number: int) -> str:
    return hashlib.sha256(f"{name}{number}".encode()).hexdigest()[:9]


_BARE = _json_calls("", "\n")
_HERMES = _json_calls("<tool_call>\n", "\n</tool_call>\n<tool_call>\n", "\n</tool_call>")
_LISTED = _json_calls("<tool_call>[", ", ", "]</tool_call>")
_PARAMETERS = TaggedArguments("<parameter=$key>\n", "\n</parameter>\n")
_XML = _each("<tool_call>\n", "<function=$name>\n", _PARAMETERS, "</function>\n", "</tool_call>")
# Qwen Coder is known to leave out the opener.
_LOOSE_XML = ToolCallSyntax(
    "<function=", "$name>\n", _PARAMETERS, "</function>", closer="</tool_call>"
)
_COMMON = (_HERMES, _LISTED, _XML, _BARE)

_MISTRAL_LIST = _json_calls("[TOOL_CALLS][", ", ", "]")
_MISTRAL_ARGS = ToolCallSyntax("[TOOL_CALLS]", "$name[ARGS]", separator="[TOOL_CALLS]")
_MISTRAL_ID = replace(_MISTRAL_ARGS, head="$name[CALL_ID]$id[ARGS]")
_MISTRAL = ModelFamily(
    "Mistral",
    ("[TOOL_CALLS]", "[ARGS]"),
    (_MISTRAL_ARGS, _MISTRAL_ID, _MISTRAL_LIST),
    reasoning_tags=Delimiters("[THINK]", "[/THINK]"),
    make_call_id=_nine_characters,
    preamble=Delimiters("$text", "[TOOL_CALLS]"),
    inline_reasoning=True,
)

_DEEPSEEK = ToolCallSyntax(
    "<｜tool▁calls▁begin｜>",
    "<｜tool▁call▁begin｜>$name<｜tool▁sep｜>",
    tail="<｜tool▁call▁end｜>",
    closer="<｜tool▁calls▁end｜>",
)
_DEEPSEEK_FENCED = replace(
    _DEEPSEEK,
    head="<｜tool▁call▁begin｜>function<｜tool▁sep｜>$name\n```json\n",
    tail="\n```<｜tool▁call▁end｜>",
    separator="\n",
)


def _dsml(block: str) -> ToolCallSyntax:
    parameters = TaggedArguments(
        '<｜DSML｜parameter name="$key" string="$type">',
        "</｜DSML｜parameter>\n",
        dict.fromkeys(_TYPES, "false") | {"string": "true"},
    )
    head = '<｜DSML｜invoke name="$name">\n'
    tail = "</｜DSML｜invoke>\n"
    return ToolCallSyntax(
        f"<｜DSML｜{block}>\n", head, parameters, tail, closer=f"</｜DSML｜{block}>"
    )


def _glm(gap: str) -> ToolCallSyntax:
    pairs = TaggedArguments(f"<arg_key>$key</arg_key>{gap}<arg_value>", f"</arg_value>{gap}")
    return ToolCallSyntax(
        "<tool_call>", f"$name{gap}", pairs, "", f"</tool_call>{gap}<tool_call>", "</tool_call>"
    )


_M3 = "]<]minimax[>["

# The first whose signs are all in a template is its family.
FAMILIES = (
    ModelFamily(
        "gpt-oss",
        ("<|channel|>", "<|message|>", "<|start|>assistant"),
        (
            ToolCallSyntax("", " to=functions.$name<|channel|>commentary json<|message|>"),
            ToolCallSyntax(
                "", "<|channel|>commentary to=functions.$name <|constrain|>json<|message|>"
            ),
        ),
        parallel_calls=False,
        reasoning_tags=Delimiters("<|channel|>analysis<|message|>", "<|end|><|start|>assistant"),
        answer_tags=Delimiters("<|channel|>final<|message|>", "<|end|>"),
        has_channels=True,
        always_reasons=True,
        efforts=("low", "medium", "high"),
        preamble=Delimiters(
            "<|start|>assistant<|channel|>commentary<|message|>$text<|end|>", "<|start|>assistant"
        ),
        schema_depth=0,
        workarounds=Workaround.MOVE_PREAMBLE,  # the template would take the text for a thought
    ),
    ModelFamily(
        "Gemma 4",
        ("<|tool_call>", '<|"|>'),
        (
            ToolCallSyntax(
                "<|tool_call>",
                "call:$name",
                LiteralArguments(assign=":", comma=",", quote='<|"|>'),
                separator="<tool_call|><|tool_call>",
                closer="<tool_call|>",
            ),
        ),
        reasoning_tags=Delimiters("<|channel>thought\n", "<channel|>"),
        reasons_anywhere=True,
        preamble=Delimiters("$text", "<|tool_call>"),
        schema_depth=8,
        # It would hide from the model any parameter named "description" or "type".
        template_patches={r"if key not in standard_keys": r"\g<0> or value is mapping"},
    ),
    replace(
        _MISTRAL,
        name="Mistral Small 3.2",
        template_markers=("[TOOL_CALLS]", "[CALL_ID]"),
        call_syntaxes=(_MISTRAL_ID, _MISTRAL_ARGS),
    ),
    _MISTRAL,
    replace(
        _MISTRAL,
        name="Mistral Nemo",
        template_markers=("[TOOL_CALLS]",),
        call_syntaxes=(_MISTRAL_LIST,),
    ),
    ModelFamily("DeepSeek V3.2", ("｜DSML｜", "function_calls>"), (_dsml("function_calls"),)),
    ModelFamily("DeepSeek V4", ("｜DSML｜", "tool_calls>"), (_dsml("tool_calls"),)),
    ModelFamily(
        "DeepSeek R1",
        ("<｜tool▁sep｜>", "```json"),
        (_DEEPSEEK_FENCED, _DEEPSEEK),
        workarounds=Workaround.CALLS_AS_TEXT,  # its templates open only a chat's first run of calls
    ),
    ModelFamily("DeepSeek V3.1", ("<｜tool▁sep｜>",), (_DEEPSEEK, _DEEPSEEK_FENCED)),
    ModelFamily(
        "Kimi K2",
        ("<|tool_calls_section_begin|>",),
        (
            ToolCallSyntax(
                "<|tool_calls_section_begin|>",
                "<|tool_call_begin|>functions.$name:$id<|tool_call_argument_begin|>",
                tail="<|tool_call_end|>",
                closer="<|tool_calls_section_end|>",
            ),
            ToolCallSyntax(  # it is known to leave out the section
                "<|tool_call_begin|>",
                "functions.$name:$id<|tool_call_argument_begin|>",
                tail="<|tool_call_end|>",
                closer="<|tool_calls_section_end|>",
            ),
        ),
        make_call_id=lambda name, number: f"functions.{name}:{number}",
        # One template numbers calls within a turn, and their results within the chat.
        template_patches={r"(set formatted_id = )[^%]*loop\.index0\|string": r"\1tool_call.id"},
    ),
    ModelFamily(
        "Kimi K3",
        ("<|open|>", "<|close|>", "<|end_of_msg|>"),
        (
            ToolCallSyntax(
                "<|open|>tools<|sep|>",
                '<|open|>call tool="$name" index="$id"<|sep|>',
                TaggedArguments(
                    '<|open|>argument key="$key" type="$type"<|sep|>',
                    "<|close|>argument<|sep|>",
                    {kind: kind for kind in _TYPES} | {"integer": "number"},
                ),
                "<|close|>call<|sep|>",
                closer="<|close|>tools<|sep|>",
            ),
        ),
        reasoning_tags=Delimiters("<|open|>think<|sep|>", "<|close|>think<|sep|>"),
        answer_tags=Delimiters("<|open|>response<|sep|>", "<|close|>response<|sep|>"),
        turn_suffix="<|close|>message<|sep|>",
        reasoning_switch=("thinking", False, True),
        effort_variable="thinking_effort",
        efforts=("low", "high", "max"),
    ),
    ModelFamily(
        "MiniMax M3",
        (_M3,),
        (
            ToolCallSyntax(
                f"{_M3}<tool_call>\n",
                f'{_M3}<invoke name="$name">',
                TaggedArguments(f"{_M3}<$key>", f"{_M3}</$key>", nested=True),
                f"{_M3}</invoke>\n",
                closer=f"{_M3}</tool_call>",
            ),
        ),
        reasoning_tags=Delimiters("<mm:think>", "</mm:think>"),
        reasoning_switch=("thinking_mode", "disabled", "enabled"),
    ),
    ModelFamily(
        "MiniMax M2",
        ("<minimax:tool_call>",),
        (
            ToolCallSyntax(
                "<minimax:tool_call>\n",
                '<invoke name="$name">\n',
                TaggedArguments('<parameter name="$key">', "</parameter>\n"),
                "</invoke>\n",
                closer="</minimax:tool_call>",
            ),
        ),
    ),
    ModelFamily(
        "MiniMax M1",
        ("<beginning_of_sentence>", "<tool_calls>"),
        (_json_calls("<tool_calls>\n", "\n", "\n</tool_calls>"),),
        always_reasons=True,
    ),
    ModelFamily("GLM 4.5 and 4.6", ("<tool_call>", "</arg_key>\n<arg_value>"), (_glm("\n"),)),
    ModelFamily("GLM 4.7", ("<tool_call>", "<arg_key>", "<arg_value>"), (_glm(""),)),
    ModelFamily(
        "Qwen Coder and 3.5, Nemotron 3, LFM 3",
        ("<tool_call>", "<function=", "<parameter="),
        (_XML, _LOOSE_XML, _HERMES, _BARE),
    ),
    ModelFamily(
        "Hermes, Qwen 2.5 and 3, Granite 4",
        ("<tool_call>", "arguments"),
        _COMMON,
        excluded_marker="<tool_calls>",
    ),
    ModelFamily(
        "Granite 3",
        ("<|start_of_role|>", "<|tool_call|>"),
        (_json_calls("<|tool_call|>[", ", ", "]"), _json_calls("<tool_call>[", ", ", "]"), _BARE),
        answer_tags=Delimiters("<response>", "</response>"),
        reasoning_switch=("thinking", False, True),
    ),
    ModelFamily(
        "Nemotron Nano 2", ("<TOOLCALL>",), (_json_calls("<TOOLCALL>[", ", ", "]</TOOLCALL>"),)
    ),
    ModelFamily(
        "LFM 2",
        ("<|im_start|>", "List of tools: "),
        (
            ToolCallSyntax(
                "<|tool_call_start|>[", "$name", PYTHON_ARGUMENTS, "", ", ", "]<|tool_call_end|>"
            ),
            _json_calls("<|tool_call_start|>[", ", ", "]<|tool_call_end|>"),
        ),
    ),
    ModelFamily(
        "Llama 3",
        ("<|start_header_id|>", '"parameters": '),
        (_json_calls("", "; ", key="parameters"), _json_calls("<|python_tag|>", "; "), _HERMES),
        parallel_calls=False,
    ),
)

# A template that knows nothing of tools has them described, in the form that most models know.
PLAIN = ModelFamily("plain chat", (), (_LISTED, _HERMES, _XML, _BARE), parallel_calls=False)
_PLAIN_SIGNS = ("<|im_start|>", "<start_of_turn>", "<|start_header_id|>", "<|end|>", "[INST]")
UNKNOWN = ModelFamily("unknown", (), _COMMON, parallel_calls=False)


def detect_family(source: str) -> ModelFamily:
    for family in FAMILIES:
        foreign = family.excluded_marker is not None and family.excluded_marker in source
        if not foreign and all(sign in source for sign in family.template_markers):
            return family
    plain = any(sign in source for sign in _PLAIN_SIGNS)
    return PLAIN if plain and "tool" not in source and "function" not in source else UNKNOWN
