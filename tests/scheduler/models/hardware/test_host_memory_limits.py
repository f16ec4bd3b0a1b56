"""The default of `--host-memory`, on a box of 64 GiB with 40 free."""

from types import SimpleNamespace

import pytest

from scheduler.models.hardware import host_memory_limits
from scheduler.models.hardware.host_memory_limits import HostMemoryBudget

GIB = 1 << 30


@pytest.fixture
def cgroup(tmp_path, monkeypatch):
    memory = SimpleNamespace(total=64 * GIB, available=40 * GIB)
    monkeypatch.setattr(host_memory_limits.psutil, "virtual_memory", lambda: memory)
    monkeypatch.setattr(host_memory_limits, "CGROUPS", tmp_path)
    monkeypatch.setattr(host_memory_limits, "OWN_CGROUPS", tmp_path / "own")

    def write(own, folder, **files):
        (tmp_path / "own").write_text(own)
        (tmp_path / folder).mkdir(parents=True, exist_ok=True)
        for name, value in files.items():
            (tmp_path / folder / f"memory.{name}").write_text(f"{value}\n")

    return write


def test_it_is_half_of_what_is_free_unless_it_is_given(cgroup):
    assert HostMemoryBudget().cache_bytes() == 20 * GIB
    assert HostMemoryBudget().cache_bytes(sharing=4) == 5 * GIB
    assert (HostMemoryBudget(0).cache_bytes(), HostMemoryBudget(GIB).cache_bytes(sharing=4)) == (
        0,
        GIB,
    )


def test_a_limit_on_any_cgroup_above_holds_and_page_cache_counts_as_free(cgroup):
    own = "0::/team.slice/iq.service\n"
    stat = f"anon 5\ninactive_file {3 * GIB}"
    cgroup(own, "team.slice/iq.service", max="max", current=GIB, stat=stat)
    cgroup(own, "team.slice", max=16 * GIB, current=9 * GIB, stat=stat)
    assert (host_memory_limits.total_bytes(), HostMemoryBudget().cache_bytes()) == (
        16 * GIB,
        5 * GIB,
    )


def test_a_container_on_cgroups_v1_sees_its_own_at_the_root(cgroup):
    files = {"limit_in_bytes": 8 * GIB, "usage_in_bytes": 2 * GIB, "stat": "total_inactive_file 0"}
    cgroup("5:cpu:/docker/1f\n4:memory:/docker/1f\n", "memory", **files)
    assert (host_memory_limits.total_bytes(), HostMemoryBudget().cache_bytes()) == (
        8 * GIB,
        3 * GIB,
    )
