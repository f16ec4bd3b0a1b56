"""Fitting a model to random GPUs shrinks the KV cache first, then moves experts, then layers."""

import random
from dataclasses import replace
from functools import partial

from scheduler.models.sizing.fit_to_memory import (
    DEFAULT_KV_TOKENS,
    LoadOptions,
    ModelShape,
    fit_to_memory,
)

EXPERT_BYTES_PER_LAYER = 400_000
KV_BYTES_PER_TOKEN_AND_LAYER = 2


def bytes_on_each_gpu(shape, dense_bytes_per_layer, layout):
    layer_bytes = dense_bytes_per_layer + KV_BYTES_PER_TOKEN_AND_LAYER * layout.kv_tokens
    if shape.has_experts:
        layer_bytes += EXPERT_BYTES_PER_LAYER * (1 - layout.cpu_expert_layers / (shape.layers - 1))
    return [layers * layer_bytes for layers in layout.layers_per_device]


def test_a_layout_fits_and_gives_things_up_in_order():
    rng = random.Random(0)
    for _ in range(300):
        shape = ModelShape(rng.randint(2, 40), rng.choice((4096, 131072)), rng.random() < 0.5)
        options = LoadOptions(slots=rng.choice((1, 4)))
        measure = partial(bytes_on_each_gpu, shape, rng.randint(10, 99) * 1000)
        gpu_bytes = [int(2 ** rng.uniform(15, 26)) for _ in range(rng.randint(1, 3))]

        layout = fit_to_memory(shape, options, gpu_bytes, measure)

        assert all(need <= size for need, size in zip(measure(layout), gpu_bytes, strict=False))
        usable_tokens = options.slots * shape.context_tokens
        assert min(usable_tokens, DEFAULT_KV_TOKENS) <= layout.kv_tokens <= usable_tokens
        if 0 < sum(layout.layers_per_device) < shape.layers:
            assert layout.cpu_expert_layers == (shape.layers - 1 if shape.has_experts else 0)
            assert layout.kv_tokens <= DEFAULT_KV_TOKENS
        elif layout.layers_per_device and layout.kv_tokens < usable_tokens:
            larger = replace(layout, kv_tokens=layout.kv_tokens + 256)
            assert any(need > size for need, size in zip(measure(larger), gpu_bytes, strict=True))
    assert fit_to_memory(shape, LoadOptions(), [], measure).kv_tokens == 16384
