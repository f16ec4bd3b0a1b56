"""Opens the file of a CSV or HTML export, so that it is private and never left half written."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

from scheduler.errors import InferQueueError
from scheduler.file_utils import atomic_write, describe_os_error


@contextmanager
def open_export(path: Path, encoding: str) -> Iterator[IO[str]]:
    """Opens `path` for writing. A regular file is replaced atomically; a pipe is written as is."""
    try:
        if path.exists() and not path.is_file():
            with path.open("w", encoding=encoding, newline="") as file:
                yield file
        else:
            with atomic_write(path) as temporary:
                temporary.touch(0o600)  # An export has people's names, and may have their prompts.
                with temporary.open("w", encoding=encoding, newline="") as file:
                    yield file
    except OSError as error:
        raise InferQueueError(
            f"Cannot write {path}: {describe_os_error(error)}. Choose another path."
        ) from None
