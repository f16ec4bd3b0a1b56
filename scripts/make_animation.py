"""Films a real run of the console in tmux, and writes the README's animation, docs/console.gif.

Usage: python -m scripts.make_animation

It needs tmux and the DejaVu fonts. The film runs one burst under FIFO and again under boost, and
then tours the Timeline, Compare and Models views.
"""

from __future__ import annotations

import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

from scheduler.models.sources.pull import STARTER_MODELS
from scripts.terminal_image import capture_pane, render_image

_OUTPUT = Path(__file__).parents[1] / "docs/console.gif"
_COMMAND = (sys.executable, "-m", "iq_console")
_TMUX_SERVER = "inferqueue-film"
_TMUX_SESSION = "console"
_FRAME_S = 0.7
_BURST_SPEEDUP = 3  # A burst is filmed at this multiple of its real speed.
_MAX_BURST_FRAMES = 60
_GIF_COLOURS = 48


class Scene(NamedTuple):
    """Some keys to press, in tmux's names for them, and how long to film afterwards."""

    keys: str
    frames: int | None  # None films until the server is idle.
    is_cover: bool = False  # A viewer that does not animate shows this scene's second frame.


_SCENES = (
    Scene("", frames=1),
    Scene("b", frames=None),  # A burst runs under FIFO.
    Scene("5", frames=2),  # The policy is switched to boost.
    Scene("a", frames=None, is_cover=True),  # The same burst runs again.
    Scene("Tab Tab s", frames=8),  # The Timeline view shows the two runs side by side.
    Scene("Tab", frames=4),  # This is the Compare view.
    Scene("Tab Tab Tab Tab Down", frames=4),  # This is the Models view, with the model selected.
)


def _tmux(*words: str) -> None:
    subprocess.run(["tmux", "-L", _TMUX_SERVER, *words], check=True)


def _press(*keys: str) -> None:
    _tmux("send-keys", "-t", _TMUX_SESSION, *keys)


def _capture() -> str:
    return capture_pane(_TMUX_SESSION, _TMUX_SERVER)


def _start_console(state_dir: str) -> None:
    flags = ["--model", STARTER_MODELS[0], "--policy", "fifo", "--state-dir", state_dir]
    # The second burst must not find the first one's prompts cached, or meet an endless answer.
    flags += ["--no-prefix-reuse", "--max-tokens", "400", "--slots", "4"]
    _tmux("new-session", "-d", "-s", _TMUX_SESSION, "-x", "124", "-y", "36", *_COMMAND, *flags)


def _film(scene: Scene) -> list[str]:
    """Press a scene's keys, and return its frames as text with ANSI colours."""
    _press(*scene.keys.split())
    until_idle = scene.frames is None
    frames = []
    for _ in range(scene.frames or _MAX_BURST_FRAMES):
        time.sleep(_BURST_SPEEDUP * _FRAME_S if until_idle else _FRAME_S)
        _press("F12")  # This key does nothing, but an untouched screen would repaint less often.
        frames.append(_capture())
        if until_idle and len(frames) > 1 and "Idle" in frames[-1]:
            break
    return frames


def main(state_dir: str) -> None:
    _start_console(state_dir)
    frames: list[str] = []
    cover_index = 0
    try:
        _tmux("set", "status", "off")
        while "predictor: distilbert" not in _capture():
            time.sleep(0.5)
        for scene in _SCENES:
            if scene.is_cover:
                cover_index = len(frames) + 1
            frames += _film(scene)
    finally:
        subprocess.run([*_COMMAND, "stop", "--drain", "0", "--state-dir", state_dir], check=False)
    images = [render_image(frame).quantize(_GIF_COLOURS) for frame in frames]
    images[cover_index].save(
        _OUTPUT, save_all=True, append_images=images, duration=1000 * _FRAME_S, loop=0
    )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(scratch)
