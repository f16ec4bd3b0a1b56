"""Computes the outputs of the default embedder and reranker with `transformers`, for comparison."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from scheduler.models.sources.pull import EMBEDDER, RERANKER


def _outputs(repo: str, auto_class: str, inputs: Sequence[tuple[str, ...]]) -> list[Any]:
    import torch
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(repo)
    model = getattr(transformers, auto_class).from_pretrained(repo)
    with torch.inference_mode():
        return [model(**tokenizer(*texts, return_tensors="pt"))[0][0].numpy() for texts in inputs]


def reference_embeddings(texts: Sequence[str]) -> NDArray[np.float32]:
    """Return each text's embedding, pooled by the mean and scaled to unit length."""
    hidden_states = _outputs(EMBEDDER, "AutoModel", [(text,) for text in texts])
    means = np.array([states.mean(axis=0) for states in hidden_states])
    return np.asarray(means / np.linalg.norm(means, axis=1, keepdims=True))


def reference_scores(query: str, documents: Sequence[str]) -> NDArray[np.float32]:
    """Return each document's relevance to a query, as a logit."""
    pairs = [(query, document) for document in documents]
    return np.concatenate(_outputs(RERANKER, "AutoModelForSequenceClassification", pairs))
