"""Replays a server's events into one record for each request, and the server's current state.

The console, the reports, the metrics and the usage totals all build on this, so they agree with
each other whether the events are live or come from a recording.
"""

from __future__ import annotations

from bisect import bisect_left
from collections import Counter, deque
from itertools import compress

from msgspec.structs import replace

from scheduler.core import events as ev
from scheduler.core.settings import DEFAULT_DIAL

# A record keeps this much of the end of its answer, for the console to show.
_ANSWER_TAIL_CHARS = 600
_WAITING_PHASES = ("waiting", "paused")
# These are a request's three counts of tokens, any of which may be an estimate.
TOKEN_KINDS = ("prompt", "cached", "output")


def is_waiting(record: ev.RequestRecord) -> bool:
    """Returns whether a request is in the queue or preempted, rather than running or finished."""
    return record.end is None and record.phases[-1][1] in _WAITING_PHASES


def waited_s(record: ev.RequestRecord, now: float) -> float:
    """Returns how long a request has spent queued or preempted, up to `now` or its end."""
    phase_start_s, _ = record.phases[-1]
    return record.wait_s + (max(0.0, now - phase_start_s) if is_waiting(record) else 0.0)


def served_s(record: ev.RequestRecord, now: float) -> float:
    """Returns how long a request has spent in prefill or decode, up to `now` or its end."""
    phase_start_s, phase = record.phases[-1]
    is_running_now = record.end is None and phase not in _WAITING_PHASES
    return record.service_s + (max(0.0, now - phase_start_s) if is_running_now else 0.0)


def requested_model(arrival: ev.Arrived, header: ev.RunStarted) -> str:
    """Returns the name of a request's model, or "" if that is not known.

    It is not known on a server of several models, if the request was rejected before its body was
    read. Such an arrival has no prompt, and names the default model.
    """
    if not (arrival.prompt_tokens or arrival.forwarded) and len(header.settings.models) > 1:
        return ""
    return arrival.model or header.model.name


def estimated_counts(arrival: ev.Arrived, end: ev.Ended | None) -> tuple[str, ...]:
    """Returns which of a request's `TOKEN_KINDS` are estimates, since no upstream has told them."""
    if not arrival.forwarded:
        return ()
    if end is None:
        return TOKEN_KINDS
    usage = end.usage
    if usage is None:
        return TOKEN_KINDS if end.replica else ("prompt",)  # With no replica, it never started.
    unknown = (usage.prompt_tokens is None, usage.cached_tokens is None, usage.is_output_estimated)
    return tuple(compress(TOKEN_KINDS, unknown))


def estimated_tokens(record: ev.RequestRecord) -> dict[str, int]:
    """Returns each of a request's counts of tokens that is an estimate, by its kind."""
    counts = (record.arrival.prompt_tokens, record.cached_tokens, record.generated)
    kinds = estimated_counts(record.arrival, record.end)
    return {kind: counts[TOKEN_KINDS.index(kind)] for kind in kinds}


def estimate_summary(record: ev.RequestRecord) -> tuple[int, bool]:
    """Returns a request's estimated prompt and output tokens, and whether its cache hit is one."""
    tokens = estimated_tokens(record) if record.started_s is not None else {}
    return tokens.get("prompt", 0) + tokens.get("output", 0), "cached" in tokens


def with_true_prompt(arrival: ev.Arrived, end: ev.Ended | None) -> ev.Arrived:
    """Returns a request's arrival with its upstream's count of the prompt, if its end has one."""
    if end is None or end.usage is None or end.usage.prompt_tokens is None:
        return arrival
    prompt_tokens = end.usage.prompt_tokens
    common_tokens = arrival.common_tokens * prompt_tokens // max(1, arrival.prompt_tokens)
    return replace(arrival, prompt_tokens=prompt_tokens, common_tokens=common_tokens)


def draft_hits_and_misses(record: ev.RequestRecord) -> tuple[int, int]:
    """Returns a finished request's counts of right and wrong n-gram speculation guesses.

    Only guesses that the proposer was confident of count, whether or not a step verified them.
    """
    drafts = record.end.drafts if record.end else None
    return (drafts.foreseen, drafts.missed) if drafts else (0, 0)


class RequestLog:
    """A server's state, rebuilt from its events: requests, models, replicas and operator controls.

    It keeps every request in flight, and the last `keep` finished requests, or all if that is None.
    """

    def __init__(self, keep: int | None = None) -> None:
        self.header: ev.RunStarted | None = None  # Its settings follow each reload of the config.
        self.now = 0.0  # The time of the latest event.
        self.run_ended = False

        self.live: dict[int, ev.RequestRecord] = {}  # The requests in flight, by id.
        self.ended: deque[ev.RequestRecord] = deque(maxlen=keep)
        # This counts the requests "offered", those of each outcome, and those "handed_over".
        self.totals: Counter[str] = Counter()

        # These hold the latest event of each kind.
        self.controls = ev.Controls(t=0.0, policy="", dial=DEFAULT_DIAL)
        self.configured: ev.Configured | None = None
        self.statuses: dict[str, ev.Status] = {}  # By the part of the server.
        self.models: dict[tuple[str, str], ev.ModelStateChanged] = {}  # By model and replica.
        self.replicas: dict[str, ev.ReplicaChanged] = {}  # A sole local replica is not in this.

        self._seq = 0
        self._missed_events = False  # If so, the next snapshot replaces the state.
        # This finds the latest start of any request newer than a given one. It holds the negated id
        # and the time of each start that no start of a newer request has followed, so it is sorted.
        self._starts: list[tuple[int, float]] = []

    @property
    def serving_replicas(self) -> int:
        """The number of working replicas that are no upstreams, but at least 1, to divide by."""
        return sum(one.is_working and not one.upstream for one in self.replicas.values()) or 1

    @property
    def upstreams(self) -> dict[str, ev.ReplicaChanged]:
        """The latest state of each replica that is an upstream, by name."""
        return {name: replica for name, replica in self.replicas.items() if replica.upstream}

    @property
    def has_only_upstreams(self) -> bool:
        return 0 < len(self.upstreams) == len(self.replicas)

    @property
    def is_cluster(self) -> bool:
        """Whether any replica is a cluster's, which has a node or is waiting for one."""
        return any(one.box or one.state == "waiting" for one in self.replicas.values())

    @property
    def all_replicas_down(self) -> bool:
        replicas = self.replicas.values()
        return bool(replicas) and not any(replica.is_working for replica in replicas)

    def records(self) -> list[ev.RequestRecord]:
        """Returns the finished requests that are kept, followed by the requests in flight."""
        for record in self.live.values():
            self._note_if_overtaken(record)
        return [*self.ended, *self.live.values()]

    def snapshot(self, now: float) -> ev.Snapshot:
        """Returns an event from which another `RequestLog` can rebuild the current state."""
        return ev.Snapshot(
            t=now,
            live=tuple(map(_copy, self.live.values())),
            totals=dict(self.totals),
            controls=self.controls,
            statuses=tuple(self.statuses.values()),
            configured=self.configured,
            models=tuple(self.models.values()),
            replicas=tuple(self.replicas.values()),
        )

    def apply(self, event: ev.AnyEvent) -> None:
        """Updates the state with the next event. An event about an unknown request is ignored."""
        if isinstance(event, ev.RunStarted):
            if self.header is None:
                self.header = event
                settings = event.settings
                self.controls = ev.Controls(t=0.0, policy=settings.policy, dial=settings.dial)
            return
        if event.seq > self._seq + 1:
            self._missed_events = True
        self._seq = event.seq
        self.now = max(self.now, event.t)
        match event:
            case ev.Arrived():
                self.totals["offered"] += 1
                self.live[event.id] = _new_record(event, self.controls.policy)
            case ev.HandedOver() if event.id in self.live:
                self.totals["handed_over"] += 1
                del self.live[event.id]
            case ev.Progress():
                for row in event.rows:
                    record = self.live.get(row.id)
                    if record:
                        record.computed = row.computed
                        record.generated = row.generated
                        _append_answer_text(record, row.text, event.drafted.get(row.id, ()))
            case ev.Started() | ev.Prefilled() | ev.Paused() | ev.Ended():
                record = self.live.get(event.id)
                if record:
                    self._change_phase(record, event)
            case ev.Predicted() if event.id in self.live:
                if event.by == "looping":
                    self.live[event.id].looping = True
                else:
                    self.live[event.id].prediction = event
            case ev.Controls():
                self.controls = event
            case ev.Configured():
                self._apply_config(event)
            case ev.ModelStateChanged(why="unlisted"):
                self.models.pop((event.model, event.replica), None)
            case ev.ModelStateChanged():
                self.models[event.model, event.replica] = event
            case ev.ReplicaChanged():
                self._apply_replica_change(event)
            case ev.Status():
                self.statuses[event.part] = event
            case ev.Snapshot() if self._missed_events:
                self._restore(event)
            case ev.RunEnded():
                self.run_ended = True

    def _apply_config(self, configured: ev.Configured | None) -> None:
        if configured is not None and self.header is not None:
            self.configured = configured
            self.header = replace(self.header, settings=configured.settings)

    def _apply_replica_change(self, event: ev.ReplicaChanged) -> None:
        self.replicas[event.replica] = event
        if event.upstream and event.state == "drained":  # It has been removed from the config.
            del self.replicas[event.replica]
        if event.state in ("drained", "lost"):
            self.models = {
                key: model for key, model in self.models.items() if model.replica != event.replica
            }

    def _restore(self, snapshot: ev.Snapshot) -> None:
        self._missed_events = False
        self.live = {record.arrival.id: _copy(record) for record in snapshot.live}
        self.totals = Counter(snapshot.totals)
        self.statuses = {status.part: status for status in snapshot.statuses}
        self.models = {(event.model, event.replica): event for event in snapshot.models}
        self.replicas = {event.replica: event for event in snapshot.replicas}
        self.controls = snapshot.controls
        self._apply_config(snapshot.configured)

    def _change_phase(
        self, record: ev.RequestRecord, event: ev.Started | ev.Prefilled | ev.Paused | ev.Ended
    ) -> None:
        """Applies a request's start, first token, preemption or end, and updates its times."""
        self._note_if_overtaken(record)
        record.wait_s = waited_s(record, event.t)
        record.service_s = served_s(record, event.t)
        match event:
            case ev.Started():
                self._apply_start(record, event)
            case ev.Prefilled():
                record.phases.append((event.t, "decode"))
                if record.first_token_s is None:
                    record.first_token_s = event.t
            case ev.Paused():
                self._apply_preemption(record, event)
            case ev.Ended():
                record.end = event
                # An adopted request that this run rejects has its earlier tokens all the same.
                earlier = record.arrival.handover
                record.generated = event.output_tokens or (earlier.output_tokens if earlier else 0)
                if event.usage:
                    _apply_usage(record, event.usage)
                self.totals[event.outcome] += 1
                self.ended.append(self.live.pop(event.id))

    def _apply_start(self, record: ev.RequestRecord, event: ev.Started) -> None:
        record.phases.append((event.t, "decode" if event.decoding else "prefill"))
        if record.started_s is None:  # Otherwise the request is resuming.
            record.started_s = event.t
            record.policy = self.controls.policy
            record.cached_tokens = event.cached_tokens
            record.computed = event.cached_tokens
            record.range_held = event.range_held
            record.miss = event.miss
            record.restored_tokens = event.restored_tokens
            record.disk_tokens = event.disk_tokens
            record.changed_at = event.changed_at
        if self.replicas and record.replicas[-1:] != (event.replica,):
            record.replicas += (event.replica,)
        while self._starts and self._starts[-1][0] >= -event.id:
            self._starts.pop()
        self._starts.append((-event.id, event.t))

    def _apply_preemption(self, record: ev.RequestRecord, event: ev.Paused) -> None:
        record.phases.append((event.t, "paused"))
        record.generated = event.generated
        preemptor = None if event.gave_way_to is None else self.live.get(event.gave_way_to)
        record.gave_way_to = preemptor.arrival.id if preemptor else None
        record.paused_for = preemptor.arrival.tenant if preemptor else event.reason
        record.pauses += 1
        if event.reason != "restart":  # Its cost is not the scheduler's, and is no thrashing.
            record.pause_cost_s += event.cost_s
        if event.reason == "replica":
            record.losses += 1
            if record.arrival.forwarded:  # Its upstream did not start it, so it has used no tokens.
                record.started_s = None
                record.cached_tokens = 0

    def _note_if_overtaken(self, record: ev.RequestRecord) -> None:
        """Records how long a waiting request had waited when a newer one last started before it.

        Reports judge starvation by that time, so a long wait in plain arrival order does not count.
        """
        if not is_waiting(record):
            return
        newer_starts = bisect_left(self._starts, (-record.arrival.id, 0.0))
        if newer_starts:
            overtaken_s = self._starts[newer_starts - 1][1]
            if overtaken_s >= record.phases[-1][0]:
                record.passed_after_s = waited_s(record, overtaken_s)


def _new_record(arrival: ev.Arrived, policy: str) -> ev.RequestRecord:
    """Returns the record of a request that has just arrived, with its totals from earlier runs."""
    earlier = arrival.handover
    if earlier is None:
        return ev.RequestRecord(arrival, [(arrival.t, "waiting")], policy, wait_s=arrival.before_s)
    has_started = earlier.started_after_s is not None
    return ev.RequestRecord(
        arrival,
        [(arrival.t, "paused" if has_started else "waiting")],
        earlier.policy if has_started else policy,
        # This run's clock has no time for what came before it, so the arrival's stands in.
        started_s=arrival.t if has_started else None,
        first_token_s=None if earlier.ttft_s is None else arrival.t,
        wait_s=max(0.0, arrival.before_s - earlier.service_s),
        service_s=earlier.service_s,
        passed_after_s=earlier.passed_after_s,
        cached_tokens=earlier.cached_tokens,
        generated=earlier.output_tokens,
        pauses=earlier.pauses,
        pause_cost_s=earlier.pause_cost_s,
        range_held=earlier.range_held,
        restored_tokens=earlier.restored_tokens,
        disk_tokens=earlier.disk_tokens,
        miss=earlier.miss,
        changed_at=earlier.changed_at,
        paused_for="restart" if has_started else "",
        replicas=earlier.replicas,
        losses=earlier.losses,
    )


def _apply_usage(record: ev.RequestRecord, usage: ev.UpstreamUsage) -> None:
    """Replaces the estimates of a finished request's prompt with its upstream's counts.

    A cache hit that was not told stays the same fraction of the prompt.
    """
    estimate = max(1, record.arrival.prompt_tokens)
    record.arrival = with_true_prompt(record.arrival, record.end)
    prompt_tokens = record.arrival.prompt_tokens
    cached_tokens = usage.cached_tokens
    if cached_tokens is None:
        cached_tokens = record.cached_tokens * prompt_tokens // estimate
    record.cached_tokens = min(cached_tokens, prompt_tokens)


def _copy(record: ev.RequestRecord) -> ev.RequestRecord:
    return replace(record, phases=list(record.phases))


def _append_answer_text(record: ev.RequestRecord, text: str, drafted: ev.TextSpans) -> None:
    """Appends new output to a request's record, which keeps only an answer's end, for display.

    `drafted` gives the character ranges of `text` that came from speculative decoding.
    """
    old_length = len(record.answer)
    record.answer = (record.answer + text)[-_ANSWER_TAIL_CHARS:]
    if not drafted and not record.drafted:
        return
    spans = list(record.drafted)
    spans += [(old_length + start, old_length + min(end, len(text))) for start, end in drafted]
    dropped = old_length + len(text) - len(record.answer)
    record.drafted = tuple(
        (max(0, start - dropped), end - dropped)
        for start, end in spans
        if end > max(start, dropped)
    )
