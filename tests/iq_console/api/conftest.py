"""Fixtures for the tests of the HTTP API."""

import pytest
from helpers import start_server, stop_server

from benchmarks.synthetic_models.architectures import full_attention, write_random_model


@pytest.fixture(scope="module")
def mock_server(tmp_path_factory):
    """A server on the mock model and without keys, shared by a file's tests."""
    server = start_server(state_dir=tmp_path_factory.mktemp("mock"))
    yield server
    stop_server(server)


@pytest.fixture(scope="module")
def tiny_server(tmp_path_factory):
    """Like `server`, but on a tiny llama.cpp model with random weights, which starts far sooner."""
    folder = tmp_path_factory.mktemp("tiny")
    no_bos_token = {"tokenizer.ggml.add_bos_token": False}
    model = write_random_model(folder / "tiny.gguf", full_attention(), no_bos_token)
    server = start_server(
        str(model), kv_tokens=1024, max_output_tokens=120, state_dir=folder / "state"
    )
    yield server
    stop_server(server)
