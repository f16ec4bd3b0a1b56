"""Tiny models that embed or rerank, and a request for each of their routes."""

import string

from scheduler.models.sources import bert_to_gguf

EMBED_ROUTES = {
    "/v1/embeddings": lambda text: {"input": [text]},
    "/api/embed": lambda text: {"input": text},
    "/api/embeddings": lambda text: {"prompt": text},
    "/embedding": lambda text: {"content": text},
}
RERANK_ROUTES = {
    "/v2/rerank": lambda text: {"query": "a", "documents": [text]},
    "/rerank": lambda text: {"query": "a", "texts": [text]},
}
SPECIAL = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]


def word_pieces(letters):
    """A vocabulary in which each letter can start a word or continue one."""
    return [*SPECIAL, "[unused0]", *string.punctuation, *letters, *(f"##{one}" for one in letters)]


def random_bert(reranks=False):
    """A `transformers` model over the lower-case letters, with a context of 64 tokens."""
    import torch
    import transformers

    torch.manual_seed(0)
    config = transformers.BertConfig(
        vocab_size=len(word_pieces(string.ascii_lowercase)),
        hidden_size=64,
        num_hidden_layers=1,
        num_attention_heads=2,
        intermediate_size=64,
        max_position_embeddings=64,
        initializer_range=0.2,
        num_labels=1,
    )
    kind = transformers.BertForSequenceClassification if reranks else transformers.BertModel
    return kind(config).eval().requires_grad_(False)


def write_bert(model, path):
    """Convert a `random_bert` as the starters are converted."""
    folder = path.with_suffix("")
    model.save_pretrained(folder)
    words = word_pieces(string.ascii_lowercase)
    (folder / "vocab.txt").write_text("".join(f"{word}\n" for word in words))
    bert_to_gguf.convert(folder, path.stem, path)
    return path
