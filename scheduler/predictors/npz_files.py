"""Versioned files of named arrays: numpy's .npz, which holds no code."""

from __future__ import annotations

import zipfile
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from scheduler.file_utils import atomic_write

Arrays = dict[str, NDArray[Any]]
_MAX_BYTES = 256 << 20


class NewerFormatError(ValueError):
    pass


def save_arrays(path: Path, kind: str, version: int, arrays: Mapping[str, Any]) -> None:
    with atomic_write(path) as draft, draft.open("wb") as file:
        np.savez_compressed(file, kind=kind, format=version, **arrays)


def load_arrays(path: Path, kind: str, version: int) -> Arrays:
    """Raises ValueError for a damaged file, and OSError for one that cannot be read."""
    try:
        with zipfile.ZipFile(path) as archive:
            if sum(member.file_size for member in archive.infolist()) > _MAX_BYTES:
                raise ValueError("it unpacks to more than 256 MiB")
        with np.load(path, allow_pickle=False) as file:
            arrays: Arrays = dict(file)
        found = str(arrays.pop("kind"))
        written = int(arrays.pop("format"))
    except (zipfile.BadZipFile, zlib.error, EOFError, KeyError, TypeError, RuntimeError) as error:
        raise ValueError(f"it is damaged or of another kind ({error})") from None
    if found != kind:
        raise ValueError(f"it holds {found}, not {kind}")
    if written > version:
        raise NewerFormatError(f"it has format {written}, from a newer InferQueue")
    if not all(np.isfinite(a).all() for a in arrays.values() if a.dtype.kind == "f"):
        raise ValueError("it holds numbers that are not finite")
    return arrays
