"""Formats the server's events as log lines, for the output of `serve` and the console's Log view.

No line holds a client's prompt or answer.
"""

from __future__ import annotations

from collections.abc import Container

from iq_console.reports import reason_code_text
from iq_console.reports.formatting import about, seconds
from scheduler.core import events as ev
from scheduler.telemetry.request_log import estimated_counts
from scheduler.telemetry.stats.request_summary import ttft_s
from scheduler.upstream.server_info import has_cache_salt


def request_log_line(record: ev.RequestRecord) -> str:
    """Returns the log line of a finished request: its tenant, outcome, token counts and timings."""
    arrival = record.arrival
    end = record.end
    assert end is not None
    # A failure's own message may quote the client's JSON schema, so only known reasons are logged.
    reason = end.reason if end.reason in reason_code_text.END_REASONS else "error"
    line = (
        f"#{arrival.id} {arrival.request_id or arrival.origin} {arrival.tenant} {end.outcome} "
        f"({reason}) prompt={arrival.prompt_tokens} cached={record.cached_tokens} "
        f"output={record.generated} wait={seconds(record.wait_s)} "
        f"first_token={seconds(ttft_s(record))} service={seconds(record.service_s)}"
    )
    if arrival.handover:
        line += f" restarts={arrival.handover.restarts}"
    if estimated := estimated_counts(arrival, end):
        line += f" estimated={','.join(estimated)}"
    if record.replicas:
        line += f" replica={','.join(record.replicas[-reason_code_text.MAX_REPLICAS_NAMED :])}"
    return line


def describe_event(
    event: ev.AnyEvent, tenant: str = "", clustered: bool = False, upstreams: Container[str] = ()
) -> tuple[str, str]:
    """Returns a server event's log entry: a one-word category, and a line saying what happened.

    Most events of a request do not carry its tenant, so the caller gives it. On a cluster, the line
    also names the replica. The counts of tokens on a replica among `upstreams` are estimates.
    """
    replica = getattr(event, "replica", "")
    on_replica = f" on replica {replica}" if clustered and replica else ""
    is_forwarded = replica in upstreams
    match event:
        case ev.Arrived(handover=ev.Handover() as earlier):
            was = f"#{earlier.id} of run {earlier.run}"
            return "adopted", f"#{event.id} {event.tenant} at token {earlier.output_tokens} ({was})"
        case ev.HandedOver():
            return "restart", f"#{event.id} {tenant} goes on in the next run"
        case ev.Arrived():
            who = f"{event.tenant} ({event.service_class}, {event.origin})"
            tokens = about(event.prompt_tokens, event.forwarded)
            return "arrived", f"#{event.id} {who} with {tokens} prompt tokens"
        case ev.HttpRequestRefused():
            who = event.tenant or "(no valid key)"
            return "declined", f"{event.request_id} {who} {event.status} {event.code}"
        case ev.Started():
            kind = "resumed" if event.decoding else "started"
            return kind, f"#{event.id} {tenant}{on_replica}{_cache_hit(event, is_forwarded)}"
        case ev.Paused(reason="replica") if is_forwarded:
            return "retry", f"#{event.id} {tenant} was not started by {replica}, and waits again"
        case ev.Paused():
            kept = "to host memory" if event.kept == "host" else f"to {event.kept}"
            why = event.reason if event.gave_way_to is None else f"#{event.gave_way_to}"
            return "paused", f"#{event.id} {tenant} at token {event.generated} for {why}, {kept}"
        case ev.Ended():
            is_estimate = event.usage.is_output_estimated if event.usage else is_forwarded
            tokens = about(event.output_tokens, is_estimate)
            return event.outcome, f"#{event.id} {tenant} after {tokens} tokens ({event.reason})"
        case ev.ModelStateChanged(state="loaded") if is_forwarded:
            return "model", f"{event.model} is served by {replica}"
        case ev.ModelStateChanged():
            return "model", _model_change(event, on_replica)
        case ev.ReplicaChanged():
            return "replica", _replica_change(event)
        case ev.Mark():
            kind = "caption" if event.kind == "caption" else "action"
            return kind, event.text
        case ev.Status():
            kind = "info" if event.ok else "error"
            return kind, f"{event.part}: {event.text}"
        case ev.Log():
            return event.level, event.text
        case ev.RunStarted():
            return "info", f"run {event.run} began"
    return "info", f"run {event.run} ended"


def _cache_hit(event: ev.Started, is_estimate: bool) -> str:
    tokens = about(event.cached_tokens, is_estimate)
    text = f" with {tokens} tokens cached" if event.cached_tokens else ""
    if event.miss in ("evicted", "changed"):
        text += f" ({reason_code_text.cache_miss_label(event.miss, event.changed_at)})"
    return text


def _model_change(event: ev.ModelStateChanged, on_replica: str) -> str:
    if event.why == "unlisted":
        return f"{event.model} was changed or removed{on_replica}"
    text = f"{event.model} {event.state}{on_replica}"
    if event.state == "loaded":
        text += f" in {seconds(event.load_s)}"
    if event.why:
        text += f" ({event.why})"
    return text


def _replica_change(event: ev.ReplicaChanged) -> str:
    if event.upstream:
        server = reason_code_text.server_name(event, with_version=True)
        text = f"{server} at {event.replica} {reason_code_text.replica_state(event)}"
        if event.state == "serving" and not has_cache_salt(event.upstream.kind):
            text += ", with one cache for all tenants"
        return f"{text}: it {event.why}" if event.why else text
    text = f"replica {event.replica} {event.state}"
    if event.box and event.state != "waiting":
        text += f" on {event.box}"
    if event.state == "lost":
        text += f" ({event.why.rstrip('.')})"
    return text
