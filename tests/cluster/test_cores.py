"""CPU quotas, and the division of a host's cores among workers."""

import math

import pytest

from paceline.cluster import cores


def write_files(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)
    return root


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({}, math.inf),
        ({"proc/self/cgroup": "0::/a/b\n", "sys/fs/cgroup/a/b/cpu.max": "max 100000\n"}, math.inf),
        (
            {
                "proc/self/cgroup": "0::/a/b\n",
                "sys/fs/cgroup/a/b/cpu.max": "400000 100000\n",
                "sys/fs/cgroup/a/cpu.max": "150000 100000\n",
            },
            1.5,
        ),
        (
            {
                "proc/self/cgroup": "4:memory:/x\n3:cpu,cpuacct:/docker/1\n",
                "sys/fs/cgroup/cpu/cpu.cfs_quota_us": "250000\n",
                "sys/fs/cgroup/cpu/cpu.cfs_period_us": "100000\n",
            },
            2.5,
        ),
    ],
)
def test_the_tightest_quota_counts(tmp_path, files, expected):
    assert cores.quota(write_files(tmp_path, files)) == expected


@pytest.fixture
def large_host(monkeypatch):
    """32 cores, whose second hardware threads are numbered 32 to 63."""
    monkeypatch.setattr(cores, "allowed", lambda: list(range(64)))
    monkeypatch.setattr(cores, "_core_of", lambda cpu: (cpu % 32 // 16, cpu % 32))
    monkeypatch.setattr(cores, "quota", lambda: math.inf)


def test_workers_get_whole_cores_of_their_own(large_host):
    assignments = cores.divide(8)
    assert assignments[1] == (4, [4, 36, 5, 37, 6, 38, 7, 39])
    assert sorted(cpu for each in assignments for cpu in each.cpus) == list(range(64))
    assert cores.divide(100) == [(1, [])] * 100


def test_threads_follow_a_quota(large_host, monkeypatch):
    monkeypatch.setattr(cores, "quota", lambda: 1.5)
    assert cores.usable() == 1 and cores.divide(1) == [(1, [])]
    monkeypatch.setattr(cores, "quota", lambda: 6)
    assert cores.divide(2) == [(3, [])] * 2
