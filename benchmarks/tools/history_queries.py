"""Measures the time and memory of `explain`, `usage` and `report` on a week of recordings."""

from __future__ import annotations

import math
import os
import subprocess
import tempfile
import time
from pathlib import Path

from msgspec.structs import replace

import recordings
from benchmarks.harness.servers import IQ_CONSOLE
from scheduler.core import events as ev
from scheduler.telemetry.event_bus import EventBus
from scheduler.telemetry.recordings.recorder import Recorder, Retention
from scheduler.telemetry.recordings.sequential_reader import read_recording

_DAY_S = 86400
_DAYS = 7


def _request_id(day: int, id: int) -> str:
    return f"chatcmpl-{day:012x}{id:012x}"


def _shifted(event: ev.AnyEvent, by_s: float, by_ids: int, day: int) -> ev.AnyEvent:
    """Return a copy of an event with a later time and a higher request id."""
    changes: dict[str, object] = {"t": event.t + by_s}
    id = getattr(event, "id", None)
    if isinstance(id, int):
        changes["id"] = id + by_ids
    if isinstance(event, ev.Arrived):
        changes["request_id"] = _request_id(day, event.id + by_ids)
    return replace(event, **changes)


def write_week(state_dir: Path, requests: int) -> None:
    """Write a recording for each of seven days, by repeating a bundled run."""
    header, *events, _ = read_recording(recordings.find(Path("full-pool")), print)
    assert isinstance(header, ev.RunStarted)
    per_round = sum(1 for event in events if isinstance(event, ev.Arrived))
    rounds = math.ceil(requests / (per_round * _DAYS))
    for day in range(_DAYS):
        started = time.time() - (_DAYS - day) * _DAY_S
        run = time.strftime("%Y%m%dT%H%M%S-000000", time.gmtime(started))
        bus = EventBus(replace(header, run=run, started_at=started))
        recorder = Recorder(bus, None, state_dir / "recordings", False, Retention())
        for round in range(rounds):
            by_s = round * _DAY_S / rounds
            bus.publish(_shifted(event, by_s, round * per_round, day) for event in events)
            recorder.flush()
        recorder.close()


def measure_command(*words: object) -> str:
    """Run an `iq-console` command, and describe its time and peak memory."""
    started = time.perf_counter()
    process = subprocess.Popen([*IQ_CONSOLE, *map(str, words)], stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit(f"{words[0]} failed")
    return f"{words[0]} {time.perf_counter() - started:.1f} s, {usage.ru_maxrss / 1024:.0f} MiB"


def main() -> None:
    for requests in (10_000, 100_000):
        with tempfile.TemporaryDirectory() as state_dir:
            # A child writes the week, or the commands would inherit its memory as their peak.
            writer = os.fork()
            if writer == 0:
                write_week(Path(state_dir), requests)
                os._exit(0)
            os.waitpid(writer, 0)
            size = sum(path.stat().st_size for path in Path(state_dir).rglob("*.jsonl"))
            commands = (
                ("explain", _request_id(day=0, id=requests // 8)),
                ("usage", "--since", "8d"),
                ("report", "--since", "8d"),
            )
            results = [measure_command(*words, "--state-dir", state_dir) for words in commands]
            print(f"{requests:,} requests in {size / 1e6:.0f} MB: {'; '.join(results)}", flush=True)


if __name__ == "__main__":
    main()
