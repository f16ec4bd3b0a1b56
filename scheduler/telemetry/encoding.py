"""Events as lines of JSON, with private text left out on request."""

from __future__ import annotations

import msgspec
from msgspec.structs import replace

from scheduler.core import events as ev

encode = msgspec.json.Encoder().encode
decode = msgspec.json.Decoder(ev.AnyEvent).decode
DECODE_ERRORS = (msgspec.MsgspecError, UnicodeDecodeError, RecursionError)


def without_private_text(event: ev.AnyEvent) -> ev.AnyEvent:
    match event:
        case ev.Arrived(private=True):
            return replace(event, text="")
        case ev.Progress():
            rows = tuple(replace(row, text="") if row.private else row for row in event.rows)
            return replace(event, rows=rows)
        case ev.Snapshot():
            live = tuple(
                replace(r, arrival=replace(r.arrival, text=""), answer="")
                if r.arrival.private
                else r
                for r in event.live
            )
            return replace(event, live=live)
    return event
