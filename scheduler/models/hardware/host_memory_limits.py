"""Measures host memory within cgroup limits, and divides it between models and the prefix cache."""

from __future__ import annotations

import ctypes
import platform
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import psutil

CGROUPS = Path("/sys/fs/cgroup")
OWN_CGROUPS = Path("/proc/self/cgroup")
# By default the prefix cache may use this share of the free memory.
_DEFAULT_CACHE_SHARE = 0.5
# The models and the prefix cache together may use this share of all memory.
_USABLE_SHARE = 0.8
# The models get at least this share of all memory, however large `--host-memory` is.
_MIN_MODEL_SHARE = 0.25
# These are the numbers of two of mallopt's parameters.
_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3


class HostMemoryBudget(NamedTuple):
    """The `--host-memory` setting: how much host memory one replica's prefix cache may use.

    In its methods, `sharing` is the number of replicas that run on this machine.
    """

    limit_bytes: float | None = None  # If this is None, the limit follows the free memory.

    def cache_bytes(self, sharing: int = 1, held_bytes: int = 0) -> float:
        """Returns how many bytes of host memory one replica's prefix cache may use.

        That is `--host-memory` if it was given. The default is a share of the available memory,
        split among `sharing` replicas, so call this after loading the model. `held_bytes` is what
        the cache already uses, which counts as available.
        """
        if self.limit_bytes is not None:
            return self.limit_bytes
        return _DEFAULT_CACHE_SHARE * (available_bytes() / sharing + held_bytes)

    def model_bytes(self, sharing: int = 1) -> int:
        """Returns how much memory one replica's models may use, on a machine that has no GPU."""
        total = total_bytes() / sharing
        if self.limit_bytes is None:
            return int((1 - _DEFAULT_CACHE_SHARE) * total)
        return int(max(_MIN_MODEL_SHARE * total, _USABLE_SHARE * total - self.limit_bytes))


def total_bytes() -> int:
    """Returns the machine's memory, or the limit of a container or systemd unit if that is less."""
    limits = [cgroup.limit_bytes for cgroup in _cgroup_limits()]
    return min([psutil.virtual_memory().total, *limits])


def available_bytes() -> int:
    """Returns how much more memory this process could use, within its machine and its cgroups."""
    headroom = [max(0, cgroup.limit_bytes - cgroup.used_bytes) for cgroup in _cgroup_limits()]
    return min([psutil.virtual_memory().available, *headroom])


def tune_malloc_to_release_memory() -> None:
    """Makes malloc give large blocks back to the system as soon as they are freed.

    By default glibc raises its mmap threshold to the largest block freed so far, up to 32 MiB.
    Images and swapped models then leave gigabytes of holes in the threads' heaps. A step's own
    buffers stay under the thresholds set here, so they are still reused without page faults.
    """
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_THRESHOLD, 2 << 20)
        libc.mallopt(_M_TRIM_THRESHOLD, 8 << 20)


class _CgroupVersion(NamedTuple):
    """The names under which one version of cgroups reports memory."""

    controller: str
    limit_file: str
    usage_file: str
    page_cache_stat: str  # The kernel would drop this part of the usage, so it counts as free.


_CGROUP_V2 = _CgroupVersion("", "memory.max", "memory.current", "inactive_file")
_CGROUP_V1 = _CgroupVersion(
    "memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"
)


class _CgroupLimit(NamedTuple):
    """One cgroup's memory limit, and how much of it is in use."""

    limit_bytes: int
    used_bytes: int


def _cgroup_limits() -> Iterator[_CgroupLimit]:
    """Yields the memory limit of this process's cgroup and of each ancestor that has one."""
    memberships = OWN_CGROUPS.read_text() if OWN_CGROUPS.exists() else ""
    for version in (_CGROUP_V2, _CGROUP_V1):
        for path in map(Path, re.findall(rf"(?m)^\d+:{version.controller}:/(.*)$", memberships)):
            for cgroup in (path, *path.parents):
                limit = _read_cgroup_limit(CGROUPS / version.controller / cgroup, version)
                if limit:
                    yield limit


def _read_cgroup_limit(folder: Path, version: _CgroupVersion) -> _CgroupLimit | None:
    try:
        stats = dict(map(str.split, (folder / "memory.stat").read_text().splitlines()))
        page_cache_bytes = int(stats.get(version.page_cache_stat, 0))
        used_bytes = int((folder / version.usage_file).read_text()) - page_cache_bytes
        return _CgroupLimit(int((folder / version.limit_file).read_text()), used_bytes)
    except (OSError, ValueError):  # The cgroup has no such file, or its limit is "max".
        return None
