"""The APIs that clients can speak, with one package each: OpenAI, Anthropic, Ollama, llama-server.

Each package's `routes.py` defines its `Dialect` and lists its endpoints. An endpoint parses its
request into the shared forms of `prompts/`, and has a formatter for the response. The formatters
share `logprobs_and_timings.py` and `embedding_formatter.py`.
"""

from __future__ import annotations

from starlette.datastructures import Headers

from iq_console.api.dialect_interface import Dialect
from iq_console.api.dialects.anthropic.routes import ANTHROPIC
from iq_console.api.dialects.llama_server.routes import LLAMA_SERVER
from iq_console.api.dialects.ollama.routes import OLLAMA
from iq_console.api.dialects.openai.routes import OPENAI

# OpenAI's dialect is last, because it matches every request.
DIALECTS = (ANTHROPIC, OLLAMA, LLAMA_SERVER, OPENAI)


def find_dialect(path: str, headers: Headers) -> Dialect:
    return next(dialect for dialect in DIALECTS if dialect.matches(path, headers))
