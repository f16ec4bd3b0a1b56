"""Says in plain words what limits a run, on what evidence, and what to try."""

from __future__ import annotations

import math
from collections import defaultdict, deque
from collections.abc import Iterable, Sequence

from msgspec import Struct

from scheduler.core.events import Controls, ModelMoved, RequestRecord, Sample
from scheduler.core.settings import Settings
from scheduler.telemetry.request_log import served_s, waited_s
from scheduler.telemetry.stats.request_summary import ttft_s

_SLOWED = 2.5


class Diagnosis(Struct, frozen=True):
    name: str
    evidence: str
    advice: str = ""


def busy_s(samples: Sequence[Sample]) -> float:
    return sum(s.copy_s + s.drafting_s + sum(row.seconds for row in s.steps) for s in samples)


def tokens_per_s(samples: Sequence[Sample]) -> float:
    """Of one replica, while it was busy."""
    return sum(sample.generated for sample in samples) / (busy_s(samples) or 1)


def _prefill_s(sample: Sample) -> float:
    """The part of its steps that the cost model puts down to prompts."""
    seconds = 0.0
    for row in sample.steps:
        if row.work.prefill:
            decodes = row.work.decodes
            cost = sample.cost
            alone_s = row.steps * cost.batch_s(decodes) if cost and decodes else 0.0
            attending_s = cost.context_s * row.work.context if cost else 0.0
            seconds += max(0.0, row.seconds - alone_s - attending_s)
    return seconds


def detect_slowdown(samples: Sequence[Sample]) -> Diagnosis | None:
    """Whether steps have lately run far slower than this run's own usual."""
    recent = [sample for sample in samples[-20:] if sample.steps][-3:]
    where = f" on replica {recent[-1].replica}" if recent and recent[-1].own else ""
    for phase, factors in (
        ("decode", [sample.decode_slowdown for sample in recent]),
        ("prefill", [sample.prefill_slowdown for sample in recent]),
    ):
        if len(factors) == 3 and min(factors) > _SLOWED:
            return Diagnosis(
                f"{phase} slowed",
                f"{phase} takes {factors[-1]:.1f} times its usual time{where}",
                "Look for another process on the GPU or the cores, or for throttling.",
            )
    return None


class Diagnoser:
    """Gathers the evidence, a request and a sample at a time."""

    def __init__(self) -> None:
        self._recent = defaultdict[str, deque[Sample]](lambda: deque(maxlen=3))  # by replica
        self._samples = self._cramped = self._requests = self._ended = self._pauses = 0
        self._busy_s = self._prefill_s = self._copy_s = self._pause_cost_s = 0.0
        self._wait_s = self._service_s = self._first_s = 0.0
        self._evicted = self._boosted = self._reloads = self._interrupted = self._chosen = 0
        self._loading_s = 0.0
        self._tenants: defaultdict[str, float] = defaultdict(float)
        self.held_until_s: dict[str, float] = {}

    def add_controls(self, controls: Controls) -> None:
        """A wait that the operator chose is no symptom."""
        self.held_until_s = {name: min(t, controls.t) for name, t in self.held_until_s.items()}
        self.held_until_s |= dict.fromkeys(controls.held_tenants, math.inf)

    def add_sample(self, sample: Sample, settings: Settings) -> None:
        """One in which steps ran."""
        self._recent[sample.replica].append(sample)
        self._samples += 1
        self._busy_s += busy_s([sample])
        self._prefill_s += _prefill_s(sample)
        self._copy_s += sample.copy_s
        own = sample.own or sample
        if sample.width is not None:
            self._cramped += sample.width.limited_by == "memory"
            self._chosen += 1
        elif sample.waiting and own.running < settings.slots:
            self._cramped += own.kv_running > (own.kv_tokens or settings.kv_tokens) / 2

    def add_model_change(self, move: ModelMoved) -> None:
        if move.state == "loaded" and move.loads > 1:
            self._reloads = self._reloads + 1
            self._loading_s = self._loading_s + move.load_s

    def add_record(self, record: RequestRecord, now: float) -> None:
        tenant = record.arrival.tenant
        came_s = record.arrival.t
        held = any(
            came_s < self.held_until_s.get(n, 0.0) for n in (tenant, tenant.partition("/")[0])
        )
        if held or (record.started_s is None and record.end):
            return
        self._requests += 1
        self._wait_s += (wait_s := waited_s(record, now))
        self._first_s += ttft_s(record) or wait_s
        self._pauses += record.pauses - record.losses
        self._interrupted += record.losses > 0
        self._pause_cost_s += record.pause_cost_s * (not record.losses)
        self._evicted += record.miss == "evicted"
        self._boosted += record.policy in ("boost", "deadline")
        self._tenants[record.arrival.tenant] += served_s(record, now)
        if record.end:
            self._ended += 1
            self._service_s += record.service_s

    def diagnosis(self) -> Diagnosis:
        for recent in self._recent.values():
            if slowed := detect_slowdown(list(recent)):
                return slowed
        if not self._samples or not self._requests:
            return Diagnosis("idle", "no work was measured")
        busy = self._busy_s or 1e-9
        if self._interrupted > self._requests / 5:
            return Diagnosis(
                "interrupted",
                f"{self._interrupted} of {self._requests} requests lost their replica",
                "The server's log, and the Replicas view, say why it stopped.",
            )
        if (loading := self._loading_s / (self._loading_s + busy)) > 0.2 and self._reloads >= 3:
            return Diagnosis(
                "swap-bound",
                f"{self._reloads} loads of models took {loading:.0%} of the busy time",
                "Let them fit together: raise --max-loaded, or give them smaller pools or files.",
            )
        # The model's price for recomputing, or the measured copies, whichever is more.
        if (lost := max(self._pause_cost_s, self._copy_s) / busy) > 0.15 and self._pauses >= 5:
            return Diagnosis(
                "thrashing",
                f"{self._pauses} pauses cost {min(1.0, lost):.0%} of the busy time",
                "Raise --kv-tokens and --host-memory"
                + ("." if self._chosen else ", or lower --slots."),
            )
        if (share := self._cramped / self._samples) > 0.25:
            return Diagnosis(
                "memory-bound",
                f"slots stood empty for want of KV cells {share:.0%} of the busy time",
                "Raise --kv-tokens, or make room for it with a smaller quantization of the model.",
            )
        wait_s = self._wait_s / self._requests
        service_s = self._service_s / self._ended if self._ended else busy
        queueing = wait_s > 0.5 * service_s
        prefill = self._prefill_s / busy
        if prefill > 0.5 and (queueing or self._first_s > self._requests):
            return Diagnosis(
                "prefill-bound",
                f"prompts took {prefill:.0%} of the busy time",
                "Raise --host-memory: prompts are being evicted, and read again."
                if self._evicted > self._requests / 20
                else "Shorten prompts, or keep what they share at their start, to be reused.",
            )
        evidence = f"mean wait {wait_s:.1f}s against {service_s:.1f}s of service"
        if queueing:
            return Diagnosis("queue-bound", evidence, self._for_a_queue())
        return Diagnosis("healthy", evidence)

    def _for_a_queue(self) -> str:
        options = ["the boost policy"] if self._boosted < self._requests / 2 else []
        if not self._chosen:
            options.append("--slots auto")
        advice = "`iq-console plan` says what one more GPU buys."
        if options:
            advice = f"Try {', or '.join(options)}; {advice}"
        tenant, most_s = max(self._tenants.items(), key=lambda pair: pair[1])
        if len(self._tenants) > 1 and (share := most_s / (sum(self._tenants.values()) or 1)) > 0.6:
            return (
                f"{tenant[:64]} had {share:.0%} of the service, which a limit would curb. {advice}"
            )
        return advice


def diagnose(
    records: Sequence[RequestRecord],
    samples: Sequence[Sample],
    settings: Settings,
    now: float,
    controls: Iterable[Controls] = (),
    moves: Iterable[ModelMoved] = (),
) -> Diagnosis:
    diagnoser = Diagnoser()
    for one in controls:
        diagnoser.add_controls(one)
    for move in moves:
        diagnoser.add_model_change(move)
    for sample in samples:
        if sample.steps:
            diagnoser.add_sample(sample, settings)
    for record in records:
        diagnoser.add_record(record, now)
    return diagnoser.diagnosis()
