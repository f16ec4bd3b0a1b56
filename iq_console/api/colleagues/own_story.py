"""Picks what a caller may be told of their own requests.

Each function copies the fields that may be shown into a new object. So a field that `explain` gains
stays hidden from clients until it is listed here.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection

from iq_console.api.http.json_encoding import Json
from iq_console.reports.reason_code_text import END_REASONS
from iq_console.reports.request_explanation import IN_FLIGHT, OTHERS, YOU
from scheduler.core import events as ev
from scheduler.telemetry.recordings.request_index import RecordedRequest
from scheduler.telemetry.request_log import estimated_counts
from workloads.analysis.explain_request import Blocker, Limit, Preemption, RequestExplanation
from workloads.analysis.load_recorded_run import wall_clock_time

# These are the names of the models that a key may see. None means every model, past ones too.
VisibleModels = Collection[str] | None

# These fields hold only the request's own facts, counts, times, and codes from fixed lists.
_SHOWN_AS_THEY_ARE = (
    *("source", "run", "id", "tenant", "arrived_at", "outcome", "number", "other_answers"),
    *("policy", "service_class", "prompt_tokens", "output_tokens", "predicted"),
    *("wait_s", "service_s", "before_s", "started_after_s", "ttft_s"),
    *("found_waiting", "found_running", "wait_reasons", "replicas", "restarts"),
    *("cached_tokens", "restored_tokens", "disk_tokens", "miss", "changed_at", "estimated"),
    "forwarded",
)
_SHOWN_OF_A_PAUSE = ("after_s", "tokens", "reason", "kept", "lasted_s", "kept_tokens")


def own_explanation(
    request: RequestExplanation, models: VisibleModels, current_run: str
) -> RequestExplanation:
    """Returns an explanation for the request's own tenant, whose key may see `models`.

    All other tenants become one, and no other request has a number. Since blockers then look alike,
    only the longest is kept.
    """

    def whose(tenant: str) -> str:
        return YOU if tenant == request.tenant else OTHERS

    waited_for = Counter[str]()
    for tenant, seconds in request.waited_for.items():
        waited_for.update({whose(tenant): seconds})
    is_in_flight = request.outcome == "unfinished" and request.run == current_run
    return RequestExplanation(
        **{name: getattr(request, name) for name in _SHOWN_AS_THEY_ARE},
        reason=IN_FLIGHT if is_in_flight else _own_reason(request.outcome, request.reason),
        limit=_own_limit(request.limit),
        model=own_model(request.model, request.prompt_tokens, models),
        waited_for=dict(waited_for.most_common()),
        blockers=tuple(
            Blocker(None, whose(one.tenant), "", one.ran_s) for one in request.blockers[:1]
        ),
        pauses=tuple(
            Preemption(
                **{name: getattr(one, name) for name in _SHOWN_OF_A_PAUSE},
                for_request=None,
                for_tenant=one.for_tenant and whose(one.for_tenant),
            )
            for one in request.pauses
        ),
    )


def own_summary(request: RecordedRequest, models: VisibleModels) -> Json:
    """Returns one row of a tenant's list of recent requests."""
    header, first, end = request
    if isinstance(first, ev.HttpRequestRefused):
        return {
            "id": first.request_id,
            "arrived_at": wall_clock_time(header, first.t),
            "outcome": "declined",
            "reason": f"{first.status} {first.code}".strip(),
            "why": f"it got status {first.status} ({first.code or 'no code'})",
        }
    summary = {
        "id": first.request_id,
        "arrived_at": wall_clock_time(header, first.t - first.before_s),
        "outcome": "unfinished",
        "reason": "",
        "why": "the server was killed, or its end was not recorded",
        "model": own_model(first.model, first.prompt_tokens, models),
        "prompt_tokens": first.prompt_tokens,
    }
    if estimated := estimated_counts(first, end):
        summary["estimated"] = estimated
    if end is None:
        return summary
    reason = _own_reason(end.outcome, end.reason)
    return summary | {
        "outcome": end.outcome,
        "reason": reason,
        "why": f"the limit was {end.limit.text}" if end.limit else END_REASONS.get(reason, reason),
        "output_tokens": end.output_tokens,
        "latency_s": round(first.before_s + end.t - first.t, 3),
    }


def _own_reason(outcome: str, reason: str) -> str:
    """Returns why a request ended. A failure's own text is left out, since it may name files."""
    return "error" if outcome == "failed" and reason not in END_REASONS else reason


def _own_limit(limit: Limit | None) -> Limit | None:
    """Returns a limit without its list of models, which may be another key's or an older one."""
    if limit is not None and limit.name == "models":
        return Limit(limit.name, "the key's list of models", limit.lifts_at)
    return limit


def own_model(model: str, prompt_tokens: int, models: VisibleModels) -> str:
    """Returns the name of a request's model, or "" if its key may not see that model now.

    A request that was rejected before its body was read has no prompt tokens. It is recorded under
    the default model, which it may not have asked for.
    """
    return model if prompt_tokens and (models is None or model in models) else ""
