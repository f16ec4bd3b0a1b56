"""Frozen DistilBERT: a prompt's two ends go in, one vector comes out."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from scheduler.errors import InferQueueError

DISTILBERT_REPO = "distilbert/distilbert-base-uncased"
EMBEDDING_SIZE = 2 * 768
_FIRST = 80
_LAST = 46
_BATCH = 16


def _load(kind: Any) -> Any:
    try:
        return kind.from_pretrained(DISTILBERT_REPO, local_files_only=True)
    except (OSError, ValueError):
        return kind.from_pretrained(DISTILBERT_REPO)


class DistilBertEncoder:
    def __init__(self, threads: int | None = None) -> None:
        """It runs on the CPU, since all of a GPU's memory is planned for the models."""
        try:
            import torch
            import transformers

            transformers.logging.set_verbosity_error()
            transformers.logging.disable_progress_bar()
            model = _load(transformers.AutoModel)
            self._tokenizer = _load(transformers.AutoTokenizer)
        except Exception as error:  # the hub's client raises many kinds
            cause = (str(error).splitlines() or [type(error).__name__])[0]
            raise InferQueueError(
                f"Cannot load {DISTILBERT_REPO}: {cause} Check the network, or use --predictor prompt-length."
            ) from None
        if threads:
            torch.set_num_threads(threads)
        # Over twice as fast where the processor has it, and far slower where it has not.
        bfloat16 = getattr(torch.cpu, "_is_avx512_bf16_supported", bool)()
        self._model = model.eval().to(torch.bfloat16 if bfloat16 else torch.float32)

    def embed(self, texts: Sequence[str], progress: bool = False) -> NDArray[np.float32]:
        """The mean of the last layer beside its first token, for each text."""
        import torch
        from tqdm import tqdm

        tokenizer = self._tokenizer
        unique = list(dict.fromkeys(texts))
        rows = [
            [
                tokenizer.cls_token_id,
                *(ids if len(ids) <= _FIRST + _LAST else ids[:_FIRST] + ids[-_LAST:]),
                tokenizer.sep_token_id,
            ]
            for ids in tokenizer(unique, add_special_tokens=False)["input_ids"]
        ]
        vectors = np.zeros((len(rows), EMBEDDING_SIZE), np.float32)
        order = sorted(range(len(rows)), key=lambda i: len(rows[i]))  # so that little is padding
        hidden = None if progress and len(rows) > 10 * _BATCH else True
        for start in tqdm(range(0, len(rows), _BATCH), "Reading prompts", disable=hidden):
            chosen = order[start : start + _BATCH]
            batch = tokenizer.pad({"input_ids": [rows[i] for i in chosen]}, return_tensors="pt")
            with torch.inference_mode():
                states = self._model(**batch).last_hidden_state.float()
                mask = batch["attention_mask"][..., None]
                pooled = torch.cat([(states * mask).sum(1) / mask.sum(1), states[:, 0]], dim=1)
            vectors[chosen] = pooled.numpy()
        position = {text: i for i, text in enumerate(unique)}
        return vectors[[position[text] for text in texts]]
