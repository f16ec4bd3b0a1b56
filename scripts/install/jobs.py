"""Runs the installer's long commands side by side, and shows the progress of one at a time."""

from __future__ import annotations

import os
import shutil
import subprocess
import sys
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from scripts.install import ROOT, InstallError
from scripts.install.toolchains import Environment

# Progress is shown this often on a terminal, and in a file or a pipe.
_TERMINAL_INTERVAL_S = 1.0
_FILE_INTERVAL_S = 10.0
_ERROR_LINES = 30


def announce(text: str) -> None:
    print(f"\n==> {text}", flush=True)


def _last_line(output: str) -> str:
    """Return the end of a command's output, which for a download is its bar with the time left."""
    return output.strip().rpartition("\n")[2].strip()


class Job:
    """A command that starts at once, with its output in a log."""

    def __init__(
        self, title: str, command: list[str], log: Path, env: Environment | None = None
    ) -> None:
        self._title = title
        self._log = log
        log.unlink(missing_ok=True)  # It may be a hard link to an earlier environment's log.
        with log.open("w") as file:
            self._process = subprocess.Popen(
                command,
                cwd=ROOT,
                env=os.environ | (env or {}),
                stdin=subprocess.DEVNULL,
                stdout=file,
                stderr=file,
            )

    def follow(self, describe: Callable[[str], str] = _last_line) -> bool:
        """Wait for the command, showing what `describe` makes of its output. Say if it passed."""
        if self._process.poll() is None:
            announce(self._title)
        is_terminal = sys.stdout.isatty()
        shown = ""
        while self._process.poll() is None:
            text = describe(self._output())
            if is_terminal:
                width = shutil.get_terminal_size().columns - 5
                print(f"\r    {text[:width]}\033[K", end="", flush=True)
            elif text != shown:
                print(f"    {text}", flush=True)
            shown = text
            with suppress(subprocess.TimeoutExpired):
                self._process.wait(_TERMINAL_INTERVAL_S if is_terminal else _FILE_INTERVAL_S)
        if is_terminal:
            print("\r\033[K", end="", flush=True)
        return self._process.returncode == 0

    def close(self) -> None:
        """End the command if it is still running."""
        self._process.terminate()
        self._process.wait()

    def error(self, problem: str) -> InstallError:
        """Print the end of the log, and return the error to raise."""
        print("", *self._output().splitlines()[-_ERROR_LINES:], sep="\n", file=sys.stderr)
        return InstallError(f"{problem} The whole log is {self._log}.")

    def _output(self) -> str:
        return self._log.read_text(errors="replace")
