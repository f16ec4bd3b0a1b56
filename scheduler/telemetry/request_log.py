"""Folds events into a record for each request."""

from __future__ import annotations

from bisect import bisect_left
from collections import Counter, deque

from msgspec.structs import replace

from scheduler.core import events as ev
from scheduler.core.settings import DEFAULT_DIAL

_ANSWER_CHARS = 600
_WAITS = ("waiting", "paused")


def _copy(record: ev.RequestRecord) -> ev.RequestRecord:
    return replace(record, phases=list(record.phases))


def _add_text(record: ev.RequestRecord, text: str, drafted: ev.TextSpans) -> None:
    had = len(record.answer)
    record.answer = (record.answer + text)[-_ANSWER_CHARS:]
    if drafted or record.drafted:
        cut = had + len(text) - len(record.answer)
        every = (*record.drafted, *((had + a, had + min(b, len(text))) for a, b in drafted))
        record.drafted = tuple((max(0, a - cut), b - cut) for a, b in every if b > max(a, cut))


def waited_s(record: ev.RequestRecord, now: float) -> float:
    """Queued and paused, up to `now` or its end."""
    since_s, phase = record.phases[-1]
    open_ended = record.end is None and phase in _WAITS
    return record.wait_s + (max(0.0, now - since_s) if open_ended else 0.0)


def served_s(record: ev.RequestRecord, now: float) -> float:
    since_s, phase = record.phases[-1]
    open_ended = record.end is None and phase not in _WAITS
    return record.service_s + (max(0.0, now - since_s) if open_ended else 0.0)


def draft_hits_and_misses(record: ev.RequestRecord) -> tuple[int, int]:
    drafts = record.end.drafts if record.end else None
    return (drafts.foreseen, drafts.missed) if drafts else (0, 0)


def is_waiting(record: ev.RequestRecord) -> bool:
    return record.end is None and record.phases[-1][1] in _WAITS


class RequestLog:
    """Keeps every request in flight, and the last `keep` that ended (all of them by default)."""

    def __init__(self, keep: int | None = None) -> None:
        self.header: ev.RunStarted | None = None
        self.controls = ev.Controls(t=0.0, policy="", dial=DEFAULT_DIAL)
        self.configured: ev.Configured | None = None
        self.policies: list[str] = []  # that have been in force
        self.statuses: dict[str, ev.Status] = {}
        self.models: dict[tuple[str, str], ev.ModelMoved] = {}  # the last, by model and replica
        self.replicas: dict[str, ev.ReplicaChanged] = {}  # none, in one process
        self.live: dict[int, ev.RequestRecord] = {}
        self.ended: deque[ev.RequestRecord] = deque(maxlen=keep)
        self.totals: Counter[str] = Counter()
        self.now = 0.0
        self.run_ended = False
        self._in_step = True  # whether every event so far has been seen
        self._seq = 0
        self._starts: list[tuple[int, float]] = []  # of -id and time; later means an older request

    @property
    def serving_replicas(self) -> int:
        """How many replicas work now, or 1 if none does."""
        return sum(one.is_working for one in self.replicas.values()) or 1

    @property
    def all_replicas_down(self) -> bool:
        return bool(self.replicas) and not any(one.is_working for one in self.replicas.values())

    def records(self) -> list[ev.RequestRecord]:
        for record in self.live.values():
            self._note_passing(record)
        return [*self.ended, *self.live.values()]

    def snapshot(self, now: float) -> ev.Snapshot:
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
        if isinstance(event, ev.RunStarted):
            if self.header is None:
                self.header = event
                settings = event.settings
                self._steer(ev.Controls(t=0.0, policy=settings.policy, dial=settings.dial))
            return
        self._in_step &= event.seq <= self._seq + 1
        self._seq = event.seq
        self.now = max(self.now, event.t)
        match event:
            case ev.Arrived():
                self.totals["offered"] += 1
                self.live[event.id] = ev.RequestRecord(
                    event, [(event.t, "waiting")], self.controls.policy, wait_s=event.before_s
                )
            case ev.Predicted() | ev.Started() | ev.Prefilled() | ev.Paused() | ev.Ended():
                if (record := self.live.get(event.id)) is not None:
                    self._update(record, event)
            case ev.Progress():
                for row in event.rows:
                    if (record := self.live.get(row.id)) is not None:
                        record.computed = row.computed
                        record.generated = row.generated
                        _add_text(record, row.text, event.drafted.get(row.id, ()))
            case ev.Controls():
                self._steer(event)
            case ev.Configured():
                self._configure(event)
            case ev.ModelMoved(why="unlisted"):
                self.models.pop((event.model, event.replica), None)
            case ev.ModelMoved():
                self.models[event.model, event.replica] = event
            case ev.ReplicaChanged():
                self.replicas[event.replica] = event
                if event.state in ("drained", "lost"):
                    self.models = {k: m for k, m in self.models.items() if k[1] != event.replica}
            case ev.Status():
                self.statuses[event.part] = event
            case ev.Snapshot() if not self._in_step:
                self._in_step = True
                self.live = {record.arrival.id: _copy(record) for record in event.live}
                self.totals = Counter(event.totals)
                self.statuses = {status.part: status for status in event.statuses}
                self.models = {(moved.model, moved.replica): moved for moved in event.models}
                self.replicas = {one.replica: one for one in event.replicas}
                self._steer(event.controls)
                self._configure(event.configured)
            case ev.RunEnded():
                self.run_ended = True

    def _configure(self, configured: ev.Configured | None) -> None:
        if configured is not None and self.header is not None:
            self.configured = configured
            self.header = replace(self.header, settings=configured.settings)

    def _steer(self, controls: ev.Controls) -> None:
        self.controls = controls
        if controls.policy not in self.policies:
            self.policies.append(controls.policy)

    def _update(
        self,
        record: ev.RequestRecord,
        event: ev.Predicted | ev.Started | ev.Prefilled | ev.Paused | ev.Ended,
    ) -> None:
        if isinstance(event, ev.Predicted):
            if event.by == "looping":
                record.looping = True
            else:
                record.prediction = event
            return
        self._note_passing(record)
        record.wait_s, record.service_s = waited_s(record, event.t), served_s(record, event.t)
        match event:
            case ev.Started():
                record.phases.append((event.t, "decode" if event.decoding else "prefill"))
                if record.started_s is None:
                    record.started_s = event.t
                    record.policy = self.controls.policy
                    record.cached_tokens = record.computed = event.cached_tokens
                    record.range_held = event.range_held
                    record.miss = event.miss
                    record.restored_tokens = event.restored_tokens
                    record.changed_at = event.changed_at
                if self.replicas and record.replicas[-1:] != (event.replica,):
                    record.replicas += (event.replica,)
                while self._starts and self._starts[-1][0] >= -event.id:
                    self._starts.pop()
                self._starts.append((-event.id, event.t))
            case ev.Prefilled():
                record.phases.append((event.t, "decode"))
                if record.first_token_s is None:
                    record.first_token_s = event.t
            case ev.Paused():
                record.phases.append((event.t, "paused"))
                record.generated = event.generated
                other = None if event.gave_way_to is None else self.live.get(event.gave_way_to)
                record.gave_way_to = other.arrival.id if other else None
                record.paused_for = other.arrival.tenant if other else event.reason
                record.pauses += 1
                record.losses += event.reason == "replica"
                record.pause_cost_s += event.cost_s
            case ev.Ended():
                record.end = event
                record.generated = event.output_tokens
                self.totals[event.outcome] += 1
                self.ended.append(self.live.pop(event.id))

    def _note_passing(self, record: ev.RequestRecord) -> None:
        """If a later arrival started during this wait, note how long it had waited by then."""
        if is_waiting(record) and (later := bisect_left(self._starts, (-record.arrival.id, 0.0))):
            passed_s = self._starts[later - 1][1]
            if passed_s >= record.phases[-1][0]:
                record.passed_after_s = waited_s(record, passed_s)
