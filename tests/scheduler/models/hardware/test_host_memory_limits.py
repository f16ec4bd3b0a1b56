"""The default of `--host-memory`, on a machine with 64 GiB of memory, of which 40 are free."""

from types import SimpleNamespace

import pytest

from scheduler.models.hardware import host_memory_limits
from scheduler.models.hardware.host_memory_limits import HostMemoryBudget

GIB = 1 << 30


@pytest.fixture
def write_cgroup(tmp_path, monkeypatch):
    """Fakes the machine's memory, and returns a function that writes one cgroup's files."""
    memory = SimpleNamespace(total=64 * GIB, available=40 * GIB)
    monkeypatch.setattr(host_memory_limits.psutil, "virtual_memory", lambda: memory)
    monkeypatch.setattr(host_memory_limits, "CGROUPS", tmp_path)
    monkeypatch.setattr(host_memory_limits, "OWN_CGROUPS", tmp_path / "own")

    def write(membership, folder, **files):
        (tmp_path / "own").write_text(membership)
        (tmp_path / folder).mkdir(parents=True, exist_ok=True)
        for name, value in files.items():
            (tmp_path / folder / f"memory.{name}").write_text(f"{value}\n")

    return write


def test_the_default_is_half_of_the_free_memory(write_cgroup):
    assert HostMemoryBudget().cache_bytes() == 20 * GIB
    assert HostMemoryBudget().cache_bytes(sharing=4) == 5 * GIB
    assert HostMemoryBudget(0).cache_bytes() == 0
    assert HostMemoryBudget(GIB).cache_bytes(sharing=4) == GIB


def test_a_parent_cgroups_limit_applies_and_page_cache_counts_as_free(write_cgroup):
    membership = "0::/team.slice/iq.service\n"
    stat = f"anon 5\ninactive_file {3 * GIB}"
    write_cgroup(membership, "team.slice/iq.service", max="max", current=GIB, stat=stat)
    write_cgroup(membership, "team.slice", max=16 * GIB, current=9 * GIB, stat=stat)
    assert host_memory_limits.total_bytes() == 16 * GIB
    assert HostMemoryBudget().cache_bytes() == 5 * GIB


def test_a_container_on_cgroups_v1_finds_its_limit_at_the_root(write_cgroup):
    files = {"limit_in_bytes": 8 * GIB, "usage_in_bytes": 2 * GIB, "stat": "total_inactive_file 0"}
    write_cgroup("5:cpu:/docker/1f\n4:memory:/docker/1f\n", "memory", **files)
    assert host_memory_limits.total_bytes() == 8 * GIB
    assert HostMemoryBudget().cache_bytes() == 3 * GIB
