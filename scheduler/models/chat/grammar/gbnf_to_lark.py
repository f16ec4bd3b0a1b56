"""Translates llama.cpp's GBNF into llguidance's Lark.

llguidance's lexer takes the longest match and never goes back, so lexemes of several characters
would shut out text that the grammar allows. A grammar without recursion therefore becomes one
lexeme, and any other has one for each character.
"""

from __future__ import annotations

import graphlib
import re
from collections.abc import Callable, Sequence

from scheduler.errors import RequestError

MAX_CHARS = 64 << 10
_MAX_DEPTH = 64
_MAX_REPEATS = 2000
_WORD = re.compile(
    r"""(?:\s|\#[^\r\n]*)*+(?:
      (?P<head>[\w-]+)[ \t]*::= | (?P<name>[\w-]+)
    | "(?P<literal>(?:[^"\\]|\\.)*+)" | \[(?P<set>(?:[^]\\]|\\.)*+)\] | (?P<token>!?<[^>\s]+>)
    | (?P<repeat>[*+?]|\{\s*\d{1,9}\s*(?:,\s*\d{0,9}\s*)?\}) | (?P<sign>[().|]) | (?P<end>\Z))""",
    re.VERBOSE | re.DOTALL | re.ASCII,
)
_CHARACTER = r"\\x[0-9a-fA-F]{2}|\\u[0-9a-fA-F]{4}|\\U[0-9a-fA-F]{8}|\\.|."
_RANGE = re.compile(f"({_CHARACTER})(?:-({_CHARACTER}))?", re.DOTALL)
Tokenize = Callable[[str], Sequence[int]]
_Word = tuple[str, str]  # its kind, and its text
_ESCAPES = {"n": "\n", "r": "\r", "t": "\t", **{sign: sign for sign in '\\"[]-'}}


def _code(written: str) -> int:
    if len(written) > 2:
        return int(written[2:], 16)
    if written.startswith("\\") and written[1:] not in _ESCAPES:
        raise RequestError(f"It has an unknown escape, {written}.")
    return ord(_ESCAPES[written[1]] if len(written) == 2 else written)


def _escaped(written: str) -> str:
    return rf"\x{{{_code(written):x}}}"


def _set(written: str) -> str:
    negated = written.startswith("^")
    ranges = _RANGE.findall(written[negated:])
    if not ranges:
        raise RequestError("It has an empty set of characters.")
    inside = "".join(_escaped(low) + (high and f"-{_escaped(high)}") for low, high in ranges)
    return f"/[{'^' * negated}{inside}]/"


def _token(written: str, tokenize: Tokenize, vocabulary: int) -> str:
    spelling = written.removeprefix("!")
    numbered = re.fullmatch(r"<\[(\d{1,9})\]>", spelling)
    id, *more = [int(numbered[1])] if numbered else tokenize(spelling)
    if more or not 0 <= id < vocabulary:
        raise RequestError(f"{spelling[:40]} is no token of this model.")
    return f"<[{'^' * (spelling != written)}{id}]>"


def _repeated(term: str, written: str) -> str:
    if any(int(count) > _MAX_REPEATS for count in re.findall(r"\d+", written)):
        raise RequestError(f"It repeats something over {_MAX_REPEATS} times.")
    return '""' if re.fullmatch(r"\{0+(,0+)?\}", written) else f"({term}{written})"


def _words(source: str) -> list[_Word]:
    words = []
    at = 0
    while (found := _WORD.match(source, at)) and found.lastgroup != "end":
        assert found.lastgroup
        words.append((found.lastgroup, found[found.lastgroup]))
        at = found.end()
    if found is None:
        rest = source[at:].lstrip()
        line = source.count("\n", 0, len(source) - len(rest)) + 1
        raise RequestError(f"It cannot be read at {rest[:20]!r}, in line {line}.")
    return words


def _rules(source: str) -> dict[str, list[_Word]]:
    if len(source) > MAX_CHARS:
        raise RequestError(f"It is over {MAX_CHARS >> 10} KiB.")
    rules: dict[str, list[_Word]] = {}
    body = None
    for kind, text in _words(source):
        if kind == "head":
            body = rules[text] = []
        elif body is None:
            raise RequestError("It must begin with a rule, as in `root ::= ...`.")
        else:
            body.append((kind, text))
    used = (text for body in rules.values() for kind, text in body if kind == "name")
    if missing := next((name for name in ("root", *used) if name not in rules), None):
        raise RequestError(f"It has no rule named {missing[:40]!r}.")
    return rules


def _as_a_loop(name: str, body: list[_Word]) -> list[_Word]:
    """`a ::= x a | y` is `(x)* (y)`, which needs no recursion."""
    opening = ("sign", "(")
    closing = ("sign", ")")
    bar = ("sign", "|")
    itself = ("name", name)
    choices: list[list[_Word]] = [[]]
    depth = 0
    for word in body:
        if (depth := depth + (word == opening) - (word == closing)) < 0:
            return body
        choices.append([]) if word == bar and not depth else choices[-1].append(word)
    again = [choice[:-1] for choice in choices if choice[-1:] == [itself]]
    last = [choice for choice in choices if choice[-1:] != [itself]]
    if not again or not last:
        return body
    first, second = ([word for one in own for word in (bar, *one)][1:] for own in (again, last))
    return [opening, *first, closing, ("repeat", "*"), opening, *second, closing]


def translate(source: str, tokenize: Tokenize, vocabulary: int) -> str:
    rules = {name: _as_a_loop(name, body) for name, body in _rules(source).items()}
    uses = {name: {text for kind, text in body if kind == "name"} for name, body in rules.items()}
    by_character = any(kind == "token" for body in rules.values() for kind, _ in body)
    try:
        graphlib.TopologicalSorter(uses).prepare()
    except graphlib.CycleError:
        by_character = True
    prefix = "g" if by_character else "G"
    names = {name: f"{prefix}{n}" for n, name in enumerate(rules)}
    lines = [f"start: {names['root']}"]

    def own_rule(body: str) -> str:
        """llguidance allows little nesting within one rule, so each group becomes a rule."""
        name = f"{prefix}_{len(lines)}"
        lines.append(f"{name}: {body}")
        return name

    def term(kind: str, text: str) -> str:
        if kind == "literal":
            characters = map(_escaped, re.findall(_CHARACTER, text, re.DOTALL))
            return f"(/{('/ /' if by_character else '').join(characters)}/)" if text else '""'
        if kind == "token":
            return _token(text, tokenize, vocabulary)
        return names[text] if kind == "name" else _set(text) if kind == "set" else "/(?s:.)/"

    def expansion(name: str) -> str:
        groups: list[list[str]] = [[]]
        repeats = 0  # Each of those in a row encloses the last.
        for kind, text in rules[name]:
            terms = groups[-1]
            repeats = repeats + 1 if kind == "repeat" else 0
            if max(repeats, len(groups) - 1) > _MAX_DEPTH:
                limit = f"the limit of {_MAX_DEPTH} levels"
                raise RequestError(f"Its rule {name[:40]!r} nests deeper than {limit}.")
            if kind == "repeat" and terms and terms[-1] != "|":
                terms[-1] = own_rule(_repeated(terms[-1], "".join(text.split())))
            elif (kind, text) == ("sign", "("):
                groups.append([])
            elif (kind, text) == ("sign", ")") and len(groups) > 1:
                inside = _alternatives(groups.pop())
                groups[-1].append(own_rule(inside))
            elif kind == "repeat" or (kind == "sign" and text == ")"):
                raise RequestError(f"Its rule {name[:40]!r} has a {text[:20]!r} out of place.")
            else:
                terms.append("|" if (kind, text) == ("sign", "|") else term(kind, text))
        if len(groups) > 1:
            raise RequestError(f"Its rule {name[:40]!r} lacks a ')'.")
        return _alternatives(groups[0])

    named = [f"{names[name]}: {expansion(name)}" for name in rules]
    return "\n".join([*lines, *named])


def _alternatives(terms: list[str]) -> str:
    return " | ".join(choice.strip() or '""' for choice in " ".join(terms).split("|"))
