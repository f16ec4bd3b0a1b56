"""Draws a step's tokens from shortlists, in `shortlists.c` and on spare cores.

llama.cpp's samplers go through the whole vocabulary. Given only the tokens that their first cut
would keep, they pick the same. Finding those takes one pass, at the speed of memory.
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
Candidates = NDArray[np.void]
# A chain's address, its cut, its logits' address, and the address and count of further candidates.
job = struct.Struct("PqdPPq").pack

_MOST_HELPERS = 3
_WORTH_HELP = 1 << 20  # logits
_helpers = ThreadPoolExecutor(_MOST_HELPERS, "sampling")
_CALLS = [ctypes.cast(call, ctypes.c_void_p).value for call in (bindings.apply, bindings.accept)]
_built = find_spec("scheduler.backends.llama.sampling._topk")
UNBUILT = "" if _built else "Sampling is slow, since InferQueue's C was not built. Reinstall it."
if _built:
    _draw = ctypes.CDLL(_built.origin).draw
    _draw.argtypes = [ctypes.c_char_p, *[ctypes.c_size_t] * 7]
    _draw.restype = None


class Cutoff(NamedTuple):
    """It keeps the best so many, and any within a margin of the very best."""

    best: int
    margin: float = 0.0


def candidates_of(ids: NDArray[np.intp], logits: Logits) -> Candidates:
    found = np.zeros(len(ids), CANDIDATE)
    found["id"] = ids
    found["logit"] = logits
    return found


class TopKSampler:
    def __init__(self, vocabulary: int, spare_cores: int) -> None:
        threads = 1 + min(_MOST_HELPERS, max(0, spare_cores))
        self._vocabulary = vocabulary
        self._scratch = np.empty((threads, 3 * vocabulary), CANDIDATE)
        self._own, *self._others = (row.ctypes.data for row in self._scratch)

    def draw(self, jobs: Sequence[bytes]) -> Sequence[int]:
        """Each one's token, which its chain has accepted. It is -1 where none was drawn."""
        tokens = array("i", [-1]) * len(jobs)
        taken = array("q", [0])
        if UNBUILT or not jobs:
            return tokens
        places = (taken.buffer_info()[0], tokens.buffer_info()[0])
        shared = (b"".join(jobs), len(jobs), *places, self._vocabulary)
        others = self._others if len(jobs) * self._vocabulary >= _WORTH_HELP else ()
        helping = [_helpers.submit(_draw, *shared, scratch, *_CALLS) for scratch in others]
        _draw(*shared, self._own, *_CALLS)
        for one in helping:
            if not one.cancel():
                one.result()
        return tokens
