"""The fitted head: from DistilBERT's vector, word pairs and cues to a log length and its spread."""

from __future__ import annotations

import re
import zlib
from collections.abc import Sequence
from dataclasses import dataclass, fields
from functools import cached_property
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from scheduler.core.length_distribution import Floats
from scheduler.errors import InferQueueError
from scheduler.file_utils import describe_os_error
from scheduler.predictors.distilbert import EMBEDDING_SIZE
from scheduler.predictors.error_distribution import ERRORS
from scheduler.predictors.npz_files import load_arrays, save_arrays
from scheduler.predictors.prompt_features import PromptSummary, text_features

SHIPPED_HEAD = Path(__file__).parent / "data" / "head.npz"
_KIND = "a predictor head"
_FORMAT = 1
TERMS = 1 << 16
_TERM = re.compile(r"[^\W\d]+|\S")
_CUE_WEIGHT = 0.1
_SHARPNESS = 2.5
POINT_SCALE = 160.0  # points are stored as bytes
Float32s = NDArray[np.float32]


def count_terms(questions: Sequence[PromptSummary]) -> Any:
    """A sparse row of hashed words and word pairs for each question."""
    from scipy import sparse  # It would double the start of a predictor that has no head.

    columns: list[int] = []
    starts = [0]
    for question in questions:
        words = _TERM.findall(question.text.lower())
        terms = (*words, *map(" ".join, pairwise(words)))
        columns += {zlib.crc32(term.encode()) % TERMS for term in terms}
        starts.append(len(columns))
    ones = np.ones(len(columns), np.float32)
    return sparse.csr_array((ones, columns, starts), shape=(len(questions), TERMS))


def gaussian_kernel(a: Float32s, b: Float32s) -> Float32s:
    """The Gaussian kernel between each row of `a` and each of `b`."""
    kernel: Float32s = a @ b.T
    kernel *= 2 * _SHARPNESS
    kernel -= _SHARPNESS * (a * a).sum(1)[:, None]
    kernel -= _SHARPNESS * (b * b).sum(1)
    np.exp(kernel, out=kernel)
    return kernel


@dataclass(frozen=True)
class Features:
    points: Float32s
    cues: Float32s
    terms: Any


@dataclass(frozen=True)
class RegressionHead:
    """Kernel regression. Each weight has two columns: log length, and log spread."""

    center: NDArray[Any]
    projection: NDArray[Any]
    rarity: NDArray[Any]
    points: NDArray[np.int8]
    point_weights: Float32s
    cue_weights: Float32s
    term_weights: NDArray[Any]
    intercept: Float32s
    errors: Floats  # their survival over `ERRORS`

    @cached_property
    def _unpacked(self) -> tuple[Float32s, Float32s, Float32s]:
        return (
            self.projection.astype(np.float32),
            self.points.astype(np.float32) / np.float32(POINT_SCALE),
            self.term_weights.astype(np.float32),
        )

    @cached_property
    def identity(self) -> int:
        return zlib.crc32(self.point_weights.tobytes())

    def features(self, questions: Sequence[PromptSummary], vectors: Float32s) -> Features:
        cues = np.array([text_features(question) for question in questions], np.float32)
        points = (with_cues(vectors, cues) - self.center) @ self._unpacked[0]
        terms = count_terms(questions)
        terms.data *= self.rarity[terms.indices]
        norms = np.sqrt(terms.multiply(terms).sum(axis=1)) + 1e-6
        terms.data /= np.repeat(norms, np.diff(terms.indptr))
        return Features(points, cues, terms)

    def predict(self, features: Features) -> Floats:
        """A row of log length and log spread for each question."""
        _, points, term_weights = self._unpacked
        near = [
            gaussian_kernel(features.points[start : start + 1024], points) @ self.point_weights
            for start in range(0, len(features.points), 1024)
        ]
        linear = features.cues @ self.cue_weights + features.terms @ term_weights
        return np.asarray(np.vstack(near) + linear + self.intercept, dtype=np.float64)

    def save(self, path: Path) -> None:
        save_arrays(path, _KIND, _FORMAT, {f.name: getattr(self, f.name) for f in fields(self)})

    @classmethod
    def load(cls, path: Path) -> RegressionHead:
        try:
            head = cls(**load_arrays(path, _KIND, _FORMAT))
            probe = head.features(
                [PromptSummary("probe", 5)], np.zeros((1, EMBEDDING_SIZE), np.float32)
            )
            if head.predict(probe).shape != (1, 2) or head.errors.shape != ERRORS.shape:
                raise ValueError("its arrays have the wrong shapes")
        except (OSError, ValueError, TypeError, IndexError) as error:
            cause = describe_os_error(error) if isinstance(error, OSError) else error
            raise InferQueueError(
                f"Cannot use {path} as a predictor: {cause}. Give --predictor a name from --help, "
                "or a file that `iq-console train` wrote."
            ) from None
        return head


def with_cues(vectors: Float32s, cues: Float32s) -> Float32s:
    return np.hstack([vectors, cues * np.float32(_CUE_WEIGHT)])
