"""The grammar of an answer that must be JSON or a call: in the family's syntax, after a thought."""

from __future__ import annotations

from collections.abc import Collection, Mapping

from scheduler.models.chat.easing import for_grammar
from scheduler.models.chat.family import JSON, Calls
from scheduler.models.chat.format import ChatFormat
from scheduler.models.chat.lark import NOTHING, Grammar, either
from scheduler.models.chat.marks import Marks
from scheduler.models.chat.notations import ArgumentRules
from scheduler.models.chat.reader import Stage
from scheduler.models.chat.schemas import Schema

_GAP = r"/\n{1,2}/?"


def json_grammar(schema: Schema) -> str:
    """For a raw prompt, whose answer has no thought."""
    grammar = Grammar(Marks())
    return grammar.lark(grammar.json(for_grammar(schema, strict=False)))


def answer_grammar(
    chat: ChatFormat,
    stage: Stage,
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
    family, grammar = chat.family, Grammar(chat.marks)
    thought = NOTHING
    if stage is Stage.THINKING:
        thought = f"{grammar.until(family.thought.close)} {_GAP}"
    elif stage is Stage.OPEN and chat.thinks:
        opener, closer = (grammar.form(form.strip()) for form in family.thought)
        whole = f"{opener} {grammar.until(family.thought.close)}"
        # Some models say that they will not think by closing a thought that they never opened.
        loose = f"{_GAP} {either(whole, closer)} {_GAP}"
        thought = f"({whole if family.channels else loose})?"
    elif stage is Stage.THOUGHT:
        thought = _GAP

    opened, closed = NOTHING, NOTHING
    if family.answer and family.channels:
        opened = grammar.form(family.answer.open)
    elif family.answer:
        opener = NOTHING if stage is Stage.ANSWERING else grammar.form(family.answer.open)
        opened, closed = f"({opener})?", f"({opener} {grammar.form(family.answer.close)})?"
    choices = (
        [] if schema is None else [f"{opened} {grammar.json(for_grammar(schema, strict_schema))}"]
    )
    # A header may name its channel first, or its tool.
    for calls in family.calls[: None if family.channels else 1] if tools else ():
        run = _run(grammar, calls, tools, several and family.parallel, strict)
        choices.append(f"{closed} {run}")
    return grammar.lark(f"{thought} {either(*choices)}")


def _run(
    grammar: Grammar,
    calls: Calls,
    tools: Mapping[str, Schema],
    several: bool,
    strict: Collection[str],
) -> str:
    choices = []
    for name, given in tools.items():
        schema = for_grammar(given, name in strict)
        if calls.arguments == JSON:
            arguments = grammar.json({"type": "object", **schema})
        else:
            arguments = ArgumentRules(grammar, calls.arguments, schema, name in strict).all()
        choices.append(f"{grammar.form(calls.head, {'name': name})} {arguments}")
    call = grammar.rule(f"{either(*choices)} {grammar.form(calls.tail)}")
    more = f"({grammar.form(calls.between)} {call})*" * several
    return f"{grammar.form(calls.opener)} {call} {more} {grammar.form(calls.closer)}"
