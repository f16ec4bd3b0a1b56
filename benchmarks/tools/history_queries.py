"""Time and memory to ask about a week of requests. The week is a bundled run, over and over."""

from __future__ import annotations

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


def _moved(event: ev.AnyEvent, by_s: float, by_ids: int, day: int) -> ev.AnyEvent:
    changes: dict[str, object] = {"t": event.t + by_s}
    if isinstance(id := getattr(event, "id", None), int):
        changes["id"] = id + by_ids
    if isinstance(event, ev.Arrived):
        changes["request_id"] = f"chatcmpl-{day:012x}{event.id + by_ids:012x}"
    return replace(event, **changes)


def write_week(state_dir: Path, requests: int) -> None:
    """A run for each day."""
    header, *events, _ = read_recording(recordings.find(Path("full-pool")), print)
    assert isinstance(header, ev.RunStarted)
    each = sum(isinstance(event, ev.Arrived) for event in events)
    rounds = -(-requests // (each * _DAYS))
    for day in range(_DAYS):
        began = time.time() - (_DAYS - day) * _DAY_S
        run = time.strftime("%Y%m%dT%H%M%S-000000", time.gmtime(began))
        bus = EventBus(replace(header, run=run, started_at=began))
        recorder = Recorder(bus, None, state_dir / "recordings", False, Retention())
        for round in range(rounds):
            bus.publish(_moved(e, round * _DAY_S / rounds, round * each, day) for e in events)
            recorder.flush()
        recorder.close()


def timed(*words: object) -> str:
    began = time.perf_counter()
    process = subprocess.Popen([*IQ_CONSOLE, *map(str, words)], stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit(f"{words[0]} failed")
    return f"{words[0]} {time.perf_counter() - began:.1f} s, {usage.ru_maxrss / 1024:.0f} MiB"


if __name__ == "__main__":
    for count in (10_000, 100_000):
        with tempfile.TemporaryDirectory() as scratch:
            # In a process of its own, or its memory would count as the commands'.
            if not (writer := os.fork()):
                write_week(Path(scratch), count)
                os._exit(0)
            os.waitpid(writer, 0)
            size = sum(path.stat().st_size for path in Path(scratch).rglob("*.jsonl"))
            oldest = f"chatcmpl-{0:012x}{count // 8:012x}"
            asked = (("explain", oldest), ("usage", "--since", "8d"), ("report", "--since", "8d"))
            found = "; ".join(timed(*words, "--state-dir", scratch) for words in asked)
            print(f"{count:,} requests in {size / 1e6:.0f} MB: {found}", flush=True)
