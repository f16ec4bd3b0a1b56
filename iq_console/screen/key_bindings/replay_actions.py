"""Handles the keys that open a recording and control its playback."""

from __future__ import annotations

from functools import partial
from pathlib import Path

import recordings
from iq_console.screen.dialogs import Choice, Form, Menu
from iq_console.screen.key_bindings.action_types import ActionContext
from iq_console.screen.state.event_sources import ReplaySource
from iq_console.screen.state.ui_state import UiState
from scheduler.errors import InferQueueError

_MAX_LISTED_RECORDINGS = 12
# An arrow key seeks by a fiftieth of the recording, or by two seconds in a short one.
_SEEKS_PER_RECORDING = 50
_MIN_SEEK_S = 2.0


def open_recordings_menu(app: ActionContext) -> None:
    """Offers the bundled recordings, the server's newest ones, and a form for any other file."""
    ui = app.ui
    labels = recordings.bundled()
    if ui.recordings_dir:
        newest_first = sorted(ui.recordings_dir.glob("*.jsonl"), reverse=True)
        labels |= {path: path.name for path in newest_first[:_MAX_LISTED_RECORDINGS]}

    def ask_for_path() -> None:
        app.dialog = Form("Replay", {"The recording's path": ""}, partial(_start_replay, ui))

    choices = [
        Choice("", label, partial(_start_replay, ui, path)) for path, label in labels.items()
    ]
    choices.append(Choice("", "Another file...", ask_for_path))
    for index, choice in enumerate(choices[:9]):
        choices[index] = choice._replace(key=str(index + 1))
    question = "Pick a recording. Serving goes on meanwhile." if ui.live else "Pick a recording."
    app.dialog = Menu("Replay", choices, question)


def _start_replay(ui: UiState, path: str | Path) -> None:
    try:
        ui.replay = ReplaySource(Path(path).expanduser())
    except (OSError, RuntimeError):
        raise InferQueueError(f"There is no file at {str(path)[:200]}.") from None
    ui.selected_request = ui.timeline_end_s = None


def _replay(app: ActionContext) -> ReplaySource:
    assert app.ui.replay is not None, "the playback keys are available only in a replay"
    return app.ui.replay


def toggle_pause(app: ActionContext) -> None:
    _replay(app).toggle_pause()


def step(app: ActionContext) -> None:
    _replay(app).step()


def change_speed(app: ActionContext, steps: int) -> None:
    _replay(app).change_speed(steps)


def seek_previous_mark(app: ActionContext) -> None:
    _replay(app).seek_previous_mark()


def seek_next_mark(app: ActionContext) -> None:
    _replay(app).seek_next_mark()


def seek(app: ActionContext, direction: int) -> None:
    """Seeks a short way through the replay: forward if `direction` is 1, and back if it is -1."""
    replay = _replay(app)
    length_s = replay.recording.end_s - replay.recording.start_s
    stride_s = max(_MIN_SEEK_S, length_s / _SEEKS_PER_RECORDING)
    replay.seek(replay.dashboard.now + direction * stride_s)
