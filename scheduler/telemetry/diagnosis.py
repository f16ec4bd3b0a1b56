"""Says in plain words what limits a run, on what evidence, and what to try."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from msgspec import Struct

from scheduler.core.events import Record, Sample
from scheduler.core.settings import Settings
from scheduler.telemetry.ledger import waited_s
from scheduler.telemetry.summary import ttft_s

_SLOWED = 2.5


class Diagnosis(Struct, frozen=True):
    name: str
    evidence: str
    advice: str = ""


def busy_s(samples: Sequence[Sample]) -> float:
    return sum(s.copy_s + sum(row.seconds for row in s.steps) for s in samples)


def _prefill_s(sample: Sample) -> float:
    """The part of its steps that the cost model puts down to prompts."""
    seconds = 0.0
    for row in sample.steps:
        if row.work.prefill:
            decodes, cost = row.work.decodes, sample.cost
            alone_s = row.steps * cost.batch_s(decodes) if cost and decodes else 0.0
            attending_s = cost.context_s * row.work.context if cost else 0.0
            seconds += max(0.0, row.seconds - alone_s - attending_s)
    return seconds


def _tokens_per_s(samples: Sequence[Sample]) -> float:
    return sum(sample.generated for sample in samples) / max(busy_s(samples), 1e-9)


def slowdown(samples: Sequence[Sample]) -> Diagnosis | None:
    """Whether steps have lately run far slower than this run's own usual."""
    recent = [sample for sample in samples[-20:] if sample.steps][-3:]
    for phase, factors in (
        ("decode", [sample.decode_slowdown for sample in recent]),
        ("prefill", [sample.prefill_slowdown for sample in recent]),
    ):
        if len(factors) == 3 and min(factors) > _SLOWED:
            return Diagnosis(
                f"{phase} slowed",
                f"{phase} takes {factors[-1]:.1f} times its usual time",
                "Look for another process on the GPU or the cores, or for throttling.",
            )
    return None


def diagnose(
    records: Sequence[Record], samples: Sequence[Sample], settings: Settings, now: float
) -> Diagnosis:
    samples = [sample for sample in samples if sample.steps]
    records = sorted((r for r in records if r.started_s is not None or not r.end), key=_arrival)
    if not samples or not records:
        return Diagnosis("idle", "no work was measured")
    busy = busy_s(samples) or 1e-9
    pauses = sum(record.pauses for record in records)
    # The model's price for recomputing, or the measured copies, whichever is more.
    lost = max(sum(r.pause_cost_s for r in records), sum(s.copy_s for s in samples)) / busy
    if lost > 0.15 and pauses >= 5:
        return Diagnosis(
            "thrashing",
            f"{pauses} pauses cost {min(1.0, lost):.0%} of the busy time",
            "Raise --kv-tokens and --host-memory, or lower --slots.",
        )
    starved_of_cells = [
        s
        for s in samples
        if s.waiting and s.running < settings.slots and s.kv_running > settings.kv_tokens / 2
    ]
    if (share := len(starved_of_cells) / len(samples)) > 0.25:
        return Diagnosis(
            "memory-bound",
            f"slots stood empty for want of KV cells {share:.0%} of the busy time",
            "Raise --kv-tokens; --kv-type q8_0 nearly halves what a cell takes.",
        )
    waits = [waited_s(record, now) for record in records]
    services = [record.service_s for record in records if record.end] or [busy]
    queueing = np.mean(waits) > 0.5 * np.mean(services)
    firsts = [ttft_s(record) or wait for record, wait in zip(records, waits, strict=True)]
    prefill = sum(map(_prefill_s, samples)) / busy
    if prefill > 0.5 and (queueing or np.mean(firsts) > 1.0):
        return Diagnosis(
            "prefill-bound",
            f"prompts took {prefill:.0%} of the busy time",
            "Shorten prompts, or keep what they share at their start so that it is reused.",
        )
    if queueing:
        half, middle = max(1, len(firsts) // 2), max(1, len(samples) // 2)
        before, after = np.mean(firsts[:half]), np.mean(firsts[-half:])
        trend = "rising" if after > 1.2 * before else "high"
        return Diagnosis(
            "queue-bound",
            f"first token {trend} ({before:.1f}s to {after:.1f}s) at "
            f"{_tokens_per_s(samples[:middle]):.0f} then "
            f"{_tokens_per_s(samples[-middle:]):.0f} tok/s",
            "Try more --slots or the boost policy; `iq-console plan` says what a second GPU buys.",
        )
    return Diagnosis(
        "healthy", f"mean wait {np.mean(waits):.1f}s against {np.mean(services):.1f}s of service"
    )


def _arrival(record: Record) -> float:
    return record.arrival.t
