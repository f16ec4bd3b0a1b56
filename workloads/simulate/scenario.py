"""A workload made ready to simulate: its lengths, predictions and arrival times."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from scheduler.core.batch_size import max_throughput_batch_size
from scheduler.core.cost_model import CostModel, StepWork
from scheduler.core.length_distribution import Floats, LengthDistribution
from scheduler.core.settings import Settings
from scheduler.simulation.simulated_drafts import DraftPattern
from scheduler.simulation.simulator import SimulatedRequest
from scheduler.telemetry.recordings.sequential_reader import Warn
from workloads.simulate.length_predictions import predict_rows
from workloads.traffic.send_schedule import TrafficSpec, build_schedule, repeat_numbers
from workloads.workload_row import WorkloadRow

# The predictor's labels stop here, so the tail beyond is no basis for drawing a length.
_DRAWN_CAP = 4096
_TEMPLATE_TOKENS = 64  # A shared prefix up to this long is only the chat template's.


def _with_length(row: WorkloadRow, guess: LengthDistribution, share: float) -> WorkloadRow:
    """Where the length is unknown, take that quantile of the prediction."""
    if row.output_tokens is not None and not row.interrupted:
        return row
    generated = row.output_tokens or 0
    lengths = (row.predicted or guess).capped(_DRAWN_CAP + generated)
    return replace(row, output_tokens=round(lengths.quantile(share, generated)))


@dataclass(frozen=True)
class Scenario:
    """Every row has a length."""

    rows: Sequence[WorkloadRow]
    predicted: Sequence[LengthDistribution]
    predictor: str

    @classmethod
    def from_rows(
        cls,
        rows: Sequence[WorkloadRow],
        predictor: str | None = None,
        *,
        state_dir: Path | None = None,
        shuffle_seed: int | None = None,
        warn: Warn = lambda _: None,
    ) -> Scenario:
        """With a `shuffle_seed`, the lengths are dealt out among the rows."""
        has_text = any(row.messages for row in rows)
        if predictor in (None, "distilbert"):
            predictor = "distilbert" if has_text else "prompt-length"
        assert predictor is not None
        if shuffle_seed is not None:
            dealt = (rows[i] for i in np.random.default_rng(shuffle_seed).permutation(len(rows)))
            rows = [
                replace(
                    row,
                    output_tokens=other.output_tokens,
                    censored=other.censored,
                    interrupted=other.interrupted,
                )
                for row, other in zip(rows, dealt, strict=True)
            ]
        if interrupted := sum(row.interrupted for row in rows):
            warn(
                f"The run ended with {interrupted} of {len(rows)} requests in flight. Each policy "
                "serves them to their end, at lengths drawn from their predictions."
            )
        unsized = (row for row in rows if row.output_tokens is None)
        if unknown := sum(not (row.early_exit or row.interrupted) for row in unsized):
            warn(
                f"{unknown} of {len(rows)} rows have no output_tokens. Theirs are drawn from the "
                "predictions, which flatters the predictor; `iq-console label` measures real ones."
            )
        guesser = "prompt-length" if predictor == "oracle" else predictor
        predicted = predict_rows(rows, guesser, state_dir)
        shares = np.random.default_rng(0).random(len(rows))
        filled = list(map(_with_length, rows, predicted, shares))
        if predictor == "oracle":
            predicted = predict_rows(filled, predictor, None)
        return cls(filled, predicted, predictor)

    def without_unused_cache(self) -> Scenario:
        """Leave the cache out where no prompts share more than a template. That halves the work."""
        shared = (row.blocks.ends[:-1].max(initial=0) for row in self.rows if row.blocks)
        if max(shared, default=0) > _TEMPLATE_TOKENS or any(
            row.is_follow_up or row.cached_tokens > _TEMPLATE_TOKENS for row in self.rows
        ):
            return self
        return replace(self, rows=[replace(row, blocks=None) for row in self.rows])

    def _tokens(self) -> tuple[Floats, Floats, Floats]:
        rows = self.rows
        prompt = np.array([row.prompt_length for row in rows], dtype=np.float64)
        output = np.array([min(r.output_tokens or 1, r.max_tokens or np.inf) for r in rows])
        return prompt, np.array([row.cached_tokens for row in rows], dtype=np.float64), output

    def mean_kv_tokens(self) -> float:
        """What a running request holds, averaged over the time that it runs."""
        prompt, _, output = self._tokens()
        return float(np.average(prompt + output / 2, weights=output))

    def max_kv_tokens(self) -> int:
        return max(r.prompt_tokens + r.output_tokens for r in self.requests(TrafficSpec(), seed=0))

    def capacity_per_s(self, settings: Settings, cost: CostModel) -> float:
        """Requests a second with the slots or the pool always full, or at the best width."""
        prompt, cached, output = self._tokens()
        cells = self.mean_kv_tokens()
        batch = max(1, min(settings.slots, int(settings.kv_tokens / cells)))
        if settings.auto_slots:
            batch = max_throughput_batch_size(cost, settings.slots, settings.kv_tokens, cells)
        token_s = cost.decode_step_s(batch, batch * cells) / batch
        prefill_s = (prompt - cached) * (cost.prefill_s + cost.pair_s * (prompt + cached) / 2)
        work = StepWork(batch, int(batch * cells))
        gains = np.ones(len(self.rows))
        for place, row in enumerate(self.rows):
            if row.draft_guesses[0]:
                own = DraftPattern.from_counts(
                    row.prompt_length, int(output[place]), *row.draft_guesses
                )
                gains[place] = own.speedup(work, cost, settings)
        return settings.replicas / float((prefill_s + output * token_s / gains).mean())

    def requests(self, traffic: TrafficSpec, seed: int) -> list[SimulatedRequest]:
        requests: list[SimulatedRequest] = []
        # The others are fitted to this very file, or were calibrated when they were recorded.
        foreign = self.predictor not in ("column", "oracle", "prompt-length")
        by = "distilbert" if foreign else "simulated"
        plan = build_schedule(self.rows, traffic, seed)
        for (position, arrival_s, think_s), play in zip(plan, repeat_numbers(plan), strict=True):
            row = self.rows[position]
            prompt_tokens = row.prompt_length
            cached_tokens = row.cached_tokens
            if think_s is not None and row.blocks is None:
                # A later turn holds the one before it and its answer, and finds them cached.
                cached_tokens = requests[-1].prompt_tokens + requests[-1].output_tokens
                prompt_tokens = (
                    cached_tokens + replace(row, messages=row.messages[-1:]).prompt_length
                )
            requests.append(
                SimulatedRequest(
                    arrival_s,
                    prompt_tokens,
                    row.output_tokens or 1,
                    self.predicted[position],
                    row.max_tokens,
                    cached_tokens,
                    row.tenant,
                    row.service_class,
                    row.weight,
                    think_s,
                    row.max_people,
                    row.streams,
                    by,
                    row.blocks,
                    f"{play} {row.cache_scope}",  # a row that comes again must not find itself cached
                    row.conversation,
                    row.calls_tool,
                    row.early_exit,
                    row.model,
                    row.image_tokens,
                    row.inputs,
                    row.draft_guesses,
                    row.has_prediction,
                )
            )
        return requests
