"""Tells whether a model's files still hold the content that was opened.

Cached state is valid only for the weights and the projector that made it, and llama.cpp cannot
tell. A file's times say that it may have changed, and its digest says whether it has.
"""

from __future__ import annotations

import hashlib
import re
import stat
import threading
import time
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

from scheduler.file_utils import sampled_digest

# A file that has not changed for this long is taken to be completely written.
_SETTLED_S = 0.2
# A file that is still being written after this long counts as changed, until the writing ends.
_LONGEST_WRITE_S = 5.0
_HEADER_BYTES = 16 << 20
_Metadata = list[tuple[int, ...] | None]


def gguf_shards(path: Path) -> list[Path]:
    """Returns all the files of a GGUF that is split, given the first."""
    if (found := re.fullmatch(r"(.*)-00001-of-(\d{5})\.gguf", path.name)) is None:
        return [path]
    stem, count = found.groups()
    return [path.with_name(f"{stem}-{n:05}-of-{count}.gguf") for n in range(1, int(count) + 1)]


def _metadata_of(paths: Sequence[Path]) -> _Metadata:
    """A path that is not a regular file has None."""
    found: _Metadata = []
    for path in paths:
        try:
            one = path.stat()
        except (OSError, ValueError):
            found.append(None)
            continue
        is_file = stat.S_ISREG(one.st_mode)
        found.append(
            (one.st_ino, one.st_size, one.st_mtime_ns, one.st_ctime_ns) if is_file else None
        )
    return found


def _quick_digest(path: Path) -> str:
    """It covers a GGUF's metadata and vocabulary, and tells nearly any other weights apart."""
    with path.open("rb") as file:
        return hashlib.sha256(file.read(_HEADER_BYTES)).hexdigest() + sampled_digest(path)


def _whole_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


class ModelFiles:
    """The files of one model. Any thread may use it."""

    def __init__(self, paths: Iterable[str | Path | None] = ()) -> None:
        shards = (shard for path in paths if path for shard in gguf_shards(Path(path)))
        self._paths = list(dict.fromkeys(shards))
        self._metadata = _metadata_of(self._paths)
        self._quick = self._digests(_quick_digest)
        self._whole: list[str] | None = None
        self._lock = threading.Lock()
        self.was_loaded = False
        self.changed = False  # This is what `verify` last found.

    @property
    def paths(self) -> Sequence[Path]:
        return self._paths

    @property
    def may_have_changed(self) -> bool:
        """Whether the content has changed, or may have. It reads no file."""
        return _metadata_of(self._paths) != self._metadata or self.changed

    def note_loaded(self) -> None:
        """Takes the whole digests in the background, since from now on there is state to keep.

        Until then the quick ones are enough, which spares reading every listed model at the start.
        """
        if not self.was_loaded:
            self.was_loaded = True
            threading.Thread(target=self._take_whole_digests, name="digest", daemon=True).start()

    def _take_whole_digests(self) -> None:
        with self._lock:
            # Files that could not be read get no digests, so any later touch counts as a change.
            self._whole = self._digests(_whole_digest) or []

    def _digests(self, digest: Callable[[Path], str]) -> list[str] | None:
        try:
            return [digest(path) if path.is_file() else "" for path in self._paths]
        except OSError:
            return None

    def check_for_change(self) -> bool:
        """Updates `changed`, and returns it. It may wait for a write, and read all the files."""
        if _metadata_of(self._paths) == self._metadata:
            return self.changed
        with self._lock:
            until_s = time.monotonic() + _LONGEST_WRITE_S
            while (metadata := _metadata_of(self._paths)) != self._metadata:
                time.sleep(_SETTLED_S)
                if _metadata_of(self._paths) == metadata:
                    self.changed = self._digests(_quick_digest) != self._quick or (
                        self._whole is not None and self._digests(_whole_digest) != self._whole
                    )
                    self._metadata = metadata
                elif self.changed or time.monotonic() > until_s:
                    self.changed = True
                    break
        return self.changed
