"""Speeds up sampling by giving llama.cpp's samplers only the top few tokens of each row.

llama.cpp's samplers go through the whole vocabulary. But a chain usually starts with top-k or
min-p, and it picks the same token if it is given only what that first cutoff would keep. `topk.c`
finds those tokens in one pass, at the speed of memory, and runs the chain without the GIL.
"""

from __future__ import annotations

import ctypes
import struct
from array import array
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from scheduler.backends.llama import bindings

CANDIDATE = np.dtype([("id", np.int32), ("logit", np.float32), ("p", np.float32)])
Logits = NDArray[np.float32]
Candidates = NDArray[np.void]  # An array of `CANDIDATE`, which is llama.cpp's `llama_token_data`.

# This packs the `Job` struct of topk.c. Its fields are the chain's address, the two numbers of a
# `Cutoff`, the logits' address, and the address and count of the penalized candidates.
pack_job = struct.Struct("PqdPPq").pack

_MAX_HELPER_THREADS = 3
# With fewer logits in a step, waking the helper threads costs more than it saves.
_MIN_LOGITS_FOR_HELPERS = 1 << 20
_helpers = ThreadPoolExecutor(_MAX_HELPER_THREADS, "sampling")
_CHAIN_FUNCTIONS = [
    ctypes.cast(function, ctypes.c_void_p).value
    for function in (bindings.sampler_apply, bindings.sampler_accept)
]

_extension = find_spec("scheduler.backends.llama.sampling._topk")
if _extension:
    MISSING_EXTENSION_NOTICE = ""
    _draw = ctypes.CDLL(_extension.origin).draw
    _draw.argtypes = [ctypes.c_char_p, *[ctypes.c_size_t] * 7]
    _draw.restype = None
else:
    MISSING_EXTENSION_NOTICE = (
        "Sampling is slow, since InferQueue's C extension was not built. Reinstall InferQueue."
    )


class Cutoff(NamedTuple):
    """A filter that keeps the `k` highest logits, and any others within `margin` of the highest."""

    k: int
    margin: float = 0.0


def make_candidates(ids: NDArray[np.intp], logits: Logits) -> Candidates:
    candidates = np.zeros(len(ids), CANDIDATE)
    candidates["id"] = ids
    candidates["logit"] = logits
    return candidates


class TopKSampler:
    """Samples a step's tokens in C (topk.c), on the calling thread and up to three spare cores."""

    def __init__(self, vocab_size: int, spare_cores: int) -> None:
        self._vocab_size = vocab_size
        threads = 1 + min(_MAX_HELPER_THREADS, max(0, spare_cores))
        self._scratch = np.empty((threads, 3 * vocab_size), CANDIDATE)
        self._own_scratch, *self._helper_scratch = (row.ctypes.data for row in self._scratch)

    def sample(self, jobs: Sequence[bytes]) -> Sequence[int]:
        """Samples one token for each job, which is one request's sampling inputs packed for C.

        A result of -1 means that the caller must sample from the whole vocabulary with llama.cpp.
        Any other token has already been accepted by the request's sampler chain.
        """
        tokens = array("i", [-1]) * len(jobs)
        if not _extension or not jobs:
            return tokens
        next_job = array("q", [0])
        shared = (
            b"".join(jobs),
            len(jobs),
            next_job.buffer_info()[0],
            tokens.buffer_info()[0],
            self._vocab_size,
        )
        futures = []
        if len(jobs) * self._vocab_size >= _MIN_LOGITS_FOR_HELPERS:
            for scratch in self._helper_scratch:
                futures.append(_helpers.submit(_draw, *shared, scratch, *_CHAIN_FUNCTIONS))
        _draw(*shared, self._own_scratch, *_CHAIN_FUNCTIONS)
        for future in futures:
            if not future.cancel():  # A helper that has started may still be in its last job.
                future.result()
        return tokens
