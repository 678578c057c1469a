"""The memory plan: where in one arena each short-lived buffer lies. A workspace is one more such buffer."""

from collections.abc import Hashable, Mapping
from typing import NamedTuple

import numpy as np

from minidl.support.sizes import round_up

ALIGNMENT = 256


class Lifetime(NamedTuple):
    """From the launch that writes a buffer to the last one that reads it."""

    first: int
    last: int
    nbytes: int


class MemoryPlan(NamedTuple):
    lifetimes: Mapping[Hashable, Lifetime]
    offsets: Mapping[Hashable, int]
    nbytes: int


def plan_memory(lifetimes: Mapping[Hashable, Lifetime]) -> MemoryPlan:
    """Largest first, each at the lowest offset that is free for the whole of its life."""
    names = sorted(lifetimes, key=lambda name: (-lifetimes[name].nbytes, lifetimes[name].first))
    first, last, sizes = np.array([lifetimes[name] for name in names], np.int64).reshape(-1, 3).T
    sizes = round_up(sizes, ALIGNMENT)
    starts = np.zeros_like(sizes)
    for n in range(len(names)):
        rivals = np.flatnonzero((first[:n] <= last[n]) & (last[:n] >= first[n]))
        rivals = rivals[np.argsort(starts[rivals])]
        gap_starts = np.maximum.accumulate(np.append(0, starts[rivals] + sizes[rivals]))
        wide_enough = np.append(starts[rivals] - gap_starts[:-1] >= sizes[n], True)
        starts[n] = gap_starts[wide_enough.argmax()]
    return MemoryPlan(lifetimes, dict(zip(names, starts.tolist(), strict=True)), int((starts + sizes).max(initial=0)))
