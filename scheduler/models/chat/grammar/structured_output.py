"""Builds the grammar that constrains an answer to a JSON Schema, or forces it to call a tool.

In a chat the grammar lets the model reason first, and writes tool calls in the model's own syntax.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping

from scheduler.models.chat.family_spec import JSON_ARGUMENTS, ModelFamily, ToolCallSyntax
from scheduler.models.chat.grammar.lark_builder import EMPTY, LarkBuilder, either
from scheduler.models.chat.grammar.tool_arguments import ArgumentGrammar
from scheduler.models.chat.json_schema.resolver import Schema
from scheduler.models.chat.json_schema.simplify import simplify_for_grammar
from scheduler.models.chat.parse.output_parser import AnswerStage
from scheduler.models.chat.render_and_parse import ChatFormat
from scheduler.models.chat.special_token_placeholders import SpecialTokens

_OPTIONAL_NEWLINES = r"/\n{1,2}/?"


def json_grammar(schema: Schema) -> str:
    """Returns the grammar of a raw completion that is only JSON, with no reasoning before it."""
    builder = LarkBuilder(SpecialTokens())
    return builder.build(builder.json(simplify_for_grammar(schema, strict=False)))


def chat_answer_grammar(
    chat: ChatFormat,
    stage: AnswerStage,
    schema: Schema | None,
    tools: Mapping[str, Schema],
    parallel_calls: bool,
    strict: Collection[str] = (),
    strict_schema: bool = False,
) -> str:
    """Returns the Lark grammar of a chat answer: JSON that fits `schema`, or calls of `tools`.

    A JSON Schema constraint that no grammar can enforce is normally ignored. In a strict schema it
    causes a `RequestError`, here or when the grammar is compiled. `strict` names the tools whose
    schemas are strict, and `strict_schema` says whether `schema` is.
    """
    family = chat.family
    builder = LarkBuilder(chat.special_tokens)
    reasoning = _reasoning(builder, chat, stage)
    before_json, before_calls = _answer_tags(builder, family, stage)
    choices = []
    if schema is not None:
        choices.append(f"{before_json} {builder.json(simplify_for_grammar(schema, strict_schema))}")
    if tools:
        # A Harmony header may name its channel or its tool first, so both syntaxes are allowed.
        syntaxes = family.call_syntaxes if family.has_channels else family.call_syntaxes[:1]
        for syntax in syntaxes:
            calls = _tool_calls(
                builder, syntax, tools, parallel_calls and family.parallel_calls, strict
            )
            choices.append(f"{before_calls} {calls}")
    return builder.build(f"{reasoning} {either(*choices)}")


def _reasoning(builder: LarkBuilder, chat: ChatFormat, stage: AnswerStage) -> str:
    """Returns the Lark expression for the free reasoning that may precede a constrained answer."""
    tags = chat.family.reasoning_tags
    if stage is AnswerStage.IN_REASONING:
        return f"{builder.text_until(tags.close)} {_OPTIONAL_NEWLINES}"
    if stage is AnswerStage.AFTER_REASONING:
        return _OPTIONAL_NEWLINES
    if stage is not AnswerStage.START or not chat.supports_reasoning:
        return EMPTY
    reasoning = f"{builder.markup(tags.open.strip())} {builder.text_until(tags.close)}"
    if chat.family.has_channels:
        return f"({reasoning})?"
    # Some models skip reasoning by writing only its closing tag.
    skipped = builder.markup(tags.close.strip())
    return f"({_OPTIONAL_NEWLINES} {either(reasoning, skipped)} {_OPTIONAL_NEWLINES})?"


def _answer_tags(builder: LarkBuilder, family: ModelFamily, stage: AnswerStage) -> tuple[str, str]:
    """Returns Lark expressions for the tags that some models put around their answer's text.

    The first goes before a JSON answer, and the second before tool calls.
    """
    tags = family.answer_tags
    if tags is None:
        return EMPTY, EMPTY
    if family.has_channels:
        return builder.markup(tags.open), EMPTY
    opener = EMPTY if stage is AnswerStage.IN_ANSWER_TAGS else builder.markup(tags.open)
    return f"({opener})?", f"({opener} {builder.markup(tags.close)})?"


def _tool_calls(
    builder: LarkBuilder,
    syntax: ToolCallSyntax,
    tools: Mapping[str, Schema],
    parallel: bool,
    strict_tools: Collection[str],
) -> str:
    """Returns the Lark expression for one or more tool calls whose arguments fit their schemas."""
    choices = []
    for name, parameters in tools.items():
        strict = name in strict_tools
        schema = simplify_for_grammar(parameters, strict)
        if syntax.arguments == JSON_ARGUMENTS:
            arguments = builder.json({"type": "object", **schema})
        else:
            arguments = ArgumentGrammar(builder, syntax.arguments, schema, strict).build()
        choices.append(f"{builder.markup(syntax.head, {'name': name})} {arguments}")
    call = builder.rule(f"{either(*choices)} {builder.markup(syntax.tail)}")
    more_calls = f"({builder.markup(syntax.separator)} {call})*" if parallel else ""
    return f"{builder.markup(syntax.opener)} {call} {more_calls} {builder.markup(syntax.closer)}"
