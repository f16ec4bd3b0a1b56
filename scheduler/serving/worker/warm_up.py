"""Times a few dummy steps on a newly loaded model, so that it has a cost model from the start.

The first step only pages the weights in, and is not counted. The dummy requests have negative ids,
which no real request has.
"""

from __future__ import annotations

from msgspec.structs import replace

from scheduler.backends.interface import Engine
from scheduler.core.cost_model import UPLOAD_ROWS, CostModel, StepWork
from scheduler.core.estimate.cost_fitting import CostFitter
from scheduler.core.schedule.batch_splitting import split_into_passes
from scheduler.core.settings import Settings
from scheduler.core.step_plan import BatchItem, BindRequest, DropSequence, StepPlan
from scheduler.task import SamplingParams, Task

# No further size is timed once this much has been spent on plain steps, or on steps with drafts.
_TIME_LIMIT_S = 2.0
# The prompt that times prefill has this many tokens.
_PROMPT_TOKENS = 48
# The sizes to time, with the most informative first in case the time runs out.
_DRAFT_STEP_ROWS = (8, 2, 4, 16, 3, 6, 12, 32)
_BATCH_SIZES = (*_DRAFT_STEP_ROWS, 5, 7, 24, 64, 128)
# An embedding model is timed with these numbers of inputs in a step.
_INPUT_COUNTS = (1, 4, 8)
# Each batch size is timed for this many decode steps, after any capture of its graph.
_DECODE_STEPS = 2
# CUDA runs a new shape once as it is, captures its graph the second time, and then replays that.
_GRAPH_CAPTURE_STEPS = 2

_Timing = tuple[StepWork, float]


def warm_up_generation(engine: Engine, fitter: CostFitter, settings: Settings) -> None:
    """Times one prefill, decoding at several batch sizes, and steps with drafts."""
    kv_tokens = settings.kv_tokens
    _run_batch(engine, batch_size=1, prompt_tokens=1)
    batch_sizes = dict.fromkeys(min(size, settings.slots) for size in _BATCH_SIZES)
    shapes = [(1, min(_PROMPT_TOKENS, kv_tokens // 2)), *((size, 1) for size in batch_sizes)]
    timed_sizes = set()
    spent_s = 0.0
    for batch_size, prompt_tokens in shapes:
        cells = batch_size * (prompt_tokens + _GRAPH_CAPTURE_STEPS + _DECODE_STEPS)
        if spent_s < _TIME_LIMIT_S and prompt_tokens and cells <= kv_tokens:
            spent_s += _observe(fitter, _run_batch(engine, batch_size, prompt_tokens))
            timed_sizes.add(batch_size)
    if settings.draft_rows:
        # The scheduler never tries a draft that seems expensive, so it must know their costs now.
        spent_s = 0.0
        for rows in _DRAFT_STEP_ROWS:
            if spent_s <= _TIME_LIMIT_S and rows not in timed_sizes and rows < kv_tokens:
                spent_s += _observe(fitter, _run_draft_steps(engine, rows))
    fitter.end_warm_up()


def warm_up_embedding(engine: Engine, fitter: CostFitter) -> None:
    """Times an embedding or reranking model on steps of a few inputs."""
    _run_inputs(engine, 1)
    _observe(fitter, [_run_inputs(engine, count) for count in _INPUT_COUNTS])
    engine.remove_request(-1)
    fitter.close_period()


def _observe(fitter: CostFitter, timings: list[_Timing]) -> float:
    """Feeds measured step times to the cost model's fitter, and returns their sum."""
    for work, seconds in timings:
        fitter.observe(work, seconds)
    return sum(seconds for _, seconds in timings)


def _run_batch(engine: Engine, batch_size: int, prompt_tokens: int) -> list[_Timing]:
    """Prefills a batch of dummy requests, decodes them for a few steps, and removes them."""
    ids = range(-batch_size, 0)
    prior = engine.prior_cost
    sampling = SamplingParams(temperature=0, ignore_eos=True)
    for id in ids:
        engine.add_request(id, Task(tokens=[0] * prompt_tokens, sampling=sampling))
    prefills = [BatchItem(id, 0, prompt_tokens, True) for id in ids]
    work = split_into_passes((), prefills, prior, batch_size * prompt_tokens)[0]
    timings = [_run(engine, StepPlan([BindRequest(id, id) for id in ids], prefills, work))]
    for step in range(_capture_steps(prior) + _DECODE_STEPS):
        position = prompt_tokens + step
        decodes = [BatchItem(id, position, 1, True) for id in ids]
        work = split_into_passes(decodes, (), prior, batch_size * position)[0]
        timings.append(_run(engine, StepPlan([], decodes, _mark_capture(work, step, prior))))
    engine.execute(StepPlan([DropSequence(id) for id in ids], [], StepWork()))
    for id in ids:
        engine.remove_request(id)
    return timings


def _run_draft_steps(engine: Engine, rows: int) -> list[_Timing]:
    """Times speculative steps that verify one request's draft of `rows - 1` tokens."""
    prior = engine.prior_cost
    work = StepWork(rows, uploads=1 if prior.upload_s and rows >= UPLOAD_ROWS else 0)
    timings = []
    for step in range(_capture_steps(prior) + 1):
        engine.add_request(-1, Task(tokens=[0], sampling=SamplingParams(temperature=0)))
        batch = [BatchItem(-1, 0, 1, True)]
        plan = StepPlan([BindRequest(-1, -1)], batch, _mark_capture(work, step, prior))
        plan.drafts[-1] = [0] * (rows - 1)
        timings.append(_run(engine, plan))
        engine.execute(StepPlan([DropSequence(-1)], [], StepWork()))
        engine.remove_request(-1)
    return timings


def _run_inputs(engine: Engine, count: int) -> _Timing:
    """Times one step of an embedding request with this many inputs."""
    length = min(_PROMPT_TOKENS, engine.info.context_tokens)
    tokens = count * length
    engine.add_request(-1, Task(tokens=[0] * tokens, input_ends=range(length, tokens + 1, length)))
    return _run(engine, StepPlan([], [BatchItem(-1, 0, tokens, True)], StepWork(prefill=tokens)))


def _run(engine: Engine, plan: StepPlan) -> _Timing:
    return plan.work, engine.execute(plan).engine_s


def _capture_steps(prior: CostModel) -> int:
    """Returns how many steps at a new batch size are slow because the GPU captures its graph."""
    return _GRAPH_CAPTURE_STEPS if prior.reshape_s else 0


def _mark_capture(work: StepWork, step: int, prior: CostModel) -> StepWork:
    """Returns a step's `work`, flagged if the GPU captures its compute graph during that step.

    That happens in the first steps at a new batch size, which `step` counts from 0. The flag lets
    the cost model keep the capture's time apart from the normal step time.
    """
    return replace(work, reshapes=1 if step < _capture_steps(prior) else 0)
