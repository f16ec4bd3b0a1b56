"""Reads a recording from its start, through every part that is still there."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterator
from pathlib import Path

from scheduler.core import events as ev
from scheduler.errors import InferQueueError
from scheduler.telemetry.encoding import DECODE_ERRORS, decode
from scheduler.telemetry.recorder import PART
from scheduler.textfile import numbered_lines, open_text

_MAX_LINE = 256 << 20  # a snapshot holds the whole queue
_MAX_WARNINGS = 5

Warn = Callable[[str], None]


def parts_of(path: Path) -> list[Path]:
    if (named := PART.fullmatch(path.name)) and path.exists():
        return sorted(p for p in path.parent.glob(f"{named[1]}.*.jsonl") if PART.fullmatch(p.name))
    return [path]


def parse_header(line: str | bytes, path: Path) -> ev.RunStarted:
    try:
        fields = json.loads(line)
        if fields["type"] == "run_started" and fields["format"] > ev.FORMAT:
            raise InferQueueError(
                f"{path} has recording format {fields['format']}, and this InferQueue reads up to "
                f"{ev.FORMAT}. Upgrade to open it."
            )
        if isinstance(header := decode(line), ev.RunStarted):
            return header
    except (ValueError, KeyError, TypeError, *DECODE_ERRORS):
        pass
    raise InferQueueError(
        f"{path} is not a recording, or is torn in its first line: that line is no run_started "
        "event. Give a file that --record wrote."
    )


def read_recording(path: Path, warn: Warn) -> Iterator[ev.AnyEvent]:
    """The header once, then each event that can be read. What cannot is told to `warn`."""
    header = None
    seq = warnings = 0

    def note(problem: str) -> None:
        nonlocal warnings
        warnings += 1
        if warnings <= _MAX_WARNINGS:
            warn(problem)

    for part in parts_of(path):
        with open_text(part) as file:
            torn = False
            for number, line in numbered_lines(file, part, _MAX_LINE):
                if not line.strip():
                    continue
                if header is None:
                    yield (header := parse_header(line, part))
                    continue
                try:
                    event = decode(line)
                except DECODE_ERRORS as error:
                    note(f"{part} is torn or damaged at line {number} ({error}); the rest is read.")
                    torn = True
                    continue
                if event.run != header.run:
                    note(f"{part}, line {number}: another run begins; only the first is read.")
                    return
                if event.seq > seq:
                    if event.seq > seq + 1 and not torn:
                        note(f"{part}, line {number}: {event.seq - seq - 1} events are missing.")
                    seq, torn = event.seq, False
                    yield event
    if header is None:
        raise InferQueueError(f"{path} is empty. Give a file that --record wrote.")
    if warnings > _MAX_WARNINGS:
        warn(f"{path}: {warnings - _MAX_WARNINGS} more such problems.")
