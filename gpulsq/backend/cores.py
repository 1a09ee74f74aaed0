"""How many cores this process may use. A container sees all the host's, whatever its quota."""

import functools
import math
import os
from contextlib import suppress
from pathlib import Path, PurePosixPath

MEMBERSHIP = Path("/proc/self/cgroup")
CGROUPS = Path("/sys/fs/cgroup")


def usable_cores() -> int:
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    cores = allowed or 1
    return min(cores, cpu_quota() or cores)


@functools.cache
def cpu_quota() -> int | None:
    """The tightest CPU quota over this process, rounded up to whole cores, or None."""
    quotas = []
    for folder in cgroup_folders("cpu"):
        for names in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
            with suppress(OSError, ValueError):  # the other version's files, or "max"
                words = " ".join((folder / name).read_text() for name in names).split()
                quota, period = map(int, words)
                if quota > 0 and period > 0:
                    quotas.append(math.ceil(quota / period))
    return min(quotas, default=None)


def cgroup_folders(controller: str) -> list[Path]:
    """Where limits on this process may be set: its own cgroup and those above it, v1 and v2.

    Some need not exist: a container may be told the host's path, but have its own group mounted.
    """
    folders = []
    with suppress(OSError, ValueError):
        for line in MEMBERSHIP.read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if not controllers or controller in controllers.split(","):
                root = CGROUPS / controller if controllers else CGROUPS
                own = PurePosixPath(path.lstrip("/"))
                folders += [root / group for group in (own, *own.parents)]
    return folders
