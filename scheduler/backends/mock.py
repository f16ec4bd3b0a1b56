"""The backend for `--model mock`, which needs no model.

Each step sleeps for as long as the cost model says that a GPU would take, and yields filler words.
"""

from __future__ import annotations

import random
import re
import time
import zlib
from array import array
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from scheduler.backends.interface import Codec, CompiledSampler, FimTokens, ModelCard
from scheduler.core.cost_model import GPU_PRIOR
from scheduler.core.events import ModelInfo, Source
from scheduler.core.settings import ModelKind, OffloadSize
from scheduler.core.step_plan import (
    ExportKV,
    KVPayload,
    Logprob,
    RequestOutput,
    StepPlan,
    StepResult,
)
from scheduler.errors import RequestError
from scheduler.models.chat.render.normalize_messages import Message
from scheduler.models.chat.render_and_parse import ChatFormat, SpecialVocabulary
from scheduler.models.image_decoding import Image
from scheduler.task import SamplingParams, Task

_FILLER = "this is mock filler text and no model wrote it".split()  # noqa: SIM905
_VOCABULARY_SIZE = 4096
# Output tokens count up to this and wrap around, at the end of a filler sentence.
_OUTPUT_CYCLE_TOKENS = 400 * len(_FILLER)
_RELOAD_S = 0.2
_ENDLESS_TOKENS = 1 << 30
_TEMPLATE = "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}assistant:"


class MockCodec:
    """A tokenizer that hashes words to token ids, and decodes every token as a filler word."""

    pieces: Sequence[bytes] = [
        f"{_FILLER[token % len(_FILLER)]} ".encode() for token in range(_VOCABULARY_SIZE)
    ]
    pieces_with_special = pieces
    bos_tokens: Sequence[int] = ()
    default_sampling = SamplingParams()
    card = ModelCard(template=_TEMPLATE)
    fim: FimTokens | None = None
    kind: ModelKind = "generates"
    supports_images = False
    text_affixes: tuple[Sequence[int], Sequence[int]] = ((), ())
    pair_affixes: Sequence[Sequence[int]] = ((), (), ())

    def __init__(self) -> None:
        self.chat = ChatFormat(_TEMPLATE, SpecialVocabulary())

    def encode(self, text: str) -> list[int]:
        words = re.findall(r"\w{1,8}|\S", text)
        return [zlib.crc32(word.encode()) % _VOCABULARY_SIZE for word in words] or [0]

    def encode_part(self, text: str, controls: bool) -> array[int]:
        return array("i", self.encode(text) if text else ())

    def encode_spans(self, spans: Sequence[str], scope: str | None = None) -> array[int]:
        return array("i", self.encode("".join(spans)))

    def encode_image(self, image: Image) -> array[int]:
        raise RequestError("The mock model reads no images.")

    def encode_continuation(self, text: str, scope: str | None = None) -> array[int]:
        return self.encode_part(text, controls=True)

    def encode_chat(
        self, messages: Sequence[Message], variables: Mapping[str, Any] | None = None
    ) -> list[int]:
        return self.encode_spans(self.chat.render(messages).spans).tolist()

    def compile_grammar(self, lark: str) -> CompiledSampler:
        raise RequestError("The mock model writes only filler. Load a real one with --model.")

    def prepare_sampling(self, sampling: SamplingParams) -> list[CompiledSampler]:
        return [self.compile_grammar(sampling.grammar)] if sampling.grammar else []


class _MockRequest(NamedTuple):
    prompt_tokens: int
    output_tokens: int
    sampling: SamplingParams


def _output_length(task: Task) -> int:
    """Draws a log-normal answer length, seeded so that the same prompt gets the same length."""
    sampling = task.sampling
    if sampling.forced_tokens:
        return sampling.forced_tokens
    if sampling.ignore_eos:
        return _ENDLESS_TOKENS
    natural_length = 1 + round(random.Random(sum(task.tokens)).lognormvariate(4.3, 0.9))
    return max(natural_length, sampling.min_tokens)


class MockEngine:
    """An engine that sleeps in place of computing, and has no KV cache."""

    source: Source = "mock"
    step_tokens = 512
    offload_size: OffloadSize | None = None

    def __init__(self, codec: Codec, kv_tokens: int, cached_prefixes: int, name: str = "") -> None:
        self.info = ModelInfo(name or "mock", "no model", context_tokens=kv_tokens)
        self.codec = codec
        self.prior_cost = GPU_PRIOR
        self.cached_prefixes = cached_prefixes
        self._requests: dict[int, _MockRequest] = {}

    def add_request(self, id: int, task: Task) -> None:
        self._requests[id] = _MockRequest(len(task.tokens), _output_length(task), task.sampling)

    def remove_request(self, id: int) -> None:
        self._requests.pop(id, None)

    def execute(self, plan: StepPlan) -> StepResult:
        result = StepResult(copy_s=self.prior_cost.copy_s * plan.copied_cells)
        result.kv_payloads = {op.id: KVPayload(()) for op in plan.ops if isinstance(op, ExportKV)}
        started = time.perf_counter()
        if plan.batch:
            time.sleep(result.copy_s + self.prior_cost.step_s(plan.work))
            result.engine_s = time.perf_counter() - started - result.copy_s
        for item in plan.batch:
            output = RequestOutput(cells=item.start + item.num_tokens)
            result.requests[item.id] = output
            if item.samples:
                prompt_tokens, output_tokens, sampling = self._requests[item.id]
                generated = output.cells - prompt_tokens
                token = generated % _OUTPUT_CYCLE_TOKENS
                output.generated = 1
                output.tokens = [token]
                output.stopped = generated + 1 >= output_tokens
                if sampling.top_logprobs is not None:
                    top = [(token, 0.0)] if sampling.top_logprobs else []
                    output.logprobs = [Logprob(token, 0.0, top)]
        return result

    def gpu_usage(self) -> None:
        return None

    def unload(self) -> None:
        """Does nothing, since the mock holds no memory."""

    def reload(self) -> None:
        time.sleep(_RELOAD_S)

    def close(self) -> None:
        self._requests.clear()
