"""Constant folding for inference: what scales and shifts a convolution's channels becomes its filter and one bias."""

from collections import defaultdict
from dataclasses import replace

from minidl.compiler.passes.derived import constant_values
from minidl.compiler.passes.prune import prune
from minidl.core.elementwise import Elementwise
from minidl.core.fill import Fill
from minidl.core.movement import Reshape
from minidl.ir import expr
from minidl.ir.dtypes import FLOAT32, DType, widened
from minidl.ir.graph import Graph, Node, Value
from minidl.ir.operation import Operation
from minidl.ops.convolution import ConvForward


def _slope(node: Node, position: int) -> expr.Expr | None:
    """Return the factor of an operand, if the node is that times the operand plus what does not depend on it."""
    assert isinstance(node.op, Elementwise)
    formula, count = node.op.formula, len(node.inputs)
    if not {part.op for part in expr.walk([formula])} <= {"arg", "const", "add", "subtract", "multiply", "divide"}:
        return None
    gradient = expr.gradients(formula, count).get(position)
    if gradient is None or position in expr.compact(gradient)[1]:
        return None
    return expr.substitute(gradient, {expr.arg(count, formula.dtype): expr.const(1, formula.dtype)})


class _Folding:
    def __init__(self, graph: Graph) -> None:
        self.fixed = constant_values(graph)
        self.maker = {value: node for node in graph.nodes for value in node.outputs}
        self.users: dict[Value, list[Node | None]] = defaultdict(list, {value: [None] for value in graph.results})
        for node in graph.nodes:
            for value in node.inputs:
                self.users[value].append(node)
        self.replacements: dict[Value, list[Node]] = {}  # Keyed by the output of the last node that they replace.

    def follower(self, value: Value) -> Node | None:
        """Return the one node that uses a value, if it is elementwise and keeps the spec."""
        users = self.users[value]
        if len(users) != 1 or (node := users[0]) is None:
            return None
        return node if isinstance(node.op, Elementwise) and node.outputs[0].spec == value.spec else None

    def fold(self, convolution: Node) -> None:
        (x, weight), (y,), dtype = convolution.inputs, convolution.outputs, convolution.outputs[0].spec.dtype
        per_channel, wide = (1, y.spec.shape[1], *(1,) * (len(y.spec.shape) - 2)), widened(dtype)
        added: list[Node] = []
        absorbed: list[Node] = []

        def add(op: Operation, *inputs: Value) -> Value:
            added.append(Node.of(op, inputs, convolution.scope))
            return added[-1].outputs[0]

        def converted(value: Value, dtype: DType) -> Value:
            return add(Elementwise(expr.arg(0, value.spec.dtype).cast(widened(dtype)), dtype), value)

        cast = self.maker.get(weight)  # The weights are scaled before they are rounded.
        exact = cast.inputs[0] if cast and cast.op == Elementwise(expr.arg(0, FLOAT32), dtype) else weight
        shift, scaled = add(Fill(per_channel, expr.const(0, wide), wide)), exact
        while (node := self.follower(y)) and (slope := _slope(node, node.inputs.index(y))):
            others = [value for value in node.inputs if value is not y]
            if slope.dtype != wide or not all(v in self.fixed and v.spec.shape in ((), per_channel) for v in others):
                break
            assert isinstance(node.op, Elementwise)
            operands = [shift if value is y else value for value in node.inputs]
            if slope is not expr.const(1, wide):
                scale = add(Reshape((per_channel[1], 1, *per_channel[2:])), add(Elementwise(slope, wide), *operands))
                scaled = add(Elementwise(expr.arg(0, wide) * expr.arg(1, wide), wide), scaled, scale)
            shift, (y,) = add(Elementwise(node.op.formula, wide), *operands), node.outputs
            absorbed.append(node)
        if not absorbed:
            return
        weight = weight if scaled is exact else converted(scaled, dtype)
        product = add(convolution.op, x, weight)
        plus_shift = Elementwise(expr.arg(0, wide) + expr.arg(1, wide), dtype)
        scopes = tuple(node.scope for node in absorbed)
        self.replacements[y] = [*added, Node(plus_shift, (product, shift), (y,), scopes[-1], scopes)]


def fold_convolutions(graph: Graph) -> Graph:
    """Only weights and statistics that the graph does not itself write are folded, so a training step is left alone."""
    folding = _Folding(graph)
    for node in graph.nodes:
        if isinstance(node.op, ConvForward) and node.inputs[1] in folding.fixed:
            folding.fold(node)
    nodes = [new for node in graph.nodes for new in folding.replacements.get(node.outputs[0], [node])]
    return prune(replace(graph, nodes=nodes))
