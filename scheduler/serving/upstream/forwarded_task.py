"""Builds the task by which a request for an upstream's model is queued and predicted."""

from __future__ import annotations

from collections.abc import Mapping

from scheduler.backends.estimating_codec import estimate_tokens
from scheduler.predictors.prompt_features import PromptSummary
from scheduler.serving.registry.catalog import ServedModel
from scheduler.task import Caller, ForwardedRequest, SamplingParams, Task
from scheduler.upstream.request_facts import RequestFacts
from scheduler.upstream.routes import Route


def forwarded_task(
    route: Route,
    fields: Mapping[str, bytes],
    facts: RequestFacts,
    model: ServedModel,
    caller: Caller,
    headers: Mapping[str, str] | None = None,
) -> Task:
    """Returns the task of a request whose body has these `fields`, which `facts` describes."""
    tokens = estimate_tokens(facts.prompt or " ")
    summary = PromptSummary.from_messages(
        facts.messages, max_tokens=facts.max_tokens, structured=facts.is_structured
    )
    input_ends = []
    if route.kind != "generates":
        input_ends = [len(tokens) * (index + 1) // facts.inputs for index in range(facts.inputs)]
    return Task(
        tokens=tokens,
        prompt_summary=summary.with_request(len(tokens), caller.tenant),
        model=model.name,
        model_version=model.version,
        input_ends=input_ends,
        caller=caller,
        sampling=SamplingParams(ignore_eos=facts.ignore_eos, min_tokens=facts.min_tokens),
        # The answers are counted together, since the upstream's `usage` does not tell them apart.
        max_tokens=facts.max_tokens and facts.max_tokens * facts.answers,
        streams=facts.streams,
        forwarded=ForwardedRequest(
            route=route.path,
            fields=dict(fields),
            headers=dict(headers or {}),
            answers=facts.answers,
        ),
    )
