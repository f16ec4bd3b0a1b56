"""One package for each protocol."""

from __future__ import annotations

from starlette.datastructures import Headers

from iq_console.api.dialects.anthropic.routes import ANTHROPIC
from iq_console.api.dialects.llama_server.routes import LLAMA
from iq_console.api.dialects.ollama.routes import OLLAMA
from iq_console.api.dialects.openai.routes import OPENAI
from iq_console.api.endpoint import Dialect

DIALECTS = (ANTHROPIC, OLLAMA, LLAMA, OPENAI)  # the last claims whatever is left


def dialect_of(path: str, headers: Headers) -> Dialect:
    return next(dialect for dialect in DIALECTS if dialect.claims(path, headers))
