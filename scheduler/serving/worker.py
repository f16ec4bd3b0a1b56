"""A replica's loop: take orders, plan, execute, apply, and report."""

from __future__ import annotations

import math
import queue
import time
from array import array
from collections.abc import Callable
from contextlib import suppress

from scheduler.backends.engine import Engine
from scheduler.backends.engines import engine_messages
from scheduler.core import events as ev
from scheduler.core.orders import Offer
from scheduler.core.plan import Feed, Plan, StepResult
from scheduler.core.request import Prompt
from scheduler.core.scheduler import Scheduler
from scheduler.core.settings import Settings
from scheduler.policies import LIVE
from scheduler.serving.answer import Answer
from scheduler.serving.messages import Bulletin, Errand, News, Output
from scheduler.serving.meter import Meter
from scheduler.task import Task

PROGRESS_S = 0.25
_SAMPLE_S, _IDLE_SAMPLE_S = 1.0, 5.0
_ERRANDS_A_STEP = 256
# Each bulletin wakes other threads, which on a CPU take a core from the model.
_GPU_BEAT_S, _CPU_BEAT_S = 0.02, 0.1


class Worker:
    def __init__(
        self,
        name: str,
        engine: Engine,
        settings: Settings,
        meter: Meter,
        inbox: queue.SimpleQueue[Errand],
        tell: Callable[[News], None],
    ) -> None:
        self._engine, self._meter, self._inbox, self._tell = engine, meter, inbox, tell
        self._scheduler = Scheduler(name, settings, LIVE, meter.fitter.model)
        self._beat_s = _GPU_BEAT_S if engine.info.gpu_layers else _CPU_BEAT_S
        self._tasks: dict[int, Task] = {}
        self._answers: dict[int, Answer] = {}  # of those whose text must be watched
        self._outputs: dict[int, Output] = {}
        self._clock_s = -math.inf  # the run's time, less this machine's
        self._told_s = self._sampled_s = 0.0
        self._due_s = math.inf  # of the next bulletin, for a stream's sake
        self._stepped = self._last = False

    def run(self) -> None:
        scheduler, busy, mark = self._scheduler, False, 0.0
        self._obey(self._inbox.get())
        while not self._last:
            plan = scheduler.plan(self._now())
            mark = mark if busy else time.perf_counter()
            plan, result = self._execute(plan)
            scheduler.apply(result, self._now())
            began, mark = mark, time.perf_counter()
            self._meter.step(plan, result, mark - began)
            busy = bool(plan.feeds or scheduler.floor.running)
            self._stepped |= busy
            self._take_errands(0.0 if busy or scheduler.has_news else self._idle_s())
        self._report(last=True)

    def _now(self) -> float:
        return round(time.monotonic() + self._clock_s, 6)

    def _idle_s(self) -> float:
        if self._scheduler.requests:
            return PROGRESS_S
        due_s = self._sampled_s + (_SAMPLE_S if self._stepped else _IDLE_SAMPLE_S)
        return max(0.01, due_s - self._now())

    def _take_errands(self, wait_s: float) -> None:
        with suppress(queue.Empty):
            for _ in range(_ERRANDS_A_STEP):
                self._obey(self._inbox.get(wait_s > 0, wait_s or None))
                wait_s = 0.0

    def _obey(self, errand: Errand) -> None:
        # The errand that took least time to come gives the best reading of the run's clock.
        self._clock_s = max(self._clock_s, errand.t - time.monotonic())
        self._last |= errand.last
        for order in errand.orders:
            if isinstance(order, Offer):
                self._accept(order, errand.tasks[order.ticket.id])
            else:
                self._scheduler.obey(order, self._now())

    def _accept(self, offer: Offer, task: Task) -> None:
        id, scope = offer.ticket.id, task.caller.cache_scope
        reuses = scope is not None and self._engine.cached_prefixes > 0
        prompt = Prompt(array("i", task.tokens), scope or "", task.settled) if reuses else None
        self._scheduler.obey(offer, self._now(), prompt)
        self._engine.open(id, task)
        self._tasks[id] = task
        sampling = task.sampling
        if sampling.stop or sampling.min_indent or sampling.last_line_s or task.has_tools:
            self._answers[id] = Answer(task, self._engine.codec)

    def _execute(self, plan: Plan) -> tuple[Plan, StepResult]:
        """Take as many steps as the plan holds for, unless something ends or an errand comes.

        Each step empties the processor's caches, so the scheduler costs far more between two
        steps than it does in a loop of its own.
        """
        until_s = self._now() + PROGRESS_S
        done = latest = self._step(plan)
        while (
            done.steps < plan.steps
            and not any(one.stopped or one.lost or one.failure for one in latest.requests.values())
            and self._inbox.empty()
            and self._now() < until_s
        ):
            feeds = [Feed(id, one.cells, 1, True) for id, one in done.requests.items()]
            latest = self._step(Plan([], feeds, plan.work))
            done.extend(latest)
        return plan, done

    def _step(self, plan: Plan) -> StepResult:
        self._report()  # here, so that others' work overlaps the engine's, which needs no GIL
        result = self._engine.execute(plan)
        for id, stepped in result.requests.items():
            if not stepped.tokens:
                continue
            output = self._outputs.get(id) or self._outputs.setdefault(id, Output(id, [], []))
            output.tokens.extend(stepped.tokens)
            output.logprobs.extend(stepped.logprobs)
            if answer := self._answers.get(id):
                ends_a_line = "\n" in answer.add(stepped.tokens)
                stepped.stopped |= answer.stopped or (ends_a_line and self._is_late(id))
                stepped.called = answer.called
            if self._tasks[id].streams:
                self._due_s = self._told_s + self._beat_s
        return result

    def _is_late(self, id: int) -> bool:
        limit_s, request = self._tasks[id].sampling.last_line_s, self._scheduler.requests[id]
        return bool(limit_s and request.generated) and self._now() - request.first_token_s > limit_s

    def _report(self, last: bool = False) -> None:
        scheduler, now = self._scheduler, self._now()
        active = self._stepped or scheduler.requests
        samples = last or now - self._sampled_s >= (_SAMPLE_S if active else _IDLE_SAMPLE_S)
        progresses = scheduler.floor.running and now - self._told_s >= PROGRESS_S
        if not (samples or progresses or scheduler.has_news or now >= self._due_s):
            return
        events: list[ev.Sample | ev.Log] = []
        if samples:
            events += [self._sample(now), *engine_messages(self._engine, now)]
        tally, outputs = scheduler.take_tally(), list(self._outputs.values())
        self._outputs, self._told_s, self._due_s = {}, now, math.inf
        self._tell(Bulletin(outputs, tally, events))
        for id in (*tally.returned, *(e.id for e in tally.events if isinstance(e, ev.Ended))):
            if id not in scheduler.requests:  # it may have been given back, and offered again
                self._engine.forget(id)
                self._tasks.pop(id, None)
                self._answers.pop(id, None)

    def _sample(self, now: float) -> ev.Sample:
        floor = self._scheduler.floor
        sample = self._meter.sample(floor, now)
        self._scheduler.cost = sample.cost or self._scheduler.cost
        self._sampled_s, self._stepped = now, bool(floor.running)
        return sample
