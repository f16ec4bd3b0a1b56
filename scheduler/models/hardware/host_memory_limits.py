"""The host's memory, within the limits of a container or a systemd unit, and the cache's part."""

from __future__ import annotations

import ctypes
import platform
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil

CGROUPS = Path("/sys/fs/cgroup")
OWN_CGROUPS = Path("/proc/self/cgroup")
# For cgroups v2 and v1: the controller's name, and then its limit, its use, and the part of that
# which is page cache that the kernel would drop.
_CGROUP_FILES = (
    ("", "memory.max", "memory.current", "inactive_file"),
    ("memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
)
_CACHE_SHARE = 0.5  # of what is free, by default
_USABLE_SHARE = 0.8  # of the total, for models and the cache together
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # These are mallopt's parameters.


def tune_malloc_to_release_memory() -> None:
    """Has malloc give large blocks back to the system as soon as they are freed.

    By default glibc raises its threshold to the largest block freed so far, up to 32 MiB. Images
    and swapped models then leave gigabytes of holes in the threads' heaps. A step's own buffers
    stay under these thresholds, so they are reused without page faults.
    """
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_THRESHOLD, 2 << 20)
        libc.mallopt(_M_TRIM_THRESHOLD, 8 << 20)


def _limits() -> Iterator[tuple[int, int]]:
    """The limit and the use of each cgroup that this process is in, from its own up."""
    own = OWN_CGROUPS.read_text() if OWN_CGROUPS.exists() else ""
    for controller, limit, usage, cache in _CGROUP_FILES:
        for path in map(Path, re.findall(rf"(?m)^\d+:{controller}:/(.*)$", own)):
            for folder in (CGROUPS / controller / part for part in (path, *path.parents)):
                with suppress(OSError, ValueError):  # It has no such file, or its limit is "max".
                    stats = dict(map(str.split, (folder / "memory.stat").read_text().splitlines()))
                    used = int((folder / usage).read_text()) - int(stats.get(cache, 0))
                    yield int((folder / limit).read_text()), used


def total_bytes() -> int:
    return min([psutil.virtual_memory().total, *(limit for limit, _ in _limits())])


def available_bytes() -> int:
    left = (max(0, limit - used) for limit, used in _limits())
    return min([psutil.virtual_memory().available, *left])


class HostMemoryBudget(NamedTuple):
    """`--host-memory`, for each of the replicas that are `sharing` a box."""

    limit_bytes: float | None = None  # With none, it follows the box.

    def cache_bytes(self, sharing: int = 1, held_bytes: int = 0) -> float:
        """Ask once the model is loaded. The cache holds `held_bytes` already."""
        if self.limit_bytes is not None:
            return self.limit_bytes
        return _CACHE_SHARE * (available_bytes() / sharing + held_bytes)

    def model_bytes(self, sharing: int = 1) -> int:
        """Where there is no GPU, the models have what the cache leaves."""
        total = total_bytes() / sharing
        if self.limit_bytes is None:
            return int((1 - _CACHE_SHARE) * total)
        return int(max(total / 4, _USABLE_SHARE * total - self.limit_bytes))
