"""A replica's loop: take orders, plan, execute, apply, and report."""

from __future__ import annotations

import math
import queue
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

from msgspec.structs import replace

from scheduler.backends.engine_factory import take_engine_logs
from scheduler.core import events as ev
from scheduler.core.messages import (
    AddRequest,
    Command,
    LoadModel,
    MigrateRequest,
    SchedulerStats,
    UnloadModel,
)
from scheduler.core.schedule.time_slicing import TimeSlicer
from scheduler.core.settings import NO_KV_CACHE, Settings
from scheduler.core.step_plan import BatchItem, StepPlan, StepResult
from scheduler.models.hardware.host_memory_limits import HostMemoryBudget
from scheduler.serving.registry.catalog import ServedModel
from scheduler.serving.replica_messages import (
    CommandBatch,
    ReplicaMessage,
    ReplicaReport,
    StreamedTokens,
)
from scheduler.serving.worker.model_loader import ModelLoader, load_model
from scheduler.serving.worker.model_runner import ModelRunner

PROGRESS_S = 0.25
_SAMPLE_S = 1.0
_IDLE_SAMPLE_S = 5.0
_ERRANDS_A_STEP = 256
# Streams hear of every step, unless sending would then take most of the interpreter's time.
_BEAT_S = 0.002
_BEAT_S_A_STREAM = 0.0003
Inbox = queue.SimpleQueue[CommandBatch | Callable[[], None]]


@dataclass(frozen=True)
class WorkerConfig:
    """What a replica is made from. A codec only answers questions, so one can serve several."""

    find: Callable[[str], ServedModel]  # with no name, the first
    settings: Settings
    host_memory: HostMemoryBudget | None = None  # with none, the settings say
    pace: float = 1.0  # of its clock. Another box's runs a little slow, so that it is never ahead
    sharing: int = 1  # So many replicas share the box.


class Worker:
    """All its models step on one thread. Each thread that has decoded keeps an OpenMP team, and
    two teams sleep at every barrier: a third of the throughput. So one that loads a model ends."""

    def __init__(
        self, name: str, recipe: WorkerConfig, inbox: Inbox, tell: Callable[[ReplicaMessage], None]
    ) -> None:
        self._name = name
        self._recipe = recipe
        self._inbox = inbox
        self._tell = tell
        self._berths: dict[str, ModelRunner] = {}
        self._rota = TimeSlicer()
        self._loader = ModelLoader(
            name, recipe.find, recipe.settings, inbox.put, tell, self._arrive
        )
        self._clock_s = -math.inf  # the run's time, less this machine's
        self._told_s = self._sampled_s = 0.0
        self._last = self._unloaded = False
        self._host_limit_bytes = 0

    def run(self) -> None:
        try:
            self._load_first()
            self._obey(self._inbox.get())
            self._work()
        finally:
            self._loader.close()
            for berth in self._berths.values():
                self._free(berth)

    def _load_first(self) -> None:
        served_model = self._recipe.find("")
        self._arrive(
            served_model.name, *load_model(self._name, served_model, self._recipe.settings)
        )

    def _work(self) -> None:
        busy = False
        mark = 0.0
        while not self._last:
            # The time since the last step counts in the next, unless a model left meanwhile.
            was_busy = busy and not self._unloaded
            busy = False
            self._unloaded = False
            for model, planned in self._rota.schedule(self._now()):
                berth = self._berths[model]
                mark = mark if was_busy else time.perf_counter()
                plan, result = self._execute(berth, planned)
                berth.scheduler.apply(result, self._now())
                began = mark
                mark = time.perf_counter()
                berth.meter.step(plan, result, mark - began)
                self._rota.charge(model, mark - began)
                busy |= bool(plan.batch or berth.scheduler.view.running)
                berth.stepped |= busy
            if not busy:
                self._report()
            self._take_errands(0.0 if busy else self._idle_s())
        self._report(last=True)

    def _now(self) -> float:
        return round(self._recipe.pace * time.monotonic() + self._clock_s, 6)

    def _sample_due_s(self) -> float:
        active = any(berth.stepped or berth.scheduler.requests for berth in self._berths.values())
        return self._sampled_s + (_SAMPLE_S if active else _IDLE_SAMPLE_S)

    def _idle_s(self) -> float:
        if any(berth.scheduler.requests for berth in self._berths.values()):
            return PROGRESS_S
        return max(0.01, self._sample_due_s() - self._now())

    def _take_errands(self, wait_s: float) -> None:
        with suppress(queue.Empty):
            for _ in range(_ERRANDS_A_STEP):
                self._obey(self._inbox.get(wait_s > 0, wait_s or None))
                wait_s = 0.0

    def _obey(self, errand: CommandBatch | Callable[[], None]) -> None:
        if not isinstance(errand, CommandBatch):
            errand()
            return
        # The errand that took least time to come gives the best reading of the run's clock.
        self._clock_s = max(self._clock_s, errand.t - self._recipe.pace * time.monotonic())
        self._last |= errand.shut_down
        for order in errand.orders:
            self._carry_out(order, errand)

    def _carry_out(self, order: Command, errand: CommandBatch) -> None:
        self._unloaded |= isinstance(order, LoadModel | UnloadModel)
        if isinstance(order, LoadModel):
            self._load(errand.model, order)
        elif (berth := self._berths.get(errand.model)) is None:
            return
        elif isinstance(order, UnloadModel):
            berth.unload(self._now())
            if order.drop_cache:
                del self._rota.schedulers[errand.model]
                self._free(self._berths.pop(errand.model))
                self._divide_host_memory()
        elif isinstance(order, AddRequest):
            berth.accept(order, errand.tasks, self._now())
        elif isinstance(order, MigrateRequest):
            berth.give_up(order, self._now())
        else:
            berth.scheduler.handle(order, self._now())

    def _load(self, model: str, order: LoadModel) -> None:
        """The models that stay go on meanwhile."""
        began = time.perf_counter()
        for name in order.replaces:
            self._berths[name].unload(self._now())
        self._loader.start(model, self._berths.get(model), time.perf_counter() - began)

    def _free(self, berth: ModelRunner) -> None:
        if not self._loader.is_using(berth):
            berth.engine.close()

    def _arrive(self, model: str, berth: ModelRunner, took_s: float) -> None:
        self._berths[model] = berth
        self._rota.schedulers[model] = berth.scheduler
        berth.scheduler.loaded = True
        self._divide_host_memory()
        self._tell(berth.ready(took_s))

    def _divide_host_memory(self) -> None:
        caching = [berth for berth in self._berths.values() if berth.engine.offload_size]
        if self._recipe.host_memory is not None and caching:
            held_bytes = sum(berth.host_bytes for berth in caching)
            limit = self._recipe.host_memory.cache_bytes(self._recipe.sharing, held_bytes)
            self._host_limit_bytes = int(limit)
            for berth in caching:
                berth.allow_host(limit / len(caching))

    def _execute(self, berth: ModelRunner, plan: StepPlan) -> tuple[StepPlan, StepResult]:
        """Take as many steps as the plan holds for, unless something ends or an errand comes.

        Each step empties the processor's caches, so the scheduler costs far more between two
        steps than it does in a loop of its own.
        """
        until_s = self._now() + PROGRESS_S
        done = latest = self._step(berth, plan)
        while (
            done.steps < plan.steps
            and done.most_generated < plan.steps
            and not any(one.stopped or one.lost or one.failure for one in latest.requests.values())
            and self._inbox.empty()
            and self._now() < until_s
        ):
            feeds = [BatchItem(id, one.cells, 1, True) for id, one in done.requests.items()]
            latest = self._step(
                berth, StepPlan([], feeds, plan.work, draft_budget=plan.draft_budget)
            )
            done.extend(latest)
        if berth.speculator is not None:
            berth.speculator.sum_up(done)
        return plan, done

    def _step(self, berth: ModelRunner, plan: StepPlan) -> StepResult:
        self._report()  # here, so that others' work overlaps the engine's, which needs no GIL
        return berth.step(plan, self._now())

    def _report(self, last: bool = False) -> None:
        now = self._now()
        berths = self._berths
        samples = self._samples(now) if last or now >= self._sample_due_s() else None
        beats = now >= self._told_s + PROGRESS_S
        for model, berth in berths.items():
            scheduler = berth.scheduler
            events = (samples or {}).pop(model, [])
            if events or scheduler.has_updates or (beats and scheduler.view.running):
                self._tell(berth.take_news(events, model))
                beats |= len(berths) == 1
            elif berth.streamed and now >= berth.streams_again_s:
                berth.streams_again_s = now + _BEAT_S + _BEAT_S_A_STREAM * len(berth.outputs)
                self._tell(StreamedTokens(berth.take_outputs()))
        for events in (samples or {}).values():  # with no model at all, it is still alive
            self._tell(ReplicaReport([], SchedulerStats(0), events))
        if beats:
            self._told_s = now

    def _samples(self, now: float) -> dict[str, list[ev.Sample | ev.Log]]:
        """One for each model that has stepped, or else for the first. The gauges are of all."""
        self._sampled_s = now
        self._loader.watch()
        loaded = {model: b for model, b in self._berths.items() if b.scheduler.loaded}
        sampled = {m: b for m, b in self._berths.items() if b.stepped} or dict(
            [*loaded.items()][:1]
        )
        gauges = self._gauges()
        if not sampled:
            return {"": [replace(ev.Sample(t=now, replica=self._name), **gauges)]}
        found: dict[str, list[ev.Sample | ev.Log]] = {}
        for model, berth in sampled.items():
            scheduler = berth.scheduler
            sample = replace(berth.meter.sample(scheduler, now), **gauges)
            scheduler.cost = sample.cost or scheduler.cost
            berth.stepped = bool(scheduler.view.running)
            # During a load, llama.cpp's log is the loader's, to find a failure's cause in.
            logs = [] if self._loader.is_loading else take_engine_logs(berth.engine, now)
            # Each load says the same again, at length.
            kept = (log for log in logs if log.level != "info" or len(self._berths) == 1)
            found[model] = [sample, *kept]
        return found

    def _gauges(self) -> dict[str, int]:
        """Sums them over the models. One that is unloaded still has its cache in host memory."""
        berths = self._berths.values()
        loaded = [berth for berth in berths if berth.scheduler.loaded]
        pools = [b.scheduler.view.kv_cache for b in loaded if b.settings.kv_tokens < NO_KV_CACHE]
        caching = [berth for berth in berths if berth.engine.offload_size]
        return {
            "running": sum(len(berth.scheduler.view.running) for berth in loaded),
            "kv_running": sum(pool.running_cells for pool in pools),
            "kv_idle": sum(pool.idle_cells for pool in pools),
            "kv_tokens": sum(pool.capacity for pool in pools),
            "kv_paused": sum(
                sum(b.scheduler.view.kv_cache.eviction.host_reservations.values()) for b in berths
            ),
            "host_tokens": sum(b.scheduler.view.kv_cache.store.host_cells for b in caching),
            "host_limit_tokens": sum(berth.settings.host_tokens or 0 for berth in caching),
            "host_bytes": sum(berth.host_bytes for berth in caching),
            "host_limit_bytes": self._host_limit_bytes,
        }
