"""Fills one step: a token for each decoding request, then prompt chunks (after Sarathi-Serve)."""

from __future__ import annotations

from scheduler.core.cost_model import CostModel, StepWork
from scheduler.core.queueing.policy import FOREVER, ReplicaView
from scheduler.core.request import ReplicaRequest, is_mid_image
from scheduler.core.schedule.forward_passes import split_into_passes
from scheduler.core.step_plan import BatchItem, DraftBudget, StepPlan

# On a CPU, attention over fewer than 64 new tokens takes a path half as fast.
_MIN_CHUNK = 8
_MIN_LONE_CHUNK = 64
# With no stream to stall, a step only has to end soon enough to notice an arrival or a cancel.
_LONE_GAPS = 5
# A step that uploads weights reads for this many times as long, or it would do little else.
_READING_AN_UPLOAD = 4


def _had_better_wait(
    prompt: ReplicaRequest, floor: ReplicaView, cost: CostModel, budget_s: float, work: StepWork
) -> bool:
    """Whether it is read sooner by letting the streams end, and then in large chunks."""
    if not floor.settings.small_chunks_dear or prompt.generated:
        return False
    tokens = prompt.tokens - prompt.computed
    reading_s = cost.prompt_s(tokens, prompt.computed)
    chunk = max(_MIN_CHUNK, tokens * budget_s / max(reading_s, 1e-9))
    if chunk >= min(tokens, _MIN_LONE_CHUNK):
        return False
    streams = (r for r in floor.running.values() if not r.prefilling)
    steps = max(r.predicted_length.expected_remaining(r.generated) for r in streams)
    return (steps - tokens / chunk) * cost.step_s(work) < reading_s


def image_cells(request: ReplicaRequest, tokens: int) -> int:
    """Of its next `tokens`."""
    ids = request.token_ids
    return tokens if request.spec.image_tokens and ids and ids[request.computed] < 0 else 0


def _around_images(request: ReplicaRequest, tokens: int) -> int:
    """A chunk is text up to the next image, or one whole image."""
    ids = request.token_ids
    start = request.computed
    if ids is None:
        return tokens
    if ids[start] >= 0:
        return next((n for n in range(tokens) if ids[start + n] < 0), tokens)
    return next(n for n in range(1, len(ids) - start) if not is_mid_image(ids[start + n]))


def leeway_for(feeds: list[BatchItem], floor: ReplicaView, step_s: float) -> DraftBudget:
    """Drafts hold up the other streams no longer than a prompt may."""
    settings = floor.settings
    running = floor.running
    alone = len(running) == 1 and not floor.shares_device
    return DraftBudget(
        min(settings.draft_rows, (settings.step_tokens or FOREVER) - len(feeds)),
        max(step_s, settings.token_gap_s * (_LONE_GAPS if alone else 1)),
        floor.kv_cache.free + sum(feed.start + 1 for feed in feeds),
        {id: running[id].prompt_tokens + running[id].max_tokens - 1 for id, *_ in feeds},
        settings.small_chunks_dear,
    )


def decodes_only(floor: ReplicaView, cost: CostModel, without: int | None = None) -> StepPlan:
    feeds = [
        BatchItem(request.id, request.computed, 1, True)
        for request in floor.running.values()
        if not request.prefilling and request.id != without
    ]
    return StepPlan([], feeds, split_into_passes(feeds, (), cost, floor.kv_cache.used)[0])


def fill_step(floor: ReplicaView, cost: CostModel) -> StepPlan:
    plain = decodes_only(floor, cost)
    prompts = [request for request in floor.running.values() if request.prefilling]
    if not prompts:
        return plain

    decodes = plain.work.decodes
    context = plain.work.context
    gap_s = floor.settings.token_gap_s
    lone_s = _LONE_GAPS * gap_s
    # Short prompts that came together are best read together: one token is not yet a stream.
    streaming = floor.shares_device or (
        decodes
        and any(
            cost.prompt_s(r.tokens - r.computed, r.computed) > lone_s
            if r.prefilling
            else r.generated > 1
            for r in floor.running.values()
        )
    )
    budget_s = max(gap_s, cost.decode_step_s(decodes, context)) if streaming else lone_s
    # In a wide batch, prompts queue for the steps' budget, so the shares must hold here too.
    yielding = floor.queue.shares.over_share({request.account for request in prompts})
    prompts.sort(
        key=lambda r: (not r.at_front, r.account in yielding, floor.kv_cache.prefill_rank(r))
    )
    if (
        streaming
        and not floor.shares_device
        and _had_better_wait(prompts[0], floor, cost, budget_s, plain.work)
    ):
        return plain
    budget_s = max(budget_s, _READING_AN_UPLOAD * cost.upload_s)
    limits = (
        (floor.settings.step_tokens or FOREVER) - decodes,
        _MIN_CHUNK if streaming else _MIN_LONE_CHUNK,
    )
    chunks = _chunks(prompts, floor, cost, budget_s, *limits)
    work, splits = split_into_passes(plain.batch, chunks, cost, floor.kv_cache.used)
    # Further passes and masked attention come out of the same budget, up to half of it.
    added_s = cost.prefill_base_s * work.passes + cost.masked_s * (work.masked - plain.work.masked)
    if streaming and added_s > 0:
        chunks = _chunks(prompts, floor, cost, max(budget_s / 2, budget_s - added_s), *limits)
        work, splits = split_into_passes(plain.batch, chunks, cost, floor.kv_cache.used)
    return StepPlan([], plain.batch + chunks, work, pass_starts=splits)


def _chunks(
    prompts: list[ReplicaRequest],
    floor: ReplicaView,
    cost: CostModel,
    budget_s: float,
    room: int,
    least: int,
) -> list[BatchItem]:
    chunks: list[BatchItem] = []
    for request in prompts:
        start = request.computed
        tokens = min(min(request.tokens, floor.kv_cache.next_checkpoint(request)) - start, room)
        if (token_s := cost.prompt_s(1, start)) > 0:
            tokens = min(tokens, max(int(budget_s / token_s), 0 if chunks else least))
        if tokens <= 0:
            break
        if request.spec.image_tokens:
            tokens = _around_images(request, tokens)
        chunks.append(BatchItem(request.id, start, tokens, start + tokens == request.tokens))
        # The engine spreads an image's tile over many steps, and other prompts need not wait.
        if not image_cells(request, tokens):
            budget_s -= cost.prompt_s(tokens, start)
            room -= tokens
    return chunks
