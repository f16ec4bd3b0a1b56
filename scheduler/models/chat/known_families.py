"""The table of known model families, with each one's syntax for tool calls and reasoning.

To add a family, declare it in `FAMILIES`, and add a sample of its output to
tests/support/samples/family_samples.py. Its parser and its grammars follow from the declaration.
"""

from __future__ import annotations

import hashlib
from dataclasses import replace

from scheduler.models.chat.family_spec import (
    PYTHON_ARGUMENTS,
    Delimiters,
    LiteralArguments,
    ModelFamily,
    TaggedArguments,
    ToolCallSyntax,
    Workaround,
)
from scheduler.models.chat.json_schema.resolver import JSON_TYPE_NAMES


def _json_calls(
    opener: str, separator: str, closer: str = "", arguments_key: str = "arguments"
) -> ToolCallSyntax:
    """Returns a syntax in which each tool call is a JSON object with a name and arguments."""
    head = f'{{"name": "$name", "{arguments_key}": '
    return ToolCallSyntax(opener, head, tail="}", separator=separator, closer=closer)


def _mistral_call_id(name: str, index: int) -> str:
    """Returns a tool call id of exactly nine characters, which Mistral's templates insist on."""
    return hashlib.sha256(f"{name}{index}".encode()).hexdigest()[:9]


def _deepseek_dsml_calls(block_tag: str) -> ToolCallSyntax:
    return ToolCallSyntax(
        opener=f"<｜DSML｜{block_tag}>\n",
        head='<｜DSML｜invoke name="$name">\n',
        arguments=TaggedArguments(
            head='<｜DSML｜parameter name="$key" string="$type">',
            tail="</｜DSML｜parameter>\n",
            types=dict.fromkeys(JSON_TYPE_NAMES.values(), "false") | {"string": "true"},
        ),
        tail="</｜DSML｜invoke>\n",
        closer=f"</｜DSML｜{block_tag}>",
    )


def _glm_calls(gap: str) -> ToolCallSyntax:
    """Returns GLM's tool call syntax, with `gap` as the whitespace between tags.

    That whitespace differs between versions of GLM.
    """
    return ToolCallSyntax(
        opener="<tool_call>",
        head=f"$name{gap}",
        arguments=TaggedArguments(f"<arg_key>$key</arg_key>{gap}<arg_value>", f"</arg_value>{gap}"),
        separator=f"</tool_call>{gap}<tool_call>",
        closer="</tool_call>",
    )


_BARE_JSON = _json_calls("", "\n")
_HERMES = _json_calls("<tool_call>\n", "\n</tool_call>\n<tool_call>\n", "\n</tool_call>")
_JSON_LIST = _json_calls("<tool_call>[", ", ", "]</tool_call>")
_QWEN_XML = ToolCallSyntax(
    opener="<tool_call>\n",
    head="<function=$name>\n",
    arguments=TaggedArguments("<parameter=$key>\n", "\n</parameter>\n"),
    tail="</function>\n",
    separator="</tool_call>\n<tool_call>\n",
    closer="</tool_call>",
)
# Qwen Coder is known to leave out "<tool_call>".
_QWEN_XML_WITHOUT_OPENER = replace(
    _QWEN_XML, opener="<function=", head="$name>\n", tail="</function>", separator=""
)
_COMMON_SYNTAXES = (_HERMES, _JSON_LIST, _QWEN_XML, _BARE_JSON)

_MISTRAL_LIST = _json_calls("[TOOL_CALLS][", ", ", "]")
_MISTRAL_ARGS = ToolCallSyntax("[TOOL_CALLS]", "$name[ARGS]", separator="[TOOL_CALLS]")
_MISTRAL_WITH_ID = replace(_MISTRAL_ARGS, head="$name[CALL_ID]$id[ARGS]")
_MISTRAL_FAMILY = ModelFamily(
    "Mistral",
    ("[TOOL_CALLS]", "[ARGS]"),
    (_MISTRAL_ARGS, _MISTRAL_WITH_ID, _MISTRAL_LIST),
    reasoning_tags=Delimiters("[THINK]", "[/THINK]"),
    make_call_id=_mistral_call_id,
    preamble=("$text", "[TOOL_CALLS]"),
    inline_reasoning=True,
)

_DEEPSEEK = ToolCallSyntax(
    opener="<｜tool▁calls▁begin｜>",
    head="<｜tool▁call▁begin｜>$name<｜tool▁sep｜>",
    tail="<｜tool▁call▁end｜>",
    closer="<｜tool▁calls▁end｜>",
)
_DEEPSEEK_FENCED = replace(
    _DEEPSEEK,
    head="<｜tool▁call▁begin｜>function<｜tool▁sep｜>$name\n```json\n",
    tail="\n```<｜tool▁call▁end｜>",
    separator="\n",
)

# MiniMax M3 writes this token before each tag of a tool call.
_M3 = "]<]minimax[>["

# The order matters: a chat template belongs to the first family whose markers it contains.
# Each family begins with its name, its template markers, and its tool call syntaxes.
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
        preamble=(
            "<|start|>assistant<|channel|>commentary<|message|>$text<|end|>",
            "<|start|>assistant",
        ),
        schema_depth=0,
        # The template would render any text beside a tool call as reasoning.
        workarounds=Workaround.MOVE_PREAMBLE,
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
        preamble=("$text", "<|tool_call>"),
        schema_depth=8,
        # The template would hide from the model any parameter named "description" or "type".
        template_patches={r"if key not in standard_keys": r"\g<0> or value is mapping"},
    ),
    replace(
        _MISTRAL_FAMILY,
        name="Mistral Small 3.2",
        template_markers=("[TOOL_CALLS]", "[CALL_ID]"),
        call_syntaxes=(_MISTRAL_WITH_ID, _MISTRAL_ARGS),
    ),
    _MISTRAL_FAMILY,
    replace(
        _MISTRAL_FAMILY,
        name="Mistral Nemo",
        template_markers=("[TOOL_CALLS]",),
        call_syntaxes=(_MISTRAL_LIST,),
    ),
    ModelFamily(
        "DeepSeek V3.2", ("｜DSML｜", "function_calls>"), (_deepseek_dsml_calls("function_calls"),)
    ),
    ModelFamily("DeepSeek V4", ("｜DSML｜", "tool_calls>"), (_deepseek_dsml_calls("tool_calls"),)),
    ModelFamily(
        "DeepSeek R1",
        ("<｜tool▁sep｜>", "```json"),
        (_DEEPSEEK_FENCED, _DEEPSEEK),
        # The templates write the opener only for the first block of tool calls in a chat.
        workarounds=Workaround.CALLS_AS_TEXT,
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
            # Kimi K2 is known to leave out the start of the section.
            ToolCallSyntax(
                "<|tool_call_begin|>",
                "functions.$name:$id<|tool_call_argument_begin|>",
                tail="<|tool_call_end|>",
                closer="<|tool_calls_section_end|>",
            ),
        ),
        make_call_id=lambda name, index: f"functions.{name}:{index}",
        # One of Kimi's templates numbers calls within a turn, but their results within the chat.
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
                    {kind: kind for kind in JSON_TYPE_NAMES.values()} | {"integer": "number"},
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
    ModelFamily("GLM 4.5 and 4.6", ("<tool_call>", "</arg_key>\n<arg_value>"), (_glm_calls("\n"),)),
    ModelFamily("GLM 4.7", ("<tool_call>", "<arg_key>", "<arg_value>"), (_glm_calls(""),)),
    ModelFamily(
        "Qwen Coder and 3.5, Nemotron 3, LFM 3",
        ("<tool_call>", "<function=", "<parameter="),
        (_QWEN_XML, _QWEN_XML_WITHOUT_OPENER, _HERMES, _BARE_JSON),
    ),
    ModelFamily(
        "Hermes, Qwen 2.5 and 3, Granite 4",
        ("<tool_call>", "arguments"),
        _COMMON_SYNTAXES,
        excluded_marker="<tool_calls>",
    ),
    ModelFamily(
        "Granite 3",
        ("<|start_of_role|>", "<|tool_call|>"),
        (
            _json_calls("<|tool_call|>[", ", ", "]"),
            _json_calls("<tool_call>[", ", ", "]"),
            _BARE_JSON,
        ),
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
        (
            _json_calls("", "; ", arguments_key="parameters"),
            _json_calls("<|python_tag|>", "; "),
            _HERMES,
        ),
        parallel_calls=False,
    ),
)

# The family of a chat template that has no support for tools. The system message then describes
# the tools, and asks for calls in the syntax that most models know.
PLAIN = ModelFamily(
    "plain chat", (), (_JSON_LIST, _HERMES, _QWEN_XML, _BARE_JSON), parallel_calls=False
)
_PLAIN_MARKERS = ("<|im_start|>", "<start_of_turn>", "<|start_header_id|>", "<|end|>", "[INST]")
# The family of every other chat template.
UNKNOWN = ModelFamily("unknown", (), _COMMON_SYNTAXES, parallel_calls=False)


def detect_family(template_source: str) -> ModelFamily:
    """Returns the model family that a chat template belongs to, by the strings in its source."""
    for family in FAMILIES:
        if family.excluded_marker is not None and family.excluded_marker in template_source:
            continue
        if all(marker in template_source for marker in family.template_markers):
            return family
    mentions_tools = "tool" in template_source or "function" in template_source
    if not mentions_tools and any(marker in template_source for marker in _PLAIN_MARKERS):
        return PLAIN
    return UNKNOWN
