"""A running server: jobs and commands go in from any thread, and events come out."""

from __future__ import annotations

import itertools
import queue
import secrets
import sys
import threading
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from typing import Any

from msgspec.structs import replace

from scheduler.backends.engine import Engine
from scheduler.core import events as ev
from scheduler.core.lengths import Lengths
from scheduler.core.scheduler import Scheduler
from scheduler.core.settings import Settings
from scheduler.errors import RequestError
from scheduler.policies import find_policy
from scheduler.predictors.link import PredictorLink
from scheduler.predictors.messages import Brief, Finding, Guess, Health, Notice
from scheduler.serving.courier import Courier
from scheduler.serving.job import Job, Result, Update
from scheduler.serving.meter import Meter
from scheduler.serving.worker import Worker
from scheduler.telemetry.hub import Hub

DEFAULT_CEILING = 4096
STUCK_AFTER_S = 60.0
_FROZEN_S = 5.0


class Runtime:
    def __init__(
        self,
        engine: Engine,
        settings: Settings,
        *,
        ceiling: int = DEFAULT_CEILING,
        address: str = "",
    ) -> None:
        # The worker wins the GIL back this soon after each call into llama.cpp.
        sys.setswitchinterval(0.0002)
        self.engine = engine
        self.failure = ""
        self._ceiling = ceiling
        settings = replace(
            settings,
            step_tokens=engine.step_tokens,
            cached_prefixes=engine.cached_prefixes,
            pause=engine.pause,
        )
        meter = Meter(engine)
        # On a thread that then ends. Each thread that has decoded keeps an OpenMP team, and with
        # more members than cores the teams sleep at every barrier: a third of the throughput.
        with ThreadPoolExecutor(1) as warming:
            warming.submit(meter.warm_up, engine, settings.slots, settings.kv_tokens).result()
        self.hub = Hub(
            ev.RunStarted(
                t=0.0,
                run=f"{time.strftime('%Y%m%dT%H%M%S', time.gmtime())}-{secrets.token_hex(3)}",
                format=ev.FORMAT,
                source=engine.source,
                started_at=time.time(),
                model=engine.info,
                settings=settings,
                cost=meter.fitter.model,
                address=address,
            )
        )
        self.controls = self.hub.ledger.controls
        scheduler = Scheduler(settings, find_policy(settings.policy), meter.fitter.model)
        self._courier = Courier(
            lambda error: self.hub.log("error", f"A listener failed: {type(error).__name__}")
        )
        self.worker = Worker(engine, scheduler, meter, self.hub, self._courier)
        self._watched_at = self._thawed_at = time.monotonic()
        self._ids = itertools.count(1)
        self._lock = threading.RLock()  # ids rise with arrival times, and none slips past a failure
        self._queued: dict[int, Job] = {}  # submitted, and not yet seen by the worker
        self._thread = threading.Thread(target=self._work, name="worker", daemon=True)
        self._thread.start()

    def start_predictor(self, setup: Brief) -> None:
        self.hub.status("predictor", True, "loading; the prior stands in")
        self.worker.predictor = PredictorLink(setup, self._hear_predictor)

    @property
    def ready(self) -> bool:
        return self.worker.predictor is None or self.worker.predictor.settled.is_set()

    @property
    def in_flight(self) -> int:
        return 0 if self.failure else len(self._queued) + len(self.worker.flights)

    def submit(self, job: Job) -> int:
        return self.submit_all([job])[0]

    def submit_all(self, jobs: Sequence[Job]) -> list[int]:
        """The worker sees them in one step. Raises RequestError if one cannot fit the context."""
        for job in jobs:
            self.check(job)
        with self._lock:
            arrivals = [self._arrival(job) for job in jobs]
            if self.failure:
                for arrival, job in zip(arrivals, jobs, strict=True):
                    self.hub.publish([arrival])
                    self._abandon(arrival.id, job)
            else:
                self._queued.update((a.id, job) for a, job in zip(arrivals, jobs, strict=True))
                self.worker.inbox.put(partial(self._accept, arrivals))
        return [arrival.id for arrival in arrivals]

    def check(self, job: Job) -> None:
        """A prompt over the context is counted as rejected, and raises RequestError."""
        context = self.engine.info.context_tokens
        if not job.tokens:
            raise RequestError("The prompt is empty.", "prompt")
        if len(job.tokens) > context:
            self.refuse(job, "context")
            raise RequestError(
                f"The prompt has {len(job.tokens)} tokens, and the context holds {context}. "
                "Shorten it, or raise --kv-tokens if the model allows more.",
                "messages",
                "context_length_exceeded",
            )

    def refuse(self, job: Job, reason: str) -> None:
        with self._lock:
            if not self.failure:
                refuse = self.worker.scheduler.refuse
                self.worker.inbox.put(partial(refuse, self._arrival(job), reason))

    def cancel(self, id: int, reason: str) -> None:
        end = self.worker.scheduler.end
        self.worker.inbox.put(lambda: end(id, "cancelled", reason, self.hub.now()))

    def move_to_front(self, id: int) -> None:
        self.worker.inbox.put(partial(self.worker.scheduler.move_to_front, id))
        self.worker.inbox.put(self.worker.ranking.hurry)

    def steer(self, **changes: Any) -> None:
        """Move any of the fields of `Controls`."""
        with self._lock:
            controls = replace(self.controls, **changes)
            policy = find_policy(controls.policy)
            self.controls = controls

            def apply() -> None:
                self.worker.dispatch()
                self.worker.scheduler.steer(policy, controls.dial, controls.held, controls.draining)
                self.hub.publish([replace(controls, t=self.hub.now())])
                self.worker.ranking.hurry()

            self.worker.inbox.put(apply)

    def mark(self, kind: str, text: str) -> None:
        self.hub.publish([ev.Mark(t=self.hub.now(), kind=kind, text=text)])

    def watch(self) -> None:
        """Call every second or so, from any other thread: notices a worker that is stuck."""
        now = time.monotonic()
        if now - self._watched_at > _FROZEN_S:
            # The whole process or machine stood still, which is no fault of the worker's.
            self._thawed_at = now
        self._watched_at = now
        if now - max(self.worker.turned_at, self._thawed_at) > STUCK_AFTER_S:
            self._fail(f"one step has taken over {STUCK_AFTER_S:g} s")

    def close(self) -> None:
        """Cancel what is left, and end the run."""
        self.steer(draining=True)
        self.worker.inbox.put(self._shut_down)
        while self._thread.is_alive() and not self.failure:
            self._thread.join(0.2)
            self.watch()
        if self.worker.predictor is not None:
            self.worker.predictor.close()
        with self._lock:
            self.failure = self.failure or "stopped"
            for id in list(self._queued):
                self._abandon(id, self._queued.pop(id))
        self._courier.close()
        self.hub.publish([ev.RunEnded(t=self.hub.now())])
        if not self._thread.is_alive():
            self.engine.close()

    def _arrival(self, job: Job) -> ev.Arrived:
        room = self.engine.info.context_tokens - len(job.tokens)
        return ev.Arrived(
            t=self.hub.now(),
            id=next(self._ids),
            prompt_tokens=len(job.tokens),
            max_tokens=max(1, min(job.max_tokens or room, room, self._ceiling)),
            tenant=job.tenant,
            service_class=job.service_class,
            weight=job.weight,
            origin=job.origin,
            forced=job.forced,
            text=job.text,
            private=job.origin == "api",
        )

    def _accept(self, arrivals: list[ev.Arrived]) -> None:
        for arrival in arrivals:
            if (job := self._queued.get(arrival.id)) is not None:
                self.worker.submit(arrival, job)
                self._queued.pop(arrival.id, None)

    def _hear_predictor(self, reply: Finding) -> None:
        if isinstance(reply, Health):
            self.hub.status("predictor", reply.ok, reply.text)
        elif isinstance(reply, Notice):
            self.hub.log("warning", reply.text)
        else:
            self.worker.inbox.put(partial(self._predict, reply))

    def _predict(self, guesses: list[Guess]) -> None:
        for id, survival, by in guesses:
            if (flight := self.worker.flights.get(id)) is not None and not flight.looping:
                self.worker.scheduler.predict(id, Lengths(survival), by, self.hub.now())

    def _shut_down(self) -> None:
        for id in list(self.worker.flights):
            self.worker.scheduler.end(id, "cancelled", "shutdown", self.hub.now())
        self.worker.dispatch()
        self.hub.publish([self.worker.sample(self.hub.now())])
        self.worker.stopping = True

    def _work(self) -> None:
        try:
            self.worker.run()
        except Exception as error:  # whatever it was, no client may be left waiting
            self._fail(f"{type(error).__name__}: {error}")

    def _fail(self, cause: str) -> None:
        with self._lock:
            if self.failure:
                return
            self.failure = f"The worker stopped ({cause}). Restart the server."
            self.worker.stopping = True
            self.hub.status("worker", False, self.failure)
            jobs = {id: flight.job for id, flight in list(self.worker.flights.items())}
            for id, job in (jobs | self._queued).items():
                self._abandon(id, job)
            self._queued.clear()
            self._courier.flush()
            with suppress(queue.Empty):
                while True:
                    self.worker.inbox.get_nowait()

    def _abandon(self, id: int, job: Job) -> None:
        if not self.hub.ledger.over:
            self.hub.publish([ev.Ended(t=self.hub.now(), id=id, outcome="failed", reason="worker")])
        self._courier.post(job, Update(result=Result("failed", self.failure, len(job.tokens))))
        self._courier.flush()
