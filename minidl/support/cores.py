"""How many cores this process may really use."""

import contextlib
import math
import os
from collections.abc import Iterator
from pathlib import Path

from minidl.support.ranks import place


def usable_cores(root: Path = Path("/")) -> int:
    """The ranks on one host divide their launcher's cores, and a rank that is bound to fewer keeps to those."""
    ranks = max(place().local_size, 1)
    shared = min([_affinity(os.getppid() if ranks > 1 else 0), *map(math.ceil, _quotas(root))])
    return max(min(_affinity(0), shared // ranks), 1)


def _affinity(process: int) -> int:
    return len(os.sched_getaffinity(process)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _quotas(root: Path) -> Iterator[float]:
    """The limits, in cores, of the control groups that this process is in, in either version's files."""
    try:
        groups = [line.split(":", 2)[-1] for line in (root / "proc/self/cgroup").read_text().splitlines()]
    except OSError:
        return
    for group in {parent for name in groups for parent in (Path(name.lstrip("/")), *Path(name.lstrip("/")).parents)}:
        for mount, files in (("", ["cpu.max"]), ("cpu", ["cpu.cfs_quota_us", "cpu.cfs_period_us"])):
            with contextlib.suppress(OSError, ValueError, ZeroDivisionError):  # "max" and -1 both mean no limit
                folder = root / "sys/fs/cgroup" / mount / group
                quota, period = map(int, " ".join((folder / file).read_text() for file in files).split())
                if quota > 0:
                    yield quota / period
