"""Events as lines of a log. None holds a client's text."""

from __future__ import annotations

from iq_console.reports import reason_text
from iq_console.reports.formatting import seconds
from scheduler.core import events as ev
from scheduler.telemetry.stats.request_summary import ttft_s


def request_log_line(record: ev.RequestRecord) -> str:
    """Of one that has ended. A failure's own words may quote a schema, and so are left out."""
    arrival = record.arrival
    end = record.end
    assert end is not None
    reason = end.reason if end.reason in reason_text.END_REASONS else "error"
    return (
        f"#{arrival.id} {arrival.request_id or arrival.origin} {arrival.tenant} {end.outcome} "
        f"({reason}) prompt={arrival.prompt_tokens} cached={record.cached_tokens} "
        f"output={record.generated} wait={seconds(record.wait_s)} "
        f"first_token={seconds(ttft_s(record))} service={seconds(record.service_s)}"
        + f" replica={','.join(record.replicas[-8:])}"
        * bool(record.replicas)
    )


def describe_event(
    event: ev.AnyEvent, tenant: str = "", clustered: bool = False
) -> tuple[str, str]:
    """Its kind, and what happened. An event of a request's comes with its tenant."""
    where = f" on replica {name}" if clustered and (name := getattr(event, "replica", "")) else ""
    match event:
        case ev.Arrived():
            about = f"({event.service_class}, {event.origin}) with {event.prompt_tokens}"
            return "arrived", f"#{event.id} {event.tenant} {about} prompt tokens"
        case ev.Declined():
            who = event.tenant or "(no valid key)"
            return "declined", f"{event.request_id} {who} {event.status} {event.code}"
        case ev.Started():
            cached = f" with {event.cached_tokens} tokens cached" * bool(event.cached_tokens)
            if event.miss in ("evicted", "changed"):
                cached += f" ({reason_text.cache_miss_label(event.miss, event.changed_at)})"
            return (
                "resumed" if event.decoding else "started",
                f"#{event.id} {tenant}{where}{cached}",
            )
        case ev.Paused():
            kept = "to host memory" if event.kept == "host" else f"to {event.kept}"
            why = event.reason if event.gave_way_to is None else f"#{event.gave_way_to}"
            return "paused", f"#{event.id} {tenant} at token {event.generated} for {why}, {kept}"
        case ev.Ended():
            after = f"after {event.output_tokens} tokens ({event.reason})"
            return event.outcome, f"#{event.id} {tenant} {after}"
        case ev.ModelMoved(why="unlisted"):
            return "model", f"{event.model} was changed or removed{where}"
        case ev.ModelMoved():
            took = f" in {seconds(event.load_s)}" * (event.state == "loaded")
            return (
                "model",
                f"{event.model} {event.state}{where}{took}{f' ({event.why})' * bool(event.why)}",
            )
        case ev.ReplicaChanged():
            box = f" on {event.box}" * (bool(event.box) and event.state != "waiting")
            why = f" ({event.why.rstrip('.')})" * (event.state == "lost")
            return "replica", f"replica {event.replica} {event.state}{box}{why}"
        case ev.Mark():
            return "caption" if event.kind == "caption" else "action", event.text
        case ev.Status():
            return "info" if event.ok else "error", f"{event.part}: {event.text}"
        case ev.Log():
            return event.level, event.text
    return "info", f"run {event.run} {'began' if isinstance(event, ev.RunStarted) else 'ended'}"
