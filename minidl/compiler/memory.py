"""The memory plan: where in one arena each short-lived buffer lies. A workspace is one more such buffer."""

import bisect
from collections import defaultdict
from collections.abc import Container, Hashable, Mapping, Sequence
from typing import NamedTuple

from minidl.ir.graph import Node, Value
from minidl.ir.operation import Choice
from minidl.support.sizes import aligned


class Lifetime(NamedTuple):
    """A buffer's size, and the numbers of the launch that writes it, or -1, and of the last one that reads it."""

    first: int
    last: int
    nbytes: int


class MemoryPlan(NamedTuple):
    lifetimes: Mapping[Hashable, Lifetime]
    offsets: Mapping[Hashable, int]
    nbytes: int


def lifetimes_of(
    launches: Sequence[tuple[Node, Choice]], roots: Mapping[Value, Value], outside: Container[Value]
) -> dict[Hashable, Lifetime]:
    """Return the lifetime of each buffer but those `outside`, by its value or, for a workspace, its launch's number."""
    lifetimes: dict[Hashable, Lifetime] = {}
    for time, (node, choice) in enumerate(launches):
        for values, born in ((node.inputs, -1), (node.outputs, time)):
            for root in map(roots.get, values, values):
                if root not in outside:
                    first = lifetimes[root].first if root in lifetimes else born
                    lifetimes[root] = Lifetime(first, time, root.spec.nbytes)
        lifetimes[time] = Lifetime(time, time, choice.workspace_bytes)
    return lifetimes


def plan_memory(lifetimes: Mapping[Hashable, Lifetime]) -> MemoryPlan:
    """Return a plan that places the largest buffers first, each at the lowest offset that is free all its life."""
    offsets, top = dict.fromkeys(lifetimes, 0), 0
    occupancy = _Occupancy(max((life.last for life in lifetimes.values()), default=0))
    for name, life in sorted(lifetimes.items(), key=lambda item: (-item[1].nbytes, item[1].first)):
        if size := aligned(life.nbytes):
            offsets[name] = occupancy.take(life, size)
            top = max(top, offsets[name] + size)
    return MemoryPlan(lifetimes, offsets, top)


class _Occupancy:
    """Which bytes are taken when, as a binary tree over time, so that a search does not visit every other buffer.

    Node 1 spans all launches, and nodes 2n and 2n + 1 are the halves of node n. A set of bytes is a sorted list of the
    starts and ends of its runs, which is short, as neighbouring buffers merge into one run.
    """

    def __init__(self, last: int) -> None:
        self.leaves = 1 << (last + 1).bit_length()  # Time starts at -1, when the arguments are written.
        self.throughout: dict[int, list[int]] = defaultdict(list)  # What is taken for all of a node's span.
        self.at_times: dict[int, list[int]] = defaultdict(list)  # What was entered at the node or below it.

    def take(self, life: Lifetime, size: int) -> int:
        """Return the lowest offset with `size` bytes free during a lifetime, and mark those as taken."""
        covering = self._covering(life)
        above: set[int] = set()
        for node in covering:
            while (node := node // 2) and node not in above:
                above.add(node)
        rivals = [*(self.at_times.get(node) for node in covering), *(self.throughout.get(node) for node in above)]
        start = _first_gap([edges for edges in rivals if edges], size)
        for node in covering:
            _add_run(self.throughout[node], start, start + size)
        for node in (*covering, *above):
            _add_run(self.at_times[node], start, start + size)
        return start

    def _covering(self, life: Lifetime) -> list[int]:
        """Return the fewest nodes whose spans make up a lifetime."""
        low, high, nodes = self.leaves + life.first + 1, self.leaves + life.last + 2, []
        while low < high:
            if low % 2:
                nodes.append(low)
            if high % 2:
                nodes.append(high - 1)
            low, high = (low + 1) // 2, high // 2
        return nodes


def _first_gap(sets: Sequence[list[int]], size: int) -> int:
    """Return the lowest offset from which `size` bytes are in none of the sets."""
    start, tried = 0, -1
    while start != tried:
        tried = start
        for edges in sets:
            position = bisect.bisect_right(edges, start) & ~1  # The first run that ends after `start`.
            while position < len(edges) and edges[position] < start + size:
                start, position = edges[position + 1], position + 2
    return start


def _add_run(edges: list[int], start: int, end: int) -> None:
    low, high = bisect.bisect_left(edges, start), bisect.bisect_right(edges, end)
    edges[low:high] = [start] * (low % 2 == 0) + [end] * (high % 2 == 0)
