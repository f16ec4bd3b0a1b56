"""Films a real run in tmux, for the README. It needs tmux and the DejaVu fonts."""

from __future__ import annotations

import subprocess
import sys
import tempfile
import time
from pathlib import Path

from scheduler.models.sources.pull import STARTER_MODELS
from scripts.terminal_image import capture, draw

_SERVER = "inferqueue-film"
_SESSION = "console"
_FRAME_S = 0.7
_HASTE = 3
_MOST_FRAMES = 60
# The key to press, and how many frames to take after it.
# The same burst runs to its end under each policy, from an empty server: None waits for that.
_SCRIPT = (("", 1), ("b", None), ("5", 2), ("a", None), ("Tab Tab s", 8), ("Tab", 4))
_DOCS = Path(__file__).parents[1] / "docs"


def _tmux(*words: str) -> None:
    subprocess.run(["tmux", "-L", _SERVER, *words], check=True)


def main(state_dir: str) -> None:
    flags: tuple[str, ...] = (
        "--model",
        STARTER_MODELS[0],
        "--policy",
        "fifo",
        "--state-dir",
        state_dir,
    )
    # The second burst must not find the first one's prompts cached, or meet an endless answer.
    flags += ("--no-prefix-reuse", "--max-tokens", "400", "--slots", "4")
    _tmux(
        "new-session",
        "-d",
        "-s",
        _SESSION,
        "-x",
        "124",
        "-y",
        "36",
        sys.executable,
        "-m",
        "iq_console",
        *flags,
    )
    screens: list[str] = []
    busy = 0
    try:
        _tmux("set", "status", "off")
        while "predictor: distilbert" not in capture(_SESSION, _SERVER):
            time.sleep(0.5)
        for key, frames in _SCRIPT:
            _tmux("send-keys", "-t", _SESSION, *key.split())
            busy = len(screens) + 1 if key == "a" else busy
            for frame in range(frames or _MOST_FRAMES):
                time.sleep(_FRAME_S if frames else _HASTE * _FRAME_S)
                _tmux("send-keys", "-t", _SESSION, "F12")  # an untouched screen repaints less
                screens.append(capture(_SESSION, _SERVER))
                if not frames and frame and "Idle" in screens[-1]:
                    break
    finally:
        stop = [
            sys.executable,
            "-m",
            "iq_console",
            "stop",
            "--drain",
            "0",
            "--state-dir",
            state_dir,
        ]
        subprocess.run(stop, check=False)
    images = [draw(screen).quantize(48) for screen in screens]
    # A viewer that does not animate shows the first frame, so a busy one goes there.
    images[busy].save(
        _DOCS / "console.gif",
        save_all=True,
        append_images=images,
        duration=1000 * _FRAME_S,
        loop=0,
    )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(scratch)
