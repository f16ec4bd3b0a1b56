"""`/v1/completions`: a raw prompt, with no template."""

from __future__ import annotations

from functools import partial

from iq_console.api.dialects.openai.choices import Choices, ChoicesBody
from iq_console.api.dialects.openai.embeddings import TextsOrTokens, inputs_of
from iq_console.api.endpoint import Json, PreparedRequest, RequestContext
from iq_console.api.errors import invalid, unsupported
from iq_console.api.generation import Delta, Generation
from iq_console.api.http.chunked_json import raw_json
from iq_console.api.http.json_decoding import decode_body
from iq_console.api.output.answer_parser import join_text
from iq_console.api.prompts.raw_prompt import (
    InfillInput,
    build_infill_prompt,
    build_raw_generation,
    tokenize_raw_prompts,
)
from iq_console.api.prompts.sampling_params import TopLogprobs
from iq_console.api.prompts.unsupported_params import UNSUPPORTED_WITH_RAW_PROMPT


class _Body(ChoicesBody, kw_only=True):
    refusals = ChoicesBody.refusals | UNSUPPORTED_WITH_RAW_PROMPT

    prompt: TextsOrTokens
    suffix: str = ""
    logprobs: TopLogprobs | None = None
    echo: bool = False
    add_special_tokens: bool = True


def create(asked: RequestContext) -> PreparedRequest:
    body = decode_body(asked.body, _Body)
    body.json_schema = body.json_schema or None
    body.logprobs = body.n_probs or body.logprobs
    served_model = asked.service.catalog.find(
        body.model, supports=lambda one: one.fim or not body.suffix
    )
    given = inputs_of(body.prompt, "prompt")
    if body.echo and body.logprobs is not None:
        raise unsupported("echo", "the prompt's own logprobs are not computed.")
    if body.suffix and len(given) != 1:
        raise invalid("suffix", "it goes with one prompt")
    prompts = (
        [build_infill_prompt(InfillInput(given[0], body.suffix), served_model, "suffix")]
        if body.suffix
        else tokenize_raw_prompts(given, body.n, served_model, body.add_special_tokens)
    )
    sampling = body.sampling(served_model.codec, body.logprobs)
    wanted = build_raw_generation(prompts, body, sampling, served_model, asked.caller, "cmpl-")
    texts = [prompt.text for prompt in prompts for _ in range(body.n)]
    return PreparedRequest(
        wanted, partial(_Completions, body, texts, not asked.request.url.path.startswith("/v1"))
    )


class _Completions(Choices):
    whole_object = chunk_object = "text_completion"

    def __init__(
        self, body: _Body, prompts: list[str], native_too: bool, generation: Generation
    ) -> None:
        super().__init__(body, generation)
        self._logprobs = body.logprobs is not None
        self._native_too = native_too
        self._echoes = dict(enumerate(prompts)) if body.echo else {}
        self._offsets = [len(prompt) for prompt in prompts]

    def envelope(self, kind: str, choices: list[Json]) -> Json:
        """Without /v1 it is llama-server's native route, so it has that one's main fields too."""
        fields = super().envelope(kind, choices)
        if self._native_too and choices:
            fields |= {"content": choices[0]["text"], "stop": bool(choices[0]["finish_reason"])}
        return fields

    def choice(self, delta: Delta, streamed: bool) -> Json:
        return {
            "index": delta.index,
            "text": self._echoes.pop(delta.index, "") + join_text(delta.parts, "content"),
            "logprobs": self._logprobs_of(delta) if self._logprobs else None,
            "finish_reason": delta.finish,
            **self.token_ids(delta.index),
        }

    def _logprobs_of(self, delta: Delta) -> Json:
        text = partial(self.generation.token_name, as_id=False)
        name = partial(self.generation.token_name, as_id=self.names_by_id)
        shown = [entry for entry in delta.logprobs if self.shows_every_token or text(entry.token)]
        offsets = []
        for entry in shown:
            offsets.append(self._offsets[delta.index])
            self._offsets[delta.index] += len(text(entry.token))
        return {
            "tokens": [name(entry.token) for entry in shown],
            "token_logprobs": [entry.logprob for entry in shown],
            "top_logprobs": [
                raw_json({name(token): value for token, value in (*entry.top, entry[:2])})
                for entry in shown
            ],
            "text_offset": offsets,
        }
