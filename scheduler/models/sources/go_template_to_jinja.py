"""Translates the Go template of an Ollama Modelfile into a Jinja chat template.

It covers what people write by hand: text, `if`, `with`, `range`, variables, comparisons, and the
fields System, Prompt, Response and Messages. It rejects anything else, such as tools and thinking.
"""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from itertools import count

from scheduler.models.chat.render.jinja_template import JinjaTemplate, TemplateError

_BAD_SYNTAX = "syntax that is not understood"
_STRING = r'"(?:[^"\\]|\\.)*"'
_ACTION_BODY = rf'/\*[\s\S]*?\*/|(?:{_STRING}|[^"])*?'
# An action is Go's {{ ... }}. With "{{- " or " -}}", the whitespace beside it is matched too.
_ACTION = re.compile(rf"(?:\s*\{{\{{-\s|\{{\{{)({_ACTION_BODY})(?:\s-\}}\}}\s*|\}}\}})")
_WORD = re.compile(rf"{_STRING}|[()]|[^\s()]+")
_VARIABLE = re.compile(r"\$\w+")
_OPERATORS = {
    "eq": "==",
    "ne": "!=",
    "lt": "<",
    "le": "<=",
    "gt": ">",
    "ge": ">=",
    "and": "and",
    "or": "or",
}
_FUNCTIONS = (*_OPERATORS, "not", "len", "slice", "index")
_FIELDS = {"System", "Prompt", "Response", "Messages", "Role", "Content"}
# This Jinja sets up `root` and `dot`, which stand for Go's `$` and `.`. As in Ollama, `.System` is
# all the system messages joined together.
_PROLOGUE = (
    "{% set ns = namespace(system='', prompt='') %}"
    "{% set system = messages | selectattr('role', '==', 'system') | map(attribute='content') %}"
    "{% set root = {'system': system | join('\\n\\n'), 'messages': messages} %}"
    "{% set dot = root %}"
)
# Ollama runs a template that lacks `.Messages` once for each exchange, and cuts the last run off at
# `.Response`. Here `.Response` is followed by the marker `cut`, at which the last run is split.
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
    """A Go template cannot be translated. The message names the part that is not supported."""


def to_jinja(template: str) -> str:
    """Returns a Jinja chat template that renders the same prompts as Ollama does with a Go one."""
    try:
        body = "".join(_Translator().statements(template))
        if ".Messages" in template:
            source = _PROLOGUE + body
        else:
            if ".Response" not in template:
                body += _RESPONSE
            turn = "{% macro turn(root) %}{% set dot = root %}" + body + "{% endmacro %}"
            source = _PROLOGUE + _CUT + turn + _EACH_TURN
        JinjaTemplate(source, {}).render({"messages": [{"role": "user", "content": "Hello"}]})
    except (IndexError, RecursionError, ValueError, TemplateError):
        raise UnsupportedTemplateError(_BAD_SYNTAX) from None
    return source


class _Translator:
    """Translates the actions of one Go template, and tracks its open blocks and its variables.

    Go and Jinja scope variables differently, so each Go declaration gets a Jinja name of its own.
    """

    def __init__(self) -> None:
        self._blocks: list[str] = []  # These are the keywords of the blocks that are open.
        # Each open block maps Go's variables to Jinja expressions. The key "" is Go's dot.
        self._scopes: list[dict[str, str]] = [{"": "dot", "$": "root"}]
        self._numbers = count()

    def statements(self, template: str) -> Iterator[str]:
        """Yields the Jinja for each text and each action of a Go template, in order."""
        for index, part in enumerate(_ACTION.split(template)):
            is_text = index % 2 == 0
            if is_text:
                if "{{" in part:
                    raise UnsupportedTemplateError(_BAD_SYNTAX)
                if part:
                    yield f"{{{{ {json.dumps(part, ensure_ascii=False)} }}}}"
            elif not part.lstrip().startswith("/*"):
                yield self._action(_WORD.findall(part))

    def _action(self, words: list[str]) -> str:
        """Translates one Go {{ ... }} action, such as `if` or `range`, to a Jinja tag."""
        match words:
            case ["if" | "with" as keyword, *rest]:
                condition = self._expression(rest)
                self._open("if", {"": condition} if keyword == "with" else {})
                return f"{{% if {condition} %}}"
            case ["else", "if", *rest] if self._blocks[-1] == "if":
                self._scopes[-1] = {}
                return f"{{% elif {self._expression(rest)} %}}"
            case ["else"] if self._blocks:
                self._scopes[-1] = {}
                return "{% else %}"
            case [".Response"]:
                return _RESPONSE
            case ["end"]:
                self._scopes.pop()
                return f"{{% end{self._blocks.pop()} %}}"
            case ["continue" | "break" as jump] if "for" in self._blocks:
                return f"{{% {jump} %}}"
            case ["range", *rest]:
                return self._range(rest)
            case [name, ":=", *rest]:
                return self._declare(name, self._expression(rest))
            case [name, "=", *rest] if _VARIABLE.fullmatch(name):
                return f"{{% set {self._operand(name)} = {self._expression(rest)} %}}"
        return f"{{{{ {self._expression(words)} }}}}"

    def _range(self, words: list[str]) -> str:
        """Translates `range $index, $item := items`, in which the variables are optional."""
        names: list[str] = []
        if ":=" in words:
            assign = words.index(":=")
            names = "".join(words[:assign]).split(",")
            words = words[assign + 1 :]
        items = self._expression(words)
        self._open("for", {"": "dot"})
        values = zip(reversed(names), ("dot", "loop.index0"), strict=False)
        declarations = "".join(self._declare(name, value) for name, value in values)
        return f"{{% for dot in {items} %}}{declarations}"

    def _open(self, keyword: str, scope: dict[str, str]) -> None:
        self._blocks.append(keyword)
        self._scopes.append(scope)

    def _declare(self, name: str, value: str) -> str:
        if not _VARIABLE.fullmatch(name):
            raise UnsupportedTemplateError(_BAD_SYNTAX)
        variable = f"ns.go_{next(self._numbers)}"
        self._scopes[-1][name] = variable
        return f"{{% set {variable} = {value} %}}"

    def _expression(self, words: list[str]) -> str:
        """Translates a Go expression to Jinja, consuming `words` to their end or a closing ")"."""
        function = words.pop(0) if words[0] in _FUNCTIONS else ""
        arguments = []
        while words and (word := words.pop(0)) != ")":
            arguments.append(self._expression(words) if word == "(" else self._operand(word))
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

    def _operand(self, word: str) -> str:
        """Translates a Go literal, or a variable or field such as `$message.Content`."""
        if re.fullmatch(rf"{_STRING}|\d+|true|false", word):
            return word
        owner, *fields = ("" if word == "." else word).split(".")
        start = next((scope[owner] for scope in reversed(self._scopes) if owner in scope), None)
        if start is None or not _FIELDS.issuperset(fields):
            raise UnsupportedTemplateError(f"`{word[:40]}`")
        return ".".join([start, *map(str.lower, fields)])
