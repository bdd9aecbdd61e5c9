"""How many cores this process may use, and how they are divided among workers."""

import math
import os
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple


class Share(NamedTuple):
    """One worker's part of the host. With no `cpus` it is not pinned."""

    threads: int
    cpus: list[int]


def allowed() -> list[int]:
    if hasattr(os, "sched_getaffinity"):
        return sorted(os.sched_getaffinity(0))
    return list(range(os.cpu_count() or 1))


def quota(root: Path = Path("/")) -> float:
    """The tightest CPU quota, in cores, of this process's control groups and their ancestors."""
    return min(_quotas(root), default=math.inf)


def usable() -> int:
    return max(1, int(min(len(allowed()), quota())))


def divide(workers: int) -> list[Share]:
    """Give each worker whole neighbouring cores and a thread for each.

    Under a quota, or with fewer cores than workers, pinning would only take choices from the scheduler.
    """
    cpus, count = sorted(allowed(), key=_core_of), usable()
    if count < len(cpus) or count < workers or not hasattr(os, "sched_setaffinity"):
        return [Share(max(1, count // workers), [])] * workers
    each = count // workers  # Ranks move in step, so one more core for some would gain nothing.
    parts = [cpus[start : start + each] for start in range(0, each * workers, each)]
    return [Share(len(set(map(_core_of, part))), part) for part in parts]


def _core_of(cpu: int) -> tuple[int, int]:
    """The package and the first hardware thread of the physical core that `cpu` runs on."""
    topology = Path(f"/sys/devices/system/cpu/cpu{cpu}/topology")
    try:
        first = (topology / "thread_siblings_list").read_text().replace("-", ",").split(",")[0]
        return int((topology / "physical_package_id").read_text()), int(first)
    except OSError:
        return 0, cpu


def _quotas(root: Path) -> Iterator[float]:
    memberships = root / "proc/self/cgroup"
    for line in memberships.read_text().splitlines() if memberships.exists() else ():
        _, controllers, path = line.split(":", 2)
        if controllers and "cpu" not in controllers.split(","):
            continue
        mount = root / "sys/fs/cgroup" / ("cpu" if controllers else "")
        files = ("cpu.cfs_quota_us", "cpu.cfs_period_us") if controllers else ("cpu.max",)
        for group in (Path(path), *Path(path).parents):
            try:
                limit, period = " ".join((mount / f".{group}" / file).read_text() for file in files).split()
            except OSError:  # A container sees only its own part of the tree.
                continue
            if limit not in ("max", "-1"):
                yield int(limit) / int(period)
