"""Dataflow: a graph indexed for the questions that fusion asks of it."""

import functools
from collections import defaultdict
from collections.abc import Collection, Container, Iterable, Sequence
from typing import NamedTuple

from minidl.codegen.fused import REDUCTIONS, Fused, Member
from minidl.codegen.nest import ELEMENT_OPS
from minidl.compiler.passes.ordering import LAST
from minidl.core.elementwise import Elementwise
from minidl.core.movement import Slice, Stored
from minidl.ir.expr import Expr, walk
from minidl.ir.graph import Graph, Node, Value
from minidl.ir.spec import Shape, Spec
from minidl.support.forks import cached_property

MOST_FUSED_VIEWS = 8  # In a row.
TERMS_OF_A_NODE = 8  # About so many are in a usual formula. Those of higher derivatives can have hundreds.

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
        self.elements, self.reductions, self.views, self.unfused = set[int](), set[int](), set[int](), list[int]()
        self._loops: list[Loop] = []
        self._code_sizes = [_size_of(op.formula) if isinstance(op, Elementwise) else 1 for op, *_ in self.nodes]
        for n, node in enumerate(self.nodes):
            self._classify(n, node)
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
        self.required += [value for node in self.nodes for value in node.needed_in_memory]
        # A kernel computes a node's result if it computes this one, which is the node itself or the base of a view.
        self._inlined_with = {n: n for n in self.elements}
        for view in self.passed_as_views:
            if (source := self.source(view)) in self.elements:
                self._inlined_with[self.maker[view]] = source
            else:
                del self._inlined_with[self.maker[view]]

    def code_size(self, nodes: Iterable[int]) -> int:
        """Return how much code some nodes make, in units of a usual node. A long formula counts as several."""
        return sum(map(self._code_sizes.__getitem__, nodes))

    def _classify(self, n: int, node: Node) -> None:
        looped_over = node.outputs[0]
        if isinstance(node.op, REDUCTIONS) and _may_fuse(node):
            self.reductions.add(n)
            looped_over = node.inputs[0]
        elif isinstance(node.op, ELEMENT_OPS) and _may_fuse(node):
            self.elements.add(n)
            if node.is_view:
                self.views.add(n)
        else:
            self.unfused.append(n)
        self._loops.append(_loop_over(looped_over.spec))

    def loop(self, n: int) -> Loop:
        """Return the loop that computes a node."""
        return self._loops[n]

    def shape(self, n: int) -> Shape:
        return self._loops[n][0]

    @cached_property
    def _operands(self) -> list[list[tuple[int, bool]]]:
        """For each node, the makers of its operands, and whether it reads each only at its own point of the loop."""
        maker, loops, reductions, found = self.maker, self._loops, self.reductions, []
        for n, node in enumerate(self.nodes):
            if n in self.elements and isinstance(node.op, Elementwise):
                found.append([(maker[x], _loop_over(x.spec) == loops[n]) for x in node.inputs if x in maker])
            else:
                found.append([(maker[x], n in reductions) for x in node.inputs if x in maker])
        return found

    def levels(self, stored: Collection[int]) -> list[int]:
        """Return, for each node, how many launches must run one after another before it can.

        Nodes of one level depend on each other only in step, so merging them cannot make a cycle.
        """
        levels: list[int] = []
        along: list[int] = []  # The level from which a node's result can be used in step.
        after: list[int] = []  # The level from which it can be used anywhere.
        for n, operands in enumerate(self._operands):
            level, latest = LAST if self.nodes[n].outputs[0] in self.written else 0, 0
            for maker, in_step in operands:
                if (ready := along[maker] if in_step else after[maker]) > level:
                    level = ready
                if after[maker] > latest:
                    latest = after[maker]
            is_element = n in self.elements
            levels.append(level)
            along.append(level if is_element else level + 1)
            after.append(latest if is_element and n not in stored else level + 1)
        return levels

    def reach(self, roots: Collection[int], stored: Collection[int]) -> Reach:
        """Return what one kernel with these roots computes, and what it loads."""
        computed, loaded, pending = set(roots), set[Value](), list(roots)
        for n in pending:  # It grows meanwhile.
            for value in self.nodes[n].inputs:
                if (maker := self.maker.get(value)) is None:
                    loaded.add(value)
                elif maker not in computed:
                    source = self._inlined_with.get(maker)
                    is_inlined = source is not None and source not in stored
                    if is_inlined or (value in self.passed_as_views and self.source(value) in roots):
                        computed.add(maker)
                        pending.append(maker)
                    else:
                        loaded.add(value)
        return Reach(computed, loaded)

    def is_inlined(self, n: int, stored: Collection[int]) -> bool:
        """Return whether the kernels that use a node's result compute it, rather than load it."""
        return n in self._inlined_with and self._inlined_with[n] not in stored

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
        return self.maker.get(self._bases.get(value, value), -1)

    def fused_node(
        self, roots: Sequence[int], stored: Collection[int], wanted: Container[Value], whole_reductions: bool = True
    ) -> Node:
        """Return one node that gives the roots' `wanted` outputs, and with `whole_reductions` all a reduction's."""
        computed, loaded = self.reach(roots, stored)
        nodes = [self.nodes[n] for n in sorted(computed)]
        inputs = tuple({value: None for node in nodes for value in node.inputs if value in loaded})
        whole = self.reductions if whole_reductions else ()
        outputs = tuple(value for n in roots for value in self.nodes[n].outputs if value in wanted or n in whole)
        values = [*inputs, *[value for node in nodes for value in node.outputs]]
        numbers = {value: number for number, value in enumerate(values)}
        members = tuple([Member(node.op, tuple(map(numbers.__getitem__, node.inputs))) for node in nodes])
        op, scopes = Fused(members, tuple(numbers[y] for y in outputs)), [node.scope for node in nodes if node.inputs]
        return Node(op, inputs, outputs, self.nodes[roots[0]].scope, tuple(scopes))


@functools.lru_cache(maxsize=4096)
def _loop_over(spec: Spec) -> Loop:
    return spec.shape, tuple(axis for axis in spec.order if spec.shape[axis] > 1)


@functools.lru_cache(maxsize=1024)
def _size_of(formula: Expr) -> int:
    return max(len(list(walk([formula]))) // TERMS_OF_A_NODE, 1)


def _may_fuse(node: Node) -> bool:
    has_elements = node.outputs[0].size > 0 and (len(node.outputs) == 1 or all(value.size for value in node.outputs))
    return has_elements and node.scope.settings.allows_fusion
