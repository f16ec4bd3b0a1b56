"""Formats the response fields that several APIs share: logprobs, timings and timestamps."""

from __future__ import annotations

from collections.abc import Sequence
from datetime import UTC, datetime
from typing import Any

from iq_console.api.http.json_encoding import Json, pre_encoded
from iq_console.api.submit_and_receive import Generation
from scheduler.core.step_plan import Logprob


def iso_timestamp(unix_s: float) -> str:
    return datetime.fromtimestamp(unix_s, UTC).isoformat().replace("+00:00", "Z")


def token_label(generation: Generation, token: int, as_id: bool = False) -> str:
    """Returns a token as log-probabilities show it: its text, or "token_id:N" as in vLLM."""
    if as_id:
        return f"token_id:{token}"
    return generation.token_pieces[token].decode(errors="replace")


def format_logprobs(
    generation: Generation,
    logprobs: Sequence[Logprob],
    include_textless: bool = False,
    as_ids: bool = False,
) -> list[Any]:
    """Returns log-probabilities in the format of OpenAI's chat completions.

    A token with no text, such as EOS, is left out unless `include_textless` is set. Each entry is
    returned as encoded JSON, because millions of small dicts would take seconds to garbage-collect.
    """
    pieces = generation.token_pieces

    def entry(token: int, logprob: float) -> Json:
        label = token_label(generation, token, as_ids)
        return {"token": label, "logprob": logprob, "bytes": list(pieces[token])}

    return [
        pre_encoded(entry(token, logprob) | {"top_logprobs": [entry(*other) for other in top]})
        for token, logprob, top in logprobs
        if include_textless or pieces[token]
    ]


def llama_server_timings(generation: Generation, index: int = 0) -> dict[str, float]:
    """Returns llama-server's `timings` for one answer so far. Time in the queue is not included."""
    progress = generation.progress[index]
    prefilled = len(generation.tasks[index].tokens) - progress.cached_tokens
    generated = len(progress.tokens)
    timings: dict[str, float] = {
        "cache_n": progress.cached_tokens,
        **_phase_timings("prompt", prefilled, prefilled, progress.prefill_s),
        # The first output token comes from the prefill, so it does not count in the decode rate.
        **_phase_timings("predicted", generated, generated - 1, progress.decode_s),
    }
    result = generation.results.get(index)
    if result is not None and result.drafts.drafted:
        timings["draft_n"] = result.drafts.drafted
        timings["draft_n_accepted"] = result.drafts.accepted
    return timings


def _phase_timings(phase: str, tokens: int, timed_tokens: int, seconds: float) -> dict[str, float]:
    has_rate = timed_tokens > 0 and seconds > 0
    return {
        f"{phase}_n": tokens,
        f"{phase}_ms": round(1000 * seconds, 3),
        f"{phase}_per_token_ms": round(1000 * seconds / timed_tokens, 3) if has_rate else 0.0,
        f"{phase}_per_second": round(timed_tokens / seconds, 3) if has_rate else 0.0,
    }
