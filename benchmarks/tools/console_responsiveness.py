"""Measures the console on a pseudo-terminal: idle CPU, output rate, key latency and replay."""

from __future__ import annotations

import fcntl
import os
import pty
import select
import struct
import subprocess
import tempfile
import termios
import time
from pathlib import Path
from statistics import median

from msgspec.structs import replace

import recordings
from benchmarks.harness.measuring import process_status
from benchmarks.harness.servers import IQ_CONSOLE, server_pid
from iq_console.screen.state.event_sources import ReplaySource
from iq_console.server import operator_command_types
from iq_console.server.control_socket import SocketLink
from scheduler.core import events as ev
from scheduler.telemetry.event_bus import EventBus
from scheduler.telemetry.event_json import encode
from scheduler.telemetry.recordings.sequential_reader import read_recording

_DAY_S = 86400
_PAGE_DOWN = b"\x1b[6~"
_ARROW_DOWN = b"\x1b[B"
_SELECTED_ROW = b"\x1b[1;7"  # The console draws the selected row in bold reverse video.


class Terminal:
    """`iq-console` running on a pseudo-terminal of 200 by 50 characters."""

    def __init__(self, *words: object) -> None:
        self._master, slave = pty.openpty()
        fcntl.ioctl(slave, termios.TIOCSWINSZ, struct.pack("4H", 50, 200, 0, 0))
        self.process = subprocess.Popen(
            [*IQ_CONSOLE, *map(str, words)], stdin=slave, stdout=slave, stderr=slave
        )

    def read(self, seconds: float, until: bytes | None = None) -> tuple[int, float]:
        """Read output for `seconds`, or up to `until`. Return the bytes read and the time taken."""
        data = b""
        started = time.perf_counter()
        while not (until and until in data):
            left_s = started + seconds - time.perf_counter()
            if left_s <= 0:
                break
            readable, _, _ = select.select([self._master], [], [], left_s)
            if readable:
                data += os.read(self._master, 1 << 16)
        return len(data), time.perf_counter() - started

    def press(self, keys: bytes) -> None:
        os.write(self._master, keys)


def _screen_cpu_s(pid: int) -> float:
    """Return the CPU time of a console's main thread, which draws the screen."""
    return int(Path(f"/proc/{pid}/task/{pid}/schedstat").read_text().split()[0]) / 1e9


def measure_live(state_dir: Path) -> None:
    """Measure a console on the mock, first idle and then with 5,000 requests queued."""
    flags = ("--model", "mock", "--port", 0, "--max-queue", 6000, "--slots", 16)
    terminal = Terminal(*flags, "--state-dir", state_dir)
    try:
        terminal.read(60, b"predictor: distilbert")
        terminal.read(3)
        pid = server_pid(state_dir)
        before = process_status(pid)["cpu_s"]
        terminal.read(15)
        print(f"idle: {(process_status(pid)['cpu_s'] - before) / 15:.1%} of a core")
        link = SocketLink(state_dir)
        link.send(operator_command_types.Burst(5000))
        link.send(operator_command_types.Burst(200))
        link.close()
        terminal.read(25)
        output_bytes, elapsed_s = terminal.read(8)
        print(f"MOCK, 5,000 queued: {output_bytes / elapsed_s / 1000:.1f} kB/s to the terminal")
        terminal.press(_PAGE_DOWN * 60)  # So deep in the queue, rows outlast the measurement.
        terminal.read(3)
        delays = []
        cpu_times = []
        for _ in range(60):
            before = _screen_cpu_s(pid)
            terminal.press(_ARROW_DOWN)
            _, delay_s = terminal.read(2, until=_SELECTED_ROW)
            delays.append(delay_s)
            cpu_times.append(_screen_cpu_s(pid) - before)
            terminal.read(0.27)
        for name, times in (("a key", delays), ("its CPU time", cpu_times)):
            print(f"{name}: median {1000 * median(times):.0f} ms, worst {1000 * max(times):.0f} ms")
    finally:
        terminal.process.kill()


def write_day(path: Path) -> None:
    """Write a recording of a whole day, by repeating a bundled run. Only its size matters."""
    header, *events = read_recording(recordings.find(Path("full-pool")), print)
    assert isinstance(header, ev.RunStarted)
    bus = EventBus(header)
    period_s = events[-1].t
    subscription = bus.subscribe()
    with path.open("wb") as file:
        for round in range(int(_DAY_S / period_s)):
            bus.publish(replace(event, t=event.t + round * period_s) for event in events[:-1])
            file.writelines(encode(event) + b"\n" for event in subscription.take())


def measure_replay(folder: Path) -> None:
    """Measure the time to replay's first frame, and to seek in a day-long recording."""
    terminal = Terminal("replay", "blocked-fifo")
    _, first_frame_s = terminal.read(20, until=b"REPLAY")
    print(f"replay's first frame: {first_frame_s:.2f} s")
    terminal.process.kill()
    path = folder / "day.jsonl"
    write_day(path)
    source = ReplaySource(path)
    worst_s = 0.0
    for share in (0.9, 0.1, 0.5, 0.99, 0.3):
        started = time.perf_counter()
        source.seek(share * _DAY_S)
        worst_s = max(worst_s, time.perf_counter() - started)
    print(f"seeking in a day of {path.stat().st_size / 1e6:.0f} MB: at worst {worst_s:.2f} s")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        measure_live(Path(scratch))
        measure_replay(Path(scratch))
