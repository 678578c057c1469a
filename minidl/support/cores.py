"""How many cores this process may really use."""

import contextlib
import math
import os
from collections.abc import Iterator
from pathlib import Path

from minidl.support.ranks import place

# These files hold a quota and its period: under the root for cgroup v2, and under `cpu` for v1.
_QUOTA_FILES = {"": ["cpu.max"], "cpu": ["cpu.cfs_quota_us", "cpu.cfs_period_us"]}


def usable_cores(root: Path = Path("/")) -> int:
    """Return this process's share of the cores, within its affinity and its control groups' quotas.

    The ranks on one host divide their launcher's cores, and a rank that is bound to fewer keeps to those.
    """
    ranks = max(place().local_size, 1)
    shared = min([_affinity(os.getppid() if ranks > 1 else 0), *map(math.ceil, _quotas(root))])
    return max(min(_affinity(0), shared // ranks), 1)


def _affinity(process: int) -> int:
    """Return how many cores a process may run on. Process 0 is this one."""
    return len(os.sched_getaffinity(process)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def control_groups(root: Path) -> set[Path]:
    """Return the paths of the control groups that this process is in, with their ancestors, under cgroup v1 or v2."""
    try:
        lines = (root / "proc/self/cgroup").read_text().splitlines()
    except OSError:
        return set()
    own_groups = [Path(line.split(":", 2)[-1].lstrip("/")) for line in lines]
    return {ancestor for own in own_groups for ancestor in (own, *own.parents)}


def _quotas(root: Path) -> Iterator[float]:
    """Yield the limit, in cores, of each control group that this process is in."""
    for group in control_groups(root):
        for mount, files in _QUOTA_FILES.items():
            # Where there is no limit, the quota is "max", which is not a number, or -1.
            with contextlib.suppress(OSError, ValueError, ZeroDivisionError):
                folder = root / "sys/fs/cgroup" / mount / group
                quota, period = map(int, " ".join((folder / file).read_text() for file in files).split())
                if quota > 0:
                    yield quota / period
