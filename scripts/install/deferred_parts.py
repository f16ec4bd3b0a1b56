"""Leaves the large parts of an installation out until iq-console first needs them.

A part that is left out has a script in `.venv/deferred`, which `scheduler/deferred_install.py`
runs. It only adds packages that nobody has imported, so it may change the environment of a running
server. The script is deleted once the part is whole.
"""

from __future__ import annotations

import fcntl
import shlex
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from scripts.install import ROOT, InstallError
from scripts.install.packages import LLAMA, PREDICTOR, RAY, has_package
from scripts.install.venv_swap import waiting_for_lock

# Each part is known by one of its packages.
PARTS = {LLAMA: "llama_cpp_python", PREDICTOR: "torch", RAY: "ray"}
_SCRIPT = """\
# iq-console runs this when it first needs {part}. `make install` installs that too.
unset PYTHONPATH PYTHONSAFEPATH PYTHONDONTWRITEBYTECODE
cd {root} && exec .venv/bin/python -m scripts.install add {backend} {part} "$@"
"""


def _script(venv: Path, part: str) -> Path:
    return venv / "deferred" / part


def installed(venv: Path) -> list[str]:
    """Return the parts that an environment has, in whatever version."""
    return [
        part
        for part, package in PARTS.items()
        if has_package(venv, package) and not _script(venv, part).exists()
    ]


def defer_missing(venv: Path, backend: str) -> None:
    """Write the script of each part that the environment lacks."""
    for part in PARTS.keys() - installed(venv):
        script = _script(venv, part)
        script.parent.mkdir(exist_ok=True)
        script.unlink(missing_ok=True)  # It may be a hard link to an earlier environment's script.
        script.write_text(_SCRIPT.format(root=shlex.quote(str(ROOT)), backend=backend, part=part))


def mark_installed(venv: Path, part: str) -> None:
    _script(venv, part).unlink(missing_ok=True)


@contextmanager
def adding(venv: Path, part: str) -> Iterator[bool]:
    """Wait for any other installation of a part, and yield whether the part is still missing.

    The part counts as installed if the block raises nothing.
    """
    script = _script(venv, part)
    lock = script.with_name(f"{part}.lock")
    lock.touch()
    with (
        waiting_for_lock(venv.parent, fcntl.LOCK_SH, "`make install` to end"),
        waiting_for_lock(lock, fcntl.LOCK_EX, f"another process to install {part}"),
    ):
        if script.exists():
            _check_pins_unchanged(script)
        yield script.exists()
        mark_installed(venv, part)


def _check_pins_unchanged(script: Path) -> None:
    """Raise after a `git pull` of other versions, since pip would replace packages in use."""
    for name in ("constraints.txt", "pyproject.toml"):
        if (ROOT / name).stat().st_mtime > script.stat().st_mtime:
            raise InstallError(
                f"{name} has changed since the last installation. Start with `make run`, or run "
                "`make install` first."
            )
