"""Runs a model that embeds or reranks: each input by itself, and many in a step."""

from __future__ import annotations

import ctypes
from array import array
from bisect import bisect_right
from collections.abc import Sequence
from contextlib import ExitStack
from itertools import pairwise
from pathlib import Path
from time import perf_counter
from typing import Any

import numpy as np

from scheduler.backends.engine import EngineOptions
from scheduler.backends.llama import devices
from scheduler.backends.llama.batch import Batch
from scheduler.backends.llama.codec import LlamaCodec
from scheduler.backends.llama.library import POINTER, llama, native
from scheduler.backends.llama.memory import footprints
from scheduler.backends.llama.opening import default_threads, failure, metadata, open_model
from scheduler.core.batcher import MOST_INPUTS
from scheduler.core.cost import CPU_PRIOR, GPU_PRIOR, for_inputs
from scheduler.core.events import Footprint, ModelInfo, Source
from scheduler.core.plan import Plan, Stepped, StepResult
from scheduler.core.settings import PauseSize
from scheduler.models.fit import Layout
from scheduler.task import Task

_USUAL_CONTEXT = 8192
_CAUSAL_CHUNK = 512  # each token of a chunk takes a row of logits
_BY_LAST_TOKEN = (llama.LLAMA_POOLING_TYPE_LAST, llama.LLAMA_POOLING_TYPE_RANK)
_token_rows = native(
    "_Z29llama_model_get_tok_embd_rowsPK11llama_modelPKijPf",
    *(ctypes.c_uint32, POINTER, POINTER, ctypes.c_uint32, POINTER),
)


class _Opened:
    """On one device, since such models are small."""

    def __init__(self, options: EngineOptions, codec: LlamaCodec, weights: bool) -> None:
        path = Path(options.model or "")
        self.devices = [] if options.gpu_layers == 0 else devices.gpus()[:1]
        with ExitStack() as undo:
            places = [(device, options.gpu_layers or 9999) for device in self.devices]
            self.model = model = open_model(path, places, weights=weights)
            undo.callback(llama.llama_model_free, model)
            trained = llama.llama_model_n_ctx_train(model) or _USUAL_CONTEXT
            self.context_tokens: int = min(trained, options.kv_tokens or _USUAL_CONTEXT)
            causal = metadata(model, f"{codec.card.architecture}.attention.causal") != "false"
            in_chunks = causal and codec.purpose.pooling in _BY_LAST_TOKEN
            self.step_tokens = _CAUSAL_CHUNK if in_chunks else max(self.context_tokens, 512)
            params = llama.llama_context_default_params()
            params.n_ctx = max(self.context_tokens, self.step_tokens)
            params.n_batch = params.n_ubatch = self.step_tokens
            params.n_seq_max, params.kv_unified = MOST_INPUTS, True
            params.embeddings, params.pooling_type = True, codec.purpose.pooling
            params.n_threads = params.n_threads_batch = options.threads or default_threads()
            if not (context := llama.llama_init_from_model(model, params)):
                raise failure(f"run {path}", "Lower its kv_tokens, or try another GGUF of it.")
            undo.callback(llama.llama_free, context)
            self.context, self.layers = context, llama.llama_model_n_layer(model) + 1
            self.gpu_layers = min(self.layers, sum(count for _, count in places))
            layout = Layout(self.context_tokens, (self.gpu_layers,) * len(places))
            self.memory = footprints(context, self.devices, layout)
            self.close = undo.pop_all().close


def measure(options: EngineOptions, codec: LlamaCodec) -> tuple[int, tuple[Footprint, ...]]:
    """Its context, and what it would take."""
    opened = _Opened(options, codec, weights=False)
    opened.close()
    return opened.context_tokens, opened.memory


class Embedder:
    source: Source = "real"
    cached_prefixes = 0
    pause: PauseSize | None = None

    def __init__(self, options: EngineOptions, codec: LlamaCodec) -> None:
        self.codec, self._options = codec, options
        self._opened = opened = _Opened(options, codec, weights=True)
        self.info = ModelInfo(
            name=options.name or codec.card.name,
            device=devices.describe(opened.devices),
            gpu_layers=opened.gpu_layers,
            layers=opened.layers,
            context_tokens=opened.context_tokens,
            memory=opened.memory,
            notices=tuple(filter(None, [codec.purpose.notice])),
        )
        self.prior = for_inputs(GPU_PRIOR if opened.gpu_layers else CPU_PRIOR)
        self.step_tokens = opened.step_tokens
        reranks = codec.kind == "reranks"
        self._width = 1 if reranks else llama.llama_model_n_embd_out(opened.model)
        # Every score is a chance. llama.cpp makes Qwen3's one itself.
        self._gives_logits = reranks and not codec.card.architecture.startswith("qwen3")
        self._batch = Batch(self.step_tokens, MOST_INPUTS)
        self._tasks: dict[int, Task] = {}

    def open(self, id: int, task: Task) -> None:
        self._tasks[id] = task

    def forget(self, id: int) -> None:
        self._tasks.pop(id, None)

    def execute(self, plan: Plan) -> StepResult:
        result, inputs, began = StepResult(), [], perf_counter()
        for id, start, count, last in plan.feeds:
            task = self._tasks[id]
            ends = task.ends[
                bisect_right(task.ends, start) : bisect_right(task.ends, start + count)
            ]
            inputs += [(id, task.tokens[a:b]) for a, b in pairwise((start, *ends))]
            result.requests[id] = Stepped(start + count, stopped=last)
        if status := inputs and self._read([tokens for _, tokens in inputs]):
            failed = Stepped(failure=f"llama_decode returned {status}")
            return StepResult(dict.fromkeys(result.requests, failed))
        for sequence, (id, _) in enumerate(inputs):
            values = llama.llama_get_embeddings_seq(self._opened.context, sequence)
            vector = np.frombuffer(ctypes.string_at(values, 4 * self._width), np.float32)
            if self._gives_logits:
                vector = np.exp(-np.logaddexp(0, -vector))
            result.requests[id].vectors.append(vector.tobytes())
        result.engine_s = perf_counter() - began
        return result

    def _read(self, inputs: list[Sequence[int]]) -> int:
        """Only a lone input can be longer than a step."""
        context, status = self._opened.context, 0
        if memory := llama.llama_get_memory(context):
            llama.llama_memory_clear(memory, False)
        for start in range(0, max(map(len, inputs)), self.step_tokens):
            runs = [tokens[start : start + self.step_tokens] for tokens in inputs]
            self._batch.fill([(n, start, run, True) for n, run in enumerate(runs)], every_row=True)
            batch = llama.llama_batch.from_buffer_copy(self._batch.struct)
            if (rows := self._typed_rows(runs)) is not None:
                batch.token, batch.embd = None, rows.ctypes.data_as(ctypes.POINTER(ctypes.c_float))
            status = status or llama.llama_decode(context, batch)
        return status

    def _typed_rows(self, pairs: list[Sequence[int]]) -> Any:
        """The tokens' own rows, with what tells a document from its query."""
        if (second := self.codec.purpose.second_text) is None:
            return None
        tokens = array("i", (token for pair in pairs for token in pair))
        rows, start = np.empty((len(tokens), len(second)), np.float32), 0
        if not _token_rows(
            self._opened.model, tokens.buffer_info()[0], len(tokens), rows.ctypes.data
        ):
            return None
        for pair in pairs:
            query = pair.index(pair[-1]) + 1  # each ends with the separator
            rows[start + query : start + len(pair)] += second
            start += len(pair)
        return rows

    def gpu_use(self) -> tuple[int, int, int] | None:
        return devices.use_of(self._opened.devices)

    def unload(self) -> None:
        self._opened.close()

    def reload(self) -> None:
        self._opened = _Opened(self._options, self.codec, weights=True)

    def close(self) -> None:
        self._opened.close()
