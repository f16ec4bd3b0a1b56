"""Writes the paragraphs that `iq-console explain` prints about one request."""

from __future__ import annotations

import time
from collections.abc import Iterator
from datetime import datetime

from iq_console.reports import reason_code_text
from iq_console.reports.formatting import seconds
from workloads.analysis.explain_request import Blocker, PredictedLength, RequestExplanation

# A paragraph names at most this many tenants, preemptions or answers.
_MAX_LISTED = 5
# A wait shorter than this is not worth a sentence.
_MIN_NOTABLE_S = 0.05
# In what a client is told, these two stand in for all tenants' names.
YOU = "you"
OTHERS = "others"
# This is the `reason` of an unfinished request that the server is known to be working on.
IN_FLIGHT = "in_flight"


def explanation_paragraphs(request: RequestExplanation) -> Iterator[str]:
    """Yields a paragraph for each stage that the request went through, from arrival to outcome."""
    when = _date_and_time(request.arrived_at)
    if request.number is None:
        who = request.tenant or "someone without a valid key"
        yield f"The request came from {who} on {when}, and was declined with {request.reason}."
        why = " ".join(_limit_sentences(request)) or "The error in its response said why."
        yield f"It never reached the queue. {why}"
        return
    yield _arrival(request, when)
    if request.predicted is not None:
        yield _prediction(request.predicted)
    if request.outcome != "rejected" or request.wait_reasons:
        yield " ".join(_wait_sentences(request))
    if request.replicas:
        yield reason_code_text.replicas_sentence(request.replicas)
    if request.pauses:
        yield " ".join(_preemption_sentences(request))
    if request.restarts:
        yield " ".join(_restart_sentences(request))
    if request.started_after_s is not None:
        yield _prefix_cache(request)
    yield " ".join(_outcome_sentences(request))
    if request.other_answers:
        others = ", ".join(f"#{number}" for number in request.other_answers[:_MAX_LISTED])
        if len(request.other_answers) > _MAX_LISTED:
            others += f" and {len(request.other_answers) - _MAX_LISTED:,} more"
        yield f"The same HTTP request had other answers, each with a wait of its own: {others}."


def _date_and_time(moment: datetime) -> str:
    return f"{moment:%A %Y-%m-%d at %H:%M:%S %Z}"


def _count(request: RequestExplanation, kind: str, tokens: int) -> str:
    return f"an estimated {tokens:,}" if kind in request.estimated else f"{tokens:,}"


def _arrival(request: RequestExplanation, when: str) -> str:
    prompt = ""
    if request.prompt_tokens:
        prompt = f", with {_count(request, 'prompt', request.prompt_tokens)} prompt tokens"
        prompt += f" for {request.model}" if request.model else ""
    return (
        f"The request came from {request.tenant} on {when}{prompt}, in class "
        f"{request.service_class}. It found {request.found_running} running and "
        f"{request.found_waiting} waiting, under the {request.policy} policy."
    )


def _prediction(length: PredictedLength) -> str:
    interval = ""
    if length.low < length.high:
        interval = f", with an 80% interval of {length.low:,} to {length.high:,}"
    return f"Its answer was predicted at {length.median:,} tokens{interval} ({length.by})."


def _wait_sentences(request: RequestExplanation) -> Iterator[str]:
    if request.reason == IN_FLIGHT and request.started_after_s is None:
        yield f"It has waited {seconds(request.wait_s)} so far."
    elif request.wait_s < _MIN_NOTABLE_S:
        yield "It did not have to wait."
        return
    else:
        yield f"It waited {seconds(request.wait_s)} in all."
    if request.before_s >= _MIN_NOTABLE_S:
        yield (
            "Reading and tokenizing its body, and passing its key's limits, took "
            f"{seconds(request.before_s)} of that."
        )
    for reason, waited_s in request.wait_reasons.items():
        if waited_s >= _MIN_NOTABLE_S:
            label = reason_code_text.wait_label(reason)
            yield f"For {seconds(waited_s)}: {label} ({reason_code_text.wait_explanation(reason)})."
    total_s = sum(request.waited_for.values())
    if total_s:
        shares = [f"{name} {ran_s / total_s:.0%}" for name, ran_s in request.waited_for.items()]
        yield f"Meanwhile the slots went to {', '.join(shares[:_MAX_LISTED])}."
        blockers = (_blocker(blocker, request.run) for blocker in request.blockers)
        yield f"It waited longest for {', '.join(blockers)}."


def _blocker(blocker: Blocker, last_run: str) -> str:
    if blocker.number is None:
        return f"{_unnamed_request(blocker.tenant)} ({seconds(blocker.ran_s)})"
    of_run = "" if blocker.run == last_run else f" of run {blocker.run}"
    return f"#{blocker.number}{of_run} ({blocker.tenant}, {seconds(blocker.ran_s)})"


def _unnamed_request(tenant: str) -> str:
    return "a request of yours" if tenant == YOU else "someone else's request"


def _restart_sentences(request: RequestExplanation) -> Iterator[str]:
    for restart in request.restarts[:_MAX_LISTED]:
        yield (
            f"After {seconds(restart.after_s)}, at token {restart.tokens:,}, it crossed a restart "
            f"from run {restart.run}, where it was #{restart.number}."
        )
    if len(request.restarts) > _MAX_LISTED:
        yield f"It crossed {len(request.restarts) - _MAX_LISTED} more restarts."


def _preemption_sentences(request: RequestExplanation) -> Iterator[str]:
    for pause in request.pauses[:_MAX_LISTED]:
        if request.forwarded and pause.reason == "replica":
            yield f"An upstream did not start it, so it waited {seconds(pause.lasted_s)} more."
            continue
        if pause.for_tenant:
            other = f"{pause.for_tenant}'s #{pause.for_request}"
            if pause.for_request is None:
                other = _unnamed_request(pause.for_tenant)
            why = reason_code_text.preemption_label(other, True)
        else:
            why = reason_code_text.preemption_label(pause.reason, False)
        if pause.kept == "host":
            cache = ""
        elif pause.kept_tokens:
            cache = f", and {pause.kept_tokens:,} of its tokens were still cached"
        else:
            cache = ", and its KV cache was recomputed"
        yield (
            f"At token {pause.tokens:,} it was preempted ({why}) for "
            f"{seconds(pause.lasted_s)}{cache}."
        )
    if len(request.pauses) > _MAX_LISTED:
        yield f"It was preempted {len(request.pauses) - _MAX_LISTED} more times."


def _prefix_cache(request: RequestExplanation) -> str:
    hit = f"{request.cached_tokens:,} of its {request.prompt_tokens:,} prompt tokens were cached"
    if "cached" in request.estimated:
        hit = f"Its upstream reported no count of cached tokens. By estimate, {hit}"
    if request.restored_tokens:
        hit += f", {request.restored_tokens:,} of them in host memory"
    if request.disk_tokens:
        hit += f", {request.disk_tokens:,} of them on disk"
    match request.miss:
        case "new":
            return f"{hit}. It was its conversation's first turn."
        case "changed":
            change = reason_code_text.cache_miss_label(request.miss, request.changed_at)
            return f"{hit}. Its prompt had {change}."
        case "evicted" if request.replicas:
            return f"{hit}. More had been cached, and was evicted or is on another replica."
        case "evicted":
            return f"{hit}. More had been cached, and was evicted before the request came."
    return f"{hit}."


def _outcome_sentences(request: RequestExplanation) -> Iterator[str]:
    if request.ttft_s is not None:
        yield f"Its time to first token was {seconds(request.ttft_s)}."
    if request.service_s:
        tokens = _count(request, "output", request.output_tokens)
        yield f"It ran for {seconds(request.service_s)}, and got {tokens} tokens."
    if request.reason == IN_FLIGHT:
        yield "It is still in flight."
    elif request.outcome == "unfinished":
        yield "It has no end on record: it is still in flight, or the server was killed."
    elif request.outcome == "handed_over":
        yield "A restart handed it to the next run, in which it is not on record."
    else:
        why = reason_code_text.END_REASONS.get(request.reason, request.reason)
        yield f"Outcome: {request.outcome.replace('_', ' ')}, since {why}."
        yield from _limit_sentences(request)


def _limit_sentences(request: RequestExplanation) -> Iterator[str]:
    limit = request.limit
    if limit is None:
        return
    yield f"The limit was {limit.text}."
    if limit.lifts_at is not None:
        verb = "lifts" if limit.lifts_at.timestamp() > time.time() else "lifted"
        yield f"It {verb} on {_date_and_time(limit.lifts_at)}."
    elif request.reason == "rate_limit":
        yield "It lifts as the earlier requests end."
    else:
        yield "Only the operator can lift it."
