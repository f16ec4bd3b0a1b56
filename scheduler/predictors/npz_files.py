"""Saves and loads the predictor's arrays as versioned .npz files, which can hold no code."""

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

# A small compressed file can unpack to gigabytes, so its size is checked before it is read.
_MAX_UNPACKED_BYTES = 256 << 20


class NewerFormatError(ValueError):
    """The file was written by a later version of InferQueue, and is not damaged."""


def save_arrays(path: Path, kind: str, version: int, arrays: Mapping[str, Any]) -> None:
    """Writes an .npz file atomically, tagged with what it holds and its format's version."""
    with atomic_write(path) as temporary, temporary.open("wb") as file:
        np.savez_compressed(file, kind=kind, format=version, **arrays)


def load_arrays(path: Path, kind: str, version: int) -> Arrays:
    """Reads an .npz file, and checks that its tags show this `kind` and no newer `version`.

    Raises ValueError if the file is damaged or of another kind, and OSError if it is unreadable.
    """
    try:
        with zipfile.ZipFile(path) as archive:
            if sum(member.file_size for member in archive.infolist()) > _MAX_UNPACKED_BYTES:
                raise ValueError("it unpacks to more than 256 MiB")
        with np.load(path, allow_pickle=False) as file:
            arrays: Arrays = dict(file)
        found_kind = str(arrays.pop("kind"))
        found_version = int(arrays.pop("format"))
    except (zipfile.BadZipFile, zlib.error, EOFError, KeyError, TypeError, RuntimeError) as error:
        raise ValueError(f"it is damaged or of another kind ({error})") from None
    if found_kind != kind:
        raise ValueError(f"it holds {found_kind}, not {kind}")
    if found_version > version:
        raise NewerFormatError(f"it has format {found_version}, from a newer InferQueue")
    if not all(np.isfinite(array).all() for array in arrays.values() if array.dtype.kind == "f"):
        raise ValueError("it holds numbers that are not finite")
    return arrays
