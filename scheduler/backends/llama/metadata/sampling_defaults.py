"""How a GGUF's makers want it sampled."""

from __future__ import annotations

import ctypes
import re
from contextlib import suppress
from typing import Any

from scheduler.backends.llama.bindings import llama
from scheduler.backends.llama.loading.open_gguf import read_metadata
from scheduler.task import SamplingParams, normalize_sampler_names

# Under `general.sampling`: the field of `Sampling`, and the range outside which a value is ignored.
_KEYS: dict[str, tuple[str, float, float]] = {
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


def own_sampling(model: Any) -> SamplingParams:
    usual = SamplingParams()
    fields = dict[str, Any]()
    for key, (name, least, most) in _KEYS.items():
        with suppress(ValueError):
            value = float(read_metadata(model, f"general.sampling.{key}") or "")
            if least <= value <= most:
                fields[name] = type(getattr(usual, name))(value)
    names = re.findall(r"[\w-]+", read_metadata(model, "general.sampling.sequence") or "")
    if names:
        fields["order"] = normalize_sampler_names(names)
    return SamplingParams(**fields)


def suppressed_tokens(vocab: Any) -> list[int]:
    """Those that the model must never write, such as the placeholders of images."""
    count = ctypes.c_int32()
    tokens = llama.llama_vocab_get_suppress_tokens(vocab, ctypes.byref(count))
    return list(tokens[: count.value]) if count.value else []
