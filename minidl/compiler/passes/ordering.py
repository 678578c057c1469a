"""The order in which nodes run, for passes that merge some or move them."""

import heapq
from collections import defaultdict
from collections.abc import Container, Sequence
from dataclasses import replace
from typing import NamedTuple

from minidl.ir.graph import Graph, Node, Value

LAST = 1 << 30  # The level of the writes to Variables.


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
    assert len(ordered) == len(pending), "merging nodes has made a cycle"
    return ordered


def can_merge(nodes: Sequence[Node], positions: Sequence[int], withheld: Container[Value]) -> bool:
    """Return whether the nodes at these ascending positions can become one.

    None may need another through a node outside them, nor read one of their results that is `withheld` until the end.
    """
    inside, beyond = set[Value](), set[Value]()  # What they give, and what other nodes make of that.
    for position in range(positions[0], positions[-1] + 1):
        _, inputs, outputs, *_ = nodes[position]
        if position in positions:
            if any(value in beyond or value in withheld for value in inputs):
                return False
            inside.update(outputs)
        elif any(value in inside or value in beyond for value in inputs):
            beyond.update(outputs)
    return True


def hoist_collectives(graph: Graph) -> Graph:
    """Return the graph with each collective as early as can be, with the light work that prepares its operands.

    A sum over ranks then overlaps with the rest of backward.
    """
    if not any(node.op.collective for node in graph.nodes):
        return graph
    moving, users = set[int](), graph.users()
    for n, node in reversed(list(enumerate(graph.nodes))):
        followers = {user for value in node.outputs for user in users[value]}
        if node.op.collective or (not node.op.contraction and followers and followers <= moving):
            moving.add(n)
    ready, places = dict[Value, int](), []
    for n, node in enumerate(graph.nodes):
        places.append(max((ready.get(value, 0) for value in node.inputs), default=0) if n in moving else n)
        ready.update(dict.fromkeys(node.outputs, places[-1]))
    return replace(graph, nodes=[graph.nodes[n] for n in sorted(range(len(places)), key=places.__getitem__)])
