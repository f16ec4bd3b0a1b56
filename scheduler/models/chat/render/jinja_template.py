"""Compiles and runs a Jinja chat template in a sandbox, since it comes from an untrusted file."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping
from datetime import datetime
from pathlib import Path
from typing import Any, NoReturn

import jinja2
from jinja2.sandbox import SandboxedEnvironment

from scheduler.errors import InferQueueError
from scheduler.text_file_reader import open_text

_MAX_TEMPLATE_CHARS = 1 << 20
_MAX_ERROR_CHARS = 300
# Hugging Face's {% generation %} tag marks text for training, and is not part of Jinja.
_GENERATION_TAG = re.compile(r"\{%(-?)\s*(end)?generation\s*(-?)%\}")


class TemplateError(Exception):
    """A chat template failed to compile, raised an error, or would drop a part of the chat."""


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    """Replaces Jinja's `tojson` filter, whose HTML escapes no model was trained on."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


class _Sandbox(SandboxedEnvironment):
    """Jinja's sandbox, in which `string + value` JSON-encodes the value instead of raising.

    It is not the immutable sandbox, because templates modify lists. Each render is given its own
    copy of the chat.
    """

    intercepted_binops = frozenset("+")

    def call_binop(self, context: Any, operator: str, left: Any, right: Any) -> Any:
        # Many templates add a call's arguments, or a schema's default, to a string as they are.
        if isinstance(left, str) and isinstance(right, dict | list | int | float | None):
            right = _to_json(right)
        return left + right


class JinjaTemplate:
    """A compiled chat template, with the functions and filters that Hugging Face provides.

    `patches` are regular expressions and their replacements, which are applied to the source first.
    """

    def __init__(self, source: str, patches: Mapping[str, str]) -> None:
        environment = _Sandbox(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        environment.filters.update(tojson=_to_json, from_json=json.loads)
        environment.globals.update(
            raise_exception=_raise_exception,
            strftime_now=lambda format: datetime.now().strftime(format),
        )
        # A comment in place of the tag trims the same whitespace.
        source = _GENERATION_TAG.sub(r"{#\1 \3#}", source)
        for pattern, replacement in patches.items():
            source = re.sub(pattern, replacement, source)
        try:
            self._template = environment.from_string(source)
        except jinja2.TemplateSyntaxError as error:
            raise TemplateError(f"line {error.lineno}: {error.message}") from None
        except (RecursionError, SyntaxError):
            raise TemplateError("it nests too deeply") from None

    def render(self, variables: Mapping[str, Any]) -> str:
        try:
            return self._template.render(variables)
        except Exception as error:  # A template is a program, so it can raise anything.
            raise TemplateError(str(error)[:_MAX_ERROR_CHARS]) from None


def read_template_file(path: Path | None) -> str | None:
    """Reads the file that `--chat-template` names, and checks that it is a Jinja chat template."""
    if path is None:
        return None
    with open_text(path) as file:
        source = file.read(_MAX_TEMPLATE_CHARS + 1)
    fix = "Give --chat-template a Jinja file, such as a model's chat_template.jinja."
    if len(source) > _MAX_TEMPLATE_CHARS:
        raise InferQueueError(f"{path} is over {_MAX_TEMPLATE_CHARS:,} characters. {fix}")
    if "messages" not in source:
        raise InferQueueError(f"{path} is not a chat template: it never reads `messages`. {fix}")
    if re.match(r'\s*\{\s*"', source):
        raise InferQueueError(f"{path} is JSON. Save its chat_template as a text file. {fix}")
    try:
        JinjaTemplate(source, {})
    except TemplateError as error:
        raise InferQueueError(f"{path} does not parse as a template: {error} {fix}") from None
    return source
