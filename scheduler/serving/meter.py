"""Measures the worker's steps, and reports them as samples."""

from __future__ import annotations

from msgspec.structs import replace

from scheduler.backends.engine import Engine
from scheduler.core.cache.census import census
from scheduler.core.cost import UPLOAD_ROWS, CostModel, Work
from scheduler.core.events import CacheUse, Sample
from scheduler.core.fitting import CostFitter
from scheduler.core.passes import divide
from scheduler.core.plan import Bind, Drop, Feed, Plan, StepResult
from scheduler.core.scheduler import Scheduler
from scheduler.core.settings import Settings
from scheduler.task import Sampling, Task

_CACHE_RETOLD_S = 60.0
_WARM_UP_S = 2.0
_WARM_UP_PROMPT = 48
_WARM_UP_ROWS = (8, 2, 4, 16, 3, 6, 12, 32)
_WARM_UP_BATCHES = (*_WARM_UP_ROWS, 5, 7, 24, 64, 128)  # The most telling come first.
# CUDA runs a shape once as it is, and captures its graph the second time. Later steps replay it.
_STEPS_TO_REPLAY = 2


class Meter:
    def __init__(self, engine: Engine, replica: str) -> None:
        self._model, self._replica = engine.info.name, replica
        self.fitter = CostFitter(engine.prior)
        self._gpu_use = engine.gpu_use
        self._generated = self._drafted = self._accepted = 0
        self._cache: CacheUse | None = None
        self._cache_s = 0.0
        self._copy_s = self._overhead_s = self._drafting_s = 0.0

    def step(self, plan: Plan, result: StepResult, seconds: float) -> None:
        """`seconds` runs from the end of the step before, so the cost model prices it all."""
        if result.copy_s:
            self.fitter.observe_copy(plan.copied_cells, result.copy_s)
            self._copy_s += result.copy_s
        if result.image_cells:
            self.fitter.observe_image(result.image_cells, result.image_s)
        if plan.feeds and not any(one.lost or one.failure for one in result.requests.values()):
            for stepped in result.requests.values():
                self._generated += stepped.generated
                self._accepted += stepped.accepted
            if _went_as_planned(plan, result):
                self._observe(plan, result, seconds - result.copy_s - result.drafting_s)

    def _observe(self, plan: Plan, result: StepResult, seconds: float) -> None:
        overhead_s = max(0.0, seconds - result.engine_s)
        for work, engine_s in result.drafted:
            self.fitter.observe(work, step_s := engine_s + overhead_s / result.steps)
            self._drafted += work.decodes - plan.work.decodes
            seconds -= step_s
        if plain_steps := result.steps - len(result.drafted):
            work = replace(plan.work, reshapes=result.reshapes)
            self.fitter.observe(work, max(seconds, 1e-9), plain_steps)
        self._overhead_s += overhead_s
        self._drafting_s += result.drafting_s

    def sample(self, scheduler: Scheduler, now: float) -> Sample:
        steps = self.fitter.close_period()
        floor, pool = scheduler.floor, scheduler.floor.pool
        cache = census(pool)
        if told := cache != self._cache or now - self._cache_s >= _CACHE_RETOLD_S:
            self._cache, self._cache_s = cache, now
        sample = Sample(
            t=now,
            model=self._model,
            replica=self._replica,
            kv_paused=sum(pool.appraiser.promised.values()),
            oldest_reservation_s=max(
                (now - r.since_s for r in floor.running.values()), default=0.0
            ),
            generated=self._generated,
            steps=steps,
            copy_s=self._copy_s,
            overhead_s=self._overhead_s,
            drafted=self._drafted,
            accepted=self._accepted,
            drafting_s=self._drafting_s,
            cost=self.fitter.model if steps else None,
            decode_slowdown=round(self.fitter.decode_slowdown, 2),
            prefill_slowdown=round(self.fitter.prefill_slowdown, 2),
            window_s=floor.estimates.window_s,
            width=scheduler.width,
            gpu=self._gpu_use(),
            cache=cache if told else None,
        )
        self._generated = self._drafted = self._accepted = 0
        self._copy_s = self._overhead_s = self._drafting_s = 0.0
        return sample

    def warm_up_on_inputs(self, engine: Engine) -> None:
        length = min(_WARM_UP_PROMPT, engine.info.context_tokens)
        for number, inputs in enumerate((1, 1, 4, 8)):
            tokens = inputs * length
            engine.open(-1, Task(tokens=[0] * tokens, ends=range(length, tokens + 1, length)))
            plan = Plan([], [Feed(-1, 0, tokens, True)], Work(prefill=tokens))
            seconds = engine.execute(plan).engine_s
            if number:
                self.fitter.observe(plan.work, seconds)
        engine.forget(-1)
        self.fitter.close_period()

    def warm_up(self, engine: Engine, settings: Settings) -> None:
        """Page the weights in and time a few steps, for a cost model from the start."""
        slots, kv_tokens = settings.slots, settings.kv_tokens
        prompt = min(_WARM_UP_PROMPT, kv_tokens // 2)
        batches = dict.fromkeys(min(batch, slots) for batch in _WARM_UP_BATCHES)
        self._time_batch(engine, 1, 1, counts=False)
        spent_s, timed = 0.0, set()
        for batch, tokens in ((1, prompt), *((batch, 1) for batch in batches)):
            if spent_s < _WARM_UP_S and tokens and batch * (tokens + 4) <= kv_tokens:
                spent_s += self._time_batch(engine, batch, tokens)
                timed.add(batch)
        if settings.draft_rows:
            self._time_drafts(
                engine, [n for n in _WARM_UP_ROWS if n not in timed and n < kv_tokens]
            )
        self.fitter.end_warm_up()

    def _time_batch(self, engine: Engine, batch: int, tokens: int, counts: bool = True) -> float:
        """A prompt of so many `tokens` for each sequence, and then a few steps."""
        ids, prior = range(-batch, 0), engine.prior
        for id in ids:
            engine.open(
                id, Task(tokens=[0] * tokens, sampling=Sampling(temperature=0, ignore_eos=True))
            )
        chunks = [Feed(id, 0, tokens, True) for id in ids]
        first = Plan(
            [Bind(id, id) for id in ids], chunks, divide((), chunks, prior, batch * tokens)[0]
        )
        spent_s = self._time(engine, first, counts)
        for step in range(2 + _STEPS_TO_REPLAY * bool(prior.reshape_s)):
            feeds = [Feed(id, tokens + step, 1, True) for id in ids]
            work = divide(feeds, (), prior, batch * (tokens + step))[0]
            spent_s += self._time(engine, Plan([], feeds, _at_step(work, step, prior)), counts)
        engine.execute(Plan([Drop(id) for id in ids], [], Work()))
        for id in ids:
            engine.forget(id)
        return spent_s

    def _time_drafts(self, engine: Engine, sizes: list[int]) -> None:
        """A step that seems dear is never tried, so what it costs must be known beforehand."""
        spent_s, prior = 0.0, engine.prior
        for rows in sizes:
            if spent_s > _WARM_UP_S:
                break
            for step in range(1 + _STEPS_TO_REPLAY * bool(prior.reshape_s)):
                engine.open(-1, Task(tokens=[0], sampling=Sampling(temperature=0)))
                work = Work(rows, uploads=int(bool(prior.upload_s) and rows >= UPLOAD_ROWS))
                plan = Plan([Bind(-1, -1)], [Feed(-1, 0, 1, True)], _at_step(work, step, prior))
                plan.drafts[-1] = [0] * (rows - 1)
                spent_s += self._time(engine, plan)
                engine.execute(Plan([Drop(-1)], [], Work()))
                engine.forget(-1)

    def _time(self, engine: Engine, plan: Plan, counts: bool = True) -> float:
        seconds = engine.execute(plan).engine_s
        if counts:
            self.fitter.observe(plan.work, seconds)
        return seconds


def _went_as_planned(plan: Plan, result: StepResult) -> bool:
    """If a feed was put off, or an image's last piece read, the time is not that of the work."""
    advances = (result.requests[feed.id].cells - feed.start for feed in plan.feeds)
    return not result.image_cells and min(advances) >= result.steps


def _at_step(work: Work, step: int, prior: CostModel) -> Work:
    """A shape's first steps are told apart, so that the table holds the time of a replay."""
    return replace(work, reshapes=int(bool(prior.reshape_s) and step < _STEPS_TO_REPLAY))
