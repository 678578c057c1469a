"""The questions that fusion asks of a graph."""

from collections import defaultdict
from collections.abc import Collection, Iterable
from typing import NamedTuple

from minidl.codegen.nest import ELEMENT_OPS, REDUCTIONS
from minidl.core.elementwise import Elementwise
from minidl.ir.graph import Graph, Node, Value
from minidl.ir.spec import Shape

LAST = 1 << 30  # the level of the Variables' writes

Slot = tuple[Shape, int]  # a kernel's shape and level


class Reach(NamedTuple):
    computed: set[int]  # nodes
    loaded: set[Value]


class Dataflow:
    """A graph's nodes, known by their positions."""

    def __init__(self, graph: Graph, last: Collection[Value]) -> None:
        self.nodes, self.last = graph.nodes, last
        self.maker = {value: n for n, node in enumerate(self.nodes) for value in node.outputs}
        self.users: dict[Value, list[int]] = defaultdict(list)
        for n, node in enumerate(self.nodes):
            for value in dict.fromkeys(node.inputs):
                self.users[value].append(n)
        fusable = [n for n, node in enumerate(self.nodes) if _may_fuse(node)]
        self.elements = {n for n in fusable if isinstance(self.nodes[n].op, ELEMENT_OPS)}
        self.reductions = {n for n in fusable if isinstance(self.nodes[n].op, REDUCTIONS)}
        self.views = {n for n in self.elements if self.nodes[n].is_view}

    def shape(self, n: int) -> Shape:
        """Of the loop that computes a node."""
        return (self.nodes[n].inputs if n in self.reductions else self.nodes[n].outputs)[0].spec.shape

    def in_step(self, n: int, operand: Value) -> bool:
        """Whether a node reads an operand only at the point of the loop that it is itself computed at."""
        return n in self.reductions or (
            isinstance(self.nodes[n].op, Elementwise) and operand.spec.shape == self.shape(n)
        )

    def levels(self, stored: Collection[int]) -> list[int]:
        """For each node, how many launches must run one after another before it can. Equal levels never depend on
        each other except in step, so merging them cannot make a cycle."""
        levels: list[int] = []
        along: dict[Value, int] = {}  # the level from which a value can be used in step
        after: dict[Value, int] = {}  # and from which it can be used anywhere
        for n, node in enumerate(self.nodes):
            fusable = n in self.elements or n in self.reductions
            ready = [(along if fusable and self.in_step(n, x) else after).get(x, 0) for x in node.inputs]
            level = max([*ready, LAST if node.outputs[0] in self.last else 0])
            virtual = n in self.elements and n not in stored
            for value in node.outputs:
                along[value] = level if n in self.elements else level + 1
                after[value] = max((after.get(x, 0) for x in node.inputs), default=0) if virtual else level + 1
            levels.append(level)
        return levels

    def reach(self, roots: Collection[int], stored: Collection[int]) -> Reach:
        """What one kernel with these roots computes, and what it loads."""
        found, pending = Reach(set(roots), set()), list(roots)
        while pending:
            for value in self.nodes[pending.pop()].inputs:
                maker = self.maker.get(value, -1)
                if maker in found.computed:
                    continue
                if maker in self.elements and maker not in stored:
                    found.computed.add(maker)
                    pending.append(maker)
                else:
                    found.loaded.add(value)
        return found

    def slots(self, roots: Iterable[int], levels: list[int]) -> dict[Slot, list[int]]:
        grouped: dict[Slot, list[int]] = defaultdict(list)
        for n in sorted(roots):
            grouped[self.shape(n), levels[n]].append(n)
        return grouped

    def source(self, value: Value) -> int:
        """The node that makes a value's bytes, seen through views; -1 if none does."""
        while (maker := self.maker.get(value, -1)) in self.views:
            value = self.nodes[maker].inputs[0]
        return maker


def _may_fuse(node: Node) -> bool:
    """An allow list that confines the engine of generated kernels is for placement to judge, an op at a time."""
    confined = any(engine != "cudnn" for engine, _ in node.scope.settings.engines)
    return not confined and all(value.spec.size for value in node.outputs)
