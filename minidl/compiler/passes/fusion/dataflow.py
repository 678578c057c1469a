"""Dataflow: a graph indexed for the questions that fusion asks of it."""

import functools
from collections import defaultdict
from collections.abc import Collection, Container, Iterable, Sequence
from typing import NamedTuple

from minidl.codegen.fused import REDUCTIONS, Fused, Member
from minidl.codegen.nest import ELEMENT_OPS
from minidl.core.elementwise import Elementwise
from minidl.core.movement import Slice, Stored
from minidl.ir.graph import Graph, Node, Value
from minidl.ir.spec import Shape, Spec

LAST = 1 << 30  # The level of the writes to Variables.
MOST_FUSED_VIEWS = 8  # In a row.

Loop = tuple[Shape, tuple[int, ...]]  # A shape, and its axes of more than one element in the order of memory.
Slot = tuple[Loop, int]  # A kernel's loop and level.


class Reach(NamedTuple):
    """The nodes that a kernel computes, and the values that it loads."""

    computed: set[int]
    loaded: set[Value]


class Dataflow:
    """A graph's nodes, known by their positions."""

    def __init__(self, graph: Graph) -> None:
        self.graph, self.nodes = graph, graph.nodes
        self.written = {value for variable, value in graph.writes.items() if variable is not graph.status_word}
        self.maker = {value: n for n, node in enumerate(self.nodes) for value in node.outputs}
        self.users = graph.users()
        # Otherwise fusion decides alike at every size, so that other sizes find their kernels compiled.
        self.fixed_sizes = any(node.scope.fixed_sizes for node in self.nodes)
        fusable = [n for n, node in enumerate(self.nodes) if _may_fuse(node)]
        self.elements = {n for n in fusable if isinstance(self.nodes[n].op, ELEMENT_OPS)}
        self.reductions = {n for n in fusable if isinstance(self.nodes[n].op, REDUCTIONS)}
        self.views = {n for n in self.elements if self.nodes[n].is_view}
        self.unfused = [n for n in range(len(self.nodes)) if n not in self.elements and n not in self.reductions]
        self._bases: dict[Value, Value] = {}
        # A kernel takes these views as its inputs, if their base is in memory. Slices that differ only in where they
        # start then share one kernel, and no kernel holds a long chain of views.
        self.passed_as_views: set[Value] = set()
        depths: dict[Value, int] = {}
        for op, (operand, *_), (view,), *_ in (self.nodes[n] for n in sorted(self.views)):
            self._bases[view], depths[view] = self.base(operand), depths.get(operand, 0) + 1
            if isinstance(op, Slice | Stored) or depths[view] > MOST_FUSED_VIEWS:
                self.passed_as_views.add(view)
        # These values must be in memory whatever fusion does.
        self.required = [*graph.results, *(value for n in self.unfused for value in self.nodes[n].inputs)]
        self.required += [value for node in self.nodes for value in _needed_in_memory(node)]

    def loop(self, n: int) -> Loop:
        """Return the loop that computes a node."""
        return _loop_over((self.nodes[n].inputs if n in self.reductions else self.nodes[n].outputs)[0].spec)

    def shape(self, n: int) -> Shape:
        return self.loop(n)[0]

    def in_step(self, n: int, operand: Value) -> bool:
        """Return whether a node reads an operand only at the point of the loop that it is itself computed at."""
        return n in self.reductions or (
            isinstance(self.nodes[n].op, Elementwise) and _loop_over(operand.spec) == self.loop(n)
        )

    def levels(self, stored: Collection[int]) -> list[int]:
        """Return, for each node, how many launches must run one after another before it can.

        Nodes of one level depend on each other only in step, so merging them cannot make a cycle.
        """
        levels: list[int] = []
        along: dict[Value, int] = {}  # The level from which a value can be used in step.
        after: dict[Value, int] = {}  # The level from which it can be used anywhere.
        for n, node in enumerate(self.nodes):
            fusable = n in self.elements or n in self.reductions
            ready = [(along if fusable and self.in_step(n, x) else after).get(x, 0) for x in node.inputs]
            level = max([*ready, LAST if node.outputs[0] in self.written else 0])
            virtual = n in self.elements and n not in stored
            for value in node.outputs:
                along[value] = level if n in self.elements else level + 1
                after[value] = max((after.get(x, 0) for x in node.inputs), default=0) if virtual else level + 1
            levels.append(level)
        return levels

    def reach(self, roots: Collection[int], stored: Collection[int]) -> Reach:
        """Return what one kernel with these roots computes, and what it loads."""
        found, pending = Reach(set(roots), set()), list(roots)
        while pending:
            for value in self.nodes[pending.pop()].inputs:
                maker = self.maker.get(value, -1)
                if maker in found.computed:
                    continue
                if self.is_inlined(maker, stored) or (value in self.passed_as_views and self.source(value) in roots):
                    found.computed.add(maker)
                    pending.append(maker)
                else:
                    found.loaded.add(value)
        return found

    def is_inlined(self, n: int, stored: Collection[int]) -> bool:
        """Return whether the kernels that use a node's result compute it, rather than load it."""
        if n in self.views and (view := self.nodes[n].outputs[0]) in self.passed_as_views:
            n = self.source(view)
        return n in self.elements and n not in stored

    def slots(self, roots: Iterable[int], levels: Sequence[int]) -> dict[Slot, list[int]]:
        """Return the roots of each loop and level, in running order."""
        grouped: dict[Slot, list[int]] = defaultdict(list)
        for n in sorted(roots):
            grouped[self.loop(n), levels[n]].append(n)
        return grouped

    def base(self, value: Value) -> Value:
        """Return the value whose bytes this one is, which is itself unless it is a view."""
        return self._bases.get(value, value)

    def source(self, value: Value) -> int:
        """Return the node that makes a value's bytes, or -1 if none does."""
        return self.maker.get(self.base(value), -1)

    def fused_node(
        self, roots: Sequence[int], stored: Collection[int], wanted: Container[Value], whole_reductions: bool = True
    ) -> Node:
        """Return one node that gives the roots' `wanted` outputs, and with `whole_reductions` all a reduction's."""
        computed, loaded = self.reach(roots, stored)
        nodes = [self.nodes[n] for n in sorted(computed)]
        inputs = tuple(dict.fromkeys(value for node in nodes for value in node.inputs if value in loaded))
        whole = self.reductions if whole_reductions else ()
        outputs = tuple(value for n in roots for value in self.nodes[n].outputs if value in wanted or n in whole)
        values = [*inputs, *(value for node in nodes for value in node.outputs)]
        numbers = {value: number for number, value in enumerate(values)}
        members = tuple(Member(node.op, tuple(numbers[value] for value in node.inputs)) for node in nodes)
        op, scopes = Fused(members, tuple(numbers[y] for y in outputs)), [node.scope for node in nodes if node.inputs]
        return Node(op, inputs, outputs, self.nodes[roots[0]].scope, tuple(scopes))


@functools.lru_cache(maxsize=4096)
def _loop_over(spec: Spec) -> Loop:
    return spec.shape, tuple(axis for axis in spec.order if spec.shape[axis] > 1)


def _needed_in_memory(node: Node) -> list[Value]:
    specs = node.problem.inputs
    return [value for position, value in enumerate(node.inputs) if node.op.needs_in_memory(position, *specs)]


def _may_fuse(node: Node) -> bool:
    return node.scope.settings.allows_fusion and all(value.spec.size for value in node.outputs)
