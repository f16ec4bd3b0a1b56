"""The grammar of an answer that must be JSON or a call: in the family's syntax, after a thought."""

from __future__ import annotations

from collections.abc import Collection, Mapping

from scheduler.models.chat.chat_format import ChatFormat
from scheduler.models.chat.family_spec import JSON_ARGUMENTS, ToolCallSyntax
from scheduler.models.chat.grammar.lark_builder import EMPTY, LarkBuilder, either
from scheduler.models.chat.grammar.tool_arguments import ArgumentGrammar
from scheduler.models.chat.json_schema.resolver import Schema
from scheduler.models.chat.json_schema.simplify import simplify_for_grammar
from scheduler.models.chat.parse.output_parser import AnswerStage
from scheduler.models.chat.special_tokens import SpecialTokens

_GAP = r"/\n{1,2}/?"


def json_grammar(schema: Schema) -> str:
    """For a raw prompt, whose answer has no thought."""
    grammar = LarkBuilder(SpecialTokens())
    return grammar.build(grammar.json(simplify_for_grammar(schema, strict=False)))


def chat_answer_grammar(
    chat: ChatFormat,
    stage: AnswerStage,
    schema: Schema | None,
    tools: Mapping[str, Schema],
    several: bool,
    strict: Collection[str] = (),
    strict_schema: bool = False,
) -> str:
    """The answer is JSON of `schema`, or calls of `tools`: one, unless `several`.

    What a grammar cannot hold is let go, except of the tools that are `strict`, and of a
    `strict_schema`.
    """
    family = chat.family
    grammar = LarkBuilder(chat.special_tokens)
    thought = EMPTY
    if stage is AnswerStage.IN_REASONING:
        thought = f"{grammar.text_until(family.reasoning_tags.close)} {_GAP}"
    elif stage is AnswerStage.START and chat.supports_reasoning:
        opener, closer = (grammar.markup(form.strip()) for form in family.reasoning_tags)
        whole = f"{opener} {grammar.text_until(family.reasoning_tags.close)}"
        # Some models say that they will not think by closing a thought that they never opened.
        loose = f"{_GAP} {either(whole, closer)} {_GAP}"
        thought = f"({whole if family.has_channels else loose})?"
    elif stage is AnswerStage.AFTER_REASONING:
        thought = _GAP

    opened = EMPTY
    closed = EMPTY
    if family.answer_tags and family.has_channels:
        opened = grammar.markup(family.answer_tags.open)
    elif family.answer_tags:
        opener = (
            EMPTY
            if stage is AnswerStage.IN_ANSWER_TAGS
            else grammar.markup(family.answer_tags.open)
        )
        opened = f"({opener})?"
        closed = f"({opener} {grammar.markup(family.answer_tags.close)})?"
    choices = (
        []
        if schema is None
        else [f"{opened} {grammar.json(simplify_for_grammar(schema, strict_schema))}"]
    )
    # A header may name its channel first, or its tool.
    for calls in family.call_syntaxes[: None if family.has_channels else 1] if tools else ():
        run = _run(grammar, calls, tools, several and family.parallel_calls, strict)
        choices.append(f"{closed} {run}")
    return grammar.build(f"{thought} {either(*choices)}")


def _run(
    grammar: LarkBuilder,
    calls: ToolCallSyntax,
    tools: Mapping[str, Schema],
    several: bool,
    strict: Collection[str],
) -> str:
    choices = []
    for name, given in tools.items():
        schema = simplify_for_grammar(given, name in strict)
        if calls.arguments == JSON_ARGUMENTS:
            arguments = grammar.json({"type": "object", **schema})
        else:
            arguments = ArgumentGrammar(grammar, calls.arguments, schema, name in strict).build()
        choices.append(f"{grammar.markup(calls.head, {'name': name})} {arguments}")
    call = grammar.rule(f"{either(*choices)} {grammar.markup(calls.tail)}")
    more = f"({grammar.markup(calls.separator)} {call})*" * several
    return f"{grammar.markup(calls.opener)} {call} {more} {grammar.markup(calls.closer)}"
