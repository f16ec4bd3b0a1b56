"""Embeds the text of prompts with a frozen DistilBERT, as input for predicting answer lengths."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from scheduler.deferred_install import install_now
from scheduler.errors import InferQueueError

DISTILBERT_REPO = "distilbert/distilbert-base-uncased"
# An embedding joins two of DistilBERT's vectors: the mean of all tokens, and the first token.
EMBEDDING_SIZE = 2 * 768
# A prompt's instruction is usually at its start or its end, so only the two ends are read.
_FIRST_TOKENS = 80
_LAST_TOKENS = 46
_BATCH_SIZE = 16


def _load_pretrained(auto_class: Any) -> Any:
    """Loads DistilBERT's model or tokenizer from the local cache, or failing that downloads it."""
    try:
        return auto_class.from_pretrained(DISTILBERT_REPO, local_files_only=True)
    except (OSError, ValueError):
        return auto_class.from_pretrained(DISTILBERT_REPO)


class DistilBertEncoder:
    """Runs DistilBERT on the CPU, since all of a GPU's memory is reserved for the served models."""

    def __init__(self, threads: int | None = None) -> None:
        install_now("predictor")
        try:
            import torch
            import transformers

            transformers.logging.set_verbosity_error()
            transformers.logging.disable_progress_bar()
            model = _load_pretrained(transformers.AutoModel)
            self._tokenizer = _load_pretrained(transformers.AutoTokenizer)
        except Exception as error:  # Hugging Face's client raises errors of many classes.
            cause = (str(error).splitlines() or [type(error).__name__])[0]
            raise InferQueueError(
                f"Cannot load {DISTILBERT_REPO}: {cause} "
                "Check the network, or use --predictor prompt-length."
            ) from None
        if threads:
            torch.set_num_threads(threads)
        # bfloat16 is over twice as fast on a processor that supports it, and far slower on others.
        has_bfloat16 = getattr(torch.cpu, "_is_avx512_bf16_supported", lambda: False)()
        self._model = model.eval().to(torch.bfloat16 if has_bfloat16 else torch.float32)

    def embed(self, texts: Sequence[str], progress: bool = False) -> NDArray[np.float32]:
        """Returns one embedding for each text. `progress` shows a bar if there are many texts."""
        from tqdm import tqdm

        unique_texts = list(dict.fromkeys(texts))
        token_rows = self._tokenize(unique_texts)
        embeddings = np.zeros((len(token_rows), EMBEDDING_SIZE), np.float32)
        # Texts of similar length share a batch, so that little of each batch is padding.
        by_length = sorted(range(len(token_rows)), key=lambda i: len(token_rows[i]))
        # With `disable=None`, tqdm shows its bar only on a terminal.
        disable = None if progress and len(token_rows) > 10 * _BATCH_SIZE else True
        for start in tqdm(
            range(0, len(by_length), _BATCH_SIZE), "Reading prompts", disable=disable
        ):
            batch = by_length[start : start + _BATCH_SIZE]
            embeddings[batch] = self._embed_batch([token_rows[i] for i in batch])
        row_of = {text: i for i, text in enumerate(unique_texts)}
        return embeddings[[row_of[text] for text in texts]]

    def _tokenize(self, texts: list[str]) -> list[list[int]]:
        tokenizer = self._tokenizer
        rows = []
        for tokens in tokenizer(texts, add_special_tokens=False)["input_ids"]:
            if len(tokens) > _FIRST_TOKENS + _LAST_TOKENS:
                tokens = tokens[:_FIRST_TOKENS] + tokens[-_LAST_TOKENS:]
            rows.append([tokenizer.cls_token_id, *tokens, tokenizer.sep_token_id])
        return rows

    def _embed_batch(self, token_rows: list[list[int]]) -> NDArray[np.float32]:
        import torch

        batch = self._tokenizer.pad({"input_ids": token_rows}, return_tensors="pt")
        with torch.inference_mode():
            states = self._model(**batch).last_hidden_state.float()
            mask = batch["attention_mask"][..., None]
            mean = (states * mask).sum(1) / mask.sum(1)
            embeddings: NDArray[np.float32] = torch.cat([mean, states[:, 0]], dim=1).numpy()
        return embeddings
