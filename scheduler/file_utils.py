"""Where things are kept, and how a file is replaced whole."""

from __future__ import annotations

import hashlib
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import platformdirs

_SAMPLES = 1024
_SAMPLE_BYTES = 4096


def default_state_dir() -> Path:
    return platformdirs.user_state_path("inferqueue")


def model_cache_dir() -> Path:
    return platformdirs.user_cache_path("inferqueue") / "models"


@contextmanager
def atomic_write(path: Path) -> Iterator[Path]:
    """Gives a path to write to. A reader of `path` sees the old file or the whole new one.

    It keeps the old one's owner, as far as this user may give it away.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{path.name}.part")
    try:
        yield draft
        with draft.open("rb") as file:
            os.fsync(file.fileno())
        with suppress(FileNotFoundError, PermissionError):
            os.chown(draft, -1, path.stat().st_gid)
            os.chown(draft, path.stat().st_uid, -1)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def sampled_digest(path: Path) -> str:
    """Tells a model's file from another model's, without reading gigabytes."""
    size = path.stat().st_size
    digest = hashlib.blake2b(size.to_bytes(8), digest_size=16)
    with path.open("rb", buffering=0) as file:
        for start in range(0, size, max(_SAMPLE_BYTES, size // _SAMPLES)):
            file.seek(start)
            digest.update(file.read(_SAMPLE_BYTES))
    return digest.hexdigest()


def describe_os_error(error: OSError) -> str:
    return error.strerror or str(error)
