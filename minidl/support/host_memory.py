"""How much more memory this process may really use."""

import contextlib
import re
from pathlib import Path

from minidl.support.cores import control_groups

# Under each mount, the file with a group's limit, and the line of `memory.stat` with what it cannot give back.
_LIMITS = {"": ("memory.max", "anon"), "memory": ("memory.limit_in_bytes", "total_rss")}


def free_host_bytes(root: Path = Path("/")) -> int | None:
    """Return what the system has available, within the limits of this process's control groups, or None off Linux."""
    found = []
    with contextlib.suppress(OSError, ValueError):
        found.append(1024 * _number(root / "proc/meminfo", "MemAvailable:"))
    for group in control_groups(root):
        for mount, (limit, used) in _LIMITS.items():
            folder = root / "sys/fs/cgroup" / mount / group
            with contextlib.suppress(OSError, ValueError):  # Where there is no limit, it is "max".
                found.append(max(int((folder / limit).read_text()) - _number(folder / "memory.stat", used), 0))
    return min(found, default=None)


def _number(file: Path, name: str) -> int:
    match = re.search(rf"^{name}\s+(\d+)", file.read_text(), re.MULTILINE)
    return int(match[1] if match else "")
