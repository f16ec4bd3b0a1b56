"""Where a board's events come from: a running server, or a recording."""

from __future__ import annotations

import time
from pathlib import Path

from iq_console.screen.state.dashboard import DashboardState
from iq_console.server.commands import ServerLink
from scheduler.core import events as ev
from scheduler.telemetry.event_bus import HISTORY_S
from scheduler.telemetry.event_json import without_any_text
from scheduler.telemetry.recordings.seekable_reader import SeekableRecording

SPEEDS = (0.25, 0.5, 1.0, 2.0, 4.0, 8.0, 16.0, 32.0)
_STEPS = (ev.Arrived, ev.Started, ev.Paused, ev.Ended, ev.Mark)


class LiveSource:
    def __init__(self, link: ServerLink, hides_text: bool = False) -> None:
        self.dashboard = DashboardState()
        self.link = link
        self._hides_text = hides_text
        self.server_gone = False
        self._began = float("inf")  # when the run began, on this process's clock

    def advance(self) -> None:
        events = self.link.take_events()
        self.server_gone = events is None
        for event in events or ():
            self.dashboard.apply(without_any_text(event) if self._hides_text else event)
        if events:
            self._began = min(self._began, time.monotonic() - self.dashboard.request_log.now)
        self.dashboard.now = max(self.dashboard.now, time.monotonic() - self._began)


class ReplaySource:
    def __init__(self, path: Path) -> None:
        self.recording = SeekableRecording(path)
        self.playing = True
        self.speed = 1.0
        self.seek(self.recording.first_arrival_s - 0.5)

    def seek(self, to_s: float) -> None:
        to_s = min(max(to_s, self.recording.start_s), self.recording.end_s)
        self.dashboard = DashboardState()
        self._events = self.recording.events(to_s - HISTORY_S, to_s)
        self._next = next(self._events, None)
        self._play_to(to_s)

    def advance(self) -> None:
        elapsed_s = time.monotonic() - self._at if self.playing else 0.0
        self._play_to(min(self.dashboard.now + elapsed_s * self.speed, self.recording.end_s))

    @property
    def at_end(self) -> bool:
        return self.dashboard.now >= self.recording.end_s

    def toggle(self) -> None:
        if self.at_end:
            self.seek(self.recording.start_s)
            self.playing = True
        else:
            self.playing = not self.playing

    def step(self) -> None:
        """Pause at the next thing that happens to a request."""
        self.playing = False
        while (event := self._next) is not None:
            self._play_to(max(event.t, self.dashboard.now))
            if isinstance(event, _STEPS):
                return

    def change_speed(self, notches: int) -> None:
        self.speed = SPEEDS[min(max(SPEEDS.index(self.speed) + notches, 0), len(SPEEDS) - 1)]

    def jump(self, forward: bool) -> None:
        now = self.dashboard.now
        tape = self.recording
        times = [mark.t for mark in tape.marks]
        if forward:
            self.seek(min((t for t in times if t > now), default=tape.end_s))
        else:  # with some grace, or a playing replay could never get past the last mark
            grace_s = self.speed if self.playing else 0.0
            self.seek(max((t for t in times if t < now - grace_s), default=tape.start_s))

    def _play_to(self, to_s: float) -> None:
        while self._next is not None and self._next.t <= to_s:
            self.dashboard.apply(self._next)
            self._next = next(self._events, None)
        self.dashboard.now = to_s
        self._at = time.monotonic()
