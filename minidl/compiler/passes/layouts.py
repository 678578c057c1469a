"""Choosing how every value lies in memory, and inserting the copies that remain necessary.

A trace is logical: it has no copies, and the layouts in its specs are provisional. Three sweeps replace them.

1. Forward, find the values whose order is *anchored*: arguments, Variables, what a convolution gives, and whatever is
   computed element by element from those. The rest, such as a matrix product or a random mask, can have any order.
2. Backward, give each value a *goal*: the order that its first user needs, or in which that user would read it in step.
3. Forward, build the graph again. An anchored value follows its operands if they agree, and any other follows its
   goal. A copy goes before any op that still does not take its input, and fusion joins it to the producer.
"""

import functools
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from minidl.core.elementwise import Elementwise
from minidl.core.fill import Arange, Fill
from minidl.core.movement import Broadcast, Reshape, Slice, Transpose, View
from minidl.core.reductions import Moments, Reduce
from minidl.core.sharing import wastes_memory
from minidl.core.tensor import Tensor
from minidl.ir.graph import Graph, Node, Value
from minidl.ir.layout import Order, order_of, reshaped_strides, row_major
from minidl.ir.operation import Operation, Problem
from minidl.ir.scope import Scope
from minidl.ir.spec import Spec
from minidl.ops.products import Matmul

# These ops ask for no order of their own.
_FOLLOWING_OPERANDS = (Elementwise, Reshape, Transpose, Matmul, Reduce, Moments, Broadcast, Fill, Arange)


class Goal(NamedTuple):
    """The order that a value should have. It is firm if any other would cost a copy of that very value."""

    order: Order
    firm: bool = False


def choose_layouts(graph: Graph, moves_inputs: bool = True) -> Graph:
    """Return the graph with its final layouts, in which every op takes its inputs as they lie."""
    sources = {value: value.spec for value in graph.inputs}
    sources |= {value: variable._spec for variable, value in graph.reads.items()}
    sources |= {value: constant._spec for value, constant in graph.constants.items() if isinstance(constant, Tensor)}
    anchored = _anchored(graph, sources)
    goals = _goals(graph, anchored)
    # Arrays are uploaded, and arguments copied in, in whichever order they are given here.
    arrays = [value for value in graph.constants if value not in sources]
    for value in (*graph.inputs, *arrays) if moves_inputs else arrays:
        follows_goal = value in goals and (goals[value].firm or value not in sources)
        sources[value] = value.spec.in_order(goals[value].order) if follows_goal else value.spec

    builder = _Builder(sources)
    for node in graph.nodes:
        builder.add(node, goals.get(node.outputs[0]), node.outputs[0] in anchored)
    outputs = [builder.result(value) for value in graph.outputs]
    writes = {v: builder.in_order(builder.new[value], v._spec.order, Scope()) for v, value in graph.writes.items()}
    return replace(
        graph,
        nodes=builder.nodes,
        inputs=[builder.new[value] for value in graph.inputs],
        outputs=outputs,
        constants={builder.new[value]: constant for value, constant in graph.constants.items()},
        reads={variable: builder.new[value] for variable, value in graph.reads.items()},
        writes=writes,
    )


def lay_out_in_place(graph: Graph) -> Graph:
    """Return the graph with its final layouts, and its inputs as they lie. Most often there is nothing to choose."""
    return graph if _is_row_major(graph) else choose_layouts(graph, moves_inputs=False)


def _is_row_major(graph: Graph) -> bool:
    """Whether all values are row-major, apart from broadcasts and the transposed matrices of products."""
    given = [*graph.inputs, *graph.reads.values(), *graph.constants]
    if any(value.spec.layout != "native" for value in given):
        return False
    readers: dict[Value, tuple[type[Operation], ...]] = {}  # The ops that take each other value as it lies.
    for node in graph.nodes:
        op, result = node.op, node.outputs[0]
        if not isinstance(op, _FOLLOWING_OPERANDS):
            return False
        for value in node.inputs:
            if value in readers and not isinstance(op, readers[value]):
                return False
        if isinstance(op, Transpose | Broadcast | Matmul) and node.problem.outputs != (result.spec,):
            return False  # Since it was traced, a decomposition has given its operand another layout.
        if result.spec.layout == "native":
            continue
        if isinstance(op, Broadcast):
            readers[result] = (Elementwise,)
        elif isinstance(op, Transpose | Matmul) and len(result.spec.shape) == 2:
            readers[result] = (Transpose,) if isinstance(op, Matmul) else (Transpose, Matmul)
        else:
            return False
    return readers.keys().isdisjoint(graph.results)


def _followed(node: Node) -> list[int]:
    """Return the positions of the operands whose axes are the output's, and whose order it can therefore follow."""
    op = node.op
    if isinstance(op, Elementwise):
        shape = node.outputs[0].spec.shape
        return [position for position, x in enumerate(node.inputs) if x.spec.shape == shape]
    if op.contraction or not op.takes_views or isinstance(op, Reshape):
        return []
    rank = len(node.outputs[0].spec.shape)
    return [position for position, x in enumerate(node.inputs) if len(x.spec.shape) == rank]


@functools.lru_cache(maxsize=4096)
def _settles_order(operand: Spec, result: Spec) -> bool:
    """Return whether an operand has a place for each of the result's axes, which a broadcast one has not."""
    moving = operand.moving_axes
    return all(size == 1 or axis in moving for axis, size in enumerate(result.shape))


@functools.lru_cache(maxsize=4096)
def _operand_orders(op: Operation, *specs: Spec) -> list[tuple[int, Order]]:
    """Return the position of each operand that must be dense in some order, with that order."""
    orders = ((position, op.operand_order(position, *specs)) for position in range(len(specs)))
    return [(position, order) for position, order in orders if order is not None]


def _anchored(graph: Graph, sources: dict[Value, Spec]) -> dict[Value, Spec]:
    """Return the values whose order follows from something that this pass cannot choose, with their specs."""
    anchored = dict(sources)
    for node in graph.nodes:
        op, result = node.op, node.outputs[0].spec
        specs = tuple([anchored.get(value, value.spec) for value in node.inputs])
        if isinstance(op, View):
            if node.inputs[0] in anchored and op.is_view(*specs) and not isinstance(op, Broadcast):
                anchored[node.outputs[0]] = op.infer(*specs)[0]
        elif not op.takes_views and node.inputs:
            anchored.update(zip(node.outputs, Problem(op, specs).as_taken().outputs, strict=True))
        else:
            operands = [specs[position] for position in _followed(node) if node.inputs[position] in anchored]
            if leaders := [operand for operand in operands if _settles_order(operand, result)]:
                for y in node.outputs:
                    anchored[y] = Spec.like(y.spec.shape, y.spec.dtype, *leaders)
    return anchored


def _goals(graph: Graph, anchored: dict[Value, Spec]) -> dict[Value, Goal]:
    """Return the goal of each value that has one."""
    goals = {value: Goal(variable._spec.order, firm=True) for variable, value in graph.writes.items()}

    def ask(value: Value, goal: Goal | None) -> None:
        """Set a value's goal, unless it has a firmer one. The sweep runs backwards, so the first user decides."""
        if goal is not None and (goal.firm or value not in goals or not goals[value].firm):
            goals[value] = goal

    for node in reversed(graph.nodes):
        op, y, specs = node.op, node.outputs[0], [value.spec for value in node.inputs]
        if y in anchored:
            ask(y, Goal(anchored[y].order))
        if isinstance(op, View):
            goal = _goal_behind(op, specs[0], y.spec, goals.get(y))
            if not (node.inputs[0] in anchored and y not in anchored):  # Otherwise this node is the copy.
                ask(node.inputs[0], goal)
            continue
        if y in goals and not isinstance(op, Reduce | Moments):  # These have no place for the axes that they reduce.
            goal = Goal(goals[y].order)
            for position in _followed(node):
                ask(node.inputs[position], goal)
        for position, order in _operand_orders(op, *specs):
            ask(node.inputs[position], Goal(order, firm=not op.takes_views))
    return goals


def _goal_behind(op: View, x: Spec, y: Spec, goal: Goal | None) -> Goal | None:
    """Return the goal of a view's input, given that of the view."""
    if isinstance(op, Reshape) and x.size:
        if goal is not None and (strides := reshaped_strides(y.shape, y.in_order(goal.order).strides, x.shape)):
            return goal._replace(order=order_of(x.shape, strides))
        merges_axes = reshaped_strides(x.shape, x.in_order(row_major(len(x.shape))[::-1]).strides, y.shape) is None
        return Goal(row_major(len(x.shape)), firm=not op.is_view(x)) if merges_axes else None
    if goal is None or isinstance(op, Broadcast):
        return None
    if isinstance(op, Transpose):
        return goal._replace(order=tuple(op.axes[axis] for axis in goal.order))
    return Goal(goal.order) if isinstance(op, Slice) and x.shape != y.shape else goal


class _Builder:
    """The new graph's nodes so far, and in `new` the value that stands for each of the old graph's."""

    def __init__(self, sources: dict[Value, Spec]) -> None:
        self.new = {value: Value(spec) for value, spec in sources.items()}
        self.nodes: list[Node] = []
        self._computed: set[Value] = set()  # The values that lie in memory that a node writes.
        self._copies: dict[tuple[Value, Spec], Value] = {}

    def add(self, old: Node, goal: Goal | None, is_anchored: bool) -> None:
        inputs = [self.new[value] for value in old.inputs]
        specs = [value.spec for value in inputs]
        for position, wanted in _operand_orders(old.op, *specs):
            inputs[position] = self.in_order(inputs[position], wanted, old.scope)
        order = None if old.op.is_view(*specs) else _output_order(old, specs, goal, is_anchored)
        node = Node.of(old.op, tuple(inputs), old.scope, order)
        self.nodes.append(node._replace(merged=old.merged) if old.merged else node)
        if not node.is_view or inputs[0] in self._computed:
            self._computed.update(node.outputs)
        self.new.update(zip(old.outputs, node.outputs, strict=True))
        fusable = old.op.takes_views and not old.op.contraction
        if order is not None and len(node.outputs) == 1 and (fusable or not inputs):
            self.new[old.outputs[0]] = self.in_order(node.outputs[0], order, old.scope)

    def in_order(self, value: Value, order: Order, scope: Scope) -> Value:
        """Return the value itself if it is dense in this order, or else a copy that is."""
        spec = value.spec.in_order(order)
        if spec == value.spec:
            return value
        if (value, spec) not in self._copies:
            self.nodes.append(Node.of(Elementwise.copying(spec.dtype, spec.dtype), (value,), scope, order))
            self._copies[value, spec] = self.nodes[-1].outputs[0]
            self._computed.add(self._copies[value, spec])
        return self._copies[value, spec]

    def result(self, old: Value) -> Value:
        """Return an output of the graph. Its whole buffer is handed to the caller, so it should have no large gaps."""
        value = self.new[old]
        spec = value.spec
        is_sparse = value in self._computed and spec.nbytes > 2 * spec.distinct_bytes
        return self.in_order(value, spec.order, Scope()) if is_sparse or wastes_memory(spec, spec.nbytes) else value


def _output_order(node: Node, specs: Sequence[Spec], goal: Goal | None, is_anchored: bool) -> Order | None:
    """Return the order in which a node should give its first output, or None to leave that to its shape rule."""
    is_free = isinstance(node.op, Elementwise) and not is_anchored
    if goal is not None and (goal.firm or is_free):
        return goal.order
    agreed = _agreed_order(node.outputs[0].spec, *map(specs.__getitem__, _followed(node)))
    return goal.order if agreed is None and goal is not None else agreed


@functools.lru_cache(maxsize=4096)
def _agreed_order(result: Spec, *operands: Spec) -> Order | None:
    """Return the order that the operands would give the result, unless they disagree or none settles it."""
    offers = {Spec.like(result.shape, result.dtype, x) for x in operands if _settles_order(x, result)}
    return offers.pop().order if len(offers) == 1 else None
