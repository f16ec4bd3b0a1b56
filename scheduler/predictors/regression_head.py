"""Predicts an answer's log length, and the size of the error, from the prompt's embedding.

The head is a kernel regression with three parts, which are summed: a Gaussian kernel between the
prompt's projected embedding and those of the training prompts, a linear term in the prompt's text
features, and a linear term in its hashed words and word pairs.
"""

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
from scheduler.predictors.distilbert_embeddings import EMBEDDING_SIZE
from scheduler.predictors.error_distribution import ERROR_GRID
from scheduler.predictors.npz_files import load_arrays, save_arrays
from scheduler.predictors.prompt_features import PromptSummary, text_features

Float32s = NDArray[np.float32]

SHIPPED_HEAD = Path(__file__).parent / "data" / "head.npz"
# Words and word pairs are hashed into this many buckets.
TERM_BUCKETS = 1 << 16
# The training prompts' points are multiplied by this, and stored as signed bytes.
POINT_SCALE = 160.0
# Kernels are computed for this many prompts at a time, to bound their memory.
BLOCK_ROWS = 1024

_FILE_KIND = "a predictor head"
_FILE_FORMAT = 1
_WORD = re.compile(r"[^\W\d]+|\S")
# The text features are scaled by this before they are appended to an embedding.
_TEXT_FEATURE_SCALE = 0.1
# The Gaussian kernel is exp(-gamma * squared distance).
_KERNEL_GAMMA = 2.5


def hash_terms(prompts: Sequence[PromptSummary]) -> Any:
    """Returns a sparse matrix that marks the hashed words and word pairs of each prompt."""
    from scipy import sparse  # Importing scipy would double the start of a headless predictor.

    columns: list[int] = []
    row_starts = [0]
    for prompt in prompts:
        words = _WORD.findall(prompt.text.lower())
        terms = (*words, *map(" ".join, pairwise(words)))
        columns += {zlib.crc32(term.encode()) % TERM_BUCKETS for term in terms}
        row_starts.append(len(columns))
    ones = np.ones(len(columns), np.float32)
    return sparse.csr_array((ones, columns, row_starts), shape=(len(prompts), TERM_BUCKETS))


def gaussian_kernel(a: Float32s, b: Float32s) -> Float32s:
    """Returns the Gaussian kernel between each row of `a` and each row of `b`."""
    kernel: Float32s = a @ b.T
    kernel *= 2 * _KERNEL_GAMMA
    kernel -= _KERNEL_GAMMA * (a * a).sum(1)[:, None]
    kernel -= _KERNEL_GAMMA * (b * b).sum(1)
    np.exp(kernel, out=kernel)
    return kernel


def append_text_features(embeddings: Float32s, features: Float32s) -> Float32s:
    """Concatenates each prompt's DistilBERT embedding and its rule-based features, before PCA."""
    return np.hstack([embeddings, features * np.float32(_TEXT_FEATURE_SCALE)])


@dataclass(frozen=True)
class HeadInputs:
    """The regression head's inputs, a row for each prompt: embedding, text features and words."""

    points: Float32s  # The embeddings and text features, projected onto principal components.
    text_features: Float32s
    terms: Any  # A sparse matrix of hashed terms, weighted by rarity, with rows of length 1.


@dataclass(frozen=True)
class RegressionHead:
    """The trained weights that map a prompt to its answer's log length and log expected error.

    Each array of weights has those two columns. The fields' names are the keys of a saved file.
    """

    center: NDArray[Any]  # The mean input, which is subtracted before the projection.
    projection: NDArray[Any]
    rarity: NDArray[Any]  # The inverse document frequency of each hashed term.
    points: NDArray[np.int8]  # The projected training prompts, times `POINT_SCALE`.
    point_weights: Float32s
    cue_weights: Float32s  # The weights of the text features.
    term_weights: NDArray[Any]
    intercept: Float32s
    errors: Floats  # The survival function of the leave-one-out errors, on `ERROR_GRID`.

    @cached_property
    def identity(self) -> int:
        """A checksum of the weights, which ties corrections learned online to this predictor."""
        return zlib.crc32(self.point_weights.tobytes())

    # The large arrays are stored in fewer bits, and are widened once for arithmetic.

    @cached_property
    def _projection32(self) -> Float32s:
        return self.projection.astype(np.float32)

    @cached_property
    def _points32(self) -> Float32s:
        return self.points.astype(np.float32) / np.float32(POINT_SCALE)

    @cached_property
    def _term_weights32(self) -> Float32s:
        return self.term_weights.astype(np.float32)

    def inputs(self, prompts: Sequence[PromptSummary], embeddings: Float32s) -> HeadInputs:
        """Computes what `predict` needs from some prompts and their DistilBERT embeddings."""
        features = np.array([text_features(prompt) for prompt in prompts], np.float32)
        points = (append_text_features(embeddings, features) - self.center) @ self._projection32
        terms = hash_terms(prompts)
        terms.data *= self.rarity[terms.indices]
        norms = np.sqrt(terms.multiply(terms).sum(axis=1)) + 1e-6
        terms.data /= np.repeat(norms, np.diff(terms.indptr))
        return HeadInputs(points, features, terms)

    def predict(self, inputs: HeadInputs) -> Floats:
        """Returns a row for each prompt: its answer's log length, and the log expected error."""
        kernel_parts = []
        for start in range(0, len(inputs.points), BLOCK_ROWS):
            kernel = gaussian_kernel(inputs.points[start : start + BLOCK_ROWS], self._points32)
            kernel_parts.append(kernel @ self.point_weights)
        linear = inputs.text_features @ self.cue_weights + inputs.terms @ self._term_weights32
        return np.asarray(np.vstack(kernel_parts) + linear + self.intercept, dtype=np.float64)

    def save(self, path: Path) -> None:
        arrays = {field.name: getattr(self, field.name) for field in fields(self)}
        save_arrays(path, _FILE_KIND, _FILE_FORMAT, arrays)

    @classmethod
    def load(cls, path: Path) -> RegressionHead:
        """Reads trained weights, and tries them on one prompt so that a bad file fails at once."""
        try:
            head = cls(**load_arrays(path, _FILE_KIND, _FILE_FORMAT))
            embedding = np.zeros((1, EMBEDDING_SIZE), np.float32)
            probe = head.inputs([PromptSummary("probe", 5)], embedding)
            if head.predict(probe).shape != (1, 2) or head.errors.shape != ERROR_GRID.shape:
                raise ValueError("its arrays have the wrong shapes")
        except (OSError, ValueError, TypeError, IndexError) as error:
            cause = describe_os_error(error) if isinstance(error, OSError) else error
            raise InferQueueError(
                f"Cannot use {path} as a predictor: {cause}. Give --predictor a name from --help, "
                "or a file that `iq-console train` wrote."
            ) from None
        return head
