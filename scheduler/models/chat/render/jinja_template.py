"""Runs a chat template, which is a stranger's program, in a sandbox."""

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

MAX_TEMPLATE_CHARS = 1 << 20
_GENERATION_TAG = re.compile(r"\{%(-?)\s*(end)?generation\s*(-?)%\}")


class TemplateError(Exception):
    pass


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    """Jinja's own filter escapes HTML, which no model was trained on."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


class _Sandbox(SandboxedEnvironment):
    """Templates may change lists, so each gets its own copy of a chat."""

    intercepted_binops = frozenset("+")

    def call_binop(self, context: Any, operator: str, left: Any, right: Any) -> Any:
        """Many add a call's arguments, or a schema's default, to text without converting it."""
        if isinstance(left, str) and isinstance(right, dict | list | int | float | None):
            right = _to_json(right)
        return left + right


class JinjaTemplate:
    def __init__(self, source: str, repairs: Mapping[str, str]) -> None:
        environment = _Sandbox(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        environment.filters.update(tojson=_to_json, from_json=json.loads)
        environment.globals.update(
            raise_exception=_refuse, strftime_now=lambda form: datetime.now().strftime(form)
        )
        # The tag marks text for training. A comment trims the same whitespace.
        source = _GENERATION_TAG.sub(r"{#\1 \3#}", source)
        for pattern, replacement in repairs.items():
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
        except Exception as error:  # a template is a program, and can raise anything
            raise TemplateError(str(error)[:300]) from None


def read_template_file(path: Path | None) -> str | None:
    """The file that `--chat-template` names."""
    if path is None:
        return None
    with open_text(path) as file:
        source = file.read(MAX_TEMPLATE_CHARS + 1)
    fix = "Give --chat-template a Jinja file, such as a model's chat_template.jinja."
    if len(source) > MAX_TEMPLATE_CHARS:
        raise InferQueueError(f"{path} is over {MAX_TEMPLATE_CHARS:,} characters. {fix}")
    if "messages" not in source:
        raise InferQueueError(f"{path} is not a chat template: it never reads `messages`. {fix}")
    if re.match(r'\s*\{\s*"', source):
        raise InferQueueError(f"{path} is JSON. Save its chat_template as a text file. {fix}")
    try:
        JinjaTemplate(source, {})
    except TemplateError as error:
        raise InferQueueError(f"{path} does not parse as a template: {error} {fix}") from None
    return source
