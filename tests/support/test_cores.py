import os

import pytest

from minidl.support.cores import usable_cores


@pytest.mark.parametrize(
    "group, limits, cores",
    [
        ("0::/a/b", {"a/b/cpu.max": "max 100000"}, 16),
        ("0::/a/b", {"a/b/cpu.max": "800000 100000", "a/cpu.max": "250000 100000"}, 3),
        ("0::/", {"cpu.max": "10000 100000"}, 1),
        ("4:cpu,cpuacct:/box", {"cpu/cpu.cfs_quota_us": "400000", "cpu/cpu.cfs_period_us": "100000"}, 4),
        ("4:cpu,cpuacct:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 16),
    ],
)
def test_the_size_follows_the_affinity_and_any_quota(tmp_path, monkeypatch, group, limits, cores):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(16), raising=False)
    for name, text in {"proc/self/cgroup": group, **{f"sys/fs/cgroup/{n}": t for n, t in limits.items()}}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    assert usable_cores(tmp_path) == cores


@pytest.mark.parametrize("ranks, bound_to, cores", [(4, 16, 4), (3, 16, 5), (2, 8, 8), (2, 1, 1), (32, 16, 1)])
def test_the_ranks_on_a_host_divide_its_cores(tmp_path, monkeypatch, ranks, bound_to, cores):
    monkeypatch.setattr(os, "sched_getaffinity", lambda process: range(16 if process else bound_to), raising=False)
    monkeypatch.setattr(os, "getppid", lambda: 1)
    for name, value in {"PMI_RANK": 0, "PMI_SIZE": 64, "MPI_LOCALRANKID": 0, "MPI_LOCALNRANKS": ranks}.items():
        monkeypatch.setenv(name, str(value))
    assert usable_cores(tmp_path) == cores
