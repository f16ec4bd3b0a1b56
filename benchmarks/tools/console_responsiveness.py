"""The console's speed, on a real terminal: keys, processor, bytes, first frame and seeking."""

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
from benchmarks.harness.servers import IQ_CONSOLE, process_status
from iq_console.screen.state.event_sources import ReplaySource
from iq_console.server import commands
from iq_console.server.control_socket import SocketLink
from iq_console.server.state_lock import lock_holder
from scheduler.core import events as ev
from scheduler.telemetry.event_bus import EventBus
from scheduler.telemetry.event_json import encode
from scheduler.telemetry.recordings.sequential_reader import read_recording

_DAY_S = 86400


class Terminal:
    def __init__(self, *words: object) -> None:
        self._master, slave = pty.openpty()
        fcntl.ioctl(slave, termios.TIOCSWINSZ, struct.pack("4H", 50, 200, 0, 0))
        self.process = subprocess.Popen(
            [*IQ_CONSOLE, *map(str, words)], stdin=slave, stdout=slave, stderr=slave
        )

    def read(self, seconds: float, until: bytes | None = None) -> tuple[int, float]:
        """The bytes that came, and the time that it took."""
        data = b""
        began = time.perf_counter()
        while (left := began + seconds - time.perf_counter()) > 0 and not (until and until in data):
            if select.select([self._master], [], [], left)[0]:
                data += os.read(self._master, 1 << 16)
        return len(data), time.perf_counter() - began

    def press(self, keys: bytes) -> None:
        os.write(self._master, keys)


def _screen_cpu_s(pid: int) -> float:
    """The CPU time of the main thread, which runs the screen."""
    return int(Path(f"/proc/{pid}/task/{pid}/schedstat").read_text().split()[0]) / 1e9


def live(state_dir: Path) -> None:
    flags = ("--model", "mock", "--port", 0, "--max-queue", 6000, "--slots", 16)
    terminal = Terminal(*flags, "--state-dir", state_dir)
    try:
        terminal.read(60, b"predictor: distilbert")
        terminal.read(3)
        pid = int((lock_holder(state_dir) or "").split()[1].rstrip(","))
        before = process_status(pid)["cpu_s"]
        terminal.read(15)
        print(f"idle: {(process_status(pid)['cpu_s'] - before) / 15:.1%} of a core")
        link = SocketLink(state_dir)
        link.send(commands.Burst(5000))
        link.send(commands.Burst(200))
        link.close()
        terminal.read(25)
        print(f"MOCK, 5,000 queued: {terminal.read(8)[0] / 8000:.1f} kB/s to the terminal")
        terminal.press(b"\x1b[6~" * 60)  # deep into the queue, where rows outlast the measurement
        terminal.read(3)
        delays = []
        cpu_times = []
        for _ in range(60):
            before = _screen_cpu_s(pid)
            terminal.press(b"\x1b[B")
            delays.append(terminal.read(2, b"\x1b[1;7")[1])
            cpu_times.append(_screen_cpu_s(pid) - before)
            terminal.read(0.27)
        for name, times in (("a key", delays), ("its CPU time", cpu_times)):
            print(f"{name}: median {1000 * median(times):.0f} ms, worst {1000 * max(times):.0f} ms")
    finally:
        terminal.process.kill()


def write_day(path: Path) -> None:
    """A bundled run over and over. The figures in it mean nothing; only its size does."""
    header, *events = read_recording(recordings.find(Path("full-pool")), print)
    assert isinstance(header, ev.RunStarted)
    bus = EventBus(header)
    period_s = events[-1].t
    feed = bus.subscribe()
    with path.open("wb") as file:
        for round in range(int(_DAY_S / period_s)):
            bus.publish(replace(event, t=event.t + round * period_s) for event in events[:-1])
            file.writelines(encode(event) + b"\n" for event in feed.take())


def replay(folder: Path) -> None:
    terminal = Terminal("replay", "blocked-fifo")
    print(f"replay's first frame: {terminal.read(20, b'REPLAY')[1]:.2f} s")
    terminal.process.kill()
    write_day(path := folder / "day.jsonl")
    player = ReplaySource(path)
    worst_s = 0.0
    for share in (0.9, 0.1, 0.5, 0.99, 0.3):
        began = time.perf_counter()
        player.seek(share * _DAY_S)
        worst_s = max(worst_s, time.perf_counter() - began)
    print(f"seeking in a day of {path.stat().st_size / 1e6:.0f} MB: at worst {worst_s:.2f} s")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        live(Path(scratch))
        replay(Path(scratch))
