"""What a step of llama.cpp costs, in seconds."""

from __future__ import annotations

from bisect import bisect_left
from typing import Annotated

from msgspec import Meta, Struct
from msgspec.structs import replace

# Step time is not linear in the batch, so it is a table over these sizes. Recordings store it.
BATCH_SIZES = (1, 2, 3, 4, 5, 6, 7, 8, 12, 16, 24, 32, 64, 128, 256)
# From this many rows on, llama.cpp uploads the weights that are in host memory to the device.
UPLOAD_ROWS = 32

Seconds = Annotated[float, Meta(ge=0, le=1e12)]
Count = Annotated[int, Meta(ge=0, le=2**53)]


class StepWork(Struct, frozen=True, array_like=True, omit_defaults=True):
    """What a step does."""

    decodes: Count = 0
    context: Count = 0  # cells that the decoding requests attend to
    prefill: Count = 0
    pairs: Count = 0  # each prefilled token times the cells that it attends to
    passes: Count = 0  # calls of `llama_decode` beyond the first
    masked: Count = 0  # each row times the other sequences' cells that attention goes over
    pool: Count = 0  # cells in use, idle prefixes included, once for each pass
    uploads: Count = 0  # passes of at least `UPLOAD_ROWS`
    reshapes: Count = 0  # decoding steps with another number of rows than the step before


class MeasuredSteps(Struct, frozen=True, array_like=True):
    """Steps with the same number of decodes; the rest of `work` is summed over them."""

    work: StepWork
    steps: Count
    seconds: Seconds


class CostModel(Struct, frozen=True):
    decode_s: Annotated[tuple[Seconds, ...], Meta(min_length=15, max_length=15)]
    context_s: Seconds = 0.0
    prefill_base_s: Seconds = 0.0  # of a step that decodes nothing
    prefill_s: Seconds = 0.0
    pair_s: Seconds = 0.0
    copy_s: Seconds = 0.0  # to move one cell to host memory, or back
    image_s: Seconds = 0.0  # to make one cell of an image, before it is read
    # The rest depend on the back end. A term that it does not have is zero, and stays so in a fit.
    masked_s: Seconds = 0.0
    pool_s: Seconds = 0.0  # to convert one cell of a quantized pool
    upload_s: Seconds = 0.0
    reshape_s: Seconds = 0.0  # to build a step's graph, in place of replaying the last one
    dense: bool = False  # every row attends over the whole used pool

    def batch_s(self, decodes: int) -> float:
        i = min(bisect_left(BATCH_SIZES, decodes), len(BATCH_SIZES) - 1)
        if i == 0:
            return self.decode_s[0]
        share = (BATCH_SIZES[i] - decodes) / (BATCH_SIZES[i] - BATCH_SIZES[i - 1])
        return self.decode_s[i] - share * (self.decode_s[i] - self.decode_s[i - 1])

    def decode_step_s(self, decodes: int, context: float) -> float:
        """With no idle prefix in the pool."""
        cell_s = self.context_s + self.pool_s + self.dense * self.masked_s * max(0, decodes - 1)
        return self.batch_s(decodes) + cell_s * context + self.upload_s * (decodes >= UPLOAD_ROWS)

    def step_s(self, work: StepWork) -> float:
        base = self.batch_s(work.decodes) if work.decodes else self.prefill_base_s
        attention = self.context_s * work.context + self.pair_s * work.pairs
        attention += self.masked_s * work.masked + self.pool_s * work.pool
        fixed = self.prefill_base_s * work.passes + self.upload_s * work.uploads
        return (
            base
            + self.prefill_s * work.prefill
            + attention
            + fixed
            + self.reshape_s * work.reshapes
        )

    def idle_cell_s(self, rows: int) -> float:
        """What each idle cell in the pool adds to a step."""
        return self.pool_s + self.dense * self.masked_s * rows

    def prompt_s(self, tokens: int, start: int = 0) -> float:
        """To prefill `tokens` after `start` cells."""
        return tokens * (self.prefill_s + self.pair_s * (start + tokens / 2))

    def scaled(self, decode: float, prefill: float) -> CostModel:
        return replace(
            self,
            decode_s=tuple(seconds * decode for seconds in self.decode_s),
            context_s=self.context_s * decode,
            pool_s=self.pool_s * decode,
            reshape_s=self.reshape_s * decode,
            prefill_base_s=self.prefill_base_s * prefill,
            prefill_s=self.prefill_s * prefill,
            pair_s=self.pair_s * prefill,
            masked_s=self.masked_s * prefill,
            upload_s=self.upload_s * prefill,
        )

    def with_backend_terms_of(self, other: CostModel) -> CostModel:
        """With the terms that depend on the back end, in proportion to its own steps."""
        scale = self.batch_s(1) / max(other.batch_s(1), 1e-9)
        terms = {name: scale * getattr(other, name) for name in _BACKEND_TERMS}
        return replace(self, dense=other.dense, **terms)


_BACKEND_TERMS = ("masked_s", "pool_s", "upload_s", "reshape_s")


def embedding_cost(cost: CostModel) -> CostModel:
    """Of a model that reads each input by itself, and keeps nothing."""
    return CostModel(cost.decode_s, 0.0, cost.prefill_base_s / 4, cost.prefill_s / 4)


UNIT_COST = CostModel((1.0,) * len(BATCH_SIZES), prefill_base_s=1.0)

# Priors, not measurements: the rough shape of an 8B model on a GPU and of a small one on a CPU.
GPU_PRIOR = CostModel(
    tuple(0.012 + 0.0006 * (n - 1) for n in BATCH_SIZES), 3e-7, 0.012, 2.5e-4, 1e-8, 1e-5, 5e-4
)
CPU_PRIOR = CostModel(
    tuple(0.008 + 0.002 * (n - 1) for n in BATCH_SIZES), 3e-6, 0.008, 1.2e-3, 4e-7, 7e-6, 0.03
)
