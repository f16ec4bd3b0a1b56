"""Reads the default sampling parameters and the suppressed tokens from a GGUF."""

from __future__ import annotations

import ctypes
import re
from contextlib import suppress
from typing import Any

from scheduler.backends.llama.bindings import llama
from scheduler.backends.llama.loading.create_model_and_context import read_metadata
from scheduler.task import SamplingParams, normalize_sampler_names

# Each key under `general.sampling` maps to a field of `SamplingParams`, and to the lowest and
# highest values that are accepted. A value outside that range is ignored.
_SAMPLING_KEYS: dict[str, tuple[str, float, float]] = {
    "temp": ("temperature", 0, 100),
    "top_k": ("top_k", 0, 1 << 30),
    "top_p": ("top_p", 0, 1),
    "min_p": ("min_p", 0, 1),
    "penalty_repeat": ("repeat_penalty", 0.01, 10),
    "penalty_last_n": ("repeat_window", -1, 1 << 20),
    "xtc_probability": ("xtc_probability", 0, 1),
    "xtc_threshold": ("xtc_threshold", 0, 1),
    "mirostat": ("mirostat", 0, 2),
    "mirostat_tau": ("mirostat_tau", 0, 100),
    "mirostat_eta": ("mirostat_eta", 0, 100),
}


def read_default_sampling(model: Any) -> SamplingParams:
    """Returns the sampling parameters that a GGUF recommends, with llama-server's for the rest."""
    defaults = SamplingParams()
    fields: dict[str, Any] = {}
    for key, (field, lowest, highest) in _SAMPLING_KEYS.items():
        with suppress(ValueError):
            value = float(read_metadata(model, f"general.sampling.{key}") or "")
            if lowest <= value <= highest:
                field_type = type(getattr(defaults, field))
                fields[field] = field_type(value)
    sampler_names = re.findall(r"[\w-]+", read_metadata(model, "general.sampling.sequence") or "")
    if sampler_names:
        fields["order"] = normalize_sampler_names(sampler_names)
    return SamplingParams(**fields)


def read_suppressed_tokens(vocab: Any) -> list[int]:
    """Returns the tokens that a model must never generate, such as its image placeholders."""
    count = ctypes.c_int32()
    tokens = llama.llama_vocab_get_suppress_tokens(vocab, ctypes.byref(count))
    return list(tokens[: count.value]) if count.value else []
