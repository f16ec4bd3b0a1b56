"""What `transformers` makes of the starter embedder and reranker."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from scheduler.models.sources.pull import EMBEDDER, RERANKER


def _outputs(name: str, kind: str, inputs: Sequence[tuple[str, ...]]) -> list[Any]:
    import torch
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    model = getattr(transformers, kind).from_pretrained(name)
    with torch.inference_mode():
        return [model(**tokenizer(*one, return_tensors="pt"))[0][0].numpy() for one in inputs]


def reference_embeddings(texts: Sequence[str]) -> NDArray[np.float32]:
    """Pooled by the mean, and of unit length."""
    rows = _outputs(EMBEDDER, "AutoModel", [(text,) for text in texts])
    means = np.array([own.mean(axis=0) for own in rows])
    return np.asarray(means / np.linalg.norm(means, axis=1, keepdims=True))


def reference_scores(query: str, documents: Sequence[str]) -> NDArray[np.float32]:
    """As logits."""
    pairs = [(query, document) for document in documents]
    return np.concatenate(_outputs(RERANKER, "AutoModelForSequenceClassification", pairs))
