"""Every family of models that is known: what its template needs, and how its output is read.

To add one, declare it in `FAMILIES`, and give it a line in tests/support/families.py.
"""

from __future__ import annotations

import hashlib
from dataclasses import replace

from scheduler.models.chat.family import JSON, PYTHON, Calls, Family, Literal, Pair, Remedy, Tagged

_TYPES = ("string", "integer", "number", "boolean", "null", "array", "object")


def _objects(opener: str, between: str, closer: str = "", key: str = "arguments") -> Calls:
    return Calls(opener, f'{{"name": "$name", "{key}": ', JSON, "}", between, closer)


def _each(opener: str, head: str, arguments: Literal | Tagged, tail: str, closer: str) -> Calls:
    """Every call has the opener and the closer to itself."""
    return Calls(opener, head, arguments, tail, f"{closer}\n{opener}", closer)


def _nine_characters(name: str, number: int) -> str:
    return hashlib.sha256(f"{name}{number}".encode()).hexdigest()[:9]


_BARE = _objects("", "\n")
_HERMES = _objects("<tool_call>\n", "\n</tool_call>\n<tool_call>\n", "\n</tool_call>")
_LISTED = _objects("<tool_call>[", ", ", "]</tool_call>")
_PARAMETERS = Tagged("<parameter=$key>\n", "\n</parameter>\n")
_XML = _each("<tool_call>\n", "<function=$name>\n", _PARAMETERS, "</function>\n", "</tool_call>")
# Qwen Coder is known to leave out the opener.
_LOOSE_XML = Calls("<function=", "$name>\n", _PARAMETERS, "</function>", closer="</tool_call>")
_COMMON = (_HERMES, _LISTED, _XML, _BARE)

_MISTRAL_LIST = _objects("[TOOL_CALLS][", ", ", "]")
_MISTRAL_ARGS = Calls("[TOOL_CALLS]", "$name[ARGS]", between="[TOOL_CALLS]")
_MISTRAL_ID = replace(_MISTRAL_ARGS, head="$name[CALL_ID]$id[ARGS]")
_MISTRAL = Family(
    "Mistral",
    ("[TOOL_CALLS]", "[ARGS]"),
    (_MISTRAL_ARGS, _MISTRAL_ID, _MISTRAL_LIST),
    thought=Pair("[THINK]", "[/THINK]"),
    call_id=_nine_characters,
    aside=Pair("$text", "[TOOL_CALLS]"),
    inline_thoughts=True,
)

_DEEPSEEK = Calls(
    "<｜tool▁calls▁begin｜>",
    "<｜tool▁call▁begin｜>$name<｜tool▁sep｜>",
    tail="<｜tool▁call▁end｜>",
    closer="<｜tool▁calls▁end｜>",
)
_DEEPSEEK_FENCED = replace(
    _DEEPSEEK,
    head="<｜tool▁call▁begin｜>function<｜tool▁sep｜>$name\n```json\n",
    tail="\n```<｜tool▁call▁end｜>",
    between="\n",
)


def _dsml(block: str) -> Calls:
    parameters = Tagged(
        '<｜DSML｜parameter name="$key" string="$type">',
        "</｜DSML｜parameter>\n",
        dict.fromkeys(_TYPES, "false") | {"string": "true"},
    )
    head, tail = '<｜DSML｜invoke name="$name">\n', "</｜DSML｜invoke>\n"
    return Calls(f"<｜DSML｜{block}>\n", head, parameters, tail, closer=f"</｜DSML｜{block}>")


def _glm(gap: str) -> Calls:
    pairs = Tagged(f"<arg_key>$key</arg_key>{gap}<arg_value>", f"</arg_value>{gap}")
    return Calls(
        "<tool_call>", f"$name{gap}", pairs, "", f"</tool_call>{gap}<tool_call>", "</tool_call>"
    )


_M3 = "]<]minimax[>["

# The first whose signs are all in a template is its family.
FAMILIES = (
    Family(
        "gpt-oss",
        ("<|channel|>", "<|message|>", "<|start|>assistant"),
        (
            Calls("", " to=functions.$name<|channel|>commentary json<|message|>"),
            Calls("", "<|channel|>commentary to=functions.$name <|constrain|>json<|message|>"),
        ),
        parallel=False,
        thought=Pair("<|channel|>analysis<|message|>", "<|end|><|start|>assistant"),
        answer=Pair("<|channel|>final<|message|>", "<|end|>"),
        channels=True,
        thinks=True,
        efforts=("low", "medium", "high"),
        aside=Pair(
            "<|start|>assistant<|channel|>commentary<|message|>$text<|end|>", "<|start|>assistant"
        ),
        schema_levels=0,
        remedies=Remedy.MOVE_ASIDE,  # the template would take the text for a thought
    ),
    Family(
        "Gemma 4",
        ("<|tool_call>", '<|"|>'),
        (
            Calls(
                "<|tool_call>",
                "call:$name",
                Literal(assign=":", comma=",", quote='<|"|>'),
                between="<tool_call|><|tool_call>",
                closer="<tool_call|>",
            ),
        ),
        thought=Pair("<|channel>thought\n", "<channel|>"),
        thinks_anywhere=True,
        aside=Pair("$text", "<|tool_call>"),
        schema_levels=8,
        # It would hide from the model any parameter named "description" or "type".
        repairs={r"if key not in standard_keys": r"\g<0> or value is mapping"},
    ),
    replace(
        _MISTRAL,
        name="Mistral Small 3.2",
        signs=("[TOOL_CALLS]", "[CALL_ID]"),
        calls=(_MISTRAL_ID, _MISTRAL_ARGS),
    ),
    _MISTRAL,
    replace(_MISTRAL, name="Mistral Nemo", signs=("[TOOL_CALLS]",), calls=(_MISTRAL_LIST,)),
    Family("DeepSeek V3.2", ("｜DSML｜", "function_calls>"), (_dsml("function_calls"),)),
    Family("DeepSeek V4", ("｜DSML｜", "tool_calls>"), (_dsml("tool_calls"),)),
    Family(
        "DeepSeek R1",
        ("<｜tool▁sep｜>", "```json"),
        (_DEEPSEEK_FENCED, _DEEPSEEK),
        remedies=Remedy.WRITE_CALLS,  # its templates open only a chat's first run of calls
    ),
    Family("DeepSeek V3.1", ("<｜tool▁sep｜>",), (_DEEPSEEK, _DEEPSEEK_FENCED)),
    Family(
        "Kimi K2",
        ("<|tool_calls_section_begin|>",),
        (
            Calls(
                "<|tool_calls_section_begin|>",
                "<|tool_call_begin|>functions.$name:$id<|tool_call_argument_begin|>",
                tail="<|tool_call_end|>",
                closer="<|tool_calls_section_end|>",
            ),
            Calls(  # it is known to leave out the section
                "<|tool_call_begin|>",
                "functions.$name:$id<|tool_call_argument_begin|>",
                tail="<|tool_call_end|>",
                closer="<|tool_calls_section_end|>",
            ),
        ),
        call_id=lambda name, number: f"functions.{name}:{number}",
        # One template numbers calls within a turn, and their results within the chat.
        repairs={r"(set formatted_id = )[^%]*loop\.index0\|string": r"\1tool_call.id"},
    ),
    Family(
        "Kimi K3",
        ("<|open|>", "<|close|>", "<|end_of_msg|>"),
        (
            Calls(
                "<|open|>tools<|sep|>",
                '<|open|>call tool="$name" index="$id"<|sep|>',
                Tagged(
                    '<|open|>argument key="$key" type="$type"<|sep|>',
                    "<|close|>argument<|sep|>",
                    {kind: kind for kind in _TYPES} | {"integer": "number"},
                ),
                "<|close|>call<|sep|>",
                closer="<|close|>tools<|sep|>",
            ),
        ),
        thought=Pair("<|open|>think<|sep|>", "<|close|>think<|sep|>"),
        answer=Pair("<|open|>response<|sep|>", "<|close|>response<|sep|>"),
        ending="<|close|>message<|sep|>",
        switch=("thinking", False, True),
        effort="thinking_effort",
        efforts=("low", "high", "max"),
    ),
    Family(
        "MiniMax M3",
        (_M3,),
        (
            Calls(
                f"{_M3}<tool_call>\n",
                f'{_M3}<invoke name="$name">',
                Tagged(f"{_M3}<$key>", f"{_M3}</$key>", nested=True),
                f"{_M3}</invoke>\n",
                closer=f"{_M3}</tool_call>",
            ),
        ),
        thought=Pair("<mm:think>", "</mm:think>"),
        switch=("thinking_mode", "disabled", "enabled"),
    ),
    Family(
        "MiniMax M2",
        ("<minimax:tool_call>",),
        (
            Calls(
                "<minimax:tool_call>\n",
                '<invoke name="$name">\n',
                Tagged('<parameter name="$key">', "</parameter>\n"),
                "</invoke>\n",
                closer="</minimax:tool_call>",
            ),
        ),
    ),
    Family(
        "MiniMax M1",
        ("<beginning_of_sentence>", "<tool_calls>"),
        (_objects("<tool_calls>\n", "\n", "\n</tool_calls>"),),
        thinks=True,
    ),
    Family("GLM 4.5 and 4.6", ("<tool_call>", "</arg_key>\n<arg_value>"), (_glm("\n"),)),
    Family("GLM 4.7", ("<tool_call>", "<arg_key>", "<arg_value>"), (_glm(""),)),
    Family(
        "Qwen Coder and 3.5, Nemotron 3, LFM 3",
        ("<tool_call>", "<function=", "<parameter="),
        (_XML, _LOOSE_XML, _HERMES, _BARE),
    ),
    Family(
        "Hermes, Qwen 2.5 and 3, Granite 4",
        ("<tool_call>", "arguments"),
        _COMMON,
        lacks="<tool_calls>",
    ),
    Family(
        "Granite 3",
        ("<|start_of_role|>", "<|tool_call|>"),
        (_objects("<|tool_call|>[", ", ", "]"), _objects("<tool_call>[", ", ", "]"), _BARE),
        answer=Pair("<response>", "</response>"),
        switch=("thinking", False, True),
    ),
    Family("Nemotron Nano 2", ("<TOOLCALL>",), (_objects("<TOOLCALL>[", ", ", "]</TOOLCALL>"),)),
    Family(
        "LFM 2",
        ("<|im_start|>", "List of tools: "),
        (
            Calls("<|tool_call_start|>[", "$name", PYTHON, "", ", ", "]<|tool_call_end|>"),
            _objects("<|tool_call_start|>[", ", ", "]<|tool_call_end|>"),
        ),
    ),
    Family(
        "Llama 3",
        ("<|start_header_id|>", '"parameters": '),
        (_objects("", "; ", key="parameters"), _objects("<|python_tag|>", "; "), _HERMES),
        parallel=False,
    ),
)

# A template that knows nothing of tools has them described, in the form that most models know.
PLAIN = Family("plain chat", (), (_LISTED, _HERMES, _XML, _BARE), parallel=False)
_PLAIN_SIGNS = ("<|im_start|>", "<start_of_turn>", "<|start_header_id|>", "<|end|>", "[INST]")
UNKNOWN = Family("unknown", (), _COMMON, parallel=False)


def recognise(source: str) -> Family:
    for family in FAMILIES:
        foreign = family.lacks is not None and family.lacks in source
        if not foreign and all(sign in source for sign in family.signs):
            return family
    plain = any(sign in source for sign in _PLAIN_SIGNS)
    return PLAIN if plain and "tool" not in source and "function" not in source else UNKNOWN
