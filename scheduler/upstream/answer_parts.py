"""Declares the fields that are read of an upstream's answers, in all five APIs at once.

The decoder skips every other field without building it, such as embeddings and log-probabilities.
"""

from __future__ import annotations

from typing import Any

from msgspec import Raw, Struct


class Counts(Struct, gc=False):
    """Has the fields of any API's `usage`, and of llama-server's `timings`."""

    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    total_tokens: int | None = None
    input_tokens: int | None = None
    output_tokens: int | None = None
    cache_read_input_tokens: int | None = None
    cache_creation_input_tokens: int | None = None
    prompt_tokens_details: Counts | None = None
    input_tokens_details: Counts | None = None
    cached_tokens: int | None = None
    prompt_n: int | None = None
    cache_n: int | None = None
    predicted_n: int | None = None


class Part(Struct, gc=False):
    """Has the fields that we read of any API's answer, chunk, choice, message or content block."""

    id: Raw = Raw()
    model: Raw = Raw()
    type: Any = None
    object: Any = None
    index: int | None = None
    error: Any = None
    choices: list[Part] | None = None
    delta: Part | str | None = None
    message: Part | str | None = None
    response: Part | str | None = None
    content: list[Part] | str | None = None
    output: list[Part] | str | None = None
    content_block: Part | None = None
    item: Part | None = None
    tool_calls: list[Part] | None = None
    function: Part | None = None
    text: Any = None
    thinking: Any = None
    reasoning: Any = None
    reasoning_content: Any = None
    partial_json: Any = None
    arguments: Any = None
    finish_reason: Any = None
    stop_reason: Any = None
    done_reason: Any = None
    stop_type: Any = None
    status: Any = None
    done: Any = None
    stop: Any = None
    usage: Counts | None = None
    meta_info: Counts | None = None
    timings: Counts | None = None
    prompt_eval_count: int | None = None
    eval_count: int | None = None
    tokens_evaluated: int | None = None
    tokens_predicted: int | None = None
