"""Builds a grammar in llguidance's dialect of Lark."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping

from scheduler.models.chat.json_schema.resolver import Schema
from scheduler.models.chat.special_tokens import SpecialTokens

ANY_TEXT = "/(?s:.*)/"
EMPTY = '""'
# Free whitespace lets a small model pad for ever.
_SPACING = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_HOLE = re.compile(r"\$(name|key|type|id)")
_UNFILLED = {"id": "/[a-zA-Z0-9]{1,9}/", "key": r"/[\w.][\w.\/-]{0,127}/"}


def literal(text: str) -> str:
    return json.dumps(text)


def either(*choices: str) -> str:
    return f"({' | '.join(choices)})"


class LarkBuilder:
    """Its methods return expressions, and add any rules that those need."""

    def __init__(self, marks: SpecialTokens) -> None:
        self._marks = marks
        self._rules: dict[str, str] = {}
        self._names: dict[str, str] = {}

    def build(self, start: str) -> str:
        return "\n".join(
            f"{name}: {body}" for name, body in {"start": start, **self._rules}.items()
        )

    def reserve(self) -> str:
        """The name of a rule that may refer to itself."""
        self._rules[name := f"r{len(self._rules)}"] = EMPTY
        return name

    def define(self, name: str, body: str) -> str:
        self._rules[name] = body
        return name

    def rule(self, body: str, options: str = "") -> str:
        if options + body not in self._names:
            name = self._names[options + body] = f"r{len(self._rules)}"
            self._rules[name + options] = body
        return self._names[options + body]

    def json(self, schema: Schema) -> str:
        return self.rule(f"%json {json.dumps({**schema, 'x-guidance': _SPACING})}")

    def markup(self, form: str, holes: Mapping[str, str] | None = None) -> str:
        """What fills a hole is text, whatever it spells."""
        return " ".join(self._terms(form, holes or {})) or EMPTY

    def _terms(self, form: str, holes: Mapping[str, str]) -> list[str]:
        terms = []
        text = ""
        for run in self._marks.split(self._marks.to_placeholders(form)):
            for at, piece in enumerate([""] if isinstance(run, int) else _HOLE.split(run)):
                if isinstance(run, int) or (at % 2 and piece not in holes):
                    other = f"<[{run}]>" if isinstance(run, int) else _UNFILLED[piece]
                    terms += [literal(text)] * bool(text) + [other]
                    text = ""
                else:
                    text += holes[piece] if at % 2 else piece
        return terms + [literal(text)] * bool(text)

    def text_until(
        self, closer: str, text: str = ANY_TEXT, holes: Mapping[str, str] | None = None
    ) -> str:
        """Raw text that matches `text`, and then the form that closes it."""
        first, *rest = self._terms(closer, holes or {})
        if first.startswith("<["):
            return " ".join([self.rule(self._lexeme(text)), first, *rest])
        if rest:  # the lexer never goes back, so text before a token belongs to the same lexeme
            return " ".join([self.rule(self._lexeme(f"({text}) {first}")), *rest])
        tag = literal(json.loads(first).strip())
        inside = self._lexeme(f"({text}) & ~({ANY_TEXT} {tag} {ANY_TEXT})")
        return self.rule(self._lexeme(f"{inside} {first}"), "[lazy]")

    def _lexeme(self, body: str) -> str:
        if f"T{body}" not in self._names:
            name = self._names[f"T{body}"] = f"T{len(self._rules)}"
            self._rules[name] = body
        return self._names[f"T{body}"]
