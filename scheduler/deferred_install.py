"""Installs a large dependency at its first use, in a clone where `make run` has left it out.

For each part that it leaves out, the installer writes a script into the virtual environment's
folder `deferred`. The script installs the part and then deletes itself. After `make install` or
`pip install` there is no such script, so nothing is installed from here.
"""

from __future__ import annotations

import importlib
import subprocess
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Literal

from scheduler.errors import InferQueueError

# The predictor's part is torch, transformers and DistilBERT's weights.
Part = Literal["llama.cpp", "predictor", "ray"]

_BACKGROUND_LOG = "background-install.log"


def _script(part: Part) -> Path:
    return Path(sys.prefix, "deferred", part)


def is_deferred(part: Part) -> bool:
    """Whether the part has been left out, or is still being installed."""
    return _script(part).exists()


def install_now(part: Part, *arguments: str) -> None:
    """Installs a part if it has been left out. The progress goes to standard error."""
    if is_deferred(part):
        subprocess.run(["sh", _script(part), *arguments], stdout=sys.__stderr__, check=False)
        _check_installed(part, "The reason is above.")


def start_in_background(part: Part) -> subprocess.Popen[bytes]:
    """Starts to install a part at a low priority.

    That goes on if this process ends, since pip leaves broken packages behind when it is killed.
    """
    with Path(sys.prefix, _BACKGROUND_LOG).open("ab") as log:
        return subprocess.Popen(
            ["nice", "sh", _script(part).resolve()],
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            process_group=0,
        )


def install_quietly(part: Part) -> None:
    """Installs a part that has been left out, with no output, and returns once it is there."""
    start_in_background(part).wait()
    _check_installed(part, f"The reason is in {Path(sys.prefix, _BACKGROUND_LOG).resolve()}.")


def _check_installed(part: Part, reason: str) -> None:
    if is_deferred(part):
        raise InferQueueError(f"Could not install {part}. {reason}")
    importlib.invalidate_caches()


def require_llama_cpp(models: Iterable[str | None] = ()) -> None:
    """Compiles llama.cpp if it has been left out.

    `models` are downloaded meanwhile. Each is a value of `--model`, or None for the default model.
    """
    install_now("llama.cpp", *(model or "" for model in models))
