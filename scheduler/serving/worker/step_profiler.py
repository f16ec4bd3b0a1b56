"""Measures the worker's steps, and reports them as samples."""

from __future__ import annotations

from msgspec.structs import replace

from scheduler.backends.interface import Engine
from scheduler.core.cost_model import UPLOAD_ROWS, CostModel, StepWork
from scheduler.core.estimate.cost_fitting import CostFitter
from scheduler.core.events import CacheUsage, Sample
from scheduler.core.kvcache.usage_report import cache_usage
from scheduler.core.schedule.forward_passes import split_into_passes
from scheduler.core.schedule.scheduler import Scheduler
from scheduler.core.settings import Settings
from scheduler.core.step_plan import BatchItem, BindRequest, DropSequence, StepPlan, StepResult
from scheduler.task import SamplingParams, Task

_CACHE_RETOLD_S = 60.0
_WARM_UP_S = 2.0
_WARM_UP_PROMPT = 48
_WARM_UP_ROWS = (8, 2, 4, 16, 3, 6, 12, 32)
_WARM_UP_BATCHES = (*_WARM_UP_ROWS, 5, 7, 24, 64, 128)  # The most telling come first.
# CUDA runs a shape once as it is, and captures its graph the second time. Later steps replay it.
_STEPS_TO_REPLAY = 2


class StepProfiler:
    def __init__(self, engine: Engine, replica: str) -> None:
        self._model = engine.info.name
        self._replica = replica
        self.fitter = CostFitter(engine.prior_cost)
        self._gpu_use = engine.gpu_usage
        self._generated = self._drafted = self._accepted = 0
        self._cache: CacheUsage | None = None
        self._cache_s = 0.0
        self._copy_s = self._overhead_s = self._drafting_s = 0.0

    def step(self, plan: StepPlan, result: StepResult, seconds: float) -> None:
        """`seconds` runs from the end of the step before, so the cost model prices it all."""
        if result.copy_s:
            self.fitter.observe_copy(plan.copied_cells, result.copy_s)
            self._copy_s += result.copy_s
        if result.image_cells:
            self.fitter.observe_image(result.image_cells, result.image_s)
        if plan.batch and not any(one.lost or one.failure for one in result.requests.values()):
            for stepped in result.requests.values():
                self._generated += stepped.generated
                self._accepted += stepped.accepted
            if _went_as_planned(plan, result):
                self._observe(plan, result, seconds - result.copy_s - result.drafting_s)

    def _observe(self, plan: StepPlan, result: StepResult, seconds: float) -> None:
        overhead_s = max(0.0, seconds - result.engine_s)
        for work, engine_s in result.draft_steps:
            self.fitter.observe(work, step_s := engine_s + overhead_s / result.steps)
            self._drafted += work.decodes - plan.work.decodes
            seconds -= step_s
        if plain_steps := result.steps - len(result.draft_steps):
            work = replace(plan.work, reshapes=result.reshapes)
            self.fitter.observe(work, max(seconds, 1e-9), plain_steps)
        self._overhead_s += overhead_s
        self._drafting_s += result.drafting_s

    def sample(self, scheduler: Scheduler, now: float) -> Sample:
        steps = self.fitter.close_period()
        floor = scheduler.view
        pool = scheduler.view.kv_cache
        cache = cache_usage(pool)
        if told := cache != self._cache or now - self._cache_s >= _CACHE_RETOLD_S:
            self._cache = cache
            self._cache_s = now
        sample = Sample(
            t=now,
            model=self._model,
            replica=self._replica,
            kv_paused=sum(pool.eviction.host_reservations.values()),
            oldest_reservation_s=max(
                (now - r.state_since_s for r in floor.running.values()), default=0.0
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
            width=scheduler.batch_size,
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
            engine.add_request(
                -1, Task(tokens=[0] * tokens, input_ends=range(length, tokens + 1, length))
            )
            plan = StepPlan([], [BatchItem(-1, 0, tokens, True)], StepWork(prefill=tokens))
            seconds = engine.execute(plan).engine_s
            if number:
                self.fitter.observe(plan.work, seconds)
        engine.remove_request(-1)
        self.fitter.close_period()

    def warm_up(self, engine: Engine, settings: Settings) -> None:
        """Page the weights in and time a few steps, for a cost model from the start."""
        slots = settings.slots
        kv_tokens = settings.kv_tokens
        prompt = min(_WARM_UP_PROMPT, kv_tokens // 2)
        batches = dict.fromkeys(min(batch, slots) for batch in _WARM_UP_BATCHES)
        self._time_batch(engine, 1, 1, counts=False)
        spent_s = 0.0
        timed = set()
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
        ids = range(-batch, 0)
        prior = engine.prior_cost
        for id in ids:
            engine.add_request(
                id,
                Task(tokens=[0] * tokens, sampling=SamplingParams(temperature=0, ignore_eos=True)),
            )
        chunks = [BatchItem(id, 0, tokens, True) for id in ids]
        first = StepPlan(
            [BindRequest(id, id) for id in ids],
            chunks,
            split_into_passes((), chunks, prior, batch * tokens)[0],
        )
        spent_s = self._time(engine, first, counts)
        for step in range(2 + _STEPS_TO_REPLAY * bool(prior.reshape_s)):
            feeds = [BatchItem(id, tokens + step, 1, True) for id in ids]
            work = split_into_passes(feeds, (), prior, batch * (tokens + step))[0]
            spent_s += self._time(engine, StepPlan([], feeds, _at_step(work, step, prior)), counts)
        engine.execute(StepPlan([DropSequence(id) for id in ids], [], StepWork()))
        for id in ids:
            engine.remove_request(id)
        return spent_s

    def _time_drafts(self, engine: Engine, sizes: list[int]) -> None:
        """A step that seems dear is never tried, so what it costs must be known beforehand."""
        spent_s = 0.0
        prior = engine.prior_cost
        for rows in sizes:
            if spent_s > _WARM_UP_S:
                break
            for step in range(1 + _STEPS_TO_REPLAY * bool(prior.reshape_s)):
                engine.add_request(-1, Task(tokens=[0], sampling=SamplingParams(temperature=0)))
                work = StepWork(rows, uploads=int(bool(prior.upload_s) and rows >= UPLOAD_ROWS))
                plan = StepPlan(
                    [BindRequest(-1, -1)], [BatchItem(-1, 0, 1, True)], _at_step(work, step, prior)
                )
                plan.drafts[-1] = [0] * (rows - 1)
                spent_s += self._time(engine, plan)
                engine.execute(StepPlan([DropSequence(-1)], [], StepWork()))
                engine.remove_request(-1)

    def _time(self, engine: Engine, plan: StepPlan, counts: bool = True) -> float:
        seconds = engine.execute(plan).engine_s
        if counts:
            self.fitter.observe(plan.work, seconds)
        return seconds


def _went_as_planned(plan: StepPlan, result: StepResult) -> bool:
    """If a feed was put off, or an image's last piece read, the time is not that of the work."""
    advances = (result.requests[feed.id].cells - feed.start for feed in plan.batch)
    return not result.image_cells and min(advances) >= result.steps


def _at_step(work: StepWork, step: int, prior: CostModel) -> StepWork:
    """A shape's first steps are told apart, so that the table holds the time of a replay."""
    return replace(work, reshapes=int(bool(prior.reshape_s) and step < _STEPS_TO_REPLAY))
