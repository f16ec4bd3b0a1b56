"""The real llama-server and the real Ollama, on a tiny model whose answers never end by themselves.

The model has a token for each byte. It writes letters, each of which depends only on its position.
"""

import os

import numpy as np
from gguf import TokenType
from helpers import free_port

from benchmarks.harness import upstream_servers
from benchmarks.synthetic_models.gguf_writer import CHATML, byte_vocabulary
from benchmarks.synthetic_models.scripted_model import write_scripted_model

CONTEXT_TOKENS = 8192


def write_alphabet_model(folder):
    path = folder / "tiny.gguf"
    vocabulary = byte_vocabulary([("<|im_start|>", TokenType.CONTROL)])
    letters = 3 + ord("a") + np.arange(CONTEXT_TOKENS) % 26
    return path if path.exists() else write_scripted_model(path, vocabulary, CHATML, letters)


def start_llama_server(folder, *flags, model=None, slots=2):
    """Starts llama-server with a model named "tiny". LLAMA_SERVER names another build to test."""
    flags = ["--alias", "tiny", "--threads", 1, "--parallel", slots, "--no-warmup", *flags]
    server = upstream_servers.llama_server(
        model or write_alphabet_model(folder),
        folder,
        *("--ctx-size", slots * CONTEXT_TOKENS, "--threads-http", 16, *flags),
        port=free_port() if "PYTEST_XDIST_WORKER" in os.environ else 0,
        program=os.environ.get("LLAMA_SERVER"),
    )
    return server.start()


def start_ollama(folder, models=("tiny",), slots=2, port=0, **variables):
    """Starts Ollama with these names for the tiny model. Only an `isolated` test can call this."""
    server = upstream_servers.ollama(folder, port, OLLAMA_NUM_PARALLEL=slots, **variables).start()
    for name in models:
        add_ollama_model(server, name, write_alphabet_model(folder))
    return server


def add_ollama_model(server, name, weights):
    parameters = {"num_thread": 1, "num_ctx": CONTEXT_TOKENS, "temperature": 0}
    upstream_servers.create_ollama_model(server.url, name, weights, parameters)
