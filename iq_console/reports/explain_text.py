"""A request's story, as paragraphs."""

from __future__ import annotations

from collections.abc import Iterator

from iq_console.reports import reason_text
from iq_console.reports.formatting import seconds
from workloads.analysis.explain_request import RequestExplanation

_LISTED = 5
_NOTABLE_S = 0.05
_MISSES = {
    "new": "It was its conversation's first turn.",
    "evicted": "More had been cached, and was evicted before it came.",
}


def explanation_paragraphs(story: RequestExplanation) -> Iterator[str]:
    when = f"{story.arrived_at:%A %Y-%m-%d at %H:%M:%S %Z}"
    if story.number is None:
        who = story.tenant or "someone without a valid key"
        yield f"It came from {who} on {when}, and was declined with {story.reason}."
        yield "It never reached the queue. The response's own message said why."
        return
    size = f", with {story.prompt_tokens:,} prompt tokens" * bool(story.prompt_tokens)
    yield (
        f"It came from {story.tenant} on {when}{size}{f' for {story.model}' * bool(size)}, "
        f"in class {story.service_class}. It found {story.found_running} running "
        f"and {story.found_waiting} waiting, under {story.policy}."
    )
    if (guess := story.predicted) is not None:
        spread = f", and 80% sure to be {guess.low:,} to {guess.high:,}" * (guess.low < guess.high)
        yield f"Its answer was predicted at {guess.median:,} tokens{spread} ({guess.by})."
    if story.outcome != "rejected" or story.wait_reasons:
        yield " ".join(_waiting(story))
    if story.replicas:
        yield reason_text.replicas_sentence(story.replicas)
    if story.pauses:
        yield " ".join(_pausing(story))
    if story.started_after_s is not None:
        yield _caching(story)
    yield _ending(story)
    if story.other_answers:
        others = ", ".join(f"#{number}" for number in story.other_answers)
        yield f"The same request had other answers, each with a story of its own: {others}."


def _waiting(story: RequestExplanation) -> Iterator[str]:
    if story.wait_s < _NOTABLE_S:
        yield "It did not have to wait."
        return
    yield f"It waited {seconds(story.wait_s)} in all."
    if story.before_s >= _NOTABLE_S:
        yield f"Reading and preparing its body took {seconds(story.before_s)} of that."
    for reason, spent_s in story.wait_reasons.items():
        if spent_s >= _NOTABLE_S:
            yield f"For {seconds(spent_s)}: {reason_text.wait_label(reason)} ({reason_text.wait_explanation(reason)})."
    if whole_s := sum(story.waited_for.values()):
        shares = [f"{name} {s / whole_s:.0%}" for name, s in story.waited_for.items()]
        yield f"Meanwhile the slots went to {', '.join(shares[:_LISTED])}."
        longest = (f"#{b.number} ({b.tenant}, {seconds(b.ran_s)})" for b in story.blockers)
        yield f"It waited longest for {', '.join(longest)}."


def _pausing(story: RequestExplanation) -> Iterator[str]:
    for pause in story.pauses[:_LISTED]:
        tenant = pause.for_tenant and f"{pause.for_tenant}'s #{pause.for_request}"
        why = reason_text.pause_label(tenant or pause.reason, bool(tenant))
        again = ", and computed again" * (pause.kept != "host")
        yield f"At token {pause.tokens:,} it was {why}, for {seconds(pause.lasted_s)}{again}."
    if (more := len(story.pauses) - _LISTED) > 0:
        yield f"It was paused {more} more times."


def _caching(story: RequestExplanation) -> str:
    text = f"{story.cached_tokens:,} of its {story.prompt_tokens:,} prompt tokens were cached"
    text += f", {story.restored_tokens:,} of them in host memory" * bool(story.restored_tokens)
    if story.miss == "changed":
        return (
            f"{text}. Its prompt had {reason_text.cache_miss_label(story.miss, story.changed_at)}."
        )
    if story.miss == "evicted" and story.replicas:
        return f"{text}. More had been cached, and was evicted or is on another replica."
    return f"{text}. {_MISSES.get(story.miss or '', '')}".strip()


def _ending(story: RequestExplanation) -> str:
    first = "" if story.ttft_s is None else f"Its first token came after {seconds(story.ttft_s)}. "
    if story.service_s:
        first += f"It was served for {seconds(story.service_s)}, and "
        first += f"got {story.output_tokens:,} tokens. "
    if story.outcome == "unfinished":
        return f"{first}It has no end on record: it is still in flight, or the server was killed."
    why = reason_text.END_REASONS.get(story.reason, story.reason)
    return f"{first}Outcome: {story.outcome.replace('_', ' ')}, since {why}."
