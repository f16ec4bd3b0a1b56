"""Events as lines of JSON, with private text left out on request."""

from __future__ import annotations

import msgspec
from msgspec.structs import replace

from scheduler.core import events as ev

encode = msgspec.json.Encoder().encode
decode = msgspec.json.Decoder(ev.AnyEvent).decode
DECODE_ERRORS = (msgspec.MsgspecError, UnicodeDecodeError, RecursionError)


def without_private_text(event: ev.AnyEvent, everyones: bool = False) -> ev.AnyEvent:
    match event:
        case ev.Arrived() if event.private or everyones:
            return replace(event, text="", private=True)
        case ev.Progress():
            rows = (
                replace(row, text="") if row.private or everyones else row for row in event.rows
            )
            public = {row.id for row in event.rows if not (row.private or everyones)}
            drafted = {id: stretches for id, stretches in event.drafted.items() if id in public}
            return replace(event, rows=tuple(rows), drafted=drafted)
        case ev.Snapshot():
            live = tuple(
                replace(r, arrival=replace(r.arrival, text="", private=True), answer="", drafted=())
                if r.arrival.private or everyones
                else r
                for r in event.live
            )
            return replace(event, live=live)
    return event


def without_any_text(event: ev.AnyEvent) -> ev.AnyEvent:
    """A failure's own words go too, since they may quote a schema."""
    if isinstance(event, ev.Ended) and event.outcome == "failed":
        return replace(event, reason="error")
    return without_private_text(event, everyones=True)
