"""Translates a Modelfile's Go template into a Jinja chat template.

It covers what people write by hand: text, `if`, `range`, variables, comparisons, and the fields
System, Prompt, Response and Messages. It refuses anything else, such as tools and thinking.
"""

from __future__ import annotations

import json
import re
from collections.abc import Iterator

from scheduler.models.chat.template import Template, TemplateError

_BAD_SYNTAX = "syntax that is not understood"
_STRING = r'"(?:[^"\\]|\\.)*"'
_ACTION = re.compile(rf'(?:\s*\{{\{{-\s|\{{\{{)((?:{_STRING}|[^"])*?)(?:\s-\}}\}}\s*|\}}\}})')
_WORD = re.compile(rf"{_STRING}|[()]|[^\s()]+")
_OPERATORS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
_OPERATORS |= {"and": "and", "or": "or"}
_FIELDS = {"System", "Prompt", "Response", "Messages", "Role", "Content"}
# Ollama joins the system messages into `.System`. The root's fields are undefined in a message.
_ROOT = (
    "{% set ns = namespace(system='', prompt='') %}"
    "{% set system = messages | selectattr('role', '==', 'system') | map(attribute='content') %}"
    "{% set root = {'system': system | join('\\n\\n'), 'messages': messages} %}"
    "{% set dot = root %}"
)
# Ollama runs a template without `.Messages` once for each turn, and ends the last at `.Response`.
_EACH_TURN = (
    "{% for message in messages %}"
    "{% if message.role == 'system' %}{% set ns.system = message.content %}"
    "{% elif message.role == 'user' %}{% set ns.prompt = message.content %}"
    "{% else %}{{ turn({'system': ns.system, 'prompt': ns.prompt, 'response': message.content}) }}"
    "{% set ns.system = '' %}{% set ns.prompt = '' %}{% endif %}"
    "{% endfor %}"
    "{% if ns.prompt or messages[-1].role != 'assistant' %}"
    "{{ turn({'system': ns.system, 'prompt': ns.prompt, 'cut': cut}).split(cut)[0] }}"
    "{% endif %}"
)
_CUT = "{% set cut = '\\x00response\\x00' %}"
_RESPONSE = "{{ root.response }}{{ root.cut }}"


class UnsupportedTemplateError(Exception):
    """Its message is the part of the template that cannot be translated."""


def to_jinja(template: str) -> str:
    try:
        body = "".join(_statements(template))
        if ".Messages" in template:
            source = _ROOT + body
        else:
            body += "" if ".Response" in template else _RESPONSE
            turn = "{% macro turn(root) %}{% set dot = root %}" + body + "{% endmacro %}"
            source = _ROOT + _CUT + turn + _EACH_TURN
        Template(source, {}).render({"messages": [{"role": "user", "content": "Hello"}]})
    except (IndexError, RecursionError, ValueError, TemplateError):
        raise UnsupportedTemplateError(_BAD_SYNTAX) from None
    return source


def _statements(template: str) -> Iterator[str]:
    blocks: list[str] = []
    for number, part in enumerate(_ACTION.split(template)):
        if number % 2 == 0:
            yield f"{{{{ {json.dumps(part, ensure_ascii=False)} }}}}" if part else ""
        elif not part.lstrip().startswith("/*"):
            yield _action(_WORD.findall(part), blocks)


def _action(words: list[str], blocks: list[str]) -> str:
    """`blocks` holds the Jinja tags that are open."""
    match words:
        case ["if", *condition]:
            blocks.append("if")
            return f"{{% if {_expression(condition)} %}}"
        case ["else", "if", *condition] if blocks[-1] == "if":
            return f"{{% elif {_expression(condition)} %}}"
        case ["else"] if blocks:
            return "{% else %}"
        case [".Response"]:
            return _RESPONSE
        case ["end"]:
            return f"{{% end{blocks.pop()} %}}"
        case ["continue" | "break" as jump] if "for" in blocks:
            return f"{{% {jump} %}}"
        case ["range", *rest]:
            blocks.append("for")
            start = rest.index(":=") + 1 if ":=" in rest else 0
            names = "".join(rest[:start]).removesuffix(":=").split(",") if start else []
            values = zip(reversed(names), ("dot", "loop.index0"), strict=False)
            variables = "".join(f"{{% set {_operand(name)} = {value} %}}" for name, value in values)
            return f"{{% for dot in {_expression(rest[start:])} %}}{variables}"
        case [name, ":=" | "=", *value] if re.fullmatch(r"\$\w+", name):
            return f"{{% set {_operand(name)} = {_expression(value)} %}}"
    return f"{{{{ {_expression(words)} }}}}"


def _expression(words: list[str]) -> str:
    """Takes words off the list, up to its end or a closing bracket."""
    function = words.pop(0) if words[0] in (*_OPERATORS, "not", "len", "slice", "index") else ""
    arguments = []
    while words and (word := words.pop(0)) != ")":
        arguments.append(_expression(words) if word == "(" else _operand(word))
    match function, arguments:
        case "", [only]:
            return only
        case "not", [only]:
            return f"(not {only})"
        case "len", [only]:
            return f"({only} | length)"
        case "index", [items, index]:
            return f"{items}[{index}]"
        case "slice", [items, start]:
            return f"{items}[{start}:]"
        case "eq", [first, _, _, *_]:
            return f"({first} in [{', '.join(arguments[1:])}])"
        case _, [_, _, *_] if function in _OPERATORS:
            return "(" + f" {_OPERATORS[function]} ".join(arguments) + ")"
    raise UnsupportedTemplateError(_BAD_SYNTAX)


def _operand(word: str) -> str:
    if re.fullmatch(rf"{_STRING}|\d+|true|false", word):
        return word
    owner, *fields = ("" if word == "." else word).split(".")
    if not (re.fullmatch(r"(\$\w*)?", owner, re.ASCII) and _FIELDS.issuperset(fields)):
        raise UnsupportedTemplateError(f"`{word[:40]}`")
    start = {"": "dot", "$": "root"}.get(owner, f"ns.go_{owner[1:]}")
    return ".".join([start, *map(str.lower, fields)])
