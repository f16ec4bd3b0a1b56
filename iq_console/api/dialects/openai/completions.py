"""`/v1/completions`: a raw prompt, with no template."""

from __future__ import annotations

from functools import partial

from iq_console.api.bodies import MAX_ANSWERS, decode, refuse_if_vast
from iq_console.api.dialects.openai.choices import Choices, joined
from iq_console.api.dialects.openai.common import Common, TopLogprobs
from iq_console.api.errors import ApiError, unsupported
from iq_console.api.generation import Delta, Generation, Wanted
from iq_console.api.reply import Json, Parsed
from iq_console.api.threads import key_of
from scheduler.predictors.cues import Question
from scheduler.serving.catalog import Catalog
from scheduler.task import Caller, Conversation, Task

_REFUSED = {
    "suffix": "write the model's own fill-in-the-middle markers into `prompt`.",
    "response_format": "use /v1/chat/completions.",
}


class _Body(Common, kw_only=True):
    prompt: str | list[str | int | list[int]]
    logprobs: TopLogprobs | None = None
    echo: bool = False
    best_of: int = 1


def _invalid(problem: str) -> ApiError:
    return ApiError(400, f"Invalid `prompt`: {problem}.", "invalid_value", "prompt")


def parse(raw: bytearray, catalog: Catalog, caller: Caller) -> Parsed:
    body = decode(raw, _Body, _REFUSED)
    listing = catalog.find(body.model)
    codec, context = listing.codec, listing.context_tokens
    if body.best_of > body.n:
        raise unsupported("best_of", "ask for `n` answers and choose among them.")
    if body.echo and body.logprobs is not None:
        raise unsupported("echo", "the prompt's own logprobs are not computed.")
    items = [body.prompt] if isinstance(body.prompt, str) else body.prompt
    ids = [item for item in items if isinstance(item, int)]
    inputs = [ids] if ids else [item for item in items if not isinstance(item, int)]
    if ids and len(ids) < len(items):
        raise _invalid("it mixes tokens with prompts")
    if not 0 < len(inputs) * body.n <= MAX_ANSWERS:
        raise _invalid(f"prompts times `n` must be from 1 to {MAX_ANSWERS}")
    sampling = body.sampling(codec, body.logprobs)
    tasks, texts = [], []
    for item in inputs:
        refuse_if_vast(len(item), context, "prompt")
        if isinstance(item, str):
            text, tokens = item, codec.encode(item)
        elif all(0 <= token < len(codec.pieces) for token in item):
            text, tokens = b"".join(codec.pieces[t] for t in item).decode(errors="replace"), item
        else:
            raise _invalid(f"it has a token outside 0 to {len(codec.pieces) - 1}")
        question = Question.of([{"role": "user", "content": text}], max_tokens=body.cap)
        question = question.asked(len(tokens), caller.tenant)
        tasks += body.answers(
            Task(
                model=listing.name,
                caller=caller,
                tokens=tokens,
                question=question,
                sampling=sampling,
                conversation=Conversation(key=key_of(body.prompt_cache_key)),
            )
        )
        texts += [text] * body.n
        if len(tokens) > context:
            break  # the request will be refused, so the rest need no tokenizing
    return Wanted(tasks, "cmpl-", body.n), partial(_Completions, body, texts)


class _Completions(Choices):
    whole_object = chunk_object = "text_completion"

    def __init__(self, body: _Body, prompts: list[str], generation: Generation) -> None:
        super().__init__(body, generation)
        self._logprobs = body.logprobs is not None
        self._echoes = dict(enumerate(prompts)) if body.echo else {}
        self._offsets = [len(prompt) for prompt in prompts]

    def choice(self, delta: Delta, streamed: bool) -> Json:
        return {
            "index": delta.index,
            "text": self._echoes.pop(delta.index, "") + joined(delta.parts, "content"),
            "logprobs": self._logprobs_of(delta) if self._logprobs else None,
            "finish_reason": delta.finish,
        }

    def _logprobs_of(self, delta: Delta) -> Json:
        def text(token: int) -> str:
            return self.generation.pieces[token].decode(errors="replace")

        shown = [entry for entry in delta.logprobs if text(entry.token)]
        offsets = []
        for entry in shown:
            offsets.append(self._offsets[delta.index])
            self._offsets[delta.index] += len(text(entry.token))
        return {
            "tokens": [text(entry.token) for entry in shown],
            "token_logprobs": [entry.logprob for entry in shown],
            "top_logprobs": [{text(token): value for token, value in e.top} for e in shown],
            "text_offset": offsets,
        }
