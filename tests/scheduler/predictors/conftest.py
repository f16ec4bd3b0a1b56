"""Shares one real DistilBERT, and its embeddings, among the predictor's tests."""

import numpy as np
import pytest

from scheduler.predictors.distilbert_embeddings import DistilBertEncoder


@pytest.fixture(scope="session")
def embed():
    """A function from texts to their embeddings, which computes each text's only once."""
    real_embed = DistilBertEncoder(threads=1).embed
    known = {}

    def embed(texts):
        new_texts = [text for text in texts if text not in known]
        if new_texts:
            known.update(zip(new_texts, real_embed(new_texts), strict=True))
        return np.array([known[text] for text in texts])

    return embed


@pytest.fixture
def shared_encoder(embed, monkeypatch):
    """Makes the commands that a test runs use the shared DistilBERT, and not load their own."""
    monkeypatch.setattr(DistilBertEncoder, "__init__", lambda self, threads=None: None)
    monkeypatch.setattr(
        DistilBertEncoder, "embed", lambda self, texts, progress=False: embed(texts)
    )
