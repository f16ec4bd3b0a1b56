"""Derives from a task what the dispatcher needs in order to admit it.

The dispatcher never sees a task's tokens. It gets an arrival event, a first prediction of the
answer's length, and hashes of the prompt for routing by prefix cache.
"""

from __future__ import annotations

from scheduler.core import events as ev
from scheduler.core.length_distribution import PRIOR_LENGTHS, LengthDistribution
from scheduler.core.routing.prefix_affinity import PromptFingerprint, block_hashes
from scheduler.serving.registry.catalog import ServedModel
from scheduler.task import Task


def arrival_event(
    task: Task,
    id: int,
    now: float,
    model: str,
    max_tokens: int,
    elapsed_s: float,
    prepared_s: float,
) -> ev.Arrived:
    """Returns a request's `Arrived` event: its size, tenant and model, for the dispatcher.

    `elapsed_s` is the time since the server began to receive the request. `prepared_s` is the part
    of that time spent preparing it, such as by tokenizing, rather than waiting.
    """
    caller = task.caller
    return ev.Arrived(
        t=now,
        id=id,
        model=model,
        prompt_tokens=len(task.tokens),
        max_tokens=max_tokens,
        tenant=caller.tenant,
        service_class=caller.service_class,
        key_class=caller.key_class,
        weight=caller.weight,
        crowd=caller.max_people,
        origin=caller.origin,
        forced=not task.has_natural_length,
        streams=task.streams,
        forwarded=task.forwarded is not None,
        answers=task.answers,
        text=task.prompt_summary.text,
        private=caller.origin == "api",
        request_id=task.request_id,
        image_tokens=task.image_tokens,
        inputs=len(task.input_ends),
        has_prediction=bool(task.predicted_output),
        before_s=round(elapsed_s, 6),
        prepared_s=round(prepared_s, 6),
    )


def initial_length(task: Task, max_tokens: int) -> tuple[LengthDistribution, str]:
    """Returns the answer length to queue a new request by, and the name of its source.

    The source is "declared" if nothing can end the answer before `max_tokens`. Otherwise it is
    "prior": a default distribution, which stands in until the length predictor replies.
    """
    sampling = task.sampling
    may_stop_early = sampling.grammar or sampling.stop or sampling.stop_tokens
    if task.is_embedding_or_rerank or (sampling.ignore_eos and not may_stop_early):
        return LengthDistribution.exactly(max_tokens), "declared"
    return PRIOR_LENGTHS, "prior"


def cache_hint(task: Task, model: ServedModel) -> PromptFingerprint | int:
    """Returns what the router needs to find the replica that has a prompt's prefix cached.

    That is the prompt's block hashes, and the keys that identify its conversation. If the request
    cannot use the prefix cache, the result is the integer 0, meaning no cached tokens.
    """
    scope = task.caller.cache_scope
    if scope is None or not model.options.reuse_prefixes or task.is_embedding_or_rerank:
        return 0
    hints = task.conversation
    return PromptFingerprint(
        f"{model.version} {scope}",
        block_hashes(task.tokens),
        hints.key,
        hints.opening,
        hints.continues,
    )
