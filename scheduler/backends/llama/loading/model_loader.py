"""Loads a GGUF, on the devices as far as it fits, and steps down if memory runs out."""

from __future__ import annotations

from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from scheduler.backends.interface import ModelCard
from scheduler.backends.llama import bindings, devices
from scheduler.backends.llama.bindings import llama
from scheduler.backends.llama.devices import Device
from scheduler.backends.llama.loading import device_layout
from scheduler.backends.llama.loading.memory_profiler import (
    MemoryProfiler,
    context_footprints,
    context_sizes,
    rows_for_drafts,
)
from scheduler.backends.llama.loading.open_gguf import (
    OutOfMemoryError,
    default_threads,
    load_error,
    open_context,
)
from scheduler.backends.llama.token_batch import TokenBatch
from scheduler.core.cost_model import CPU_PRIOR, GPU_PRIOR, CostModel
from scheduler.core.events import ModelInfo
from scheduler.core.settings import OffloadSize
from scheduler.errors import InferQueueError
from scheduler.models.hardware.gpu_status import unused_gpu_warning
from scheduler.models.sizing.fit_to_memory import LoadOptions, MemoryLayout, ModelShape

# Of what the devices held when memory ran out, try after try.
_SHARES = (0.9, 0.8, 0.75, 0.75, 0.7, 0.7, 0.5, 0.5)
_STATE_UNITS = 1024  # where a model has no cells, its state counts as this many
_CPU_MASKED_SHARE = 0.25  # A CPU skips most of the work for a masked cell.
# These are assumed of an 8B model on a GPU, as the rest of its prior is.
_CONVERT_S = 2e-7
_RESHAPE_S = 0.003
_BUS_BYTES_PER_S = 12e9


@dataclass(frozen=True)
class LoadedModel:
    model: Any
    context: Any
    info: ModelInfo
    kv_tokens: int
    sequences: int
    pause: OffloadSize
    devices: tuple[Device, ...]
    whole: bool
    draft_rows: int
    prior: CostModel
    on_devices: bool  # All of it is.

    def close(self) -> None:
        llama.llama_free(self.context)
        llama.llama_model_free(self.model)


def load_model(path: Path, wishes: LoadOptions, threads: int | None = None) -> LoadedModel:
    with closing(MemoryProfiler(path, devices.gpus(), wishes.kv_type)) as sizer:
        first = layout = device_layout.choose_layout(sizer, wishes)
        shares = iter(_SHARES)
        eased = wishes
        while True:
            try:
                return _load(sizer, wishes, layout, first, threads or default_threads())
            except OutOfMemoryError as error:
                if (
                    lower := device_layout.smaller_layout(sizer, eased, layout, next(shares, 0.0))
                ) is None:
                    raise InferQueueError(
                        f"{error} Free some, lower --slots, or choose a smaller model."
                    ) from None
                eased, layout = lower


def _load(
    profiler: MemoryProfiler,
    wishes: LoadOptions,
    layout: MemoryLayout,
    first: MemoryLayout,
    threads: int,
) -> LoadedModel:
    outline = profiler.outline
    counts = context_sizes(profiler.outline, wishes)
    with ExitStack() as undo:
        model = profiler.open(layout, weights=True)
        undo.callback(llama.llama_model_free, model)
        context = open_context(model, layout, counts, wishes.kv_type, threads)
        dense = not bindings.attends_per_sequence()
        undo.callback(llama.llama_free, context)
        places = context_footprints(context, profiler.devices, layout, counts.rows)
        # On a thread that then ends, since one that has decoded keeps an OpenMP team.
        with ThreadPoolExecutor(1) as thread:
            pause = thread.submit(_pause_size, model, context, outline).result()
        undo.pop_all()
    used = tuple(
        device for device, n in zip(profiler.devices, layout.layers_per_device, strict=False) if n
    )
    notices = (
        _stepped_down(first, layout),
        device_layout.expert_notice(outline, layout),
        device_layout.quantized_kv_notice(wishes, layout),
    )
    warning = device_layout.fit_warning(profiler, wishes, layout, places)
    info = ModelInfo(
        name=ModelCard(profiler.path.name).name,
        device=devices.describe_devices(used),
        gpu_layers=sum(layout.layers_per_device),
        layers=outline.layers,
        context_tokens=min(outline.context_tokens or layout.kv_tokens, layout.kv_tokens),
        kv_bytes_per_token=outline.kv_bytes_per_token,
        warning=warning if profiler.devices or wishes.gpu_layers == 0 else unused_gpu_warning(),
        memory=places,
        notices=tuple(filter(None, notices)),
    )
    prior = _prior(outline, layout, wishes, places[-1].weights_bytes, dense)
    sizes = (layout.kv_tokens, counts.sequences, pause)
    rows = rows_for_drafts(outline, wishes)
    return LoadedModel(
        model,
        context,
        info,
        *sizes,
        used,
        outline.whole_sequences_only,
        rows,
        prior,
        device_layout.is_fully_offloaded(outline, layout),
    )


def _prior(
    outline: ModelShape,
    layout: MemoryLayout,
    wishes: LoadOptions,
    host_weights_bytes: int,
    dense: bool,
) -> CostModel:
    """It has the terms that this back end and layout bring. Measured steps then correct them."""
    prior = GPU_PRIOR if layout.layers_per_device else CPU_PRIOR
    # llama.cpp gives a recurrent model's sequences equal runs by itself.
    masks = dense or not outline.state_bytes
    prior = replace(prior, dense=dense, masked_s=prior.pair_s if masks else 0.0)
    if not layout.layers_per_device:
        return replace(prior, masked_s=_CPU_MASKED_SHARE * prior.masked_s)
    uploads = not device_layout.is_fully_offloaded(outline, layout)
    return replace(
        prior,
        pool_s=0.0 if wishes.kv_type == "f16" else _CONVERT_S,
        upload_s=host_weights_bytes / _BUS_BYTES_PER_S if uploads else 0.0,
        reshape_s=_RESHAPE_S,
    )


def _stepped_down(first: MemoryLayout, layout: MemoryLayout) -> str:
    if layout == first:
        return ""
    changes = (
        ("KV tokens", first.kv_tokens, layout.kv_tokens),
        ("layers on GPU", sum(first.layers_per_device), sum(layout.layers_per_device)),
        ("layers' experts on CPU", first.cpu_expert_layers, layout.cpu_expert_layers),
    )
    said = [f"{what} from {old} to {new}" for what, old, new in changes if old != new]
    return f"Memory ran out, so loading stepped down: {', '.join(said) or 'another split'}."


def _pause_size(model: Any, context: Any, outline: ModelShape) -> OffloadSize:
    """From the size of a real sequence's state, after one token and after two."""
    batch = TokenBatch(1, 1)
    sizes = []
    for position in range(2):
        batch.fill([(0, position, [0], True)])
        if llama.llama_decode(context, batch.struct):
            raise load_error("run the model", "Try another GGUF of it.")
        sizes += [
            llama.llama_state_seq_get_size_ext(context, 0, flags)
            for flags in (0, llama.LLAMA_STATE_SEQ_FLAGS_PARTIAL_ONLY)
        ]
    llama.llama_memory_seq_rm(llama.llama_get_memory(context), 0, -1, -1)
    one, one_windowed, two, two_windowed = sizes
    window_tokens = llama.llama_model_n_swa(model)
    cell_bytes = max(0, two - one)
    window_bytes = max(0, two_windowed - one_windowed) if window_tokens else 0
    if outline.whole_sequences_only:
        window_tokens = llama.llama_n_ctx(context)
        window_bytes = cell_bytes
    return OffloadSize(
        unit_bytes=outline.kv_bytes_per_token or window_bytes or max(1, one // _STATE_UNITS),
        state_bytes=max(0, one - cell_bytes),
        cell_bytes=cell_bytes - window_bytes,
        window_bytes=window_bytes,
        window_tokens=window_tokens,
        checkpoints=bool(window_tokens or outline.state_bytes),
    )
