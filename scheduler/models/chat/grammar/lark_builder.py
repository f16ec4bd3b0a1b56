"""Assembles the text of a grammar, rule by rule, in llguidance's dialect of Lark."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping

from scheduler.models.chat.json_schema.resolver import Schema
from scheduler.models.chat.special_token_placeholders import SpecialTokens

ANY_TEXT = "/(?s:.*)/"
EMPTY = '""'
# Whitespace in JSON is fixed, because a small model could otherwise generate it for ever.
_JSON_OPTIONS = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_FIELD = re.compile(r"(\$(?:name|key|type|id))")
# What the model may write for a markup's `$` field that is given no value.
_FIELD_PATTERNS = {"id": "/[a-zA-Z0-9]{1,9}/", "key": r"/[\w.][\w.\/-]{0,127}/"}


def literal(text: str) -> str:
    """Returns the Lark expression that matches exactly this text."""
    return json.dumps(text)


def either(*choices: str) -> str:
    """Returns the Lark expression that matches any one of the given expressions."""
    return f"({' | '.join(choices)})"


class LarkBuilder:
    """Collects the rules of one Lark grammar.

    Its methods return Lark expressions for the caller to combine, and add any rules that those
    expressions refer to. `build` then returns the grammar's text.
    """

    def __init__(self, special_tokens: SpecialTokens) -> None:
        self._special_tokens = special_tokens
        self._rules: dict[str, str] = {}
        # These give the name of each body that has been added, so that none is added twice.
        self._rule_names: dict[tuple[str, str], str] = {}
        self._lexeme_names: dict[str, str] = {}

    def build(self, start: str) -> str:
        """Returns the text of the grammar that matches the expression `start`."""
        rules = {"start": start, **self._rules}
        return "\n".join(f"{name}: {body}" for name, body in rules.items())

    def rule(self, body: str, options: str = "") -> str:
        """Adds a rule unless an identical one exists, and returns the rule's name."""
        if (body, options) not in self._rule_names:
            name = f"r{len(self._rules)}"
            self._rules[name + options] = body
            self._rule_names[body, options] = name
        return self._rule_names[body, options]

    def reserve(self) -> str:
        """Returns a name for a recursive rule, whose body is then given to `define`."""
        name = f"r{len(self._rules)}"
        self._rules[name] = EMPTY
        return name

    def define(self, name: str, body: str) -> None:
        self._rules[name] = body

    def json(self, schema: Schema) -> str:
        """Returns an expression that matches the JSON values that a JSON Schema allows."""
        return self.rule(f"%json {json.dumps({**schema, 'x-guidance': _JSON_OPTIONS})}")

    def markup(self, markup: str, fields: Mapping[str, str] | None = None) -> str:
        """Returns an expression for a tag such as "<function=$name>", with its fields filled in.

        Special tokens in the tag are matched by id. A field's value is always matched as text, even
        if it looks like a special token.
        """
        return " ".join(self._markup_terms(markup, fields or {})) or EMPTY

    def text_until(
        self, closer: str, text: str = ANY_TEXT, fields: Mapping[str, str] | None = None
    ) -> str:
        """Returns a Lark expression for text that matches `text`, followed by the tag `closer`."""
        first, *rest = self._markup_terms(closer, fields or {})
        if first.startswith("<["):  # The closer begins with a special token, which no text matches.
            return " ".join([self.rule(self._lexeme(text)), first, *rest])
        if rest:
            # The lexer never backtracks, so the closer's text must be in the same lexeme.
            return " ".join([self.rule(self._lexeme(f"({text}) {first}")), *rest])
        # The closer is only text, so the text before it must not contain it.
        tag = literal(json.loads(first).strip())
        inside = self._lexeme(f"({text}) & ~({ANY_TEXT} {tag} {ANY_TEXT})")
        return self.rule(self._lexeme(f"{inside} {first}"), "[lazy]")

    def _markup_terms(self, markup: str, fields: Mapping[str, str]) -> list[str]:
        """Converts a tag such as "<function=$name>" to Lark literals, token ids and patterns."""
        terms = []
        text = ""  # Adjacent text is gathered into one literal.

        def end_literal() -> None:
            nonlocal text
            if text:
                terms.append(literal(text))
            text = ""

        for run in self._special_tokens.split(self._special_tokens.to_placeholders(markup)):
            if isinstance(run, int):
                end_literal()
                terms.append(f"<[{run}]>")
                continue
            for piece in _FIELD.split(run):
                if not _FIELD.fullmatch(piece):
                    text += piece
                elif piece[1:] in fields:
                    text += fields[piece[1:]]
                else:
                    end_literal()
                    terms.append(_FIELD_PATTERNS[piece[1:]])
        end_literal()
        return terms

    def _lexeme(self, body: str) -> str:
        if body not in self._lexeme_names:
            name = f"T{len(self._rules)}"  # Lark takes an upper-case name for a lexeme.
            self._rules[name] = body
            self._lexeme_names[body] = name
        return self._lexeme_names[body]
