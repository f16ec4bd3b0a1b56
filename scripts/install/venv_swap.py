"""Lets `make install` change .venv without changing any file that a running server uses.

A server holds a shared `flock` on its environment's folder, and reaches that folder through a
descriptor, as `iq_console/server/parent_process/pinned_version.py` explains. So the folder may be
moved, but nothing in it may change.
"""

from __future__ import annotations

import fcntl
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from scripts.install import InstallError


@contextmanager
def venv_to_change(venv: Path) -> Iterator[Path]:
    """Yield the environment to install into: `venv` itself, or a copy if a server is using it.

    The copy takes the place of `venv` if the block raises nothing. The old environment waits in
    .venv.others, and so does a copy that failed, until an installation finds it unused.
    """
    folder = venv.resolve()
    folder.mkdir(exist_ok=True)
    others = folder.with_name(f"{folder.name}.others")
    # This installer locks the clone exclusively. One that adds a deferred part shares the lock.
    with _try_lock(venv.parent, fcntl.LOCK_SH) as is_only_installer:
        if not is_only_installer:
            raise InstallError("Another `make install` is running here. Wait until it has ended.")
    with waiting_for_lock(venv.parent, fcntl.LOCK_EX, "what iq-console is installing"):
        _delete_unused(others)
        with _try_lock(folder) as is_unused:
            if is_unused:
                yield venv
                return
        print(f"A server is using {venv.name}, so the new one is built beside it.", flush=True)
        with _explain_os_errors(venv):
            others.mkdir(exist_ok=True)
            copy = Path(tempfile.mkdtemp(prefix="new-", dir=others))
            shutil.copytree(folder, copy, symlinks=True, copy_function=_link, dirs_exist_ok=True)
        yield copy
        with _explain_os_errors(venv):
            _readdress_scripts(copy, venv)
            folder.rename(tempfile.mkdtemp(prefix="old-", dir=others))
            copy.rename(folder)
        print("The server keeps its version until you run `iq-console restart`.")


@contextmanager
def waiting_for_lock(path: Path, mode: int, awaited: str) -> Iterator[None]:
    """Lock a file or a folder for the block. If that means waiting, say what is `awaited`."""
    with _try_lock(path, mode) as is_free:
        if not is_free:
            print(f"Waiting for {awaited}...", flush=True)
    with _try_lock(path, mode, waits=True):
        yield


@contextmanager
def _try_lock(folder: Path, mode: int = fcntl.LOCK_EX, waits: bool = False) -> Iterator[bool]:
    """Lock a folder for the block unless another process has locked it, and say which it was."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, mode if waits else mode | fcntl.LOCK_NB)
        is_locked = True
    except BlockingIOError:
        is_locked = False
    try:
        yield is_locked
    finally:
        os.close(descriptor)


@contextmanager
def _explain_os_errors(venv: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InstallError(
            f"Cannot replace {venv} while a server is using it: {str(error)[:300]}. Mend that, or "
            "stop the server and install again."
        ) from None


def _delete_unused(others: Path) -> None:
    for folder in [*others.glob("old-*"), *others.glob("new-*")]:
        with _try_lock(folder) as is_unused:
            if is_unused:
                shutil.rmtree(folder, ignore_errors=True)
    with suppress(OSError):
        others.rmdir()


def _link(source: str, target: str) -> None:
    """Share a file with the copy. That is safe, since pip replaces files and never edits one."""
    try:
        os.link(source, target)
    except OSError:  # Some file systems have no hard links, and Linux bars those to others' files.
        shutil.copy2(source, target)


def _readdress_scripts(copy: Path, venv: Path) -> None:
    """Make the commands that pip has just written name the Python in `venv`, not the copy's."""
    for script in (copy / "bin").iterdir():
        if script.is_file() and not script.is_symlink():
            text = script.read_bytes()
            if text.startswith(b"#!") and bytes(copy) in text:
                script.write_bytes(text.replace(bytes(copy), bytes(venv)))
