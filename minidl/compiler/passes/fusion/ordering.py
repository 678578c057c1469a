"""Putting nodes that fusion has merged back into an order in which they can run."""

import heapq
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from minidl.compiler.passes.fusion.dataflow import LAST
from minidl.ir.graph import Node


class Pending(NamedTuple):
    """A node, with what decides its place among the nodes that are ready to run."""

    node: Node
    position: int  # In the graph that it came from.
    level: int = 0

    @property
    def priority(self) -> tuple[int, int]:
        """The traced order, which frees memory early. Among the writes the small ones, which others read, are last."""
        if self.level < LAST:
            return 0, self.position
        return 1, -max(value.spec.size for value in self.node.outputs)


def in_running_order(pending: Sequence[Pending]) -> list[Node]:
    """Return the nodes sorted by priority, but with each after those that make its inputs."""
    maker = {value: n for n, each in enumerate(pending) for value in each.node.outputs}
    waiting = [{maker[value] for value in each.node.inputs if value in maker} for each in pending]
    followers: dict[int, list[int]] = defaultdict(list)
    for n, earlier in enumerate(waiting):
        for other in earlier:
            followers[other].append(n)
    ready = sorted((each.priority, n) for n, each in enumerate(pending) if not waiting[n])
    ordered = []
    while ready:
        _, n = heapq.heappop(ready)
        ordered.append(pending[n].node)
        for follower in followers[n]:
            waiting[follower].remove(n)
            if not waiting[follower]:
                heapq.heappush(ready, (pending[follower].priority, follower))
    assert len(ordered) == len(pending), "fusion made a cycle"
    return ordered
