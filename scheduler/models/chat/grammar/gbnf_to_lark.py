"""Translates a grammar from llama.cpp's GBNF to the Lark syntax that llguidance compiles.

llguidance's lexer takes the longest match and never backtracks, so lexemes of several characters
would reject some text that the GBNF grammar allows. A grammar without recursion is therefore
translated to one single lexeme. Any other grammar gets a separate lexeme for each character.
"""

from __future__ import annotations

import graphlib
import re
from collections.abc import Callable, Sequence
from typing import NamedTuple

from scheduler.errors import RequestError

Tokenize = Callable[[str], Sequence[int]]

MAX_CHARS = 64 << 10
_MAX_DEPTH = 64
_MAX_REPEATS = 2000
# This matches any whitespace and comments, and then one symbol, whose kind is its group's name.
_SYMBOL = re.compile(
    r"""(?:\s|\#[^\r\n]*)*+(?:
      (?P<definition>[\w-]+)[ \t]*::=
    | (?P<name>[\w-]+)
    | "(?P<literal>(?:[^"\\]|\\.)*+)"
    | \[(?P<character_class>(?:[^]\\]|\\.)*+)\]
    | (?P<token>!?<[^>\s]+>)
    | (?P<repeat>[*+?]|\{\s*\d{1,9}\s*(?:,\s*\d{0,9}\s*)?\})
    | (?P<operator>[().|])
    | (?P<end>\Z))""",
    re.VERBOSE | re.DOTALL | re.ASCII,
)
_CHARACTER = r"\\x[0-9a-fA-F]{2}|\\u[0-9a-fA-F]{4}|\\U[0-9a-fA-F]{8}|\\.|."
_CHARACTER_RANGE = re.compile(f"({_CHARACTER})(?:-({_CHARACTER}))?", re.DOTALL)
_ESCAPES = {"n": "\n", "r": "\r", "t": "\t", "\\": "\\", '"': '"', "[": "[", "]": "]", "-": "-"}


class _Symbol(NamedTuple):
    """One lexical unit of a GBNF grammar's source."""

    kind: str
    text: str


_OPEN = _Symbol("operator", "(")
_CLOSE = _Symbol("operator", ")")
_BAR = _Symbol("operator", "|")
_STAR = _Symbol("repeat", "*")


def translate(source: str, tokenize: Tokenize, vocab_size: int) -> str:
    """Returns the Lark grammar that allows exactly what a GBNF grammar does.

    `tokenize` and `vocab_size` resolve the grammar's tokens, such as <think> or <[42]>. A malformed
    grammar raises a `RequestError`. Its message refers to the grammar only as "It", so the caller
    must first say which grammar is meant.
    """
    rules = {name: _remove_tail_recursion(name, body) for name, body in _parse(source).items()}
    return _LarkWriter(rules, tokenize, vocab_size).write()


def _parse(source: str) -> dict[str, list[_Symbol]]:
    """Splits a GBNF grammar into its named rules, and checks that every rule used is defined."""
    if len(source) > MAX_CHARS:
        raise RequestError(f"It is over {MAX_CHARS >> 10} KiB.")
    rules: dict[str, list[_Symbol]] = {}
    body: list[_Symbol] | None = None
    for symbol in _split_symbols(source):
        if symbol.kind == "definition":
            body = []
            rules[symbol.text] = body
        elif body is None:
            raise RequestError("It must begin with a rule, as in `root ::= ...`.")
        else:
            body.append(symbol)
    used_names = [text for body in rules.values() for kind, text in body if kind == "name"]
    for name in ("root", *used_names):
        if name not in rules:
            raise RequestError(f"It has no rule named {name[:40]!r}.")
    return rules


def _split_symbols(source: str) -> list[_Symbol]:
    symbols: list[_Symbol] = []
    position = 0
    while match := _SYMBOL.match(source, position):
        kind = match.lastgroup
        assert kind
        if kind == "end":
            return symbols
        symbols.append(_Symbol(kind, match[kind]))
        position = match.end()
    rest = source[position:].lstrip()
    line = source.count("\n", 0, len(source) - len(rest)) + 1
    raise RequestError(f"It cannot be read at {rest[:20]!r}, in line {line}.")


def _remove_tail_recursion(name: str, body: list[_Symbol]) -> list[_Symbol]:
    """Rewrites a rule `a ::= x a | y` as `(x)* (y)`, which can compile to a regular expression."""
    alternatives: list[list[_Symbol]] = [[]]
    depth = 0
    for symbol in body:
        if symbol == _OPEN:
            depth += 1
        elif symbol == _CLOSE:
            depth -= 1
        if depth < 0:
            return body  # The unbalanced bracket is reported later.
        if symbol == _BAR and depth == 0:
            alternatives.append([])
        else:
            alternatives[-1].append(symbol)
    recursion = [_Symbol("name", name)]
    repeated = [choice[:-1] for choice in alternatives if choice[-1:] == recursion]
    final = [choice for choice in alternatives if choice[-1:] != recursion]
    if not repeated or not final:
        return body
    return [*_group(repeated), _STAR, *_group(final)]


def _group(alternatives: list[list[_Symbol]]) -> list[_Symbol]:
    symbols = [_OPEN, *alternatives[0]]
    for alternative in alternatives[1:]:
        symbols += [_BAR, *alternative]
    return [*symbols, _CLOSE]


def _fits_one_lexeme(rules: dict[str, list[_Symbol]]) -> bool:
    """Returns whether a grammar is a regular expression: it has no recursion and no token ids."""
    if any(symbol.kind == "token" for body in rules.values() for symbol in body):
        return False
    uses = {name: {text for kind, text in body if kind == "name"} for name, body in rules.items()}
    try:
        graphlib.TopologicalSorter(uses).prepare()
    except graphlib.CycleError:
        return False
    return True


class _LarkWriter:
    """Writes the Lark text for the parsed rules of one GBNF grammar."""

    def __init__(
        self, rules: dict[str, list[_Symbol]], tokenize: Tokenize, vocab_size: int
    ) -> None:
        self._rules = rules
        self._tokenize = tokenize
        self._vocab_size = vocab_size
        self._one_lexeme = _fits_one_lexeme(rules)
        # In Lark an upper-case name is part of a lexeme, and a lower-case name is a parser rule.
        self._prefix = "G" if self._one_lexeme else "g"
        self._names = {name: f"{self._prefix}{index}" for index, name in enumerate(rules)}
        self._lines = [f"start: {self._names['root']}"]

    def write(self) -> str:
        definitions = [f"{self._names[name]}: {self._rule_body(name)}" for name in self._rules]
        return "\n".join([*self._lines, *definitions])

    def _rule_body(self, name: str) -> str:
        """Translates the right-hand side of one GBNF rule to Lark, and rejects a malformed one."""
        open_groups: list[list[str]] = [[]]  # The terms so far, for each bracket that is open.
        repeats_in_a_row = 0  # Each of these nests around the one before it.
        for symbol in self._rules[name]:
            terms = open_groups[-1]
            repeats_in_a_row = repeats_in_a_row + 1 if symbol.kind == "repeat" else 0
            if max(repeats_in_a_row, len(open_groups) - 1) > _MAX_DEPTH:
                limit = f"the limit of {_MAX_DEPTH} levels"
                raise RequestError(f"Its rule {name[:40]!r} nests deeper than {limit}.")
            if symbol.kind == "repeat" and terms and terms[-1] != "|":
                terms[-1] = self._add_helper_rule(_repeat(terms[-1], symbol.text))
            elif symbol == _OPEN:
                open_groups.append([])
            elif symbol == _CLOSE and len(open_groups) > 1:
                group = _join_terms(open_groups.pop())
                open_groups[-1].append(self._add_helper_rule(group))
            elif symbol == _CLOSE or symbol.kind == "repeat":
                raise RequestError(
                    f"Its rule {name[:40]!r} has a {symbol.text[:20]!r} out of place."
                )
            else:
                terms.append(self._term(symbol))
        if len(open_groups) > 1:
            raise RequestError(f"Its rule {name[:40]!r} lacks a ')'.")
        return _join_terms(open_groups[0])

    def _add_helper_rule(self, body: str) -> str:
        """Moves a subexpression to a new rule, since llguidance limits the nesting in a rule."""
        name = f"{self._prefix}_{len(self._lines)}"
        self._lines.append(f"{name}: {body}")
        return name

    def _term(self, symbol: _Symbol) -> str:
        match symbol.kind:
            case "name":
                return self._names[symbol.text]
            case "literal":
                return self._literal(symbol.text)
            case "character_class":
                return _character_class(symbol.text)
            case "token":
                return self._token(symbol.text)
        return "|" if symbol == _BAR else "/(?s:.)/"  # The only other operator left is ".".

    def _literal(self, text: str) -> str:
        if not text:
            return '""'
        characters = map(_escape_character, re.findall(_CHARACTER, text, re.DOTALL))
        separator = "" if self._one_lexeme else "/ /"
        return f"(/{separator.join(characters)}/)"

    def _token(self, text: str) -> str:
        """Translates a GBNF token, such as <think>, <[42]> or !<think>, to a Lark token id."""
        spelling = text.removeprefix("!")
        by_id = re.fullmatch(r"<\[(\d{1,9})\]>", spelling)
        ids = [int(by_id[1])] if by_id else self._tokenize(spelling)
        if len(ids) != 1 or not 0 <= ids[0] < self._vocab_size:
            raise RequestError(f"{spelling[:40]} is no token of this model.")
        negation = "^" if text.startswith("!") else ""
        return f"<[{negation}{ids[0]}]>"


def _escape_character(character: str) -> str:
    """Converts a GBNF character, which may be an escape sequence, to a regex's hex escape."""
    if len(character) == 1 and character != "\\":
        code = ord(character)
    elif len(character) > 2:
        code = int(character[2:], 16)
    elif character[1:] in _ESCAPES:
        code = ord(_ESCAPES[character[1:]])
    else:
        raise RequestError(f"It has an unknown escape, {character}.")
    return rf"\x{{{code:x}}}"


def _character_class(text: str) -> str:
    ranges = []
    for low, high in _CHARACTER_RANGE.findall(text.removeprefix("^")):
        ranges.append(_escape_character(low))
        if high:
            ranges.append(f"-{_escape_character(high)}")
    if not ranges:
        raise RequestError("It has an empty set of characters.")
    negation = "^" if text.startswith("^") else ""
    return f"/[{negation}{''.join(ranges)}]/"


def _repeat(term: str, operator: str) -> str:
    operator = "".join(operator.split())
    if any(int(count) > _MAX_REPEATS for count in re.findall(r"\d+", operator)):
        raise RequestError(f"It repeats something over {_MAX_REPEATS} times.")
    is_zero_times = re.fullmatch(r"\{0+(,0+)?\}", operator)
    return '""' if is_zero_times else f"({term}{operator})"


def _join_terms(terms: list[str]) -> str:
    """Joins Lark terms, and writes "" for an empty alternative, which Lark does not allow."""
    return " | ".join(choice.strip() or '""' for choice in " ".join(terms).split("|"))
