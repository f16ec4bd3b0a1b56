"""Films a real run in tmux, for the README. It needs tmux and the DejaVu fonts."""

from __future__ import annotations

import subprocess
import sys
import tempfile
import time
from pathlib import Path

from scheduler.models.pull import STARTERS
from scripts.terminal_image import capture, draw

_SERVER, _SESSION = "inferqueue-film", "console"
_FRAME_S = 0.7
# The key to press, and how many frames to take after it.
_SCRIPT = (("", 2), ("b", 11), ("5", 22), ("Tab", 4), ("s", 5), ("Tab", 5))
_DOCS = Path(__file__).parents[1] / "docs"


def _tmux(*words: str) -> None:
    subprocess.run(["tmux", "-L", _SERVER, *words], check=True)


def main(state_dir: str) -> None:
    flags = ("--model", STARTERS[0], "--policy", "fifo", "--state-dir", state_dir)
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
    screens = []
    try:
        _tmux("set", "status", "off")
        while "predictor: distilbert" not in capture(_SESSION, _SERVER):
            time.sleep(0.5)
        for key, frames in _SCRIPT:
            _tmux("send-keys", "-t", _SESSION, key)
            for _ in range(frames):
                time.sleep(_FRAME_S)
                screens.append(capture(_SESSION, _SERVER))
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
    first, *rest = (draw(screen).quantize(48) for screen in screens)
    # A viewer that does not animate shows the first frame, so a busy one goes there.
    rest[14].save(
        _DOCS / "console.gif",
        save_all=True,
        append_images=[first, *rest],
        duration=1000 * _FRAME_S,
        loop=0,
    )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(scratch)
