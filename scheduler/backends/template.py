"""Renders a model's chat template so that control strings in people's text stay text."""

from __future__ import annotations

import json
import re
import secrets
from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Any, NoReturn

import jinja2
from jinja2.sandbox import ImmutableSandboxedEnvironment

from scheduler.backends.engine import Message
from scheduler.errors import RequestError

_GENERATION_TAG = re.compile(r"\{%-?\s*(?:end)?generation\s*-?%\}")


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    """Jinja's own filter escapes HTML, which no model was trained on."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


class ChatTemplate:
    def __init__(self, source: str, controls: Mapping[str, int], bos: str, eos: str) -> None:
        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        environment.filters["tojson"] = _to_json
        environment.globals.update(
            raise_exception=_refuse,
            strftime_now=lambda form: datetime.now().strftime(form),
            bos_token=bos,
            eos_token=eos,
        )
        self._template = environment.from_string(_GENERATION_TAG.sub("", source))
        self._controls = controls
        longest_first = sorted(controls, key=len, reverse=True)
        self._control = re.compile(f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})")

    def render(
        self, messages: Sequence[Message], variables: Mapping[str, Any]
    ) -> str | list[str | int]:
        """The prompt, if every control string in it is the template's own.

        Otherwise its spans: ids for the template's control tokens, and plain text between them.
        """
        nonce = secrets.token_hex(8)
        hidden: dict[str, str] = {}

        def hide(value: Any) -> Any:
            if isinstance(value, str):
                return self._control.sub(
                    lambda found: hidden.setdefault(found[0], f"{nonce}x{len(hidden)}x"), value
                )
            if isinstance(value, Mapping):
                return {hide(key): hide(item) for key, item in value.items()}
            return [hide(item) for item in value] if isinstance(value, list | tuple) else value

        try:
            text = self._template.render(
                hide({**variables, "messages": messages, "add_generation_prompt": True})
            )
        except Exception as error:  # a template is a program, and can raise anything
            raise RequestError(
                f"The model's chat template refused these messages: {error}", "messages"
            ) from None
        if not hidden:
            return text
        originals = list(hidden)
        placeholder = re.compile(rf"{nonce}x(\d+)x")
        return [
            self._controls[span] if i % 2 else placeholder.sub(lambda m: originals[int(m[1])], span)
            for i, span in enumerate(self._control.split(text))
        ]
