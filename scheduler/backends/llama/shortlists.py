"""Finds the few tokens that a sampler could pick, for all of a step's rows at once.

llama.cpp's samplers go through the whole vocabulary, row after row. Given only these tokens they
pick the same, since their first cut would have dropped the others.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

CANDIDATE = np.dtype([("id", np.int32), ("logit", np.float32), ("p", np.float32)])
Logits = NDArray[np.float32]
Candidates = NDArray[np.void]
_BLOCK = 128
_LOWEST = float(np.finfo(np.float32).min)


class Cut(NamedTuple):
    """It keeps the best so many, and any within a margin of the very best."""

    best: int
    margin: float = -math.inf


def candidates_of(ids: NDArray[np.intp], logits: Logits) -> Candidates:
    found = np.zeros(len(ids), CANDIDATE)
    found["id"], found["logit"] = ids, logits
    return found


def _maxima(logits: NDArray[Any], rows: Sequence[int], starts: NDArray[np.intp]) -> Logits:
    if rows[-1] - rows[0] == len(rows) - 1:
        found = np.maximum.reduceat(logits[rows[0] : rows[-1] + 1], starts, axis=1)
    else:
        found = np.array([np.maximum.reduceat(logits[row], starts) for row in rows])
    return found.view(np.float32)


def _floors(maxima: Logits, cuts: Sequence[Cut]) -> Logits:
    """The k-th best of the blocks' maxima is at most the k-th best logit."""
    blocks = maxima.shape[1]
    most = min(blocks, max(cut.best for cut in cuts))
    ranked = np.sort(np.partition(maxima, -most, axis=1)[:, -most:], axis=1).tolist()
    floors = []
    for row, (best, margin) in zip(ranked, cuts, strict=True):
        floor = min(row[-best], row[-1] - margin) if best <= blocks else _LOWEST
        floors.append(math.nan if math.isnan(row[-1]) else max(floor, _LOWEST))
    return np.array(floors, np.float32)


def shortlists(
    logits: Logits, rows: Sequence[int], cuts: Sequence[Cut]
) -> tuple[Candidates, list[int]]:
    """Each row's in the order of their ids, and where each row's begin and the last's end.

    A row with no finite logit has none. The rows must rise.
    """
    width = logits.shape[1]
    size = min(_BLOCK, width)
    starts = np.arange(0, width, size)
    # Positive floats are in the order of their bits, and integers are compared twice as fast.
    maxima = _maxima(logits.view(np.int32), rows, starts)
    floors = _floors(maxima, cuts)
    if low := np.flatnonzero(floors <= 0).tolist():
        maxima[low] = _maxima(logits, [rows[n] for n in low], starts)
        floors[low] = _floors(maxima[low], [cuts[n] for n in low])
    owners, blocks = np.divmod(np.flatnonzero(maxima >= floors[:, None]), len(starts))
    # The last block may be short, so it is read with the end of the one before it.
    firsts = np.minimum(starts[blocks], width - size)
    windows = np.ndarray((logits.size - size + 1, size), np.float32, logits, 0, (4, 4))
    values = windows[np.array(rows)[owners] * width + firsts]
    found = np.flatnonzero(values >= floors[owners, None])
    which, offsets = np.divmod(found, size)
    ids = firsts[which] + offsets
    own = ids >= starts[blocks][which]
    bounds = np.searchsorted(owners[which][own], np.arange(len(rows) + 1))
    return candidates_of(ids[own], values.ravel()[found[own]]), bounds.tolist()
