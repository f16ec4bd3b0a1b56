"""Counts an answer's tokens: by its text at first, and then by what the upstream says."""

from __future__ import annotations

import math

from scheduler.core.events import UpstreamUsage
from scheduler.upstream.answer_parts import Counts, Part
from scheduler.upstream.routes import Route
from scheduler.upstream.server_info import UpstreamKind

_CHARS_PER_TOKEN = 4
# A stream's chunk is taken to be one token if its text is no longer than this.
_MAX_TOKEN_CHARS = 16
_MAX_COUNT = 2**31


class TokenCounts:
    """The counts of one request, which may have several prompts and several answers to each."""

    def __init__(self, route: Route, kind: UpstreamKind, inputs: int, answers: int) -> None:
        self._route = route
        self._kind = kind
        self._answers = answers
        self._answers_per_prompt = answers // inputs
        # llama-server counts each answer apart. The others give totals, which are kept as answer 0.
        self._is_by_answer = kind == "llama-server" and route.kind == "generates"
        self._estimated = 0
        self._prompt: dict[int, int] = {}
        self._cached: dict[int, int] = {}
        self._output: dict[int, int] = {}

    def add_text(self, text: str | bytes, is_one_chunk: bool) -> None:
        is_one_token = is_one_chunk and len(text) <= _MAX_TOKEN_CHARS
        self._estimated += 1 if is_one_token else math.ceil(len(text) / _CHARS_PER_TOKEN)

    def read(self, part: Part, usage: Counts | None, index: int) -> None:
        """Keeps the counts in a part of the answer, or of the list's item, with this index."""
        if part.type == "message_start" and self._kind == "Ollama":
            return  # Its count of the prompt is an estimate too.
        usage = usage or part.meta_info or Counts()
        timings = part.timings or Counts()
        prompt = usage.prompt_tokens or usage.input_tokens or 0
        if self._route.api == "anthropic" and usage.input_tokens is not None:
            prompt += usage.cache_read_input_tokens or 0
            prompt += usage.cache_creation_input_tokens or 0
        elif self._route.kind != "generates":
            prompt = prompt or usage.total_tokens or 0
        elif not prompt and timings.cache_n is not None:
            prompt = timings.cache_n + (timings.prompt_n or 0)
        prompt = part.prompt_eval_count or part.tokens_evaluated or prompt
        output = usage.completion_tokens or usage.output_tokens or part.eval_count
        output = output or part.tokens_predicted or timings.predicted_n or 0

        if len(part.choices or ()) > 1:
            # llama-server has merged its answers. Only its newer releases add up their counts.
            index = 0
            if self._is_by_answer and output != timings.predicted_n:
                self._output = dict.fromkeys(range(len(part.choices or ())), 0)
        elif not (self._is_by_answer or part.meta_info):
            index = 0
        # Some servers send 0 for a count that they do not know.
        if 0 < prompt < _MAX_COUNT:
            self._prompt[index] = prompt
        if 0 < output < _MAX_COUNT and part.type != "message_start":
            self._output[index] = output
        details = usage.prompt_tokens_details or usage.input_tokens_details or Counts()
        for cached in (timings.cache_n, details.cached_tokens, usage.cache_read_input_tokens):
            if cached is not None and cached >= (1 if self._kind == "Ollama" else 0):
                self._cached[index] = cached

    def output_tokens(self, is_complete: bool) -> int:
        counted = sum(self._output.values())
        return counted if self._is_output_known(is_complete) else max(counted, self._estimated)

    def usage(self, is_complete: bool) -> UpstreamUsage:
        indexes = list(self._prompt)
        if self._is_by_answer:
            # The answers to one prompt are numbered in a row, and each repeats that prompt's count.
            firsts = range(0, self._answers, self._answers_per_prompt)
            indexes = list(firsts) if all(index in self._prompt for index in firsts) else []
        prompt = sum(self._prompt[index] for index in indexes)
        cached = [self._cached[index] for index in indexes if index in self._cached]
        return UpstreamUsage(
            prompt_tokens=prompt or None,
            cached_tokens=min(prompt, sum(cached)) if cached else None,
            is_output_estimated=not self._is_output_known(is_complete),
        )

    def _is_output_known(self, is_complete: bool) -> bool:
        if self._route.kind != "generates":
            return True
        is_empty = bool(self._prompt) and not self._output and not self._estimated
        has_all = len(self._output) >= (self._answers if self._is_by_answer else 1)
        return is_complete and (has_all or is_empty)
