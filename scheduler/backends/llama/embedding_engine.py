"""Runs a model that embeds or reranks: each input by itself, and many in a step."""

from __future__ import annotations

import ctypes
from array import array
from bisect import bisect_right
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from time import perf_counter
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from scheduler.backends.interface import EngineOptions
from scheduler.backends.llama import devices
from scheduler.backends.llama.bindings import POINTER, llama, native_function
from scheduler.backends.llama.loading.memory_profiler import context_footprints
from scheduler.backends.llama.loading.open_gguf import (
    default_threads,
    load_error,
    open_model,
    read_metadata,
)
from scheduler.backends.llama.token_batch import TokenBatch
from scheduler.backends.llama.tokenizer.codec import LlamaCodec
from scheduler.core.cost_model import CPU_PRIOR, GPU_PRIOR, embedding_cost
from scheduler.core.events import MemoryFootprint, ModelInfo, Source
from scheduler.core.schedule.embedding_scheduler import MAX_INPUTS_PER_STEP
from scheduler.core.settings import OffloadSize
from scheduler.core.step_plan import RequestOutput, StepPlan, StepResult
from scheduler.models.sizing.fit_to_memory import MemoryLayout
from scheduler.task import Task

_USUAL_CONTEXT = 8192
_CAUSAL_CHUNK = 512  # each token of a chunk takes a row of logits
_BY_LAST_TOKEN = (llama.LLAMA_POOLING_TYPE_LAST, llama.LLAMA_POOLING_TYPE_RANK)
_WITH_SOFTMAX = ("qwen3", "qwen3vl")  # llama.cpp gives these rerankers' labels as probabilities.
_token_rows = native_function(
    "_Z29llama_model_get_tok_embd_rowsPK11llama_modelPKijPf",
    *(ctypes.c_uint32, POINTER, POINTER, ctypes.c_uint32, POINTER),
)


class _Input(NamedTuple):
    request: int
    tokens: Sequence[int]
    document_start: int


class _DecodeError(Exception):
    pass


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
            causal = read_metadata(model, f"{codec.card.architecture}.attention.causal") != "false"
            in_chunks = causal and codec.purpose.pooling in _BY_LAST_TOKEN
            self.step_tokens = _CAUSAL_CHUNK if in_chunks else max(self.context_tokens, 512)
            params = llama.llama_context_default_params()
            params.n_ctx = max(self.context_tokens, self.step_tokens)
            params.n_batch = params.n_ubatch = self.step_tokens
            params.n_seq_max = MAX_INPUTS_PER_STEP
            params.kv_unified = True
            params.embeddings = True
            params.pooling_type = codec.purpose.pooling
            params.n_threads = params.n_threads_batch = options.threads or default_threads()
            if not (context := llama.llama_init_from_model(model, params)):
                raise load_error(f"run {path}", "Lower its kv_tokens, or try another GGUF of it.")
            undo.callback(llama.llama_free, context)
            self.context = context
            self.layers = llama.llama_model_n_layer(model) + 1
            self.gpu_layers = min(self.layers, sum(count for _, count in places))
            layout = MemoryLayout(self.context_tokens, (self.gpu_layers,) * len(places))
            self.memory = context_footprints(context, self.devices, layout)
            self.close = undo.pop_all().close


def measure(options: EngineOptions, codec: LlamaCodec) -> tuple[int, tuple[MemoryFootprint, ...]]:
    """Its context, and what it would take."""
    opened = _Opened(options, codec, weights=False)
    opened.close()
    return opened.context_tokens, opened.memory


class EmbeddingEngine:
    source: Source = "real"
    cached_prefixes = 0
    offload_size: OffloadSize | None = None

    def __init__(self, options: EngineOptions, codec: LlamaCodec) -> None:
        self.codec = codec
        self._options = options
        self._opened = opened = _Opened(options, codec, weights=True)
        self.info = ModelInfo(
            name=options.name or codec.card.name,
            device=devices.describe_devices(opened.devices),
            gpu_layers=opened.gpu_layers,
            layers=opened.layers,
            context_tokens=opened.context_tokens,
            memory=opened.memory,
            notices=tuple(filter(None, [codec.purpose.notice])),
        )
        self.prior_cost = embedding_cost(GPU_PRIOR if opened.gpu_layers else CPU_PRIOR)
        self.step_tokens = opened.step_tokens
        self._width = llama.llama_model_n_embd_out(opened.model)
        self._reranks = codec.kind == "reranks"
        if self._reranks:
            self._width = llama.llama_model_n_cls_out(opened.model)
            first_label = llama.llama_model_cls_label(opened.model, 0) or b""
            self._yes_first = first_label.lower() in (b"yes", b"true", b"relevant")
        self._batch = TokenBatch(self.step_tokens, MAX_INPUTS_PER_STEP)
        self._tasks: dict[int, Task] = {}

    def add_request(self, id: int, task: Task) -> None:
        self._tasks[id] = task

    def remove_request(self, id: int) -> None:
        self._tasks.pop(id, None)

    def execute(self, plan: StepPlan) -> StepResult:
        result = StepResult()
        inputs = []
        began = perf_counter()
        for id, start, count, last in plan.batch:
            task = self._tasks[id]
            for n in range(
                bisect_right(task.input_ends, start), bisect_right(task.input_ends, start + count)
            ):
                tokens = task.tokens[task.input_ends[n - 1] if n else 0 : task.input_ends[n]]
                document_start = task.document_starts[n] if task.document_starts else len(tokens)
                inputs.append(_Input(id, tokens, document_start))
            result.requests[id] = RequestOutput(start + count, stopped=last)
        try:
            outputs = self._read(inputs)
            if len(inputs) > 1 and not np.isfinite(outputs).all():
                # One input's NaN spreads to all in its batch, which may be other requests'.
                outputs = [self._read([one])[0] for one in inputs]
        except _DecodeError as error:
            return StepResult(dict.fromkeys(result.requests, RequestOutput(failure=str(error))))
        for one, output in zip(inputs, outputs, strict=True):
            values = self._logit(output) if self._reranks else output
            result.requests[one.request].embeddings.append(values.tobytes())
        result.engine_s = perf_counter() - began
        return result

    def _read(self, inputs: list[_Input]) -> list[NDArray[np.float32]]:
        """The model's output for each input. Only a lone input can be longer than a step."""
        context = self._opened.context
        longest = max((len(one.tokens) for one in inputs), default=0)
        for start in range(0, longest, self.step_tokens):
            runs = [one.tokens[start : start + self.step_tokens] for one in inputs]
            self._batch.fill([(n, start, run, True) for n, run in enumerate(runs)], every_row=True)
            batch = llama.llama_batch.from_buffer_copy(self._batch.struct)
            if (rows := self._typed_rows(inputs)) is not None:
                batch.token = None
                batch.embd = rows.ctypes.data_as(ctypes.POINTER(ctypes.c_float))
            if status := llama.llama_decode(context, batch):
                self._clear_cache(erase=True)
                raise _DecodeError(f"llama_decode returned {status}")
        pointers = (llama.llama_get_embeddings_seq(context, n) for n in range(len(inputs)))
        outputs = [np.ctypeslib.as_array(pointer, (self._width,)).copy() for pointer in pointers]
        # Masking a cell does not hide a NaN in it.
        self._clear_cache(erase=not np.isfinite(outputs).all())
        return outputs

    def _clear_cache(self, erase: bool) -> None:
        if memory := llama.llama_get_memory(self._opened.context):
            llama.llama_memory_clear(memory, erase)

    def _logit(self, labels: NDArray[np.float32]) -> NDArray[np.float32]:
        """The log-odds that a document is relevant, from the output for each of the labels."""
        if len(labels) != 2:
            return labels[:1]
        if self.codec.card.architecture in _WITH_SOFTMAX:
            labels = np.log(np.maximum(labels, np.finfo(np.float32).tiny))
        with np.errstate(invalid="ignore"):
            return np.diff(labels[::-1] if self._yes_first else labels)

    def _typed_rows(self, pairs: list[_Input]) -> Any:
        """The tokens' own rows, with what tells a document from its query."""
        if (second := self.codec.purpose.second_text) is None:
            return None
        tokens = array("i", (token for pair in pairs for token in pair.tokens))
        rows = np.empty((len(tokens), len(second)), np.float32)
        start = 0
        if not _token_rows(
            self._opened.model, tokens.buffer_info()[0], len(tokens), rows.ctypes.data
        ):
            return None
        for pair in pairs:
            rows[start + pair.document_start : start + len(pair.tokens)] += second
            start += len(pair.tokens)
        return rows

    def gpu_usage(self) -> tuple[int, int, int] | None:
        return devices.gpu_usage(self._opened.devices)

    def unload(self) -> None:
        self._opened.close()

    def reload(self) -> None:
        self._opened = _Opened(self._options, self.codec, weights=True)

    def close(self) -> None:
        self._opened.close()
