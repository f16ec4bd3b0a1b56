"""Prepares a workload for simulation, giving each request a true and a predicted output length."""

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

# The predictor's training labels stop at this length, so a longer one is never drawn.
_MAX_DRAWN_TOKENS = 4096
# A shared prefix up to this long is only the chat template's.
_TEMPLATE_TOKENS = 64
# These predictors are fitted to the workload itself, or were calibrated when it was recorded.
_CALIBRATED_PREDICTORS = ("column", "oracle", "prompt-length")


@dataclass(frozen=True)
class Scenario:
    """A workload ready to simulate: each request has a true and a predicted output length."""

    rows: Sequence[WorkloadRow]
    predictions: Sequence[LengthDistribution]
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
        """Predicts each request's output length, and samples a true one where the file has none.

        With a `shuffle_seed`, the true lengths are first shuffled among the requests, so that a
        prompt says nothing about its length.
        """
        if predictor is None or predictor == "distilbert":
            has_text = any(row.messages for row in rows)
            predictor = "distilbert" if has_text else "prompt-length"
        if shuffle_seed is not None:
            rows = _shuffle_lengths(rows, shuffle_seed)
        _warn_of_unknown_lengths(rows, warn)
        # The oracle needs the true lengths, so another predictor fills in the missing ones first.
        first_predictor = "prompt-length" if predictor == "oracle" else predictor
        predictions = predict_rows(rows, first_predictor, state_dir)
        quantiles = np.random.default_rng(0).random(len(rows))
        rows = list(map(_with_true_length, rows, predictions, quantiles))
        if predictor == "oracle":
            predictions = predict_rows(rows, "oracle", None)
        return cls(rows, predictions, predictor)

    def without_unused_cache(self) -> Scenario:
        """Returns this workload without prompt block hashes, if a prefix cache would not help.

        That is when the prompts share no more than the chat template. Without the hashes no prefix
        cache is simulated, which halves the simulation's work.
        """
        for row in self.rows:
            shared_tokens = row.blocks.ends[:-1].max(initial=0) if row.blocks else 0
            if row.is_follow_up or max(shared_tokens, row.cached_tokens) > _TEMPLATE_TOKENS:
                return self
        return replace(self, rows=[replace(row, blocks=None) for row in self.rows])

    def requests(self, traffic: TrafficSpec, seed: int) -> list[SimulatedRequest]:
        """Returns the requests to simulate, with arrival times from `traffic` and `seed`."""
        predicted_by = "simulated" if self.predictor in _CALIBRATED_PREDICTORS else "distilbert"
        schedule = build_schedule(self.rows, traffic, seed)
        requests: list[SimulatedRequest] = []
        for scheduled, repeat in zip(schedule, repeat_numbers(schedule), strict=True):
            row = self.rows[scheduled.row_index]
            prompt_tokens = row.prompt_length
            cached_tokens = row.cached_tokens
            if scheduled.is_follow_up and row.blocks is None:
                # The prompt holds the last turn and its answer, and finds both in the cache.
                cached_tokens = requests[-1].prompt_tokens + requests[-1].output_tokens
                new_tokens = replace(row, messages=row.messages[-1:]).prompt_length
                prompt_tokens = cached_tokens + new_tokens
            request = SimulatedRequest(
                arrival_s=scheduled.arrival_s,
                prompt_tokens=prompt_tokens,
                output_tokens=row.output_tokens or 1,
                predicted=self.predictions[scheduled.row_index],
                max_tokens=row.max_tokens,
                cached_tokens=cached_tokens,
                tenant=row.tenant,
                service_class=row.service_class,
                weight=row.weight,
                think_s=scheduled.think_s,
                max_people=row.max_people,
                streams=row.streams,
                predicted_by=predicted_by,
                blocks=row.blocks,
                # A row that is sent again must not find its earlier self in the cache.
                cache_scope=f"{repeat} {row.cache_scope}",
                conversation=row.conversation,
                calls_tool=row.calls_tool,
                early_exit=row.early_exit,
                model=row.model,
                image_tokens=row.image_tokens,
                inputs=row.inputs,
                draft_guesses=row.ngram_hits_and_misses,
                has_prediction=row.has_predicted_output,
            )
            requests.append(request)
        return requests

    def mean_kv_tokens(self) -> float:
        """Returns the KV tokens that a running request holds, averaged over its decode steps."""
        output_tokens = self._output_tokens()
        return float(np.average(self._prompt_tokens() + output_tokens / 2, weights=output_tokens))

    def max_kv_tokens(self) -> int:
        """Returns the KV tokens that the largest request holds when it finishes."""
        requests = self.requests(TrafficSpec(), seed=0)
        return max(request.prompt_tokens + request.output_tokens for request in requests)

    def capacity_per_s(self, settings: Settings, cost: CostModel) -> float:
        """Returns how many requests per second the server can finish when its batch is always full.

        Simulated loads are given as fractions of this rate. It is the number of replicas divided by
        the mean seconds of a replica's time that one request uses, according to `cost`.
        """
        kv_tokens_each = self.mean_kv_tokens()
        if settings.auto_slots:
            batch_size = max_throughput_batch_size(
                cost, settings.slots, settings.kv_tokens, kv_tokens_each
            )
        else:
            batch_size = max(1, min(settings.slots, int(settings.kv_tokens / kv_tokens_each)))
        token_s = cost.decode_step_s(batch_size, batch_size * kv_tokens_each) / batch_size

        prompt = self._prompt_tokens()
        cached = np.array([row.cached_tokens for row in self.rows], dtype=np.float64)
        output = self._output_tokens()
        prefill_s = (prompt - cached) * (cost.prefill_s + cost.pair_s * (prompt + cached) / 2)

        step_work = StepWork(batch_size, int(batch_size * kv_tokens_each))
        speculation_speedups = np.ones(len(self.rows))
        for i, row in enumerate(self.rows):
            right, wrong = row.ngram_hits_and_misses
            if right:
                drafts = DraftPattern.from_counts(row.prompt_length, int(output[i]), right, wrong)
                speculation_speedups[i] = drafts.speedup(step_work, cost, settings)
        decode_s = output * token_s / speculation_speedups
        return settings.replicas / float((prefill_s + decode_s).mean())

    def _prompt_tokens(self) -> Floats:
        return np.array([row.prompt_length for row in self.rows], dtype=np.float64)

    def _output_tokens(self) -> Floats:
        return np.array(
            [min(row.output_tokens or 1, row.max_tokens or np.inf) for row in self.rows]
        )


def _shuffle_lengths(rows: Sequence[WorkloadRow], seed: int) -> list[WorkloadRow]:
    donors = [rows[i] for i in np.random.default_rng(seed).permutation(len(rows))]
    return [
        replace(
            row,
            output_tokens=donor.output_tokens,
            censored=donor.censored,
            interrupted=donor.interrupted,
        )
        for row, donor in zip(rows, donors, strict=True)
    ]


def _warn_of_unknown_lengths(rows: Sequence[WorkloadRow], warn: Warn) -> None:
    interrupted = [row for row in rows if row.interrupted]
    if interrupted:
        warn(
            f"The run ended with {len(interrupted)} of {len(rows)} requests in flight. Each policy "
            "serves them to their end, at lengths drawn from their predictions."
        )
    unlabelled = [
        row for row in rows if row.output_tokens is None and not (row.early_exit or row.interrupted)
    ]
    if unlabelled:
        warn(
            f"{len(unlabelled)} of {len(rows)} rows have no output_tokens. Theirs are drawn from "
            "the predictions, which flatters the predictor; `iq-console label` measures real ones."
        )


def _with_true_length(
    row: WorkloadRow, prediction: LengthDistribution, quantile: float
) -> WorkloadRow:
    """Gives a request whose output length is unknown a length sampled from its prediction.

    `quantile` is the random draw. The length is at least what the request had already generated.
    """
    if row.output_tokens is not None and not row.interrupted:
        return row
    generated = row.output_tokens or 0
    lengths = (row.predicted or prediction).capped(_MAX_DRAWN_TOKENS + generated)
    return replace(row, output_tokens=round(lengths.quantile(quantile, generated)))
