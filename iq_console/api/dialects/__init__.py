"""One package for each protocol."""

from __future__ import annotations

from starlette.datastructures import Headers

from iq_console.api.dialect import Dialect
from iq_console.api.dialects.anthropic.routes import ANTHROPIC
from iq_console.api.dialects.llama.routes import LLAMA
from iq_console.api.dialects.ollama.routes import OLLAMA
from iq_console.api.dialects.openai.routes import OPENAI

DIALECTS = (ANTHROPIC, OLLAMA, LLAMA, OPENAI)  # the last claims whatever is left


def dialect_of(path: str, headers: Headers) -> Dialect:
    return next(dialect for dialect in DIALECTS if dialect.claims(path, headers))
