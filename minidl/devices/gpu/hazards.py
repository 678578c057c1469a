"""Which steps of a replay must wait for which."""

import itertools
from collections.abc import Sequence

import numpy as np

from minidl.core.device import Step


def dependencies(steps: Sequence[Step], large: int) -> list[list[int]]:
    """For each step, the earlier ones that write what it touches or read what it writes, less those already implied.

    Steps that touch `large` bytes or more also wait for each other: they fill the device, and side by side they would
    only drive each other's data out of its cache. Those that run aside are exempt.
    """
    accesses = [
        (number, buffer.address, buffer.address + buffer.nbytes, writes)
        for number, step in enumerate(steps)
        for writes, buffers in enumerate((step.reads, step.writes))
        for buffer in buffers
        if buffer.nbytes
    ]
    sizes = [sum(buffer.nbytes for buffer in (*step.reads, *step.writes)) * (not step.aside) for step in steps]
    accesses = sorted(accesses + [(number, -1, 0, 1) for number, size in enumerate(sizes) if size >= large])
    owner, start, end, writing = np.array(accesses, np.int64).reshape(-1, 4).T
    bounds = np.searchsorted(owner, np.arange(len(steps) + 1))
    waits: list[list[int]] = []
    ancestors: list[int] = []  # as bit sets
    for first, last in itertools.pairwise(bounds):
        own = np.s_[first:last, None]
        clashes = (start[own] < end[:first]) & (end[own] > start[:first]) & ((writing[own] | writing[:first]) > 0)
        needed, implied = [], 0
        for earlier in np.unique(owner[:first][clashes.any(0)])[::-1].tolist():
            if not implied >> earlier & 1:
                needed.append(earlier)
                implied |= ancestors[earlier] | 1 << earlier
        waits.append(needed)
        ancestors.append(implied)
    return waits
