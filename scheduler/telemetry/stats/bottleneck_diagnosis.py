"""Names a server's bottleneck, such as KV cache memory or prefill, with evidence and advice."""

from __future__ import annotations

import math
from collections import defaultdict, deque
from collections.abc import Iterable, Sequence

from msgspec import Struct

from scheduler.core.events import Controls, Handover, ModelStateChanged, RequestRecord, Sample
from scheduler.core.settings import Settings
from scheduler.telemetry.request_log import served_s, waited_s
from scheduler.telemetry.stats.request_summary import ttft_s

# A slowdown is this many busy samples in a row, each this many times slower than usual.
_SLOWDOWN_SAMPLES = 3
_SLOWDOWN_FACTOR = 2.5
# Those busy samples must be among this many of the latest samples.
_SLOWDOWN_WINDOW = 20
_NO_HANDOVER = Handover(run="", id=0)


class Diagnosis(Struct, frozen=True):
    """A server's bottleneck, such as "memory-bound", the figures that show it, and what to try."""

    name: str
    evidence: str
    advice: str = ""


def diagnose(
    records: Sequence[RequestRecord],
    samples: Sequence[Sample],
    settings: Settings,
    now: float,
    controls: Iterable[Controls] = (),
    moves: Iterable[ModelStateChanged] = (),
) -> Diagnosis:
    """Returns a server's main bottleneck, judged from its requests and its periodic metrics.

    `controls` tells which tenants the operator had paused, whose waits are ignored. `moves` is the
    models' loads and unloads.
    """
    diagnoser = Diagnoser()
    for change in controls:
        diagnoser.add_controls(change)
    for move in moves:
        diagnoser.add_model_change(move)
    for sample in samples:
        if sample.is_busy:
            diagnoser.add_sample(sample, settings)
    for record in records:
        diagnoser.add_record(record, now)
    return diagnoser.diagnosis()


def busy_s(samples: Sequence[Sample]) -> float:
    """Returns the total seconds of steps, KV cache copies and drafting in these metrics reports.

    An upstream's steps cannot be seen, so it counts as busy while it has a request.
    """
    return sum(
        sample.upstream.busy_s
        if sample.upstream
        else sample.copy_s + sample.drafting_s + sum(steps.seconds for steps in sample.steps)
        for sample in samples
    )


def tokens_per_s(samples: Sequence[Sample]) -> float:
    """Returns one replica's output tokens per second of busy time, from its metrics reports."""
    return sum(sample.generated for sample in samples) / (busy_s(samples) or 1)


def detect_slowdown(samples: Sequence[Sample]) -> Diagnosis | None:
    """Returns a diagnosis if the latest prefill or decode steps were far slower than usual."""
    busy_samples = [sample for sample in samples[-_SLOWDOWN_WINDOW:] if sample.steps]
    if len(busy_samples) < _SLOWDOWN_SAMPLES:
        return None
    recent = busy_samples[-_SLOWDOWN_SAMPLES:]
    where = f" on replica {recent[-1].replica}" if recent[-1].own else ""
    factors_by_phase = {
        "decode": [sample.decode_slowdown for sample in recent],
        "prefill": [sample.prefill_slowdown for sample in recent],
    }
    for phase, factors in factors_by_phase.items():
        if min(factors) > _SLOWDOWN_FACTOR:
            return Diagnosis(
                f"{phase} slowed",
                f"{phase} takes {factors[-1]:.1f} times its usual time{where}",
                "Look for another process on the GPU or the cores, or for throttling.",
            )
    return None


class Diagnoser:
    """Accumulates requests and gauge samples in bounded memory, and names the main bottleneck."""

    def __init__(self) -> None:
        # These come from the samples.
        self._recent_by_replica: defaultdict[str, deque[Sample]] = defaultdict(
            lambda: deque(maxlen=_SLOWDOWN_SAMPLES)
        )
        self._samples = 0
        self._memory_limited_samples = 0
        self._has_auto_slots = False
        self._busy_s = 0.0
        self._prefill_s = 0.0
        self._copy_s = 0.0

        # These come from the models' loads, and leave out each model's first.
        self._reloads = 0
        self._reload_s = 0.0

        # These come from the requests.
        self._requests = 0
        self._finished_requests = 0
        self._interrupted_requests = 0  # These lost their replica.
        self._evicted_requests = 0  # These missed the prefix cache because of an eviction.
        self._boosted_requests = 0  # These ran under `boost`, or under `deadline`, which uses it.
        self._preemptions = 0
        self._preemption_cost_s = 0.0
        self._wait_s = 0.0
        self._service_s = 0.0
        self._ttft_s = 0.0
        self._service_s_by_tenant: defaultdict[str, float] = defaultdict(float)

        # When each tenant's latest hold ended, or infinity while it lasts.
        self._held_until_s: dict[str, float] = {}

    def start_run(self) -> None:
        """Forgets which tenants the operator had paused, before the events of a restarted server.

        Event times count from the server's start, so the old pauses' times no longer apply.
        """
        self._held_until_s = {}

    def add_controls(self, controls: Controls) -> None:
        """Notes which tenants the operator has paused, so that their waits are not counted."""
        self._held_until_s = {
            tenant: min(until_s, controls.t) for tenant, until_s in self._held_until_s.items()
        }
        self._held_until_s |= dict.fromkeys(controls.held_tenants, math.inf)

    def add_sample(self, sample: Sample, settings: Settings) -> None:
        """Adds a replica's periodic report of step times and KV cache use.

        The caller must skip a report that is not busy.
        """
        self._recent_by_replica[sample.replica].append(sample)
        self._samples += 1
        self._busy_s += busy_s([sample])
        if sample.upstream:  # Its prefill and its KV cache are not this server's to tune.
            self._has_auto_slots |= sample.upstream.slots_from != "--slots"
            return
        self._prefill_s += _prefill_s(sample)
        self._copy_s += sample.copy_s
        if sample.width is not None:
            self._has_auto_slots = True
        if _is_memory_limited(sample, settings):
            self._memory_limited_samples += 1

    def add_model_change(self, event: ModelStateChanged) -> None:
        if event.state == "loaded" and event.loads > 1:
            self._reloads += 1
            self._reload_s += event.load_s

    def add_record(self, record: RequestRecord, now: float) -> None:
        """Adds a request's waiting time, service time and preemptions to the totals.

        It skips a request that ended without starting, and one whose tenant the operator had
        paused.
        """
        if self._was_held(record) or (record.end and record.started_s is None):
            return
        self._requests += 1
        wait_s = waited_s(record, now)
        self._wait_s += wait_s
        self._ttft_s += ttft_s(record) or wait_s
        # What happened to it before a restart says nothing about this run's settings.
        earlier = record.arrival.handover or _NO_HANDOVER
        losses = record.losses - earlier.losses
        self._preemptions += record.pauses - earlier.pauses - losses
        if losses:
            self._interrupted_requests += 1
        else:
            self._preemption_cost_s += record.pause_cost_s - earlier.pause_cost_s
        if record.miss == "evicted":
            self._evicted_requests += 1
        if record.policy in ("boost", "deadline"):
            self._boosted_requests += 1
        self._service_s_by_tenant[record.arrival.tenant] += served_s(record, now)
        if record.end:
            self._finished_requests += 1
            self._service_s += record.service_s

    def diagnosis(self) -> Diagnosis:
        """Returns the server's main bottleneck, from the requests and metrics added so far.

        Specific causes, such as model swaps or a full KV cache, are tried before a plain long
        queue.
        """
        for recent in self._recent_by_replica.values():
            slowdown = detect_slowdown(list(recent))
            if slowdown:
                return slowdown
        if not self._samples or not self._requests:
            return Diagnosis("idle", "no work was measured")
        return (
            self._check_interrupted()
            or self._check_swap_bound()
            or self._check_thrashing()
            or self._check_memory_bound()
            or self._check_prefill_bound()
            or self._queue_bound_or_healthy()
        )

    def _was_held(self, record: RequestRecord) -> bool:
        name = record.arrival.tenant
        key_name = name.partition("/")[0]  # A person's name is "tenant/person".
        until_s = max(self._held_until_s.get(name, 0.0), self._held_until_s.get(key_name, 0.0))
        return record.arrival.t < until_s

    @property
    def _nonzero_busy_s(self) -> float:
        return self._busy_s or 1e-9

    @property
    def _mean_wait_s(self) -> float:
        return self._wait_s / self._requests

    @property
    def _mean_service_s(self) -> float:
        if not self._finished_requests:
            return self._nonzero_busy_s
        return self._service_s / self._finished_requests

    @property
    def _is_queueing(self) -> bool:
        return self._mean_wait_s > 0.5 * self._mean_service_s

    def _check_interrupted(self) -> Diagnosis | None:
        if self._interrupted_requests <= self._requests / 5:
            return None
        return Diagnosis(
            "interrupted",
            f"{self._interrupted_requests} of {self._requests} requests lost their replica",
            "The server's log, and the Replicas view, say why it stopped.",
        )

    def _check_swap_bound(self) -> Diagnosis | None:
        share = self._reload_s / (self._reload_s + self._nonzero_busy_s)
        if share <= 0.2 or self._reloads < 3:
            return None
        return Diagnosis(
            "swap-bound",
            f"{self._reloads} model swaps took {share:.0%} of the busy time",
            "Let the models fit together: raise --max-loaded, or use smaller KV caches or files.",
        )

    def _check_thrashing(self) -> Diagnosis | None:
        # A preemption costs a recompute, which is estimated, or a copy, which is measured.
        share = max(self._preemption_cost_s, self._copy_s) / self._nonzero_busy_s
        if share <= 0.15 or self._preemptions < 5:
            return None
        advice = "Raise --kv-tokens and --host-memory"
        if not self._has_auto_slots:
            advice += ", or lower --slots"
        return Diagnosis(
            "thrashing",
            f"{self._preemptions} preemptions cost {min(1.0, share):.0%} of the busy time",
            f"{advice}.",
        )

    def _check_memory_bound(self) -> Diagnosis | None:
        share = self._memory_limited_samples / self._samples
        if share <= 0.25:
            return None
        return Diagnosis(
            "memory-bound",
            f"the KV cache limited the batch size {share:.0%} of the busy time",
            "Raise --kv-tokens, or free memory for that with a smaller quantization of the model.",
        )

    def _check_prefill_bound(self) -> Diagnosis | None:
        share = self._prefill_s / self._nonzero_busy_s
        mean_ttft_s = self._ttft_s / self._requests
        if share <= 0.5 or not (self._is_queueing or mean_ttft_s > 1.0):
            return None
        if self._evicted_requests > self._requests / 20:
            advice = "Raise --host-memory: prompts are being evicted from the cache and recomputed."
        else:
            advice = "Shorten prompts, or put their shared text first, to hit the prefix cache."
        return Diagnosis("prefill-bound", f"prefill took {share:.0%} of the busy time", advice)

    def _queue_bound_or_healthy(self) -> Diagnosis:
        evidence = (
            f"mean wait {self._mean_wait_s:.1f}s against {self._mean_service_s:.1f}s of service"
        )
        if self._is_queueing:
            return Diagnosis("queue-bound", evidence, self._queueing_advice())
        return Diagnosis("healthy", evidence)

    def _queueing_advice(self) -> str:
        options = []
        if self._boosted_requests < self._requests / 2:
            options.append("the boost policy")
        if not self._has_auto_slots:
            options.append("--slots auto")
        advice = "`iq-console plan` says what one more GPU buys."
        if options:
            advice = f"Try {', or '.join(options)}; {advice}"
        by_tenant = self._service_s_by_tenant
        heaviest = max(by_tenant, key=lambda tenant: by_tenant[tenant])
        share = by_tenant[heaviest] / (sum(by_tenant.values()) or 1)
        if len(by_tenant) > 1 and share > 0.6:
            cause = f"{heaviest[:64]} had {share:.0%} of the service"
            return f"{cause}, which a rate limit would curb. {advice}"
        return advice


def _is_memory_limited(sample: Sample, settings: Settings) -> bool:
    """Returns whether a lack of KV cache kept the batch smaller than it could have been."""
    if sample.width is not None:  # With `--slots auto`, the sample says what limited the batch.
        return sample.width.limited_by == "memory"
    gauges = sample.own or sample
    has_unused_slot = sample.waiting > 0 and gauges.running < settings.slots
    return has_unused_slot and gauges.kv_running > (gauges.kv_tokens or settings.kv_tokens) / 2


def _prefill_s(sample: Sample) -> float:
    """Returns the seconds that a replica spent on prefill during one periodic metrics report.

    That is the time of the steps that had any prefill, less the estimated time of their decodes.
    """
    seconds = 0.0
    for steps in sample.steps:
        if not steps.work.prefill:
            continue
        prefill_s = steps.seconds
        if sample.cost:
            if steps.work.decodes:
                prefill_s -= steps.steps * sample.cost.batch_s(steps.work.decodes)
            prefill_s -= sample.cost.context_s * steps.work.context
        seconds += max(0.0, prefill_s)
    return seconds
