"""`--model mock`: the cost model on the wall clock, with filler text."""

from __future__ import annotations

import random
import re
import time
import zlib
from array import array
from collections.abc import Mapping, Sequence
from typing import Any

from scheduler.backends.interface import Codec, Compiled, FimTokens, ModelCard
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
from scheduler.models.chat.chat_format import ChatFormat, SpecialVocabulary
from scheduler.models.chat.render.normalize_messages import Message
from scheduler.models.image_decoding import Image
from scheduler.task import SamplingParams, Task

_FILLER = "this is mock filler text and no model wrote it".split()  # noqa: SIM905
_VOCABULARY = 4096
_LOAD_S = 0.2
_TEMPLATE = "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}assistant:"


class MockCodec:
    pieces: Sequence[bytes] = [f"{_FILLER[i % len(_FILLER)]} ".encode() for i in range(_VOCABULARY)]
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
        return [zlib.crc32(word.encode()) % _VOCABULARY for word in words] or [0]

    def encode_part(self, text: str, controls: bool) -> array[int]:
        return array("i", self.encode(text) if text else ())

    def encode_spans(self, spans: Sequence[str], scope: str | None = None) -> array[int]:
        return array("i", self.encode("".join(spans)))

    def encode_image(self, image: Image) -> array[int]:
        raise RequestError("The mock model reads no images.")

    def encode_continuation(self, text: str, scope: str | None = None) -> array[int]:
        return self.encode_part(text, True)

    def encode_chat(
        self, messages: Sequence[Message], variables: Mapping[str, Any] | None = None
    ) -> list[int]:
        return self.encode_spans(self.chat.render(messages).spans).tolist()

    def compile_grammar(self, lark: str) -> Compiled:
        raise RequestError("The mock model writes only filler. Load a real one with --model.")

    def prepare_sampling(self, sampling: SamplingParams) -> list[Compiled]:
        return [self.compile_grammar(sampling.grammar)] if sampling.grammar else []


class MockEngine:
    source: Source = "mock"
    step_tokens = 512
    offload_size: OffloadSize | None = None

    def __init__(self, codec: Codec, kv_tokens: int, cached_prefixes: int, name: str = "") -> None:
        self.info = ModelInfo(name or "mock", "no model", context_tokens=kv_tokens)
        self.codec = codec
        self.prior_cost = GPU_PRIOR
        self.cached_prefixes = cached_prefixes
        self._open: dict[int, tuple[int, int, SamplingParams]] = {}

    def add_request(self, id: int, task: Task) -> None:
        tokens = task.tokens
        sampling = task.sampling
        natural = 1 + round(random.Random(sum(tokens)).lognormvariate(4.3, 0.9))
        natural = max(natural, sampling.min_tokens)
        length = sampling.forced_tokens or (1 << 30 if sampling.ignore_eos else natural)
        self._open[id] = (len(tokens), length, sampling)

    def remove_request(self, id: int) -> None:
        self._open.pop(id, None)

    def execute(self, plan: StepPlan) -> StepResult:
        result = StepResult(copy_s=self.prior_cost.copy_s * plan.copied_cells)
        result.kv_payloads = {op.id: KVPayload(()) for op in plan.ops if isinstance(op, ExportKV)}
        began = time.perf_counter()
        if plan.batch:
            time.sleep(result.copy_s + self.prior_cost.step_s(plan.work))
            result.engine_s = time.perf_counter() - began - result.copy_s
        for feed in plan.batch:
            stepped = result.requests[feed.id] = RequestOutput(feed.start + feed.num_tokens)
            if feed.samples:
                prompt_tokens, length, sampling = self._open[feed.id]
                generated = stepped.cells - prompt_tokens
                token = generated % (len(_FILLER) * 400)
                stepped.generated = 1
                stepped.tokens = [token]
                stepped.stopped = generated + 1 >= length
                if sampling.top_logprobs is not None:
                    top = [(token, 0.0)][: sampling.top_logprobs]
                    stepped.logprobs = [Logprob(token, 0.0, top)]
        return result

    def gpu_usage(self) -> None:
        return None

    def unload(self) -> None:
        """It holds nothing."""

    def reload(self) -> None:
        time.sleep(_LOAD_S)

    def close(self) -> None:
        self._open.clear()
