"""Divides a step into passes, each of which is one call of `llama_decode`, and counts their work.

llama.cpp attends over each sequence's own cells only where every sequence in the pass has the same
number of tokens. Otherwise each row goes over all their cells, and masks the others'. A pass of
its own spares a prompt that, at the price of reading the weights again.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from scheduler.core.cost_model import UPLOAD_ROWS, CostModel, StepWork
from scheduler.core.step_plan import BatchItem


class Pass(NamedTuple):
    rows: int = 0
    cells: int = 0  # of all its sequences
    own_pairs: int = 0  # each row times its own sequence's cells
    run: int = 0  # the tokens of each sequence, or 0 if they differ

    def with_feed(self, feed: BatchItem) -> Pass:
        end = feed.start + feed.num_tokens
        run = feed.num_tokens if not self.rows or self.run == feed.num_tokens else 0
        return Pass(
            self.rows + feed.num_tokens,
            self.cells + end,
            self.own_pairs + feed.num_tokens * end,
            run,
        )

    def masked(self, cost: CostModel, used_cells: int) -> int:
        if cost.dense:
            return max(0, self.rows * used_cells - self.own_pairs)
        if self.run:
            return 0
        return max(0, self.rows * min(self.cells, used_cells) - self.own_pairs)

    def backend_s(self, cost: CostModel, used_cells: int) -> float:
        """What it costs beyond its tokens and their own attention."""
        upload_s = cost.upload_s * (self.rows >= UPLOAD_ROWS)
        return cost.masked_s * self.masked(cost, used_cells) + cost.pool_s * used_cells + upload_s


def split_into_passes(
    decodes: Sequence[BatchItem], chunks: Sequence[BatchItem], cost: CostModel, used_cells: int
) -> tuple[StepWork, frozenset[int]]:
    """The step's work, and the requests whose chunks begin a further pass."""
    context = sum(feed.start for feed in decodes)
    cells = context + len(decodes)
    passes = [Pass(len(decodes), cells, cells, run=1)]
    splits = []
    for chunk in chunks:
        last = passes[-1]
        joined = last.with_feed(chunk)
        alone = Pass().with_feed(chunk)
        apart_s = last.backend_s(cost, used_cells) + alone.backend_s(cost, used_cells)
        if last.rows and cost.prefill_base_s + apart_s < joined.backend_s(cost, used_cells):
            passes.append(alone)
            splits.append(chunk.id)
        else:
            passes[-1] = joined
    work = StepWork(
        decodes=len(decodes),
        context=context,
        prefill=sum(chunk.num_tokens for chunk in chunks),
        pairs=sum(chunk.num_tokens * (2 * chunk.start + chunk.num_tokens) // 2 for chunk in chunks),
        passes=len(splits),
        masked=sum(one.masked(cost, used_cells) for one in passes) if cost.masked_s else 0,
        pool=used_cells * len(passes) if cost.pool_s else 0,
        uploads=sum(one.rows >= UPLOAD_ROWS for one in passes) if cost.upload_s else 0,
    )
    return work, frozenset(splits)
