"""How many cores this process may use, and how they are divided among workers."""

import math
import os
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple


class CpuAssignment(NamedTuple):
    """One worker's part of the host: its number of threads, and the CPUs that it is pinned to, if any."""

    threads: int
    cpus: list[int]


def allowed() -> list[int]:
    """The CPUs that this process's affinity lets it run on."""
    if hasattr(os, "sched_getaffinity"):
        return sorted(os.sched_getaffinity(0))
    return list(range(os.cpu_count() or 1))


def quota(root: Path = Path("/")) -> float:
    """The tightest CPU quota, in cores, of this process's control groups and their ancestors."""
    return min(_cgroup_quotas(root), default=math.inf)


def usable() -> int:
    """How many CPUs this process can keep busy, under its affinity and its quota. At least one."""
    return max(1, int(min(len(allowed()), quota())))


def divide(workers: int) -> list[CpuAssignment]:
    """Give each worker whole neighbouring cores, and a thread for each.

    Under a quota, or with fewer cores than workers, pinning would only take choices from the scheduler.
    """
    cpus = sorted(allowed(), key=_core_of)
    count = usable()
    if count < len(cpus) or count < workers or not hasattr(os, "sched_setaffinity"):
        return [CpuAssignment(threads=max(1, count // workers), cpus=[])] * workers
    per_worker = count // workers  # Ranks move in step, so one more core for some would gain nothing.
    parts = [cpus[worker * per_worker : (worker + 1) * per_worker] for worker in range(workers)]
    return [CpuAssignment(threads=len(set(map(_core_of, part))), cpus=part) for part in parts]


def _core_of(cpu: int) -> tuple[int, int]:
    """The package and the first hardware thread of the physical core that `cpu` runs on."""
    topology = Path(f"/sys/devices/system/cpu/cpu{cpu}/topology")
    try:
        first = (topology / "thread_siblings_list").read_text().replace("-", ",").split(",")[0]
        return int((topology / "physical_package_id").read_text()), int(first)
    except OSError:
        return 0, cpu


def _cgroup_quotas(root: Path) -> Iterator[float]:
    memberships = root / "proc/self/cgroup"
    if not memberships.exists():
        return
    for line in memberships.read_text().splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers:  # cgroup v2
            mount = root / "sys/fs/cgroup"
            files = ["cpu.max"]
        elif "cpu" in controllers.split(","):  # cgroup v1
            mount = root / "sys/fs/cgroup/cpu"
            files = ["cpu.cfs_quota_us", "cpu.cfs_period_us"]
        else:
            continue
        for group in (Path(path), *Path(path).parents):
            try:
                limit, period = " ".join((mount / f".{group}" / file).read_text() for file in files).split()
            except OSError:  # A container sees only its own part of the tree.
                continue
            if limit not in ("max", "-1"):
                yield int(limit) / int(period)
