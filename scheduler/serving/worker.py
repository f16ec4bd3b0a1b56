"""The one thread that owns the engine and the scheduler: plan, execute, apply."""

from __future__ import annotations

import queue
import time
from array import array
from collections.abc import Callable

from scheduler.backends.engine import Engine, Generated
from scheduler.core import events as ev
from scheduler.core.lengths import PRIOR, Lengths
from scheduler.core.plan import Feed, Plan
from scheduler.core.scheduler import Scheduler
from scheduler.predictors import loops
from scheduler.predictors.link import PredictorLink
from scheduler.serving.courier import Courier
from scheduler.serving.flight import Flight
from scheduler.serving.job import Job, Result, Update
from scheduler.serving.meter import Meter
from scheduler.serving.ranking import SOONEST_S, Ranking
from scheduler.telemetry.hub import Hub

_PROGRESS_S = 0.25
_SAMPLE_S, _IDLE_SAMPLE_S = 1.0, 5.0
_COMMANDS_A_STEP = 256
_UNPREDICTED_TOKENS = 32
# Each update of a stream wakes the HTTP thread, which on a CPU takes a core from the model.
_GPU_BEAT_S, _CPU_BEAT_S = 0.02, 0.1

Command = Callable[[], None]


class Worker:
    """Other threads reach it only through `inbox`."""

    def __init__(
        self, engine: Engine, scheduler: Scheduler, meter: Meter, hub: Hub, courier: Courier
    ) -> None:
        self.inbox: queue.SimpleQueue[Command] = queue.SimpleQueue()
        self.scheduler = scheduler
        self.flights: dict[int, Flight] = {}
        self.ranking = Ranking(scheduler)
        self.predictor: PredictorLink | None = None
        self.turned_at = time.monotonic()  # even an idle loop turns every few seconds
        self.stopping = False
        self._engine, self._meter, self._hub, self._courier = engine, meter, hub, courier
        self._unasked: dict[int, Flight] = {}
        self._progress_s = self._sampled_s = 0.0
        self._stepped = False

    def run(self) -> None:
        scheduler, now = self.scheduler, self._hub.now
        busy, mark = False, 0.0
        while not self.stopping:
            self._take_commands(0.0 if busy else self._idle_s())
            mark = mark if busy else time.perf_counter()
            self.turned_at = time.monotonic()
            plan = scheduler.plan(now())
            self.dispatch()
            self._ask_predictor()
            plan, result = self._execute(plan)
            scheduler.apply(plan, result, now())
            self.dispatch()
            self._report(now())
            began, mark = mark, time.perf_counter()
            self._meter.step(plan, result, mark - began)
            busy = bool(plan.feeds)
            self._stepped |= busy
            if not busy:
                self._courier.flush()

    def _execute(self, plan: Plan) -> tuple[Plan, Generated]:
        """Take as many steps as the plan holds for, unless something ends or a command comes.

        Each step empties the processor's caches, so the scheduler costs far more between two
        steps than it does in a loop of its own.
        """
        until_s = self._progress_s + _PROGRESS_S
        done = self._step(plan)
        while (
            done.steps < plan.steps
            and not (done.finished or done.failed or done.lost)
            and self.inbox.empty()
            and self._hub.now() < until_s
        ):
            feeds = [Feed(feed.id, feed.start + done.steps, 1, True) for feed in plan.feeds]
            result = self._step(following := Plan([], feeds, plan.work))
            if result.failed or result.lost:
                self.scheduler.apply(plan, done, self._hub.now())
                return following, result
            for id, token in result.tokens.items():
                done.outputs[id].append(token)
            done.steps += 1
            done.engine_s += result.engine_s
            done.finished, done.shortest_prefixes = result.finished, result.shortest_prefixes
        return plan, done

    def _idle_s(self) -> float:
        if self.scheduler.requests or self.ranking.stale:
            return SOONEST_S
        due_s = self._sampled_s + (_SAMPLE_S if self._stepped else _IDLE_SAMPLE_S)
        return max(0.01, due_s - self._hub.now())

    def _take_commands(self, wait_s: float) -> None:
        try:
            for _ in range(_COMMANDS_A_STEP):
                self.inbox.get(wait_s > 0, wait_s or None)()
                wait_s = 0.0
        except queue.Empty:
            pass

    def submit(self, arrival: ev.Arrived, job: Job) -> None:
        known = job.sampling.ignore_eos and job.sampling.grammar is None and not job.sampling.stop
        reuses = job.cache_scope is not None and self._engine.cached_prefixes > 0
        refusal = self.scheduler.submit(
            arrival,
            Lengths.exactly(arrival.max_tokens) if known else PRIOR,
            "declared" if known else "prior",
            token_ids=array("i", job.tokens) if reuses else None,
            cache_scope=job.cache_scope or "",
        )
        if refusal is None:
            request = self.scheduler.requests[arrival.id]
            flight = Flight(job, request, self._courier, self._engine.codec.chat)
            self.flights[arrival.id] = flight
            self._engine.open(arrival.id, job.tokens, job.sampling)
            if not known and self.predictor is not None:
                self._unasked[arrival.id] = flight
            self._courier.post(job, Update())
        else:
            retry_s = refusal.retry_after_s
            result = Result("rejected", refusal.reason, len(job.tokens), retry_after_s=retry_s)
            self._courier.post(job, Update(result=result))

    def _ask_predictor(self) -> None:
        """A prediction takes a core, and eight together take as long as two apart.

        So with nobody waiting, they are put off until all have a first token, or one is well on.
        """
        if not self._unasked or self.predictor is None:
            return
        if not self.scheduler.view.queue:
            counts = [len(flight.tokens) for flight in self._unasked.values()]
            if min(counts) == 0 and max(counts) < _UNPREDICTED_TOKENS:
                return
        for id, flight in self._unasked.items():
            flight.asked = self.predictor.ask(id, flight.job.question)
        self._unasked.clear()

    def _step(self, plan: Plan) -> Generated:
        self._courier.flush()
        result = self._engine.execute(plan)
        pieces, now = self._engine.codec.pieces, self._hub.now()
        beat = int(now / (_GPU_BEAT_S if self._engine.info.gpu_layers else _CPU_BEAT_S))
        for id, token in result.tokens.items():
            result.outputs[id] = [token]
            flight = self.flights[id]
            flight.add(token, pieces[token], result.logprobs.get(id), beat)
            if flight.answer.stopped:
                result.finished[id] = "stop"
            elif len(flight.tokens) % loops.CHECK_EVERY == 0 and not flight.job.forced:
                self._check_for_loop(flight, now)
        return result

    def _check_for_loop(self, flight: Flight, now: float) -> None:
        if not flight.looping and self._engine.source == "real" and loops.is_looping(flight.tokens):
            flight.looping = True
            request = flight.request
            self.scheduler.predict(request.id, Lengths.exactly(request.max_tokens), "looping", now)

    def dispatch(self) -> None:
        """Publish the scheduler's events, then tell the listeners of those that ended."""
        if not (events := self.scheduler.take_events()):
            return
        self.ranking.note_change()
        rows = []
        landed = []
        for event in events:
            if isinstance(event, ev.Started | ev.Paused | ev.Ended) and event.id in self.flights:
                flight = self.flights[event.id]
                if isinstance(event, ev.Started):
                    flight.cached_tokens = flight.cached_tokens or event.cached_tokens
                    continue
                if isinstance(event, ev.Paused) and event.reason == "lost" and not flight.tokens:
                    flight.cached_tokens = 0
                flight.send()
                if flight.tokens:
                    rows.append(flight.advance())
                if isinstance(event, ev.Ended):
                    landed.append((self.flights.pop(event.id), event))
        progress = [ev.Progress(t=events[0].t, rows=tuple(rows))] if rows else []
        self._hub.publish([*progress, *events])
        for flight, ended in landed:
            flight.end(ended)
            self._engine.forget(ended.id)
            self._teach(flight, ended)

    def _teach(self, flight: Flight, ended: ev.Ended) -> None:
        unasked = self._unasked.pop(ended.id, None) is not None
        teaches = self._engine.source == "real" and not flight.job.forced and ended.output_tokens
        if self.predictor is None:
            return
        if unasked and teaches:
            flight.asked = self.predictor.ask(ended.id, flight.job.question)
        if flight.asked:
            tokens = ended.output_tokens if teaches else 0
            self.predictor.answered(ended.id, tokens, censored=ended.reason != "stop")

    def _report(self, now: float) -> None:
        scheduler, view = self.scheduler, self.scheduler.view
        events: list[ev.AnyEvent] = []
        if view.running and now - self._progress_s >= _PROGRESS_S:
            self._progress_s = now
            rows = tuple(self.flights[id].advance() for id in view.running)
            events.append(ev.Progress(t=now, rows=rows))
        if (ranked := self.ranking.due(now)) is not None:
            events.append(ranked)
        active = self._stepped or scheduler.requests
        if now - self._sampled_s >= (_SAMPLE_S if active else _IDLE_SAMPLE_S):
            events.append(self.sample(now))
        if events:
            self._hub.publish(events)

    def sample(self, now: float) -> ev.Sample:
        self.scheduler.view.pool.check()
        sample = self._meter.sample(self.scheduler.view, now)
        if sample.cost is not None:
            self.scheduler.set_cost(sample.cost)
        self._sampled_s, self._stepped = now, bool(self.scheduler.view.running)
        return sample
